"""A page's objects in the order of their painting, and which of its glyphs a person cannot see.

PDFium extracts text that is clipped, painted over, or in a layer that is off. Clipped text is found by its box. For
the rest, the page is drawn with the text and without it: where that makes no difference, the text is not seen.
"""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as raw
from pypdfium2 import PdfBitmap, PdfMatrix, PdfPage

from kvpack.readers.pdf.words import Box

_MAX_OBJECTS = 50_000  # A page with more is a map or a plot, whose lines belong to no table.
_MAX_COVERS = 2000
_MAX_DRAWINGS = 8  # Further layers are drawn together.
_EVERYWHERE = (-1e9, -1e9, 1e9, 1e9)
_COVERED = "covered"
_LEAST_SHOWN = 0.35  # Of a glyph's height.


class PageObject(NamedTuple):
    kind: int
    handle: Any
    outer: PdfMatrix
    """The transformation of the groups that it is in."""
    clip: Box = _EVERYWHERE
    layer: object = None
    """What may switch it off: a layer's name, or a group, whose layer PDFium does not tell."""

    @property
    def box(self) -> Box:
        return self.outer.on_rect(*outputs(raw.FPDFPageObj_GetBounds, [self.handle], ctypes.c_float, 4))

    @property
    def matrix(self) -> PdfMatrix:
        raw.FPDFPageObj_GetMatrix(self.handle, matrix := raw.FS_MATRIX())
        return PdfMatrix.from_raw(matrix).multiply(self.outer)


def outputs(getter: Any, arguments: list[Any], c_type: Any, count: int) -> list[Any]:
    """Call one of PDFium's functions that return numbers through their last arguments."""
    getter(*arguments, *(own := [c_type() for _ in range(count)]))
    return [each.value for each in own]


def address_of(handle: Any) -> int:
    return ctypes.addressof(handle.contents)


