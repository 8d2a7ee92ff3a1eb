"""Rich Text Format, after Microsoft's specification 1.9.1."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpack.readers.formulas import equation_field
from kvpack.readers.grids import Cell
from kvpack.readers.report import COMMENTS, OBJECTS, PICTURES
from kvpack.readers.symbols import in_font, symbol_font, tick_box
from kvpack.readers.writer import BULLET, PLAIN, Look, Writer

_TOKEN = re.compile(
    rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|((?:\\'[0-9a-fA-F]{2}|\\[\\{}]|[^\\{}]){1,4096})|\\(.)|([{}])", re.S
)
_ESCAPE = re.compile(rb"\\'(..)|\\(.)|[\r\n]")
_BRACE = re.compile(rb"\\bin(\d+) ?|\\.|[{}]", re.S)
_MAX_DEPTH = 1000
_SIGNS = {
    "line": "\n",
    "page": "\n",
    "column": "\n",
    "tab": "\t",
    "emdash": "—",
    "endash": "–",
    "bullet": "•",
    "~": " ",
}
_SIGNS |= {"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”", "emspace": " ", "enspace": " ", "_": "-"}
_NESTED_ENDS = {"nestcell": ", ", "nestrow": "; "}  # A table in a cell is written on one line.
_CODE_PAGES = {77: "mac_roman", 128: "cp932", 129: "cp949", 134: "gbk", 136: "cp950", 161: "cp1253", 162: "cp1254"}
_CODE_PAGES |= {163: "cp1258", 177: "cp1255", 178: "cp1256", 186: "cp1257", 204: "cp1251", 222: "cp874", 238: "cp1250"}
# Groups whose text is not shown. Others that start with \* are skipped too, unless they are in _READ.
_SKIPPED = {
    "colortbl",
    "info",
    "pict",
    "nonshppict",
    "shprslt",
    "nonesttables",
    "pn",
    "sp",
    "xe",
    "tc",
    "upr",
    "objdata",
}
_UNREAD = {"annotation": COMMENTS, "object": OBJECTS, "moMath": "formulas"}
_CAPTURED = {"fonttbl", "stylesheet", "listtext", "pntext", "fldinst", "ffl", "nesttableprops"}
_MARGINS = {f"{kind}{side}" for kind in ("header", "footer") for side in ("", "l", "r", "f")}
_READ = {*_CAPTURED, "footnote", "shpinst", "formfield", "do"}


class _State(NamedTuple):
    """What holds until the end of a group."""

    out: Writer
    look: Look = PLAIN
    font: int = 0
    num_fallbacks: int = 1
    """How many characters follow each Unicode one, for readers that do not know it."""
    capture: str = ""
    """The group whose text is a name or a label, and no part of the paragraph."""
    heading: int = 0
    depth: int = 0
    is_in_table: bool = False


@dataclass
class _Table:
    rows: list[list[Cell]] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    edges: list[tuple[int, str]] = field(default_factory=list)
    """The right edge of each cell of the row, and the word that merges it with another."""
    merge: str = ""
    separator: str = ""
    left: int = 0
    tops: dict[int, tuple[list[Cell], int]] = field(default_factory=dict)


def read_rtf(data: bytes, out: Writer) -> None:
    if not data.lstrip().startswith(b"{\\rt"):
        raise ValueError("It does not start as RTF does.")
    _Reader(out).read(data)


def _tokens(data: bytes) -> Iterator[tuple[str, int | None, bytes]]:
    """A control word or brace with its number, or "" with text. Groups that are not shown give only their name."""
    place, is_starred = 0, False
    while match := _TOKEN.match(data, place):
        word, place = (match[1] or match[4] or match[5] or b"").decode("latin-1"), match.end()
        if word == "*":
            is_starred = True
        elif word in _SKIPPED or word == "moMath" or word == "annotation" or (is_starred and word not in _READ):
            start, place, is_starred = place, _end_of_group(data, place), False
            yield word if word in _UNREAD else "skipped", None, data[start : min(place, start + 400)]
        else:
            text = match[3] and _ESCAPE.sub(
                lambda own: bytes.fromhex(own[1].decode()) if own[1] else own[2] or b"", match[3]
            )
            is_starred = False
            yield word, None if match[2] is None else int(match[2]), text or b""


def _end_of_group(data: bytes, place: int) -> int:
    depth = 1
    while match := _BRACE.search(data, place):
        if (depth := depth + (match[0] == b"{") - (match[0] == b"}")) == 0:
            return match.start()
        place = match.end() + int(match[1] or 0)
    return len(data)


class _Reader:
    def __init__(self, out: Writer) -> None:
        self._out, self._cell, self._margins = out, out.inner(), out.inner()
        self._state, self._stack = _State(out), list[_State]()
        self._code_page, self._code_pages, self._fonts = "cp1252", dict[int, str](), dict[int, str]()
        self._headings, self._style, self._default_font = dict[int, int](), 0, 0
        self._captured, self._num_skipped, self._surrogate, self._num_notes = "", 0, "", 0
        self._form, self._entries = dict[str, int](), list[str]()
        self._table, self._label = _Table(), ""
        self._decoder = codecs.getincrementaldecoder("cp1252")("replace")
        self._decoding = "cp1252"

    def read(self, data: bytes) -> None:
        for word, number, text in _tokens(data.lstrip()):
            if word == "":
                self._text(text)
            elif word == "{":
                if len(self._stack) > _MAX_DEPTH:
                    raise RecursionError
                self._stack.append(self._state)
            elif word == "}":
                self._close_group()
                if not self._stack:
                    break
            elif word == "skipped":
                size = [int(each) for each in re.findall(rb"\\pic[wh]goal(\d+)", text)]
                if len(size) == 2 and size[0] * size[1] > 40 * 567**2:  # A centimetre has 567 twips.
                    self._out.report.left_out(PICTURES)
            elif not (self._formatting(word, number) or self._table_word(word, number or 0)):
                self._word(word, number)
        if self._stack:
            raise ValueError("It ends in the middle of a group.")
        self._end_paragraph()
        self._end_table()
        self._out.add_margins(self._margins)

    @property
    def _writer(self) -> Writer:
        state = self._state
        return self._cell if state.is_in_table and state.out is self._out else state.out

    def _text(self, data: bytes) -> None:
        data, self._num_skipped = data[self._num_skipped :], max(0, self._num_skipped - len(data))
        state = self._state
        code_page = "latin-1" if state.look.font else self._code_pages.get(state.font, self._code_page)
        if code_page != self._decoding:  # A character of two bytes may come in two pieces.
            self._decoder, self._decoding = codecs.getincrementaldecoder(code_page)("replace"), code_page
        self._write(self._decoder.decode(data))

    def _write(self, text: str) -> None:
        state = self._state
        if not state.capture:
            if self._table.rows and self._writer is self._out and text.strip():
                self._end_table()
            if text:
                self._writer.write(self._table.separator + text, state.look)
                self._table.separator = ""
        elif state.capture in ("fonttbl", "stylesheet"):
            self._captured = self._captured[-200:] + text
            if self._captured.rstrip().endswith(";"):
                name, self._captured = self._captured.strip().rstrip(";").lower(), ""
                if state.capture == "fonttbl":
                    self._fonts[state.font] = symbol_font(name)
                elif named := re.fullmatch(r"heading ([1-9])|title", name):
                    self._headings[self._style] = int(named[1] or 1)
        else:
            self._captured = self._captured[:200] + in_font(text, state.look.font)

    def _close_group(self) -> None:
        closed, self._num_skipped = self._state, 0
        if closed.out is not self._stack[-1].out:
            closed.out.close()
        self._state = self._stack.pop()
        if closed.out not in (self._state.out, self._margins):
            self._writer.aside(closed.out)
        if closed.capture != self._state.capture:
            text, self._captured = self._captured.strip(), ""
            if closed.capture in ("listtext", "pntext"):
                self._label = text if any(map(str.isalnum, text)) and text != "o" else text and BULLET
            elif closed.capture == "ffl":
                self._entries.append(text)
            elif closed.capture == "fldinst":
                self._write(self._form_value() + equation_field(text))

    def _form_value(self) -> str:
        form, entries, self._form, self._entries = self._form, self._entries, {}, []
        chosen = form.get("ffdefres", 0) if form.get("ffres", 25) == 25 else form["ffres"]  # 25 stands for "not set".
        return tick_box(chosen == 1) if form.get("fftype") == 1 else "".join(entries[chosen : chosen + 1])

    def _end_paragraph(self) -> None:
        if self._table.rows and self._writer is self._out:
            self._end_table()
        out, state = self._writer, self._state
        out.heading, out.label, out.depth, self._label = state.heading, self._label, state.depth, ""
        out.close()

    def _formatting(self, word: str, number: int | None) -> bool:
        state, look, is_on = self._state, self._state.look, number != 0
        match word:
            case "plain":
                self._state = state._replace(look=PLAIN, font=self._default_font)
            case "pard":
                self._state = state._replace(heading=0, depth=0, is_in_table=False)
            case "f":
                self._state = state._replace(
                    font=number or 0, look=look._replace(font=self._fonts.get(number or 0, ""))
                )
            case "v":
                self._state = state._replace(look=look._replace(is_hidden=is_on))
            case "strike" | "striked" | "deleted":
                self._state = state._replace(look=look._replace(is_struck=is_on))
            case "super" | "sub" | "nosupersub" | "up" | "dn":
                shift = {"super": 1, "up": 1, "sub": -1, "dn": -1}.get(word, 0) * (number is None or number >= 4)
                if shift or word not in ("up", "dn") or number == 0:
                    self._state = state._replace(look=look._replace(shift=shift))
            case "s":
                self._style, self._state = number or 0, state._replace(heading=self._headings.get(number or 0, 0))
            case "outlinelevel":
                self._state = state._replace(heading=(number or 0) + 1 if (number or 0) < 9 else 0)
            case "ilvl":
                self._state = state._replace(depth=number or 0)
            case "intbl":
                self._state = state._replace(is_in_table=True)
            case "uc":
                self._state = state._replace(num_fallbacks=number or 0)
            case _:
                return False
        return True

    def _word(self, word: str, number: int | None) -> None:
        state = self._state
        if word in ("par", "sect", "\n", "\r") and not state.capture:
            self._end_paragraph()
        elif word in _SIGNS:
            self._write(_SIGNS[word])
        elif word == "u" and number is not None:
            pair, self._num_skipped = self._surrogate + chr(number % 0x10000), state.num_fallbacks
            self._surrogate = pair[-1] if "\ud800" <= pair[-1] < "\udc00" else ""
            self._write(pair.encode("utf-16", "surrogatepass").decode("utf-16", "ignore"))
        elif word in _CAPTURED:
            self._state, self._captured = state._replace(capture=word), ""
        elif word in _MARGINS:
            self._state = state._replace(out=self._margins)
        elif word in ("footnote", "shptxt"):
            inner = self._out.inner()
            if word == "footnote":
                self._num_notes += 1
                self._writer.write(f"[^{self._num_notes}]")
                inner.write(f"[^{self._num_notes}]: ")
            self._state = state._replace(out=inner, look=PLAIN)
        elif word in _UNREAD:
            self._out.report.left_out(_UNREAD[word])
        elif word in ("fftype", "ffres", "ffdefres"):
            self._form[word] = number or 0
        elif word == "ansicpg" and number:
            self._code_page = {10000: "mac_roman", 65001: "utf-8"}.get(number, f"cp{number}")
        elif word == "fcharset" and number in _CODE_PAGES:
            self._code_pages[state.font] = _CODE_PAGES[number]
        elif word == "deff":
            self._default_font, self._state = number or 0, state._replace(font=number or 0)

    def _table_word(self, word: str, number: int) -> bool:
        table = self._table
        match word:
            case "nestcell" | "nestrow":
                table.separator = _NESTED_ENDS[word] if word == "nestrow" else table.separator + _NESTED_ENDS[word]
            case "cell" if self._state.out is not self._out:
                self._state.out.close()
            case _ if self._state.out is not self._out or self._state.capture:
                return False
            case "trowd":
                table.edges, self._state = [], self._state._replace(is_in_table=True)
            case "clvmrg" | "clmrg":
                table.merge = word
            case "cellx":
                table.edges.append((number, table.merge))
                table.merge = ""
            case "trleft":
                table.left = number
            case "cell":
                self._state, table.separator = self._state._replace(is_in_table=True), ""
                self._end_paragraph()
                table.cells.append(self._cell.cell())
                self._cell = self._out.inner()
            case "row":
                self._end_row()
            case _:
                return False
        return True

    def _end_row(self) -> None:
        """A column is a tenth of an inch here. The grid keeps only those in which a cell starts."""
        table, row = self._table, list[Cell]()
        done = _column(table.left)
        row.append(Cell("", done))
        for at, cell in enumerate(table.cells):
            edge, merge = table.edges[at] if at < len(table.edges) else (0, "")
            width = max(1, _column(edge) - done)
            if merge == "clvmrg" and done in table.tops:
                top, place = table.tops[done]
                top[place] = top[place]._replace(num_rows=top[place].num_rows + 1)
            elif merge == "clmrg":
                row[-1] = row[-1]._replace(num_columns=row[-1].num_columns + width)
            else:
                table.tops[done] = row, len(row)
                row.append(cell._replace(num_columns=width))
            done += width
        table.rows.append(row)
        table.cells = []

    def _end_table(self) -> None:
        if self._table.rows:
            self._out.table(self._table.rows)
            self._table = _Table()


def _column(twips: int) -> int:
    return max(1, round(twips / 144) + 100)
