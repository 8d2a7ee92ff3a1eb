"""A page's tables, found from the rules that are drawn around their cells, or from the gutters between their columns.

A gutter is a strip of white that runs down between words.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise, product
from typing import NamedTuple

import numpy as np

from kvpack.readers.notation import TICKED, UNTICKED
from kvpack.readers.pdf.words import Box, Line, Word, join_lines, lines_of
from kvpack.readers.writer import Cell, Table

_NEAR = 2.5  # Rules that are at most this many points apart meet.
_MAX_RULES = 1_500  # In each direction.
_MAX_CELLS = 20_000
_LONGEST_CELL = 150  # In words. A box with more prose is a page's frame, not a cell.

GUTTER = 0.75  # The least width of one, in font sizes.
_WIDE_GUTTER = 1.5  # Two lines are enough for a table if their cells are this far apart.
_SPANNING_SHARE = 0.2  # This share of a table's lines may have a cell that spans a gutter.
_PROSE_CHARACTERS = 30  # A cell with a line this long may go on in the next line.
# A list's bullet or number, or a form's label. The text after it is the rest of its line, not another cell.
_MARKER = re.compile(r"\W|o|\(?(\d{1,3}(\.\d+)*[.)]|\d+(\.\d+)+|[a-zA-Z][.)]|[ivx]+[.)])|\[.{1,4}\]|.*[:：]")
_BULLET = re.compile(r"[•◦▪■●○–]")

_Place = tuple[int, int]  # A row and a column of the grid.
_Pieces = list[list[Word]]  # A line, cut at its gutters.
_Row = dict[int, tuple[int, list[str]]]  # By each cell's first column: its last column, and its lines.


class _Rule(NamedTuple):
    position: float
    """The y of a horizontal rule, or the x of a vertical one."""
    start: float
    end: float


def ruled_tables(rules: list[Box], words: list[Word]) -> Iterator[tuple[Box, Table, list[Word]]]:
    """Each table with its box and its words. The smallest comes first, before any frame that is drawn around it."""
    horizontal = _join_rules([_Rule((y0 + y1) / 2, x0, x1) for x0, y0, x1, y1 in rules if x1 - x0 >= y1 - y0])
    vertical = _join_rules([_Rule((x0 + x1) / 2, y0, y1) for x0, y0, x1, y1 in rules if x1 - x0 < y1 - y0])
    if not (2 <= len(horizontal) <= _MAX_RULES and 1 <= len(vertical) <= _MAX_RULES):
        return
    middles = {word: word.middle for word in words}
    for across, down in sorted(_grids(horizontal, vertical), key=lambda grid: sum(r.end - r.start for r in grid[1])):
        xs, ys = _edges(down, across), _edges(across, down)
        if len(xs) < 3 or len(ys) < 3 or len(xs) * len(ys) > _MAX_CELLS:
            continue
        inside = [word for word, (x, y) in middles.items() if xs[0] < x < xs[-1] and ys[0] < y < ys[-1]]
        if inside and (table := _ruled_table(xs, ys, across, down, inside)):
            for word in inside:
                del middles[word]
            yield (xs[0], ys[0], xs[-1], ys[-1]), table, inside


def _join_rules(pieces: list[_Rule]) -> list[_Rule]:
    """A long rule is often drawn in pieces, one for each cell."""
    aligned: list[_Rule] = []
    for piece in sorted(pieces):
        is_in_line = aligned and piece.position - aligned[-1].position <= _NEAR
        aligned.append(_Rule(aligned[-1].position, piece.start, piece.end) if is_in_line else piece)
    rules: list[_Rule] = []
    for piece in sorted(aligned):
        if rules and rules[-1].position == piece.position and piece.start <= rules[-1].end + _NEAR:
            rules[-1] = rules[-1]._replace(end=max(piece.end, rules[-1].end))
        else:
            rules.append(piece)
    return [rule for rule in rules if rule.end - rule.start > _NEAR]


def _grids(across: list[_Rule], down: list[_Rule]) -> Iterator[tuple[list[_Rule], list[_Rule]]]:
    """The sets of rules that cross or touch each other."""
    (y, left, right), (x, top, bottom) = np.array(across).T[:, :, None], np.array(down).T
    meets = (left - _NEAR <= x) & (x <= right + _NEAR) & (top - _NEAR <= y) & (y <= bottom + _NEAR)
    waiting = meets.any(axis=1)
    while waiting.any():
        rows = np.arange(len(across)) == waiting.argmax()
        while ((grown := meets[:, meets[rows].any(axis=0)].any(axis=1)) != rows).any():
            rows = grown
        waiting &= ~rows
        yield [across[at] for at in np.flatnonzero(rows)], [down[at] for at in np.flatnonzero(meets[rows].any(axis=0))]


def _edges(rules: list[_Rule], crossing: list[_Rule]) -> list[float]:
    """The rules' positions. A table may lack its outer rules, so the ends of the crossing ones count too."""
    edges = sorted({rule.position for rule in rules})
    first, last = min(rule.start for rule in crossing), max(rule.end for rule in crossing)
    return [first] * (first < edges[0] - 4 * _NEAR) + edges + [last] * (last > edges[-1] + 4 * _NEAR)


