"""A PDF through PDFium, or a scan, as a document with pages. Bookmarks are its headings."""

import io
import re
import threading
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, islice, pairwise

import pypdfium2 as pdfium

from kvpack.errors import DocumentError, some_of
from kvpack.extras import has_extra, require_extra
from kvpack.format.document import LONGEST_HEADING, Document, Heading
from kvpack.format.limits import MAX_HEADING_LEVEL
from kvpack.readers import grids
from kvpack.readers.pdf import ocr
from kvpack.readers.pdf.hyphens import Spelling, joined_lines
from kvpack.readers.pdf.layout import arrange
from kvpack.readers.pdf.margins import without_margins
from kvpack.readers.pdf.pages import Page, read_page
from kvpack.readers.pdf.unruled import Table
from kvpack.readers.pdf.words import Row
from kvpack.readers.report import ATTACHMENTS, Report
from kvpack.readers.symbols import plain

MAX_PAGES = 20_000

_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_PAGES_PER_OPENING = 500  # PDFium keeps all that it has parsed until the file is closed.
_PARAGRAPH_GAP = 1.35  # Times the page's usual distance between lines.
_INSTALL_OCR = 'In kvpack\'s folder, run: pip install ".[ocr]"'
_TABLE_START = re.compile(r"(\|.*\|)\n(\|(?: --- \|)+)(?:\n|$)")
_lock = threading.Lock()  # PDFium is not thread-safe, even across documents.


def read_pdf(data: bytes, report: Report) -> Document:
    try:
        with _lock, pdfium.PdfDocument(data) as pdf:
            _check_count(len(pdf), report.label)
            if pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                raise DocumentError(
                    f"{report.label} is an XFA form, which only Adobe Reader shows. Print it to a PDF there."
                )
            scans: list[int] = []
            texts = _texts(_pages(data, len(pdf), scans, report), report)
            _note_scans(scans, texts, report)
            for index in range(pdf.count_attachments()):
                report.left_out(ATTACHMENTS, pdf.get_attachment(index).get_name())
            title = " ".join(plain(pdf.get_metadata_value("Title")).split())[:LONGEST_HEADING]
            starts = _starts(texts)
            return Document(
                "".join(texts), None, title or None, starts, _headings(pdf, texts, starts), notes=report.notes
            )
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise DocumentError(f"{report.label} is locked with a password. Save a copy without one.") from error
        raise


