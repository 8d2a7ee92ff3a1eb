"""The order in which a page is read: without its running header and footer, column by column, and tables row by row.

A gutter is a strip of white that runs down between words. It divides either columns of prose or the columns of a
table, and the text on its two sides tells which.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from kvpack.readers.notation import is_page_number
from kvpack.readers.pdf.gutters import GUTTER, with_unruled_table
from kvpack.readers.pdf.pages import Page
from kvpack.readers.pdf.words import Line, Word, is_right_to_left, lines_of
from kvpack.readers.writer import Table

_SECTION_GAP = 1.9  # In font sizes. So much white across the whole width ends columns of prose.
_ROW_GAP = 4.0  # In font sizes. So much white ends a table.
_MAX_DEPTH = 8  # Of columns within columns.
_ENDS_A_SENTENCE = re.compile(r"[.!?:。！？]\W?$")
_IDEOGRAPH = re.compile("[\u2e80-\ud7af]")

_MARGIN = 0.14  # The share of a page's height, at the top and at the bottom, in which running lines are looked for.
_MAX_RUNNING_LINES = 3
_MAX_OFFSET = 1000  # Between a page's printed number and its place in the file.
_WINDOW = 2  # A page is compared with so many on each side, since a book's left and right pages have different headers.
_NUMBER = re.compile(r"(?<![\d.,/#-])\d{1,5}(?![\d.,-])|(?<=^- )\d+|(?<=^-)\d+")
_BEFORE_PAGE_NUMBER = re.compile(r"(?i)(^|\b(p|pg|page|seite|página|pagina|side|sida|strona|стр)\.?|[-–—|·•第])\s*$")

_Span = tuple[float, float]  # From one x to another.


class _Section(NamedTuple):
    """A horizontal slice of the page, with the gutters that run all the way down it."""

    words: list[Word]
    gutters: list[_Span]
    divide: _Span | None = None
    """The gutter between two columns that are read one after the other, if there is one."""


def in_reading_order(words: list[Word], depth: int = 0) -> Iterator[Line | Table]:
    if not words:
        return
    size = median([word.size for word in words if not word.table] or [10.0])
    sections = [each._replace(divide=_divide(each)) if depth < _MAX_DEPTH else each for each in _sections(words, size)]
    for section in _join_sections(sections, size):
        if section.divide:
            columns = _sides(section.words, section.divide)
            for column in columns[::-1] if is_right_to_left(section.words) else columns:
                yield from in_reading_order(column, depth + 1)
            continue
        rest = section.words
        for placed in sorted((word for word in rest if word.table), key=attrgetter("top")):
            yield from with_unruled_table(lines_of(word for word in rest if word.base < placed.base))
            yield placed.table or []
            rest = [word for word in rest if word.base >= placed.base]
        yield from with_unruled_table(lines_of(rest))


def _sections(words: list[Word], size: float) -> Iterator[_Section]:
    """Runs of bands that share a gutter. A band is the words between two white lines across the whole width."""
    bands, bottom = list[list[Word]](), -1e9
    for word in sorted(words, key=attrgetter("top")):
        if word.top + min(0.2 * word.size, 3) >= bottom:
            bands.append([])
        bands[-1].append(word)
        bottom = max(bottom, word.bottom)
    section, covered = list(bands[0]), _covered(bands[0], size)
    for above, band in pairwise(bands):
        both = _covered(band, size, covered)
        # A line across many of a table's columns ends the table, even if a new gutter opens beside that line.
        keeps_a_gutter = len(covered) < 2 or any(covered[0][1] <= a and b <= covered[-1][0] for a, b in _gutters(both))
        if not (_distance(above, band) < _SECTION_GAP * size and len(both) > 1 and keeps_a_gutter):
            yield _Section(section, _gutters(covered))
            section, both = [], _covered(band, size)
        section += band
        covered = both
    yield _Section(section, _gutters(covered))


def _covered(words: list[Word], size: float, earlier: Iterable[_Span] = ()) -> list[_Span]:
    """The stretches of x that these words and the earlier stretches cover. Gaps narrower than a gutter are closed."""
    covered: list[_Span] = []
    for start, end in sorted([*earlier, *((word.left, word.right) for word in words)]):
        if covered and start - covered[-1][1] < GUTTER * size:
            covered[-1] = covered[-1][0], max(covered[-1][1], end)
        else:
            covered.append((start, end))
    return covered


def _gutters(covered: Sequence[_Span]) -> list[_Span]:
    return [(left[1], right[0]) for left, right in pairwise(covered)]


def _distance(upper: list[Word], lower: list[Word]) -> float:
    return min(word.top for word in lower) - max(word.bottom for word in upper)


def _width(words: list[Word]) -> float:
    return max(word.right for word in words) - min(word.left for word in words)


def _sides(words: list[Word], gutter: _Span) -> tuple[list[Word], list[Word]]:
    edge = gutter[1] - 0.01
    return [word for word in words if word.left < edge], [word for word in words if word.left >= edge]


def _count_switches(left: list[Word], right: list[Word]) -> int:
    """How often the file's order goes from one side to the other: once for columns, and in each row for a table."""
    sides = sorted([(word.order, 0) for word in left] + [(word.order, 1) for word in right])
    return sum(one[1] != other[1] for one, other in pairwise(sides))


