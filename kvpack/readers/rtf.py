"""Rich Text Format, after Microsoft's specification 1.9.1.

striprtf 0.0.35 is not used: it shows hidden and struck-out text, drops footnotes, and reads 10³ as 103.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpack.readers.notation import equation_field, in_font, symbol_font, tick_box
from kvpack.readers.word import LEAST_SHIFT, heading_level
from kvpack.readers.writer import BULLET, COMMENTS, OBJECTS, PLAIN, Cell, Look, TableBuilder, Writer

# A control word with its number, a run of text, a control symbol, or a brace.
_TOKEN = re.compile(
    rb"(?s)\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|((?:\\'[0-9a-fA-F]{2}|\\[\\{}]|[^\\{}]){1,4096})|\\(.)|([{}])"
)
_ESCAPE = re.compile(rb"\\'(..)|\\(.)|[\r\n]")
_BRACE = re.compile(rb"(?s)\\bin(\d+) ?|\\.|[{}]")
_MAX_DEPTH = 1000
_TWIPS_PER_CM = 567
_SIGNS = {
    "line": "\n",
    "page": "\n",
    "column": "\n",
    "tab": "\t",
    "emdash": "—",
    "endash": "–",
    "bullet": "•",
    "_": "-",
}
_SIGNS |= {"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”", "emspace": " ", "enspace": " ", "~": " "}
_CODE_PAGES = {77: "mac_roman", 128: "cp932", 129: "cp949", 134: "gbk", 136: "cp950", 161: "cp1253", 162: "cp1254"}
_CODE_PAGES |= {163: "cp1258", 177: "cp1255", 178: "cp1256", 186: "cp1257", 204: "cp1251", 222: "cp874", 238: "cp1250"}

# Kinds of groups, by their first control word. A group that starts with \* is skipped unless it is in _READ.
_SKIPPED = {"colortbl", "info", "pict", "nonshppict", "shprslt", "nonesttables", "pn", "sp", "xe", "tc", "upr"}
_SKIPPED |= {"objdata", "moMath", "annotation"}
_NAMED_AS_UNREAD = {"annotation": COMMENTS, "object": OBJECTS, "moMath": "formulas"}
# The text of these is a name, a label or a code, and does not belong to the paragraph.
_CAPTURED = {"fonttbl", "stylesheet", "listtext", "pntext", "fldinst", "ffl", "nesttableprops"}
_MARGINS = {f"{kind}{side}" for kind in ("header", "footer") for side in ("", "l", "r", "f")}
_READ = {*_CAPTURED, "footnote", "shpinst", "formfield", "do"}


def read_rtf(data: bytes, out: Writer) -> None:
    if not data.lstrip().startswith(b"{\\rt"):
        raise ValueError("It does not start as RTF does.")
    _Reader(out).read(data.lstrip())


def _tokens(data: bytes) -> Iterator[tuple[str, int | None, bytes]]:
    """A brace, a control word with its number, "" with text, or "skipped" with the start of a skipped group."""
    place, is_starred = 0, False
    while match := _TOKEN.match(data, place):
        word, place = (match[1] or match[4] or match[5] or b"").decode("latin-1"), match.end()
        if word in _SKIPPED or (is_starred and word not in _READ and word != "*"):
            start, place = place, _end_of_group(data, place)
            yield word if word in _NAMED_AS_UNREAD else "skipped", None, data[start : min(place, start + 400)]
        elif word != "*":
            text = _ESCAPE.sub(_unescaped, match[3]) if match[3] else b""
            yield word, None if match[2] is None else int(match[2]), text
        is_starred = word == "*"


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes.fromhex(match[1].decode()) if match[1] else match[2] or b""


def _end_of_group(data: bytes, place: int) -> int:
    depth = 1
    while match := _BRACE.search(data, place):
        if (depth := depth + (match[0] == b"{") - (match[0] == b"}")) == 0:
            return match.start()
        place = match.end() + int(match[1] or 0)  # \binN is followed by N raw bytes.
    return len(data)


class _State(NamedTuple):
    """The settings that last until the end of a group."""

    out: Writer
    look: Look = PLAIN
    font: int = 0
    num_fallbacks: int = 1
    """How many characters follow each Unicode character, for programs that know no Unicode."""
    capture: str = ""
    """The group of _CAPTURED that the text is in, if any."""
    heading: int = 0
    depth: int = 0
    is_in_table: bool = False


@dataclass
class _Table:
    grid: TableBuilder = field(default_factory=TableBuilder)
    cells: list[Cell] = field(default_factory=list)
    """Those of the open row."""
    edges: list[tuple[int, str]] = field(default_factory=list)
    """The right edge of each of the row's cells, and the control word that merges it with another cell."""
    left_edge: int = 0
    next_merge: str = ""
    separator: str = ""
    """Goes before the next text. A table within a cell is written on one line, with commas and semicolons."""


