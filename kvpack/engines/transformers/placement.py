"""Load a stored part as a context of a transformers model, and find out how to join it with others."""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.attention.paged import page_size
from kvpack.attention.slots import Slots, concatenate
from kvpack.engines.context import Context
from kvpack.engines.identity import check_tokens
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.devices import input_device
from kvpack.engines.transformers.hooks import frequencies_of, inputs_for, rotary_modules
from kvpack.engines.transformers.prefill import empty_context, paginate_layers, prefill, read_on
from kvpack.engines.transformers.step import Rotation
from kvpack.errors import ModelError
from kvpack.format.contents import Contents
from kvpack.format.header import Header, ModelIdentity
from kvpack.format.slots import Floats, SlotArrays
from kvpack.format.tensors import PartTensors

Prefix = tuple[Tensor, Tensor]
"""Keys and values [L, H, P, D]."""

_STEP = 37  # To find a model's rotation, one token is read at two positions that are this far apart.
_TOLERANCE = 0.03  # The error allowed then, as a share of a key's length. bfloat16 alone takes a fifth of that.

# Each model's latest prefix. The packs of one library nearly always share it.
_prefixes: weakref.WeakKeyDictionary[PreTrainedModel, tuple[Hashable, Prefix]] = weakref.WeakKeyDictionary()
_rotations: weakref.WeakKeyDictionary[PreTrainedModel, dict[Hashable, list[Rotation]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ModelPlacer:
    model: PreTrainedModel

    @property
    def variant(self) -> Hashable:
        return architecture_of(self.model.config), self.model.dtype, self.model.device

    def size(self, header: Header, index: int) -> int:
        return loaded_bytes(header, index, self.model.dtype, input_device(self.model))

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        return place_part(contents, index, self.model, part)


def loaded_bytes(header: Header, index: int, dtype: torch.dtype, device: torch.device) -> int:
    """An upper bound for a part: it counts the prefix, and a page of padding for each head."""
    own, part = header.model, header.parts[index]
    num_heads = own.heads * len(own.windows)
    per_head = header.prefix.tokens + (own.full_slots(part.tokens) if part.is_pending else part.slots) / num_heads
    page, slot_bytes = page_size(per_head, device), 2 * own.head_size * dtype.itemsize
    if header.memory_bits <= 8 and not part.is_pending:
        slot_bytes = 2 * own.head_size + -(-4 * own.head_size * dtype.itemsize // page)
    return round(num_heads * (per_head + page)) * (slot_bytes + 8) + own.state_bytes


@torch.inference_mode(False)
def place_part(contents: Contents, index: int, model: PreTrainedModel, part: PartTensors | None = None) -> Context:
    """part has its tensors, if they have been read already. A part that has no slots yet is read from its text."""
    header, info, part = contents.header, contents.header.parts[index], part or contents.parts[index]()
    if not info.is_pending:
        return place(model, header.model, prefix_of(contents, model), part, info.tokens, header.memory_bits)
    assert part.token_ids is not None
    architecture_of(model.config).check_room(header.prefix.tokens + len(part.token_ids), 1)
    context = prefill(model, contents.prefix.token_ids.tolist() + part.token_ids.tolist()).context()
    return replace(context, frequencies=frequencies_of(model)).with_text_of(part)


@torch.inference_mode(False)  # The context outlives this call, and may meet a forward pass that records gradients.
def place(
    model: PreTrainedModel, identity: ModelIdentity, prefix: Prefix, part: PartTensors, num_tokens: int, bits: int
) -> Context:
    """Each head gets the prefix and then its slots. A layer that runs on another device moves there when first used."""
    architecture, device = architecture_of(model.config), input_device(model)
    num_prefix, slots = prefix[0].shape[2], as_slots(part.slots(identity.head_size))
    layers = zip(*prefix, slots.shifted(num_prefix).split(architecture.num_heads), strict=True)
    joined = (concatenate(Slots.exact(keys, values).to(device), own.to(device)) for keys, values, own in layers)
    pages = paginate_layers(joined, num_prefix + len(slots) / len(slots.counts), model.dtype, device, bits)
    states = (*prefix, slots.keys, slots.values)
    if model.dtype == torch.float16 and not all(each.half().isfinite().all() for each in states):
        raise ModelError("This pack holds numbers too large for float16. Run the model in bfloat16 or float32.")
    empty = empty_context(architecture, model.dtype, frequencies=identity.frequencies)
    return empty.followed_by(pages, num_prefix + num_tokens, state_tensor(part)).with_text_of(part)


def prefix_of(contents: Contents, model: PreTrainedModel) -> Prefix:
    """The prefix as the pack stores it, or else read from its tokens at the pack's rotary frequencies."""
    stored, own = contents.prefix, contents.header.model
    if stored.keys is not None and stored.values is not None:
        return torch.from_numpy(stored.keys.astype(np.float32)), torch.from_numpy(stored.values.astype(np.float32))
    token_ids = stored.token_ids.tolist()
    key = tuple(token_ids), model.dtype, own.weight_layout, own.weight_samples, repr(own.frequencies)
    known_key, prefix = _prefixes.get(model, (None, None))
    if prefix is None or known_key != key:
        check_tokens(token_ids, model.get_input_embeddings().num_embeddings)
        start = empty_context(architecture_of(model.config), model.dtype, frequencies=own.frequencies)
        full = read_on(model, prefill(model, []).behind(start), token_ids)
        prefix = full.first(len(token_ids))
        _prefixes[model] = key, prefix
    return prefix


def as_slots(arrays: SlotArrays) -> Slots:
    return Slots(*map(torch.from_numpy, (arrays.keys, arrays.values, arrays.bias, arrays.origins, arrays.offsets)))


def as_arrays(slots: Slots) -> SlotArrays:
    keys, values, bias = (each.detach().cpu().float().numpy() for each in (slots.keys, slots.values, slots.bias))
    return SlotArrays(keys, values, bias, slots.origins.numpy(), slots.offsets.numpy())


def state_array(state: Tensor | None) -> Floats | None:
    return None if state is None else state.numpy()


def state_tensor(part: PartTensors) -> Tensor | None:
    return None if part.state is None else torch.from_numpy(part.state)


def rotations_for(model: PreTrainedModel, context: Context) -> list[Rotation]:
    """Each layer's rotation of the tokens that follow this context."""
    key, known = context.rotation_key, _rotations.setdefault(model, {})
    if key not in known:
        known[key] = _find_rotations(model, context)
    return known[key]


@torch.no_grad()
def _find_rotations(model: PreTrainedModel, context: Context) -> list[Rotation]:
    """A token that sees only itself has the same keys wherever it stands, but for their rotation."""
    head_size = context.architecture.head_size
    none = Rotation.of(torch.zeros(0), head_size)
    if not context.frequencies:  # Learned positions are added to the input, and no rotation moves them.
        return [none] * context.architecture.num_layers
    empty, runs = replace(context.without_slots(), rotations=None), []
    token = model.get_input_embeddings().num_embeddings // 3
    for position in (context.num_tokens, context.num_tokens + _STEP):
        inputs = inputs_for(model, replace(empty, num_tokens=position), [[token]])
        model.base_model(**inputs, use_cache=True)
        runs.append([layer.keys[0].float() for layer in inputs[CACHE_ARGUMENT].layers])
    tables: Iterable[Any] = context.frequencies.values()
    if context.is_past_rope_switch:  # Those passes have put LongRoPE's second set of frequencies in place.
        tables = [module.inv_freq for _, module in rotary_modules(model)]
    frequencies = [torch.as_tensor(table).cpu().double() for table in tables]
    folded = [each.repeat_interleave(context.architecture.fold) for each in frequencies]
    candidates = [none, *(Rotation.of(each, head_size) for each in folded if 2 * len(each) <= head_size)]
    for each in frequencies:
        candidates += [Rotation.of(each, head_size), Rotation.of(each, head_size, is_interleaved=True)]
    rotations = []
    for before, after in zip(*runs, strict=True):
        errors = [float((each.move(before, _STEP) - after).norm()) for each in candidates]
        if not min(errors) <= _TOLERANCE * float(after.norm()):
            raise ModelError("This model's rotation is unknown to kvpack, so parts cannot be joined. Use --top-k 1.")
        rotations.append(candidates[errors.index(min(errors))])
    return rotations
