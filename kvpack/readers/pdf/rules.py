"""Tables that are drawn with lines, and words that a line strikes out."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from kvpack.readers.grids import Cell
from kvpack.readers.pdf.hyphens import joined_lines
from kvpack.readers.pdf.words import Box, Row, Word, rows_of

_NEAR = 2.5  # Lines that are no more points apart than this meet.
_MAX_RULES = 1_500  # In each direction.
_MAX_CELLS = 20_000
_LONGEST_CELL = 150  # In words. A box with more prose frames a page, and is no cell.

Place = tuple[int, int]  # A row and a column of the grid.


class Rule(NamedTuple):
    place: float
    start: float
    end: float


class RuledTable(NamedTuple):
    box: Box
    rows: list[list[Cell]]
    words: list[Word]


def rules_among(lines: Iterable[Box]) -> tuple[list[Rule], list[Rule]]:
    """The horizontal and the vertical ones, with the pieces of each joined."""
    across, down = [], []
    for left, top, right, bottom in lines:
        if right - left >= bottom - top:
            across.append(Rule((top + bottom) / 2, left, right))
        else:
            down.append(Rule((left + right) / 2, top, bottom))
    return _joined(across), _joined(down)


def _joined(pieces: list[Rule]) -> list[Rule]:
    by_place: list[tuple[float, list[Rule]]] = []
    for piece in sorted(pieces):
        if not by_place or piece.place - by_place[-1][0] > _NEAR:
            by_place.append((piece.place, []))
        by_place[-1][1].append(piece)
    rules: list[Rule] = []
    for place, own in by_place:
        for _, start, end in sorted(own, key=lambda piece: piece.start):
            if rules and rules[-1].place == place and start <= rules[-1].end + _NEAR:
                rules[-1] = rules[-1]._replace(end=max(end, rules[-1].end))
            else:
                rules.append(Rule(place, start, end))
    return [rule for rule in rules if rule.end - rule.start > _NEAR]


def strikes_among(lines: Iterable[Box], words: Sequence[Word]) -> Iterator[Box]:
    """The lines that run through the middle of text, and start and end with it."""
    by_base = sorted(words, key=lambda word: word.base)
    bases = [word.base for word in by_base]
    for left, top, right, bottom in lines:
        y = (top + bottom) / 2
        if bottom - top > right - left:
            continue
        near = by_base[bisect_left(bases, y) : bisect_right(bases, y + 16)][:500]
        crossed = [
            each
            for each in near
            if 0.17 < (each.base - y) / each.size < 0.45 and each.right > left and each.left < right
        ]
        covered = sum(min(each.right, right) - max(each.left, left) for each in crossed)
        if crossed and covered > 0.6 * (right - left) and right - left > 0.4 * crossed[0].size:
            yield left, y - 1, right, y + 1


def ruled_tables(across: list[Rule], down: list[Rule], words: Sequence[Word]) -> Iterator[RuledTable]:
    """The smallest first, so that a table in a page's frame is found before the frame."""
    if not (2 <= len(across) <= _MAX_RULES and 1 <= len(down) <= _MAX_RULES):
        return
    middles = {word: _middle(word) for word in words}
    for own_across, own_down in sorted(
        _meshes(across, down), key=lambda mesh: sum(rule.end - rule.start for rule in mesh[1])
    ):
        xs = _places(own_down, own_across)
        ys = _places(own_across, own_down)
        if len(xs) < 3 or len(ys) < 3 or len(xs) * len(ys) > _MAX_CELLS:
            continue
        inside = [word for word, (x, y) in middles.items() if xs[0] < x < xs[-1] and ys[0] < y < ys[-1]]
        if inside and (rows := _cells(xs, ys, own_across, own_down, inside)):
            for word in inside:
                del middles[word]
            yield RuledTable((xs[0], ys[0], xs[-1], ys[-1]), rows, inside)


def _meshes(across: list[Rule], down: list[Rule]) -> Iterator[tuple[list[Rule], list[Rule]]]:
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


def _places(rules: list[Rule], crossing: list[Rule]) -> list[float]:
    """Where the rules are. A table may lack its outer ones, so the ends of the crossing rules count too."""
    places = sorted({rule.place for rule in rules})
    first, last = min(rule.start for rule in crossing), max(rule.end for rule in crossing)
    return [first] * (first < places[0] - 4 * _NEAR) + places + [last] * (last > places[-1] + 4 * _NEAR)


