"""What a page draws beside its text: straight lines, tick boxes and pictures."""

import ctypes
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from kvpack.readers.pdf.words import Box

_THIN = 2.5  # A filled area of at most this many points across is a line.
_BOX_SIDES = 5, 16  # The least and the most points of a tick box's side.
_MAX_OBJECTS = 50_000  # A page with more is a map or a plot, whose lines are no table's.
_MAX_SEGMENTS = 5_000


class Shapes(NamedTuple):
    lines: list[Box]
    pictures: list[Box]
    curves: list[Box]
    frames: list[Box]
    """Small empty squares, which may be tick boxes."""
    marks: list[Box]
    """Small slanted strokes and spots, which may tick one."""


def read_shapes(page: pdfium.PdfPage) -> Shapes:
    shapes = Shapes([], [], [], [], [])
    objects = _objects(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject, pdfium.PdfMatrix())
    for _, (kind, own, outer) in zip(range(_MAX_OBJECTS), objects, strict=False):
        if kind == raw.FPDF_PAGEOBJ_PATH:
            _add_path(own, outer, shapes)
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            shapes.pictures.append(_bounds(own, outer))
    return shapes


def _objects(parent: Any, count: Any, get: Any, outer: pdfium.PdfMatrix) -> Iterator[tuple[int, Any, pdfium.PdfMatrix]]:
    for index in range(count(parent)):
        if (kind := raw.FPDFPageObj_GetType(own := get(parent, index))) == raw.FPDF_PAGEOBJ_FORM:
            yield from _objects(own, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject, _matrix(own, outer))
        elif kind != raw.FPDF_PAGEOBJ_TEXT:
            yield kind, own, outer


def _matrix(own: Any, outer: pdfium.PdfMatrix) -> pdfium.PdfMatrix:
    raw.FPDFPageObj_GetMatrix(own, matrix := raw.FS_MATRIX())
    return pdfium.PdfMatrix.from_raw(matrix).multiply(outer)


def _bounds(own: Any, outer: pdfium.PdfMatrix) -> Box:
    raw.FPDFPageObj_GetBounds(own, *(edges := [ctypes.c_float() for _ in range(4)]))
    return outer.on_rect(*(edge.value for edge in edges))


def _add_path(path: Any, outer: pdfium.PdfMatrix, shapes: Shapes) -> None:
    fill_mode, is_stroked, colour = ctypes.c_int(), ctypes.c_int(), [ctypes.c_uint() for _ in range(4)]
    raw.FPDFPath_GetDrawMode(path, fill_mode, is_stroked)
    raw.FPDFPageObj_GetFillColor(path, *colour)
    is_filled = fill_mode.value and min(each.value for each in colour[:3]) < 253
    if not (is_filled or is_stroked.value):
        return
    for points, is_curved in _outlines(path, _matrix(path, outer)):
        xs, ys = zip(*points, strict=True)
        box = (min(xs), min(ys), max(xs), max(ys))
        short, long = sorted((box[2] - box[0], box[3] - box[1]))
        sides = [(min(a[0], b[0]), min(a[1], b[1]), max(a[0], b[0]), max(a[1], b[1])) for a, b in pairwise(points)]
        straight = [side for side in sides if min(side[2] - side[0], side[3] - side[1]) < 1]
        if is_curved:
            shapes.curves.append(box)
        if short > _THIN and long <= 1.5 * _BOX_SIDES[1] and (is_filled or is_curved or len(straight) < len(sides)):
            shapes.marks.append(box)
        elif len(sides) >= 4 and _BOX_SIDES[0] <= short and long <= min(_BOX_SIDES[1], 1.2 * short):
            shapes.frames.append(box)
        elif is_stroked.value and not is_curved:
            shapes.lines.extend(straight)
        elif short <= _THIN and not is_curved:
            shapes.lines.append(box)


def _outlines(path: Any, matrix: pdfium.PdfMatrix) -> Iterator[tuple[list[tuple[float, float]], bool]]:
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
