"""Keys and values in the order and type that llama.cpp's cache has."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvpack.engines.llama_cpp.families import FAMILIES
from kvpack.engines.llama_cpp.state import States
from kvpack.errors import ExportError


def as_states(family: str, keys: Iterable[Any], values: Iterable[Any]) -> tuple[States, States]:
    """For each layer, keys and values [H, S, D] as transformers has them, in tensors or arrays."""
    ordered = [in_engine_order(family, torch.as_tensor(layer)) for layer in keys]
    k, v = (
        torch.stack([torch.as_tensor(layer).half().cpu() for layer in each]).transpose(1, 2).flatten(2)
        for each in (ordered, values)
    )
    if not (k.isfinite().all() and v.isfinite().all()):
        raise ExportError("This model's keys or values are too large for llama.cpp's f16 cache. Choose another model.")
    return k.numpy(), v.numpy()


def in_engine_order(family: str, keys: Tensor) -> Tensor:
    """[..., D] -> [..., D]."""
    return keys.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2) if FAMILIES[family].is_interleaved else keys
