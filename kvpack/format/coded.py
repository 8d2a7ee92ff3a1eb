"""Slots at 4 bits and fewer: whole numbers of steps, whose size follows what an error would cost, in Deflate.

matching/rounding.py chooses the numbers. docs/format.md specifies the bytes. A slot's channels are those of its key and
then those of its value, so there are C = 2D.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpack.format.slots import Floats, Integers, SlotArrays, heads_of

BIAS_STEP = 1 / 32
STEPS_PER_OCTAVE = 4
MEAN_STEP = 0.5  # Of the channel's step.
# A stream is padded to a byte for so many numbers, so that a small file cannot unfold into all of a reader's memory.
MOST_NUMBERS_PER_BYTE = 32
_ESCAPE = 15

Numbers = NDArray[np.int32]


@dataclass(frozen=True)
class Grid:
    """What a part's numbers are counted in. Sizes are exponents: n stands for 2^(n / STEPS_PER_OCTAVE)."""

    means: Numbers  # [heads, C], in MEAN_STEP
    steps: Numbers  # [heads, C]
    scales: Numbers  # [S, 2]: a slot's key and its value each have their head's steps, made this much larger

    def spacing(self, heads: Integers) -> Floats:
        """The step of each number [S, C]."""
        return _size(self.steps)[heads] * np.repeat(_size(self.scales), self.steps.shape[1] // 2, axis=1)

    def centres(self, heads: Integers) -> Floats:
        return (self.means.astype(np.float32) * MEAN_STEP * _size(self.steps))[heads]


def coded_bytes(num_slots: int, num_heads: int, head_size: int, bits: int) -> int:
    """The most that a part's stream may take: its bits, and an allowance for each slot's labels and for the grid."""
    return num_slots * (2 * head_size * bits // 8 + 2) + 2 * num_heads * head_size + 128


def encode(grid: Grid, codes: Numbers, bias: Floats, origins: Integers, offsets: Integers) -> NDArray[np.uint8]:
    """codes [S, C] counts the steps from each channel's mean."""
    heads, coarser = heads_of(offsets), _coarser(grid.scales, codes.shape[1])
    has_slots, totals = np.diff(offsets) > 0, np.zeros(grid.steps.shape)
    totals[has_slots] = np.add.reduceat(abs(codes) * _size(coarser), offsets[:-1][has_slots])
    spreads = np.log2(totals / np.maximum(np.diff(offsets), 1)[:, None] + 0.25).round().astype(np.int32)
    steps = np.diff(grid.steps, axis=1, prepend=0)
    labels = [(bias / BIAS_STEP).round(), np.diff(origins, prepend=0), *grid.scales.T]
    ordered = codes.ravel()[_order(spreads[heads], coarser)]
    # Matches are of no use among random numbers, and with runs alone Deflate is many times faster.
    packer = zlib.compressobj(9, wbits=-15, memLevel=8, strategy=zlib.Z_RLE)
    data = b"".join(
        packer.compress(piece) + packer.flush(zlib.Z_BLOCK)
        for numbers in (grid.means, steps, spreads, *labels, ordered)
        for piece in _as_bytes(numbers.astype(np.int32).ravel())
    )
    data = (data + packer.flush()).ljust(codes.size // MOST_NUMBERS_PER_BYTE, b"\0")
    return np.frombuffer(data, np.uint8)


def decode(data: NDArray[np.uint8], offsets: Integers, head_size: int) -> SlotArrays:
    """Raises ValueError for bytes that are no such stream."""
    heads, num_channels = heads_of(offsets), 2 * head_size
    if len(data) < len(heads) * num_channels // MOST_NUMBERS_PER_BYTE:
        raise ValueError("The stream is too short.")
    reader = _Reader(data.tobytes())
    means, steps, spreads = (reader.numbers(len(offsets) - 1, num_channels) for _ in range(3))
    bias, gaps, *scales = (reader.numbers(len(heads)) for _ in range(4))
    grid = Grid(means, steps.cumsum(axis=1, dtype=np.int32), np.stack(scales, axis=1))
    codes = np.empty((len(heads), num_channels), np.float32)
    codes.ravel()[_order(spreads[heads], _coarser(grid.scales, num_channels))] = reader.numbers(codes.size)
    states = codes * grid.spacing(heads) + grid.centres(heads)
    origins = gaps.cumsum(dtype=np.int64)
    return SlotArrays(
        states[:, :head_size], states[:, head_size:], bias.astype(np.float32) * BIAS_STEP, origins, offsets
    )


def _size(exponents: Numbers) -> Floats:
    return np.exp2(exponents.astype(np.float32) / STEPS_PER_OCTAVE)


def _coarser(scales: Numbers, num_channels: int) -> Numbers:
    return np.repeat(scales, num_channels // 2, axis=1)


def _order(spreads: Numbers, coarser: Numbers) -> Integers:
    """Numbers of like size stand together, so that each of Deflate's blocks gets a Huffman code that suits them."""
    return (STEPS_PER_OCTAVE * spreads - coarser).clip(-128, 127).astype(np.int8).ravel().argsort(kind="stable")


def _as_bytes(numbers: Numbers) -> Iterator[bytes]:
    """Two numbers share a byte, since a Huffman code spends at least one bit on each byte."""
    folded = ((numbers << 1) ^ (numbers >> 31)).view(np.uint32)
    small = np.pad(np.minimum(folded, _ESCAPE).astype(np.uint8), (0, len(folded) % 2))
    yield (small[0::2] | small[1::2] << 4).tobytes()
    beyond = (folded[folded >= _ESCAPE] - _ESCAPE).astype("<u4").view(np.uint8).reshape(-1, 4)
    yield beyond[:, 0].tobytes()
    yield beyond[:, 1:].T.tobytes()


class _Reader:
    """Inflates no more than is asked for."""

    def __init__(self, data: bytes) -> None:
        self._data, self._stream = data, zlib.decompressobj(wbits=-15)

    def numbers(self, *shape: int) -> Numbers:
        count = int(np.prod(shape))
        pairs = self._bytes((count + 1) // 2)
        folded = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count].astype(np.uint32)
        large = np.flatnonzero(folded == _ESCAPE)
        folded[large] += self._bytes(4 * len(large)).reshape(4, -1).T.copy().view("<u4").ravel()
        return ((folded >> 1).astype(np.int32) ^ -(folded & 1).astype(np.int32)).reshape(shape)

    def _bytes(self, count: int) -> NDArray[np.uint8]:
        if not count:  # To zlib, a limit of 0 is no limit.
            return np.zeros(0, np.uint8)
        try:
            piece = self._stream.decompress(self._data, count)
        except zlib.error as error:
            raise ValueError(error) from error
        self._data = self._stream.unconsumed_tail
        if len(piece) < count:
            raise ValueError("The stream ends early.")
        return np.frombuffer(piece, np.uint8)