def _cells(
    xs: list[float], ys: list[float], across: list[Rule], down: list[Rule], words: list[Word]
) -> list[list[Cell]]:
    """No rows if the lines turn out to be no table, or to leave out its columns."""
    width, height = len(xs) - 1, len(ys) - 1
    owners, sizes = _merge(width, height, _borders(across, ys, xs), _borders(down, xs, ys))
    held: dict[Place, list[Word]] = defaultdict(list)
    for word in words:
        x, y = _middle(word)
        held[owners[bisect_right(ys, y) - 1, bisect_right(xs, x) - 1]].append(word)
    lines = {place: rows_of(own) for place, own in held.items()}
    if not _is_table(lines):
        return []
    rows: list[list[Cell]] = []
    for row in range(height):
        places = [(row, column) for column in range(width) if (row, column) in sizes]
        texts = [[line.text for line in lines.get(place, ())] for place in places]
        is_whole = sum(sizes[place][0] for place in places if sizes[place][1] == 1) == width
        if row and is_whole and _are_rows(texts):
            for own in _split([lines.get(place, []) for place in places]):
                rows.append([Cell(text, sizes[place][0]) for text, place in zip(own, places, strict=True)])
        else:
            rows.append([Cell(joined_lines(own), *sizes[place]) for own, place in zip(texts, places, strict=True)])
    return rows


def _middle(word: Word) -> tuple[float, float]:
    return (word.left + word.right) / 2, word.base - 0.3 * word.size


def _merge(
    width: int, height: int, has_top: set[Place], has_left: set[Place]
) -> tuple[dict[Place, Place], dict[Place, tuple[int, int]]]:
    """The cell that each place of the grid belongs to, and how many columns and rows each cell spans."""
    owners: dict[Place, Place] = {}
    sizes = {}
    for row, column in product(range(height), range(width)):
        if (row, column) not in owners:
            ends = (at for at in range(column + 1, width) if (at, row) in has_left or (row, at) in owners)
            columns = range(column, next(ends, width))
            ends = (at for at in range(row + 1, height) if any((at, own) in has_top for own in columns))
            rows = range(row, next(ends, height))
            sizes[row, column] = len(columns), len(rows)
            owners |= dict.fromkeys(product(rows, columns), (row, column))
    return owners, sizes


def _is_table(cells: dict[Place, list[Row]]) -> bool:
    has_two_each_way = all(len({place[axis] for place in cells}) > 1 for axis in (0, 1))
    has_prose = any(sum(len(row.words) for row in own) > max(_LONGEST_CELL, 4 * len(own)) for own in cells.values())
    are_split = [len(row.pieces(2)) > 1 for own in cells.values() for row in own]
    return has_two_each_way and not has_prose and sum(are_split) <= max(2, 0.3 * len(are_split))


def _are_rows(cells: list[list[str]]) -> bool:
    """Whether the lines in these cells are rows of their own, as where rules stand only between groups of rows."""
    return any(map(_are_numbers, cells)) and sum(len(lines) > 1 for lines in cells) >= 2


def _split(cells: list[list[Row]]) -> Iterator[list[str]]:
    """A row for each line of the numbers. A cell whose lines stand between those is about them all."""
    numbers = [line for own in cells if _are_numbers([line.text for line in own]) for line in own]
    bases = [row.base for row in rows_of(word for line in numbers for word in line.words)]
    columns = []
    for own in cells:
        texts: list[list[str]] = [[] for _ in bases]
        for line in own:
            texts[max(0, bisect_right(bases, line.base + 0.3 * line.size) - 1)].append(line.text)
        is_between = own and not any(abs(line.base - base) < 0.3 * line.size for line in own for base in bases)
        columns.append(
            [joined_lines([line.text for line in own])] * len(bases) if is_between else list(map(joined_lines, texts))
        )
    return map(list, zip(*columns, strict=True))


def _are_numbers(lines: list[str]) -> bool:
    return len(lines) > 1 and all(sum(map(str.isalpha, line)) <= sum(map(str.isdigit, line)) for line in lines)


def _borders(rules: list[Rule], places: list[float], crossing: list[float]) -> set[tuple[int, int]]:
    """For each side of a cell that a rule covers: the number of its place, and of the gap between crossing places."""
    middles = [(crossing[at] + crossing[at + 1]) / 2 for at in range(len(crossing) - 1)]
    return {
        (bisect_left(places, rule.place), at)
        for rule in rules
        for at in range(bisect_left(middles, rule.start), bisect_right(middles, rule.end))
    }
