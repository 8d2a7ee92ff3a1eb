"""Read a file, or standard input, as text or as a document: find its format, and call that format's reader."""

import importlib
import io
import os
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvpack.errors import DocumentError, KvpackError
from kvpack.extras import require_extra
from kvpack.format.document import Document, check_length, document_of, read_texts
from kvpack.format.files import StrPath, has_signature
from kvpack.readers.archives import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE
from kvpack.readers.converted import NEWER_SUFFIXES, converted
from kvpack.readers.text import decode, read_markdown
from kvpack.readers.writer import OBJECTS, Report, Writer

STDIN = "-"
MAX_FILE_BYTES = 500_000_000
MAX_TEXT_BYTES = 50_000_000  # For a file that is neither PDF nor ZIP. No encoding takes over 4 bytes a character.
_MAX_NESTING = 3  # Of files that are inserted in Word files.


class _Format(NamedTuple):
    name: str
    suffixes: str
    reader: str
    """A function in this package, imported on first use. It takes the file's bytes and a Writer."""
    is_compressed: bool = False
    """Whether it may be as large as MAX_FILE_BYTES: most of such a file is pictures and fonts."""
    extra: str | None = None


# The readers of these two lay out pages themselves: they take a Report, and return the Document.
_PDF = _Format("a PDF", "pdf", "pdf.reader.read_pdf", is_compressed=True)
_PICTURE = _Format("a picture", "tif tiff png jpg jpeg", "pdf.reader.read_picture", is_compressed=True, extra="ocr")
_WORD = _Format("a Word file", "docx docm dotx", "word.read_word", is_compressed=True)
_FORMATS = (
    _PDF,
    _PICTURE,
    _WORD,
    _Format("a PowerPoint file", "pptx pptm ppsx", "slides.read_slides", is_compressed=True),
    _Format("an Excel file", "xlsx xlsm xltx", "excel.read_xlsx", is_compressed=True),
    _Format("an old Excel file", "xls", "excel.read_xls", extra="old-office"),
    _Format("OpenDocument", "odt ods odp", "opendocument.read_opendocument", is_compressed=True),
    _Format("an EPUB", "epub", "html.read_epub", is_compressed=True),
    _Format("RTF", "rtf", "rtf.read_rtf"),
    _Format("an e-mail", "eml", "mail.read_mail"),
    _Format("a mailbox", "mbox", "mail.read_mailbox"),
    _Format("an Outlook message", "msg", "mail.read_outlook", extra="old-office"),
    _Format("a web archive", "mht mhtml", "mail.read_web_archive"),
    _Format("HTML", "html htm xhtml", "html.read_html"),
    _Format("CSV", "csv", "sheets.read_csv"),
    _Format("CSV", "tsv", "sheets.read_tsv"),
    _Format("a notebook", "ipynb", "notebooks.read_notebook"),
)
_FORMAT_OF = {f".{suffix}": each for each in _FORMATS for suffix in each.suffixes.split()}
_MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
_UNREAD_SUFFIXES = (".pages", ".numbers", ".wpd", ".mobi")
# What a folder's build takes for documents. Photos and icons are not, but TIFF is what scanners write.
SUFFIXES = {*_FORMAT_OF, *NEWER_SUFFIXES, *_MARKDOWN_SUFFIXES, *_UNREAD_SUFFIXES} - {".png", ".jpg", ".jpeg"}
# A path that is found in only one kind of ZIP file.
_ZIP_PATHS = {
    "word/": ".docx",
    "ppt/": ".pptx",
    "xl/workbook.bin": ".xlsb",
    "xl/": ".xlsx",
    "META-INF/container": ".epub",
    "content.xml": ".odt",
}


def display_name(path: StrPath) -> str:
    return "standard input" if path == STDIN else str(path)


def storable(name: str) -> str:
    """The name as valid Unicode, which a file's name need not be."""
    return os.fsencode(name).decode(errors="replace")


def is_pack(path: StrPath) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and has_signature(Path(path))


def read_document(path: StrPath, *, encoding: str | None = None) -> Document:
    """What the model will read from a file in any format of docs/formats.md, or a pack's own text.

    "-" is standard input. The encoding of a text is detected unless it is given.
    """
    if is_pack(path):
        return document_of(*read_texts(Path(path)))
    label, suffix = display_name(path), Path(path).suffix.lower()
    data = _read_bytes(path, _most_bytes(suffix) if suffix else MAX_FILE_BYTES)
    document = _convert(data, _true_suffix(data, suffix), label, encoding)
    check_contents(document.text, label)
    return replace(document, name="stdin" if path == STDIN else storable(Path(path).name))


def read_text(path: StrPath, encoding: str | None = None) -> str:
    text, _ = decode(_read_bytes(path, MAX_FILE_BYTES), label := display_name(path), encoding)
    _check_not_empty(text.strip(), label)
    return text


def check_contents(text: str, label: str) -> None:
    check_length(len(text), label)
    _check_not_empty(text.strip(), label)


