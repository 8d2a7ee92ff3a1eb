"""OpenDocument texts, spreadsheets and presentations."""

import functools
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from kvpack.readers.archives import (
    Archive,
    Element,
    attribute,
    child,
    children,
    descendant,
    descendants,
    integer,
    is_true,
    name_of,
    outermost,
    resolve,
)
from kvpack.readers.arranging import Shape, arranged
from kvpack.readers.notation import SHIFTS, mathml, numeral, symbol_font, tick_box
from kvpack.readers.numbers import iso_date
from kvpack.readers.sheets import HIDDEN_SHEETS, MAX_COLUMNS, Sheet
from kvpack.readers.slides import BESIDE_SLIDES, HIDDEN_SLIDES, NOTES_LABEL
from kvpack.readers.writer import BULLET, COMMENTS, HIDDEN, OBJECTS, PLAIN, STRUCK, Cell, Look, Writer

_SHAPES = ("frame", "custom-shape", "rect", "ellipse", "g", "caption", "connector", "line", "polygon", "path")
_BLOCKS = ("p", "h", "list", "table-column", "table-row", "page", "automatic-styles", "forms", "tracked-changes")
_BLOCKS_AND_SHAPES = (*_BLOCKS, *_SHAPES)
_SIGNS = {"s": " ", "tab": "\t", "line-break": "\n"}
_UNSHOWN = {"ruby-text", "note-citation", "number", "script", "hidden-paragraph", "title", "desc", "binary-data"}
_CENTIMETRES = {"cm": 1.0, "mm": 0.1, "in": 2.54, "pt": 2.54 / 72}
_OUTLINE = ""  # Stands for the name of the list style that numbers headings.


