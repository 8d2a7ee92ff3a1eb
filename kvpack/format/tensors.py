"""The tensors of a pack, in groups that are each checked and read on their own. They are NumPy arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from kvpack.format import coded
from kvpack.format.header import PrefixInfo
from kvpack.format.rounded import KeyCodes, decode_keys, decode_values, encode_keys, encode_values
from kvpack.format.slots import Floats, SlotArrays, heads_of

Array = NDArray[Any]

DTYPE_CODES: dict[np.dtype[Any], str] = {
    np.dtype(np.float32): "F32",
    np.dtype(np.float16): "F16",
    np.dtype(bfloat16): "BF16",
    np.dtype(np.uint8): "U8",
    np.dtype(np.uint16): "U16",
    np.dtype(np.uint32): "U32",
}


@dataclass(frozen=True)
class PrefixTensors:
    token_ids: Array  # [P]
    keys: Array | None = None  # [L, H, P, D], where the model cannot make them again from the tokens
    values: Array | None = None


@dataclass(frozen=True)
class PartTensors:
    """A part as it is stored. docs/format.md says which tensors go together. A part that waits for its fit has text."""

    offsets: Array | None = None  # [L × H + 1]
    keys: Array | None = None  # [S, D]
    values: Array | None = None  # [S, D]
    bias: Array | None = None  # [S]
    origins: Array | None = None  # [S]
    key_lows: Array | None = None  # [L × H, D], where keys and values are rounded
    key_steps: Array | None = None  # [L × H, D]
    value_steps: Array | None = None  # [S]
    stream: Array | None = None  # The bytes of coded slots, in place of all those but the offsets.
    state: Array | None = None  # [the model's state_size], in float32
    text: Array | None = None  # UTF-8
    token_ids: Array | None = None  # [T]
    token_lengths: Array | None = None  # [T], in characters of the text

    @classmethod
    def of(cls, slots: SlotArrays, bits: int, state: Floats | None = None) -> "PartTensors":
        """Slots at 8 bits or more, without the part's text."""
        offsets, labels = stored_integers(slots.offsets), (slots.bias, stored_integers(slots.origins))
        if bits >= 16:
            return cls(
                offsets, stored_floats(slots.keys, bits), stored_floats(slots.values, bits), *labels, state=state
            )
        (keys, lows, steps), (values, value_steps) = encode_keys(slots), encode_values(slots.values)
        return cls(offsets, keys, values, *labels, lows, steps, value_steps, state=state)

    def slots(self, head_size: int) -> SlotArrays:
        """Raises ValueError for a stream that is broken."""
        assert self.offsets is not None
        offsets = self.offsets.astype(np.int64)
        if self.stream is not None:
            return coded.decode(self.stream, offsets, head_size)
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
