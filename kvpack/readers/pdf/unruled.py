"""Tables without lines, found from the white between their columns."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvpack.readers.grids import Cell
from kvpack.readers.pdf.hyphens import joined_lines
from kvpack.readers.pdf.words import Row, Word
from kvpack.readers.symbols import TICKED, UNTICKED

_CELL_GAP = 0.75  # In font sizes.
_WIDE_GAP = 1.5  # Two rows are enough for a table if their cells are so far apart.
_SPANNING_SHARE = 0.2  # So many of the rows may have a cell that spans a gutter.
# A list's bullet or number, or a form's label. What follows it is the rest of its line.
_MARKER = re.compile(r"\W|o|\(?(\d{1,3}(\.\d+)*[.)]|\d+(\.\d+)+|[a-zA-Z][.)]|[ivx]+[.)])|\[.{1,4}\]|.*[:：]")
_BULLET = re.compile(r"[•◦▪■●○–]")

_PROSE_CHARACTERS = 30  # A cell with a line this long may go on in the next.

Gap = tuple[float, float]
_Cells = dict[int, tuple[int, list[str]]]  # For each first column of a row's cells: the last, and the lines.


class Table(NamedTuple):
    rows: list[list[Cell]]


def gaps_between(covered: Sequence[Gap]) -> list[Gap]:
    return [(left[1], right[0]) for left, right in pairwise(covered)]


def unruled(rows: list[Row]) -> Iterator[Row | Table]:
    """These rows, with those that form a table as one."""
    pieces = [row.pieces(_CELL_GAP) for row in rows]
    split = [at for at, own in enumerate(pieces) if len(own) > 1]
    if len(split) < 2:
        yield from rows
        return
    first, last = split[0], split[-1] + 1
    starts = _column_starts([pieces[at] for at in split], rows[first].size)
    while last < len(rows) and len(starts) > 1 and rows[last].left >= starts[1]:  # The end of the last cell.
        last += 1
    is_sure = len(split) >= 3 or all(len(rows[at].pieces(_WIDE_GAP)) >= len(starts) - 1 > 1 for at in split)
    is_list = _is_list([Row(pieces[at][0]).text for at in split], len(starts))
    if len(starts) < 2 or not is_sure or is_list or 4 * len(split) < last - first:
        yield from rows
        return
    yield from rows[:first]
    yield Table(_cells(pieces[first:last], starts))
    yield from rows[last:]


def _is_list(firsts: list[str], num_columns: int) -> bool:
    """Whether these first cells are only bullets, labels, tick boxes, or the numbers of items or lines."""
    marker = _MARKER if num_columns == 2 else _BULLET
    is_counted = all(map(str.isdecimal, firsts)) and (len(firsts) > 10 or firsts[0] == "1")
    count = sum(bool(marker.fullmatch(text)) or text.startswith((TICKED, UNTICKED)) for text in firsts)
    return (is_counted and num_columns == 2) or 3 * count >= 2 * len(firsts)


def _column_starts(rows: list[list[list[Word]]], size: float) -> list[float]:
    """The first column starts at the far left, and each other in the gutter before it."""
    events = sorted(
        (x, step) for row in rows for piece in row for x, step in ((piece[0].left, 1), (piece[-1].right, -1))
    )
    depths = list(accumulate(step for _, step in events))
    most, starts = int(_SPANNING_SHARE * len(rows)) if len(rows) > 4 else int(len(rows) > 2), [-1e9]
    # A gutter is the emptiest place between two that many rows cover. Any place that no row covers is one too.
    valley: list[tuple[int, float, float]] = []
    for depth, (left, right) in zip(depths, pairwise(x for x, _ in events), strict=False):
        if depth <= most:
            valley.append((depth, left - right, (left + right) / 2))
            continue
        if valley and valley[0][2] > events[0][0] and len(valley) < len(events):
            starts += _gutters(valley, size, is_inner=valley[0][2] > _first_peak(depths, events, most))
        valley = []
    return starts + _gutters(valley, size, is_inner=False)


def _first_peak(depths: list[int], events: list[tuple[float, int]], most: int) -> float:
    return next(x for depth, (x, _) in zip(depths, events, strict=True) if depth > most)


def _gutters(valley: list[tuple[int, float, float]], size: float, *, is_inner: bool) -> list[float]:
    empty = [middle for depth, width, middle in valley if depth == 0 and -width >= 0.3 * size]
    is_wide = is_inner and sum(-width for _, width, _ in valley) >= _CELL_GAP * size
    return empty or ([min(valley)[2]] if is_wide else [])


def _cells(rows: list[list[list[Word]]], starts: list[float]) -> list[list[Cell]]:
    orders = [sorted(word.order for piece in pieces for word in piece) for pieces in rows]
    latest = [-1, *accumulate((own[-1] for own in orders), max)]
    # Most programs write a table cell by cell. A line then starts a row only if it follows all that is above it.
    is_by_cell = sum(own[0] > last for own, last in zip(orders, latest, strict=False)) > 2
    table: list[_Cells] = []
    for pieces, own, last_order in zip(rows, orders, latest, strict=False):
        cells = _line_cells(pieces, starts)
        if table and _continues(cells, table[-1], is_by_cell and own[0] < last_order):
            for first, (last, lines) in cells.items():
                table[-1].setdefault(first, (last, []))[1].extend(lines)
        else:
            table.append(cells)
    _put_headings_over_values(table)
    return [list(_row(own)) for own in table]


def _line_cells(pieces: list[list[Word]], starts: list[float]) -> _Cells:
    cells: _Cells = {}
    end = start = -1
    for piece in (part for whole in pieces for part in _cut(whole, starts)):
        first, last = (bisect_right(starts, x) - 1 for x in (piece[0].left + 1, piece[-1].right - 1))
        if first <= end:
            cells[start] = (end := max(end, last)), [f"{cells[start][1][0]} {Row(piece).text}"]
        else:
            cells[start := first] = (end := max(first, last)), [Row(piece).text]
    return cells


def _put_headings_over_values(table: list[_Cells]) -> None:
    """A heading at the left of a wide column does not touch the numbers at its right, nor the other way round."""
    header, filled = table[0], {column for row in table[1:] for column in row}
    headed = {column for first, (last, _) in header.items() for column in range(first, last + 1)}
    for column in sorted(header.keys() - filled):
        beside = next((own for own in (column + 1, column - 1) if own in filled - headed and own > 0), None)
        if beside is not None and header[column][0] == column:
            header[beside] = beside, header.pop(column)[1]
            headed.add(beside)


def _cut(piece: list[Word], starts: list[float]) -> Iterator[list[Word]]:
    """Numbers of neighbouring columns can stand as close as words do."""
    begin = 0
    for at, (left, right) in enumerate(pairwise(piece), 1):
        is_parted = bisect_right(starts, left.right - 1) != bisect_right(starts, right.left + 1)
        if (
            is_parted
            and right.left - left.right > 0.2 * right.size
            and left.text[-1].isdigit()
            and right.text[-1].isdigit()
        ):
            yield piece[begin:at]
            begin = at
    yield piece[begin:]


def _continues(row: _Cells, above: _Cells, is_earlier: bool) -> bool:
    """Whether a line holds only the ends of the cells above it. is_earlier says so from the file's order."""
    texts = [lines[0] for _, lines in row.values()]
    if not above.keys() >= row.keys() or any(
        sum(map(str.isalpha, text)) <= sum(map(str.isdigit, text)) for text in texts
    ):
        return False
    follows_prose = 0 not in row and all(len(above[column][1][-1]) >= _PROSE_CHARACTERS for column in row)
    return is_earlier or (len(row) < len(above) and (follows_prose or all(text[0].islower() for text in texts)))


def _row(cells: _Cells) -> Iterator[Cell]:
    done = 0
    for first, (last, lines) in sorted(cells.items()):
        if first > done:
            yield Cell("", first - done)
        yield Cell(joined_lines(lines), last - first + 1)
        done = last + 1
