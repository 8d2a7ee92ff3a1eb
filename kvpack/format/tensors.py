"""The tensors of a pack, and what a reader requires of them. The prefix and each part are groups, checked on their own.

A checksum shows only that a group is as it was written. Anyone can write a pack, so its contents are checked too.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from kvpack.format.header import Header, PartInfo, PrefixInfo
from kvpack.format.slots import (
    Array,
    Floats,
    Integers,
    KeyCodes,
    SlotArrays,
    decode_keys,
    decode_stream,
    decode_values,
    encode_keys,
    encode_values,
    heads_of,
)

DTYPE_CODES: dict[np.dtype[Any], str] = {
    np.dtype(np.float32): "F32",
    np.dtype(np.float16): "F16",
    np.dtype(bfloat16): "BF16",
    np.dtype(np.uint8): "U8",
    np.dtype(np.uint16): "U16",
    np.dtype(np.uint32): "U32",
}
_FLOAT, _INTEGER = ("F32", "F16", "BF16"), ("U8", "U16", "U32")


@dataclass(frozen=True)
class PrefixTensors:
    token_ids: Array  # [P]
    keys: Array | None = None  # [L, H, P, D], only where the header has prefix.has_states
    values: Array | None = None


@dataclass(frozen=True)
class PartTensors:
    """A part as it is stored. docs/format.md says which tensors go together. A pending part has only its text."""

    offsets: Array | None = None  # [L × H + 1]
    keys: Array | None = None  # [S, D]
    values: Array | None = None  # [S, D]
    bias: Array | None = None  # [S]
    origins: Array | None = None  # [S]
    key_lows: Array | None = None  # [L × H, D], only at 8 bits or fewer
    key_steps: Array | None = None  # [L × H, D]
    value_steps: Array | None = None  # [S]
    stream: Array | None = None  # The bytes of coded slots, which replace all of the above but the offsets.
    state: Array | None = None  # [the model's state_size], in float32
    text: Array | None = None  # UTF-8
    token_ids: Array | None = None  # [T]
    token_lengths: Array | None = None  # [T], in characters of the text

    @classmethod
    def of(cls, slots: SlotArrays, bits: int, state: Floats | None = None) -> "PartTensors":
        """Slots at 8 bits or more, without the part's text."""
        offsets, labels = stored_integers(slots.offsets), (slots.bias, stored_integers(slots.origins))
        if bits >= 16:
            keys, values = stored_floats(slots.keys, bits), stored_floats(slots.values, bits)
            return cls(offsets, keys, values, *labels, state=state)
        (keys, lows, steps), (values, value_steps) = encode_keys(slots), encode_values(slots.values)
        return cls(offsets, keys, values, *labels, lows, steps, value_steps, state=state)

    def slots(self, head_size: int) -> SlotArrays:
        """The slots, decoded. Raises ValueError for a broken stream."""
        assert self.offsets is not None
        offsets = self.offsets.astype(np.int64)
        if self.stream is not None:
            return decode_stream(self.stream, offsets, head_size)
        assert self.keys is not None and self.values is not None and self.bias is not None and self.origins is not None
        if self.key_lows is None or self.key_steps is None or self.value_steps is None:
            keys, values = self.keys.astype(np.float32, copy=False), self.values.astype(np.float32, copy=False)
        else:
            bits = 8 if self.keys.shape[1] == head_size else 4
            keys = decode_keys(KeyCodes(self.keys, self.key_lows, self.key_steps), heads_of(offsets), bits)
            values = decode_values(self.values, self.value_steps, bits)
        return SlotArrays(keys, values, self.bias, self.origins.astype(np.int64), offsets)


def token_lengths(ends: Sequence[int], text: str) -> list[int]:
    """Each token's length, from where each ends. The first and the last take the white space around the text."""
    return [end - start for start, end in pairwise(accumulate([0, *ends[:-1], len(text)], max))]


def text_tensors(part: PartTensors, text: str, token_ids: Sequence[int], lengths: Sequence[int]) -> PartTensors:
    """The part with its text and tokens."""
    encoded = np.frombuffer(text.encode(), np.uint8)
    return replace(part, text=encoded, token_ids=stored_integers(token_ids), token_lengths=stored_integers(lengths))


