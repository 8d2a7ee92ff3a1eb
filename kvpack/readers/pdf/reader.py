"""A PDF or a scan as a document with pages. A PDF's bookmarks are its headings."""

import io
import re
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import accumulate, groupby, pairwise

import pypdfium2 as pdfium

from kvpack.errors import DocumentError, some_of
from kvpack.extras import has_extra, how_to_install
from kvpack.format.document import LONGEST_HEADING, MAX_CHARACTERS, Document, check_length
from kvpack.format.header import MAX_HEADING_LEVEL, Heading
from kvpack.readers.notation import plain
from kvpack.readers.pdf.content import MAX_PAGE_CHARACTERS
from kvpack.readers.pdf.layout import in_reading_order, without_running_lines
from kvpack.readers.pdf.pages import OCR_PIXELS, Page, read_page, recognise
from kvpack.readers.pdf.words import Line, Word, join_lines, mend_broken_words
from kvpack.readers.writer import ATTACHMENTS, Report, markdown_table

MAX_PAGES = 20_000

_PAGES_PER_OPENING = 500  # PDFium keeps all that it has parsed until the file is closed.
_PARAGRAPH_GAP = 1.35  # Times the page's usual distance between lines.
_TABLE_HEADER = re.compile(r"(?P<row>\|.*\|)\n(?P<dashes>\|(?: --- \|)+)(?:\n|$)")
_lock = threading.Lock()  # PDFium is not thread-safe, even across documents.


def read_pdf(data: bytes, report: Report) -> Document:
    label, scans = report.label, list[int]()
    try:
        with _lock, pdfium.PdfDocument(data) as pdf:
            _check_count(len(pdf), label)
            if pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                raise DocumentError(f"{label} is an XFA form, which only Adobe Reader shows. Print it to a PDF there.")
            _check_length(data, len(pdf), label)
            with closing(_opened(data, len(pdf))) as pages:
                texts = _page_texts(_read_pages(pages, scans, report), report)
            _report_scans(scans, texts, report)
            for index in range(pdf.count_attachments()):
                report.left_out(ATTACHMENTS, pdf.get_attachment(index).get_name())
            title = " ".join(plain(pdf.get_metadata_value("Title")).split())[:LONGEST_HEADING] or None
            return Document("".join(texts), None, title, _starts(texts), _headings(pdf, texts), notes=report.notes)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise report.password_error() from error
        raise


