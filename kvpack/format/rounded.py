"""Slots at 8 bits, and those at 4 bits that formats 1 and 2 have.

Keys have a range for each head and channel, because a few channels carry large, steady numbers that would swamp a scale
shared with the others. Values have a scale for each slot.
"""

from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from kvpack.format.slots import Floats, Integers, SlotArrays

_TOP = 255
_ROUNDING = 2**-8  # The most that bfloat16 changes a number by, as a share of it.


class KeyCodes(NamedTuple):
    codes: NDArray[np.uint8]  # [S, D], or [S, D / 2] at 4 bits
    lows: NDArray[Any]  # [heads, D]
    steps: NDArray[Any]  # [heads, D]


def encode_keys(slots: SlotArrays) -> KeyCodes:
    """The ranges are kept in bfloat16, and rounded outward so that every key stays inside."""
    lows, highs = np.zeros((2, len(slots.counts), slots.keys.shape[1]), np.float32)
    starts, has_slots = slots.offsets[:-1], slots.counts > 0
    lows[has_slots], highs[has_slots] = (
        way.reduceat(slots.keys, starts[has_slots]) for way in (np.minimum, np.maximum)
    )
    nearest = lows.astype(bfloat16)
    lows = np.where(nearest <= lows, nearest, (lows - _ROUNDING * abs(lows)).astype(bfloat16))
    exact = (highs - lows) / _TOP
    steps = np.where(exact.astype(bfloat16) >= exact, exact, exact * (1 + _ROUNDING)).astype(bfloat16)
    scaled = (slots.keys - lows.astype(np.float32)[slots.heads]) / _divisor(steps)[slots.heads]
    return KeyCodes(_codes(scaled), lows, steps)


def decode_keys(keys: KeyCodes, heads: Integers, bits: int = 8) -> Floats:
    """heads [S] has the head of each slot."""
    levels = _levels(keys.codes, bits)
    levels *= keys.steps.astype(np.float32).take(heads, axis=0)
    levels += keys.lows.astype(np.float32).take(heads, axis=0)
    return levels


def encode_values(values: Floats) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """values [S, D] -> their codes, and a step for each slot [S]."""
    steps = (abs(values).max(axis=1) / (_TOP / 2)).astype(bfloat16)
    return _codes(values / _divisor(steps)[:, None] + _TOP / 2), steps


def decode_values(codes: NDArray[np.uint8], steps: NDArray[Any], bits: int = 8) -> Floats:
    levels = _levels(codes, bits)
    levels -= (2**bits - 1) / 2
    levels *= steps.astype(np.float32)[:, None]
    return levels


def _divisor(steps: NDArray[Any]) -> Floats:
    return np.maximum(steps.astype(np.float32), 1e-30)


def _codes(levels: NDArray[Any]) -> NDArray[np.uint8]:
    return levels.round().clip(0, _TOP).astype(np.uint8)


def _levels(codes: NDArray[np.uint8], bits: int) -> Floats:
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), 2 * codes.shape[1])
    return codes.astype(np.float32)
