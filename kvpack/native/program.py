"""The Python side of program.c: quantised matrices, lists of operations, and the passes that they run on."""

import ctypes
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from kvpack.errors import ModelError
from kvpack.machine import num_threads
from kvpack.native.compiling import compiled
from kvpack.native.tiles import Floats, LiveCache, Tiles

BLOCK = 32  # This many neighbours in a row of a quantised matrix share a scale.
PANEL = 32  # Up to this many rows are stored, and multiplied, together.
HEAD_SIZES = range(16, 257, 16)
# Joined parts have the weighted power mean of their masses, with this power. docs/method.md gives the reasons.
SHARPNESS = 4.0
NO_COMPILER = "Install a C compiler, such as gcc or clang."
_SOURCE = Path(__file__).with_name("program.c")
_SPAN_TOKENS = 16  # The most tokens of one row that a thread attends for at a time.
_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float


class Kind(IntEnum):
    """What an operation does. x is its input and y its output, each with `width` floats for each token."""

    NORM = 0  # y = each `size` numbers of x over their root mean square, times data. number is the epsilon.
    ADD = 1  # y += x * number
    BIAS = 2  # y += data
    GATE = 3  # y *= silu(x)
    ROTATE = 4  # Each head of y is rotated to its token's position.
    PICK = 5  # y = those tokens of x whose logits are wanted
    ROUND = 6  # y = x in the form that a product reads
    MULTIPLY_8 = 7  # y = the rounded x times the matrix in data, which has `size` rows
    MULTIPLY_4 = 8
    STORE = 9  # The keys x and the values in data join the live tokens of layer `size`.
    ATTEND = 10  # y = the attention in layer `size` of the queries x, times number
    ATTEND_UNROTATED = 11  # The same, in a layer without rotary positions.


class Operation(NamedTuple):
    kind: Kind
    input: NDArray[Any] | None
    output: NDArray[Any] | None
    data: NDArray[Any] | None
    width: int
    size: int = 0
    number: float = 0.0
    is_picked: bool = False
    """Whether it is only for the tokens whose logits are wanted."""
    is_independent: bool = False
    """Whether it may start together with the operation before it."""


class Read(NamedTuple):
    """Some tiles, as one sequence reads them."""

    tiles: Tiles
    gains: Floats | None
    """What a focus adds to the logits of the slots from each token."""
    rotations: Floats | None
    """[N, D], which take each new token's queries to where these slots expect them."""
    log_weight: float | None
    """The log of its part's share, where several parts are joined."""
    ends_part: bool


class Row(NamedTuple):
    """One sequence's new tokens in a forward pass."""

    token_ids: Sequence[int]
    position: int
    num_logits: int
    """Logits are wanted after this many of its last tokens."""
    rotations: Floats
    """[N, D], to each token's position."""
    reads: Sequence[Read]
    live: LiveCache


def is_available() -> bool:
    return compiled(_SOURCE) is not None


def layout_digest() -> str:
    """Changes whenever the layout of a matrix may have, with the source or with the CPU."""
    return Path(_library()._name).name


@functools.cache
def _library() -> ctypes.CDLL:
    if (library := compiled(_SOURCE)) is None:
        raise ModelError(f"kvpack cannot compile its kernels here. {NO_COMPILER}")
    library.run.argtypes = [_POINTER, _INT, _POINTER, _POINTER, _POINTER]
    library.round_weights.argtypes = [_INT, _POINTER, _INT, _POINTER, _POINTER, _POINTER]
    library.lay_out.argtypes = [_INT, _POINTER, _POINTER, _POINTER, _INT, _INT, _POINTER]
    return library


@functools.cache
def threads() -> tuple[int, ThreadPoolExecutor]:
    """How many threads to compute with, and a pool of as many. A core's second hardware thread would gain nothing."""
    count = max(1, min(num_threads(), psutil.cpu_count(logical=False) or num_threads()))
    return count, ThreadPoolExecutor(count, "kvpack-native")


def rotations(angles: NDArray[Any]) -> Floats:
    """angles [N, D / 2] -> their cosines and then their sines [N, D]."""
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


def _address(array: NDArray[Any] | None) -> int | None:
    assert array is None or array.flags.c_contiguous
    return None if array is None else array.ctypes.data


