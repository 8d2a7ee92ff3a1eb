"""A portable part as llama.cpp's cells: one key and one value for every head of every layer, and no bias."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.errors import ExportError
from kvpack.export.families import FAMILIES
from kvpack.export.state import States
from kvpack.runtime.context import Context, SlotLayer
from kvpack.runtime.turning import rotations_for


def cells_of(model: PreTrainedModel, context: Context) -> tuple[States, States]:
    """llama.cpp puts the question right behind the cells, so all keys turn back by the tokens that were dropped."""
    layers = [cast(SlotLayer, layer).heads for layer in context.layers]
    heads = [head for layer in layers for head in layer]
    if len({len(k) for k, _, _ in heads}) > 1 or any(bias is not None and bias.any() for _, _, bias in heads):
        raise ExportError("This pack's heads differ in length or have a bias. Rebuild it with --portable.")
    num_dropped = context.num_tokens - len(heads[0][0])
    keys = [
        rotation.turn(torch.stack([k for k, _, _ in layer]).float(), -num_dropped * rotation.frequencies[None])
        for layer, rotation in zip(layers, rotations_for(model, context), strict=True)
    ]
    return as_states(context.architecture.family, keys, [torch.stack([v for _, v, _ in layer]) for layer in layers])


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
