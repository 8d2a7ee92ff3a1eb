"""Running headers, footers and page numbers, which would otherwise cut into every sentence that crosses a page."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from kvpack.readers.pdf.pages import Page
from kvpack.readers.pdf.words import Row, rows_of
from kvpack.readers.symbols import is_page_number

_MARGIN = 0.14  # As a share of the page's height.
_MAX_ROWS = 3
_MAX_OFFSET = 1000  # Between a page's printed number and its place in the file.
_WINDOW = 2  # The left and the right pages of a book have different headers.


class _Line(NamedTuple):
    row: Row
    text: str
    keys: frozenset[tuple[str, int | None]]
    """Its text, and its text around each number together with that number's offset from the page's."""
    height: float


def without_margins(pages: Iterable[Page]) -> Iterator[tuple[Page, list[str]]]:
    """Each page, and the running lines that appear on it for the first time. They may name the pages' subject."""
    window: list[tuple[Page, list[_Line]] | None] = [None] * (2 * _WINDOW)
    lined = ((page, _lines(page, number)) for number, page in enumerate(pages))
    for entry in chain(lined, [None] * _WINDOW):
        window = [*window[-2 * _WINDOW :], entry]
        if (middle := window[_WINDOW]) is None:
            continue
        page, new = middle[0], []
        for line in middle[1]:
            steps = [
                at - _WINDOW
                for at, other in enumerate(window)
                if other and at != _WINDOW and _repeats(line, other[1], abs(at - _WINDOW))
            ]
            if steps:
                page.words = [word for word in page.words if word not in line.row.words]
                new += [line.text] if min(steps) > 0 and not is_page_number(line.text) else []
        yield page, new


def _repeats(line: _Line, others: list[_Line], distance: int) -> bool:
    """Two pages away, only a line with the page's number counts. Others may name who each page is about."""
    shared = (key for other in others if abs(other.height - line.height) < 4 for key in line.keys & other.keys)
    return any(distance == 1 or offset is not None for _, offset in shared)


def _lines(page: Page, number: int) -> list[_Line]:
    reach = _MARGIN * (page.bottom - page.top)
    rows = rows_of(word for word in page.words if word not in page.tables)
    lines = []
    for edge, ordered in ((page.top, rows), (page.bottom, rows[::-1])):
        near = [row for row in ordered[:_MAX_ROWS] if abs(row.base - edge) < reach]
        # They have to stand apart from the page's text.
        while near and len(near) < len(ordered) and abs(ordered[len(near)].base - near[-1].base) < 1.8 * near[-1].size:
            near.pop()
        if len(near) < len(ordered):
            lines += [_line(row, number, abs(row.base - edge)) for row in near if len(row.pieces(2)) <= 3]
    return lines


def _line(row: Row, number: int, height: float) -> _Line:
    text = row.text
    keys: set[tuple[str, int | None]] = {(text, None)}
    for match in re.finditer(r"(?<![\d.,/#-])\d{1,5}(?![\d.,-])|(?<=^- )\d+|(?<=^-)\d+", text):
        before, after, offset = text[: match.start()], text[match.end() :], int(match[0]) - number
        # "Invoice 12" may count up with the pages too. A page's number stands apart, or after a word for it.
        is_apart = any(Row(piece).text.strip("-–—| ") == match[0] for piece in row.pieces(1))
        is_named = re.search(
            r"(?i)(^|\b(p|pg|page|seite|página|pagina|side|sida|strona|стр)\.?|[-–—|·•第])\s*$", before
        )
        if abs(offset) < _MAX_OFFSET * (100 if is_apart else 1) and (
            is_apart or is_named or re.match(r" ?(/|of )", after)
        ):
            keys.add((f"{before}#{after}", offset))
    return _Line(row, text, frozenset(keys), height)
