"""Excel's XLSX and older XLS, with values as their cells show them."""

import functools
import io
import re

from kvpack.errors import DocumentError
from kvpack.readers.archives import (
    Archive,
    Element,
    attribute,
    child,
    children,
    descendants,
    is_true,
    name_of,
)
from kvpack.readers.cell_formats import iso_date, shown_number
from kvpack.readers.drawings import write_text_body
from kvpack.readers.report import COMMENTS, PICTURES
from kvpack.readers.sheets import HIDDEN_SHEETS, Sheet
from kvpack.readers.symbols import integer, symbol_font
from kvpack.readers.word_styles import is_on, value
from kvpack.readers.writer import PLAIN, Look, Writer

_UNCOMPUTED = "formulas that were saved without their values"
_MAX_COLUMNS = 16_384
_ESCAPE = re.compile(r"_x([0-9A-Ca-c][0-9A-Fa-f]{3})_")
_SHIFTS = {"superscript": 1, "subscript": -1}
# Formats whose code depends on the language, and is not in the file: dates in East Asia, and money.
_LOCAL_FORMATS = dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd") | {5: "#,##0", 6: "#,##0"}
_LOCAL_FORMATS |= {7: "#,##0.00", 8: "#,##0.00", 44: "#,##0.00", 42: "#,##0"}


