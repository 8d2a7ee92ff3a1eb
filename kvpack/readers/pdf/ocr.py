"""Words from a picture of a page, through RapidOCR. Its models come with its package."""

import functools
import math
from statistics import median
from typing import Any

import numpy as np

from kvpack.machine import import_onnxruntime
from kvpack.readers.pdf.pages import Page
from kvpack.readers.pdf.words import Word

LONGEST_SIDE = 2000  # In pixels. The engine scales a larger picture down to this.
_PAGE_POINTS = 842  # The longer side is taken to be A4's, since the layout's tolerances are in points.
_SURE_SCORE = 0.9


@functools.cache
def _engine() -> Any:
    import_onnxruntime()
    from rapidocr import RapidOCR

    # The classifier that turns single lines over errs on short ones. The whole page is turned instead.
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False})


def recognise(picture: Any) -> Page:
    """picture is one of Pillow's, in RGB."""
    best, best_merit = None, -1.0
    for degrees in (0, 90, 180, 270):
        found = _engine()(turned := picture.rotate(degrees, expand=True))
        if not found.txts:
            return Page([], 0, _PAGE_POINTS) if best is None else best
        lengths = np.array([len(text) for text in found.txts])
        is_flat = np.ptp(found.boxes[:, :, 0], axis=1) >= np.ptp(found.boxes[:, :, 1], axis=1)
        merit = float((lengths * is_flat * np.array(found.scores) ** 4).sum())
        if merit > best_merit:
            scale = _PAGE_POINTS / max(turned.size)
            best, best_merit = Page(_words(found.txts, found.boxes * scale), 0, turned.height * scale), merit
        if merit >= _SURE_SCORE**4 * lengths.sum() and lengths.mean() > 3:
            break
    assert best is not None
    return best


def _words(texts: list[str], corners: Any) -> list[Word]:
    """Each line is one word. corners [lines, 4, 2] go clockwise from the top left, and are first set straight."""
    sides = corners[:, 1] - corners[:, 0]
    wide = sides[sides[:, 0] >= np.median(sides[:, 0])]
    angle = median(math.atan2(dy, dx) for dx, dy in wide)
    corners = corners @ np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    heights = (corners[:, 2:, 1] - corners[:, :2, 1]).mean(axis=1)
    size = 0.75 * float(np.median(heights))  # One size for all, so that no word is taken for an exponent.
    return [
        Word(
            text,
            own[:, 0].min() + 0.1 * size,
            own[:, 0].max() - 0.1 * size,
            own[:, 1].mean() + 0.3 * size,
            size,
            at,
            True,
        )
        for at, (text, own) in enumerate(zip(texts, corners, strict=True))
        if text.strip()
    ]
