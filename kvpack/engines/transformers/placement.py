"""Turn a stored part into a context, and slots into arrays to store."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.attention.pages import page_size
from kvpack.attention.slots import Slots, concatenate
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.context import Context, Run
from kvpack.engines.transformers.frequencies import frequencies_of
from kvpack.engines.transformers.inputs import input_device
from kvpack.engines.transformers.prefill import check_tokens, prefill, read_on
from kvpack.errors import ModelError
from kvpack.format.file import Contents
from kvpack.format.header import Header, ModelIdentity, PartInfo
from kvpack.format.slots import Floats, SlotArrays
from kvpack.format.tensors import PartTensors

Prefix = tuple[Tensor, Tensor]
"""Keys and values [L, H, P, D]."""

# Each model's latest prefix. The packs of one library nearly always share it.
_prefixes: weakref.WeakKeyDictionary[PreTrainedModel, tuple[Hashable, Prefix]] = weakref.WeakKeyDictionary()


def as_slots(arrays: SlotArrays) -> Slots:
    return Slots(*map(torch.from_numpy, (arrays.keys, arrays.values, arrays.bias, arrays.origins, arrays.offsets)))


def as_arrays(slots: Slots) -> SlotArrays:
    keys, values, bias = (each.detach().cpu().float().numpy() for each in (slots.keys, slots.values, slots.bias))
    return SlotArrays(keys, values, bias, slots.origins.numpy(), slots.offsets.numpy())


def state_array(state: Tensor | None) -> Floats | None:
    return None if state is None else state.numpy()


def state_tensor(part: PartTensors) -> Tensor | None:
    return None if part.state is None else torch.from_numpy(part.state)


@torch.inference_mode(False)  # The context outlives this call, and may meet a forward pass that records gradients.
def place(
    model: PreTrainedModel, identity: ModelIdentity, prefix: Prefix, part: PartTensors, num_tokens: int, bits: int
) -> Context:
    """Each head gets the prefix and then its slots. A layer that runs on another device moves there when first used."""
    architecture, device = architecture_of(model.config), input_device(model)
    num_prefix, slots = prefix[0].shape[2], as_slots(part.slots(identity.head_size))
    layers = zip(*prefix, slots.shifted(num_prefix).split(architecture.num_heads), strict=True)
    joined = (concatenate(Slots.exact(keys, values).to(device), own.to(device)) for keys, values, own in layers)
    run = Run.of(joined, num_prefix + len(slots) / len(slots.counts), model.dtype, device, bits)
    if model.dtype == torch.float16 and not all(
        each.half().isfinite().all() for each in (*prefix, slots.keys, slots.values)
    ):
        raise ModelError("This pack holds numbers too large for float16. Run the model in bfloat16 or float32.")
    runs, state = (_with_text(run, part),), state_tensor(part)
    return Context(architecture, runs, num_prefix + num_tokens, model.dtype, identity.frequencies, state=state)


@torch.inference_mode(False)
def place_part(contents: Contents, index: int, model: PreTrainedModel, part: PartTensors | None = None) -> Context:
    """part has its tensors, if they have been read already. A part that has no slots yet is read from its text."""
    header, part = contents.header, part or contents.parts[index]()
    if not header.parts[index].is_pending:
        return place(
            model, header.model, prefix_of(contents, model), part, header.parts[index].tokens, header.memory_bits
        )
    assert part.token_ids is not None
    architecture_of(model.config).check_room(header.prefix.tokens + len(part.token_ids), 1)
    context = prefill(model, contents.prefix.token_ids.tolist() + part.token_ids.tolist()).context()
    return replace(context, runs=(_with_text(context.runs[0], part),), frequencies=frequencies_of(model))


def prefix_of(contents: Contents, model: PreTrainedModel) -> Prefix:
    """As it is stored, or else as the model makes it from its tokens, at the pack's rotary frequencies."""
    stored, own = contents.prefix, contents.header.model
    if stored.keys is not None and stored.values is not None:
        return torch.from_numpy(stored.keys.astype(np.float32)), torch.from_numpy(stored.values.astype(np.float32))
    token_ids = stored.token_ids.tolist()
    key = tuple(token_ids), model.dtype, own.weight_layout, own.weight_samples, repr(own.frequencies)
    known_key, prefix = _prefixes.get(model, (None, None))
    if prefix is None or known_key != key:
        check_tokens(model, token_ids)
        start = Context(architecture_of(model.config), (), 0, model.dtype, own.frequencies)
        full = read_on(model, prefill(model, []).behind(start), token_ids)
        prefix = full.first(len(token_ids))
        _prefixes[model] = key, prefix
    return prefix


def _with_text(run: Run, part: PartTensors) -> Run:
    if part.token_lengths is None:
        return run
    return replace(run, token_ends=part.token_lengths.cumsum(dtype=np.int64))


def placed_bytes(header: Header, part: PartInfo, dtype: torch.dtype, device: torch.device) -> int:
    """An upper bound: it counts the prefix, and a page of padding for each head."""
    num_heads, size = header.model.heads * len(header.model.windows), header.model.head_size
    per_head = (
        header.prefix.tokens + (header.model.full_slots(part.tokens) if part.is_pending else part.slots) / num_heads
    )
    page, numbers = page_size(per_head, device), 2 * size * dtype.itemsize
    if header.memory_bits <= 8 and not part.is_pending:
        numbers = 2 * size + -(-4 * size * dtype.itemsize // page)
    return round(num_heads * (per_head + page)) * (numbers + 8) + header.model.state_bytes


@dataclass(frozen=True)
class ModelPlacer:
    model: PreTrainedModel

    @property
    def variant(self) -> Hashable:
        return architecture_of(self.model.config), self.model.dtype, self.model.device

    def size(self, header: Header, index: int) -> int:
        return placed_bytes(header, header.parts[index], self.model.dtype, input_device(self.model))

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        return place_part(contents, index, self.model, part)
