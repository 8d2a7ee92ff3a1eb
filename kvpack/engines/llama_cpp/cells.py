"""A portable part as llama.cpp's cells: one key and one value for every head of every layer, and no bias."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvpack.engines.llama_cpp.families import FAMILIES
from kvpack.engines.llama_cpp.state import States
from kvpack.engines.transformers.placement import Prefix, as_slots
from kvpack.errors import ExportError
from kvpack.format.file import Contents
from kvpack.kernels.rotation import Rotation


def cells_of(contents: Contents, index: int, prefix: Prefix, rotations: Sequence[Rotation]) -> tuple[States, States]:
    """llama.cpp puts the question right behind the cells, so all keys turn back by the tokens that were dropped."""
    header = contents.header
    slots = as_slots(contents.parts[index]().slots(header.model.head_size))
    if len(slots.counts.unique()) > 1 or slots.bias.any():
        raise ExportError("This pack's heads differ in length or have a bias. Rebuild it with --portable.")
    keys, values = (
        torch.cat([first.float(), own.float().unflatten(0, (*first.shape[:2], -1))], dim=2)
        for first, own in zip(prefix, (slots.keys, slots.values), strict=True)
    )
    num_dropped = header.parts[index].tokens - int(slots.counts[0])
    turned = [rotation.move(layer, -num_dropped) for layer, rotation in zip(keys, rotations, strict=True)]
    return as_states(header.model.family, turned, list(values))


def as_states(family: str, keys: Sequence[Tensor], values: Sequence[Tensor]) -> tuple[States, States]:
    """For each layer, keys and values [H, S, D] as transformers has them."""
    ordered = [in_engine_order(family, layer) for layer in keys]
    k, v = (
        torch.stack([layer.half().cpu() for layer in each]).transpose(1, 2).flatten(2) for each in (ordered, values)
    )
    if not (k.isfinite().all() and v.isfinite().all()):
        raise ExportError("This model's keys or values are too large for llama.cpp's f16 cache. Choose another model.")
    return k.numpy(), v.numpy()


def in_engine_order(family: str, keys: Tensor) -> Tensor:
    """[..., D] -> [..., D]."""
    return keys.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2) if FAMILIES[family].is_interleaved else keys
