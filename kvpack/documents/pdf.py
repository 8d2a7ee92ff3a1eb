"""PDF, through PDFium: each page's text, with bookmarks as headings."""

import re
import threading
import unicodedata
from collections.abc import Iterator
from itertools import accumulate

import pypdfium2 as pdfium

from kvpack.documents.markup import LONGEST_HEADING
from kvpack.errors import DocumentError
from kvpack.format.document import Document, Heading, check_length

MAX_PAGES = 20_000
# A page with a picture and no more characters than this is a scan. It may still have a stamp or a page number.
SCAN_CHARACTERS = 40

_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_BROKEN_WORD = re.compile(r"(\w{0,40})\x02(\w*)")  # PDFium's mark for a hyphen at the end of a line.
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_lock = threading.Lock()  # PDFium is not thread-safe, even across documents.


def read_pdf(data: bytes, label: str) -> Document:
    try:
        with _lock, pdfium.PdfDocument(data) as pdf:
            if len(pdf) > MAX_PAGES:
                raise DocumentError(f"{label} has more than {MAX_PAGES:,} pages. Split it into smaller files.")
            texts, are_scans = zip(*_read_pages(pdf, label), strict=True)
            starts = tuple(accumulate((len(text) for text in texts[:-1]), initial=0))
            headings = _headings(pdf, texts, starts)
            title = " ".join(pdf.get_metadata_value("Title").split())[:LONGEST_HEADING]
    except (pdfium.PdfiumError, ValueError) as error:
        if getattr(error, "err_code", None) in _LOCKED:
            raise DocumentError(f"{label} is locked with a password. Save a copy without one.") from error
        raise DocumentError(f"{label} is damaged, or is not a PDF. Get or export it again.") from error
    scans = [number for number, is_scan in enumerate(are_scans, 1) if is_scan]
    if not any(text and not is_scan for text, is_scan in zip(texts, are_scans, strict=True)) or (
        len(scans) > 0.8 * len(texts)
    ):
        raise DocumentError(
            f"{label} has next to no text: its pages are scanned pictures, or blank. Add text with an OCR tool such "
            "as ocrmypdf."
        )
    listed = ", ".join(map(str, scans[:10])) + (", ..." if len(scans) > 10 else "")
    notes = [f"{label} has pages that are only pictures, which the model will not see: {listed}."] if scans else []
    return Document("".join(texts), title=title or None, pages=starts, headings=headings, notes=tuple(notes))


def _read_pages(pdf: pdfium.PdfDocument, label: str) -> Iterator[tuple[str, bool]]:
    length = 0
    for text, is_scan in map(_read_page, pdf):
        check_length(length := length + len(text), label)  # Many pages can share one stream of text.
        yield text, is_scan


def _read_page(page: pdfium.PdfPage) -> tuple[str, bool]:
    """A page's text with a blank line after it, and whether the page is a scan."""
    text = page.get_textpage().get_text_bounded().replace("\r\n", "\n").replace("\0", "").strip()
    text = _BROKEN_WORD.sub(_mend, text)
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    is_scan = len(text) <= SCAN_CHARACTERS and any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
    page.close()
    return text and text + "\n\n", is_scan


def _mend(match: re.Match[str]) -> str:
    """The hyphen stays beside a capital or a digit, and where the page has the word with one elsewhere."""
    first, second = match.groups()
    is_soft = first[-1:].islower() and second[:1].islower() and f"{first}-{second}" not in match.string
    return first + ("-" if not is_soft else "") + second


def _headings(pdf: pdfium.PdfDocument, texts: tuple[str, ...], starts: tuple[int, ...]) -> tuple[Heading, ...]:
    """A bookmark stands where a line of its page has its words, or else at the top of that page."""
    headings = []
    for bookmark in pdf.get_toc():
        target, words = bookmark.get_dest(), bookmark.get_title().split()
        page = None if target is None else target.get_index()
        if words and page is not None and page < len(texts):
            line = re.search(r"(?mi)^[\d. ]*" + r"\s+".join(map(re.escape, words)), texts[page])
            place = starts[page] + (line.start() if line else 0)
            headings.append(Heading(place, bookmark.level + 1, " ".join(words)[:LONGEST_HEADING]))
    return tuple(sorted(headings, key=lambda heading: heading.start))
