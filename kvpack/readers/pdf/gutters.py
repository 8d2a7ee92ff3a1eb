"""Tables without rules, found from the gutters between their columns. A gutter is a strip of white between words."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from kvpack.readers.notation import TICKED, UNTICKED
from kvpack.readers.pdf.rows import (
    Entry,
    Row,
    are_two_figures,
    as_table,
    goes_on,
    is_figure,
    joined_rows,
    with_one_heading,
)
from kvpack.readers.pdf.words import Line, Word
from kvpack.readers.writer import Table

GUTTER = 0.75  # The least width of a gutter, in font sizes.
_WIDE_GUTTER = 1.5  # Two lines are enough for a table if their cells are this far apart.
_SPANNING_SHARE = 0.2  # This share of a table's lines may have a cell that spans a gutter.
# A list's bullet or number, or a form's label. The text after it is the rest of its line, not another cell.
_MARKER = re.compile(r"\W|o|\(?(\d{1,3}(\.\d+)*[.)]|\d+(\.\d+)+|[a-zA-Z][.)]|[ivx]+[.)])|\[.{1,4}\]|.*[:：]")
_BULLET = re.compile(r"[•◦▪■●○–]")

_Pieces = list[list[Word]]  # A line, cut at its gutters.


def with_unruled_table(lines: list[Line]) -> list[Line | Table]:
    """These lines, with a table in place of those that form one."""
    pieces = [line.pieces(GUTTER) for line in lines]
    divided = [at for at, each in enumerate(pieces) if len(each) > 1]
    if len(divided) < 2:
        return [*lines]
    first, end = divided[0], divided[-1] + 1
    starts = _column_starts([pieces[at] for at in divided], lines[first].size)
    if len(starts) > 2:
        finer = [[half for piece in pieces[at] for half in _cut(piece, are_two_figures)] for at in divided]
        starts = max(starts, _column_starts(finer, lines[first].size / 2), key=len)
    while end < len(lines) and len(starts) > 1 and _is_wrapped(lines[end], lines[end - 1], starts[1]):
        end += 1
    if first and len(starts) > 2 and lines[first - 1].left >= starts[1] and _is_near(lines[first - 1], lines[first], 2):
        # One heading may stand over several columns. A note in brackets is about them all.
        has_heading = len(lines[first - 1].words) <= 6 and lines[first - 1].text[0] != "("
        first -= 1 if has_heading else 0
    is_sure = len(divided) >= 3 or all(len(lines[at].pieces(_WIDE_GUTTER)) >= len(starts) - 1 > 1 for at in divided)
    is_list = _is_list([Line(pieces[at][0]).text for at in divided], len(starts))
    if len(starts) < 2 or not is_sure or is_list or 4 * len(divided) < end - first:
        return [*lines]
    return [*lines[:first], _unruled_table(pieces[first:end], starts), *lines[end:]]


def _is_wrapped(line: Line, above: Line, second_column: float) -> bool:
    """Whether a line under the table is the end of a cell of its last row."""
    return line.left >= second_column or (line.right < second_column and goes_on(line) and _is_near(above, line, 1.4))


def _is_near(upper: Line, lower: Line, sizes: float) -> bool:
    return lower.base - upper.base < sizes * upper.size and abs(upper.size - lower.size) < 0.15 * upper.size


def _is_list(first_cells: list[str], num_columns: int) -> bool:
    """Whether the first cells are only bullets, labels, tick boxes, or the numbers of items or lines."""
    marker = _MARKER if num_columns == 2 else _BULLET
    is_counted = all(map(str.isdecimal, first_cells)) and (len(first_cells) > 10 or first_cells[0] == "1")
    count = sum(bool(marker.fullmatch(text)) or text.startswith((TICKED, UNTICKED)) for text in first_cells)
    return (is_counted and num_columns == 2) or 3 * count >= 2 * len(first_cells)


class _Strip(NamedTuple):
    """A stretch of x over which the same number of lines have text."""

    num_lines: int
    left: float
    right: float


def _column_starts(lines: list[_Pieces], size: float) -> list[float]:
    """The x at which each column starts: the first at the far left, and each other in the gutter before it."""
    steps = sorted(step for line in lines for piece in line for step in ((piece[0].left, 1), (piece[-1].right, -1)))
    counts, spans = accumulate(step for _, step in steps), pairwise(x for x, _ in steps)
    strips = [_Strip(count, *span) for count, span in zip(counts, spans, strict=False)]
    most_spanning = int(_SPANNING_SHARE * len(lines)) if len(lines) > 4 else int(len(lines) > 2)
    runs = [(is_low, list(run)) for is_low, run in groupby(strips, lambda strip: strip.num_lines <= most_spanning)]
    starts = [-1e9]
    # Each strip that no line covers is a gutter. Otherwise, between two well-filled columns, the emptiest strip is one.
    for at, valley in ((at, run) for at, (is_low, run) in enumerate(runs) if is_low):
        gutters = [strip for strip in valley if strip.num_lines == 0 and strip.right - strip.left >= 0.3 * size]
        if not gutters and 0 < at < len(runs) - 1 and valley[-1].right - valley[0].left >= GUTTER * size:
            gutters = [min(valley, key=lambda strip: (strip.num_lines, strip.left - strip.right))]
        starts += [(strip.left + strip.right) / 2 for strip in gutters]
    return starts


def _unruled_table(lines: list[_Pieces], starts: list[float]) -> Table:
    orders = [sorted(word.order for piece in line for word in piece) for line in lines]
    # Most programs write a table cell by cell. A line then starts a row only if the file has it after all above it.
    latest_above = [-1, *accumulate((each[-1] for each in orders[:-1]), max)]
    are_later = [each[0] > latest for each, latest in zip(orders, latest_above, strict=True)]
    is_cell_by_cell = sum(are_later) > max(2, len(lines) // 5)
    rows = joined_rows([_row(line, starts) for line in lines], are_later if is_cell_by_cell else None)
    return as_table(with_one_heading(rows))


def _row(line: _Pieces, starts: list[float]) -> Row:
    row: Row = {}
    start = end = -1
    for piece in (half for whole in line for half in _cut(whole, partial(_are_figures_across_gutter, starts))):
        first, last = (bisect_right(starts, x) - 1 for x in (piece[0].left + 1, piece[-1].right - 1))
        if first <= end:
            row[start] = Entry(end := max(end, last), [Line(row[start].lines[0].words + piece)])
        else:
            row[start := first] = Entry(end := max(first, last), [Line(piece)])
    return row


def _are_figures_across_gutter(starts: list[float], left: Word, right: Word) -> bool:
    """Numbers of neighbouring columns can stand as close together as words do."""
    is_at_gutter = bisect_right(starts, left.right - 1) != bisect_right(starts, right.left + 1)
    is_apart = right.left - left.right > 0.2 * right.size
    return is_at_gutter and is_apart and is_figure(left.text) and is_figure(right.text)


def _cut(piece: list[Word], is_cut: Callable[[Word, Word], bool]) -> Iterator[list[Word]]:
    begin = 0
    for at, (left, right) in enumerate(pairwise(piece), 1):
        if is_cut(left, right):
            yield piece[begin:at]
            begin = at
    yield piece[begin:]