def read_picture(data: bytes, report: Report) -> Document:
    from PIL import Image, ImageOps, ImageSequence

    def read_frame(frame: Image.Image) -> Page:
        if frame.width * frame.height > 80_000_000:
            raise DocumentError(f"{report.label} has more than 80 million pixels. Scan it at 300 dpi.")
        picture = ImageOps.contain(ImageOps.exif_transpose(frame).convert("RGBA"), (OCR_PIXELS, OCR_PIXELS))
        return recognise(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB"))

    with _lock, Image.open(io.BytesIO(data)) as file:
        _check_count(getattr(file, "n_frames", 1), report.label)
        texts = _page_texts(map(read_frame, ImageSequence.Iterator(file)), report)
    _report_scans(list(range(1, len(texts) + 1)), texts, report)
    return Document("".join(texts), pages=_starts(texts), notes=report.notes)


def _check_count(num_pages: int, label: str) -> None:
    if num_pages > MAX_PAGES:
        raise DocumentError(f"{label} has more than {MAX_PAGES:,} pages. Split it into smaller files.")


def _check_length(data: bytes, count: int, label: str) -> None:
    """Counting the characters takes a small share of the time that laying them out does."""
    if count * MAX_PAGE_CHARACTERS > MAX_CHARACTERS:
        with closing(_opened(data, count)) as pages:
            for total in accumulate(page.get_textpage().count_chars() for page in pages):
                check_length(total, label)


def _opened(data: bytes, count: int) -> Generator[pdfium.PdfPage, None, None]:
    """Each page in turn. Close this generator while the lock is held: after an error it still has the file open."""
    for first in range(0, count, _PAGES_PER_OPENING):
        with pdfium.PdfDocument(data) as pdf:
            if pdf.get_formtype() == pdfium.raw.FORMTYPE_ACRO_FORM:
                pdf.init_forms()
            for index in range(first, min(count, first + _PAGES_PER_OPENING)):
                yield (page := pdf[index])
                page.close()


def _read_pages(sources: Iterable[pdfium.PdfPage], scans: list[int], report: Report) -> Iterator[Page]:
    """Read each page, by OCR where it has no usable text. The numbers of those pages are added to scans."""
    has_ocr = has_extra("ocr")
    for number, source in enumerate(sources, 1):
        if (page := read_page(source, number, report)).needs_ocr:
            scans.append(number)
            if has_ocr:
                page = recognise(source.render(OCR_PIXELS / max(source.get_size())).to_pil().convert("RGB"))
        yield page


def _report_scans(scans: list[int], texts: list[str], report: Report) -> None:
    label, has_ocr, numbers = report.label, has_extra("ocr"), some_of(scans, 10)
    if not any(texts) and (has_ocr or not scans):
        raise DocumentError(f"{label} has no text: its pages are blank, or pictures without words.")
    has_typed_page = bool({number for number, text in enumerate(texts, 1) if text}.difference(scans))
    if not has_ocr and (len(scans) > 0.8 * len(texts) or not has_typed_page):
        raise DocumentError(
            f"{label} has next to no text that can be copied: it is scanned, or its fonts are garbled. "
            f"OCR reads it. {how_to_install('ocr')}"
        )
    if scans:
        report.remarks.append(
            f"{label} has pages that were read by OCR, which can mistake a letter or a digit: {numbers}."
            if has_ocr
            else f"{label} has scanned or garbled pages, which the model will not see: {numbers}. "
            f"OCR reads them. {how_to_install('ocr')}"
        )


def _page_texts(pages: Iterable[Page], report: Report) -> list[str]:
    """Each page's text, with the white space that leads to the next."""
    texts: list[str] = []
    last, header = None, None  # The last page that has text, and the header of the table that it ends in.
    for page, running_lines in without_running_lines(pages):
        blocks, goes_on = list(_blocks(page.words, report)), False
        before = [*running_lines, *(block for words in page.asides for block in _blocks(words, report))]
        if last is not None and blocks and not before:
            blocks[0], goes_on = _continued(texts[last], header, blocks[0])
            texts[last] = texts[last].removesuffix("\n" if goes_on else "")
        if blocks:
            header = _TABLE_HEADER.match(blocks[-1]) or (header if goes_on and len(blocks) == 1 else None)
        texts.append(plain("".join(f"{block}\n\n" for block in [*before, *blocks] if block)))
        report.count(len(texts[-1]))
        last = len(texts) - 1 if texts[-1] else last
    return mend_broken_words(texts)


def _continued(earlier: str, header: re.Match[str] | None, block: str) -> tuple[str, bool]:
    """A page's first block, and whether it goes on with the sentence or the table that the page before ended in."""
    if header is None or (top := _TABLE_HEADER.match(block)) is None:
        return block, header is None and block[:1].islower() and earlier.rstrip()[-1:] not in ".!?"
    is_repeated, is_data = top["row"] == header["row"], any(map(str.isdigit, top["row"]))
    if top["dashes"] != header["dashes"] or not (is_repeated or is_data) or top.end() == len(block):
        return block, False
    return ("" if is_repeated else f"{top['row']}\n") + block[top.end() :], True


def _blocks(words: list[Word], report: Report) -> Iterator[str]:
    """The paragraphs and the Markdown tables that these words form."""
    lone_header = ""  # The last table, if it had only a header. Its rows may follow in a frame of their own.
    for _, group in groupby(in_reading_order(words), type):
        items = list(group)
        if lines := [each for each in items if isinstance(each, Line)]:
            yield from _paragraphs(lines)
        for table in (each for each in items if not isinstance(each, Line)):
            titles, text = markdown_table(table, Report(report.label))  # The caller counts the page's whole text.
            rows = text.split("\n")
            if lone_header and rows[1:2] == lone_header.split("\n")[1:] and any(map(str.isdigit, rows[0])):
                text = "\n".join([lone_header, rows[0], *rows[2:]])
            else:
                lone_header = text if len(rows) == 2 else ""
            yield from filter(None, [*titles, text])


def _paragraphs(lines: list[Line]) -> Iterator[str]:
    steps = [(lower.base - upper.base) / max(upper.size, lower.size) for upper, lower in pairwise(lines)]
    downward = sorted(step for step in steps if step > 0.8)
    usual = min(downward[len(downward) // 4], 2.4 if len(downward) > 8 else 1.4) if downward else 1.2
    texts = [lines[0].text]
    for step, text in zip(steps, (line.text for line in lines[1:]), strict=True):
        # A step upwards leads to the top of the next column, where the sentence may go on.
        if step > _PARAGRAPH_GAP * usual or (step < 0 and not text[:1].islower()):
            yield join_lines(texts, "\n")
            texts = []
        texts.append(text)
    yield join_lines(texts, "\n")


def _starts(texts: list[str]) -> tuple[int, ...]:
    return tuple(accumulate((len(text) for text in texts[:-1]), initial=0))


def _headings(pdf: pdfium.PdfDocument, texts: list[str]) -> tuple[Heading, ...]:
    """A bookmark stands where a line of its page has its words, or else at the top of that page."""
    headings, starts = [], _starts(texts)
    for bookmark in pdf.get_toc():
        target, words = bookmark.get_dest(), plain(bookmark.get_title())[:LONGEST_HEADING].split()
        page = None if target is None else target.get_index()
        if words and page is not None and page < len(texts):
            line = re.search(r"(?mi)^[\d. ]*" + r"\s+".join(map(re.escape, words)), texts[page])
            place = starts[page] + (line.start() if line else 0)
            headings.append(Heading(place, min(bookmark.level + 1, MAX_HEADING_LEVEL), " ".join(words)))
    return tuple(sorted(headings, key=lambda heading: heading.start))
