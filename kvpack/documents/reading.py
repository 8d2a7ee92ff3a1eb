"""Read a file, or standard input, as text or as a document."""

import os
import sys
from pathlib import Path

import msgspec

from kvpack.errors import DocumentError, OptionError
from kvpack.format.container import StrPath, has_signature
from kvpack.format.document import Document, check_length

STDIN = "-"
MAX_FILE_BYTES = 500_000_000
MAX_TEXT_BYTES = 50_000_000  # Of a document that is text or HTML. No encoding takes more than 4 for a character.

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
UNREAD_SUFFIXES = (".doc", ".odt", ".rtf", ".pages", ".ppt", ".pptx", ".odp", ".xls", ".xlsx", ".ods", ".epub")

# These differ from Windows-1252 in a few letters, so a detector often takes the one for the other.
_LATIN_RIVALS = ("cp1250", "cp1254", "cp1257", "cp1258")


def display_name(path: StrPath) -> str:
    return "standard input" if path == STDIN else str(path)


def storable(name: str) -> str:
    """The name as valid Unicode, which a file's name need not be."""
    return os.fsencode(name).decode(errors="replace")


def is_pack(path: StrPath) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and has_signature(Path(path))


def read_document(path: StrPath, *, encoding: str | None = None) -> Document:
    """What the model will read from a file: text, Markdown, source code, HTML, PDF, Word, or a pack's own text.

    "-" is standard input. The encoding of a text is detected unless it is given.
    """
    if is_pack(path):
        from kvpack.format.text import document_of, read_texts

        return document_of(*read_texts(Path(path)))
    label, suffix = display_name(path), Path(path).suffix.lower()
    if suffix in UNREAD_SUFFIXES:
        raise DocumentError(f"{label} is in a format that kvpack does not read. Save it as PDF, DOCX or text.")
    data = read_bytes(path, MAX_FILE_BYTES if suffix in (".pdf", ".docx", "") else MAX_TEXT_BYTES)
    document = _convert(data, suffix, label, encoding)
    check_contents(document.text, label)
    return msgspec.structs.replace(document, name="stdin" if path == STDIN else storable(Path(path).name))


def _convert(data: bytes, suffix: str, label: str, encoding: str | None) -> Document:
    if suffix == ".pdf" or data.startswith(b"%PDF-"):
        from kvpack.documents.pdf import read_pdf

        return read_pdf(data, label)
    from kvpack.documents import markup

    if suffix == ".docx" or (not suffix and data.startswith(b"PK\3\4")):
        return markup.read_docx(data, label)
    if len(data) > MAX_TEXT_BYTES:
        raise _too_large(label, MAX_TEXT_BYTES)
    text, notes = decode(data, label, encoding)
    if suffix in HTML_SUFFIXES or (not suffix and text[:200].lstrip().lower().startswith(("<!doctype html", "<html"))):
        document = markup.read_html(text, label)
    else:
        check_contents(text, label)
        document = markup.read_markdown(text) if suffix in MARKDOWN_SUFFIXES else Document(text)
    return msgspec.structs.replace(document, notes=notes)


def read_text(path: StrPath, encoding: str | None = None) -> str:
    label = display_name(path)
    text = decode(read_bytes(path, MAX_FILE_BYTES), label, encoding)[0]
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
        raise _too_large(label, most)
    if not data:
        raise _empty(label)
    return data


def decode(data: bytes, label: str, encoding: str | None) -> tuple[str, tuple[str, ...]]:
    """The text, without a BOM and with line feeds for every kind of line end, and a note if the encoding is a guess."""
    import chardet

    check_encoding(encoding)
    era = chardet.EncodingEra.MODERN_WEB
    options = {"encoding_era": era, "exclude_encodings": _LATIN_RIVALS, "prefer_superset": True, "max_bytes": len(data)}
    used = encoding or chardet.detect(data, **options)["encoding"] or "utf-8"  # type: ignore[arg-type]
    try:
        text = data.decode(used)
        text.encode()
    except UnicodeError as error:
        raise _not_text(label, encoding) from error
    if "\0" in text:
        raise _not_text(label, encoding)
    is_guess = encoding is None and not data.isascii() and not used.lower().startswith("utf")
    notes = [f"{label} is not Unicode, and was read as {used}. If that is wrong, give --encoding."] if is_guess else []
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), tuple(notes)


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise OptionError(f"{encoding!r} is not an encoding. Name one such as utf-8, cp1252 or gb18030.") from error


def check_contents(text: str, label: str) -> None:
    check_length(len(text), label)
    if not text.strip():
        raise _empty(label)


def _too_large(label: str, most: int) -> DocumentError:
    return DocumentError(f"{label} has more than {most // 10**6} MB. Split it into smaller files.")


def _empty(label: str) -> DocumentError:
    return DocumentError(f"{label} is empty. Give a file with some text in it.")


def _not_text(label: str, encoding: str | None) -> DocumentError:
    if encoding is not None:
        return DocumentError(f"{label} is not {encoding} text. Name another encoding, or leave --encoding out.")
    return DocumentError(
        f"{label} is binary, or in an encoding that was not recognised. kvpack reads text, HTML, PDF and DOCX; for "
        "text, give --encoding."
    )
