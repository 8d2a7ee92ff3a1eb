"""Packs on disk: read a header, find the packs in a folder, notice that a file has changed, and store a path."""

import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec
from safetensors import SafetensorError, safe_open

from kvpack.errors import PackError
from kvpack.format.header import Header, damaged, decode_header

SUFFIX = ".safetensors"
METADATA_KEY = "kvpack"
MAX_TABLE_BYTES = 16_000_000  # The safetensors table, with the header in it.
# kvpack writes this straight after safetensors' 8-byte length. It marks a pack even when the rest is cut off.
_SIGNATURE = b'{"__metadata__":{' + msgspec.json.encode(METADATA_KEY)
_TICK_NANOSECONDS, _COARSE_TICK_NANOSECONDS = 12_000_000, 2_000_000_000  # File times on Linux at 100 Hz, and on FAT.

StrPath = str | os.PathLike[str]


class PackFile(NamedTuple):
    """An open pack. It can still be read after its file has been replaced or deleted."""

    path: Path
    header: Header
    tensors: Any
    """What safetensors.safe_open returns."""
    root: str = ""
    """What the names of the pack's tensors start with, if it is stored inside a conversation's file."""


class _TableEntry(msgspec.Struct):
    """An entry of the safetensors table: a tensor, or the metadata."""

    data_offsets: tuple[int, int] = (0, 0)
    header: str = msgspec.field(default="", name=METADATA_KEY)


def read_header(path: StrPath) -> Header:
    """Read a pack's header: its model, source, settings, sizes and fidelity. This reads no tensor."""
    return decode_header(_read_header_text(Path(path)), Path(path))


def open_pack(path: Path) -> PackFile:
    header = decode_header(text := _read_header_text(path), path)
    try:
        # The file is read and not mapped, because a mapped file that shrinks crashes the process.
        tensors = safe_open(path, "np", backend="pread")
    except (SafetensorError, OSError) as error:
        raise damaged(path, f"its table is broken ({error})") from error
    opened_text = (tensors.metadata() or {}).get(METADATA_KEY, "")  # It differs if the file has just been replaced.
    return PackFile(path, header if opened_text == text else decode_header(opened_text, path), tensors)