def objects_of(page: PdfPage) -> list[PageObject]:
    def within(parent: PageObject, count: Any, get: Any) -> Iterator[PageObject]:
        for index in range(count(parent.handle)):
            kind = raw.FPDFPageObj_GetType(handle := get(parent.handle, index))
            own = parent._replace(kind=kind, handle=handle)
            if kind in (raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_FORM):
                own = own._replace(clip=_clip_of(own), layer=_layer_of(handle) or parent.layer)
            if kind == raw.FPDF_PAGEOBJ_FORM:
                group = own._replace(outer=own.matrix, layer=address_of(handle))
                yield from within(group, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
            else:
                yield own

    whole = PageObject(0, page.raw, PdfMatrix())
    return list(islice(within(whole, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject), _MAX_OBJECTS))


def _clip_of(own: PageObject) -> Box:
    box, clip = own.clip, raw.FPDFPageObj_GetClipPath(own.handle)
    for path in range(raw.FPDFClipPath_CountPaths(clip)):
        if 0 < (count := raw.FPDFClipPath_CountPathSegments(clip, path)) <= 64:
            segments = (raw.FPDFClipPath_GetPathSegment(clip, path, at) for at in range(count))
            points = (outputs(raw.FPDFPathSegment_GetPoint, [each], ctypes.c_float, 2) for each in segments)
            xs, ys = zip(*(own.outer.on_point(*each) for each in points), strict=True)
            box = max(box[0], min(xs)), max(box[1], min(ys)), min(box[2], max(xs)), min(box[3], max(ys))
    return box


def _layer_of(handle: Any) -> bytes:
    names = b""
    for index in range(raw.FPDFPageObj_CountMarks(handle)):
        mark, name, size = raw.FPDFPageObj_GetMark(handle, index), (raw.FPDF_WCHAR * 128)(), ctypes.c_ulong()
        raw.FPDFPageObjMark_GetName(mark, name, ctypes.sizeof(name), size)
        if bytes(name).startswith("OC\0".encode("utf-16-le")):
            raw.FPDFPageObjMark_GetParamStringValue(mark, b"Name", name, ctypes.sizeof(name), size)
            names += bytes(name)
    return names


class Sight(NamedTuple):
    """What is seen of the text objects that are hidden in part, by their addresses."""

    clips: dict[int, list[Box]]
    """A glyph is seen if it is in one of these."""
    tests: dict[int, Callable[[Box], bool]]
    """Whether a glyph in this box is seen."""
    has_hidden: bool
    """Whether some objects are hidden as a whole."""


def hide_unseen(page: PdfPage, objects: list[PageObject]) -> Sight:
    """Take the text that is hidden as a whole off the page, and tell what is seen of the rest."""
    texts = {at: each for at, each in enumerate(objects) if each.kind == raw.FPDF_PAGEOBJ_TEXT}
    first = min(texts, default=len(objects))
    covers = [(at, each) for at, each in enumerate(objects[first:], first) if _may_cover(each)]
    boxes = np.array([each.box for each in texts.values()] if covers else []).reshape(-1, 4)
    numbers, covered, scans = np.array(list(texts)), set[int](), list[PageObject]()
    for at, cover in covers[:_MAX_COVERS]:
        sizes = np.minimum(boxes[:, 2:], (box := cover.box)[2:]) - np.maximum(boxes[:, :2], box[:2])
        under = numbers[(numbers < at) & (sizes.min(axis=1) > 0.4 * (boxes[:, 2:] - boxes[:, :2]).min(axis=1))]
        if cover.kind == raw.FPDF_PAGEOBJ_PATH:
            covered.update(under.tolist())
        elif len(under):  # A scan is often laid over its own text, so pictures hide nothing.
            scans.append(cover)

    groups: dict[object, list[PageObject]] = defaultdict(list)
    for at, each in texts.items():
        if (key := _COVERED if at in covered else each.layer) and _is_inked(each):
            groups[key if key in groups or key == _COVERED or len(groups) < _MAX_DRAWINGS else "rest"].append(each)
    whole, tests, hidden = _drawn(page, scans) if groups else None, {}, list[PageObject]()
    last_at = {_place_of(each): each for each in texts.values()} if covered else {}
    for key, members in groups.items():
        shows = _shows(page, whole != _drawn(page, scans + members))
        for each in members:
            is_printed_again = (
                key == _COVERED and (copy := last_at[_place_of(each)]) is not each and copy.clip == each.clip
            )
            if is_printed_again or not shows(each.box, _LEAST_SHOWN if key == _COVERED else 0):
                if _can_be_drawn(page, each):
                    hidden.append(each)
            elif key == _COVERED:
                tests[address_of(each.handle)] = shows
    # A page that is printed in tiles has each text once for every tile, and PDFium extracts one of the copies.
    clips, copies = {}, defaultdict[object, list[Box]](list)
    for each in (each for each in texts.values() if each.clip != _EVERYWHERE):
        (left, bottom, right, top), box = each.clip, each.box
        clips[address_of(each.handle)] = own = copies[_place_of(each)]
        if box[0] < right and left < box[2] and box[1] < top and bottom < box[3]:
            own.append((left - 0.5, bottom - 4, right + 0.5, top + 4))
        elif box[2] - box[0] > 0.5:  # Otherwise it is a space.
            hidden.append(each)
    for each in hidden:  # PDFium skips a text that lies on a copy of itself, even one that is switched off.
        raw.FPDFPageObj_Transform(each.handle, 1, 0, 0, 1, 1e5, 0)
        raw.FPDFPageObj_SetIsActive(each.handle, False)
    return Sight(clips, tests, bool(hidden))


def _place_of(text: PageObject) -> tuple[float, ...]:
    return tuple(round(edge, 1) for edge in text.box)


def _may_cover(own: PageObject) -> bool:
    if own.kind != raw.FPDF_PAGEOBJ_PATH:
        return own.kind == raw.FPDF_PAGEOBJ_IMAGE
    left, bottom, right, top = own.box
    return min(right - left, top - bottom) > 3 and outputs(raw.FPDFPath_GetDrawMode, [own.handle], ctypes.c_int, 2)[0]


def _is_inked(text: PageObject) -> bool:
    """Invisible text may transcribe a scan, so pages.py decides whether it is kept."""
    is_invisible = raw.FPDFTextObj_GetTextRenderMode(text.handle) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
    return not is_invisible and outputs(raw.FPDFPageObj_GetFillColor, [text.handle], ctypes.c_uint, 4)[3] > 0


def _can_be_drawn(page: PdfPage, text: PageObject) -> bool:
    """False if this machine lacks the font. The text may then show on another machine, and is kept."""
    bitmap = raw.FPDFTextObj_GetRenderedBitmap(page.pdf, page, text.handle, 1)
    return bool(bitmap and (own := PdfBitmap.from_raw(bitmap)) and own.to_numpy()[..., 3].any())


def _drawn(page: PdfPage, without: list[PageObject]) -> Any:
    for each in without:
        raw.FPDFPageObj_SetIsActive(each.handle, False)
    scale, turn = min(1.5, 1600 / max(page.get_size())), -page.get_rotation() % 360
    pixels = page.render(scale, turn, grayscale=True, draw_annots=False, may_draw_forms=False).to_numpy().copy()
    for each in without:
        raw.FPDFPageObj_SetIsActive(each.handle, True)
    return pixels


def _shows(page: PdfPage, differs: Any) -> Callable[..., bool]:
    """The tips of letters may stand out from under a box, so a glyph must show over a share of its height."""
    left, bottom, right, top = page.get_bbox()
    across, down = differs.shape[1] / (right - left), len(differs) / (top - bottom)

    def shows(box: Box, least: float = _LEAST_SHOWN) -> bool:
        xs = slice(max(0, int(across * (box[0] - left))), max(0, math.ceil(across * (box[2] - left))))
        rows = differs[max(0, int(down * (top - box[3]))) : max(0, math.ceil(down * (top - box[1]))), xs].any(axis=1)
        return not len(rows) or bool(rows.any() and np.ptp(np.flatnonzero(rows)) + 2 >= least * len(rows))

    return shows