def _struct(*types: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": [(f"field{at}", each) for at, each in enumerate(types)]})


_Operation = _struct(_INT, _POINTER, _POINTER, _POINTER, _INT, _INT, _FLOAT, _INT, _INT)
_Read = _struct(_POINTER, _POINTER, _POINTER, _FLOAT, _INT)
_Span = _struct(_POINTER, _POINTER, *[_INT] * 5)
_Pass = _struct(*[_POINTER] * 3, *[_INT] * 6, _FLOAT)


class Pass:
    """The rows of one forward pass. It makes room for their tokens in their caches, but does not count them there."""

    def __init__(self, rows: Sequence[Row], num_heads: int) -> None:
        self.rows, spans, picked, first = rows, [], list[int](), 0
        self.head_shape, self.num_attended = (num_heads, rows[0].rotations.shape[1]), 0
        self._held: list[Any] = []  # All that the C structs point into.
        for row in rows:
            row.live.reserve(count := len(row.token_ids))
            live, reads = row.live.tiles(), (_Read * len(row.reads))(*map(_as_struct, row.reads))
            self._held += [live, reads]
            for at in range(0, count, _SPAN_TOKENS):
                tokens = first + at, min(_SPAN_TOKENS, count - at), at, row.live.num_tokens + at
                spans.append((ctypes.addressof(live.struct), ctypes.addressof(reads), len(reads), *tokens))
            first += count
            picked += range(first - row.num_logits, first)
        self.token_ids, self.picked = [token for row in rows for token in row.token_ids], np.array(picked, np.int64)
        own, turns = (_Span * len(spans))(*spans), np.concatenate([row.rotations for row in rows])
        self._held += [own, turns]
        pointers = ctypes.addressof(own), _address(turns), _address(self.picked)
        self.struct = _Pass(
            *pointers, len(spans), first, len(picked), num_heads, turns.shape[1], threads()[0], SHARPNESS
        )


def _as_struct(read: Read) -> tuple[Any, ...]:
    pointers = ctypes.addressof(read.tiles.struct), _address(read.gains), _address(read.rotations)
    return *pointers, math.nan if read.log_weight is None else read.log_weight, read.ends_part


class Program:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self._held = operations
        structs = [(each.kind, *map(_address, each[1:4]), *each[4:]) for each in operations]
        self._operations = (_Operation * len(structs))(*structs)

    def run(self, own: Pass) -> None:
        """The caller does not wait for the pool. A thread of it that starts too late finds nothing left to do."""
        counters, function, (count, pool) = np.zeros((2, 16), np.int64), _library().run, threads()

        def work() -> None:
            function(self._operations, len(self._operations), ctypes.byref(own.struct), *map(_address, counters))

        for _ in range(count - 1):
            pool.submit(work)
        work()


class Blocks(NamedTuple):
    """Rows of a quantised matrix [N, K]. Each weight is its code times its block's scale, plus its block's low."""

    codes: NDArray[Any]  # [N, K], int8 at 8 bits, and uint8 from 0 to 15 at 4 bits
    scales: Floats  # [N, K / BLOCK]
    lows: Floats | None = None  # [N, K / BLOCK], only at 4 bits

    @classmethod
    def of(cls, weights: NDArray[Any], bits: int) -> "Blocks":
        """The weights [N, K], each rounded to the nearest code."""
        weights = np.ascontiguousarray(weights, np.float32)
        codes = np.empty(weights.shape, np.int8 if bits == 8 else np.uint8)
        scales, lows = np.empty((2, len(weights), weights.shape[1] // BLOCK), np.float32)
        _library().round_weights(bits, _address(weights), scales.size, *map(_address, (codes, scales, lows)))
        return cls(codes, scales, None if bits == 8 else lows)

    @property
    def bits(self) -> int:
        return 8 if self.lows is None else 4


class Matrix:
    """Quantised weights [N, K], as products.h lays them out. Its rows are padded to whole panels."""

    def __init__(self, shape: Sequence[int], bits: int, memory: NDArray[np.uint8]) -> None:
        """memory has as many zeros as num_bytes says."""
        assert shape[1] % BLOCK == 0 and len(memory) == self.num_bytes(shape, bits)
        self.num_rows, self.width, self.bits = -(-shape[0] // PANEL) * PANEL, shape[1], bits
        self._rows = memory.reshape(self.num_rows, -1)

    @staticmethod
    def num_bytes(shape: Sequence[int], bits: int) -> int:
        return -(-shape[0] // PANEL) * PANEL * shape[1] // BLOCK * (BLOCK + 2 if bits == 8 else BLOCK // 2 + 4)

    def fill(self, first_row: int, blocks: Blocks) -> None:
        count, codes = len(blocks.codes), np.ascontiguousarray(blocks.codes)
        assert first_row % PANEL == 0 and first_row + count <= self.num_rows
        assert (blocks.bits, codes.shape[1], codes.itemsize) == (self.bits, self.width, 1)
        halves = [None if each is None else each.astype(np.float16, order="C") for each in blocks[1:]]
        assert all(each is None or each.size * BLOCK == codes.size for each in halves)
        place = _address(self._rows[first_row:])
        _library().lay_out(self.bits, _address(codes), *map(_address, halves), count, self.width, place)

    def times(self, rounded: Floats, output: Floats, **flags: bool) -> Operation:
        kind = Kind.MULTIPLY_8 if self.bits == 8 else Kind.MULTIPLY_4
        return Operation(kind, rounded, output, self._rows, self.width, self.num_rows, 0.0, **flags)


def rounded_floats(width: int) -> int:
    """The room that a token's rounded state needs."""
    return width + width // BLOCK + 1
