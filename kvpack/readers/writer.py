"""Write paragraphs, headings, lists and tables as Markdown, so that the same content reads the same in every format."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple

from kvpack.errors import DocumentError
from kvpack.format.document import LONGEST_HEADING, Document, Heading, title_among
from kvpack.readers import grids
from kvpack.readers.grids import Cell, Row
from kvpack.readers.report import HIDDEN, STRUCK, Report
from kvpack.readers.symbols import in_font, is_page_number, plain, shifted

BULLET = "-"
_MAX_DEPTH = 8  # Deeper list items are indented no further.
_LONGEST_CELL = 3000  # A table with a longer cell of several paragraphs only lays out a page.
_SPACES = re.compile(r"[^\S\n\t]+")
_LINE_END = re.compile(r" ?\n[ \n]*")


class Look(NamedTuple):
    """The formatting that changes what a text says."""

    is_hidden: bool = False
    is_struck: bool = False
    shift: int = 0
    """1 for raised text, and -1 for lowered."""
    font: str = ""


PLAIN = Look()


class Block(NamedTuple):
    text: str
    kind: Literal["text", "item", "heading", "code", "table", "page"] = "text"
    level: int = 0


class Writer:
    """Set heading, label, depth or is_code, write a paragraph's text, and end it."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.blocks: list[Block] = []
        self.title: str | None = None
        self.heading, self.label, self.depth, self.is_code = 0, "", 0, False
        self._pieces: list[tuple[str, int]] = []
        self._asides: list[Block] = []

    def inner(self) -> "Writer":
        """A writer for a cell, a text box or a footnote of the same file."""
        return Writer(self.report)

    def write(self, text: str | None, look: Look = PLAIN) -> None:
        if not text:
            return
        if look.is_hidden or look.is_struck:
            if not text.isspace():
                self.report.left_out(HIDDEN if look.is_hidden else STRUCK)
            if look.is_hidden:
                return
            text = " " if text[0].isspace() or text[-1].isspace() else ""
        if self._pieces or self.is_code or text.strip():
            self.report.count(len(text))
            self._pieces.append((in_font(text, look.font), look.shift))

    def end(self) -> None:
        """End the paragraph. If it has no text, its heading and label wait for one that has."""
        if self._pieces and (text := self._take_text()):
            label = f"{self.label} " if self.label else ""
            if self.is_code:
                self.blocks.append(Block(text, "code"))
            elif self.heading:
                self.blocks.append(Block(" ".join((label.removeprefix("- ") + text).split()), "heading", self.heading))
            else:
                self.blocks.append(Block(label + text, "item", self.depth) if label else Block(text))
            self.report.count(len(label) + 1)
            self.heading, self.label = 0, ""
        if self._asides:
            self.blocks += self._asides
            self._asides = []

    def close(self) -> None:
        """End the paragraph, and forget its heading and label."""
        self.end()
        self.heading, self.label = 0, ""

    def paragraph(self, text: str | None, heading: int = 0) -> None:
        self.end()
        self.heading = heading
        self.write(text)
        self.close()

    def verbatim(self, text: str, kind: Literal["text", "code"] = "text") -> None:
        """Text that has its own line ends and indentation."""
        self.end()
        if text.strip():
            self.report.count(len(text))
            self.blocks.append(Block(plain(text.replace("\r\n", "\n")).strip("\n").rstrip(), kind))

    def aside(self, inner: "Writer") -> None:
        """Put a text box or a footnote after the paragraph that is being written."""
        inner.end()
        self._asides += inner.blocks

    def page(self) -> None:
        self.close()
        self.blocks.append(Block("", "page"))

    def cell(self, num_columns: int = 1, num_rows: int = 1) -> Cell:
        """All that this inner writer holds, as a table's cell."""
        self.end()
        self.report.count(grids.CELL_COST - 1)
        text = ""
        for block in self.blocks:
            own = grids.flatten(block.text) if block.kind == "table" else " ".join(block.text.split())
            text += ("" if not text else " " if text[-1] in ".:;,!?" else "; ") + own
        is_plain = len(self.blocks) <= 1 and all(block.kind == "text" for block in self.blocks)
        return Cell(text, max(num_columns, 1), max(num_rows, 1), () if is_plain else self.blocks)

    def taken(self) -> str:
        """The text that has been written to this inner writer, for a caller that counts it itself."""
        self.report.count(-sum(len(text) for text, _ in self._pieces))
        return self._take_text() if self._pieces else ""

    def add_margins(self, margins: "Writer") -> None:
        """Page headers and footers come last, each once and without page numbers."""
        self.close()
        texts = dict.fromkeys(block.text for block in margins.blocks)
        self.blocks += [Block(text) for text in texts if not is_page_number(text)]

    def table(self, rows: Sequence[Row], *, is_layout: bool = False) -> None:
        self.end()
        if is_layout or _only_lays_out(rows):
            for cell in (cell for row in rows for cell in row if cell.text):
                self.blocks += cell.blocks or [Block(cell.text)]
            return
        titles, text = grids.render(rows, self.report)
        self.blocks += [*map(Block, titles), *([Block(text, "table")] if text else [])]

    def document(self) -> Document:
        self.end()
        pieces, headings, pages, size, last = [], [], [], 0, ""
        num_waiting = 0  # Pages that start at the next text.
        for block in self.blocks:
            if block.kind == "page":
                num_waiting, last = num_waiting + 1, last and "page"
                continue
            gap = "" if not last else "\n" if last == block.kind == "item" else "\n\n"
            pages += [size + len(gap)] * num_waiting
            if block.kind == "heading":
                headings.append(Heading(size + len(gap), min(block.level, 6), block.text[:LONGEST_HEADING]))
            pieces.append(gap + _markdown(block))
            size, last, num_waiting = size + len(pieces[-1]), block.kind, 0
        if not pieces:
            unread = f", only {self.report.unread}" if self.report.unread else ""
            raise DocumentError(f"{self.report.label} shows no text{unread}. Save what it shows as text or PDF.")
        title = " ".join(plain(self.title or "").split())[:LONGEST_HEADING] or title_among(headings)
        starts = (*pages, *[size + 1] * num_waiting)
        return Document("".join(pieces) + "\n", None, title, starts, tuple(headings), notes=self.report.notes)

    def _take_text(self) -> str:
        runs = [("".join(map(itemgetter(0), run)), shift) for shift, run in groupby(self._pieces, itemgetter(1))]
        self._pieces = []
        if len(runs) == 1:  # A paragraph that is raised as a whole is no exponent.
            text = plain(runs[0][0])
        else:
            texts = ["", *map(itemgetter(0), runs), ""]
            text = plain("".join(shifted(own, shift, texts[at], texts[at + 2]) for at, (own, shift) in enumerate(runs)))
        return text.strip("\n").rstrip() if self.is_code else _LINE_END.sub("\n", _SPACES.sub(" ", text)).strip()


# Reads a file that stands inside another, given its name and its bytes.
Embed = Callable[[str, bytes, Writer], None]


def _markdown(block: Block) -> str:
    if block.kind == "heading":
        return f"{'#' * min(block.level, 6)} {block.text}"
    if block.kind == "code":
        return f"```\n{block.text}\n```"
    return "  " * min(block.level, _MAX_DEPTH) + block.text


def _only_lays_out(rows: Sequence[Row]) -> bool:
    """Whether a table only places text on the page, so that its cells are best read one after the other."""
    if max(map(len, rows), default=0) <= 1:
        return True
    rich = [cell for row in rows for cell in row if cell.blocks]
    if sum(any(cell.text for cell in row) for row in rows) == 1 and (
        rich or sum(bool(c.text) for r in rows for c in r) == 1
    ):
        return True
    return any(
        len(cell.blocks) > 1 and (len(cell.text) > _LONGEST_CELL or (len(rows) <= 3 and _has_heading(cell)))
        for cell in rich
    )


def _has_heading(cell: Cell) -> bool:
    return any(block.kind == "heading" for block in cell.blocks)
