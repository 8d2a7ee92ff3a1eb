"""OpenDocument texts, spreadsheets and presentations."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from kvpack.errors import DocumentError
from kvpack.readers.archives import Archive, Element, attribute, beside, child, descendants, is_true, name_of
from kvpack.readers.cell_formats import iso_date
from kvpack.readers.drawings import LARGE_PICTURE
from kvpack.readers.formulas import from_xml, mathml
from kvpack.readers.grids import Cell
from kvpack.readers.open_styles import OUTLINE, Styles
from kvpack.readers.report import COMMENTS, HIDDEN, OBJECTS, PICTURES, STRUCK
from kvpack.readers.sheets import HIDDEN_CELLS, HIDDEN_SHEETS, Sheet
from kvpack.readers.slides import HIDDEN_SLIDES, NOTES_LABEL
from kvpack.readers.symbols import integer, tick_box
from kvpack.readers.writer import PLAIN, Look, Writer

_SHAPES = ("frame", "custom-shape", "rect", "ellipse", "g", "caption", "connector", "line", "polygon", "path")
_BLOCKS = (
    "automatic-styles",
    "forms",
    "tracked-changes",
    "p",
    "h",
    "list",
    "table-column",
    "table-row",
    "page",
    *_SHAPES,
)
_SIGNS = {"tab": "\t", "line-break": "\n"}
_UNSHOWN = {"ruby-text", "note-citation", "number", "script", "hidden-paragraph", "title", "desc", "binary-data"}
_CENTIMETRES = {"cm": 1.0, "mm": 0.1, "in": 2.54, "pt": 2.54 / 72}


class _List(NamedTuple):
    style: str | None
    counts: dict[int, int]
    depth: int = 0


def read_opendocument(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    if next(descendants(archive.tree("META-INF/manifest.xml"), "encryption-data"), None) is not None:
        raise DocumentError(f"{out.report.label} is locked with a password. Save a copy without one.")
    _Reader(archive).read(out)


class _Reader:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._styles = archive, Styles()
        self._controls: dict[str | None, str] = {}
        self._counts: dict[str | None, dict[int, int]] = {}  # By a list's id, and by the style of the last one.
        self._outline = _List(OUTLINE, {})
        self._num_notes = self._num_slides = 0
        self._is_in_margin = False

    def read(self, out: Writer) -> None:
        self._styles.add(shared := self._archive.tree("styles.xml"))
        self._blocks(self._archive.stream("content.xml", *_BLOCKS), out)
        if self._archive.read("mimetype").startswith(b"application/vnd.oasis.opendocument.text"):
            self._styles.add(shared)
            self._is_in_margin, margins = True, out.inner()
            for margin in shared.iterfind("{*}master-styles/*/*"):
                if name_of(margin).startswith(("header", "footer")) and attribute(margin, "display") != "false":
                    self._blocks(_blocks_in(margin), margins)
            out.add_margins(margins)

    def _blocks(
        self, elements: Iterable[Element], out: Writer, within: _List | None = None, look: Look = PLAIN
    ) -> None:
        for table, group in groupby((each for each in elements if _is_shown(each, out)), _table_of):
            if table is None:
                for element in group:
                    self._block(element, out, within, look)
            elif name_of(table.getparent()) == "spreadsheet":
                self._sheet(table, group, out)
            else:
                out.table([self._row(row, out) for row in group if name_of(row) == "table-row"])

    def _block(self, element: Element, out: Writer, within: _List | None, look: Look) -> None:
        match name_of(element):
            case "p" | "h":
                self._paragraph(element, out, within, look)
            case "list":
                self._list(element, out, within, look)
            case "automatic-styles":
                self._styles.add(element)
            case "forms":
                self._controls |= {attribute(each, "id"): _control(each) for each in element.iter()}
            case "tracked-changes":
                if next(descendants(element, "deletion"), None) is not None:
                    out.report.left_out(STRUCK)
            case "page":
                self._slide(element, out)
            case _:
                self._shape(element, out)

    def _paragraph(self, element: Element, out: Writer, within: _List | None, look: Look) -> None:
        style = attribute(element, "style-name")
        settings = self._styles.of("paragraph", style)
        if name_of(element) == "h":
            out.heading = depth = max(1, integer(attribute(element, "outline-level"), 1))
            if (
                within is None
                and settings.get("list-style-name") != ""
                and not is_true(attribute(element, "is-list-header"))
            ):
                start = attribute(element, "start-value")
                out.label = self._styles.next_label(OUTLINE, self._outline.counts, min(depth, 10), start)
        elif "is-title" in settings:
            out.heading = 1
        self._inline(element, out, self._styles.look("paragraph", style, look))
        out.close()

    def _list(self, element: Element, out: Writer, outer: _List | None, look: Look) -> None:
        style = attribute(element, "style-name") or (outer and outer.style) or None
        if outer is None:
            earlier = style if is_true(attribute(element, "continue-numbering")) else None
            key = attribute(element, "continue-list") or earlier
            outer = _List(style, self._counts.get(key, {}) if key else {})
            self._counts[style] = self._counts[attribute(element, "id")] = outer.counts
        own = _List(style, outer.counts, outer.depth + 1)
        for item in element:
            if name_of(item) == "list-item" and len(item) and name_of(item[0]) != "list":
                out.label = self._styles.next_label(style, own.counts, own.depth, attribute(item, "start-value"))
                out.depth = outer.depth
            self._blocks(_blocks_in(item), out, own, look)

    def _inline(self, parent: Element, out: Writer, look: Look) -> None:
        out.write(_collapsed(parent.text), look)
        for element in parent:
            match name := name_of(element):
                case "span":
                    self._inline(element, out, self._styles.look("text", attribute(element, "style-name"), look))
                case "s" | "tab" | "line-break":
                    out.write(_SIGNS.get(name, " "), look)
                case "note":
                    self._num_notes += 1
                    out.write(f"[^{self._num_notes}]")
                    (inner := out.inner()).write(f"[^{self._num_notes}]: ")
                    self._blocks(_blocks_in(element), inner)
                    out.aside(inner)
                case "annotation":
                    out.report.left_out(COMMENTS)
                case "control":
                    out.write(self._controls.get(attribute(element, "control")), look)
                case "fieldmark" | "fieldmark-start":
                    out.write(_field(element), look)
                case "hidden-text" if is_true(attribute(element, "is-hidden")):
                    out.report.left_out(HIDDEN)
                case "page-number" | "page-count" if self._is_in_margin or self._num_slides:
                    pass
                case _ if name in _SHAPES:
                    self._shape(element, out, is_inline=True)
                case _ if name not in _UNSHOWN:
                    self._inline(element, out, look)
            out.write(_collapsed(element.tail), look)

    def _shape(self, shape: Element, out: Writer, *, is_inline: bool = False) -> None:
        inner = out.inner() if is_inline else out
        if (embedded := child(shape, "object")) is not None:
            part = beside("", f"{attribute(embedded, 'href')}/content.xml")
            if name_of(root := self._archive.tree(part)) == "math":
                out.write(mathml(from_xml(root)))
            elif (chart := next(descendants(root, "chart"), None)) is not None:
                self._blocks(_blocks_in(chart), inner)
            else:
                out.report.left_out(OBJECTS)
        elif child(shape, "object-ole") is not None:
            out.report.left_out(OBJECTS)
        elif len(shape) and name_of(shape[0]) == "image":
            out.write(f" {shape.findtext('{*}desc') or shape.findtext('{*}title') or ''} ")
            if _length(shape, "width") * _length(shape, "height") >= LARGE_PICTURE:
                out.report.left_out(PICTURES, f"slide {self._num_slides}" if self._num_slides else None)
        self._blocks(_blocks_in(shape), inner)
        if is_inline:
            out.aside(inner)
        else:
            out.end()

    def _slide(self, page: Element, out: Writer) -> None:
        self._num_slides += 1
        out.page()
        if self._styles.of("drawing-page", attribute(page, "style-name")).get("visibility") == "hidden":
            out.report.left_out(HIDDEN_SLIDES, self._num_slides)
            return
        shapes = [each for each in page if name_of(each) in _SHAPES]
        for shape in sorted(
            shapes, key=lambda each: (not _is_title(each), _length(each, "y") // 0.5, _length(each, "x"))
        ):
            if _is_title(shape):
                self._shape(shape, inner := out.inner())
                out.paragraph(" ".join(block.text for block in inner.blocks), heading=1)
            else:
                self._shape(shape, out)
        if next(descendants(page, "annotation"), None) is not None:
            out.report.left_out(COMMENTS)
        for shape in page.iterfind("{*}notes/*"):
            if attribute(shape, "class") == "notes":
                out.label, out.depth = NOTES_LABEL, 0
                self._shape(shape, out)
                out.close()

    def _row(self, row: Element, out: Writer) -> list[Cell]:
        cells = []
        for cell in (each for each in row if name_of(each) == "table-cell"):
            self._blocks(_blocks_in(cell), inner := out.inner())
            own = inner.cell(_count(cell, "columns-spanned"), _count(cell, "rows-spanned"))
            out.report.count((len(own.text) + 1) * (_count(cell, "columns-repeated") - 1))
            cells += [own] * _count(cell, "columns-repeated")
        return cells

    def _sheet(self, table: Element, lines: Iterable[Element], out: Writer) -> None:
        sheet = Sheet(attribute(table, "name") or "", out.report)
        if self._styles.of("table", attribute(table, "style-name")).get("display") == "false":
            out.report.left_out(HIDDEN_SHEETS, sheet.name)
            return
        hidden_columns, top = bytearray(), 0
        for line in lines:
            is_hidden = attribute(line, "visibility") in ("collapse", "filter")
            if name_of(line) == "table-column":
                hidden_columns += bytes([is_hidden]) * min(
                    _count(line, "columns-repeated"), max(0, 2**14 - len(hidden_columns))
                )
                continue
            left, num_rows = 0, _count(line, "rows-repeated")
            for cell in line:
                num_columns = _count(cell, "columns-repeated")
                text = self._value(cell, out) if len(cell) and name_of(cell) == "table-cell" else ""
                if text and is_hidden:
                    sheet.put(top, left, text, is_hidden=True)
                elif text:
                    out.report.count(num_rows * num_columns - 1)
                    for column in range(left, left + num_columns):
                        if any(hidden_columns[column : column + 1]):
                            out.report.left_out(HIDDEN_CELLS, sheet.name)
                            continue
                        for row in range(top, top + num_rows):
                            sheet.put(row, column, text)
                    if (size := (_count(cell, "rows-spanned"), _count(cell, "columns-spanned"))) != (1, 1):
                        sheet.merged.append((top, left, top + size[0] - 1, left + size[1] - 1))
                left += num_columns
            top += num_rows
        sheet.write(out)

    def _value(self, cell: Element, out: Writer) -> str:
        if date := attribute(cell, "date-value"):
            return iso_date(date)
        inner, look = out.inner(), self._styles.look("table-cell", attribute(cell, "style-name"), PLAIN)
        for element in cell:
            if name_of(element) == "annotation":
                out.report.left_out(COMMENTS)
            elif name_of(element) == "p":
                self._inline(element, inner, look)
                inner.write(" ")
            else:
                out.report.left_out("pictures or charts in sheets")
        return inner.taken()


def _blocks_in(parent: Element) -> Iterator[Element]:
    for element in parent:
        if (name := name_of(element)) in _BLOCKS:
            yield element
        elif name != "annotation":
            yield from _blocks_in(element)


def _is_shown(element: Element, out: Writer) -> bool:
    for outer in element.iterancestors("{*}section", "{*}index-source-styles"):
        if attribute(outer, "display") == "none" or is_true(attribute(outer, "is-hidden")):
            out.report.left_out(HIDDEN)
            return False
    return True


def _table_of(element: Element) -> Element | None:
    return next(element.iterancestors("{*}table"), None) if name_of(element).startswith("table-") else None


def _control(control: Element) -> str:
    if name_of(control) in ("checkbox", "radio"):
        is_ticked = attribute(control, "current-state") == "checked" or is_true(attribute(control, "current-selected"))
        return tick_box(is_ticked) + (attribute(control, "label") or "") + " "
    chosen = [attribute(each, "label") or "" for each in control if is_true(attribute(each, "current-selected"))]
    return f" {attribute(control, 'current-value') or ', '.join(chosen)} "


def _field(mark: Element) -> str:
    """A tick box or a menu that came from Word."""
    values = [(attribute(each, "name"), attribute(each, "value") or "") for each in mark]
    if (attribute(mark, "type") or "").endswith("FORMCHECKBOX"):
        return tick_box(("Checkbox_Checked", "true") in values)
    chosen = integer(dict(values).get("Dropdown_Selected"))
    return "".join([text for name, text in values if name == "Dropdown_ListEntry"][chosen : chosen + 1])


def _collapsed(text: str | None) -> str | None:
    return text and text.replace("\n", " ").replace("\t", " ")


def _count(element: Element, name: str) -> int:
    return max(1, integer(attribute(element, f"number-{name}"), 1))


def _length(shape: Element, name: str) -> float:
    match = re.fullmatch(r"(-?\d+\.?\d*)(\w+)", attribute(shape, name) or "")
    return float(match[1]) * _CENTIMETRES.get(match[2], 0) if match else 0.0


def _is_title(shape: Element) -> bool:
    return attribute(shape, "class") == "title"
