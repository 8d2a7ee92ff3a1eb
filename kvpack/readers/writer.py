"""Write paragraphs, headings, lists and tables as Markdown, so that the same content reads the same in every format."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from kvpack.errors import DocumentError, some_of
from kvpack.format.document import LONGEST_HEADING, Document, check_length, title_among
from kvpack.format.header import Heading
from kvpack.readers.notation import in_font, is_page_number, plain, with_scripts
from kvpack.readers.text import decode

# The kinds of content that several readers leave out, as a warning names them.
HIDDEN = "hidden text"
STRUCK = "struck-out or deleted text"
COMMENTS = "comments"
PICTURES = "pictures"
OBJECTS = "embedded files"
ATTACHMENTS = "attachments"

BULLET = "-"
CELL_COST = 3  # The characters between two cells.
MOST_HEADING_ROWS = 4
_LARGE_PICTURE = 40  # In square centimetres. A logo is smaller.
_MAX_DEPTH = 8  # Deeper list items are indented no further.
_LONGEST_CELL = 3000  # A table with a longer cell of several paragraphs only lays out a page.
_LONGEST_REPEATED_DOWN = 120  # A merged cell is written again in each row that it covers, if it is no longer than this,
_LONGEST_REPEATED_ACROSS = 24  # and in each column, if it is no longer than this or is a heading.
_SPACES = re.compile(r"[^\S\n\t]+")
_LINE_END = re.compile(r" ?\n[ \n]*")


class Report:
    """One file's name and encoding, how much text it has given so far, and what the user should be told of it."""

    def __init__(self, label: str, encoding: str | None = None) -> None:
        self.label, self._encoding = label, encoding
        self.num_footnotes = self._num_characters = 0
        self._unread: dict[str, dict[str, None]] = {}  # The names, in order, of each kind of content.
        self.remarks: list[str] = []

    def decode(self, data: bytes) -> str:
        text, notes = decode(data, self.label, self._encoding)
        self.remarks += notes
        return text

    def count(self, num_characters: int) -> None:
        """Readers count text as they make it, so that a small file that expands without end is refused early."""
        self._num_characters += num_characters
        check_length(self._num_characters, self.label)

    def left_out(self, kind: str, name: object = None) -> None:
        names = self._unread.setdefault(kind, {})
        if name:
            names[str(name)[:80]] = None

    def picture(self, square_centimetres: float, name: object = None) -> None:
        """Name a picture as unread if it is large enough to hold text or a chart."""
        if square_centimetres >= _LARGE_PICTURE:
            self.left_out(PICTURES, name)

    def password_error(self) -> DocumentError:
        return DocumentError(f"{self.label} is locked with a password. Save a copy without one.")

    @property
    def unread(self) -> str:
        return "; ".join(f"{kind} ({some_of(names, 10)})" if names else kind for kind, names in self._unread.items())

    @property
    def notes(self) -> tuple[str, ...]:
        unread = [f"{self.label} has content that the model will not see: {self.unread}."] if self._unread else []
        return (*unread, *dict.fromkeys(self.remarks))


class Look(NamedTuple):
    """The formatting that changes what a text says."""

    is_hidden: bool = False
    is_struck: bool = False
    shift: int = 0
    """1 for a superscript, and -1 for a subscript."""
    font: str = ""


PLAIN = Look()


class Block(NamedTuple):
    text: str
    kind: Literal["text", "item", "heading", "code", "table", "page"] = "text"
    level: int = 0


class Cell(NamedTuple):
    text: str
    num_columns: int = 1
    num_rows: int = 1
    blocks: Sequence[Block] = ()
    """Its contents, if they are more than one plain paragraph."""


Table = list[list[Cell]]  # As in HTML, a row has no cell where a cell from above covers it.


