"""Spreadsheets in any format: how a number is shown, how a sheet's cells form tables, and CSV."""

import csv
import datetime
import functools
import io
import re
from collections.abc import Iterable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import groupby
from typing import NamedTuple

from kvpack.errors import DocumentError
from kvpack.readers.notation import plain
from kvpack.readers.writer import CELL_COST, Cell, Report, Writer

HIDDEN_SHEETS = "hidden sheets"
HIDDEN_CELLS = "hidden rows or columns in sheets"
MAX_COLUMNS = 16_384

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\W{0,3}\d[\d\W]*")
_YEAR = re.compile(r"(19|20)\d\d")
# In a number format: quoted text, an escaped character, a currency, a colour, padding, digits, or any other character.
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*\]|\[[^]]*\]|[_*].|((?i:general)|[#0?,.]+(?:[Ee][-+]0+)?)|(.)')
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


class Sheet:
    """The cells that have text. Rows and columns are counted from 0."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self._report = name, report
        self.merged: list[tuple[int, int, int, int]] = []  # Each area's first row and column, and its last.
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
        widths = self._repeat_merged()
        for table in self._tables():
            num_titles = _count_titles([self._rows[row] for row in table])
            cells = [self._cells(row, widths) for row in table[num_titles:]]
            for row in table[:num_titles]:
                out.paragraph(" ".join(self._rows[row].values()))
            for row in table:
                del self._rows[row]
            out.table(cells)

    def _repeat_merged(self) -> dict[tuple[int, int], int]:
        """Repeat each merged cell in those of its rows that have other text. Returns these cells' widths."""
        widths, last_row = {}, max(self._rows)
        for top, left, bottom, right in self.merged:
            if text := self._rows.get(top, {}).get(left):
                self._report.count(max(0, min(bottom, last_row) - top))
                for row in filter(self._rows.__contains__, range(top, min(bottom, last_row) + 1)):
                    self._report.count(len(text) * (row > top))
                    self._rows[row][left], widths[row, left] = text, right - left + 1
        return widths

    def _cells(self, row: int, widths: dict[tuple[int, int], int]) -> list[Cell]:
        cells, end = [], 0
        above = self._rows.get(row - 1, {})
        for column, text in sorted(self._rows[row].items()):
            if column > end:
                cells.append(Cell("", column - end))
            if column >= end:
                # The writer recognises a heading of two rows by a blank first cell in the second row.
                is_repeated = column == 0 and (row, 0) in widths and above.get(0) == text
                is_heading = is_repeated and any(widths.get((row - 1, each), 1) > 1 for each in above)
                cells.append(Cell("" if is_heading else text, widths.get((row, column), 1)))
                end = column + cells[-1].num_columns
        return cells

    def _tables(self) -> list[list[int]]:
        """The rows of each table. A blank row ends a table, unless more numbers follow in the same columns."""
        tables: list[list[int]] = []
        columns: set[int] = set()
        for block in self._blocks():
            rows = [self._rows[row] for row in block]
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
        """The runs of rows between blank ones. A hidden row does not count as blank."""
        filled = sorted(self._rows.keys() | self._hidden_rows)
        for _, run in groupby(enumerate(filled), lambda each: each[1] - each[0]):
            if block := [row for _, row in run if row in self._rows]:
                yield block


def _count_titles(rows: list[dict[int, str]]) -> int:
    """How many rows of one cell stand above the table. A cell that heads a later column is no title."""
    left = min(min(row) for row in rows)
    if all(len(row) == 1 for row in rows):
        return len(rows)
    return next(at for at, row in enumerate(rows) if len(row) > 1 or min(row) > left + 1)


def read_csv(data: bytes, out: Writer, delimiter: str | None = None) -> None:
    text, sheet = out.report.decode(data), Sheet("", out.report)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        text, delimiter = text[declared.end() :], declared[1]
    try:
        delimiter = delimiter or max(_DELIMITERS, key=lambda each: _regularity(text[:50_000], each))
        row = 0
        for record in _records(f"{text}\n\n", delimiter):
            for column, field in enumerate(record):
                sheet.put(row, column, field)
            row += any(record)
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
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _regularity(sample: str, delimiter: str) -> tuple[float, bool]:
    """The share of the rows that have the usual number of fields, if that is over one. A comma loses a tie.

    csv.Sniffer is not used: it takes letters for delimiters, and the decimal commas of a file with semicolons.
    """
    counts = [len(record) for record in _records(sample, delimiter) if record] or [1]
    usual = max(set(counts), key=counts.count)
    return (counts.count(usual) / len(counts) if usual > 1 else 0.0), delimiter != ","


def shown_number(stored: str | float, code: str, *, is_1904: bool = False) -> str:
    """A number as Excel shows it in the format of this code: 0.15 as 15%. An unknown format gives the bare number.

    Dates are always in ISO 8601, since 03/04 could be in March or in April.
    """
    try:
        number = Decimal(f"{float(stored):.15g}")
        if kind := _time_kind(code):
            return _shown_time(float(number), kind, is_1904)
        return _shown_decimal(number, _sections(code))
    except (ValueError, ArithmeticError):
        return str(stored)


def iso_date(moment: str) -> str:
    return moment.replace("T", " ").removesuffix(" 00:00:00").removesuffix(":00")


@functools.lru_cache(1024)
def _time_kind(code: str) -> str | None:
    """Whether a format shows a "duration", a "date" or a "time" of day, or none of them."""
    first = re.sub(r'"[^"]*"|[\\_].', "", code.lower()).partition(";")[0]  # Without literal text.
    if re.search(r"\[(hh?|mm?|ss?)\]", first):
        return "duration"
    letters = re.sub(r"\[[^]]*\]", "", first)
    return "date" if re.search("[yd]|mmm", letters) else "time" if re.search("[hms]", letters) else None


def _shown_time(days: float, kind: str, is_1904: bool) -> str:
    seconds = round(days * 86400)
    if kind != "date":
        minutes, rest = divmod(abs(seconds) if kind == "duration" else seconds % 86400, 60)
        return f"{'-' * (seconds < 0)}{minutes // 60:02}:{minutes % 60:02}" + (f":{rest:02}" if rest else "")
    # Excel counts a 29 February in 1900, so the days before that are counted from one day later.
    epoch = datetime.datetime(1904, 1, 1) if is_1904 else datetime.datetime(1899, 12, 31 if days < 60 else 30)
    return iso_date(str(epoch + datetime.timedelta(seconds=seconds)))


class _Section(NamedTuple):
    """A number format has up to three: for positive numbers, for negative ones, and for zero."""

    before: str
    digits: str
    after: str
    is_percent: bool


@functools.lru_cache(1024)
def _sections(code: str) -> list[_Section | None]:
    """None stands for a section that is not understood: one with a condition, or with several groups of digits."""
    sections: list[_Section | None] = []
    texts, digits, is_percent = [""], list[str](), False
    for quoted, escaped, currency, number, other in _TOKEN.findall(code[:255] + ";"):
        if other == ";":
            section = _Section(texts[0], "".join(digits), "".join(texts[1:]), is_percent)
            sections.append(None if len(digits) > 1 or re.search(r"\[[<>=]", code) else section)
            texts, digits, is_percent = [""], [], False
        elif number or other == "@":
            digits.append(number or "General")
            texts.append("")
        else:
            texts[-1] += quoted + escaped + currency + other
            is_percent |= other == "%"
    return sections


def _shown_decimal(number: Decimal, sections: list[_Section | None]) -> str:
    index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    if (section := sections[index]) is None:
        return f"{number:f}"
    before, digits, after, is_percent = section
    size = abs(number).scaleb(2 if is_percent else 0)
    whole, _, decimals = digits.rstrip(",").partition(".")
    if "e" in digits.lower():  # General, or scientific.
        text = f"{size:f}" if not size or abs(size.adjusted()) < 15 else f"{size:E}"
    elif not digits.strip("?"):
        text = ""
    else:
        size = size.scaleb(-3 * (len(digits) - len(digits.rstrip(","))))  # A comma at the end counts in thousands.
        text = f"{size.quantize(Decimal(1).scaleb(-len(decimals)), context=_ROUNDING):{',' if ',' in whole else ''}f}"
        left, _, right = text.partition(".")
        right = right.rstrip("0").ljust(decimals.count("0"), "0")
        text = left.zfill(whole.count("0")) + (f".{right}" if right else "")
    # A negative number that only its colour marks gets a sign too.
    sign = "-" if number < 0 and text and not set("-(−") & set(before + after if index else "") else ""
    return (sign + before + text + after).strip()
