"""A part's slots as NumPy arrays, which engines without torch can read, and the two codecs that make them smaller.

docs/format.md specifies the bytes of both. S counts slots, D is the head size, and "heads" counts those of all layers.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Codes = NDArray[np.uint8]
Numbers = NDArray[np.int32]
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class SlotArrays:
    """The slots of all heads end to end. Head h of layer l has those from offsets[l × H + h] to the next offset."""

    keys: Floats  # [S, D]
    values: Floats  # [S, D]
    bias: Floats  # [S]
    origins: Integers  # [S], the token of the part that each slot came from
    offsets: Integers  # [L × H + 1]

    @property
    def counts(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def heads(self) -> Integers:
        return heads_of(self.offsets)

    def followed_by(self, other: "SlotArrays", num_tokens: int) -> "SlotArrays":
        """In each head, these slots and then the other's. num_tokens is how many tokens these slots stand for."""
        order = np.concatenate([self.heads, other.heads]).argsort(kind="stable")
        return SlotArrays(
            np.concatenate([self.keys, other.keys])[order],
            np.concatenate([self.values, other.values])[order],
            np.concatenate([self.bias, other.bias])[order],
            np.concatenate([self.origins, other.origins + num_tokens])[order],
            self.offsets + other.offsets,
        )


def heads_of(offsets: Integers) -> Integers:
    """The head of each slot [S]."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


# Slots at 8 bits, and at 4 bits in formats 1 and 2. Keys have a range for each head and channel, because a few channels
# carry large, steady numbers that would swamp a scale shared with the others. Values have a scale for each slot.

_MAX_CODE = 255
_BFLOAT_ERROR = 2**-8  # The most that bfloat16 changes a number by, as a share of it.


class KeyCodes(NamedTuple):
    codes: Codes  # [S, D], or [S, D / 2] at 4 bits
    lows: Array  # [heads, D]
    steps: Array  # [heads, D]


def encode_keys(slots: SlotArrays) -> KeyCodes:
    """The ranges are kept in bfloat16, and rounded outward so that every key stays inside."""
    from ml_dtypes import bfloat16  # Its import takes most of a second, and many modules need only the types above.

    lows, highs = np.zeros((2, len(slots.counts), slots.keys.shape[1]), np.float32)
    starts, has_slots = slots.offsets[:-1], slots.counts > 0
    lows[has_slots] = np.minimum.reduceat(slots.keys, starts[has_slots])
    highs[has_slots] = np.maximum.reduceat(slots.keys, starts[has_slots])
    nearest = lows.astype(bfloat16)
    lows = np.where(nearest <= lows, nearest, (lows - _BFLOAT_ERROR * abs(lows)).astype(bfloat16))
    exact = (highs - lows) / _MAX_CODE
    steps = np.where(exact.astype(bfloat16) >= exact, exact, exact * (1 + _BFLOAT_ERROR)).astype(bfloat16)
    scaled = (slots.keys - lows.astype(np.float32)[slots.heads]) / _divisor(steps)[slots.heads]
    return KeyCodes(_codes(scaled), lows, steps)


def decode_keys(keys: KeyCodes, heads: Integers, bits: int = 8) -> Floats:
    """heads [S] has the head of each slot."""
    levels = _levels(keys.codes, bits)
    levels *= keys.steps.astype(np.float32).take(heads, axis=0)
    levels += keys.lows.astype(np.float32).take(heads, axis=0)
    return levels


def encode_values(values: Floats) -> tuple[Codes, Array]:
    """values [S, D] -> their codes, and a step for each slot [S]."""
    from ml_dtypes import bfloat16

    steps = (abs(values).max(axis=1) / (_MAX_CODE / 2)).astype(bfloat16)
    return _codes(values / _divisor(steps)[:, None] + _MAX_CODE / 2), steps


def decode_values(codes: Codes, steps: Array, bits: int = 8) -> Floats:
    levels = _levels(codes, bits)
    levels -= (2**bits - 1) / 2
    levels *= steps.astype(np.float32)[:, None]
    return levels


def _divisor(steps: Array) -> Floats:
    return np.maximum(steps.astype(np.float32), 1e-30)


def _codes(levels: Array) -> Codes:
    return levels.round().clip(0, _MAX_CODE).astype(np.uint8)


def _levels(codes: Codes, bits: int) -> Floats:
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), 2 * codes.shape[1])
    return codes.astype(np.float32)


# Coded slots, at 4 bits and fewer. Each number is stored as a whole count of steps, and the counts are compressed with
# Deflate. The build chooses smaller steps where an error would cost more. A slot has C = 2D channels: those of its key,
# and then those of its value.

_BIAS_STEP = 1 / 32
STEPS_PER_OCTAVE = 4
MEAN_STEP = 0.5  # Of the channel's step.
# A stream is padded to one byte for this many numbers, so that a small file cannot expand to fill a reader's memory.
_MOST_NUMBERS_PER_BYTE = 32
_ESCAPE = 15  # A half byte with this value says that the rest of its number follows later.


@dataclass(frozen=True)
class Grid:
    """The steps that a part's numbers are counted in. Sizes are exponents: n stands for 2^(n / STEPS_PER_OCTAVE)."""

    means: Numbers  # [heads, C], in MEAN_STEP
    steps: Numbers  # [heads, C]
    scales: Numbers  # [S, 2], the factors on its head's steps for a slot's key and for its value

    def spacing(self, heads: Integers) -> Floats:
        """The step of each number [S, C]."""
        return _size(self.steps)[heads] * np.repeat(_size(self.scales), self.steps.shape[1] // 2, axis=1)

    def centres(self, heads: Integers) -> Floats:
        return (self.means.astype(np.float32) * MEAN_STEP * _size(self.steps))[heads]


def coded_bytes(num_slots: int, num_heads: int, head_size: int, bits: int) -> int:
    """The most that a part's stream may take: its bits, and an allowance for biases, origins, scales and the grid."""
    return num_slots * (2 * head_size * bits // 8 + 2) + 2 * num_heads * head_size + 128


def encode_stream(grid: Grid, codes: Numbers, bias: Floats, origins: Integers, offsets: Integers) -> Codes:
    """codes [S, C] counts the steps from each channel's mean."""
    heads, scales = heads_of(offsets), _by_channel(grid.scales, codes.shape[1])
    has_slots, totals = np.diff(offsets) > 0, np.zeros(grid.steps.shape)
    totals[has_slots] = np.add.reduceat(abs(codes) * _size(scales), offsets[:-1][has_slots])
    spreads = np.log2(totals / np.maximum(np.diff(offsets), 1)[:, None] + 0.25).round().astype(np.int32)
    steps = np.diff(grid.steps, axis=1, prepend=0)
    labels = [(bias / _BIAS_STEP).round(), np.diff(origins, prepend=0), *grid.scales.T]
    ordered = codes.ravel()[_order(spreads[heads], scales)]
    # Random numbers have no repeated strings to find, and Deflate is many times faster when it looks only for runs.
    packer = zlib.compressobj(9, wbits=-15, memLevel=8, strategy=zlib.Z_RLE)
    data = b"".join(
        packer.compress(piece) + packer.flush(zlib.Z_BLOCK)
        for numbers in (grid.means, steps, spreads, *labels, ordered)
        for piece in _as_bytes(numbers.astype(np.int32).ravel())
    )
    data = (data + packer.flush()).ljust(codes.size // _MOST_NUMBERS_PER_BYTE, b"\0")
    return np.frombuffer(data, np.uint8)


def decode_stream(data: Codes, offsets: Integers, head_size: int) -> SlotArrays:
    """Raises ValueError if the bytes are not a valid stream."""
    heads, num_channels = heads_of(offsets), 2 * head_size
    if len(data) < len(heads) * num_channels // _MOST_NUMBERS_PER_BYTE:
        raise ValueError("The stream is too short.")
    reader = _StreamReader(data.tobytes())
    means, steps, spreads = (reader.numbers(len(offsets) - 1, num_channels) for _ in range(3))
    bias, gaps, *scales = (reader.numbers(len(heads)) for _ in range(4))
    grid = Grid(means, steps.cumsum(axis=1, dtype=np.int32), np.stack(scales, axis=1))
    codes = np.empty((len(heads), num_channels), np.float32)
    codes.ravel()[_order(spreads[heads], _by_channel(grid.scales, num_channels))] = reader.numbers(codes.size)
    states = codes * grid.spacing(heads) + grid.centres(heads)
    keys, values = states[:, :head_size], states[:, head_size:]
    return SlotArrays(keys, values, bias.astype(np.float32) * _BIAS_STEP, gaps.cumsum(dtype=np.int64), offsets)


def _size(exponents: Numbers) -> Floats:
    return np.exp2(exponents.astype(np.float32) / STEPS_PER_OCTAVE)


def _by_channel(scales: Numbers, num_channels: int) -> Numbers:
    return np.repeat(scales, num_channels // 2, axis=1)


def _order(spreads: Numbers, scales: Numbers) -> Integers:
    """Put numbers of similar size together, so that each of Deflate's blocks gets a Huffman code that suits them."""
    return (STEPS_PER_OCTAVE * spreads - scales).clip(-128, 127).astype(np.int8).ravel().argsort(kind="stable")


def _as_bytes(numbers: Numbers) -> Iterator[bytes]:
    """Two numbers share a byte, since a Huffman code spends at least one bit on each byte."""
    folded = ((numbers << 1) ^ (numbers >> 31)).view(np.uint32)
    small = np.pad(np.minimum(folded, _ESCAPE).astype(np.uint8), (0, len(folded) % 2))
    yield (small[0::2] | small[1::2] << 4).tobytes()
    beyond = (folded[folded >= _ESCAPE] - _ESCAPE).astype("<u4").view(np.uint8).reshape(-1, 4)
    yield beyond[:, 0].tobytes()
    yield beyond[:, 1:].T.tobytes()


class _StreamReader:
    """Decompresses only as many bytes as are asked for, so that a hostile stream cannot fill the memory."""

    def __init__(self, data: bytes) -> None:
        self._data, self._stream = data, zlib.decompressobj(wbits=-15)

    def numbers(self, *shape: int) -> Numbers:
        count = int(np.prod(shape))
        pairs = self._bytes((count + 1) // 2)
        folded = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count].astype(np.uint32)
        large = np.flatnonzero(folded == _ESCAPE)
        folded[large] += self._bytes(4 * len(large)).reshape(4, -1).T.copy().view("<u4").ravel()
        return ((folded >> 1).astype(np.int32) ^ -(folded & 1).astype(np.int32)).reshape(shape)

    def _bytes(self, count: int) -> Codes:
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