def named(group: PrefixTensors | PartTensors) -> dict[str, Array]:
    """The tensors that the group has, by their names."""
    tensors = {field.name: getattr(group, field.name) for field in fields(group)}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def checksum(tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {DTYPE_CODES.get(tensor.dtype)} {','.join(map(str, tensor.shape))}\n".encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def prefix_info(prefix: PrefixTensors) -> PrefixInfo:
    has_states = prefix.keys is not None
    return PrefixInfo(tokens=len(prefix.token_ids), checksum=checksum(named(prefix)), has_states=has_states)


def raw_bytes(tensor: Array) -> memoryview:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def stored_floats(tensor: Floats, bits: int) -> Array:
    """At 16 bits, float16 for its precision, or bfloat16 where that would overflow."""
    if bits == 32:
        return tensor
    return tensor.astype(np.float16 if abs(tensor).max(initial=0) <= np.finfo(np.float16).max else bfloat16)


def stored_integers(values: Sequence[int] | Array) -> Array:
    """The values in the narrowest unsigned type that holds them."""
    array = np.asarray(values, dtype=np.int64)
    return array.astype(np.min_scalar_type(array.max(initial=0)))


# Checks: first of types and shapes, before a group is read, and then of its numbers


class Form(NamedTuple):
    """The safetensors types and the shape that a tensor may have."""

    types: tuple[str, ...]
    shape: tuple[int, ...] | None
    """None allows one dimension of any length."""

    def admits(self, code: str, shape: list[int]) -> bool:
        return code in self.types and (len(shape) == 1 if self.shape is None else tuple(shape) == self.shape)


def prefix_forms(header: Header) -> dict[str, Form]:
    model, tokens = header.model, header.prefix.tokens
    states = Form(_FLOAT, (len(model.windows), model.heads, tokens, model.head_size))
    forms = {"token_ids": Form(_INTEGER, (tokens,))}
    return forms | {"keys": states, "values": states} if header.prefix.has_states else forms


def part_forms(header: Header, part: PartInfo) -> dict[str, Form]:
    forms = {} if part.is_pending else _slot_forms(header, part)
    if header.source.has_text:
        by_token = Form(_INTEGER, (part.tokens,))
        forms |= {"text": Form(("U8",), None), "token_ids": by_token, "token_lengths": by_token}
    return forms


def _slot_forms(header: Header, part: PartInfo) -> dict[str, Form]:
    model, slots, bits = header.model, (part.slots,), header.settings.bits
    num_heads = len(model.windows) * model.heads
    forms = {"offsets": Form(_INTEGER, (num_heads + 1,))}
    if model.state_size:
        forms["state"] = Form(("F32",), (model.state_size,))
    if part.storage == "coded":
        return forms | {"stream": Form(("U8",), None)}
    # At 4 bits a byte holds two numbers, so an odd head size gets a width of -1, which no tensor has.
    width = model.head_size if bits > 4 else -1 if model.head_size % 2 else model.head_size // 2
    states = Form(_FLOAT if bits >= 16 else ("U8",), (part.slots, width))
    forms |= {"keys": states, "values": states, "bias": Form(("F32",), slots), "origins": Form(_INTEGER, slots)}
    if bits < 16:
        ranges = Form(("F32", "BF16"), (num_heads, model.head_size))
        forms |= {"key_lows": ranges, "key_steps": ranges, "value_steps": Form(("BF16",), slots)}
    return forms


def prefix_fault(prefix: PrefixTensors) -> str | None:
    return None if _are_finite(prefix.keys, prefix.values) else "has numbers that are not finite"


def part_fault(header: Header, info: PartInfo, part: PartTensors) -> str | None:
    """What is wrong with a part whose tensors have the right forms, in words that can follow its name."""
    if part.text is not None and not _is_tokenized(part.text, part.token_lengths):
        return "has text that is broken"
    if part.offsets is None:
        return None
    offsets = part.offsets.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != info.slots or (np.diff(offsets) < 0).any():
        return "has offsets that do not match its slots"
    with np.errstate(all="ignore"):
        try:
            origins, bias, numbers = _numbers_to_check(part, header.model.head_size)
        except ValueError:
            return "has coded slots that are broken"
        if not _are_finite(bias, *numbers, part.state):
            return "has numbers that are not finite"
    if header.settings.portable and bias.any():
        return "has a bias, though it is portable"
    return _origins_fault(header, info, origins.astype(np.int64), offsets)


def _numbers_to_check(part: PartTensors, head_size: int) -> tuple[Array, Array, list[Array | None]]:
    """The origins, the bias, and numbers that are finite if the keys and values are. 8-bit codes are not decoded."""
    if part.origins is None or part.bias is None:
        slots = part.slots(head_size)
        return slots.origins, slots.bias, [slots.keys, slots.values]
    if part.key_lows is None or part.key_steps is None or part.value_steps is None:
        return part.origins, part.bias, [part.keys, part.values]
    lows, steps, value_steps = (each.astype(np.float32) for each in (part.key_lows, part.key_steps, part.value_steps))
    return part.origins, part.bias, [lows + 255 * steps, 128 * value_steps]


def _origins_fault(header: Header, info: PartInfo, origins: Integers, offsets: Integers) -> str | None:
    """Origins ascend in each head. A sliding layer's window and a conversation's live tokens must all be there."""
    conversation, model, places = header.conversation, header.model, origins + info.tokens * heads_of(offsets)
    if ((origins < 0) | (origins >= info.tokens)).any() or (np.diff(places) <= 0).any():
        return "has slots that come from no token, or are out of order"
    num_live = 0 if conversation is None else info.tokens - (0, *conversation.ends)[conversation.compacted]
    layers = np.diff(offsets).reshape(-1, model.heads), offsets[1:].reshape(-1, model.heads)
    for window, counts, ends in zip(model.windows, *layers, strict=True):
        num_exact = num_live if window is None else min(info.tokens, window - 1)
        has_all = (counts >= num_exact if window is None else counts == num_exact).all()
        if not has_all or (num_exact and (origins[ends - num_exact] != info.tokens - num_exact).any()):
            return "lacks tokens that must be exact"
    return None


def _is_tokenized(text: Array, lengths: Array | None) -> bool:
    try:
        return lengths is not None and len(text.tobytes().decode()) == lengths.sum(dtype=np.int64)
    except UnicodeDecodeError:
        return False


def _are_finite(*tensors: Array | None) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors if tensor is not None)
