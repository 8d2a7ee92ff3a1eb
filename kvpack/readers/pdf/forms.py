"""What was filled in on a page: form fields, typed notes, and tick boxes that are only drawn."""

import ctypes
from bisect import bisect_right
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from kvpack.readers.pdf.glyphs import upright
from kvpack.readers.pdf.shapes import Shapes
from kvpack.readers.pdf.words import Box, Word, holds
from kvpack.readers.report import ATTACHMENTS, COMMENTS, Report
from kvpack.readers.symbols import TICKED, UNTICKED

_UNSHOWN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_TICK_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_TEXT_FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_TICKS = set("xX✓✔✗✘×•●■")
_MAX_FRAMES = 200  # A page with more small squares is a plot.

Field = tuple[str, Box]


class Annotations(NamedTuple):
    texts: list[Field]
    """Filled fields and typed notes."""
    struck: list[Box]


def read_annotations(page: pdfium.PdfPage, number: int, report: Report) -> Annotations:
    found, form, box = Annotations([], []), page.formenv, raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        if not (own := raw.FPDFPage_GetAnnot(page, index)):
            continue
        kind, text = raw.FPDFAnnot_GetSubtype(own), ""
        raw.FPDFAnnot_GetRect(own, box)
        place = (box.left, box.bottom, box.right, box.top)
        if raw.FPDFAnnot_GetFlags(own) & _UNSHOWN_FLAGS:
            pass
        elif kind == raw.FPDF_ANNOT_WIDGET:
            field = raw.FPDFAnnot_GetFormFieldType(form, own) if form else -1
            named = _string(raw.FPDFAnnot_GetStringValue, own, b"AS")
            if field in _TICK_FIELDS or (field < 0 and named):
                text = TICKED if (named != "Off" if named else raw.FPDFAnnot_IsChecked(form, own)) else UNTICKED
            elif field in _TEXT_FIELDS:
                text = _field_text(form, own)
            elif field < 0:
                text = _string(raw.FPDFAnnot_GetStringValue, own, b"V")
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            text = _string(raw.FPDFAnnot_GetStringValue, own, b"Contents")
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            found.struck.extend(list(_marked_boxes(own)) or [place])
        elif kind == raw.FPDF_ANNOT_FILEATTACHMENT:
            report.left_out(ATTACHMENTS, f"page {number}")
        elif kind == raw.FPDF_ANNOT_STAMP:
            report.left_out("stamps", f"page {number}")
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and _string(
            raw.FPDFAnnot_GetStringValue, own, b"Contents"
        ):
            report.left_out(COMMENTS, f"page {number}")
        raw.FPDFPage_CloseAnnot(own)
        if text.strip():
            found.texts.append((" ".join(text.split()), place))
    return found


def _field_text(form: Any, field: Any) -> str:
    """A menu stores a code, and shows its label."""
    chosen = [
        at for at in range(raw.FPDFAnnot_GetOptionCount(form, field)) if raw.FPDFAnnot_IsOptionSelected(form, field, at)
    ]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, field, at) for at in chosen)
    return labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _marked_boxes(annotation: Any) -> Iterator[Box]:
    corners = raw.FS_QUADPOINTSF()
    for at in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, at, corners)
        xs, ys = ([getattr(corners, f"{axis}{number}") for number in range(1, 5)] for axis in "xy")
        yield min(xs), min(ys), max(xs), max(ys)


def _string(getter: Any, *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


def with_drawn_boxes(
    words: list[Word], fields: list[Field], shapes: Shapes, turn: int
) -> tuple[list[Word], list[Field]]:
    """A small square beside a word is a tick box. A stroke or a cross in it ticks it."""
    if not 0 < len(shapes.frames) <= _MAX_FRAMES:
        return words, fields
    marks = [upright(mark, turn) for mark in shapes.marks[: 10 * _MAX_FRAMES]]
    for frame in (upright(each, turn) for each in shapes.frames):
        side = frame[2] - frame[0]
        level = [word for word in words if word.top < (frame[1] + frame[3]) / 2 < word.bottom]
        inside = [word for word in level if holds(frame, word.box)]
        has_label = any(0 <= max(word.left - frame[2], frame[0] - word.right) + 1 < 3 * side for word in level)
        if (
            has_label
            and all(word.text in _TICKS for word in inside)
            and not any(holds(box, frame) for _, box in fields)
        ):
            fields = [*fields, (TICKED if inside or any(holds(frame, mark) for mark in marks) else UNTICKED, frame)]
            words = [word for word in words if word not in inside]
    return words, fields


def with_fields(words: list[Word], fields: list[Field]) -> list[Word]:
    """A field's value goes on the line of the words beside it, and takes the place of the blank that it fills."""
    if not fields:
        return words
    by_base = sorted(words, key=lambda word: word.base)
    bases, usual = [word.base for word in by_base], median([word.size for word in words] or [10.0])
    blanks, added = set(), []
    for text, (left, top, right, bottom) in fields:
        level = by_base[bisect_right(bases, top) : bisect_right(bases, min(bottom, top + 2 * usual) + 0.3 * usual)][
            :200
        ]
        blanks |= {
            word
            for word in level
            if left - 2 < (word.left + word.right) / 2 < right + 2 and not any(map(str.isalnum, word.text))
        }
        near = min(
            level, key=lambda word: max(left - word.right, word.left - right) + abs(word.base - bottom), default=None
        )
        base, size = (near.base, near.size) if near else (min(bottom, top + usual), usual)
        end = min(right - 0.2 * size, left + 0.5 * size * len(text))
        added.append(
            Word(
                text,
                left + 0.2 * size,
                max(end, left + 0.3 * size),
                base,
                size,
                near.order if near else -1,
                is_field=True,
            )
        )
    return [word for word in words if word not in blanks] + added
