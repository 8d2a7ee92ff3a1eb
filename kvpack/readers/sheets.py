"""Spreadsheets in any format: how a sheet's cells form tables, and CSV."""

import csv
import functools
import io
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise

from kvpack.errors import DocumentError
from kvpack.readers.notation import plain
from kvpack.readers.writer import CELL_COST, MOST_HEADING_ROWS, Cell, Report, Writer

HIDDEN_SHEETS = "hidden sheets"
HIDDEN_CELLS = "hidden rows or columns in sheets"
MAX_COLUMNS = 16_384

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For a file of one column, since csv needs some character.
_NUMBER = re.compile(r"\W{0,3}\d[\d\W]*")
_YEAR = re.compile(r"(19|20)\d\d")
_DECIMAL = re.compile(r"[^,]*\d,\d{1,2}(?!\d)[^,]*|\D*\d{1,3}(,\d{3})+[^,]*")
_LONE_QUOTE = re.compile(r'(?m)(?:^|\t)"\t|\t"$')
_QUOTED_TABS = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n][^\t\n]*+|)(?:[\t\n]|\Z))*+')
_MAX_SIDES = 200  # Tables side by side are looked for among this many columns.
_LONGEST_COINCIDENCE = 10  # Two separate tables that are longer than this seldom fill exactly the same rows.

_Rows = dict[int, dict[int, str]]  # Each row's texts by their columns, from the top down.


