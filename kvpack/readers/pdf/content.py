"""What PDFium finds on a page: its words, its drawn shapes, and its form fields and other annotations.

Boxes here are in the page's own coordinates, where y grows upwards. Words are in those of their upright text.
"""

import ctypes
import math
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple

import pypdfium2.raw as raw
from pypdfium2 import PdfMatrix, PdfPage

from kvpack.errors import DocumentError
from kvpack.readers.notation import TICKED, UNTICKED, in_font, symbol_font
from kvpack.readers.pdf.objects import PageObject, address_of, hide_unseen, outputs
from kvpack.readers.pdf.words import WORD_GAP, Box, Word, holds
from kvpack.readers.writer import ATTACHMENTS, COMMENTS, HIDDEN, Report

MAX_PAGE_CHARACTERS = 500_000
UNKNOWN = "\ufffd"  # For a glyph whose font does not say which character it is.

_MAX_SEGMENTS = 5_000
_THIN = 2.5  # A filled area of at most this many points across is a rule.
_SMALLEST_TICK_BOX, _LARGEST_TICK_BOX = 5, 16  # In points.
# TeX and other old programs print an accent as a character of its own, over the letter.
_COMBINING = "\u0301\u0300\u0308\u0302\u0302\u0303\u0303\u0304\u0304\u0306\u0307\u030a\u030b\u030c\u0327\u0328"
_ACCENTS = dict(zip("´`¨ˆ^˜~¯ˉ˘˙˚˝ˇ¸˛", _COMBINING, strict=True))
_TICK_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_TEXT_FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)

Field = tuple[str, Box]  # A value that was filled in, and its place.


class TextKind(NamedTuple):
    turn: int
    """The text's direction, in quarter turns anticlockwise."""
    ink: Literal["dark", "white", "invisible", "slanted"]
    """OCR programs put invisible text over a scan. Slanted text, such as a watermark, belongs to no line."""


class _Run(NamedTuple):
    """What all glyphs of one text object share."""

    kind: TextKind
    size: float
    font: str
    slope: float


class Shapes(NamedTuple):
    rules: list[Box]
    """Horizontal and vertical lines."""
    pictures: list[Box]
    curves: list[Box]
    squares: list[Box]
    """Small and empty ones, which may be tick boxes."""
    marks: list[Box]
    """Small slanted strokes and spots, which may tick a box."""


def turned(box: Box, turn: int) -> Box:
    """Map a box from the page's coordinates to those of text in this direction, or back: the map is the same."""
    x0, y0, x1, y1 = box
    xs, ys = (((x0, x1), (-y0, -y1)), ((y0, y1), (x0, x1)), ((-x0, -x1), (y0, y1)), ((-y0, -y1), (-x0, -x1)))[turn]
    return min(xs), min(ys), max(xs), max(ys)