def _divide(section: _Section) -> _Span | None:
    """The widest gutter that divides two columns which are read one after the other."""
    edges = [-1e9, *(gutter[1] - 0.01 for gutter in section.gutters), 1e9]
    if not 3 <= len(edges) <= 16:
        return None
    columns = [[word for word in section.words if start <= word.left < end] for start, end in pairwise(edges)]
    lines = list(map(lines_of, columns))
    for at, gutter in sorted(enumerate(section.gutters), key=lambda each: each[1][0] - each[1][1]):
        left, right = _sides(section.words, gutter)
        for one, other in ((columns[at], right), (columns[at + 1], left)):
            if any(table.top < word.base < table.bottom for table in one if table.table for word in other):
                return gutter  # Text stands beside a ruled table.
        if not all(beside := (lines[at], lines[at + 1])):
            continue
        num_switches, are_prose = _count_switches(left, right), list(map(_is_prose, beside))
        is_line_by_line = num_switches >= 1.5 * min(map(len, beside))
        if all(are_prose) and (num_switches <= 3 or is_line_by_line or not _are_level(*beside)):
            return gutter
        if num_switches <= 3 and max(map(len, beside)) >= 3:
            is_wide = min(_width(left), _width(right)) >= 0.2 * _width(section.words)
            are_long = len(columns) <= 3 and all(median(map(_length, side)) >= 24 for side in beside)
            has_margin_notes = any(are_prose[one] and len(beside[one]) >= 2 * len(beside[1 - one]) for one in (0, 1))
            if has_margin_notes or (is_wide and any(are_prose)):
                return gutter
            if num_switches == 1 and (are_long or not _are_level(lines_of(left), lines_of(right))):
                return gutter
    return None


def _length(line: Line) -> int:
    text = " ".join(word.text for word in line.words)
    return len(text) + len(_IDEOGRAPH.findall(text))


def _is_prose(lines: Sequence[Line]) -> bool:
    """Whether these lines are long, and many of them go on with the sentence of the line above."""
    if len(lines) < 2 or median(map(_length, lines)) < 18:
        return False
    left, right = min(line.left for line in lines), max(line.right for line in lines)
    count = sum(
        upper.right > left + 0.65 * (right - left)
        and lower.base - upper.base < 1.9 * upper.size
        and (first := lower.words[0].text[0]).isalpha()
        and not first.isupper()
        and not _ENDS_A_SENTENCE.search(upper.words[-1].text)
        for upper, lower in pairwise(lines)
    )
    return count >= max(1, 0.3 * (len(lines) - 1))


def _are_level(left: Sequence[Line], right: Sequence[Line]) -> bool:
    """Whether most lines of the shorter side have a line of the other side beside them."""
    few, many = sorted((left, right), key=len)
    bases = {round(line.base) for line in many}
    return 2 * sum(any(round(line.base) + step in bases for step in range(-3, 4)) for line in few) > len(few)


def _join_sections(sections: list[_Section], size: float) -> list[_Section]:
    """Columns go on past white that happens to cross them all, and a table's rows can stand far apart."""
    joined: list[_Section] = []
    for section in sections:
        while joined and (gutter := _shared_divide(joined[-1], section, size)):
            section = _Section(joined.pop().words + section.words, [gutter], gutter)
        if joined and (table := _as_one_table(joined[-1], section, size)):
            joined[-1] = table
        else:
            joined.append(section)
    return joined