def read_excel(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    book, links = archive.tree(main := archive.main_part()), archive.links(main)
    reader = _Reader(archive, main, is_true(attribute(child(book, "workbookPr"), "date1904")), out)
    for entry in children(child(book, "sheets"), "sheet"):
        if entry.get("state", "visible") != "visible":
            out.report.left_out(HIDDEN_SHEETS, entry.get("name"))
        elif link := links.get(attribute(entry, "id") or ""):
            reader.read(link.part, Sheet(entry.get("name", ""), out.report))


class _Reader:
    def __init__(self, archive: Archive, main: str, is_1904: bool, out: Writer) -> None:
        from openpyxl.styles.numbers import BUILTIN_FORMATS

        self._archive, self._is_1904, self._out = archive, is_1904, out
        styles = archive.tree(archive.linked(main, "styles"))
        own = {
            integer(each.get("numFmtId")): each.get("formatCode")
            for each in children(child(styles, "numFmts"), "numFmt")
        }
        codes, fonts = (
            BUILTIN_FORMATS | _LOCAL_FORMATS | own,
            dict(enumerate(map(_look, children(child(styles, "fonts"), "font")))),
        )
        self._styles = {
            str(at): (
                codes.get(integer(each.get("numFmtId"))) or "General",
                fonts.get(integer(each.get("fontId")), PLAIN),
            )
            for at, each in enumerate(children(child(styles, "cellXfs"), "xf"))
        }
        strings = archive.linked(main, "sharedStrings")
        self._strings = (
            [_runs(each) for each in archive.stream(strings, "si")] if strings and strings in archive else []
        )

    def read(self, part: str, sheet: Sheet) -> None:
        hidden_columns, number = bytearray(_MAX_COLUMNS), -1
        for element in self._archive.stream(part, "col", "row", "mergeCell"):
            if (name := name_of(element)) == "row":
                number, column, is_hidden = (
                    integer(element.get("r"), number + 2) - 1,
                    -1,
                    is_true(element.get("hidden")),
                )
                for cell in element:
                    column = _column(place.rstrip("0123456789")) if (place := cell.get("r")) else column + 1
                    if len(cell):
                        sheet.put(number, column, self._text(cell), is_hidden=is_hidden or bool(hidden_columns[column]))
            elif name == "col" and is_true(element.get("hidden")):
                first, last = integer(element.get("min"), 1) - 1, min(integer(element.get("max")), _MAX_COLUMNS)
                hidden_columns[first:last] = b"\1" * (last - first)
            elif area := re.fullmatch(r"([A-Z]+)(\d+):([A-Z]+)(\d+)", element.get("ref", "")):
                sheet.merged.append((int(area[2]) - 1, _column(area[1]), int(area[4]) - 1, _column(area[3])))
        sheet.write(self._out)
        for link in self._archive.links(part).values():
            if link.kind in ("comments", "threadedComment"):
                self._out.report.left_out(COMMENTS)
            elif link.kind == "ctrlProp":
                self._out.report.left_out("form controls in sheets", sheet.name)
            elif link.kind == "drawing":
                self._drawing(self._archive.tree(link.part), sheet.name)

    def _drawing(self, drawing: Element, name: str) -> None:
        for body in descendants(drawing, "txBody"):
            write_text_body(body, self._out)
        for tag, kind in (("pic", PICTURES), ("chart", "charts")):
            if next(descendants(drawing, tag), None) is not None:
                self._out.report.left_out(kind, name)

    def _text(self, cell: Element) -> str:
        (code, look), kind = self._styles.get(cell.get("s", "0"), ("General", PLAIN)), cell.get("t", "n")
        stored = None if (own := child(cell, "v")) is None else own.text
        runs: _Runs
        if kind == "inlineStr":
            runs = _runs(child(cell, "is"))
        elif stored is None:
            if kind != "str" and child(cell, "f") is not None:
                self._out.report.left_out(_UNCOMPUTED)
            return ""
        elif kind == "s":
            runs = self._strings[int(stored)]
        elif kind == "n":
            runs = shown_number(stored, code, is_1904=self._is_1904)
        else:
            runs = iso_date(stored) if kind == "d" else str(stored == "1").upper() if kind == "b" else stored
        if isinstance(runs, str) and look == PLAIN:
            return runs
        inner = self._out.inner()
        for text, own_look in [(runs, None)] if isinstance(runs, str) else runs:
            inner.write(text, own_look or look)
        return inner.taken()


_Runs = str | list[tuple[str, Look | None]]  # A text, or its pieces with their own looks.


def _runs(string: Element | None) -> _Runs:
    if not (runs := children(string, "r")):
        return _unescaped(string)
    return [(_unescaped(run), None if (font := child(run, "rPr")) is None else _look(font)) for run in runs]


def _unescaped(parent: Element | None) -> str:
    text = "" if (own := child(parent, "t")) is None else own.text or ""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _look(font: Element) -> Look:
    name = value(font, "name") or value(font, "rFont") or ""
    return Look(False, is_on(child(font, "strike")), _SHIFTS.get(value(font, "vertAlign") or "", 0), symbol_font(name))


@functools.lru_cache(_MAX_COLUMNS)
def _column(letters: str) -> int:
    return functools.reduce(lambda number, letter: 26 * number + ord(letter) - ord("@"), letters[:3].upper(), 0) - 1


def read_old_excel(data: bytes, out: Writer) -> None:
    import xlrd

    try:
        book = xlrd.open_workbook(
            file_contents=data, formatting_info=True, on_demand=True, ragged_rows=True, logfile=io.StringIO()
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise DocumentError(f"{out.report.label} is locked with a password. Save a copy without one.") from error
        raise
    for index in range(book.nsheets):
        if (own := book.sheet_by_index(index)).visibility:
            out.report.left_out(HIDDEN_SHEETS, own.name)
            continue
        sheet = Sheet(own.name, out.report)
        sheet.merged = [(top, left, bottom - 1, right - 1) for top, bottom, left, right in own.merged_cells]
        for row in range(own.nrows):
            for column, cell in enumerate(own.row(row)):
                style, text = book.xf_list[cell.xf_index or 0], str(cell.value)
                if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                    code = _LOCAL_FORMATS.get(style.format_key) or book.format_map[style.format_key].format_str
                    text = shown_number(cell.value, code or "General", is_1904=bool(book.datemode))
                elif cell.ctype in (xlrd.XL_CELL_BOOLEAN, xlrd.XL_CELL_ERROR):
                    is_error = cell.ctype == xlrd.XL_CELL_ERROR
                    text = xlrd.error_text_from_code[cell.value] if is_error else str(bool(cell.value)).upper()
                fonts = [font for _, font in own.rich_text_runlist_map.get((row, column), ())]
                starts = [0, *(start for start, _ in own.rich_text_runlist_map.get((row, column), ())), len(text)]
                inner = out.inner()
                for at, font in enumerate(book.font_list[number] for number in (style.font_index, *fonts)):
                    shift = {1: 1, 2: -1}.get(font.escapement, 0)
                    inner.write(text[starts[at] : starts[at + 1]], Look(False, bool(font.struck_out), shift, font.name))
                lines = own.rowinfo_map.get(row), own.colinfo_map.get(column)
                if text:
                    sheet.put(row, column, inner.taken(), is_hidden=any(each and each.hidden for each in lines))
        if own.cell_note_map:
            out.report.left_out(COMMENTS)
        sheet.write(out)
        book.unload_sheet(index)
