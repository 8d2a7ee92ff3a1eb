"""Turn stored tensors into a context, in the dtype that the model computes in."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from kvpack.engines.transformers.architecture import Architecture, architecture_of
from kvpack.engines.transformers.context import Context, Run
from kvpack.engines.transformers.inputs import input_device
from kvpack.errors import ModelError
from kvpack.format.file import Contents
from kvpack.format.header import Header
from kvpack.format.tensors import PartTensors, PrefixTensors
from kvpack.kernels.pages import page_size
from kvpack.kernels.slots import Slots, concatenate


@torch.inference_mode(False)  # The context outlives this call, and may meet a forward pass that records gradients.
def place(
    prefix: PrefixTensors,
    part: PartTensors,
    *,
    architecture: Architecture,
    num_document_tokens: int,
    frequencies: dict[str, list[float]],
    dtype: torch.dtype,
    device: torch.device,
) -> Context:
    """Each head gets the prefix and then its slots. A layer that runs on another device moves there when first used."""
    num_prefix, slots = len(prefix.token_ids), part.slots()
    layers = zip(prefix.keys, prefix.values, slots.shifted(num_prefix).split(architecture.num_heads), strict=True)
    joined = (concatenate(Slots.exact(keys, values).to(device), own.to(device)) for keys, values, own in layers)
    run = Run.of(joined, num_prefix + len(slots) / len(slots.counts), dtype, device)
    if dtype == torch.float16 and not all(
        each.keys.isfinite().all() & each.values.isfinite().all() for each in run.layers
    ):
        raise ModelError("This pack holds numbers too large for float16. Run the model in bfloat16 or float32.")
    if part.token_lengths is not None:
        run = replace(run, token_ends=part.token_lengths.long().cumsum(dim=0))
    return Context(architecture, (run,), num_prefix + num_document_tokens, dtype, frequencies, state=part.state)


def place_part(contents: Contents, index: int, model: PreTrainedModel, part: PartTensors | None = None) -> Context:
    """part has its tensors, if they have been read already."""
    return place(
        contents.prefix,
        part or contents.parts[index](),
        architecture=architecture_of(model.config),
        num_document_tokens=contents.header.parts[index].tokens,
        frequencies=contents.header.model.frequencies,
        dtype=model.dtype,
        device=input_device(model),
    )


def placed_bytes(header: Header, num_slots: int, dtype: torch.dtype, device: torch.device) -> int:
    """An upper bound for a part with so many slots: it counts the prefix, and a page of padding for each head."""
    num_heads = header.model.heads * len(header.model.windows)
    per_head = header.prefix.tokens + num_slots / num_heads
    slot_bytes = 2 * header.model.head_size * dtype.itemsize + 8
    return round(num_heads * (per_head + page_size(per_head, device))) * slot_bytes + header.model.state_bytes