def read_words(page: PdfPage, objects: list[PageObject], number: int, report: Report) -> dict[TextKind, list[Word]]:
    clips, tests, has_hidden = hide_unseen(page, objects)
    text_page = page.get_textpage()
    handle, bounds = text_page.raw, page.get_bbox()
    if (count := text_page.count_chars()) > MAX_PAGE_CHARACTERS:
        raise DocumentError(
            f"{report.label} has a page of over {MAX_PAGE_CHARACTERS:,} characters. Export it in smaller pages."
        )
    glyphs: dict[TextKind, list[Word]] = defaultdict(list)
    runs: dict[int, _Run] = {}
    last_kept, is_spaced, is_after_f = -2, False, False
    x, y, box = ctypes.c_double(), ctypes.c_double(), raw.FS_RECTF()
    for index in range(count):
        letter = chr(min(raw.FPDFText_GetUnicode(handle, index), 0x10FFFF))
        if letter in " \r\n\t\xa0":
            # The top of an italic f reaches over the gap behind it, so there PDFium's guess at a space counts.
            is_spaced |= not raw.FPDFText_IsGenerated(handle, index) or (letter == " " and is_after_f)
            continue
        if not (text_object := raw.FPDFText_GetTextObject(handle, index)):
            continue
        if (run := runs.get(key := address_of(text_object))) is None:
            run = runs[key] = _run(handle, index, text_object)
        is_clipped = False
        if key in tests or key in clips:
            left, right, bottom, top = outputs(raw.FPDFText_GetCharBox, [handle, index], ctypes.c_double, 4)
            is_clipped = key in clips and not any(holds(clip, (left, bottom, right, top)) for clip in clips[key])
            if is_clipped:  # A word that its cell cuts off is finished, since half of a number would be another number.
                is_shown = last_kept == index - 1 and bool(glyphs.get(run.kind))
            else:
                is_shown = key not in tests or tests[key]((left, bottom, right, top))
            if not is_shown:
                has_hidden = True
                continue
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        raw.FPDFText_GetLooseCharBox(handle, index, box)
        if box.right < bounds[0] or box.left > bounds[2] or box.top < bounds[1] or box.bottom > bounds[3]:
            continue
        if turn := run.kind.turn:
            left, _, right, _ = turned((box.left, box.bottom, box.right, box.top), turn)
            base = turned((x.value, y.value, x.value, y.value), turn)[1]
        else:
            left, right, base = box.left, box.right, -y.value
            if left < x.value < (left + right) / 2 and not run.slope:  # An italic letter reaches back.
                left = x.value
        if is_clipped:
            left = right = glyphs[run.kind][-1].right
        if not " " < letter < "\x7f" or run.font:
            letter = _spelled(letter, run.font, handle, index)
        glyphs[run.kind].append(Word(letter, left, right, base + run.slope * left, run.size, index, is_spaced))
        is_spaced, is_after_f, last_kept = False, letter == "f" and right - left > 0.45 * run.size, index
    text_page.close()
    if has_hidden:
        report.left_out(HIDDEN, f"page {number}")
    found = {kind: _without_copies(_join_glyphs(_with_accents(each))) for kind, each in glyphs.items()}
    for order, word in enumerate(sorted((word for each in found.values() for word in each), key=lambda w: w.order)):
        word.order = order
    return found


def _run(handle: Any, index: int, text_object: Any) -> _Run:
    name = ctypes.create_string_buffer(80)
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), None)
    raw.FPDFText_GetMatrix(handle, index, matrix := raw.FS_MATRIX())
    raw.FPDFText_GetLooseCharBox(handle, index, box := raw.FS_RECTF())
    nominal = raw.FPDFText_GetFontSize(handle, index)
    quarters = math.atan2(matrix.b, matrix.a) / (math.pi / 2) + 2 * (nominal < 0)
    turn, slope = round(quarters) % 4, math.tan((quarters - round(quarters)) * math.pi / 2)
    size = abs(nominal * (matrix.a * matrix.d - matrix.b * matrix.c)) / (math.hypot(matrix.a, matrix.b) or 1)
    height = box.right - box.left if turn % 2 else box.top - box.bottom
    if (not name.value or size < 0.2 * height) and not 0.5 * height < size < 4 * height:
        # A Type 3 font can have any scale, so its size is taken from the height of its text.
        left, bottom, right, top = outputs(raw.FPDFPageObj_GetBounds, [text_object], ctypes.c_float, 4)
        size = max(1.1 * (right - left if turn % 2 else top - bottom), 8.0)
    mode = raw.FPDFTextObj_GetTextRenderMode(text_object)
    *colour, opacity = outputs(raw.FPDFText_GetFillColor, [handle, index], ctypes.c_uint, 4)
    is_filled = mode == raw.FPDF_TEXTRENDERMODE_FILL
    if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE or (is_filled and opacity == 0):
        kind = TextKind(turn, "invisible")
    elif is_filled and min(colour) >= 253:
        kind = TextKind(turn, "white")
    else:
        kind = TextKind(turn, "slanted" if abs(slope) > 0.1 else "dark")
    return _Run(kind, max(size, 0.1), symbol_font(name.value.decode("latin-1").replace("OpenSymbol", "Symbol")), slope)


