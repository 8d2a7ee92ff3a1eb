"""From a table's lines to its rows: which lines are the wrapped ends of cells, and which columns a heading is over."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from kvpack.readers.pdf.words import Line, Word, join_lines
from kvpack.readers.writer import MOST_HEADING_ROWS, Cell, Table

_PROSE_CHARACTERS = 30  # A cell with a line this long may go on in the next line.
_OPEN_ENDING = re.compile(r"(?:[,&/-]|\b(?:and|or|of|for|to|in|on|from|with|the|by|at|und|der|für|de|des|et|du))$")
_YEAR = re.compile(r"\D{0,4}(?:19|20)\d\d(?:[-–/]\d{2,4})?\D{0,3}")
_THOUSANDS = re.compile(r"\D*\d{1,3} \d{3}(?!\d|,\d{3}).*")


@dataclass
class Entry:
    """A cell, as far as its lines are known."""

    last: int
    """Its last column."""
    lines: list[Line]

    @property
    def text(self) -> str:
        return join_lines([line.text for line in self.lines])

    @property
    def middle(self) -> float:
        return (self.lines[-1].left + self.lines[-1].right) / 2


Row = dict[int, Entry]  # By each cell's first column.


def is_figure(text: str) -> bool:
    """Whether the text has no more letters than digits. So a dash, which stands for zero, is a figure too."""
    return sum(map(str.isalpha, text)) <= sum(map(str.isdigit, text))


def are_two_figures(left: Word, right: Word, sizes: float = 0.33) -> bool:
    """Whether they stand further apart than the thousands of one number, or a figure and its share in brackets."""
    if right.left - left.right < sizes * right.size or not all(re.search(r"\d", each.text) for each in (left, right)):
        return False
    is_one = _THOUSANDS.fullmatch(f"{left.text} {right.text}") or right.text[0] == "("
    return is_figure(left.text) and is_figure(right.text) and (not is_one or right.left - left.right > right.size)


def goes_on(line: Line) -> bool:
    """Whether the line opens as the rest of a phrase does."""
    return re.match(r"\([^\W\d]{2}", text := line.text) is not None or (text[:1].islower() and text[1:2] not in ".)")


def _is_one_phrase(upper: Line, lower: Line) -> bool:
    return goes_on(lower) or _OPEN_ENDING.search(upper.text) is not None


def joined_rows(
    lines: Sequence[Row], are_later: Sequence[bool] | None, widths: Mapping[int, float] | None = None
) -> list[Row]:
    """are_later says whether the file has each line after all above it. widths are those of ruled columns."""
    rows: list[Row] = []
    for at, line in enumerate(lines):
        is_earlier = are_later is not None and not are_later[at]
        if rows and (_ends_row(line, rows[-1], is_earlier, widths) or _ends_label(line, rows[-1], len(rows))):
            for first, entry in line.items():
                rows[-1].setdefault(first, Entry(entry.last, [])).lines.extend(entry.lines)
        else:
            rows.append(line)
    return rows


def _ends_row(line: Row, above: Row, is_earlier: bool, widths: Mapping[int, float] | None) -> bool:
    """Whether a line holds only the wrapped ends of the cells above it, or cells that are centred beside them."""
    own = next(iter(line.values())).lines[0]
    last = max((each.lines[-1] for each in above.values()), key=attrgetter("base"))
    beside = [each for each in above.values() if each.lines[-1].base > last.base - 0.3 * last.size]
    if own.base - last.base < 0.8 * last.size and not any(above.get(column) in beside for column in line):
        if any(column in above and is_figure(entry.text) for column, entry in line.items()):
            return False
        return all(column in above or not any(at < column <= above[at].last for at in above) for column in line)
    if not above.keys() >= line.keys():
        return False
    # Between rules, a cell of words may end in a figure.
    if any(is_figure(own.text) and (not widths or is_figure(above[at].text)) for at, own in line.items()):
        return False
    pairs = [(column, above[column].lines[-1], entry.lines[0]) for column, entry in line.items()]
    if widths is not None:  # A line is full if the next line's first word would have had no room in it.
        are_full = [a.right - a.left + b.words[0].right - b.left + 1.3 * a.size > widths[at] for at, a, b in pairs]
        is_wrapped = any(full and _is_one_phrase(*pair[1:]) for full, pair in zip(are_full, pairs, strict=True))
        return is_wrapped or (len(line) < len(above) and (0 not in line or all(goes_on(b) for *_, b in pairs)))
    follows_prose = 0 not in line and all(len(upper.text) >= _PROSE_CHARACTERS for _, upper, _ in pairs)
    are_phrases = all(_is_one_phrase(upper, lower) for _, upper, lower in pairs)
    if len(line) < len(above):
        return is_earlier or follows_prose or are_phrases
    # A full line may be a row that the file has in columns, or one of a table in lower case.
    has_phrase = any(_is_one_phrase(upper, lower) for _, upper, lower in pairs)
    has_capitals = all(len(above[column].text) > 15 and above[column].text[0].isupper() for column in line)
    return (is_earlier and (has_phrase or len(line) == 1)) or (are_phrases and has_capitals)


def _ends_label(line: Row, above: Row, num_rows: int) -> bool:
    """Whether the line above has only the start of this one's label. Otherwise that heads a group of rows."""
    if list(above) != [0] or 0 not in line or num_rows < 2:
        return False
    upper, lower = above[0].lines[-1], line[0].lines[0]
    is_near = lower.base - upper.base < 1.8 * upper.size and above[0].last <= line[0].last and upper.text[-1] != ":"
    return is_near and _is_one_phrase(upper, lower)


