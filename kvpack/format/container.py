"""Tell packs from other files, and read their headers, without torch."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open

from kvpack.errors import PackError
from kvpack.format.header import METADATA_KEY, Header, damaged, decode_header
from kvpack.format.limits import MAX_TABLE_BYTES

SUFFIX = ".safetensors"
StrPath = str | os.PathLike[str]
Stamp = tuple[int, int, int, int]

_TICK_NANOSECONDS, _COARSE_TICK_NANOSECONDS = 12_000_000, 2_000_000_000  # Linux at 100 Hz, and FAT.

# kvpack writes this straight after safetensors' 8-byte length. It marks a pack even when the rest is cut off.
_SIGNATURE = b'{"__metadata__":{' + msgspec.json.encode(METADATA_KEY)


def has_signature(path: Path) -> bool:
    if path.is_fifo():  # Opening one can wait for ever, and a pack is read at many places.
        return False
    with path.open("rb") as file:
        return file.read(8 + len(_SIGNATURE))[8:] == _SIGNATURE


class _Entry(msgspec.Struct):
    """An entry of the safetensors table: a tensor, or the metadata."""

    data_offsets: tuple[int, int] = (0, 0)
    header: str = msgspec.field(default="", name=METADATA_KEY)


def read_header(path: StrPath) -> Header:
    """Read a pack's header: its model, source, settings, sizes and fidelity. This reads no tensor."""
    # safetensors would import numpy or torch to open the file, which takes longer than all the rest of `inspect`.
    path = Path(path)
    try:
        if not has_signature(path):
            raise PackError(f"{path} is not a pack. Make one from a document with `kvpack build`.")
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > MAX_TABLE_BYTES:
                raise damaged(str(path), f"its table claims more than {MAX_TABLE_BYTES // 10**6} MB")
            table = msgspec.json.decode(file.read(length), type=dict[str, _Entry])
    except IsADirectoryError as error:
        raise PackError(f"{path} is a folder. Name one pack; `kvpack inspect {path}` lists them.") from error
    except OSError as error:
        raise PackError(f"Cannot read {path}: {error.strerror}. Check the path of the pack.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(str(path), "it is cut short, or its table is broken") from error
    if size != 8 + length + max(entry.data_offsets[1] for entry in table.values()):
        raise damaged(str(path), "it is cut short, or has bytes added")
    return decode_header(table["__metadata__"].header, str(path))


def is_foreign(path: Path) -> bool:
    """Whether it is a whole safetensors file of something else, such as a model, and so no damaged pack."""
    try:
        with safe_open(path, "np", backend="pread") as file:
            return not any(name.startswith("prefix.") for name in file.keys())  # noqa: SIM118 (It is no dict.)
    except (SafetensorError, OSError):
        return False


def stamp_of(path: StrPath) -> Stamp | None:
    """A value that changes whenever the file does. It has the time of change, which no copy can set.

    A link that leads nowhere has its own stamp, so that it is reported and not passed over.
    """
    for stat in (os.stat, os.lstat):
        with suppress(OSError):
            status = stat(path)
            return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
    return None


def inode_of(path: StrPath) -> int:
    """A number that a file keeps when it is moved within its disk. It is 0 if there is no such file."""
    return stamp[3] if (stamp := stamp_of(path)) else 0


def settled_stamp(path: StrPath) -> Stamp | None:
    """The stamp of a file that is about to be read. Any change after the reading begins gives another stamp.

    A file system's clock moves in ticks, so this waits for the tick of the last change to pass.
    """
    stamp = stamp_of(path)
    if stamp is not None:
        tick = _TICK_NANOSECONDS if stamp[0] % 10**9 else _COARSE_TICK_NANOSECONDS
        if -tick < (age := time.time_ns() - stamp[0]) < tick:
            time.sleep((tick - age) / 1e9)
    return stamp


def find_packs(folder: StrPath, *, recursive: bool = True) -> Iterator[Path]:
    """The packs in a folder and those below it, whole or damaged, by name. Other safetensors files are passed over."""
    return filter(may_be_pack, map(Path, list_tensor_files(os.fspath(folder), recursive=recursive).files))


def may_be_pack(path: Path) -> bool:
    """A file that cannot be read could be a pack, so it is left for the caller to report."""
    try:
        return has_signature(path)
    except OSError:
        return True


class Listing(NamedTuple):
    files: list[str]
    unreadable: dict[str, str]
    """The folders that could not be listed, each with a message."""


def list_tensor_files(
    folder: str, on_folder: Callable[[str], None] = lambda folder: None, *, recursive: bool = True
) -> Listing:
    """Opens none of them. on_folder hears of each folder before it is listed. Hidden and linked ones are left out."""
    listing = Listing([], {})

    def visit(folder: str) -> None:
        on_folder(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            listing.unreadable[folder] = f"Cannot read the folder {folder}: {error.strerror}. Check its permissions."
            return
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if recursive and entry.name[0] != ".":
                    visit(entry.path)
            elif entry.name.endswith(SUFFIX) and (os.path.isfile(entry.path) or not os.path.exists(entry.path)):
                listing.files.append(entry.path)

    visit(folder)
    return listing
