"""One page as words and ruled tables, without what a reader does not see."""

from dataclasses import dataclass, field, replace

import pypdfium2 as pdfium

from kvpack.readers.grids import Cell
from kvpack.readers.pdf import glyphs, rules
from kvpack.readers.pdf.forms import read_annotations, with_drawn_boxes, with_fields
from kvpack.readers.pdf.glyphs import UNKNOWN, on_page, upright
from kvpack.readers.pdf.shapes import Shapes, read_shapes
from kvpack.readers.pdf.words import ASCENT, DESCENT, Box, Word, holds
from kvpack.readers.report import HIDDEN, PICTURES, STRUCK, Report

# A page with a picture and no more characters than this is a scan. It may still have a stamp or a page number.
SCAN_CHARACTERS = 40
_STAMPED_SCAN_CHARACTERS = 300  # The same, where pictures cover most of the page.
_LARGE_PICTURE = 0.1  # As a share of the page.
_GARBLED_SHARE = 0.08
_MANY_CURVES = 200  # Text that was turned into outlines has a few for each letter.
_MAX_BOXES = 500  # Of each kind, that every word is compared with.


@dataclass
class Page:
    words: list[Word]
    top: float
    bottom: float
    tables: dict[Word, list[list[Cell]]] = field(default_factory=dict)
    others: list[list[Word]] = field(default_factory=list)
    """Text that runs in other directions."""
    needs_ocr: bool = False
    is_garbled: bool = False


