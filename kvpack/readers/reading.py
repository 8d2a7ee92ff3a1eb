"""Read a file, or standard input, as text or as a document."""

import os
import sys
from pathlib import Path

import msgspec

from kvpack.errors import DocumentError
from kvpack.format.container import StrPath, has_signature
from kvpack.format.document import Document, check_length
from kvpack.readers import choosing
from kvpack.readers.text import decode

STDIN = "-"


def display_name(path: StrPath) -> str:
    return "standard input" if path == STDIN else str(path)


def storable(name: str) -> str:
    """The name as valid Unicode, which a file's name need not be."""
    return os.fsencode(name).decode(errors="replace")


def is_pack(path: StrPath) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and has_signature(Path(path))


def read_document(path: StrPath, *, encoding: str | None = None) -> Document:
    """What the model will read from a file in any format of docs/documents.md, or a pack's own text.

    "-" is standard input. The encoding of a text is detected unless it is given.
    """
    if is_pack(path):
        from kvpack.format.text import document_of, read_texts

        return document_of(*read_texts(Path(path)))
    label, suffix = display_name(path), Path(path).suffix.lower()
    document = choosing.convert(read_bytes(path, choosing.most_bytes(suffix)), suffix, label, encoding)
    check_contents(document.text, label)
    return msgspec.structs.replace(document, name="stdin" if path == STDIN else storable(Path(path).name))


def read_text(path: StrPath, encoding: str | None = None) -> str:
    label = display_name(path)
    text = decode(read_bytes(path, choosing.MAX_FILE_BYTES), label, encoding)[0]
    if not text.strip():
        raise _empty(label)
    return text


def read_bytes(path: StrPath, most: int) -> bytes:
    label, is_stdin = display_name(path), path == STDIN
    try:
        with open(sys.stdin.fileno() if is_stdin else Path(path), "rb", closefd=not is_stdin) as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > most else file.read((size or most) + 1)
    except IsADirectoryError as error:
        raise DocumentError(f"{label} is a folder. Name one file.") from error
    except OSError as error:
        raise DocumentError(f"Cannot read {label}: {error.strerror}. Check the path.") from error
    if max(size, len(data)) > most:
        raise choosing.too_large(label, most)
    if not data:
        raise _empty(label)
    return data


def check_contents(text: str, label: str) -> None:
    check_length(len(text), label)
    if not text.strip():
        raise _empty(label)


def _empty(label: str) -> DocumentError:
    return DocumentError(f"{label} is empty. Give a file with some text in it.")