def _read_header_text(path: Path) -> str:
    # safetensors would import numpy or torch to open the file, which takes longer than all the rest of `inspect`.
    try:
        if not has_signature(path):
            raise PackError(f"{path} is not a pack. Make one from a document with `kvpack build`.")
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > MAX_TABLE_BYTES:
                raise damaged(path, f"its table claims more than {MAX_TABLE_BYTES // 10**6} MB")
            table = msgspec.json.decode(file.read(length), type=dict[str, _TableEntry])
    except IsADirectoryError as error:
        raise PackError(f"{path} is a folder. Name one pack; `kvpack inspect {path}` lists them.") from error
    except OSError as error:
        raise PackError(f"Cannot read {path}: {error.strerror}. Check the path of the pack.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, "it is cut short, or its table is broken") from error
    if size != 8 + length + max(entry.data_offsets[1] for entry in table.values()):
        raise damaged(path, "it is cut short, or has bytes added")
    return table["__metadata__"].header


def has_signature(path: Path) -> bool:
    if path.is_fifo():  # Opening a pipe can block for ever, and a pack needs a file that allows seeking.
        return False
    with path.open("rb") as file:
        return file.read(8 + len(_SIGNATURE))[8:] == _SIGNATURE


def may_be_pack(path: Path) -> bool:
    """A file that cannot be read could be a pack, so it is left for the caller to report."""
    try:
        return has_signature(path)
    except OSError:
        return True


def is_foreign(path: Path) -> bool:
    """Whether this is an intact safetensors file of something else, such as a model, and not a damaged pack."""
    try:
        with safe_open(path, "np", backend="pread") as file:
            return not any(name.startswith("prefix.") for name in file.keys())  # noqa: SIM118 (It is not a dict.)
    except (SafetensorError, OSError):
        return False


class Listing(NamedTuple):
    files: list[str]
    unreadable: dict[str, str]
    """The folders that could not be listed, each with a message."""


def find_packs(folder: StrPath, *, recursive: bool = True) -> Iterator[Path]:
    """The packs in a folder and those below it, whole or damaged, by name. Other safetensors files are passed over."""
    files, _ = list_tensor_files(os.fspath(folder), recursive=recursive)
    return filter(may_be_pack, map(Path, files))


def list_tensor_files(
    folder: str, on_folder: Callable[[str], None] = lambda folder: None, *, recursive: bool = True
) -> Listing:
    """The safetensors files in a folder. This opens none of them.

    on_folder is called with each folder before it is listed. Hidden and linked folders are left out.
    """
    files, unreadable = list[str](), dict[str, str]()

    def visit(folder: str) -> None:
        on_folder(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            unreadable[folder] = f"Cannot read the folder {folder}: {error.strerror}. Check its permissions."
            return
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if recursive and entry.name[0] != ".":
                    visit(entry.path)
            elif entry.name.endswith(SUFFIX) and (os.path.isfile(entry.path) or not os.path.exists(entry.path)):
                files.append(entry.path)

    visit(folder)
    return Listing(files, unreadable)


class Stamp(NamedTuple):
    """A value that changes whenever a file does. A copy can keep a file's mtime, but not its ctime."""

    ctime: int
    mtime: int
    size: int
    inode: int


def stamp_of(path: StrPath) -> Stamp | None:
    """None if there is no such file. A broken link has a stamp of its own, so that it is reported and not skipped."""
    for stat in (os.stat, os.lstat):
        try:
            status = stat(path)
        except OSError:
            continue
        return Stamp(status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino)
    return None


def inode_of(path: StrPath) -> int:
    """A number that a file keeps when it is moved within its disk. It is 0 if there is no such file."""
    return stamp.inode if (stamp := stamp_of(path)) else 0


def settled_stamp(path: StrPath) -> Stamp | None:
    """The stamp of a file that is about to be read. Any change after the reading begins gives another stamp.

    A file system's clock moves in ticks, so this waits for the tick of the last change to pass.
    """
    stamp = stamp_of(path)
    if stamp is not None:
        tick = _TICK_NANOSECONDS if stamp.ctime % 10**9 else _COARSE_TICK_NANOSECONDS
        if -tick < (age := time.time_ns() - stamp.ctime) < tick:
            time.sleep((tick - age) / 1e9)
    return stamp


def is_gone(path: Path) -> bool:
    """Whether the file surely does not exist. A file in an unreadable folder does not count as gone."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def real_path(path: Path) -> Path:
    """Unlike Path.resolve, this does not raise on a looped link."""
    return Path(os.path.realpath(path))


def located(file: Path) -> Path:
    """The path with its folder's links resolved. A file that is itself a link keeps its own name."""
    return real_path(file.parent) / file.name


def escape(path: str) -> str:
    """A file's name need not be valid Unicode, so such bytes are escaped as in a URL."""
    return re.sub("[%\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), path)


def unescape(text: str) -> str:
    return unquote(text, errors="surrogateescape").replace("\0", "\ufffd")


def encode_path(path: Path, start: Path) -> str:
    """The path as it is stored: relative to the folder start, so that packs and sources can move together."""
    return escape(os.path.relpath(path, real_path(start)))


def decode_path(text: str, start: Path) -> Path:
    return Path(os.path.normpath(real_path(start) / unescape(text)))


def source_path(pack: Path, header: Header) -> Path | None:
    """Where the pack's source is, or was. None if the pack does not know."""
    if header.source.file is not None:
        return located(decode_path(header.source.file.path, real_path(pack).parent))
    # A pack that records no path is matched only with a file beside it that has its source's name.
    beside = located(pack.with_suffix(""))
    return beside if Path(header.source.name or "").name == beside.name and beside.is_file() else None