def read_picture(data: bytes, report: Report) -> Document:
    require_extra("ocr", f"{report.label} is a picture. Reading it")
    from PIL import Image, ImageOps, ImageSequence

    def pages(file: Image.Image) -> Iterator[Page]:
        for frame in ImageSequence.Iterator(file):
            if frame.width * frame.height > 80_000_000:
                raise DocumentError(f"{report.label} has more than 80 million pixels. Scan it at 300 dpi.")
            picture = ImageOps.contain(ImageOps.exif_transpose(frame).convert("RGBA"), (ocr.LONGEST_SIDE,) * 2)
            yield ocr.recognise(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB"))

    with _lock, Image.open(io.BytesIO(data)) as file:
        _check_count(getattr(file, "n_frames", 1), report.label)
        texts = _texts(pages(file), report)
    _note_scans(list(range(1, len(texts) + 1)), texts, report)
    return Document("".join(texts), pages=_starts(texts), notes=report.notes)


def _check_count(num_pages: int, label: str) -> None:
    if num_pages > MAX_PAGES:
        raise DocumentError(f"{label} has more than {MAX_PAGES:,} pages. Split it into smaller files.")


def _pages(data: bytes, count: int, scans: list[int], report: Report) -> Iterator[Page]:
    """Adds the number of each page that has no usable text to scans."""
    can_recognise = has_extra("ocr")
    for first in range(0, count, _PAGES_PER_OPENING):
        with pdfium.PdfDocument(data) as pdf:
            if pdf.get_formtype() == pdfium.raw.FORMTYPE_ACRO_FORM:
                pdf.init_forms()
            for index in range(first, min(count, first + _PAGES_PER_OPENING)):
                page = read_page(own := pdf[index], index + 1, report)
                if page.needs_ocr:
                    scans.append(index + 1)
                    if can_recognise:
                        page = ocr.recognise(own.render(ocr.LONGEST_SIDE / max(own.get_size())).to_pil().convert("RGB"))
                    elif page.is_garbled:
                        page = Page([], page.top, page.bottom)
                own.close()
                yield page


def _note_scans(scans: list[int], texts: list[str], report: Report) -> None:
    label, is_read = report.label, has_extra("ocr")
    if not any(texts) and (is_read or not scans):
        raise DocumentError(f"{label} has no text: its pages are blank, or pictures without words.")
    has_typed_page = bool({number for number, text in enumerate(texts, 1) if text}.difference(scans))
    if not is_read and (len(scans) > 0.8 * len(texts) or not has_typed_page):
        raise DocumentError(
            f"{label} has next to no text that can be copied: it is scanned, or its fonts are garbled. "
            f"OCR reads it. {_INSTALL_OCR}"
        )
    if scans and not is_read:
        report.remark(
            f"{label} has scanned or garbled pages, which the model will not see: {some_of(scans, 10)}. "
            f"OCR reads them. {_INSTALL_OCR}"
        )
    elif scans:
        report.remark(
            f"{label} has pages that were read by OCR, which can mistake a letter or a digit: {some_of(scans, 10)}."
        )


def _texts(pages: Iterable[Page], report: Report) -> list[str]:
    """Each page's text, with the white space that leads to the next."""
    texts: list[str] = []
    last, header = None, None  # The last page that has text, and the start of the table that it ends in.
    for page, running in without_margins(pages):
        blocks = list(_blocks(arrange(page.words, page.tables), report))
        others = [block for words in page.others for block in _blocks(arrange(words, {}), report)]
        if last is not None and blocks and not running and not others:
            blocks[0], goes_on = _continued(texts[last], header, blocks[0])
            texts[last] = texts[last][: -1 if goes_on else None]
        else:
            goes_on = False
        if blocks:
            header = _TABLE_START.match(blocks[-1]) or (header if goes_on and len(blocks) == 1 else None)
        texts.append(plain("".join(f"{block}\n\n" for block in [*running, *others, *blocks] if block)))
        report.count(len(texts[-1]))
        last = len(texts) - 1 if texts[-1] else last
    spelling = Spelling(texts)
    return [spelling.mended(text) for text in texts]


def _continued(earlier: str, header: re.Match[str] | None, block: str) -> tuple[str, bool]:
    """A page's first block, and whether it goes on with the sentence or the table that the last page ended in."""
    if header is None or (own := _TABLE_START.match(block)) is None:
        return block, header is None and block[:1].islower() and earlier.rstrip()[-1:] not in ".!?"
    if own[2] != header[2] or not (own[1] == header[1] or any(map(str.isdigit, own[1]))) or own.end() == len(block):
        return block, False
    return ("" if own[1] == header[1] else f"{own[1]}\n") + block[own.end() :], True


def _blocks(items: Iterable[Row | Table], report: Report) -> Iterator[str]:
    bare = ""  # The last table, if it was only a header. Its rows may follow in a frame of their own.
    for is_row, group in groupby(items, lambda item: isinstance(item, Row)):
        own = list(group)
        if is_row:
            yield from _paragraphs([each for each in own if isinstance(each, Row)])
        for table in (each for each in own if isinstance(each, Table)):
            titles, text = grids.render(table.rows, Report(report.label))
            lines = text.split("\n")
            if bare and lines[1:2] == bare.split("\n")[1:] and any(map(str.isdigit, lines[0])):
                text = "\n".join([bare, lines[0], *lines[2:]])
            else:
                bare = text if len(lines) == 2 else ""
            yield from filter(None, [*titles, text])


def _paragraphs(rows: list[Row]) -> Iterator[str]:
    steps = [(lower.base - upper.base) / max(upper.size, lower.size) for upper, lower in pairwise(rows)]
    downward = sorted(step for step in steps if step > 0.8)
    usual = min(downward[len(downward) // 4], 2.4 if len(downward) > 8 else 1.4) if downward else 1.2
    lines = [rows[0].text]
    for step, row in zip(steps, islice(rows, 1, None), strict=True):
        text = row.text
        # At the top of the next column, a sentence may go on.
        if step > _PARAGRAPH_GAP * usual or (step < 0 and not text[:1].islower()):
            yield joined_lines(lines, "\n")
            lines = []
        lines.append(text)
    yield joined_lines(lines, "\n")


def _starts(texts: list[str]) -> tuple[int, ...]:
    return tuple(accumulate((len(text) for text in texts[:-1]), initial=0))


def _headings(pdf: pdfium.PdfDocument, texts: list[str], starts: tuple[int, ...]) -> tuple[Heading, ...]:
    """A bookmark stands where a line of its page has its words, or else at the top of that page."""
    headings = []
    for bookmark in pdf.get_toc():
        target, words = bookmark.get_dest(), plain(bookmark.get_title())[:LONGEST_HEADING].split()
        page = None if target is None else target.get_index()
        if words and page is not None and page < len(texts):
            line = re.search(r"(?mi)^[\d. ]*" + r"\s+".join(map(re.escape, words)), texts[page])
            place = starts[page] + (line.start() if line else 0)
            headings.append(Heading(place, min(bookmark.level + 1, MAX_HEADING_LEVEL), " ".join(words)))
    return tuple(sorted(headings, key=lambda heading: heading.start))