def _ruled_table(xs: list[float], ys: list[float], across: list[_Rule], down: list[_Rule], words: list[Word]) -> Table:
    """Empty if the rules turn out to be no table, or not to divide its columns."""
    width, height = len(xs) - 1, len(ys) - 1
    owners, spans = _merged_cells(width, height, _borders(across, ys, xs), _borders(down, xs, ys))
    cell_words: dict[_Place, list[Word]] = defaultdict(list)
    for word in words:
        x, y = word.middle
        cell_words[owners[bisect_right(ys, y) - 1, bisect_right(xs, x) - 1]].append(word)
    lines = {place: lines_of(each) for place, each in cell_words.items()}
    if not _is_table(lines):
        return []
    table: Table = []
    for row in range(height):
        places = [(row, column) for column in range(width) if (row, column) in spans]
        cells = [[line.text for line in lines.get(place, ())] for place in places]
        has_no_tall_cell = sum(spans[place][0] for place in places if spans[place][1] == 1) == width
        # Rules may stand only between groups of rows. Several lines of numbers in one cell give that away.
        if row and has_no_tall_cell and any(map(_are_numbers, cells)) and sum(len(each) > 1 for each in cells) >= 2:
            rows = _split_row([lines.get(place, []) for place in places])
        else:
            rows = [list(map(join_lines, cells))]
        table += [[Cell(text, *spans[place]) for text, place in zip(texts, places, strict=True)] for texts in rows]
    return table


def _borders(rules: list[_Rule], edges: list[float], crossing_edges: list[float]) -> set[tuple[int, int]]:
    """The sides of cells that these rules cover: the number of the rule's edge, and of the cell along that edge."""
    middles = [(start + end) / 2 for start, end in pairwise(crossing_edges)]
    return {
        (bisect_left(edges, rule.position), at)
        for rule in rules
        for at in range(bisect_left(middles, rule.start), bisect_right(middles, rule.end))
    }


def _merged_cells(
    width: int, height: int, has_top: set[tuple[int, int]], has_left: set[tuple[int, int]]
) -> tuple[dict[_Place, _Place], dict[_Place, tuple[int, int]]]:
    """The cell that each place of the grid belongs to, and how many columns and rows each cell spans."""
    owners: dict[_Place, _Place] = {}
    spans = {}
    for row, column in product(range(height), range(width)):
        if (row, column) not in owners:
            ends = (at for at in range(column + 1, width) if (at, row) in has_left or (row, at) in owners)
            columns = range(column, next(ends, width))
            ends = (at for at in range(row + 1, height) if any((at, each) in has_top for each in columns))
            rows = range(row, next(ends, height))
            spans[row, column] = len(columns), len(rows)
            owners |= dict.fromkeys(product(rows, columns), (row, column))
    return owners, spans


def _is_table(cells: dict[_Place, list[Line]]) -> bool:
    has_two_each_way = all(len({place[axis] for place in cells}) > 1 for axis in (0, 1))
    sizes = [(sum(len(line.words) for line in cell), len(cell)) for cell in cells.values()]
    has_prose = any(num_words > max(_LONGEST_CELL, 4 * num_lines) for num_words, num_lines in sizes)
    have_gutters = [len(line.pieces(2)) > 1 for cell in cells.values() for line in cell]
    return has_two_each_way and not has_prose and sum(have_gutters) <= max(2, 0.3 * len(have_gutters))


def _split_row(cells: list[list[Line]]) -> list[Sequence[str]]:
    """A row for each line of numbers. A cell whose lines stand between those lines is repeated in every row."""
    numbers = [line for cell in cells if _are_numbers([line.text for line in cell]) for line in cell]
    bases = [line.base for line in lines_of(word for line in numbers for word in line.words)]
    columns = []
    for cell in cells:
        rows: list[list[str]] = [[] for _ in bases]
        for line in cell:
            rows[max(0, bisect_right(bases, line.base + 0.3 * line.size) - 1)].append(line.text)
        if not any(abs(line.base - base) < 0.3 * line.size for line in cell for base in bases):
            rows = [[line.text for line in cell]] * len(bases)
        columns.append(map(join_lines, rows))
    return list(zip(*columns, strict=True))


