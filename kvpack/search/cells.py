"""Find the one cell of a table that a question names by its row and its column."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kvpack.documents.tables import Tables
from kvpack.search.words import words_of

_LEAST_COVERAGE = 0.6  # The share of a row's label that the question must have.
_ROW, _CELL = re.compile(r"[^\n]*\|[^\n]*"), re.compile(r"(?<=\|)[^|\n]*(?=\|)")
_ASIDE = re.compile(r"\([^()]*\)")


class Cell(NamedTuple):
    span: tuple[int, int]
    row: tuple[int, int]


def find_cell(text: str, question: str) -> Cell | None:
    """None unless one row and one of its columns match better than all others."""
    ranked = sorted(_candidates(text, set(words_of(question))), key=lambda each: -each[0]) if "|" in text else []
    return ranked[0][1] if ranked and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]) else None


def _candidates(text: str, asked: set[str]) -> Iterator[tuple[float, Cell]]:
    for table in Tables(text).all:
        columns: dict[int, set[str]] = {}
        is_header = True
        for row in _ROW.finditer(text, table.start, table.end):
            cells = list(_CELL.finditer(text, *row.span()))
            # A header can go on below its rule, in rows that have no label or only a remark such as "(in millions)".
            is_header &= row.start() < table.first_row or not (cells and _ASIDE.sub("", cells[0][0]).strip())
            if is_header:
                for at, cell in enumerate(cells):
                    columns.setdefault(at, set()).update(words_of(cell[0]))
                continue
            labels = [set(words_of(_ASIDE.sub("", cell[0]))) for cell in cells]
            named = [at for at, own in enumerate(labels) if own and len(own & asked) >= _LEAST_COVERAGE * len(own)]
            found = set().union(*(labels[at] for at in named))
            # The header of the column that names the row is no clue to the column that is wanted.
            rest = asked - found - set().union(*(columns.get(at, set()) for at in named))
            for at, cell in enumerate(cells if named else ()):
                if at not in named and (own := cell[0].strip()) and (shared := columns.get(at, set()) & rest):
                    score = len(found & asked) - 0.5 * len(found - asked) + len(shared) - 0.01 * len(columns[at])
                    start = cell.start() + cell[0].index(own)
                    yield score, Cell((start, start + len(own)), row.span())
