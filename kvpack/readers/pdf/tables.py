"""Tables that are found from the rules around their cells. Rules may be missing between rows, or between figures."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from kvpack.readers.pdf.rows import Entry, Row, are_two_figures, goes_on, is_figure, joined_rows
from kvpack.readers.pdf.words import Box, Line, Word, join_lines, lines_of
from kvpack.readers.writer import Cell, Table

_NEAR = 2.5  # Rules that are at most this many points apart meet.
_MAX_RULES = 1_500  # In each direction.
_MAX_CELLS = 20_000
_LONGEST_CELL = 150  # In words. A box with more prose is a page's frame, not a cell.

_Place = tuple[int, int]  # A row and a column of the grid.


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
        if more := list(_rules_between_figures(xs, ys, inside)):
            xs, down = sorted({*xs, *(rule.position for rule in more)}), down + more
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
    for (top, column), (num_columns, num_rows) in list(spans.items()):
        if num_rows > 2 and _has_own_rows(own := lines.get((top, column), []), ys, num_rows):
            for row in range(top, top + num_rows):
                spans[row, column] = num_columns, 1
                lines[row, column] = [line for line in own if ys[row] <= line.base - 0.3 * line.size < ys[row + 1]]
    heights = [max(len(lines.get((row, column), ())) for column in range(width)) for row in range(height)]
    table: Table = []
    for row in range(height):
        places = [(row, column) for column in range(width) if (row, column) in spans]
        cells = [lines.get(place, []) for place in places]
        rows = [[join_lines([line.text for line in cell]) for cell in cells]]
        if row and sum(spans[place][0] for place in places if spans[place][1] == 1) == width:
            widths = [xs[place[1] + spans[place][0]] - xs[place[1]] for place in places]
            # With rules between all rows, it is rare that so many lines stand in so few of them.
            holds_most = heights[row] > 1 and sum(map(bool, heights[1:])) <= max(1, heights[row] // 2)
            rows = _split_band(cells, widths, holds_most) or rows
        table += [[Cell(text, *spans[place]) for text, place in zip(texts, places, strict=True)] for texts in rows]
        if row == 0:
            for at, place in reversed(list(enumerate(places))):
                if texts := _under_one_heading(cells[at], xs[place[1] : place[1] + spans[place][0] + 1]):
                    table[0][at : at + 1] = [Cell(text, 1, spans[place][1]) for text in texts]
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


def _rules_between_figures(xs: list[float], ys: list[float], words: list[Word]) -> Iterator[_Rule]:
    """Where the lines of a column have several figures with gutters between them, those are rules too."""
    columns = defaultdict(list)
    for word in words:
        columns[bisect_right(xs, word.middle[0])].append(word)
    for lines in map(lines_of, columns.values()):
        figures = [line for line in lines if all(is_figure(word.text) for word in line.words)]
        gaps = [(a.right, b.left) for line in figures for a, b in pairwise(line.words) if are_two_figures(a, b, 0.5)]
        if len(gaps) < max(3, 0.7 * len(figures)) or 2 * len(figures) < len(lines):
            continue
        for left, right in pairwise(Line(word for line in figures for word in line.words).pieces(0.25)):
            x = (max(word.right for word in left) + right[0].left) / 2
            if sum(start < x < end for start, end in gaps) >= 3:
                crossing = (piece for line in lines if line not in figures for piece in line.pieces(0.7))
                closed = {bisect_right(ys, own[0].middle[1]) - 1 for own in crossing if own[0].left < x < own[-1].right}
                yield from (_Rule(x, *ends) for row, ends in enumerate(pairwise(ys)) if row not in closed)


def _under_one_heading(cell: list[Line], edges: list[float]) -> list[str]:
    """A wide cell's text for each of its columns, if it has a line with a piece for each. Otherwise nothing."""
    columns: list[list[str]] = [[] for _ in edges[1:]]
    for line in cell:
        pieces = [Line(each) for each in line.pieces(0.7)]
        for piece in pieces:
            at = bisect_right(edges, (piece.left + piece.right) / 2, 1, len(edges) - 1) - 1
            for column in columns[at : at + 1] if pieces[1:] else columns:
                column.append(piece.text)
    is_divided = len(columns) > 1 and any(len(line.pieces(0.7)) == len(columns) for line in cell)
    return list(map(join_lines, columns)) if is_divided else []


def _has_own_rows(cell: list[Line], ys: list[float], num_rows: int) -> bool:
    """Whether a cell that spans rows is really a column of labels, whose rules were left out."""
    rows = {bisect_right(ys, line.base - 0.3 * line.size) for line in cell}
    return len(rows) >= max(3, 0.8 * num_rows) and 3 * sum(map(goes_on, cell)) <= len(cell)


def _split_band(cells: list[list[Line]], widths: list[float], holds_most: bool) -> list[list[str]]:
    """The rows between two rules, if figures stand under each other or most lines are there. Otherwise nothing."""
    has_figures = any(len(cell) > 1 and all(is_figure(line.text) for line in cell) for cell in cells)
    if sum(len(cell) > 1 for cell in cells) < 2 or not (has_figures or holds_most):
        return []
    bases = [
        line.base for line in lines_of(word for cell in cells if len(cell) > 1 for line in cell for word in line.words)
    ]
    rows: list[Row] = [{} for _ in bases]
    shared = {}  # A cell whose only line stands between the others belongs to all of them.
    for column, cell in enumerate(cells):
        for line in cell:
            row = rows[at := min(range(len(bases)), key=lambda at: abs(bases[at] - line.base))]
            if len(cell) == 1 and abs(bases[at] - line.base) > 0.3 * line.size:
                shared[column] = line.text
            else:
                row.setdefault(column, Entry(column, [])).lines.append(line)
    rows = joined_rows(list(filter(None, rows)), None, dict(enumerate(widths)))
    # The lines were only wrapped, unless each row has a name and most of its cells.
    filled = [column for column, cell in enumerate(cells) if cell]
    is_short = 3 * sum(len(row) <= len(filled) / 2 for row in rows) > len(rows)
    if not has_figures and (is_short or any(filled[0] not in row for row in rows)):
        return []
    while rows[1:] and filled[0] not in (*rows[0], *shared):  # The first row's name may stand on its last line.
        for column, entry in rows.pop(0).items():
            rows[0].setdefault(column, Entry(column, [])).lines[:0] = entry.lines
    return [[row[at].text if at in row else shared.get(at, "") for at in range(len(cells))] for row in rows]
