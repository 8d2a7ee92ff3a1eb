"""Turn stored tensors into a context, in the dtype that the model computes in."""

import torch

from kvpack.errors import ModelError
from kvpack.format.tensors import PartTensors, PrefixTensors
from kvpack.runtime.architecture import Architecture
from kvpack.runtime.context import Context, Layer, SlotLayer, exact_layer


@torch.inference_mode(False)  # The context outlives this call, and may meet a forward pass that records gradients.
def place(
    prefix: PrefixTensors,
    part: PartTensors,
    *,
    architecture: Architecture,
    num_document_tokens: int,
    frequencies: dict[str, list[float]],
    dtype: torch.dtype,
) -> Context:
    """Each head gets the prefix and its slots in one tensor. Layers move to their device when they are first used."""
    num_prefix = len(prefix.token_ids)
    num_tokens = num_prefix + num_document_tokens
    slots = part.heads()
    layers: list[Layer] = []
    for window, prefix_keys, prefix_values in zip(architecture.windows, prefix.keys, prefix.values, strict=True):
        heads: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        for first_keys, first_values in zip(prefix_keys, prefix_values, strict=True):
            keys, values, bias = next(slots)
            bias = torch.cat([bias.new_zeros(num_prefix), bias])
            heads.append((_join(first_keys, keys, dtype), _join(first_values, values, dtype), bias))
        if window is None:
            layers.append(SlotLayer(heads))
        else:
            seen = slice(-min(window - 1, num_tokens), None)
            keys, values = (torch.stack([head[index][seen] for head in heads]) for index in (0, 1))  # type: ignore[index]
            layers.append(exact_layer(keys, values, window, num_tokens))
    return Context(architecture, layers, num_tokens, dtype, frequencies)


def _join(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    joined = first.new_empty((len(first) + len(second), first.shape[1]), dtype=dtype)
    joined[: len(first)], joined[len(first) :] = first, second
    if dtype == torch.float16 and not joined.isfinite().all():
        raise ModelError("This pack holds numbers too large for float16. Run the model in bfloat16 or float32.")
    return joined