def _spelled(letter: str, font: str, handle: Any, index: int) -> str:
    if letter in "\xad\x02\ufffe" and (letter == "\xad" or raw.FPDFText_IsHyphen(handle, index)):
        return "-"
    if "\uf020" <= letter <= "\uf0ff":  # In an unknown font, these private characters are mostly bullets.
        letter = in_font(letter, font or "wingdings")
    elif font != "symbol" or letter in string.ascii_letters:  # PDFium has mostly mapped Symbol's other signs already.
        letter = in_font(letter, font)
    if "\ufb00" <= letter <= "\ufefc":  # Ligatures, and the joined forms of Arabic letters.
        return unicodedata.normalize("NFKC", letter)
    return UNKNOWN if unicodedata.category(letter) in ("Cc", "Co", "Cn") else letter


def _with_accents(glyphs: list[Word]) -> list[Word]:
    if not (accents := [each for each in glyphs if each.text in _ACCENTS]):
        return glyphs
    letters: dict[tuple[int, int], list[Word]] = defaultdict(list)  # By their square of 20 points.
    for glyph in (each for each in glyphs if each.text.isalpha() and each.text not in _ACCENTS):
        letters[int(glyph.left // 20), int(glyph.base // 20)].append(glyph)
    for accent in accents:
        x, y = int(accent.left // 20), int(accent.base // 20)
        squares = product((x - 1, x, x + 1), (y, y + 1, y - 1))
        for glyph in (each for square in squares for each in letters.get(square, ())[:100]):
            if glyph.left < accent.middle[0] < glyph.right and -0.1 < (glyph.base - accent.base) / glyph.size < 0.5:
                glyph.text = unicodedata.normalize("NFC", glyph.text.replace("ı", "i") + _ACCENTS[accent.text])
                glyph.is_spaced |= accent.is_spaced and accent.order < glyph.order
                accent.text = ""
                break
    return [each for each in glyphs if each.text]


def _join_glyphs(glyphs: list[Word]) -> list[Word]:
    """Glyphs that follow each other in the file, on one baseline and without a gap, are a word."""
    words = glyphs[:1]  # A word's first glyph grows into the word.
    for last, glyph in pairwise(glyphs):
        word = words[-1]
        is_close = max(glyph.left - word.right, word.left - glyph.right) < WORD_GAP * word.size
        runs_on = glyph.left >= last.left - 0.01 or not glyph.text.isascii() or not last.text.isascii()
        if is_close and runs_on and not glyph.is_spaced and abs(glyph.base - word.base) < 0.1 * word.size:
            word.text, word.size = word.text + glyph.text, max(word.size, glyph.size)
            word.left, word.right = min(word.left, glyph.left), max(word.right, glyph.right)
        else:
            words.append(glyph)
    for word in (word for word in words if not word.text.isascii()):  # Characters beyond U+FFFF come in two halves.
        word.text = word.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return words


def _without_copies(words: list[Word]) -> list[Word]:
    """Bold or shaded text is often printed twice, a hair apart."""
    seen: dict[tuple[str, int, int], Word] = {}
    kept = []
    for word in words:
        x, y = round(word.left), round(word.base)
        near = (seen.get((word.text, x + dx, y + dy)) for dx in (0, -1, 1) for dy in (0, -1, 1))
        if not any(other and abs(other.left - word.left) < 0.1 * word.size for other in near):
            seen[word.text, x, y] = word
            kept.append(word)
    return kept


def read_shapes(objects: list[PageObject]) -> Shapes:
    shapes = Shapes([], [], [], [], [])
    for each in objects:
        if each.kind == raw.FPDF_PAGEOBJ_PATH:
            _add_path(each.handle, each.matrix, shapes)
        elif each.kind == raw.FPDF_PAGEOBJ_IMAGE:
            shapes.pictures.append(each.box)
    return shapes


def _add_path(path: Any, matrix: PdfMatrix, shapes: Shapes) -> None:
    fill_mode, is_stroked = outputs(raw.FPDFPath_GetDrawMode, [path], ctypes.c_int, 2)
    is_filled = fill_mode and min(outputs(raw.FPDFPageObj_GetFillColor, [path], ctypes.c_uint, 4)[:3]) < 253
    if not (is_filled or is_stroked):
        return
    for points, is_curved in _outlines(path, matrix):
        box, sides = _box_around(points), [_box_around(ends) for ends in pairwise(points)]
        short, long = sorted((box[2] - box[0], box[3] - box[1]))
        straight = [side for side in sides if min(side[2] - side[0], side[3] - side[1]) < 1]
        if is_curved:
            shapes.curves.append(box)
        if short > _THIN and long <= 1.5 * _LARGEST_TICK_BOX and (is_filled or is_curved or straight != sides):
            shapes.marks.append(box)
        elif len(sides) >= 4 and short >= _SMALLEST_TICK_BOX and long <= min(_LARGEST_TICK_BOX, 1.2 * short):
            shapes.squares.append(box)
        elif not is_curved and (is_stroked or short <= _THIN):
            shapes.rules.extend(straight if is_stroked else [box])


def _outlines(path: Any, matrix: PdfMatrix) -> Iterator[tuple[list[tuple[float, float]], bool]]:
    """The points of each connected piece of a path, and whether it has a curve."""
    points: list[tuple[float, float]] = []
    x, y, is_curved = ctypes.c_float(), ctypes.c_float(), False
    for index in range(min(raw.FPDFPath_CountSegments(path), _MAX_SEGMENTS)):
        kind = raw.FPDFPathSegment_GetType(segment := raw.FPDFPath_GetPathSegment(path, index))
        if kind == raw.FPDF_SEGMENT_MOVETO and points:
            yield points, is_curved
            points, is_curved = [], False
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        points.append(matrix.on_point(x.value, y.value))
        is_curved |= kind == raw.FPDF_SEGMENT_BEZIERTO
        if raw.FPDFPathSegment_GetClose(segment):
            points.append(points[0])
    if points:
        yield points, is_curved


def _box_around(points: Iterable[tuple[float, float]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def read_annotations(page: PdfPage, number: int, report: Report) -> tuple[list[Field], list[Box]]:
    """The filled fields and typed notes, and the places that are marked as struck out."""
    fields, struck = list[Field](), list[Box]()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        if not (annotation := raw.FPDFPage_GetAnnot(page, index)):
            continue
        kind, text = raw.FPDFAnnot_GetSubtype(annotation), ""
        raw.FPDFAnnot_GetRect(annotation, rect := raw.FS_RECTF())
        box = (rect.left, rect.bottom, rect.right, rect.top)
        if raw.FPDFAnnot_GetFlags(annotation) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW):
            pass
        elif kind == raw.FPDF_ANNOT_WIDGET:
            text = _field_value(page.formenv, annotation)
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            text = _entry(annotation, b"Contents")
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            struck += list(_marked_boxes(annotation)) or [box]
        elif kind in (raw.FPDF_ANNOT_FILEATTACHMENT, raw.FPDF_ANNOT_STAMP):
            report.left_out("stamps" if kind == raw.FPDF_ANNOT_STAMP else ATTACHMENTS, f"page {number}")
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and _entry(annotation, b"Contents"):
            report.left_out(COMMENTS, f"page {number}")
        raw.FPDFPage_CloseAnnot(annotation)
        if text.strip():
            fields.append((" ".join(text.split()), box))
    return fields, struck


def _field_value(form: Any, field: Any) -> str:
    kind, state = raw.FPDFAnnot_GetFormFieldType(form, field) if form else -1, _entry(field, b"AS")
    if kind in _TICK_FIELDS or (kind < 0 and state):
        return TICKED if (state != "Off" if state else raw.FPDFAnnot_IsChecked(form, field)) else UNTICKED
    if kind not in _TEXT_FIELDS:
        return _entry(field, b"V") if kind < 0 else ""  # A field has no kind if the document's form does not list it.
    # A menu stores a code, but shows the chosen option's label.
    options = range(raw.FPDFAnnot_GetOptionCount(form, field))
    chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, field, at)]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, field, at) for at in chosen)
    return labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _marked_boxes(annotation: Any) -> Iterator[Box]:
    for at in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, at, quad := raw.FS_QUADPOINTSF())
        yield _box_around([(quad.x1, quad.y1), (quad.x2, quad.y2), (quad.x3, quad.y3), (quad.x4, quad.y4)])


def _entry(annotation: Any, key: bytes) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, annotation, key)


def _string(getter: Any, *arguments: Any) -> str:
    """Call one of PDFium's functions that fill a buffer with UTF-16. Without a buffer, it tells the size."""
    buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
