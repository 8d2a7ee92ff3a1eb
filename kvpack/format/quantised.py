"""Slots at 8 or 4 bits.

Keys have a range for each head and channel, because a few channels carry large, steady numbers that would swamp a scale
shared with the others. Values have a scale for each slot.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.kernels.slots import Slots


class KeyCodes(NamedTuple):
    codes: Tensor  # [S, D], or [S, D / 2] at 4 bits
    lows: Tensor  # [heads, D]
    steps: Tensor  # [heads, D]


def encode_keys(slots: Slots, bits: int) -> KeyCodes:
    keys, heads = slots.keys, slots.heads
    empty, index = keys.new_zeros(len(slots.counts), keys.shape[1]), heads[:, None].expand_as(keys)
    lows, highs = (empty.scatter_reduce(0, index, keys, way, include_self=False) for way in ("amin", "amax"))
    steps = (highs - lows) / (2**bits - 1)
    return KeyCodes(_pack((keys - lows[heads]) / steps.clamp(min=1e-30)[heads], bits), lows, steps)


def decode_keys(keys: KeyCodes, heads: Tensor, bits: int) -> Tensor:
    """heads [S] has the head of each slot."""
    return _unpack(keys.codes, bits).mul_(keys.steps[heads]).add_(keys.lows[heads])


def encode_values(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """values [S, D] -> their codes, and a step for each slot [S]."""
    step = (values.abs().amax(dim=1) / _middle(bits)).bfloat16()
    return _pack(values / step.float().clamp(min=1e-30)[:, None] + _middle(bits), bits), step


def decode_values(codes: Tensor, step: Tensor, bits: int) -> Tensor:
    return (_unpack(codes, bits) - _middle(bits)) * step.float()[:, None]


def _middle(bits: int) -> float:
    return (2**bits - 1) / 2


def _pack(levels: Tensor, bits: int) -> Tensor:
    codes = levels.round().clamp(0, 2**bits - 1).to(torch.uint8)
    return codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4


def _unpack(codes: Tensor, bits: int) -> Tensor:
    return (codes if bits == 8 else torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)).float()
