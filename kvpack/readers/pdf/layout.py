"""The order in which a page is read: its columns one after the other, and its tables row by row.

A gutter is a strip of white that runs down between words. It parts columns of prose or the columns of a table, and
the text on either side tells which.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from kvpack.readers.grids import Cell
from kvpack.readers.pdf.unruled import Gap, Table, gaps_between, unruled
from kvpack.readers.pdf.words import Row, Word, rows_of, runs_backward

# In font sizes.
_GUTTER = 0.75
_SECTION_GAP = 1.9  # So much white across the whole width ends columns of prose,
_ROW_GAP = 4.0  # and so much ends a table.
_MAX_DEPTH = 8
_ENDS_A_SENTENCE = re.compile(r"[.!?:。！？]\W?$")
_IDEOGRAPH = re.compile("[\u2e80-\ud7af]")

Item = Row | Table


class _Group(NamedTuple):
    words: list[Word]
    gutters: list[Gap]


def arrange(words: list[Word], tables: Mapping[Word, list[list[Cell]]], depth: int = 0) -> Iterator[Item]:
    """tables has a word of the size of each ruled table, which stands for it."""
    if not words:
        return
    size = median(word.size for word in words if word not in tables) if any(w not in tables for w in words) else 10.0
    groups = _groups(_bands(words), size)
    parted = [(group, _parting(group, tables) if depth < _MAX_DEPTH else None) for group in groups]
    for group, parting in _merged(parted, size):
        if parting is None:
            yield from _rows_and_tables(group.words, tables)
            continue
        sides = _sides(group.words, parting)
        for side in sides[::-1] if runs_backward(group.words) else sides:
            yield from arrange(side, tables, depth + 1)


def _bands(words: list[Word]) -> list[list[Word]]:
    """The words between the white lines that run across them all."""
    bands: list[list[Word]] = []
    bottom = -1e9
    for word in sorted(words, key=lambda word: word.top):
        if word.top + min(0.2 * word.size, 3) >= bottom:
            bands.append([])
        bands[-1].append(word)
        bottom = max(bottom, word.bottom)
    return bands


def _groups(bands: list[list[Word]], size: float) -> Iterator[_Group]:
    """Runs of bands that share a gutter."""
    words: list[Word] = []
    covered: list[Gap] = []
    bottom = 0.0
    for band in bands:
        own = [(word.left, word.right) for word in band]
        both = _cover(covered + own, size)
        is_near = min(word.top for word in band) - bottom < _SECTION_GAP * size
        if words and not (is_near and len(both) > 1 and _keeps_a_gutter(covered, both)):
            yield _Group(words, gaps_between(covered))
            words, both = [], _cover(own, size)
        words += band
        covered, bottom = both, max(word.bottom for word in band)
    yield _Group(words, gaps_between(covered))


def _keeps_a_gutter(earlier: list[Gap], both: list[Gap]) -> bool:
    """A line across many of a table's columns ends it, even if some gutter is left beside that line."""
    return len(earlier) < 2 or any(
        earlier[0][1] <= start and end <= earlier[-1][0] for start, end in gaps_between(both)
    )


def _cover(spans: list[Gap], size: float) -> list[Gap]:
    covered: list[Gap] = []
    for start, end in sorted(spans):
        if covered and start - covered[-1][1] < _GUTTER * size:
            covered[-1] = covered[-1][0], max(covered[-1][1], end)
        else:
            covered.append((start, end))
    return covered


def _merged(groups: list[tuple[_Group, Gap | None]], size: float) -> list[tuple[_Group, Gap | None]]:
    """Columns go on past white that happens to cross them all, and one may be longer than the other."""
    merged: list[tuple[_Group, Gap | None]] = []
    for group, parting in groups:
        while merged and (gap := _shared_parting(*merged[-1], group, parting, size)):
            group, parting = _Group(merged.pop()[0].words + group.words, [gap]), gap
        if merged and parting is None and merged[-1][1] is None and (whole := _one_table(merged[-1][0], group, size)):
            group = whole
            merged.pop()
        merged.append((group, parting))
    return merged


def _one_table(upper: _Group, lower: _Group, size: float) -> _Group | None:
    """A table's rows can stand far apart. They still have the same gutters."""
    distance = min(word.top for word in lower.words) - max(word.bottom for word in upper.words)
    if not (upper.gutters and lower.gutters) or distance > _ROW_GAP * size:
        return None
    gutters = gaps_between(_cover([(word.left, word.right) for word in upper.words + lower.words], size))
    is_one = len(gutters) == max(len(upper.gutters), len(lower.gutters))
    return _Group(upper.words + lower.words, gutters) if is_one else None


