"""Slots and live tokens, laid out as attention.h reads them. Each head is cut into tiles of 16 slots."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE = 16
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tiles:
    """The fields are those of the C struct, in its order. "heads" counts those of all layers."""

    keys: NDArray[Any]  # [tiles, D, TILE], float32 or 8-bit codes
    values: NDArray[Any]  # [tiles, TILE, D]
    starts: Integers  # [heads], each head's first tile
    counts: Integers  # [heads], each head's slots
    bias: Floats | None = None  # [tiles, TILE]
    origins: NDArray[np.int32] | None = None  # [tiles, TILE], or None if each token has its slot
    key_ranges: Floats | None = None  # [heads, 2, D], the lows and the steps of codes
    value_steps: Floats | None = None  # [tiles, TILE]

    @classmethod
    def of(
        cls,
        offsets: Integers,
        keys: NDArray[Any],
        values: NDArray[Any],
        bias: Floats,
        origins: Integers,
        coding: Sequence[NDArray[Any]] = (),
    ) -> "Tiles":
        """From all heads' slots end to end. 8-bit codes come with the keys' lows and steps, and the values' steps."""
        counts = np.diff(offsets)
        num_tiles = -(-counts // TILE)
        starts = num_tiles.cumsum() - num_tiles
        places = np.repeat(offsets[:-1] - TILE * starts, TILE * num_tiles) + np.arange(TILE * num_tiles.sum())

        def tiled(array: NDArray[Any], dtype: Any) -> Any:
            """The padding repeats other slots. The kernel never weighs it."""
            return array.astype(dtype, copy=False).take(places.reshape(-1, TILE), axis=0, mode="clip")

        dtype = np.uint8 if coding else np.float32
        states = np.ascontiguousarray(tiled(keys, dtype).swapaxes(1, 2)), tiled(values, dtype)
        steps = (np.stack(coding[:2], axis=1).astype(np.float32), tiled(coding[2], np.float32)) if coding else ()
        return cls(*states, starts, counts, tiled(bias, np.float32), tiled(origins, np.int32), *steps)

    @cached_property
    def struct(self) -> ctypes.Array[ctypes.c_void_p]:
        arrays = [getattr(self, field.name) for field in fields(self)]
        assert all(each is None or each.flags.c_contiguous for each in arrays)
        return (ctypes.c_void_p * len(arrays))(*(None if each is None else each.ctypes.data for each in arrays))


class LiveCache:
    """The keys and values of the tokens that have been read after a context. A pass adds to it in place."""

    def __init__(self, num_heads: int, head_size: int) -> None:
        """num_heads counts those of all layers."""
        self.num_tokens = 0
        """Lower it to forget the last tokens."""
        self.keys = np.zeros((num_heads, 0, head_size, TILE), np.float32)
        self.values = np.zeros((num_heads, 0, TILE, head_size), np.float32)

    def reserve(self, num_more: int) -> None:
        """Make room for more tokens. It grows by at least half, so that it is seldom copied."""
        if (needed := -(-(self.num_tokens + num_more) // TILE)) > self.keys.shape[1]:
            self._resize(max(needed, self.keys.shape[1] * 3 // 2))

    def first(self, count: int) -> "LiveCache":
        """A copy that has only the first tokens."""
        other = LiveCache(0, 0)
        other.num_tokens, other.keys, other.values = count, self.keys, self.values
        other._resize(-(-count // TILE))
        return other

    def tiles(self) -> Tiles:
        """A view of the tokens, which holds until the cache grows."""
        heads = np.arange(len(self.keys))
        keys, values = (each.reshape(-1, *each.shape[2:]) for each in (self.keys, self.values))
        return Tiles(keys, values, heads * self.keys.shape[1], np.full_like(heads, self.num_tokens))

    def states(self) -> tuple[Floats, Floats]:
        """The keys and the values [heads, N, D]."""
        shape = len(self.keys), self.keys.shape[1] * TILE, self.keys.shape[2]
        keys, values = (each.reshape(shape)[:, : self.num_tokens] for each in (self.keys.swapaxes(2, 3), self.values))
        return keys, values

    def _resize(self, num_tiles: int) -> None:
        used = -(-self.num_tokens // TILE)
        keys, values = (np.zeros((len(old), num_tiles, *old.shape[2:]), np.float32) for old in (self.keys, self.values))
        keys[:, :used], values[:, :used] = self.keys[:, :used], self.values[:, :used]
        self.keys, self.values = keys, values