def read_page(page: pdfium.PdfPage, number: int, report: Report) -> Page:
    shapes, typed = read_shapes(page), read_annotations(page, number, report)
    found = glyphs.read_words(page, report.label)
    by_turn: dict[tuple[int, bool], list[Word]] = {}
    for kind, words in found.items():
        shown = words if kind.ink in ("dark", "slanted") else _shown(words, kind, shapes, page)
        if len(shown) < len(words):
            report.left_out(HIDDEN, f"page {number}")
        by_turn.setdefault((kind.turn, kind.ink == "slanted"), []).extend(shown)
    turn = glyphs.main_turn(found, page.get_rotation() // 90)
    words, bounds = by_turn.pop((turn, False), []), upright(page.get_bbox(), turn)
    lines = [upright(line, turn) for line in shapes.lines]
    struck = [*rules.strikes_among(lines, words), *(upright(box, turn) for box in typed.struck)][:_MAX_BOXES]
    if struck and (kept := _without_struck(words, struck)) != words:
        words = kept
        report.left_out(STRUCK, f"page {number}")
    text = "".join(word.text for own in (words, *by_turn.values()) for word in own)
    result = Page(
        words,
        bounds[1],
        bounds[3],
        is_garbled=text.count(UNKNOWN) > max(_GARBLED_SHARE * len(text), min(10, len(text) / 2)),
    )
    result.needs_ocr = result.is_garbled or _is_scan(text, shapes, page.get_bbox())
    if not result.needs_ocr:
        _note_unread(text, shapes, page.get_bbox(), found, number, report)
    fields = [(text, upright(box, turn)) for text, box in typed.texts]
    result.words = with_fields(*with_drawn_boxes(words, fields, shapes, turn))
    _find_tables(result, lines, by_turn, turn)
    return result


def _shown(words: list[Word], kind: glyphs.Kind, shapes: Shapes, page: pdfium.PdfPage) -> list[Word]:
    """Invisible text says what a picture or outlines show. White text shows unless all around it is white too."""
    boxes = [on_page(word.box, kind.turn) for word in words]
    if kind.ink == "none":
        if len(shapes.curves) > _MANY_CURVES or len(shapes.pictures) > _MAX_BOXES:
            return words
        return [word for word, box in zip(words, boxes, strict=True) if any(holds(own, box) for own in shapes.pictures)]
    scale, (left, _, _, top) = min(1.0, 2000 / max(page.get_size())), page.get_bbox()
    pixels = page.render(scale, rotation=-page.get_rotation() % 360, grayscale=True).to_numpy()

    def is_inked(box: Box) -> bool:
        x0, x1, y0, y1 = (max(0, int(scale * at)) for at in (box[0] - left, box[2] - left, top - box[3], top - box[1]))
        return bool((pixels[y0 : y1 + 1, x0 : x1 + 1] < 250).any())

    return [word for word, box in zip(words, boxes, strict=True) if is_inked(box)]


def _without_struck(words: list[Word], struck: list[Box]) -> list[Word]:
    """The word before takes up the room of one that goes, which would otherwise look like a table's gutter."""
    kept: list[Word] = []
    for word in words:
        own = _unstruck(word, struck)
        if not own and kept and kept[-1].base == word.base and 0 <= word.left - kept[-1].right < 0.6 * word.size:
            kept[-1] = replace(kept[-1], right=word.right)
        kept += own
    return kept


def _unstruck(word: Word, struck: list[Box]) -> list[Word]:
    """Nothing, or the word without the end that is struck out. Its letters are taken to be equally wide."""
    width, middle = (word.right - word.left) / len(word.text) or 1, word.base - 0.3 * word.size
    near = [box for box in struck if box[1] - 0.15 * word.size < middle < box[3] + 0.15 * word.size]
    kept = [
        at for at in range(len(word.text)) if not any(box[0] < word.left + (at + 0.5) * width < box[2] for box in near)
    ]
    if len(kept) == len(word.text):
        return [word]
    text, left = "".join(word.text[at] for at in kept), word.left + width * min(kept, default=0)
    return [replace(word, text=text, left=left, right=left + width * len(text))] if text else []


def _share(boxes: list[Box], page: Box) -> float:
    return sum((box[2] - box[0]) * (box[3] - box[1]) for box in boxes) / (
        (page[2] - page[0]) * (page[3] - page[1]) or 1
    )


def _is_scan(text: str, shapes: Shapes, bounds: Box) -> bool:
    if len(text) <= SCAN_CHARACTERS:
        return _share(shapes.pictures, bounds) > (_LARGE_PICTURE if text else 0) or len(shapes.curves) > _MANY_CURVES
    return len(text) <= _STAMPED_SCAN_CHARACTERS and _share(shapes.pictures, bounds) > 0.85


def _note_unread(
    text: str, shapes: Shapes, bounds: Box, found: dict[glyphs.Kind, list[Word]], number: int, report: Report
) -> None:
    if UNKNOWN in text:
        report.left_out("signs that their font does not name", f"page {number}")
    has_ocr_text = any(kind.ink == "none" for kind in found)
    if not has_ocr_text and any(_share([box], bounds) > _LARGE_PICTURE for box in shapes.pictures):
        report.left_out(PICTURES, f"page {number}")


def _find_tables(page: Page, lines: list[Box], by_turn: dict[tuple[int, bool], list[Word]], turn: int) -> None:
    """A table's headings may be turned on their side. Each such word joins the cell that it stands in."""
    turned: dict[Word, Word] = {}
    for (own, is_slanted), words in by_turn.items():
        for word in () if is_slanted else words:
            left, top, right, bottom = upright(on_page(word.box, own), turn)
            x, y, step = (left + right) / 2, (top + bottom) / 2, 1e-3
            turned[Word(word.text, x - step, x + step, y, word.size, word.order, True)] = word
    taken: set[Word] = set()
    for box, rows, words in rules.ruled_tables(*rules.rules_among(lines), [*page.words, *turned]):
        size = (box[3] - box[1]) / (ASCENT + DESCENT)
        order = min((word.order for word in words if word.order >= 0 and word not in turned), default=0)
        page.tables[Word("", box[0], box[2], box[1] + ASCENT * size, size, order)] = rows
        taken.update(turned.get(word, word) for word in words)
    page.words = [word for word in page.words if word not in taken] + list(page.tables)
    page.others = [kept for words in by_turn.values() if (kept := [word for word in words if word not in taken])]
