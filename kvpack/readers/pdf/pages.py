"""One page as the words and ruled tables that a person sees on it. A scanned page is read by RapidOCR."""

import functools
import hashlib
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from operator import attrgetter, xor
from statistics import median
from typing import Any

import msgspec
import numpy as np
from pypdfium2 import PdfPage

from kvpack.machine import cache_folder, import_onnxruntime, write_whole
from kvpack.readers.notation import TICKED, UNTICKED
from kvpack.readers.pdf.content import (
    UNKNOWN,
    Field,
    Shapes,
    TextKind,
    read_annotations,
    read_shapes,
    read_words,
    turned,
)
from kvpack.readers.pdf.objects import objects_of
from kvpack.readers.pdf.tables import ruled_tables
from kvpack.readers.pdf.words import ASCENT, DESCENT, Box, Word, holds
from kvpack.readers.writer import HIDDEN, PICTURES, STRUCK, Report

OCR_PIXELS = 2000  # Along the longer side. RapidOCR scales a larger picture down to this.
_OCR_POINTS = 842  # A picture's longer side is taken to be that of A4, since the layout's tolerances are in points.
_SURE_SCORE = 0.9

# A page with a picture and no more characters than this is a scan. It may still have a stamp or a page number.
_SCAN_CHARACTERS = 40
_FULL_PAGE_SCAN_CHARACTERS = 300  # The limit for a page that pictures almost cover.
_LARGE_PICTURE = 0.1  # As a share of the page.
_GARBLED_SHARE = 0.08
_MANY_CURVES = 200  # Text that was turned into outlines has a few curves for each letter.
_MAX_BOXES = 500  # The most pictures or strike-outs that every word is compared with.
_MAX_SQUARES = 200  # A page with more small squares is a plot, not a form.
_TICKS = set("xX✓✔✗✘×•●■")


@dataclass
class Page:
    words: list[Word]
    top: float
    bottom: float
    asides: list[list[Word]] = field(default_factory=list)
    """The words of each other direction, and slanted ones."""
    needs_ocr: bool = False


