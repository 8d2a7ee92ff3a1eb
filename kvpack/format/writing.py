"""Write a pack a part at a time, so that memory does not grow with the document.

The safetensors library needs all tensors in memory at once, so the file is laid out here, in the way that it would be.
"""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from kvpack.errors import PackError
from kvpack.format.file import Contents
from kvpack.format.header import METADATA_KEY, encode_header
from kvpack.format.limits import MAX_TABLE_BYTES
from kvpack.format.tensors import DTYPE_CODES, Array, PartTensors, named, raw_bytes


def write_contents(contents: Contents, file: BinaryIO) -> None:
    opening, starts, _ = _lay_out(contents)
    file.write(opening)
    for name, tensor in _tensors(contents):
        file.seek(len(opening) + starts[name])
        file.write(raw_bytes(tensor))


def file_size(contents: Contents) -> int:
    opening, _, size = _lay_out(contents)
    return len(opening) + size


def _tensors(contents: Contents) -> Iterator[tuple[str, Array]]:
    yield from ((f"prefix.{name}", tensor) for name, tensor in named(contents.prefix).items())
    for index, read in enumerate(contents.parts):
        yield from ((f"parts.{index}.{name}", tensor) for name, tensor in named(read()).items())
    for index, document in enumerate(contents.documents):
        yield from ((f"documents.{index}.{name}", tensor) for name, tensor in _tensors(document))


def _lay_out(contents: Contents) -> tuple[bytes, dict[str, int], int]:
    """The bytes before the tensors, where each tensor starts after those, and the size of all the tensors."""
    table: dict[str, Any] = {"__metadata__": {METADATA_KEY: encode_header(contents.header)}}
    entries = [(name, tensor.dtype, tensor.shape) for name, tensor in _tensors(contents)]
    starts, size = {}, 0
    # The widest types first, so that every tensor is aligned for readers that map the file.
    for name, dtype, shape in sorted(entries, key=lambda entry: -entry[1].itemsize):
        starts[name], size = size, size + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": DTYPE_CODES[dtype], "shape": list(shape), "data_offsets": [starts[name], size]}
    encoded = msgspec.json.encode(table)
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_TABLE_BYTES:
        raise PackError(
            f"A pack's list of parts and headings may take {MAX_TABLE_BYTES // 10**6} MB. Split the document."
        )
    return len(encoded).to_bytes(8, "little") + encoded, starts, size


class Spool:
    """Holds finished parts on disk, in a file without a name, which even a killed process leaves no trace of."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (It lives with the pack.)
        except OSError as error:
            raise self._no_room(error) from error
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._file)

    def _no_room(self, error: OSError) -> PackError:
        return PackError(f"Cannot write to {self._folder}: {error.strerror}. Make room there.")

    def add(self, part: PartTensors) -> Callable[[], PartTensors]:
        places = {}
        with self._lock:
            try:
                for name, tensor in named(part).items():
                    places[name] = self._file.seek(0, 2), tensor.shape, tensor.dtype
                    self._file.write(raw_bytes(tensor))
                self._file.flush()
            except OSError as error:
                raise self._no_room(error) from error

        def read() -> PartTensors:
            tensors = {name: np.empty(shape, dtype) for name, (_, shape, dtype) in places.items()}
            with self._lock:
                for name, tensor in tensors.items():
                    self._file.seek(places[name][0])
                    self._file.readinto(raw_bytes(tensor))
            return PartTensors(**tensors)

        return read


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # On a full disk, closing tries again to write what is in the buffer.
        file.close()
