"""Read GGUF files, which are laid out as in ggml's docs/gguf.md. This needs no torch.

The gguf package's reader makes an array for each token of the vocabulary, which takes seconds. Here the tokens are
skipped until they are wanted, and the package only dequantises.
"""

import functools
import math
import mmap
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpack.engines.gguf.names import MAGIC, Located, hub_errors
from kvpack.errors import ModelError
from kvpack.format.slots import Floats, Integers

# Where mistral-common is installed, gguf imports it for its converters, which takes most of a second.
_is_hidden = sys.modules.setdefault("mistral_common", None) is None  # type: ignore[arg-type]
try:
    import gguf
    from gguf import GGMLQuantizationType as Kind
finally:
    if _is_hidden:
        del sys.modules["mistral_common"]

Bytes = NDArray[np.uint8]
Unpacked = tuple[NDArray[Any], Floats, Floats | None]  # Codes, and a scale and a low for each 32 of them.

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 1 << 28


class Strings:
    """An array of strings in a file, which are decoded on request."""

    def __init__(self, buffer: Any, starts: list[int]) -> None:
        self._buffer, self._starts = buffer, starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        return self._buffer[self._starts[index] + 8 : self._starts[index + 1]].decode(errors="replace")


@dataclass(frozen=True)
class Tensor:
    """The shape is in NumPy's order, the reverse of the file's."""

    shape: tuple[int, ...]
    kind: Kind
    data: Bytes
    """The bytes of each row [..., row bytes]. Empty for a file that has not been downloaded."""
    interleaved_head: int = 0
    """The size of the heads, if the file has the two halves of each head's rows interleaved."""
    excess: float = 0.0
    """What the converter added to each number."""

    @property
    def bits(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.kind]
        return 8 * size // block

    @property
    def has_blocks(self) -> bool:
        return self.kind in _UNPACKERS and len(self.shape) == 2

    def read(self, start: int, stop: int) -> Floats:
        if len(self.shape) == 1:
            return self._floats(self.data)[self._rows(start, stop)]
        return self._floats(self.data[self._rows(start, stop)])

    def read_blocks(self, start: int, stop: int) -> Unpacked:
        """Codes [N, K], and scales and lows [N, K / 32]."""
        rows, width = self.data[self._rows(start, stop)], self.shape[1]
        codes, scales, lows = _UNPACKERS[self.kind](rows.reshape(-1, gguf.GGML_QUANT_SIZES[self.kind][1]))
        shape = (-1, width // 32)
        return codes.reshape(-1, width), scales.reshape(shape), None if lows is None else lows.reshape(shape)

    def sample(self, places: Integers) -> Floats:
        """The numbers at these places of the flattened tensor. Only their blocks are dequantised."""
        if len(self.shape) == 1:
            return self.read(0, self.shape[0])[places]
        block, size = gguf.GGML_QUANT_SIZES[self.kind]
        rows, columns = np.divmod(places, self.shape[-1])
        blocks = self.data.reshape(-1, self.shape[-1] // block, size)[self._in_file(rows), columns // block]
        return self._floats(blocks)[np.arange(len(places)), columns % block]

    def _rows(self, start: int, stop: int) -> Any:
        return self._in_file(np.arange(self.shape[0])[start:stop]) if self.interleaved_head else slice(start, stop)

    def _in_file(self, rows: Integers) -> Integers:
        if not self.interleaved_head:
            return rows
        half, within = self.interleaved_head // 2, rows % self.interleaved_head
        return rows - within + 2 * (within % half) + within // half

    def _floats(self, data: Bytes) -> Floats:
        try:
            numbers = gguf.dequantize(data, self.kind)
        except NotImplementedError as error:
            raise ModelError(f"kvpack cannot read weights of type {self.kind.name}. Use Q8_0 or Q4_K_M.") from error
        return numbers - np.float32(self.excess) if self.excess else numbers


class Table(NamedTuple):
    """What the files of one model hold."""

    located: Located
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def read_table(located: Located) -> Table:
    """This reads no weights. Of a model that has not been downloaded, only the start of each file is fetched."""
    try:
        parts = [_from_file(path) for path in located.paths]
        parts += [_from_hub(located, file) for file, _ in located.on_hub]
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or located.name}: {error.strerror}.") from error
    except (struct.error, ValueError, TypeError, OverflowError, RecursionError, ZeroDivisionError) as error:
        raise ModelError(f"{located.name} is not a whole GGUF file. Download it again.") from error
    except KeyError as error:
        raise ModelError(
            f"{located.name} is damaged, or has data of a new type ({error}). Download it again, as Q8_0 or Q4_K_M."
        ) from error
    fields = parts[0][0]
    if (count := fields.get("split.count") or 1) != len(parts):
        raise ModelError(
            f"{located.name} is one of {count} files. Keep them in one folder, named as in model-00001-of-00003.gguf."
        )
    return Table(located, fields, {name: tensor for _, own in parts for name, tensor in own.items()})


def _from_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    fields, tensors, starts = _Parser(buffer).table()
    for name, tensor in tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[tensor.kind]
        data = np.frombuffer(buffer, np.uint8, math.prod(tensor.shape) // block * size, starts[name])
        tensors[name] = replace(tensor, data=data.reshape(*tensor.shape[:-1], -1))
    return fields, tensors


@functools.cache
def _from_hub(located: Located, file: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The table's length is stated nowhere, so more of the file is fetched until it parses."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url, start, wanted = hf_hub_url(located.repository, file, revision=located.revision), bytearray(), 1 << 20
    options: dict[str, Any] = {"headers": build_hf_headers(), "follow_redirects": True, "timeout": 30}
    with hub_errors(located.name), get_session().stream("GET", url, **options) as response:
        hf_raise_for_status(response)
        for piece in response.iter_bytes():
            start += piece
            if len(start) >= wanted:
                try:
                    return _Parser(start).table()[:2]
                except struct.error:
                    if (wanted := 2 * len(start)) > _MOST_HEADER_BYTES:
                        break
    return _Parser(start).table()[:2]


class _Parser:
    """Raises struct.error where the buffer ends too soon."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._at = buffer, 0

    def table(self) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, int]]:
        """The fields, the tensors without their data, and where each one's data starts."""
        magic, version, num_tensors, num_fields = self._numbers("4sIQQ")
        if magic != MAGIC or version not in (2, 3):
            raise ValueError
        fields = {self._value(_STRING): self._value(*self._numbers("I")) for _ in range(num_fields)}
        tensors, offsets, kinds = {}, {}, {kind.value: kind for kind in Kind}
        for _ in range(num_tensors):
            name, (num_axes,) = self._value(_STRING), self._numbers("I")
            *shape, kind, offsets[name] = self._numbers(f"{num_axes}QIQ")
            tensors[name] = Tensor(tuple(shape[::-1]), kinds[kind], np.zeros(0, np.uint8))
            if not (shape and all(shape)) or shape[0] % gguf.GGML_QUANT_SIZES[kinds[kind]][0]:
                raise ValueError
        first = self._at + -self._at % fields.get("general.alignment", 32)
        return fields, tensors, {name: first + offset for name, offset in offsets.items()}

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{layout}", self._buffer, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return numbers

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            (number,) = self._numbers(_NUMBERS[kind])
            # The shortest decimal that gives this float32 is the one that config.json had.
            return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number
        kind, count = self._numbers("IQ")
        if kind in _NUMBERS:
            return self._numbers(f"{count}{_NUMBERS[kind]}")
        return self._strings(count) if kind == _STRING else [self._value(kind) for _ in range(count)]

    def _strings(self, count: int) -> Strings:
        buffer, at, length_at, starts = self._buffer, self._at, _LENGTH.unpack_from, [self._at]
        for _ in range(count):
            starts.append(at := at + 8 + length_at(buffer, at)[0])
        self._at = at
        return Strings(buffer, starts)


# Each of these takes blocks [B, bytes], which are laid out as in ggml's ggml-common.h.


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _nibbles(packed: Bytes) -> Bytes:
    """[..., N] -> [..., 2N]: all the low halves, and then the high ones."""
    return np.concatenate([packed & 15, packed >> 4], axis=-1)


def _q4_k(blocks: Bytes) -> Unpacked:
    scales, lows = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _nibbles(blocks[:, 16:].reshape(-1, 4, 32)), _half(blocks, 0) * scales, -_half(blocks, 2) * lows


def _q5_0(blocks: Bytes) -> Unpacked:
    codes = _nibbles(blocks[:, 6:]) | np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little") << 4
    return codes.view(np.int8) - np.int8(16), _half(blocks, 0), None


_UNPACKERS: dict[Kind, Callable[[Bytes], Unpacked]] = {
    Kind.Q8_0: lambda blocks: (np.ascontiguousarray(blocks[:, 2:]).view(np.int8), _half(blocks, 0), None),
    Kind.Q4_0: lambda blocks: (_nibbles(blocks[:, 2:]), _half(blocks, 0), -8 * _half(blocks, 0)),
    Kind.Q4_1: lambda blocks: (_nibbles(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)),
    Kind.Q4_K: _q4_k,
    Kind.Q5_0: _q5_0,
    Kind.IQ4_NL: lambda blocks: (
        np.array(gguf.quants.IQ4_NL.kvalues, np.int8)[_nibbles(blocks[:, 2:])],
        _half(blocks, 0),
        None,
    ),
}
