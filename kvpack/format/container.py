"""Tell packs from other files, and read their headers, without torch."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from kvpack.errors import PackError
from kvpack.format.header import METADATA_KEY, Header, damaged, decode_header

SUFFIX = ".safetensors"
StrPath = str | os.PathLike[str]

# kvpack writes this straight after safetensors' 8-byte length. It marks a pack even when the rest is cut off.
_SIGNATURE = b'{"__metadata__":{' + msgspec.json.encode(METADATA_KEY)


def has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8 + len(_SIGNATURE))[8:] == _SIGNATURE


def open_pack(path: Path, framework: str) -> tuple[safe_open, Header]:
    """The open file and its checked header. Tensors are read, not mapped, so changing the file cannot crash us."""
    if path.is_dir():
        raise PackError(f"{path} is a folder. Name one pack; `kvpack inspect {path}` lists them.")
    foreign = PackError(f"{path} is not a pack. Make one from a document with `kvpack build`.")
    try:
        is_marked = has_signature(path)
        file = safe_open(path, framework, backend="pread")
    except OSError as error:
        raise PackError(f"Cannot read {path}: {error.strerror}. Check the path of the pack.") from error
    except SafetensorError as error:
        raise (damaged(str(path), "it is cut short, or its table is broken") if is_marked else foreign) from error
    text = (file.metadata() or {}).get(METADATA_KEY)
    if text is None:
        raise foreign
    return file, decode_header(text, str(path))


def read_header(path: StrPath) -> Header:
    """Read a pack's header: its model, source, settings, sizes and fidelity. This reads no tensor."""
    return open_pack(Path(path), "numpy")[1]


def find_packs(folder: StrPath) -> Iterator[Path]:
    """The packs in a folder, whole or damaged, by name. Other safetensors files are passed over."""
    for path in sorted(Path(folder).glob(f"*{SUFFIX}")):
        # A file that we may not read could be a pack, so it is left for the caller to report.
        if path.is_file() and (not os.access(path, os.R_OK) or has_signature(path)):
            yield path