def _read_bytes(path: StrPath, most: int) -> bytes:
    label, is_stdin = display_name(path), path == STDIN
    try:
        with open(sys.stdin.fileno() if is_stdin else Path(path), "rb", closefd=not is_stdin) as file:
            _check_size(size := os.fstat(file.fileno()).st_size, most, label)
            data = file.read((size or most) + 1)  # A pipe reports a size of 0.
    except IsADirectoryError as error:
        raise DocumentError(f"{label} is a folder. Name one file.") from error
    except OSError as error:
        raise DocumentError(f"Cannot read {label}: {error.strerror}. Check the path.") from error
    _check_size(len(data), most, label)
    _check_not_empty(data, label)
    return data


def _true_suffix(data: bytes, suffix: str) -> str:
    """Programs often save one format under another's name: RTF as .doc, or HTML as .xls."""
    if data.startswith(b"%PDF-"):
        return ".pdf"
    if suffix and suffix not in SUFFIXES:
        return suffix
    if data.startswith(b"{\\rtf"):
        return ".rtf"
    if data.startswith(ZIP_SIGNATURE):
        try:
            names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            names = []
        matches = (found for path, found in _ZIP_PATHS.items() if any(name.startswith(path) for name in names))
        return next(matches, suffix or ".docx")
    if suffix in (".doc", ".xls") and not data.startswith(OLD_OFFICE_SIGNATURE):
        start = data[:1000].decode(errors="ignore").replace("\0", "").lstrip("\ufeff")
        if "MIME-Version:" in start:
            return ".mht"
        if _is_html(start) or "<table" in start:
            return ".html"
    return suffix


def _is_html(text: str) -> bool:
    return text[:200].lstrip().lower().startswith(("<!doctype html", "<html"))


def _convert(data: bytes, suffix: str, label: str, encoding: str | None) -> Document:
    _check_size(len(data), _most_bytes(suffix), label)
    if suffix in _UNREAD_SUFFIXES:
        raise DocumentError(f"{label} is in a format that kvpack does not read. Save it as PDF, DOCX or text.")
    if suffix in NEWER_SUFFIXES:
        data, suffix = converted(data, suffix, label), NEWER_SUFFIXES[suffix]
    if (kind := _FORMAT_OF.get(suffix)) is None:
        text, notes = decode(data, label, encoding)
        if not suffix and _is_html(text):
            return _convert(data, ".html", label, encoding)
        check_length(len(text), label)
        return replace(read_markdown(text) if suffix in _MARKDOWN_SUFFIXES else Document(text), notes=notes)
    # A folder's --encoding is meant for its text files, not for those that a program has put into a ZIP file.
    report = Report(label, None if kind.is_compressed else encoding)
    try:
        if kind in (_PDF, _PICTURE):
            return _reader(kind, label)(data, report)
        _reader(kind, label)(data, out := Writer(report))
    except (KvpackError, MemoryError):
        raise
    except RecursionError as error:
        raise DocumentError(f"{label} is nested too deeply to read. Save it as text or PDF.") from error
    except Exception as error:  # The parsers have no common error, and a damaged file can lack anything.
        raise DocumentError(f"{label} is damaged, or is not {kind.name}. Get or save it again.") from error
    return out.document()


def _reader(kind: _Format, label: str, nesting: int = 0) -> Callable[..., Any]:
    if kind.extra:
        require_extra(kind.extra, f"{label} is {kind.name}. Reading it")
    module, _, name = kind.reader.rpartition(".")
    reader = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return partial(reader, read_inserted=partial(_read_inserted, nesting=nesting + 1)) if kind is _WORD else reader


def _read_inserted(name: str, data: bytes, out: Writer, nesting: int) -> None:
    """Read a file that was inserted whole into a Word file."""
    suffix = _true_suffix(data, PurePosixPath(name).suffix.lower())
    if suffix == ".txt":
        out.verbatim(out.report.decode(data))
    elif (kind := _FORMAT_OF.get(suffix)) and kind not in (_PDF, _PICTURE) and nesting <= _MAX_NESTING:
        title = out.title
        _reader(kind, f"{name} in {out.report.label}", nesting)(data, out)
        out.title = title
    else:
        out.report.left_out(OBJECTS, name)


def _most_bytes(suffix: str) -> int:
    is_compressed = suffix in NEWER_SUFFIXES or (suffix in _FORMAT_OF and _FORMAT_OF[suffix].is_compressed)
    return MAX_FILE_BYTES if is_compressed else MAX_TEXT_BYTES


def _check_size(num_bytes: int, most: int, label: str) -> None:
    if num_bytes > most:
        raise DocumentError(f"{label} has more than {most // 10**6} MB. Split it into smaller files.")


def _check_not_empty(contents: str | bytes, label: str) -> None:
    if not contents:
        raise DocumentError(f"{label} is empty. Give a file with some text in it.")