class Sheet:
    """The cells that have text. Rows and columns are counted from 0."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self._report = name, report
        self.merged: list[tuple[int, int, int, int]] = []  # Each area's first row and column, and its last.
        self._rows: _Rows = {}
        self._widths: dict[tuple[int, int], int] = {}  # Of the merged cells.
        self._hidden_rows, self._hidden_columns, self._plain_rows = set[int](), set[int](), set[int]()

    def put(self, row: int, column: int, text: str, *, is_hidden: bool = False, is_bold: bool = False) -> None:
        if not (text := " ".join(plain(text).split())):
            return
        if is_hidden:
            self._report.left_out(HIDDEN_CELLS, self.name)
            self._hidden_rows.add(row)
            self._hidden_columns.add(column)
        else:
            self._report.count(len(text) + CELL_COST)
            self._rows.setdefault(row, {})[column] = text
            if not is_bold:
                self._plain_rows.add(row)

    def write(self, out: Writer) -> None:
        if not self._rows:
            return
        out.paragraph(self.name, heading=1)
        self._repeat_merged()
        for rows in self._tables():
            for table in self._side_by_side({row: self._rows.pop(row) for row in rows}):
                for row in list(table)[: self._count_labels(table)]:
                    texts = [text for _, text in sorted(table.pop(row).items())]
                    out.paragraph(f"{texts[0].rstrip(':')}: {texts[1]}" if len(texts) == 2 else " ".join(texts))
                self._stretch_upper_heading(table)
                cells = [self._cells(table, row) for row in table]
                table.clear()
                out.table(cells)

    def _repeat_merged(self) -> None:
        """Repeat each merged cell in those of its rows that have other text."""
        last_row = max(self._rows)
        for top, left, bottom, right in self.merged:
            if text := self._rows.get(top, {}).get(left):
                self._report.count(max(0, min(bottom, last_row) - top))
                for row in filter(self._rows.__contains__, range(top, min(bottom, last_row) + 1)):
                    self._report.count(len(text) * (row > top))
                    self._rows[row][left], self._widths[row, left] = text, right - left + 1

    def _cells(self, table: _Rows, row: int) -> list[Cell]:
        cells, end, above, widths = [], 0, table.get(row - 1, {}), self._widths
        is_in_heading = row - next(iter(table)) < MOST_HEADING_ROWS
        for column, text in sorted(table[row].items()):
            if column > end:
                cells.append(Cell("", column - end))
            if column >= end:
                # The writer recognises a heading's lower rows by a blank first cell.
                is_repeated = is_in_heading and not end and (row, column) in widths and above.get(column) == text
                is_heading = is_repeated and any(widths.get((row - 1, each), 1) > 1 for each in above if each > column)
                cells.append(Cell("" if is_heading else text, widths.get((row, column), 1)))
                end = column + cells[-1].num_columns
        return cells

    def _tables(self) -> list[list[int]]:
        """The rows of each table. A blank row may end a table, or only a group of its rows."""
        tables: list[list[int]] = []
        columns, heading = set[int](), 0
        for block in self._blocks():
            first = next((row for row in block[:3] if len(self._rows[row]) > 1), block[0])
            if not (columns.issuperset(self._rows[first]) and self._goes_on(tables[-1], heading, first)):
                tables.append([])
                columns, heading = set(), max(block[:12], key=lambda row: len(self._rows[row]))
            tables[-1] += block
            columns.update(*(self._rows[row] for row in block))
        return tables

    def _goes_on(self, table: list[int], heading: int, row: int) -> bool:
        """Whether this row, after blank ones, is more of the table and not the heading of another."""
        own, last, names = self._rows[row], self._rows[table[-1]], self._rows[heading]
        if not _is_heading(own):
            return True
        if len(own) < 2 or own == names:
            return False
        if heading not in self._plain_rows:
            return row in self._plain_rows
        if heading == table[-1]:  # A heading may stand apart from its rows.
            return own.keys() == names.keys() and row == heading + 2
        had_numbers = any(_NUMBER.fullmatch(last.get(column, "")) for column in own)
        is_alike = any(self._rows[each].get(at) == own[at] for each in table[-20:] if each > heading for at in own)
        return not had_numbers and (is_alike or (row == table[-1] + 2 and own.keys() == names.keys()))

    def _blocks(self) -> Iterator[list[int]]:
        """The runs of rows between blank ones. A hidden row does not count as blank."""
        filled = sorted(self._rows.keys() | self._hidden_rows)
        for _, run in groupby(enumerate(filled), lambda each: each[1] - each[0]):
            if block := [row for _, row in run if row in self._rows]:
                yield block

    def _side_by_side(self, table: _Rows) -> Iterator[_Rows]:
        """Cut at each blank column that has a table with its own names to its right. Other blank ones are spacing."""
        columns = sorted(set[int]().union(*table.values()))
        wide = (row for row, own in table.items() if len(own) > 1) if self._widths else ()
        ends = {at + self._widths.get((row, at), 1) - 1: at for row in wide for at in table[row]}
        start = 0
        for at, (last, first) in list(enumerate(pairwise(columns), 1))[:_MAX_SIDES]:
            is_blank = first > last + 1 and last + 1 not in self._hidden_columns
            if not is_blank or at - start < 2 or columns[at + 1 : at + 2] != [first + 1]:
                continue
            left, right = _only(table, columns[start], last), _only(table, first, columns[-1])
            names = [own[first] for own in right.values() if first in own]
            has_names = len(names) > 1 and 2 * sum(not _NUMBER.fullmatch(name) for name in names[1:]) >= len(names)
            is_one_list = len(left) > _LONGEST_COINCIDENCE and left.keys() == right.keys()
            has_names &= any(len(own) > 1 and _is_heading(own) for own in islice(right.values(), 3))
            if has_names and not is_one_list and not any(begin <= last < end for end, begin in ends.items()):
                yield left
                start = at
        yield _only(table, columns[start], columns[-1]) if start else table

    def _count_labels(self, table: _Rows) -> int:
        """How many rows stand above the heading: titles, and labels with their values."""
        if all(len(own) == 1 for own in table.values()):
            return len(table)
        top, left = list(islice(table.items(), 30)), min(map(min, table.values()))
        # A cell that heads a later column is no title.
        titles = next((at for at, (_, own) in enumerate(top) if len(own) > 1 or min(own) > left + 1), 0)
        count = next((at for at, (_, own) in enumerate(top) if not _is_labels(own, left)), 0)
        (row, names), body = top[count], [len(own) for _, own in top[count + 1 :]]
        is_upper = (row, left) in self._widths and table.get(row - 1, {}).get(left) == names.get(left)
        is_heading = _is_heading(names) and left in names and not is_upper and 2 * sum(n > 2 for n in body) > len(body)
        return max(titles, count if is_heading else 0)

    def _stretch_upper_heading(self, table: _Rows) -> None:
        """Where names come again in the second row, each cell of the first stands over a group of them."""
        if len(table) > 2:
            (row, upper), (_, lower) = islice(table.items(), 2)
            repeats = len(set(lower.values())) < len(lower) - 1 and _is_heading(lower)
            if repeats and len(upper) < len(lower) and min(upper) > min(lower):
                for start, end in pairwise([*sorted(upper), max(lower) + 1]):
                    self._widths.setdefault((row, start), max(1, end - start))


def _only(table: _Rows, first: int, last: int) -> _Rows:
    cut = ((row, {at: text for at, text in own.items() if first <= at <= last}) for row, own in table.items())
    return {row: own for row, own in cut if own}


def _is_heading(row: dict[int, str]) -> bool:
    numbers = [text for text in row.values() if _NUMBER.fullmatch(text)]
    return not numbers or (len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers)))


def _is_labels(row: dict[int, str], left: int) -> bool:
    """Whether the row is a title, a label with its value, or several that end in colons."""
    texts = [text for _, text in sorted(row.items())]
    return (len(row) <= 2 and min(row) == left) or all(text.endswith(":") for text in texts[::2])


def read_csv(data: bytes, out: Writer, delimiter: str | None = None) -> None:
    text, sheet = out.report.decode(data), Sheet("", out.report)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        text, delimiter = text[declared.end() :], declared[1]
    try:
        delimiter = delimiter or _delimiter_of(text[:50_000])
        if not re.search(r"[^\n]\n[^\n]", text):  # Some programs end every line twice.
            text = text.replace("\n\n", "\n")
        row, width, gap = 0, 0, 0
        for record in _records(f"{text}\n\n", delimiter):
            if record:  # After an empty line, a row as wide as the last that has blank cells is no title.
                row += 1 + gap * (len(record) != width or all(record))
            width, gap = len(record) or width, 0 if record else gap + 1
            for column, field in enumerate(record):
                sheet.put(row, column, field)
        if record:  # An open quote has swallowed the blank line that was appended.
            raise csv.Error
    except csv.Error as error:
        raise DocumentError(
            f"{out.report.label} has a quote that is never closed, or a field of over 131,072 characters. Mend it, or "
            "name the file .txt to have it read as it is."
        ) from error
    sheet.write(out)


read_tsv = functools.partial(read_csv, delimiter="\t")


def _records(text: str, delimiter: str) -> Iterable[list[str]]:
    """Many programs write tab-separated values as they are. A quote is then a ditto mark, or part of the text."""
    if delimiter == "\t" and '"' in text and (_LONE_QUOTE.search(text) or _QUOTED_TABS.fullmatch(text) is None):
        return csv.reader(io.StringIO(text), delimiter=delimiter, quoting=csv.QUOTE_NONE)
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _delimiter_of(sample: str) -> str:
    """A file of one column has none, and the commas of its numbers and sentences are not quoted."""
    best = max(_DELIMITERS, key=lambda each: _regularity(sample, each))
    first, *others = sample.strip().split("\n")
    is_prose = all(line.count(",") == line.count(", ") or _DECIMAL.fullmatch(line) for line in others[:-1] or others)
    has_few = _regularity(sample, ",")[0] < 0.6 or all(line.count(",") <= 2 for line in others)
    return _NO_DELIMITER if best == "," and "," not in first and is_prose and has_few else best


def _regularity(sample: str, delimiter: str) -> tuple[float, bool]:
    """The share of the rows that have the usual number of fields, if that is over one. A comma loses a tie.

    csv.Sniffer is not used: it takes letters for delimiters, and the decimal commas of a file with semicolons.
    """
    counts = [len(record) for record in _records(sample, delimiter) if record] or [1]
    usual = max(set(counts), key=counts.count)
    return (counts.count(usual) / len(counts) if usual > 1 else 0.0), delimiter != ","