def read_page(page: PdfPage, number: int, report: Report) -> Page:
    """The page is turned so that most of its text is upright. A page in garbled fonts has no words."""
    objects = objects_of(page)
    shapes = read_shapes(objects)
    fields, struck = read_annotations(page, number, report)
    directions: dict[tuple[int, bool], list[Word]] = {}  # By their turn, and whether they are slanted.
    num_letters: Counter[int] = Counter()
    for kind, words in (found := read_words(page, objects, number, report)).items():
        if len(shown := _shown(words, kind, shapes, page)) < len(words):
            report.left_out(HIDDEN, f"page {number}")
        directions.setdefault((kind.turn, kind.ink == "slanted"), []).extend(shown)
        num_letters[kind.turn] += sum(len(word.text) for word in words)
    turn = max(num_letters, key=num_letters.__getitem__, default=page.get_rotation() // 90)
    words, bounds = directions.pop((turn, False), []), page.get_bbox()
    _, top, _, bottom = turned(bounds, turn)

    rules = [turned(rule, turn) for rule in shapes.rules]
    struck = [*_strike_outs(rules, words), *(turned(box, turn) for box in struck)][:_MAX_BOXES]
    if struck and (kept := _without_struck(words, struck)) != words:
        words = kept
        report.left_out(STRUCK, f"page {number}")

    text = "".join(word.text for each in (words, *directions.values()) for word in each)
    if text.count(UNKNOWN) > max(_GARBLED_SHARE * len(text), min(10, len(text) / 2)):
        return Page([], top, bottom, needs_ocr=True)
    shares = [_area(box) / (_area(bounds) or 1) for box in shapes.pictures]
    if not (is_scan := _is_scan(len(text), sum(shares), len(shapes.curves))):
        if UNKNOWN in text:
            report.left_out("signs that their font does not name", f"page {number}")
        if max(shares, default=0) > _LARGE_PICTURE and all(kind.ink != "invisible" for kind in found):
            report.left_out(PICTURES, f"page {number}")

    words, fields = _with_tick_boxes(words, [(text, turned(box, turn)) for text, box in fields], shapes, turn)
    words, asides = _with_ruled_tables(_with_fields(words, fields), rules, directions, turn)
    return Page(words, top, bottom, asides, is_scan)


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _is_scan(num_characters: int, picture_share: float, num_curves: int) -> bool:
    if num_characters <= _SCAN_CHARACTERS:
        return picture_share > (_LARGE_PICTURE if num_characters else 0) or num_curves > _MANY_CURVES
    return num_characters <= _FULL_PAGE_SCAN_CHARACTERS and picture_share > 0.85


def _shown(words: list[Word], kind: TextKind, shapes: Shapes, page: PdfPage) -> list[Word]:
    """Invisible text is kept where it transcribes a picture or outlines, and white text where it is not on white."""
    if kind.ink == "invisible" and len(shapes.curves) <= _MANY_CURVES and len(shapes.pictures) <= _MAX_BOXES:
        return [word for word in words if any(holds(box, turned(word.box, kind.turn)) for box in shapes.pictures)]
    if kind.ink != "white":
        return words
    scale, (left, _, _, top) = min(1.0, 2000 / max(page.get_size())), page.get_bbox()
    pixels = page.render(scale, rotation=-page.get_rotation() % 360, grayscale=True).to_numpy()

    def has_ink(box: Box) -> bool:
        x0, x1, y0, y1 = (max(0, int(scale * at)) for at in (box[0] - left, box[2] - left, top - box[3], top - box[1]))
        return bool((pixels[y0 : y1 + 1, x0 : x1 + 1] < 250).any())

    return [word for word in words if has_ink(turned(word.box, kind.turn))]


def _strike_outs(rules: list[Box], words: list[Word]) -> Iterator[Box]:
    """The rules that run through the middle of text, and start and end with it."""
    by_base = sorted(words, key=attrgetter("base"))
    bases = [word.base for word in by_base]
    for left, top, right, bottom in (rule for rule in rules if rule[3] - rule[1] <= rule[2] - rule[0]):
        y = (top + bottom) / 2
        near = by_base[bisect_left(bases, y) : bisect_right(bases, y + 16)][:500]
        level = [word for word in near if 0.17 < (word.base - y) / word.size < 0.45]
        crossed = [word for word in level if word.right > left and word.left < right]
        covered = sum(min(word.right, right) - max(word.left, left) for word in crossed)
        if crossed and covered > 0.6 * (right - left) and right - left > 0.4 * crossed[0].size:
            yield left, y - 1, right, y + 1


def _without_struck(words: list[Word], struck: list[Box]) -> list[Word]:
    """The words without their struck-out letters. All letters of a word are taken to be equally wide."""
    kept: list[Word] = []
    for word in words:
        width, y, margin = (word.right - word.left) / len(word.text) or 1, word.middle[1], 0.15 * word.size
        near = [box for box in struck if box[1] - margin < y < box[3] + margin]
        middles = (word.left + (at + 0.5) * width for at in range(len(word.text)))
        remaining = [at for at, x in enumerate(middles) if not any(box[0] < x < box[2] for box in near)]
        if len(remaining) == len(word.text):
            kept.append(word)
        elif remaining:
            text, left = "".join(word.text[at] for at in remaining), word.left + width * remaining[0]
            kept.append(replace(word, text=text, left=left, right=left + width * len(text)))
        elif kept and kept[-1].base == word.base and 0 <= word.left - kept[-1].right < 0.6 * word.size:
            kept[-1] = replace(kept[-1], right=word.right)  # The gap would otherwise look like a table's gutter.
    return kept


def _with_tick_boxes(
    words: list[Word], fields: list[Field], shapes: Shapes, turn: int
) -> tuple[list[Word], list[Field]]:
    """A small drawn square beside a word becomes a field. A stroke or a cross in it ticks it."""
    if not 0 < len(shapes.squares) <= _MAX_SQUARES:
        return words, fields
    marks = [turned(mark, turn) for mark in shapes.marks[: 10 * _MAX_SQUARES]]
    for square in (turned(each, turn) for each in shapes.squares):
        left, top, right, bottom = square
        level = [word for word in words if word.top < (top + bottom) / 2 < word.bottom]
        inside = [word for word in level if holds(square, word.box)]
        has_label = any(0 <= max(word.left - right, left - word.right) + 1 < 3 * (right - left) for word in level)
        is_field_already = any(holds(box, square) for _, box in fields)
        if has_label and not is_field_already and all(word.text in _TICKS for word in inside):
            fields = [*fields, (TICKED if inside or any(holds(square, mark) for mark in marks) else UNTICKED, square)]
            words = [word for word in words if word not in inside]
    return words, fields


def _with_fields(words: list[Word], fields: list[Field]) -> list[Word]:
    """A field's value goes on the line of the nearest word beside it, and replaces the underscores that it covers."""
    if not fields:
        return words
    by_base = sorted(words, key=attrgetter("base"))
    bases, usual = [word.base for word in by_base], median([word.size for word in words] or [10.0])
    blanks, values = set[Word](), []
    for text, (left, top, right, bottom) in fields:
        lowest = min(bottom, top + 2 * usual) + 0.3 * usual
        level = by_base[bisect_right(bases, top) : bisect_right(bases, lowest)][:200]
        covered = (word for word in level if left - 2 < word.middle[0] < right + 2)
        blanks.update(word for word in covered if not any(map(str.isalnum, word.text)))
        near = min(level, key=lambda w: max(left - w.right, w.left - right) + abs(w.base - bottom), default=None)
        base, size, order = (near.base, near.size, near.order) if near else (min(bottom, top + usual), usual, -1)
        end = max(min(right - 0.2 * size, left + 0.5 * size * len(text)), left + 0.3 * size)
        values.append(Word(text, left + 0.2 * size, end, base, size, order, is_field=True))
    return [word for word in words if word not in blanks] + values


def _with_ruled_tables(
    words: list[Word], rules: list[Box], directions: dict[tuple[int, bool], list[Word]], turn: int
) -> tuple[list[Word], list[list[Word]]]:
    """The words, with one in place of each ruled table, and the words of other directions that are in no table."""
    # A table's headings may lie on their side. An upright word as narrow as a point brings each into its cell.
    originals: dict[Word, Word] = {}
    for (other_turn, is_slanted), others in directions.items():
        for word in () if is_slanted else others:
            left, top, right, bottom = turned(turned(word.box, other_turn), turn)
            x, y = (left + right) / 2, (top + bottom) / 2
            originals[Word(word.text, x - 1e-3, x + 1e-3, y, word.size, word.order, is_spaced=True)] = word
    tables, taken = [], set[Word]()
    for (left, top, right, bottom), table, inside in ruled_tables(rules, [*words, *originals]):
        size = (bottom - top) / (ASCENT + DESCENT)
        order = min((word.order for word in inside if word.order >= 0 and word not in originals), default=0)
        tables.append(Word("", left, right, top + ASCENT * size, size, order, table=table))
        taken.update(originals.get(word, word) for word in inside)
    words, *asides = ([word for word in each if word not in taken] for each in (words, *directions.values()))
    return words + tables, list(filter(None, asides))


@functools.cache
def _ocr_engine() -> Any:
    import_onnxruntime()
    from rapidocr import RapidOCR

    # The classifier that turns single lines over errs on short ones. The whole page is turned instead.
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False})


