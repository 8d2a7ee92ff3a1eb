"""Where and how a model runs: its device and dtype, the memory that it needs, and keeping dropout off."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from transformers import PreTrainedModel

from kvpack.errors import ModelError, OptionError
from kvpack.machine import free_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_mps_lock = threading.RLock()
# How many threads need each module out of training mode. The last one to finish puts it back.
_evaluating_threads: Counter[torch.nn.Module] = Counter()
_mode_lock = threading.Lock()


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


def input_device(model: PreTrainedModel) -> torch.device:
    """Offloaded weights report the meta device; accelerate then moves the inputs itself."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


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


@contextmanager
def without_dropout(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """For a model that was left in training mode."""
    with _mode_lock:
        held = [each for each in modules if each.training or (_evaluating_threads and each in _evaluating_threads)]
        _evaluating_threads.update(held)
        for module in held:
            module.training = False
    try:
        yield
    finally:
        with _mode_lock:
            _evaluating_threads.subtract(held)
            for module in held:
                if not _evaluating_threads[module]:
                    module.training = True
                    del _evaluating_threads[module]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients, though distilling can turn those on again."""
    with without_dropout(model.modules()), torch.inference_mode(False), torch.no_grad():
        yield
