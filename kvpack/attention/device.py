"""Which path the kernels take on a device.

KVPACK_KERNELS=gpu runs on a CPU the path that a GPU takes, and KVPACK_KERNELS=torch never compiles the C kernel.
"""

import os

import torch

from kvpack.errors import OptionError


def takes_cpu_path(device: torch.device) -> bool:
    """A CPU is fastest with few copies and small tiles. A GPU is fastest with few operations, however large."""
    return _chosen() != "gpu" and device.type == "cpu"


def takes_native_path(device: torch.device) -> bool:
    return _chosen() == "auto" and device.type == "cpu"


def _chosen() -> str:
    chosen = os.environ.get("KVPACK_KERNELS") or "auto"
    if chosen not in ("auto", "torch", "gpu"):
        raise OptionError(f"KVPACK_KERNELS must be auto, torch or gpu; got {chosen!r}.")
    return chosen


def tile_elements(device: torch.device) -> int:
    """How many logits to hold at once: a tile stays in a CPU's cache, and is large enough to keep a GPU busy."""
    return 1 << 21 if takes_cpu_path(device) else 1 << 26


def tile_rows(row_length: int, device: torch.device) -> int:
    return max(64, tile_elements(device) // max(row_length, 1))