def recognise(picture: Any) -> Page:
    """Read a Pillow image in RGB by OCR, once. The cache holds the result, masked so that only the picture opens it."""
    key = hashlib.sha256(f"{version('rapidocr')} {picture.size}".encode() + picture.tobytes()).digest()
    path = cache_folder() / "ocr-1" / hashlib.sha256(key).hexdigest()

    def masked(data: bytes) -> bytes:
        return bytes(map(xor, data, hashlib.shake_256(b"mask" + key).digest(len(data))))

    with suppress(OSError, ValueError):
        return msgspec.json.decode(masked(path.read_bytes()), type=Page)
    data = msgspec.json.encode(_recognise(picture), enc_hook=float)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, masked(data), 0o600)
    return msgspec.json.decode(data, type=Page)


def _recognise(picture: Any) -> Page:
    """Read the picture by OCR in whichever of the four directions reads best."""
    best, best_merit = Page([], 0, _OCR_POINTS), -1.0
    for degrees in (0, 90, 180, 270):
        found = _ocr_engine()(rotated := picture.rotate(degrees, expand=True))
        if not found.txts:
            break
        lengths = np.array([len(text) for text in found.txts])
        is_flat = np.ptp(found.boxes[:, :, 0], axis=1) >= np.ptp(found.boxes[:, :, 1], axis=1)
        if (merit := float((lengths * is_flat * np.array(found.scores) ** 4).sum())) > best_merit:
            scale = _OCR_POINTS / max(rotated.size)
            best, best_merit = Page(list(_ocr_words(found.txts, found.boxes * scale)), 0, rotated.height * scale), merit
        if merit >= _SURE_SCORE**4 * lengths.sum() and lengths.mean() > 3:
            break
    return best


def _ocr_words(texts: list[str], corners: Any) -> Iterator[Word]:
    """Each recognised line as one word, set straight. corners [lines, 4, 2] go clockwise from the top left."""
    sides = corners[:, 1] - corners[:, 0]
    angle = median(math.atan2(dy, dx) for dx, dy in sides[sides[:, 0] >= np.median(sides[:, 0])])
    corners = corners @ np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    heights = (corners[:, 2:, 1] - corners[:, :2, 1]).mean(axis=1)
    size = 0.75 * float(np.median(heights))  # One size for all, so that no word is taken for an exponent.
    for order, (text, (xs, ys)) in enumerate(zip(texts, corners.transpose(0, 2, 1), strict=True)):
        if text.strip():
            left, right = xs.min() + 0.1 * size, xs.max() - 0.1 * size
            yield Word(text, left, right, ys.mean() + 0.3 * size, size, order, is_spaced=True)