def _are_numbers(lines: list[str]) -> bool:
    return len(lines) > 1 and all(map(_is_number, lines))


def _is_number(text: str) -> bool:
    return sum(map(str.isalpha, text)) <= sum(map(str.isdigit, text))


def with_unruled_table(lines: list[Line]) -> list[Line | Table]:
    """These lines, with a table in place of those that form one."""
    pieces = [line.pieces(GUTTER) for line in lines]
    divided = [at for at, each in enumerate(pieces) if len(each) > 1]
    if len(divided) < 2:
        return [*lines]
    first, end = divided[0], divided[-1] + 1
    starts = _column_starts([pieces[at] for at in divided], lines[first].size)
    while end < len(lines) and len(starts) > 1 and lines[end].left >= starts[1]:  # The last row's cells may wrap.
        end += 1
    is_sure = len(divided) >= 3 or all(len(lines[at].pieces(_WIDE_GUTTER)) >= len(starts) - 1 > 1 for at in divided)
    is_list = _is_list([Line(pieces[at][0]).text for at in divided], len(starts))
    if len(starts) < 2 or not is_sure or is_list or 4 * len(divided) < end - first:
        return [*lines]
    return [*lines[:first], _unruled_table(pieces[first:end], starts), *lines[end:]]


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
    is_by_cell = sum(each[0] > latest for each, latest in zip(orders, latest_above, strict=True)) > 2
    rows: list[_Row] = []
    for line, order, latest in zip(lines, orders, latest_above, strict=True):
        row = _row(line, starts)
        if rows and _continues(row, rows[-1], is_written_earlier=is_by_cell and order[0] < latest):
            for first, (_, texts) in row.items():
                rows[-1][first][1].extend(texts)
        else:
            rows.append(row)
    _move_headings_over_values(rows)
    return [list(_cells(row)) for row in rows]


def _row(line: _Pieces, starts: list[float]) -> _Row:
    row: _Row = {}
    start = end = -1
    for piece in (half for whole in line for half in _cut_between_numbers(whole, starts)):
        first, last = (bisect_right(starts, x) - 1 for x in (piece[0].left + 1, piece[-1].right - 1))
        if first <= end:
            row[start] = (end := max(end, last)), [f"{row[start][1][0]} {Line(piece).text}"]
        else:
            row[start := first] = (end := max(first, last)), [Line(piece).text]
    return row


def _cut_between_numbers(piece: list[Word], starts: list[float]) -> Iterator[list[Word]]:
    """Numbers of neighbouring columns can stand as close together as words do."""
    begin = 0
    for at, (left, right) in enumerate(pairwise(piece), 1):
        is_at_gutter = bisect_right(starts, left.right - 1) != bisect_right(starts, right.left + 1)
        if is_at_gutter and right.left - left.right > 0.2 * right.size and (left.text[-1] + right.text[-1]).isdigit():
            yield piece[begin:at]
            begin = at
    yield piece[begin:]


def _continues(row: _Row, above: _Row, *, is_written_earlier: bool) -> bool:
    """Whether a line holds only the wrapped ends of the cells above it."""
    texts = [lines[0] for _, lines in row.values()]
    if not above.keys() >= row.keys() or any(map(_is_number, texts)):
        return False
    follows_prose = 0 not in row and all(len(above[column][1][-1]) >= _PROSE_CHARACTERS for column in row)
    return is_written_earlier or (len(row) < len(above) and (follows_prose or all(text[0].islower() for text in texts)))


def _move_headings_over_values(rows: list[_Row]) -> None:
    """A heading at one side of a wide column and its numbers at the other side were taken for two columns."""
    header, filled = rows[0], {column for row in rows[1:] for column in row}
    headed = {column for first, (last, _) in header.items() for column in range(first, last + 1)}
    for column in sorted(header.keys() - filled):
        beside = next((each for each in (column + 1, column - 1) if each in filled - headed and each > 0), None)
        if beside is not None and header[column][0] == column:
            header[beside] = beside, header.pop(column)[1]
            headed.add(beside)


def _cells(row: _Row) -> Iterator[Cell]:
    end = 0
    for first, (last, lines) in sorted(row.items()):
        if first > end:
            yield Cell("", first - end)
        yield Cell(join_lines(lines), last - first + 1)
        end = last + 1
