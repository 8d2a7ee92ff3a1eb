"""Choose a device and a dtype, and tell whether work will fit in memory."""

import threading
from contextlib import AbstractContextManager, nullcontext

import torch

from kvpack.errors import ModelError, OptionError
from kvpack.machine import free_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_mps_lock = threading.RLock()


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise OptionError(f"device must be auto, cpu, cuda, cuda:N, mps or spread; got {name!r}.") from error
    is_there = accelerator is not None and device.type == accelerator.type
    if device.type != "cpu" and not (is_there and (device.index or 0) < torch.accelerator.device_count()):
        raise OptionError(f"This machine's torch has no device {name}. Use auto or cpu.")
    return device


def lock_of(device: torch.device) -> AbstractContextManager[object]:
    """Hold this to use the device. On MPS all threads write to one command buffer, so they must take turns."""
    return _mps_lock if device.type == "mps" else nullcontext()


def check_dtype(name: str) -> None:
    if name != "auto" and name not in DTYPES:
        raise OptionError(f"dtype must be auto, {', '.join(DTYPES)}; got {name!r}.")


def choose_dtype(name: str, device: torch.device, float32_bytes: int) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type != "cpu":
        return torch.bfloat16
    # Without instructions for it, bfloat16 is several times slower than float32, and pays only where that won't fit.
    capabilities = torch.cpu.get_capabilities()
    is_fast = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if is_fast or float32_bytes > 0.7 * free_bytes(device) else torch.float32


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_memory()  # MPS shares the machine's memory.


def require_memory(device: torch.device, needed: int, what: str, remedy: str) -> None:
    if needed > (free := free_bytes(device)):
        raise ModelError(
            f"{what} needs about {needed / 1e9:.1f} GB on {device}, and {free / 1e9:.1f} GB is free. {remedy}"
        )