class Writer:
    """For each paragraph, a reader sets heading, label and depth, or is_code. It then writes the text, and ends it."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.blocks: list[Block] = []
        self.title: str | None = None
        self.heading, self.label, self.depth, self.is_code = 0, "", 0, False
        self._pieces: list[tuple[str, int]] = []  # The open paragraph's texts, each with its shift.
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
        """End the paragraph. If it has no text, its heading and label go to the next paragraph."""
        if self._pieces and (text := self._take_text()):
            label = f"{self.label} " if self.label else ""
            if self.is_code:
                self.blocks.append(Block(text, "code"))
            elif self.heading:
                text = " ".join((label.removeprefix("- ") + text).split())
                self.blocks.append(Block(text, "heading", min(self.heading, 6)))
            else:
                self.blocks.append(Block(label + text, "item", self.depth) if label else Block(text))
            self.report.count(len(label) + 1)
            self.heading, self.label = 0, ""
        self.blocks += self._asides
        self._asides.clear()

    def close(self) -> None:
        """End the paragraph, and drop its heading and label even if it has no text."""
        self.end()
        self.heading, self.label = 0, ""

    def paragraph(self, text: str, heading: int = 0) -> None:
        self.end()
        self.heading = heading
        self.write(text)
        self.close()

    def verbatim(self, text: str, kind: Literal["text", "code"] = "text") -> None:
        """Write text that has its own line ends and indentation."""
        self.end()
        if text.strip():
            self.report.count(len(text))
            self.blocks.append(Block(plain(text.replace("\r\n", "\n")).strip("\n").rstrip(), kind))

    def footnote(self) -> "Writer":
        """Write the mark of the next footnote, and return a writer for its text. Pass that to aside when it is full."""
        self.report.num_footnotes += 1
        self.write(mark := f"[^{self.report.num_footnotes}]")
        (inner := self.inner()).write(f"{mark}: ")
        return inner

    def aside(self, inner: "Writer") -> None:
        """Put a text box or a footnote right after the open paragraph, so that a search finds them together."""
        inner.end()
        self._asides += inner.blocks

    def quote(self, first: int) -> None:
        """Mark the paragraphs from this block on as a quotation."""
        self.end()
        for at, block in enumerate(self.blocks[first:], first):
            if block.kind in ("text", "item"):
                self.blocks[at] = block._replace(text=re.sub(r"(?m)^", "> ", block.text))
            self.report.count(2)

    def page(self) -> None:
        self.close()
        self.blocks.append(Block("", "page"))

    def add_margins(self, margins: "Writer") -> None:
        """Append the pages' headers and footers, each once and without page numbers."""
        self.close()
        texts = dict.fromkeys(block.text for block in margins.blocks)
        self.blocks += [Block(text) for text in texts if not is_page_number(text)]

    def table(self, rows: Table, *, is_layout: bool = False) -> None:
        self.end()
        if is_layout or _is_layout(rows):
            for cell in (cell for row in rows for cell in row if cell.text):
                self.blocks += cell.blocks or [Block(cell.text)]
            return
        titles, text = markdown_table(rows, self.report)
        self.blocks += map(Block, titles)
        if text:
            self.blocks.append(Block(text, "table"))

    def as_cell(self, num_columns: int = 1, num_rows: int = 1) -> Cell:
        """All that this inner writer holds, on one line."""
        self.end()
        self.report.count(CELL_COST - 1)
        text = ""
        for block in self.blocks:
            line = _on_one_line(block.text) if block.kind == "table" else " ".join(block.text.split())
            text += ("" if not text else " " if text[-1] in ".:;,!?" else "; ") + line
        is_plain = len(self.blocks) <= 1 and all(block.kind == "text" for block in self.blocks)
        return Cell(text, max(num_columns, 1), max(num_rows, 1), () if is_plain else self.blocks)

    def as_text(self) -> str:
        """The open paragraph of this inner writer. Its characters are no longer counted: the caller does that."""
        self.report.count(-sum(len(text) for text, _ in self._pieces))
        return self._take_text()

    def document(self) -> Document:
        self.end()
        pieces, headings, pages, size, last_kind = [], [], [], 0, ""
        num_new_pages = 0  # Those that start at the next text.
        for block in self.blocks:
            if block.kind == "page":
                num_new_pages, last_kind = num_new_pages + 1, last_kind and "page"
                continue
            gap = "" if not last_kind else "\n" if last_kind == block.kind == "item" else "\n\n"
            pages += [size + len(gap)] * num_new_pages
            if block.kind == "heading":
                headings.append(Heading(size + len(gap), block.level, block.text[:LONGEST_HEADING]))
            pieces.append(gap + _markdown(block))
            size, last_kind, num_new_pages = size + len(pieces[-1]), block.kind, 0
        if not pieces:
            unread = f", only {self.report.unread}" if self.report.unread else ""
            raise DocumentError(f"{self.report.label} shows no text{unread}. Save what it shows as text or PDF.")
        title = " ".join(plain(self.title or "").split())[:LONGEST_HEADING] or title_among(headings)
        starts = (*pages, *[size + 1] * num_new_pages)
        return Document("".join(pieces) + "\n", None, title, starts, tuple(headings), notes=self.report.notes)

    def _take_text(self) -> str:
        pieces, self._pieces = self._pieces, []
        is_one_run = len(set(map(itemgetter(1), pieces))) == 1  # A paragraph that is raised as a whole is no exponent.
        text = plain("".join(map(itemgetter(0), pieces)) if is_one_run else with_scripts(pieces))
        return text.strip("\n").rstrip() if self.is_code else _LINE_END.sub("\n", _SPACES.sub(" ", text)).strip()


def _markdown(block: Block) -> str:
    if block.kind == "heading":
        return f"{'#' * block.level} {block.text}"
    if block.kind == "code":
        return f"```\n{block.text}\n```"
    return "  " * min(block.level, _MAX_DEPTH) + block.text


def _is_layout(rows: Table) -> bool:
    """Whether a table only places text on the page, so that its cells are best read one after the other."""
    if max(map(len, rows), default=0) <= 1:
        return True
    rich = [cell for row in rows for cell in row if cell.blocks]
    filled = [count for row in rows if (count := sum(bool(cell.text) for cell in row))]
    if filled == [1] or (len(filled) == 1 and rich):
        return True
    return any(
        len(cell.text) > _LONGEST_CELL or (len(rows) <= 3 and any(block.kind == "heading" for block in cell.blocks))
        for cell in rich
        if len(cell.blocks) > 1
    )


