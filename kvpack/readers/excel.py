"""Excel's XLSX and older XLS, with values as their cells show them.

python-calamine 0.11 is not used: it reads hidden rows and struck-out text, and gives 15% as 0.15 and $96 as 96.
"""

import functools
import io
import re
from itertools import pairwise
from typing import Any

from kvpack.readers.archives import (
    Archive,
    Element,
    attribute,
    child,
    children,
    descendant,
    descendants,
    integer,
    is_on,
    is_true,
    name_of,
    value,
)
from kvpack.readers.notation import SHIFTS, symbol_font
from kvpack.readers.numbers import iso_date, shown_number
from kvpack.readers.sheets import HIDDEN_SHEETS, MAX_COLUMNS, Sheet
from kvpack.readers.slides import write_text_body
from kvpack.readers.writer import COMMENTS, PICTURES, PLAIN, Look, Writer

_ESCAPE = re.compile(r"_x([0-9A-Ca-c][0-9A-Fa-f]{3})_")
# Formats that depend on the user's language, and are not in the file: money without its sign, and dates in East Asia.
_LOCAL_FORMATS = dict.fromkeys([5, 6, 42], "#,##0") | dict.fromkeys([7, 8, 44], "#,##0.00")
_LOCAL_FORMATS |= dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd")
# The other formats that a file names only by number (ECMA-376, 18.8.30). Those that look like General are left out.
_BUILT_IN_FORMATS = {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 46: "[h]:mm:ss"}
_BUILT_IN_FORMATS |= dict.fromkeys([14, 15, 16, 22], "yyyy-mm-dd") | dict.fromkeys([18, 19, 20, 21, 45, 47], "h:mm")
_BUILT_IN_FORMATS |= dict.fromkeys([37, 38], "#,##0;(#,##0)") | dict.fromkeys([39, 40], "#,##0.00;(#,##0.00)")
_BUILT_IN_FORMATS |= {12: "# ?/?", 13: "# ??/??", 17: "mmm-yy", 41: "#,##0;(#,##0);-", 43: "#,##0.00;(#,##0.00);-"}

_RichText = str | list[tuple[str, Look | None]]  # A plain text, or its runs. One without a look has its cell's.