def _shared_divide(upper: _Section, lower: _Section, size: float) -> _Span | None:
    """The divide of one section, narrowed to fit the other, if the columns run through both."""
    if (gutter := upper.divide or lower.divide) is None:
        return None
    for start, end in _covered((lower if upper.divide else upper).words, size):
        if start < gutter[1] and end > gutter[0]:
            gutter = max((gutter[0], start), (end, gutter[1]), key=lambda span: span[1] - span[0])
    if gutter[1] - gutter[0] < GUTTER * size:
        return None
    # The file has to agree: it has the left side before the right, or writes both sections across, line by line.
    words = upper.words + lower.words
    is_in_order = _count_switches(*_sides(words, gutter)) <= 1 + (len(words) > 200)
    is_line_by_line = all(each.divide and _count_switches(*_sides(each.words, gutter)) > 2 for each in (upper, lower))
    return gutter if is_in_order or is_line_by_line else None


def _as_one_table(upper: _Section, lower: _Section, size: float) -> _Section | None:
    """Two sections as one, if they are near each other and have the same gutters."""
    if not all(each.gutters and not each.divide for each in (upper, lower)):
        return None
    if _distance(upper.words, lower.words) > _ROW_GAP * size:
        return None
    gutters = _gutters(_covered(words := upper.words + lower.words, size))
    return _Section(words, gutters) if len(gutters) == max(len(upper.gutters), len(lower.gutters)) else None


class _MarginLine(NamedTuple):
    """A line near the top or the bottom of a page, which is a running line if a nearby page has it too."""

    words: list[Word]
    text: str
    distance: float
    """From the page's edge."""
    numbered: frozenset[tuple[str, int]]
    """For each number in it that may be the page's: the text around it, and its offset from the page's place."""

    def matches(self, other: "_MarginLine", num_pages_away: int) -> bool:
        """Two pages away, equal text is not enough: it may name the person that every second page is about."""
        is_same = bool(self.numbered & other.numbered) or (num_pages_away == 1 and self.text == other.text)
        return is_same and abs(other.distance - self.distance) < 4


def without_running_lines(pages: Iterable[Page]) -> Iterator[tuple[Page, list[str]]]:
    """Each page without its running header and footer, which would cut into every sentence that crosses a page.

    With it come the running lines that first appear on it, since they may name the subject of the pages that follow.
    """
    nothing: tuple[Page | None, list[_MarginLine]] = (None, [])
    window = deque([nothing] * 2 * _WINDOW, maxlen=2 * _WINDOW + 1)
    for entry in chain(((page, list(_margin_lines(page, at))) for at, page in enumerate(pages)), [nothing] * _WINDOW):
        window.append(entry)
        page, lines = window[_WINDOW]
        others = [(step, other) for step, (_, each) in enumerate(window, -_WINDOW) for other in each if step]
        if page is None:
            continue
        new = []
        for line in lines:
            if steps := [step for step, other in others if line.matches(other, abs(step))]:
                page.words = [word for word in page.words if word not in line.words]
                new += [line.text] if min(steps) > 0 and not is_page_number(line.text) else []
        yield page, new


def _margin_lines(page: Page, index: int) -> Iterator[_MarginLine]:
    reach, lines = _MARGIN * (page.bottom - page.top), lines_of(page.words)
    for edge, inward in ((page.top, lines), (page.bottom, lines[::-1])):
        near = [line for line in inward[:_MAX_RUNNING_LINES] if abs(line.base - edge) < reach]
        # Running lines stand apart from the page's text.
        while near and len(near) < len(inward) and abs(inward[len(near)].base - near[-1].base) < 1.8 * near[-1].size:
            near.pop()
        for line in near:
            if len(near) < len(inward) and len(line.pieces(2)) <= 3:
                yield _MarginLine(line.words, line.text, abs(line.base - edge), frozenset(_page_numbers(line, index)))


def _page_numbers(line: Line, index: int) -> Iterator[tuple[str, int]]:
    """A page's number stands alone, or beside a word such as "page". "Invoice 12" may count up with the pages too."""
    for match in _NUMBER.finditer(text := line.text):
        before, after, offset = text[: match.start()], text[match.end() :], int(match[0]) - index
        is_named = _BEFORE_PAGE_NUMBER.search(before) or re.match(r" ?(/|of )", after)
        is_alone = any(Line(piece).text.strip("-–—| ") == match[0] for piece in line.pieces(1))
        if is_alone or (is_named and abs(offset) < _MAX_OFFSET):
            yield f"{before}#{after}", offset
