"""The tensors of a pack, in groups that are each checked and read on their own."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from kvpack.format.quantised import KeyCodes, decode_keys, decode_values, encode_keys, encode_values
from kvpack.kernels.slots import Slots

DTYPE_CODES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
}


@dataclass(frozen=True)
class PrefixTensors:
    keys: Tensor  # [L, H, P, D]
    values: Tensor  # [L, H, P, D]
    token_ids: Tensor  # [P]


@dataclass(frozen=True)
class PartTensors:
    """The slots of all heads end to end. Head h of layer l has those from offsets[l × H + h] to the next offset."""

    keys: Tensor  # [S, D]
    values: Tensor  # [S, D]
    bias: Tensor  # [S]
    origins: Tensor  # [S], the index of the document token that each slot came from
    offsets: Tensor  # [L × H + 1]
    key_lows: Tensor | None = None  # [L × H, D], at 8 and 4 bits, where keys and values hold codes
    key_steps: Tensor | None = None  # [L × H, D]
    value_steps: Tensor | None = None  # [S]
    state: Tensor | None = None  # [the model's state_size], in float32
    text: Tensor | None = None  # UTF-8
    token_ids: Tensor | None = None  # [T]
    token_lengths: Tensor | None = None  # [T], in characters of the text

    def slots_per_head(self) -> list[int]:
        return self.offsets.long().diff().tolist()

    def slots(self) -> Slots:
        """The part's slots, with keys and values decoded to floats."""
        slots = Slots(self.keys, self.values, self.bias, self.origins.long(), self.offsets.long())
        if self.key_lows is None or self.key_steps is None or self.value_steps is None:
            return slots
        bits = 8 if self.keys.shape[1] == self.key_lows.shape[1] else 4
        keys = decode_keys(KeyCodes(self.keys, self.key_lows, self.key_steps), slots.heads, bits)
        return replace(slots, keys=keys, values=decode_values(self.values, self.value_steps, bits))

    @classmethod
    def of(cls, slots: Slots, bits: int, state: Tensor | None = None) -> "PartTensors":
        """Slots in their stored form, without the part's text."""
        slots = slots.to("cpu", torch.float32)
        labels = slots.bias, stored_integers(slots.origins), stored_integers(slots.offsets)
        if bits >= 16:
            return cls(stored_floats(slots.keys, bits), stored_floats(slots.values, bits), *labels, state=state)
        (keys, lows, steps), (values, value_steps) = encode_keys(slots, bits), encode_values(slots.values, bits)
        return cls(keys, values, *labels, key_lows=lows, key_steps=steps, value_steps=value_steps, state=state)


def named(group: PrefixTensors | PartTensors) -> dict[str, Tensor]:
    tensors = {field.name: getattr(group, field.name) for field in fields(group)}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {DTYPE_CODES.get(tensor.dtype)} {','.join(map(str, tensor.shape))}\n".encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def raw_bytes(tensor: Tensor) -> bytes | memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data if tensor.numel() else b""


def stored_floats(tensor: Tensor, bits: int) -> Tensor:
    """At 16 bits, float16 for its precision, or bfloat16 where that would overflow."""
    tensor = tensor.cpu()
    if bits == 32:
        return tensor.float()
    half = tensor.half()
    return half if half.isfinite().all() else tensor.bfloat16()


def stored_integers(values: Sequence[int] | Tensor) -> Tensor:
    """The values in the narrowest unsigned type that holds them."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    largest = int(tensor.max()) if tensor.numel() else 0
    return tensor.to(torch.uint8 if largest < 1 << 8 else torch.uint16 if largest < 1 << 16 else torch.uint32)
