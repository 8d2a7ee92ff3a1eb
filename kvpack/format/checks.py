"""What a pack's tensors must be. A checksum shows only that they are as they were written, by whomever."""

from typing import NamedTuple

import numpy as np

from kvpack.format.header import Header, PartInfo
from kvpack.format.slots import Integers, heads_of
from kvpack.format.tensors import Array, PartTensors, PrefixTensors

_FLOAT, _INTEGER = ("F32", "F16", "BF16"), ("U8", "U16", "U32")


class Form(NamedTuple):
    types: tuple[str, ...]
    shape: tuple[int, ...] | None
    """None stands for any length."""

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
    # An odd head size has no form at 4 bits.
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
    """The end of a sentence, for tensors of the right forms."""
    if part.text is not None and not _is_tokenized(part.text, part.token_lengths):
        return "has text that is broken"
    if part.offsets is None:
        return None
    offsets = part.offsets.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != info.slots or (np.diff(offsets) < 0).any():
        return "has offsets that do not match its slots"
    with np.errstate(all="ignore"):
        try:
            origins, bias, numbers = _contents_of(part, header.model.head_size)
        except ValueError:
            return "has coded slots that are broken"
        if not _are_finite(bias, *numbers, part.state):
            return "has numbers that are not finite"
    if header.settings.portable and bias.any():
        return "has a bias, though it is portable"
    return _origins_fault(header, info, origins.astype(np.int64), offsets)


def _contents_of(part: PartTensors, head_size: int) -> tuple[Array, Array, list[Array | None]]:
    """Its origins, its bias, and numbers that are finite if its keys and values are. Only a stream is decoded."""
    if part.origins is None or part.bias is None:
        slots = part.slots(head_size)
        return slots.origins, slots.bias, [slots.keys, slots.values]
    if part.key_lows is None or part.key_steps is None or part.value_steps is None:
        return part.origins, part.bias, [part.keys, part.values]
    lows, steps, value_steps = (each.astype(np.float32) for each in (part.key_lows, part.key_steps, part.value_steps))
    return part.origins, part.bias, [lows + 255 * steps, 128 * value_steps]


def _origins_fault(header: Header, info: PartInfo, origins: Integers, offsets: Integers) -> str | None:
    talk, model, places = header.conversation, header.model, origins + info.tokens * heads_of(offsets)
    if ((origins < 0) | (origins >= info.tokens)).any() or (np.diff(places) <= 0).any():
        return "has slots that come from no token, or are out of order"
    num_live = 0 if talk is None else info.tokens - (0, *talk.ends)[talk.compacted]
    layers = np.diff(offsets).reshape(-1, model.heads), offsets[1:].reshape(-1, model.heads)
    for window, own, ends in zip(model.windows, *layers, strict=True):
        num_exact = num_live if window is None else min(info.tokens, window - 1)
        has_all = (own >= num_exact if window is None else own == num_exact).all()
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
