"""What a pack's tensors must be. A checksum shows only that they are as they were written, by whomever."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.format.header import Header, PartInfo
from kvpack.format.tensors import PartTensors, PrefixTensors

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
    return {"keys": states, "values": states, "token_ids": Form(_INTEGER, (tokens,))}


def part_forms(header: Header, part: PartInfo) -> dict[str, Form]:
    model, slots, bits = header.model, (part.slots,), header.settings.bits
    num_heads = len(model.windows) * model.heads
    # An odd head size has no form at 4 bits.
    width = model.head_size if bits > 4 else -1 if model.head_size % 2 else model.head_size // 2
    states = Form(_FLOAT if bits >= 16 else ("U8",), (part.slots, width))
    forms = {"keys": states, "values": states, "bias": Form(("F32",), slots), "origins": Form(_INTEGER, slots)}
    forms["offsets"] = Form(_INTEGER, (num_heads + 1,))
    if bits < 16:
        ranges = Form(("F32",), (num_heads, model.head_size))
        forms |= {"key_lows": ranges, "key_steps": ranges, "value_steps": Form(("BF16",), slots)}
    if model.state_size:
        forms["state"] = Form(("F32",), (model.state_size,))
    if header.source.has_text:
        by_token = Form(_INTEGER, (part.tokens,))
        forms |= {"text": Form(("U8",), None), "token_ids": by_token, "token_lengths": by_token}
    return forms


def prefix_fault(prefix: PrefixTensors) -> str | None:
    return None if _are_finite(prefix.keys, prefix.values) else "has numbers that are not finite"


def part_fault(header: Header, info: PartInfo, part: PartTensors) -> str | None:
    """The end of a sentence, for tensors of the right forms."""
    offsets, origins = part.offsets.long(), part.origins.long()
    counts = offsets.diff()
    if offsets[0] != 0 or offsets[-1] != info.slots or (counts < 0).any():
        return "has offsets that do not match its slots"
    places = origins + info.tokens * torch.arange(len(counts)).repeat_interleave(counts)
    if (origins >= info.tokens).any() or (places.diff() <= 0).any():
        return "has slots that come from no token, or are out of order"
    talk, model = header.conversation, header.model
    num_live = 0 if talk is None else info.tokens - (0, *talk.ends)[talk.compacted]
    for window, own, ends in zip(
        model.windows, counts.view(-1, model.heads), offsets[1:].view(-1, model.heads), strict=True
    ):
        num_exact = num_live if window is None else min(info.tokens, window - 1)
        has_all = (own >= num_exact if window is None else own == num_exact).all()
        if not has_all or (num_exact and (origins[ends - num_exact] != info.tokens - num_exact).any()):
            return "lacks tokens that must be exact"
    if header.settings.portable and part.bias.any():
        return "has a bias, though it is portable"
    slots = part.slots()
    if not _are_finite(slots.bias, slots.keys, slots.values, part.state):
        return "has numbers that are not finite"
    return None if part.text is None or _is_tokenized(part.text, part.token_lengths) else "has text that is broken"


def _is_tokenized(text: Tensor, lengths: Tensor | None) -> bool:
    try:
        return lengths is not None and len(text.numpy().tobytes().decode()) == lengths.long().sum()
    except UnicodeDecodeError:
        return False


def _are_finite(*tensors: Tensor | None) -> bool:
    """The least and the greatest tell, in one pass and without a copy."""
    return all(
        bound.isfinite() for tensor in tensors if tensor is not None and tensor.numel() for bound in tensor.aminmax()
    )
