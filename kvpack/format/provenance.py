"""Which file a pack was built from. It is stored relative to the pack, so the two can move together."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from kvpack.format.header import Header


def real(path: Path) -> Path:
    """Unlike Path.resolve, this does not raise on a looped link."""
    return Path(os.path.realpath(path))


def located(file: Path) -> Path:
    """The path with its folder's links resolved. A file that is itself a link keeps its own name."""
    return real(file.parent) / file.name


def escape(path: str) -> str:
    """A file's name need not be valid Unicode, so such bytes are escaped as in a URL."""
    return re.sub("[%\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), path)


def unescape(text: str) -> str:
    return unquote(text, errors="surrogateescape").replace("\0", "\ufffd")


def encode_path(path: Path, start: Path) -> str:
    return escape(os.path.relpath(path, real(start)))


def decode_path(text: str, start: Path) -> Path:
    return Path(os.path.normpath(real(start) / unescape(text)))


def source_path(pack: Path, header: Header) -> Path | None:
    """Where the pack's source is, or was. None if the pack does not know."""
    if header.source.file is not None:
        return located(decode_path(header.source.file.path, real(pack).parent))
    # Without a path, only a pack that stands beside its source under the same name is sure of it.
    beside = located(pack.with_suffix(""))
    return beside if Path(header.source.name or "").name == beside.name and beside.is_file() else None


def is_gone(path: Path) -> bool:
    """Whether the file surely does not exist. One in an unreadable folder is not gone."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