class TableBuilder:
    """Word and RTF write every place of a table's grid, and mark the places that belong to a merged cell."""

    def __init__(self) -> None:
        self.rows: Table = []
        self.column = 0
        # For this row and the one above: where in rows the cell is that starts at each column.
        self._starts: dict[int, tuple[list[Cell], int]] = {}
        self._above: dict[int, tuple[list[Cell], int]] = {}

    def start_row(self, indent: int) -> None:
        self.rows.append([Cell("", indent)] if indent else [])
        self.column, self._above, self._starts = indent, self._starts, {}

    def add(self, cell: Cell) -> None:
        self._starts[self.column] = self.rows[-1], len(self.rows[-1])
        self.rows[-1].append(cell)
        self.column += cell.num_columns

    def merge(self, num_columns: int, *, up: bool, left: bool) -> bool:
        """Give the next place to the cell above it or left of it. False if that is not asked for, or there is none."""
        if up and self.column in self._above:
            row, at = self._starts[self.column] = self._above[self.column]
            row[at] = row[at]._replace(num_rows=row[at].num_rows + 1)
        elif left and (row := self.rows[-1]):
            row[-1] = row[-1]._replace(num_columns=row[-1].num_columns + num_columns)
        else:
            return False
        self.column += num_columns
        return True


class _Placed(NamedTuple):
    column: int
    cell: Cell
    is_from_above: bool


def markdown_table(rows: Table, report: Report) -> tuple[list[str], str]:
    """The titles that span the whole table at its top, and the table, in which each value stands under its heading.

    Rows and columns without text are left out.
    """
    columns = sorted({column for row in _place(rows, report) for column, cell, _ in row if cell.text})
    titles: list[str] = []
    lines: list[str] = []
    upper: list[list[str]] = []  # The rows of the heading, while another may follow.
    for row in _place(rows, report):
        if not (filled := [each for each in row if each.cell.text]):
            continue
        spans = [range(bisect_left(columns, at), bisect_left(columns, at + cell.num_columns)) for at, cell, _ in filled]
        spans_table = len(filled) == 1 and len(spans[0]) == len(columns)
        if spans_table and not lines:
            titles += [] if filled[0].is_from_above else [filled[0].cell.text]
            continue
        texts = [""] * len(columns)
        for (_, cell, is_from_above), span in zip(filled, spans, strict=True):
            again = cell.text if len(cell.text) <= _LONGEST_REPEATED_DOWN else "(same)"
            beside = again if not spans_table and (not lines or len(cell.text) <= _LONGEST_REPEATED_ACROSS) else ""
            texts[span.start : span.stop] = [again if is_from_above else cell.text] + [beside] * (len(span) - 1)
        num_counted = sum(len(each.cell.text) for each in filled if not each.is_from_above)
        report.count(max(0, sum(map(len, texts)) - num_counted) + CELL_COST * max(0, len(columns) - len(row)))
        is_unnamed = not texts[0] or not any(each[0] for each in upper)
        if upper and (is_unnamed or any(each.is_from_above for each in filled)):
            lines[0] = _line(" ".join(dict.fromkeys(filter(None, own))) for own in zip(*upper, texts, strict=True))
        else:
            lines.append(_line(texts))
        has_groups = any(len(span) > 1 for each, span in zip(filled, spans, strict=True) if not each.is_from_above)
        upper = [*upper, texts] if len(lines) == 1 and has_groups and len(upper) < MOST_HEADING_ROWS - 1 else []
    if lines:
        lines.insert(1, _line(["---"] * len(columns)))
    return titles, "\n".join(lines)


def _place(rows: Table, report: Report) -> Iterator[list[_Placed]]:
    """Each row's cells with their first columns, including the cells that reach down into it."""
    tall: list[tuple[int, Cell, int]] = []  # The first column, the cell, and the last row that it covers.
    for number, row in enumerate(rows):
        above = sorted((each for each in tall if each[2] >= number), key=lambda each: -each[0])
        report.count(len(above))
        tall, placed, column = above.copy(), [], 0
        for cell in row:
            while above and above[-1][0] <= column:
                start, earlier, _ = above.pop()
                placed.append(_Placed(start, earlier, True))
                column = max(column, start + earlier.num_columns)
            placed.append(_Placed(column, cell, False))
            if cell.num_rows > 1:
                tall.append((column, cell, number + cell.num_rows - 1))
            column += cell.num_columns
        yield placed + [_Placed(start, earlier, True) for start, earlier, _ in reversed(above)]


def _line(texts: Iterable[str]) -> str:
    return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |"


def _on_one_line(table: str) -> str:
    """A Markdown table with commas between its cells and semicolons between its rows, to stand in a cell."""
    header, _, *lines = table.split("\n")
    rows = (line[2:-2].split(" | ") for line in (header, *lines))
    return "; ".join(", ".join(cell.replace("\\|", "|") or "-" for cell in row) for row in rows)
