"""Which reader takes a file."""

import functools
import importlib
import io
import zipfile
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import msgspec

from kvpack.errors import DocumentError, KvpackError
from kvpack.format.document import Document, check_length
from kvpack.readers.markdown import read_markdown
from kvpack.readers.report import OBJECTS, Report
from kvpack.readers.text import decode
from kvpack.readers.writer import Writer

MAX_FILE_BYTES = 500_000_000
MAX_TEXT_BYTES = 50_000_000  # Of a file that is neither PDF nor ZIP. No encoding takes more than 4 for a character.

# Each kind's suffixes, and its reader. A reader is imported when it is first needed.
_KINDS = {
    "a PDF": ("pdf", "pdf.reader.read_pdf"),
    "a picture": ("tif tiff png jpg jpeg", "pdf.reader.read_picture"),
    "a Word file": ("docx docm dotx", "word.read_word"),
    "a PowerPoint file": ("pptx pptm ppsx", "slides.read_slides"),
    "an Excel file": ("xlsx xlsm xltx", "excel.read_excel"),
    "an old Excel file": ("xls", "excel.read_old_excel"),
    "OpenDocument": ("odt ods odp", "opendocument.read_opendocument"),
    "an EPUB": ("epub", "epub.read_epub"),
    "RTF": ("rtf", "rtf.read_rtf"),
    "an e-mail": ("eml", "mail.read_mail"),
    "a mailbox": ("mbox", "mail.read_mailbox"),
    "an Outlook message": ("msg", "mail.read_outlook"),
    "a web archive": ("mht mhtml", "mail.read_web_archive"),
    "HTML": ("html htm xhtml", "html.read_html"),
    "CSV": ("csv tsv", "sheets.read_csv"),
    "a notebook": ("ipynb", "notebooks.read_notebook"),
}
_KIND_OF = {f".{suffix}": kind for kind, (suffixes, _) in _KINDS.items() for suffix in suffixes.split()}
_TEXT_KINDS = ("HTML", "CSV", "a notebook")
_PAGE_KINDS = ("a PDF", "a picture")
_LARGE_KINDS = (*_PAGE_KINDS, "a Word file", "a PowerPoint file", "an Excel file", "OpenDocument", "an EPUB")
# A part that only one kind of ZIP file has.
_TELLING_PARTS = {
    "word/": ".docx",
    "ppt/": ".pptx",
    "xl/": ".xlsx",
    "META-INF/container.xml": ".epub",
    "content.xml": ".odt",
}
_MAX_NESTING = 3

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
UNREAD_SUFFIXES = (".doc", ".ppt", ".xlsb", ".pages", ".numbers", ".wpd", ".mobi")
# A folder's photos and icons are no documents. TIFF is what scanners write.
SUFFIXES = {*_KIND_OF, *MARKDOWN_SUFFIXES, *UNREAD_SUFFIXES} - {".png", ".jpg", ".jpeg"}


def most_bytes(suffix: str) -> int:
    return MAX_FILE_BYTES if not suffix or _KIND_OF.get(suffix) in _LARGE_KINDS else MAX_TEXT_BYTES


def too_large(label: str, most: int) -> DocumentError:
    return DocumentError(f"{label} has more than {most // 10**6} MB. Split it into smaller files.")


def convert(data: bytes, suffix: str, label: str, encoding: str | None) -> Document:
    suffix = _true_suffix(data, suffix)
    if len(data) > most_bytes(suffix or ".txt"):
        raise too_large(label, MAX_TEXT_BYTES)
    if suffix in UNREAD_SUFFIXES:
        raise DocumentError(f"{label} is in a format that kvpack does not read. Save it as PDF, DOCX or text.")
    if (kind := _KIND_OF.get(suffix)) is None:
        text, notes = decode(data, label, encoding)
        if not suffix and _is_html(text):
            return convert(data, ".html", label, encoding)
        check_length(len(text), label)
        return msgspec.structs.replace(
            read_markdown(text) if suffix in MARKDOWN_SUFFIXES else Document(text), notes=notes
        )
    out = Writer(Report(label))
    try:
        if kind in _PAGE_KINDS:
            return _reader(kind)(data, out.report)
        _write(data, suffix, out, encoding)
    except (KvpackError, MemoryError):
        raise
    except RecursionError as error:
        raise DocumentError(f"{label} is nested too deeply to read. Save it as text or PDF.") from error
    except Exception as error:  # The parsers have no common error, and a damaged file can lack any part.
        raise DocumentError(f"{label} is damaged, or is not {kind}. Get or save it again.") from error
    return out.document()


def _write(data: bytes, suffix: str, out: Writer, encoding: str | None, nesting: int = 0) -> None:
    read = _reader(kind := _KIND_OF[suffix])
    if kind in _TEXT_KINDS:
        text, notes = decode(data, out.report.label, encoding, is_markup=kind == "HTML")
        for note in notes:
            out.report.remark(note)
        read(text, out, *["\t"] * (suffix == ".tsv"))
    elif kind == "a Word file":
        read(data, out, functools.partial(_embed, nesting=nesting + 1))
    else:
        read(data, out)


def _embed(name: str, data: bytes, out: Writer, nesting: int) -> None:
    suffix = _true_suffix(data, PurePosixPath(name).suffix.lower())
    if suffix == ".txt":
        out.verbatim(decode(data, out.report.label, None)[0])
    elif suffix in _KIND_OF and _KIND_OF[suffix] not in _PAGE_KINDS and nesting <= _MAX_NESTING:
        title = out.title
        _write(data, suffix, out, None, nesting)
        out.title = title
    else:
        out.report.left_out(OBJECTS, name)


def _reader(kind: str) -> Callable[..., Any]:
    module, _, name = _KINDS[kind][1].rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def _true_suffix(data: bytes, suffix: str) -> str:
    """Programs often save one format under another's name: RTF as .doc, or HTML as .xls."""
    if data.startswith(b"%PDF-"):
        return ".pdf"
    if suffix and suffix not in SUFFIXES:
        return suffix
    if data.startswith(b"{\\rtf"):
        return ".rtf"
    if data.startswith(b"PK\3\4"):
        try:
            names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return suffix or ".docx"
        found = (own for start, own in _TELLING_PARTS.items() if any(name.startswith(start) for name in names))
        return next(found, suffix or ".docx")
    if suffix in (".doc", ".xls") and not data.startswith(b"\xd0\xcf\x11\xe0"):
        start = data[:1000].decode(errors="ignore").replace("\0", "").lstrip("\ufeff")
        return ".mht" if "MIME-Version:" in start else ".html" if _is_html(start) or "<table" in start else suffix
    return suffix


def _is_html(text: str) -> bool:
    return text[:200].lstrip().lower().startswith(("<!doctype html", "<html"))