def read_xlsx(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    book, links = archive.tree(main := archive.main_path()), archive.links(main)
    workbook = _Workbook(archive, main, is_true(child(book, "workbookPr"), "date1904"), out)
    for entry in children(child(book, "sheets"), "sheet"):
        if entry.get("state", "visible") != "visible":
            out.report.left_out(HIDDEN_SHEETS, entry.get("name"))
        elif link := links.get(attribute(entry, "id")):
            workbook.write_cells(link.path, name := entry.get("name", ""))
            workbook.write_attached(link.path, name)


class _Workbook:
    def __init__(self, archive: Archive, main: str, is_1904: bool, out: Writer) -> None:
        self._archive, self._is_1904, self._out = archive, is_1904, out
        styles, strings = archive.tree(archive.linked(main, "styles")), archive.linked(main, "sharedStrings")
        codes, fonts = _BUILT_IN_FORMATS | _LOCAL_FORMATS, dict(enumerate(children(child(styles, "fonts"), "font")))
        for each in children(child(styles, "numFmts"), "numFmt"):
            codes[integer(each.get("numFmtId"))] = each.get("formatCode")
        looks = {number: _look(font) for number, font in fonts.items()}
        cell_styles = {str(at): xf for at, xf in enumerate(children(child(styles, "cellXfs"), "xf"))}
        self._styles = {
            at: (codes.get(integer(xf.get("numFmtId"))) or "General", looks.get(integer(xf.get("fontId")), PLAIN))
            for at, xf in cell_styles.items()
        }
        bold = {str(number) for number, font in fonts.items() if is_on(child(font, "b"))}
        self._bold = {at for at, xf in cell_styles.items() if xf.get("fontId") in bold}
        self._strings = list(map(_rich_text, archive.stream(strings, "si"))) if strings and strings in archive else []

    def write_cells(self, path: str, name: str) -> None:
        sheet, hidden_columns, row = Sheet(name, self._out.report), bytearray(MAX_COLUMNS), -1
        for element in self._archive.stream(path, "col", "row", "mergeCell"):
            if name_of(element) == "row":
                row, column = integer(element.get("r"), row + 2) - 1, -1
                is_hidden = is_true(element, "hidden")
                for cell in element:
                    column = _column(place.rstrip("0123456789")) if (place := cell.get("r")) else column + 1
                    if len(cell):
                        is_unseen, is_bold = is_hidden or bool(hidden_columns[column]), cell.get("s") in self._bold
                        sheet.put(row, column, self._text(cell), is_hidden=is_unseen, is_bold=is_bold)
            elif name_of(element) == "col" and is_true(element, "hidden"):
                first, last = integer(element.get("min"), 1) - 1, min(integer(element.get("max")), MAX_COLUMNS)
                hidden_columns[first:last] = b"\1" * (last - first)
            elif area := re.fullmatch(r"([A-Z]+)(\d+):([A-Z]+)(\d+)", element.get("ref", "")):
                sheet.merged.append((int(area[2]) - 1, _column(area[1]), int(area[4]) - 1, _column(area[3])))
        sheet.write(self._out)

    def write_attached(self, path: str, name: str) -> None:
        """Write a sheet's text boxes, and name its comments, controls, pictures and charts as unread."""
        report = self._out.report
        for link in self._archive.links(path).values():
            if link.kind in ("comments", "threadedComment"):
                report.left_out(COMMENTS)
            elif link.kind == "ctrlProp":
                report.left_out("form controls in sheets", name)
            elif link.kind == "drawing":
                for body in descendants(drawing := self._archive.tree(link.path), "txBody"):
                    write_text_body(body, self._out)
                for tag, kind in (("pic", PICTURES), ("chart", "charts")):
                    if descendant(drawing, tag) is not None:
                        report.left_out(kind, name)

    def _text(self, cell: Element) -> str:
        (code, look), kind = self._styles.get(cell.get("s", "0"), ("General", PLAIN)), cell.get("t", "n")
        stored = None if (element := child(cell, "v")) is None else element.text
        if kind == "inlineStr":
            text = _rich_text(child(cell, "is"))
        elif stored is None:
            if kind != "str" and child(cell, "f") is not None:
                self._out.report.left_out("formulas that were saved without their values")
            return ""
        elif kind == "s":
            text = self._strings[int(stored)]
        elif kind == "n":
            text = shown_number(stored, code, is_1904=self._is_1904)
        elif kind == "b":
            text = "TRUE" if stored == "1" else "FALSE"
        else:
            text = iso_date(stored) if kind == "d" else stored
        return _shown(text, look, self._out)


def _shown(text: _RichText, cell_look: Look, out: Writer) -> str:
    if isinstance(text, str) and cell_look == PLAIN:
        return text
    inner = out.inner()
    for run, look in [(text, None)] if isinstance(text, str) else text:
        inner.write(run, look or cell_look)
    return inner.as_text()


def _rich_text(string: Element | None) -> _RichText:
    if not (runs := children(string, "r")):
        return _unescaped(string)
    return [(_unescaped(run), None if (font := child(run, "rPr")) is None else _look(font)) for run in (string, *runs)]


def _unescaped(parent: Element | None) -> str:
    text = "" if (element := child(parent, "t")) is None else element.text or ""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _look(font: Element) -> Look:
    name = value(font, "name") or value(font, "rFont") or ""
    return Look(False, is_on(child(font, "strike")), SHIFTS.get(value(font, "vertAlign") or "", 0), symbol_font(name))


@functools.lru_cache(MAX_COLUMNS)
def _column(letters: str) -> int:
    """Column A is 0, and AA is 26."""
    return functools.reduce(lambda number, letter: 26 * number + ord(letter) - ord("@"), letters[:3].upper(), 0) - 1


def read_xls(data: bytes, out: Writer) -> None:
    import xlrd

    try:
        options = {"formatting_info": True, "on_demand": True, "ragged_rows": True, "logfile": io.StringIO()}
        book = xlrd.open_workbook(file_contents=data, **options)
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise out.report.password_error() from error
        raise
    shifts = {1: 1, 2: -1}  # By xlrd's numbers for a superscript and a subscript.
    looks = [Look(False, bool(font.struck_out), shifts.get(font.escapement, 0), font.name) for font in book.font_list]

    def text_of(cell: Any, font_changes: list[tuple[int, int]]) -> str:
        style, text = book.xf_list[cell.xf_index or 0], str(cell.value)
        if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
            code = _LOCAL_FORMATS.get(style.format_key) or book.format_map[style.format_key].format_str
            text = shown_number(cell.value, code or "General", is_1904=bool(book.datemode))
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            text = str(bool(cell.value)).upper()
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            text = xlrd.error_text_from_code[cell.value]
        changes = [(0, style.font_index), *font_changes, (len(text), 0)]
        return _shown([(text[start:end], looks[font]) for (start, font), (end, _) in pairwise(changes)], PLAIN, out)

    for index in range(book.nsheets):
        if (stored := book.sheet_by_index(index)).visibility:
            out.report.left_out(HIDDEN_SHEETS, stored.name)
            continue
        sheet = Sheet(stored.name, out.report)
        sheet.merged = [(top, left, bottom - 1, right - 1) for top, bottom, left, right in stored.merged_cells]
        for row in range(stored.nrows):
            for column, cell in enumerate(stored.row(row)):
                text = text_of(cell, stored.rich_text_runlist_map.get((row, column), []))
                settings = stored.rowinfo_map.get(row), stored.colinfo_map.get(column)
                is_bold = book.font_list[book.xf_list[cell.xf_index or 0].font_index].weight > 500
                sheet.put(row, column, text, is_hidden=any(each and each.hidden for each in settings), is_bold=is_bold)
        if stored.cell_note_map:
            out.report.left_out(COMMENTS)
        sheet.write(out)
        book.unload_sheet(index)