class _Reader:
    def __init__(self, out: Writer) -> None:
        self._out, self._cell, self._margins = out, out.inner(), out.inner()
        self._state, self._stack = _State(out), list[_State]()
        self._table, self._label, self._captured = _Table(), "", ""
        self._symbol_fonts, self._default_font = dict[int, str](), 0
        self._style_headings, self._style = dict[int, int](), 0
        self._form_settings, self._menu_entries = dict[str, int](), list[str]()
        self._font_code_pages, self._code_page = dict[int, str](), "cp1252"
        self._decoder, self._decoder_code_page = codecs.getincrementaldecoder("cp1252")("replace"), "cp1252"
        self._num_to_skip, self._high_surrogate = 0, ""

    def read(self, data: bytes) -> None:
        for word, number, text in _tokens(data):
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
                if len(size := re.findall(rb"\\pic[wh]goal(\d+)", text)) == 2:
                    self._out.report.picture(int(size[0]) * int(size[1]) / _TWIPS_PER_CM**2)
            elif state := self._formatted(word, number):
                self._state = state
            elif not self._table_word(word, number or 0):
                self._other_word(word, number)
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
        data, self._num_to_skip = data[self._num_to_skip :], max(0, self._num_to_skip - len(data))
        state = self._state
        code_page = "latin-1" if state.look.font else self._font_code_pages.get(state.font, self._code_page)
        if code_page != self._decoder_code_page:  # The decoder is kept, since a character's bytes may come apart.
            self._decoder, self._decoder_code_page = codecs.getincrementaldecoder(code_page)("replace"), code_page
        self._write(self._decoder.decode(data))

    def _write(self, text: str) -> None:
        state = self._state
        if not state.capture:
            if self._table.grid.rows and self._writer is self._out and text.strip():
                self._end_table()
            if text:
                self._writer.write(self._table.separator + text, state.look)
                self._table.separator = ""
        elif state.capture in ("fonttbl", "stylesheet"):
            self._captured = self._captured[-200:] + text
            if self._captured.rstrip().endswith(";"):
                name, self._captured = self._captured.strip().rstrip(";"), ""
                if state.capture == "fonttbl":
                    self._symbol_fonts[state.font] = symbol_font(name)
                elif level := heading_level(name):
                    self._style_headings[self._style] = level
        else:
            self._captured = self._captured[:200] + in_font(text, state.look.font)

    def _close_group(self) -> None:
        closed, self._state, self._num_to_skip = self._state, self._stack.pop(), 0
        if closed.out is not self._state.out:
            closed.out.close()
            if closed.out is not self._margins:
                self._writer.aside(closed.out)
        if closed.capture != self._state.capture:
            text, self._captured = self._captured.strip(), ""
            if closed.capture in ("listtext", "pntext"):  # Word's second bullet is the letter o.
                self._label = text if any(map(str.isalnum, text)) and text != "o" else text and BULLET
            elif closed.capture == "ffl":
                self._menu_entries.append(text)
            elif closed.capture == "fldinst":
                self._write(self._take_form_value() + equation_field(text))

    def _take_form_value(self) -> str:
        form, entries, self._form_settings, self._menu_entries = self._form_settings, self._menu_entries, {}, []
        chosen = form.get("ffdefres", 0) if form.get("ffres", 25) == 25 else form["ffres"]  # 25 stands for "not set".
        return tick_box(chosen == 1) if form.get("fftype") == 1 else "".join(entries[chosen : chosen + 1])

    def _end_paragraph(self) -> None:
        if (out := self._writer) is self._out:
            self._end_table()
        out.heading, out.label, out.depth, self._label = self._state.heading, self._label, self._state.depth, ""
        out.close()

    def _formatted(self, word: str, given: int | None) -> _State | None:
        """The state after a control word that formats text or a paragraph. None for any other word."""
        state, look, number = self._state, self._state.look, given or 0
        match word:
            case "plain":
                return state._replace(look=PLAIN, font=self._default_font)
            case "pard":
                return state._replace(heading=0, depth=0, is_in_table=False)
            case "deff":
                self._default_font = number
                return state._replace(font=number)
            case "f":
                return state._replace(font=number, look=look._replace(font=self._symbol_fonts.get(number, "")))
            case "v":
                return state._replace(look=look._replace(is_hidden=given != 0))
            case "strike" | "striked" | "deleted":
                return state._replace(look=look._replace(is_struck=given != 0))
            case "up" | "dn" if number and number < LEAST_SHIFT:
                return state
            case "super" | "sub" | "nosupersub" | "up" | "dn":
                shift = {"super": 1, "up": 1, "sub": -1, "dn": -1}.get(word, 0)
                return state._replace(look=look._replace(shift=shift if given is None or given >= LEAST_SHIFT else 0))
            case "s":
                self._style = number
                return state._replace(heading=self._style_headings.get(number, 0))
            case "outlinelevel":
                return state._replace(heading=number + 1 if number < 9 else 0)
            case "ilvl":
                return state._replace(depth=number)
            case "intbl":
                return state._replace(is_in_table=True)
            case "uc":
                return state._replace(num_fallbacks=number)
        return None

    def _other_word(self, word: str, number: int | None) -> None:
        state = self._state
        if word in ("par", "sect", "\n", "\r") and not state.capture:
            self._end_paragraph()
        elif word in _SIGNS:
            self._write(_SIGNS[word])
        elif word == "u" and number is not None:
            pair, self._num_to_skip = self._high_surrogate + chr(number % 0x10000), state.num_fallbacks
            self._high_surrogate = pair[-1] if "\ud800" <= pair[-1] < "\udc00" else ""
            self._write(pair.encode("utf-16", "surrogatepass").decode("utf-16", "ignore"))
        elif word in _CAPTURED:
            self._state, self._captured = state._replace(capture=word), ""
        elif word in _MARGINS:
            self._state = state._replace(out=self._margins)
        elif word in ("footnote", "shptxt"):
            inner = self._writer.footnote() if word == "footnote" else self._out.inner()
            self._state = state._replace(out=inner, look=PLAIN)
        elif word in _NAMED_AS_UNREAD:
            self._out.report.left_out(_NAMED_AS_UNREAD[word])
        elif word in ("fftype", "ffres", "ffdefres"):
            self._form_settings[word] = number or 0
        elif word == "ansicpg" and number:
            self._code_page = {10000: "mac_roman", 65001: "utf-8"}.get(number, f"cp{number}")
        elif word == "fcharset" and number in _CODE_PAGES:
            self._font_code_pages[state.font] = _CODE_PAGES[number]

    def _table_word(self, word: str, number: int) -> bool:
        """Act on a control word of a table. False for any other word."""
        table = self._table
        match word:
            case "nestcell":
                table.separator += ", "
            case "nestrow":
                table.separator = "; "
            case "cell" if self._state.out is not self._out:  # In a margin or a note, a cell is read as a paragraph.
                self._state.out.close()
            case _ if self._state.out is not self._out or self._state.capture:
                return False
            case "trowd":
                table.edges, self._state = [], self._state._replace(is_in_table=True)
            case "clvmrg" | "clmrg":
                table.next_merge = word
            case "cellx":
                table.edges.append((number, table.next_merge))
                table.next_merge = ""
            case "trleft":
                table.left_edge = number
            case "cell":
                self._state, table.separator = self._state._replace(is_in_table=True), ""
                self._end_paragraph()
                table.cells.append(self._cell.as_cell())
                self._cell = self._out.inner()
            case "row":
                self._end_row()
            case _:
                return False
        return True

    def _end_row(self) -> None:
        table, grid = self._table, self._table.grid
        grid.start_row(_column(table.left_edge))
        for at, cell in enumerate(table.cells):
            edge, merge = table.edges[at] if at < len(table.edges) else (0, "")
            width = max(1, _column(edge) - grid.column)
            if not grid.merge(width, up=merge == "clvmrg", left=merge == "clmrg"):
                grid.add(cell._replace(num_columns=width))
        table.cells = []

    def _end_table(self) -> None:
        if self._table.grid.rows:
            self._out.table(self._table.grid.rows)
            self._table = _Table()


def _column(twips: int) -> int:
    """RTF gives cells' edges, not columns. Each tenth of an inch counts as one, and the writer drops empty ones."""
    return max(1, round(twips / 144) + 100)
