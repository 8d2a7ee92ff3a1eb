"""The order in which the shapes of a slide are read: from the top down, and columns one after the other."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

_SLACK = 0.3  # In centimetres. Boxes often overlap a little.
_FAR = 2.0  # A box so far below columns is a footer.
_MAX_SHAPES = 300  # More than this are a drawing.


class Shape(NamedTuple):
    element: Any
    box: tuple[float, float, float, float]
    """Its left, top, right and bottom, in centimetres."""
    text: str
    emphasis: float = 0
    """More for larger or bold letters. 0 if that is not known."""

    def is_off(self, width: float, height: float) -> bool:
        left, top, right, bottom = self.box
        return bool(width and height) and (right < 0 or bottom < 0 or left >= width or top >= height)

    def heads(self, other: "Shape") -> bool:
        if self.emphasis and other.emphasis and self.emphasis != other.emphasis:
            return self.emphasis > other.emphasis
        return 1.3 * len(self.text) < len(other.text)


def arranged(shapes: Sequence[Shape]) -> list[Shape]:
    """Shapes without text, such as backgrounds and pictures, do not hold columns together."""
    by_height = sorted(shapes, key=_top_then_left)
    if len(shapes) > _MAX_SHAPES or not any(each.text for each in shapes):
        return by_height
    ordered = list(_cut([each for each in by_height if each.text]))
    for shape in (each for each in by_height if not each.text):
        ordered.insert(next((at for at, each in enumerate(ordered) if each.box[1] > shape.box[1]), len(ordered)), shape)
    return ordered


def _top_then_left(shape: Shape) -> tuple[float, float]:
    return shape.box[1] // 0.5, shape.box[0]


def _cut(shapes: list[Shape]) -> Iterator[Shape]:
    groups: list[list[Shape]] = []
    for band in _runs(shapes, 1):
        if groups and _goes_on_in_columns(groups[-1], band):
            groups[-1] += band
        else:
            groups.append(band)
    for group in groups:
        columns = _runs(group, 0)
        for column in columns:
            yield from _cut(column) if len(column) < len(shapes) else column


def _runs(shapes: list[Shape], axis: int) -> list[list[Shape]]:
    """The shapes, cut wherever white runs between them: into columns on axis 0, and into bands on axis 1."""
    runs, end = list[list[Shape]](), -1e9
    for shape in sorted(shapes, key=lambda each: each.box[axis]):
        if shape.box[axis] >= end - _SLACK:
            runs.append([])
        runs[-1].append(shape)
        end = max(end, shape.box[axis + 2])
    return [sorted(run, key=_top_then_left) for run in runs]


def _goes_on_in_columns(upper: list[Shape], band: list[Shape]) -> bool:
    """In a grid, a heading stands above its text or beside it. If the boxes do not show which, the nearer counts."""
    columns = _runs(upper + band, 0)
    if not 1 < len(columns) == len(_runs(upper, 0)):
        return False
    gap = min(each.box[1] for each in band) - max(each.box[3] for each in upper)
    if len(_runs(band, 0)) < len(columns) and gap > _FAR:
        return False
    if len(_runs(upper, 1)) > 1 or any(len(each) != 2 for each in columns):
        return True
    is_down = all(top.heads(low) for top, low in columns)
    is_across = all(left.heads(right) for left, right in zip(*columns[:2], strict=True))
    if is_down != is_across:
        return is_down
    below = min(low.box[1] - top.box[3] for top, low in columns)
    return below <= min(right[0].box[0] - left[0].box[2] for left, right in pairwise(columns))
