"""Read and write a pack one part at a time, so that memory does not grow with the document."""

import functools
import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from safetensors import SafetensorError

from kvpack.errors import PackError
from kvpack.format.document import texts_in
from kvpack.format.files import MAX_TABLE_BYTES, METADATA_KEY, PackFile, open_pack
from kvpack.format.header import Header, damaged, encode_header
from kvpack.format.slots import Array
from kvpack.format.tensors import (
    DTYPE_CODES,
    Form,
    PartTensors,
    PrefixTensors,
    checksum,
    named,
    part_fault,
    part_forms,
    prefix_fault,
    prefix_forms,
    raw_bytes,
)


@dataclass(frozen=True)
class Contents:
    """All that a pack holds, whether in memory or in a file."""

    header: Header
    prefix: PrefixTensors
    parts: Sequence[Callable[[], PartTensors]]
    """Each returns a part's tensors. From a file, each call reads and checks them again, so they hold no memory."""
    texts: Callable[[], Sequence[str]]
    """Returns every part's text, without reading the slots."""
    documents: Sequence["Contents"] = ()
    """For a conversation, the packs that it is about."""


def open_contents(path: Path) -> Contents:
    """The file stays open, so the parts can still be read after it has been replaced or deleted."""
    return _contents_of(open_pack(path))


def _contents_of(file: PackFile) -> Contents:
    header = file.header
    prefix = PrefixTensors(**_read_group(file, "prefix", prefix_forms(header), header.prefix.checksum))
    if fault := prefix_fault(prefix):
        raise damaged(file.path, f"{file.root}prefix {fault}")
    parts = [functools.partial(_read_part, file, index) for index in range(len(header.parts))]
    held = header.conversation.documents if header.conversation else ()
    documents = [_contents_of(file._replace(header=each, root=f"documents.{at}.")) for at, each in enumerate(held)]
    return Contents(header, prefix, parts, functools.cache(lambda: texts_in(file)), documents)


def _read_part(file: PackFile, index: int) -> PartTensors:
    info = file.header.parts[index]
    part = PartTensors(**_read_group(file, f"parts.{index}", part_forms(file.header, info), info.checksum))
    if fault := part_fault(file.header, info, part):
        raise damaged(file.path, f"{file.root}parts.{index} {fault}")
    return part


def _read_group(file: PackFile, group: str, forms: Mapping[str, Form], expected_checksum: str) -> dict[str, Array]:
    group = file.root + group
    try:
        entries = {name: file.tensors.get_slice(f"{group}.{name}") for name in forms}
        if not all(forms[name].admits(entry.get_dtype(), entry.get_shape()) for name, entry in entries.items()):
            raise damaged(file.path, f"the shapes or types in {group} do not match its header")
        tensors = {name: file.tensors.get_tensor(f"{group}.{name}") for name in forms}
    except (SafetensorError, OSError) as error:
        raise damaged(file.path, f"{group} cannot be read ({error})") from error
    if checksum(tensors) != expected_checksum:
        raise damaged(file.path, f"{group} does not match its checksum")
    return tensors


def check_whole(contents: Contents) -> None:
    """Read every part and text, which raises if one is damaged."""
    for each in (contents, *contents.documents):
        for read in each.parts:
            read()
        if each.header.source.has_text:
            each.texts()


def write_contents(contents: Contents, file: BinaryIO) -> None:
    """The safetensors library needs all tensors in memory at once, so this writes the same layout itself."""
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
    """Holds a build's finished parts on disk. Its file has no name, so even a killed process leaves nothing behind."""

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
        """Store a part, and return a function that reads it back."""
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