def read_opendocument(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    if descendant(archive.tree("META-INF/manifest.xml"), "encryption-data") is not None:
        raise out.report.password_error()
    _Reader(archive).read(out)


class _List(NamedTuple):
    style: str | None
    counts: dict[int, int]
    """The last number at each depth."""
    depth: int = 0


class _Reader:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._styles = archive, _Styles()
        self._controls: dict[str | None, str] = {}  # What each form control shows, by its id.
        self._counts: dict[str | None, dict[int, int]] = {}  # Of each list by its id, and of the latest by its style.
        self._heading_counts: dict[int, int] = {}
        self._num_slides, self._is_in_margin = 0, False

    def read(self, out: Writer) -> None:
        self._styles.add(shared := self._archive.tree("styles.xml"))
        master = attribute(descendant(shared, "master-page"), "page-layout-name")
        layout = next((each for each in descendants(shared, "page-layout") if attribute(each, "name") == master), None)
        size = child(layout, "page-layout-properties")
        self._page_size = _centimetres(size, "page-width"), _centimetres(size, "page-height")
        self._blocks(self._archive.stream("content.xml", *_BLOCKS_AND_SHAPES), out)
        if self._archive.read("mimetype").startswith(b"application/vnd.oasis.opendocument.text"):
            self._styles.add(shared)  # The content's styles may have replaced some of the same name.
            self._is_in_margin, margins = True, out.inner()
            for margin in shared.iterfind("{*}master-styles/*/*"):
                if name_of(margin).startswith(("header", "footer")) and attribute(margin, "display") != "false":
                    self._contents(margin, margins)
            out.add_margins(margins)

    def _contents(self, parent: Element, out: Writer, within: _List | None = None) -> Writer:
        self._blocks(outermost(parent, _BLOCKS_AND_SHAPES, {"annotation"}), out, within)
        return out

    def _blocks(self, elements: Iterable[Element], out: Writer, within: _List | None = None) -> None:
        for table, group in groupby((each for each in elements if _is_shown(each, out)), _table_of):
            if table is None:
                for element in group:
                    self._block(element, out, within)
            elif name_of(table.getparent()) == "spreadsheet":
                self._sheet(table, group, out)
            else:
                out.table([list(self._cells(row, out)) for row in group if name_of(row) == "table-row"])

    def _block(self, element: Element, out: Writer, within: _List | None) -> None:
        match name_of(element):
            case "p" | "h":
                self._paragraph(element, out, within)
            case "list":
                self._list(element, out, within)
            case "automatic-styles":
                self._styles.add(element)
            case "forms":
                self._controls |= {attribute(each, "id"): _control(each) for each in element.iter()}
            case "tracked-changes":
                if descendant(element, "deletion") is not None:
                    out.report.left_out(STRUCK)
            case "page":
                self._slide(element, out)
            case _:
                self._shape(element, out)

    def _paragraph(self, element: Element, out: Writer, within: _List | None) -> None:
        settings = self._styles.settings("paragraph", style := attribute(element, "style-name"))
        if name_of(element) == "h":
            out.heading = max(1, integer(attribute(element, "outline-level"), 1))
            if within is None and settings.get("list-style-name") != "" and not is_true(element, "is-list-header"):
                headings = _List(_OUTLINE, self._heading_counts, min(out.heading, 10))
                out.label = self._styles.next_label(headings, element)
        elif "is-title" in settings:
            out.heading = 1
        self._inline(element, out, self._styles.look("paragraph", style, PLAIN))
        out.close()

    def _list(self, element: Element, out: Writer, outer: _List | None) -> None:
        style = attribute(element, "style-name") or (outer and outer.style) or None
        if outer is None:
            earlier = attribute(element, "continue-list") or (is_true(element, "continue-numbering") and style)
            outer = _List(style, self._counts.get(earlier, {}) if earlier else {})
            self._counts[style] = self._counts[attribute(element, "id")] = outer.counts
        items = _List(style, outer.counts, outer.depth + 1)
        for item in element:
            if name_of(item) == "list-item" and len(item) and name_of(item[0]) != "list":
                out.label, out.depth = self._styles.next_label(items, item), outer.depth
            self._contents(item, out, items)

    def _inline(self, parent: Element, out: Writer, look: Look) -> None:
        out.write(_collapsed(parent.text), look)
        for element in parent:
            match name := name_of(element):
                case "span":
                    self._inline(element, out, self._styles.look("text", attribute(element, "style-name"), look))
                case _ if name in _SIGNS:
                    out.write(_SIGNS[name], look)
                case "note":
                    out.aside(self._contents(element, out.footnote()))
                case "annotation":
                    out.report.left_out(COMMENTS)
                case "control":
                    out.write(self._controls.get(attribute(element, "control")), look)
                case "fieldmark" | "fieldmark-start":
                    out.write(_word_field(element), look)
                case "hidden-text" if is_true(element, "is-hidden"):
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
            root = self._archive.tree(resolve("", f"{attribute(embedded, 'href')}/content.xml"))
            if name_of(root) == "math":
                out.write(mathml(root))
            elif (chart := descendant(root, "chart")) is not None:
                self._contents(chart, inner)
            else:
                out.report.left_out(OBJECTS)
        elif child(shape, "object-ole") is not None:
            out.report.left_out(OBJECTS)
        elif len(shape) and name_of(shape[0]) == "image":
            out.write(f" {shape.findtext('{*}desc') or shape.findtext('{*}title') or ''} ")
            area = _centimetres(shape, "width") * _centimetres(shape, "height")
            out.report.picture(area, f"slide {self._num_slides}" if self._num_slides else None)
        self._contents(shape, inner)
        if is_inline:
            out.aside(inner)
        else:
            out.end()

    def _slide(self, page: Element, out: Writer) -> None:
        self._num_slides += 1
        out.page()
        if self._styles.settings("drawing-page", attribute(page, "style-name")).get("visibility") == "hidden":
            out.report.left_out(HIDDEN_SLIDES, self._num_slides)
            return
        shapes = [_placed(each) for each in page if name_of(each) in _SHAPES]
        for title in (each.element for each in shapes if attribute(each.element, "class") == "title"):
            self._shape(title, inner := out.inner())
            out.paragraph(" ".join(block.text for block in inner.blocks), heading=1)
        for shape in arranged([each for each in shapes if attribute(each.element, "class") != "title"]):
            if not shape.is_off(*self._page_size):
                self._shape(shape.element, out)
            elif shape.text:
                out.report.left_out(BESIDE_SLIDES, self._num_slides)
        if descendant(page, "annotation") is not None:
            out.report.left_out(COMMENTS)
        for shape in page.iterfind("{*}notes/*"):
            if attribute(shape, "class") == "notes":
                out.label, out.depth = NOTES_LABEL, 0
                self._shape(shape, out)
                out.close()

    def _cells(self, row: Element, out: Writer) -> Iterator[Cell]:
        for element in children(row, "table-cell"):
            inner, num_copies = self._contents(element, out.inner()), _count(element, "columns-repeated")
            cell = inner.as_cell(_count(element, "columns-spanned"), _count(element, "rows-spanned"))
            out.report.count((len(cell.text) + 1) * (num_copies - 1))
            yield from [cell] * num_copies

    def _sheet(self, table: Element, columns_and_rows: Iterable[Element], out: Writer) -> None:
        sheet = Sheet(attribute(table, "name") or "", out.report)
        if self._styles.settings("table", attribute(table, "style-name")).get("display") == "false":
            out.report.left_out(HIDDEN_SHEETS, sheet.name)
            return
        hidden_columns, top = bytearray(), 0
        for element in columns_and_rows:
            is_hidden = attribute(element, "visibility") in ("collapse", "filter")
            if name_of(element) == "table-column":
                count = min(_count(element, "columns-repeated"), MAX_COLUMNS - len(hidden_columns))
                hidden_columns += bytes([is_hidden]) * count
                continue
            left, num_rows = 0, _count(element, "rows-repeated")
            for cell in element:
                num_columns = _count(cell, "columns-repeated")
                text = self._cell_text(cell, out) if len(cell) and name_of(cell) == "table-cell" else ""
                if text and is_hidden:
                    sheet.put(top, left, text, is_hidden=True)
                elif text:
                    out.report.count(num_rows * num_columns - 1)
                    weight = self._styles.settings("table-cell", attribute(cell, "style-name")).get("font-weight")
                    for column in range(left, left + num_columns):
                        is_unseen = any(hidden_columns[column : column + 1])
                        for row in range(top, top + num_rows):
                            sheet.put(row, column, text, is_hidden=is_unseen, is_bold=weight == "bold")
                    if (size := (_count(cell, "rows-spanned"), _count(cell, "columns-spanned"))) != (1, 1):
                        sheet.merged.append((top, left, top + size[0] - 1, left + size[1] - 1))
                left += num_columns
            top += num_rows
        sheet.write(out)

    def _cell_text(self, cell: Element, out: Writer) -> str:
        inner, look = out.inner(), self._styles.look("table-cell", attribute(cell, "style-name"), PLAIN)
        for element in cell:
            if name_of(element) == "p":
                self._inline(element, inner, look)
                inner.write(" ")
            else:
                out.report.left_out(COMMENTS if name_of(element) == "annotation" else "pictures or charts in sheets")
        text = inner.as_text()  # A date that shows only a name or a year stays as it shows.
        is_whole = len(re.findall(r"\d+", text)) > 1 or not re.search(r"[^\W\d]|^\d{4}$", text)
        return iso_date(date) if (date := attribute(cell, "date-value")) and is_whole else text


def _is_shown(element: Element, out: Writer) -> bool:
    for outer in element.iterancestors("{*}section", "{*}index-source-styles"):
        if attribute(outer, "display") == "none" or is_true(outer, "is-hidden"):
            out.report.left_out(HIDDEN)
            return False
    return True


def _table_of(element: Element) -> Element | None:
    return next(element.iterancestors("{*}table"), None) if name_of(element).startswith("table-") else None


def _control(control: Element) -> str:
    if name_of(control) in ("checkbox", "radio"):
        is_ticked = attribute(control, "current-state") == "checked" or is_true(control, "current-selected")
        return tick_box(is_ticked) + (attribute(control, "label") or "") + " "
    chosen = [attribute(each, "label") or "" for each in control if is_true(each, "current-selected")]
    return f" {attribute(control, 'current-value') or ', '.join(chosen)} "


def _word_field(mark: Element) -> str:
    """What a tick box or a menu shows in a file that was converted from Word."""
    values = [(attribute(each, "name"), attribute(each, "value") or "") for each in mark]
    if (attribute(mark, "type") or "").endswith("FORMCHECKBOX"):
        return tick_box(("Checkbox_Checked", "true") in values)
    chosen = integer(dict(values).get("Dropdown_Selected"))
    return "".join([text for name, text in values if name == "Dropdown_ListEntry"][chosen : chosen + 1])


def _collapsed(text: str | None) -> str | None:
    return text and text.replace("\n", " ").replace("\t", " ")


def _count(element: Element, name: str) -> int:
    return max(1, integer(attribute(element, f"number-{name}"), 1))


def _centimetres(shape: Element, name: str) -> float:
    match = re.fullmatch(r"(-?\d+\.?\d*)(\w+)", attribute(shape, name) or "")
    return float(match[1]) * _CENTIMETRES.get(match[2], 0) if match else 0.0


def _placed(shape: Element) -> Shape:
    """A group has no place of its own, and gets that of its members."""
    own = [each for each in shape.iter() if name_of(each) in _SHAPES and attribute(each, "y")] or [shape]
    xs, ys = (
        [_centimetres(each, start) + share * _centimetres(each, size) for each in own for share in (0, 1)]
        for start, size in (("x", "width"), ("y", "height"))
    )
    return Shape(shape, (min(xs), min(ys), max(xs), max(ys)), "".join(shape.itertext()).strip())


class _Level(NamedTuple):
    """How one level of a list is numbered."""

    numerals: str | None = None
    """None for a bullet, and empty for a label without a number."""
    before: str = ""
    after: str = ""
    start: int = 1
    num_shown: int = 1
    """How many levels the label shows: 2 for "1.1"."""


class _Styles:
    def __init__(self) -> None:
        self._styles: dict[tuple[str | None, str | None], dict[str, str]] = {}  # By family and name.
        self._lists: dict[str | None, dict[int, _Level]] = {}
        self.settings, self.look = functools.cache(self._settings), functools.cache(self._look)

    def add(self, root: Element) -> None:
        self.settings.cache_clear()
        self.look.cache_clear()
        for style in descendants(root, "style"):
            properties = [child(style, f"{kind}-properties") for kind in ("text", "table", "drawing-page")]
            items = [item for each in (style, *properties) if each is not None for item in each.items()]
            key = attribute(style, "family"), attribute(style, "name")
            self._styles[key] = {name.rpartition("}")[2]: text for name, text in items}
        for style in root.iter("{*}list-style", "{*}outline-style"):
            levels = {integer(attribute(each, "level"), 1): _level(each) for each in style}
            self._lists[attribute(style, "name")] = levels
            if name_of(style) == "outline-style":
                self._lists[_OUTLINE] = levels

    def _settings(self, family: str, name: str | None) -> dict[str, str]:
        """A style's settings, with those that it inherits. The key "is-title" marks one that is based on Title."""
        settings: dict[str, str] = {}
        for _ in range(30):
            style = self._styles.get((family, name), {})
            settings = ({"is-title": ""} if name == "Title" else {}) | style | settings
            if (name := style.get("parent-style-name")) is None:
                break
        return settings

    def _look(self, family: str, name: str | None, outer: Look) -> Look:
        settings, (is_hidden, is_struck, shift, font) = self.settings(family, name), outer
        if "display" in settings:
            is_hidden = settings["display"] == "none"
        if strike := settings.get("text-line-through-style"):
            is_struck = strike != "none"
        if position := settings.get("text-position"):
            height = SHIFTS.get(position.split()[0], integer(position))
            shift = (height > 0) - (height < 0)
        face = settings.get("font-family") or re.sub(r"(?<=[a-z])\d+$", "", settings.get("font-name", ""))
        return Look(is_hidden, is_struck, shift, symbol_font(face) if face else font)

    def next_label(self, items: _List, item: Element) -> str:
        """Count the list's next item, and return its label."""
        levels, counts, depth = self._lists.get(items.style, {}), items.counts, items.depth
        level = levels.get(depth, _Level())
        for at in [at for at in counts if at > depth]:
            del counts[at]
        counts[depth] = integer(attribute(item, "start-value"), counts[depth] + 1 if depth in counts else level.start)
        if not level.numerals:
            return BULLET if level.numerals is None else (level.before + level.after).strip()
        shown = [(at, levels.get(at, _Level())) for at in range(max(1, depth - level.num_shown + 1), depth + 1)]
        numbers = [numeral(counts.setdefault(at, each.start), each.numerals) for at, each in shown if each.numerals]
        return (level.before + ".".join(numbers) + level.after).strip()


def _level(element: Element) -> _Level:
    if name_of(element) not in ("list-level-style-number", "outline-level-style"):
        return _Level()
    numerals, before, after = (attribute(element, f"num-{name}") or "" for name in ("format", "prefix", "suffix"))
    start, num_shown = (integer(attribute(element, name), 1) for name in ("start-value", "display-levels"))
    return _Level(numerals.partition(",")[0], before[:50], after[:50], start, num_shown)
