"""A sheet's cells as tables, whichever format they come from, and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

from kvpack.errors import DocumentError
from kvpack.readers.grids import CELL_COST, Cell
from kvpack.readers.report import Report
from kvpack.readers.symbols import plain
from kvpack.readers.writer import Writer

HIDDEN_SHEETS = "hidden sheets"
HIDDEN_CELLS = "hidden rows or columns in sheets"

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\W{0,3}\d[\d\W]*")
_YEAR = re.compile(r"(19|20)\d\d")

Area = tuple[int, int, int, int]  # The first row and column, and the last.


class Sheet:
    """The cells that have text. Rows and columns are counted from 0."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self._report = name, report
        self.merged: list[Area] = []
        self._rows: dict[int, dict[int, str]] = {}
        self._hidden_rows: set[int] = set()

    def put(self, row: int, column: int, text: str, *, is_hidden: bool = False) -> None:
        if not (text := " ".join(plain(text).split())):
            return
        if is_hidden:
            self._report.left_out(HIDDEN_CELLS, self.name)
            self._hidden_rows.add(row)
        else:
            self._report.count(len(text) + CELL_COST)
            self._rows.setdefault(row, {})[column] = text

    def write(self, out: Writer) -> None:
        if not self._rows:
            return
        out.paragraph(self.name, heading=1)
        widths = self._spread_merged()
        for numbers in self._tables():
            rows = [self._cells(number, widths) for number in numbers]
            num_titles = _count_titles([self._rows[number] for number in numbers])
            for number in numbers[:num_titles]:
                out.paragraph(" ".join(self._rows[number].values()))
            for number in numbers:
                del self._rows[number]
            out.table(rows[num_titles:])

    def _spread_merged(self) -> dict[tuple[int, int], int]:
        """Repeat a merged cell in each row of it that has other text. Gives the width of those that are wide."""
        widths, last_row = {}, max(self._rows)
        for top, left, bottom, right in self.merged:
            if text := self._rows.get(top, {}).get(left):
                self._report.count(max(0, min(bottom, last_row) - top))
                for row in filter(self._rows.__contains__, range(top, min(bottom, last_row) + 1)):
                    self._report.count(len(text) * (row > top))
                    self._rows[row][left], widths[row, left] = text, right - left + 1
        return widths

    def _cells(self, number: int, widths: dict[tuple[int, int], int]) -> list[Cell]:
        cells, done = [], 0
        above = self._rows.get(number - 1, {})
        for column, text in sorted(self._rows[number].items()):
            if column > done:
                cells.append(Cell("", column - done))
            if column >= done:
                # The first cell of a heading of two rows stays blank in the second, which marks it as one.
                is_repeated = column == done == 0 and (number, 0) in widths and above.get(0) == text
                is_heading = is_repeated and any(widths.get((number - 1, own), 1) > 1 for own in above)
                cells.append(Cell("" if is_heading else text, widths.get((number, column), 1)))
                done = column + cells[-1].num_columns
        return cells

    def _tables(self) -> list[list[int]]:
        """The rows of each table. A blank row ends one, unless more of its numbers follow."""
        tables: list[list[int]] = []
        columns: set[int] = set()
        for block in self._blocks():
            rows = [self._rows[number] for number in block]
            first = next((row for row in rows[:3] if len(row) > 1), rows[0])
            numbers = [text for text in first.values() if _NUMBER.fullmatch(text)]
            is_heading = not numbers or (len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers)))
            if is_heading or not columns.issuperset(first):
                tables.append([])
                columns = set()
            tables[-1] += block
            columns.update(*rows)
        return tables

    def _blocks(self) -> Iterator[list[int]]:
        block: list[int] = []
        for number in sorted(self._rows.keys() | self._hidden_rows):
            if block and number > block[-1] + 1:
                yield from filter(None, [[each for each in block if each in self._rows]])
                block = []
            block.append(number)
        yield from filter(None, [[each for each in block if each in self._rows]])


def _count_titles(rows: list[dict[int, str]]) -> int:
    """How many rows of one cell stand above the table. One that heads a later column is no title."""
    left = min(min(row) for row in rows)
    is_list = all(len(row) == 1 for row in rows)
    return next((at for at, row in enumerate(rows) if not is_list and (len(row) > 1 or min(row) > left + 1)), len(rows))


def read_csv(text: str, out: Writer, delimiter: str | None = None) -> None:
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        text, delimiter = text[declared.end() :], declared[1]
    sheet = Sheet("", out.report)
    try:
        delimiter = delimiter or max(_DELIMITERS, key=lambda each: _regularity(text[:50_000], each))
        row = 0
        for texts in _records(f"{text}\n\n", delimiter):
            for column, own in enumerate(texts):
                sheet.put(row, column, own)
            row += any(texts)
        if texts:  # An open quote has swallowed the blank line.
            raise csv.Error
    except csv.Error as error:
        raise DocumentError(
            f"{out.report.label} has a quote that is never closed, or a field of over 131,072 characters. Mend it, or "
            "name the file .txt to have it read as it is."
        ) from error
    sheet.write(out)


def _records(text: str, delimiter: str) -> Iterable[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _regularity(sample: str, delimiter: str) -> tuple[float, bool]:
    """The share of the rows that have the usual number of fields, where that is over one.

    csv.Sniffer takes letters for delimiters, and the decimal commas of a file with semicolons.
    """
    counts = [len(record) for record in _records(sample, delimiter) if record] or [1]
    usual = max(set(counts), key=counts.count)
    return (counts.count(usual) / len(counts) if usual > 1 else 0.0), delimiter != ","
