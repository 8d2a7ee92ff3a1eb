"""Cells that may span rows and columns, as a Markdown table in which every value stands under its heading."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kvpack.readers.report import Report

_LONGEST_REPEATED = 120  # A merged cell is written in each place that it covers, unless it is longer than this.
_LONGEST_VALUE = 24
_DITTO = "(same)"
CELL_COST = 3  # The characters between two cells.


class Cell(NamedTuple):
    text: str
    num_columns: int = 1
    num_rows: int = 1
    blocks: Sequence[Any] = ()
    """The writer's blocks, if the cell holds more than one plain paragraph."""


Row = Sequence[Cell]
BLANK = Cell("")


def render(rows: Sequence[Row], report: Report) -> tuple[list[str], str]:
    """The lines that stand above the table, such as a title across all its columns, and the table.

    Rows and columns without text are left out. As in HTML, a row has no cell where one from above covers it.
    """
    starts = sorted({start for row in _placed(rows, report) for start, cell, _ in row if cell.text})
    titles: list[str] = []
    lines: list[str] = []
    upper: list[str] = []  # The first row, while it may be the upper half of a heading of two rows.
    for placed in _placed(rows, report):
        if not (filled := [each for each in placed if each[1].text]):
            continue
        spans = [range(bisect_left(starts, at), bisect_left(starts, at + cell.num_columns)) for at, cell, _ in filled]
        is_banner = len(filled) == 1 and len(spans[0]) == len(starts)
        if is_banner and not lines:
            titles += [] if filled[0][2] else [filled[0][1].text]
            continue
        texts = [""] * len(starts)
        for (_, cell, is_continued), span in zip(filled, spans, strict=True):
            again = cell.text if len(cell.text) <= _LONGEST_REPEATED else _DITTO
            # Beside itself, only a heading or a short value is repeated.
            beside = again if not is_banner and (not lines or len(cell.text) <= _LONGEST_VALUE) else ""
            texts[span.start : span.stop] = [again if is_continued else cell.text] + [beside] * (len(span) - 1)
        report.count(max(0, sum(map(len, texts)) - sum(len(cell.text) for _, cell, again in filled if not again)))
        report.count(CELL_COST * max(0, len(starts) - len(placed)))
        if upper and (not texts[0] or any(is_continued for *_, is_continued in filled) or not upper[0]):
            lines[0] = _line(" ".join(dict.fromkeys(filter(None, pair))) for pair in zip(upper, texts, strict=True))
        else:
            lines.append(_line(texts))
        upper = texts if len(lines) == 1 and not upper and max(map(len, spans)) > 1 else []
    if lines:
        lines.insert(1, _line(["---"] * len(starts)))
    return titles, "\n".join(lines)


def flatten(table: str) -> str:
    """A table on one line, to stand in another's cell."""
    header, _, *rows = table.split("\n")
    return "; ".join(", ".join(cell or "-" for cell in _cells(line)) for line in (header, *rows))


def _cells(line: str) -> list[str]:
    return [cell.replace("\\|", "|") for cell in line[2:-2].split(" | ")]


def _line(texts: Iterable[str]) -> str:
    return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |"


def _placed(rows: Sequence[Row], report: Report) -> Iterator[list[tuple[int, Cell, bool]]]:
    """Each row's cells with their first columns, and whether each is continued from the row above."""
    hanging: list[tuple[int, Cell, int]] = []  # With the last row that each covers.
    for number, row in enumerate(rows):
        above = sorted((each for each in hanging if each[2] >= number), key=lambda each: -each[0])
        report.count(len(above))
        hanging, placed, column = above.copy(), [], 0
        for cell in row:
            while above and above[-1][0] <= column:
                start, earlier, _ = above.pop()
                placed.append((start, earlier, True))
                column = max(column, start + earlier.num_columns)
            placed.append((column, cell, False))
            if cell.num_rows > 1:
                hanging.append((column, cell, number + cell.num_rows - 1))
            column += cell.num_columns
        yield placed + [(start, earlier, True) for start, earlier, _ in reversed(above)]