def _shared_parting(upper: _Group, first: Gap | None, lower: _Group, second: Gap | None, size: float) -> Gap | None:
    if (gap := first or second) is None:
        return None
    other = lower if first else upper
    for start, end in _cover([(word.left, word.right) for word in other.words], size):
        if start < gap[1] and end > gap[0]:
            gap = max((gap[0], start), (end, gap[1]), key=lambda own: own[1] - own[0])
    if gap[1] - gap[0] < _GUTTER * size:
        return None
    # The file's order has to agree: all that is left of the gutter comes before all that is right of it.
    left, right = _sides(upper.words + lower.words, gap)
    is_in_order = _count_switches(left, right) <= 1 + (len(left) + len(right) > 200)
    are_line_by_line = first and second and all(_count_switches(*_sides(own.words, gap)) > 2 for own in (upper, lower))
    return gap if is_in_order or are_line_by_line else None


def _sides(words: list[Word], gap: Gap) -> tuple[list[Word], list[Word]]:
    return [word for word in words if word.left < gap[1] - 0.01], [word for word in words if word.left >= gap[1] - 0.01]


def _count_switches(left: list[Word], right: list[Word]) -> int:
    sides = sorted([(word.order, 0) for word in left] + [(word.order, 1) for word in right])
    return sum(one[1] != other[1] for one, other in pairwise(sides))


def _parting(group: _Group, tables: Mapping[Word, object]) -> Gap | None:
    """The gutter that parts two columns which are read one after the other, if there is one."""
    edges = [-1e9, *(gap[1] - 0.01 for gap in group.gutters), 1e9]
    if not 3 <= len(edges) <= 16:
        return None
    columns = [[word for word in group.words if start <= word.left < end] for start, end in pairwise(edges)]
    rows = [rows_of(word for word in own if word not in tables) for own in columns]
    width = max(word.right for word in group.words) - min(word.left for word in group.words)
    for at, gap in sorted(enumerate(group.gutters), key=lambda each: each[1][0] - each[1][1]):
        left, right = _sides(group.words, gap)
        near = rows[at], rows[at + 1]
        for one, other in ((columns[at], right), (columns[at + 1], left)):
            if any(own.top < word.base < own.bottom for own in one if own in tables for word in other):
                return gap
        if not all(near):
            continue
        num_switches, flows = _count_switches(left, right), [_flows(own) for own in near]
        if all(flows) and (num_switches <= 3 or num_switches >= 1.5 * min(map(len, near)) or not _are_level(*near)):
            return gap
        narrowest = min(max(word.right for word in side) - min(word.left for word in side) for side in (left, right))
        if num_switches <= 3 and max(map(len, near)) >= 3:
            is_wide = narrowest >= 0.2 * width
            are_long = all(median(map(_length, own)) >= 24 for own in near)
            has_margin_notes = any(flows[side] and len(near[side]) >= 2 * len(near[1 - side]) for side in (0, 1))
            if has_margin_notes or (is_wide and any(flows)) or (are_long and len(columns) <= 3 and num_switches == 1):
                return gap
            if num_switches == 1 and not _are_level(rows_of(left), rows_of(right)):
                return gap
    return None


def _length(row: Row) -> int:
    text = " ".join(word.text for word in row.words)
    return len(text) + len(_IDEOGRAPH.findall(text))


def _flows(rows: Sequence[Row]) -> bool:
    """Whether these lines are running prose: long, and each going on where the last one broke off."""
    if len(rows) < 2 or median(map(_length, rows)) < 18:
        return False
    left, right = min(row.left for row in rows), max(row.right for row in rows)
    count = sum(
        upper.right > left + 0.65 * (right - left)
        and lower.base - upper.base < 1.9 * upper.size
        and (first := lower.words[0].text[0]).isalpha()
        and not first.isupper()
        and not _ENDS_A_SENTENCE.search(upper.words[-1].text)
        for upper, lower in pairwise(rows)
    )
    return count >= max(1, 0.3 * (len(rows) - 1))


def _are_level(left: Sequence[Row], right: Sequence[Row]) -> bool:
    """Whether most lines of the shorter side have a line of the other beside them."""
    few, many = sorted((left, right), key=len)
    bases = {round(row.base) for row in many}
    return 2 * sum(any(round(row.base) + step in bases for step in range(-3, 4)) for row in few) > len(few)


def _rows_and_tables(words: list[Word], tables: Mapping[Word, list[list[Cell]]]) -> Iterator[Item]:
    rest = [word for word in words if word not in tables]
    for own in sorted((word for word in words if word in tables), key=lambda word: word.top):
        yield from unruled(rows_of(word for word in rest if word.base < own.base))
        yield Table(tables[own])
        rest = [word for word in rest if word.base >= own.base]
    yield from unruled(rows_of(rest))