def with_one_heading(rows: list[Row]) -> list[Row]:
    """The rows of a table without rules, with those of its heading made one. Each column gets all that is over it."""
    if len(rows) > 2 and len(rows[0]) <= 2 and any(_is_title(*each) for each in rows[0].items()):
        lines = [line for _, entry in sorted(rows[0].items()) for line in entry.lines]
        title = Entry(max(each.last for row in rows for each in row.values()), lines)
        return [{0: title}, *_join_heading_rows(rows[1:])]
    return _join_heading_rows(rows)


def _is_title(first: int, entry: Entry) -> bool:
    return entry.last - first >= 2 and len(entry.text) >= _PROSE_CHARACTERS


def _join_heading_rows(rows: list[Row]) -> list[Row]:
    count = 1
    while count < min(MOST_HEADING_ROWS, len(rows) - 1) and _is_more_heading(rows[count], rows[:count]):
        count += 1
    if count == 1:
        _move_headings_over_values(rows[0], rows[1:])
        return rows
    edges: dict[int, tuple[float, float]] = {}
    for column, entry in (each for row in rows[count - 1 :] for each in row.items() if each[0] == each[1].last):
        left, right = edges.get(column, (1e9, -1e9))
        edges[column] = min(left, entry.lines[0].left), max(right, entry.lines[0].right)
    heading: Row = {}
    for at, row in enumerate(rows[:count]):
        own = _spread(row, rows[at + 1], edges) if at < count - 1 else row
        for first, entry in own.items():
            columns = range(first, entry.last + 1)  # A heading that stands in a gutter has made that a column.
            for column in [each for each in columns if each in edges] or columns:
                heading.setdefault(column, Entry(column, [])).lines.extend(entry.lines)
    _move_headings_over_values(heading, rows[count:])
    return [heading, *rows[count:]]


def _is_more_heading(row: Row, above: list[Row]) -> bool:
    texts = [entry.text for column, entry in row.items() if column]
    numbered = [text for text in texts if re.search(r"\d", text) and not _YEAR.fullmatch(text)]
    if not texts or any(map(is_figure, numbered)) or (0 in row and 2 * len(numbered) > len(texts)):
        return False
    is_named = any(0 in each for each in above)
    has_groups = len(above[-1]) < len(row) or all(goes_on(entry.lines[0]) for entry in row.values())
    is_grouped = has_groups and (not is_named or len(set(texts)) < len(texts) or goes_on(row[min(row)].lines[0]))
    is_rest = 0 not in row and (len(row) > 1 or not is_named or goes_on(row[min(row)].lines[0]))
    return is_rest or (is_grouped and (not is_named or len(above[-1]) < len(row)))


def _spread(upper: Row, lower: Row, edges: Mapping[int, tuple[float, float]]) -> Row:
    """The upper headings, each over the columns that it is centred on, or over one of the groups that repeat."""
    headings = [(first, entry) for first, entry in sorted(upper.items()) if first]
    below = [(first, entry) for first, entry in sorted(lower.items()) if first]
    own, names = {0: upper[0]} if 0 in upper else {}, [entry.text for _, entry in below]
    for size in range(2, len(names) // 2 + 1):
        for start in range(len(names) - size * len(headings) + 1) if len(headings) > 1 else ():
            groups = [below[start + size * at : start + size * (at + 1)] for at in range(len(headings))]
            pairs = list(zip(groups, headings, strict=True))
            is_over = all(group[0][0] <= entry.last and first <= group[-1][1].last for group, (first, entry) in pairs)
            if is_over and names[start : start + size] * len(headings) == names[start : start + size * len(headings)]:
                return own | {group[0][0]: Entry(group[-1][1].last, entry.lines) for group, (_, entry) in pairs}
    bounds = [0, *(first for first, _ in headings[1:]), max(edges, default=0) + 1]
    done = 0
    for (first, entry), end in zip(headings, bounds[1:], strict=False):
        line, columns = entry.lines[-1], [column for column in sorted(edges) if done < column < end]
        spans = [(a, b) for a in columns[-40:] for b in columns[-40:] if a <= entry.last and a <= b >= first]
        errors = {(a, b): abs((edges[a][0] + edges[b][1]) / 2 - entry.middle) / line.size for a, b in spans}
        centred = [span for span in spans if errors[span] < 1.5] or sorted(spans, key=errors.__getitem__)[:1]
        left, right = edges.get(first, (1e9, -1e9))
        if centred and not (first == entry.last and left - line.size <= line.left and line.right <= right + line.size):
            first, last = max(centred, key=lambda span: (span[1] - span[0], -errors[span]))
            entry = Entry(last, entry.lines)
        own[first], done = entry, entry.last
    return own


def _move_headings_over_values(header: Row, body: list[Row]) -> None:
    """A heading at one side of a wide column and its numbers at the other side were taken for two columns."""
    filled = {column for row in body for column in row}
    headed = {column for first, entry in header.items() for column in range(first, entry.last + 1)}
    for column in sorted(header.keys() - filled):
        beside = next((each for each in (column + 1, column - 1) if each in filled - headed and each > 0), None)
        if beside is not None and header[column].last == column:
            header[beside] = Entry(beside, header.pop(column).lines)
            headed.add(beside)


def as_table(rows: list[Row]) -> Table:
    return [list(_cells(row)) for row in rows]


def _cells(row: Row) -> Iterator[Cell]:
    firsts, end = sorted(row), 0
    for first, following in pairwise([*firsts, 10**6]):
        if first > end:
            yield Cell("", first - end)
        end = min(row[first].last + 1, following)
        yield Cell(row[first].text, end - first)
