"""Word's DOCX, as its pages show it with all tracked changes accepted."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from kvpack.readers.archives import (
    Archive,
    Element,
    attribute,
    child,
    children,
    descendant,
    integer,
    is_on,
    name_of,
    outermost,
    value,
)
from kvpack.readers.notation import SHIFTS, equation_field, in_font, numeral, office_math, symbol_font, tick_box
from kvpack.readers.slides import square_centimetres, write_graphic
from kvpack.readers.writer import BULLET, COMMENTS, OBJECTS, PLAIN, STRUCK, Look, Table, TableBuilder, Writer

_BLOCKS = ("p", "tr", "altChunk")  # A paragraph, a table's row, and a file that was inserted whole.
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_UNSHOWN = {"pPr", "rPr", "sdtPr", "sdtEndPr", "rt", "rubyPr", "Fallback", "delInstrText", "tcPr"}
_PAGE_FIELD = re.compile(r"\s*(PAGE|NUMPAGES|SECTIONPAGES)\b")
_NUM_LEVELS = 9
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I", "decimalZero": "01"}
LEAST_SHIFT = 4  # In half points. Text that is raised or lowered by less is only being lined up with its neighbours.


def read_word(data: bytes, out: Writer, read_inserted: Callable[[str, bytes, Writer], None]) -> None:
    """read_inserted takes the name and the bytes of a file that was inserted whole."""
    _Reader(Archive(data, out.report.label), read_inserted).read(out)


@dataclass
class _Field:
    """A field such as a cross-reference. Its code comes first and is not shown, and then its result."""

    code: str = ""
    is_showing: bool = False


class _Reader:
    def __init__(self, archive: Archive, read_inserted: Callable[[str, bytes, Writer], None]) -> None:
        self._archive, self._main, self._read_inserted = archive, archive.main_path(), read_inserted
        self._links = archive.links(self._main)
        self._styles = _Styles(archive.tree(archive.linked(self._main, "styles")))
        self._numbering = _Numbering(archive.tree(archive.linked(self._main, "numbering")), self._styles)
        self._notes = {
            (f"{kind}Reference", attribute(note, "id")): note
            for kind in ("footnote", "endnote")
            for note in archive.tree(archive.linked(self._main, f"{kind}s"))
        }
        self._open_fields: list[_Field] = []
        self._is_in_margin = False

    def read(self, out: Writer) -> None:
        # A Fallback repeats the content before it for older programs. It is streamed only so that it can be dropped.
        elements = self._archive.stream(self._main, *_BLOCKS, "Fallback")
        self._blocks((each for each in elements if name_of(each) != "Fallback"), out)
        self._is_in_margin, margins = True, out.inner()
        for link in [link for link in self._links.values() if link.kind in ("header", "footer")]:
            self._links, self._open_fields = self._archive.links(link.path), []
            self._contents(self._archive.tree(link.path), margins)
        out.add_margins(margins)

    def _contents(self, parent: Element, out: Writer) -> Writer:
        self._blocks(outermost(parent, _BLOCKS, _UNSHOWN), out)
        return out

    def _blocks(self, elements: Iterable[Element], out: Writer) -> None:
        for table, group in groupby(elements, _table_of):
            if table is not None:
                out.table(self._table(group, out))
                continue
            for element in group:
                if name_of(element) == "p":
                    self._paragraph(element, out)
                elif link := self._links.get(attribute(element, "id")):
                    self._read_inserted(link.path, self._archive.read(link.path), out)
        out.close()

    def _table(self, rows: Iterable[Element], out: Writer) -> Table:
        table = TableBuilder()
        for row in rows:
            if child(row, "trPr", "del") is not None:
                out.report.left_out(STRUCK)
                continue
            table.start_row(max(0, integer(value(row, "trPr", "gridBefore"))))
            for cell in outermost(row, ("tc",), _UNSHOWN):
                settings = child(cell, "tcPr")
                width = max(1, integer(value(settings, "gridSpan"), 1))
                if not table.merge(width, up=_is_merged(settings, "vMerge"), left=_is_merged(settings, "hMerge")):
                    table.add(self._contents(cell, out.inner()).as_cell(width))
        return table.rows

    def _paragraph(self, element: Element, out: Writer) -> None:
        settings = child(element, "pPr")
        style, end_mark = self._styles.paragraph(settings), child(settings, "rPr")
        self._inline(element, style.look, out)
        # A paragraph whose end is deleted or hidden runs on into the next, and takes no number.
        if child(end_mark, "del") is not None or child(end_mark, "moveFrom") is not None:
            return
        if self._styles.run(end_mark, style.look).is_hidden:
            out.write(" ")
            return
        out.heading = style.heading
        if style.list_id:
            out.label, out.depth = self._numbering.next_label(style, value(settings, "pStyle"))
        out.close()

    def _inline(self, parent: Element, look: Look, out: Writer) -> None:
        for element in parent:
            match name := name_of(element):
                case "r":
                    self._inline(element, self._styles.run(child(element, "rPr"), look), out)
                case "t":
                    self._show(element.text, look, out)
                case _ if name in _UNSHOWN or name == "moveFrom":
                    pass
                case _ if name in _SIGNS:
                    self._show(_SIGNS[name], look, out)
                case "sym":
                    code = int(attribute(element, "char") or "20", 16)
                    self._show(chr(code), look._replace(font=attribute(element, "font") or ""), out)
                case "del":
                    out.report.left_out(STRUCK)
                case "fldChar":
                    self._field_mark(element, look, out)
                case "instrText" if self._open_fields:
                    self._open_fields[-1].code = (self._open_fields[-1].code + (element.text or ""))[:500]
                case "fldSimple" if self._is_page_number(attribute(element, "instr") or ""):
                    pass
                case "sdt" if (box := child(element, "sdtPr", "checkbox")) is not None:
                    self._show(tick_box(is_on(child(box, "checked"))), look._replace(font=""), out)
                case "oMath" | "oMathPara":
                    self._show(office_math(element), look, out)
                case "footnoteReference" | "endnoteReference" if not (look.is_hidden or look.is_struck):
                    if (note := self._notes.pop((name, attribute(element, "id")), None)) is not None:
                        out.aside(self._contents(note, out.footnote()))
                case "commentReference":
                    out.report.left_out(COMMENTS)
                case "OLEObject" | "control":
                    out.report.left_out(OBJECTS, element.get("ProgID") or attribute(element, "name"))
                case "drawing" | "pict" if look.is_hidden:
                    pass
                case "inline" | "anchor" if element.find("{*}graphic/*/{*}pic") is not None:
                    self._show(f" {attribute(child(element, 'docPr'), 'descr') or ''} ", PLAIN, out)
                    out.report.picture(square_centimetres(child(element, "extent")))
                case "graphic":
                    write_graphic(element, self._archive, self._links, inner := out.inner())
                    out.aside(inner)
                    self._inline(element, look, out)
                case "txbxContent":
                    out.aside(self._contents(element, out.inner()))
                case "textpath":  # WordArt, such as a watermark.
                    self._show(f" {element.get('string', '')} ", look, out)
                case _:
                    self._inline(element, look, out)

    def _show(self, text: str | None, look: Look, out: Writer) -> None:
        if not self._open_fields or all(field.is_showing for field in self._open_fields):
            out.write(text, look)

    def _field_mark(self, mark: Element, look: Look, out: Writer) -> None:
        """A mark begins a field, separates its code from its result, or ends it."""
        kind = attribute(mark, "fldCharType")
        if kind == "begin":
            if (box := child(mark, "ffData", "checkBox")) is not None:
                state = child(box, "checked")
                self._show(tick_box(is_on(child(box, "default") if state is None else state)), look, out)
            if (menu := child(mark, "ffData", "ddList")) is not None:
                chosen = integer(value(menu, "result") or value(menu, "default"))
                for entry in children(menu, "listEntry")[chosen : chosen + 1]:
                    self._show(value(entry), look, out)
            self._open_fields = [*self._open_fields[-20:], _Field()]
        elif kind == "separate" and self._open_fields:
            field = self._open_fields[-1]
            field.is_showing = not (self._is_page_number(field.code) or re.match(r"\s*FORM(CHECK|DROP)", field.code))
        elif self._open_fields and not (field := self._open_fields.pop()).is_showing:
            self._show(equation_field(field.code), look, out)

    def _is_page_number(self, code: str) -> bool:
        return self._is_in_margin and bool(_PAGE_FIELD.match(code))


def _table_of(element: Element) -> Element | None:
    return next(element.iterancestors("{*}tbl"), None) if name_of(element) == "tr" else None


def _is_merged(settings: Element | None, direction: str) -> bool:
    return (merge := child(settings, direction)) is not None and value(merge) != "restart"


def heading_level(style_name: str) -> int:
    """The level of one of Word's built-in heading styles, or else 0. Their names are English in every language."""
    return int(named[1] or 1) if (named := re.fullmatch(r"heading ?([1-9])|title", style_name.lower())) else 0


class _ParagraphStyle(NamedTuple):
    heading: int = 0
    list_id: str | None = None
    list_level: int | None = None
    look: Look = PLAIN

    def overridden(self, settings: Element | None) -> "_ParagraphStyle":
        """settings is the w:pPr of a style or of a paragraph."""
        heading, list_id, list_level, look = self
        for each in () if settings is None else settings:
            if (name := name_of(each)) == "outlineLvl":
                level = integer(value(each), _NUM_LEVELS)
                heading = level + 1 if 0 <= level < _NUM_LEVELS else 0
            elif name == "numPr":
                list_id = value(each, "numId") or list_id
                list_level = list_level if (given := value(each, "ilvl")) is None else integer(given)
        return _ParagraphStyle(heading, list_id, list_level, look)


class _Styles:
    def __init__(self, root: Element) -> None:
        self._styles = {attribute(each, "styleId"): each for each in children(root, "style")}
        self.named = functools.cache(self._named)

    def paragraph(self, settings: Element | None) -> _ParagraphStyle:
        """settings is the paragraph's w:pPr."""
        return self.named(None) if settings is None else self.named(value(settings, "pStyle")).overridden(settings)

    def run(self, settings: Element | None, outer: Look) -> Look:
        """settings is the run's w:rPr, and outer is the look of its paragraph."""
        if settings is None:
            return outer
        return _look(settings, self.named(style, outer).look if (style := value(settings, "rStyle")) else outer)

    def _named(self, style_id: str | None, outer: Look = PLAIN) -> _ParagraphStyle:
        """A style, with all that it inherits from those that it is based on."""
        # Some programs refer to a built-in style without defining it.
        result = _ParagraphStyle(0 if style_id in self._styles else heading_level(style_id or ""), look=outer)
        chain: list[Element] = []
        while style_id and (style := self._styles.get(style_id)) is not None and len(chain) < 30:
            chain.insert(0, style)
            style_id = value(style, "basedOn")
        for style in chain:
            heading = heading_level(value(style, "name") or "") or result.heading
            look = _look(child(style, "rPr"), result.look)
            result = result._replace(heading=heading, look=look).overridden(child(style, "pPr"))
        return result


def _look(settings: Element | None, outer: Look) -> Look:
    is_hidden, is_struck, shift, font = outer
    strikes = []
    for each in () if settings is None else settings:
        match name_of(each):
            case "vanish":
                is_hidden = is_on(each)
            case "strike" | "dstrike":
                strikes.append(is_on(each))
            case "vertAlign":
                shift = SHIFTS.get(value(each) or "", 0)
            case "position" if abs(height := integer(value(each))) >= LEAST_SHIFT:
                shift = 1 if height > 0 else -1
            case "rFonts" if name := attribute(each, "ascii") or attribute(each, "hAnsi"):
                font = symbol_font(name)
    return Look(is_hidden, any(strikes) if strikes else is_struck, shift, font)


class _Level(NamedTuple):
    """How one level of a list is numbered."""

    start: int = 1
    number_format: str = "decimal"
    template: str = ""
    """The label, with %1 for the number at the first level, and so on."""
    style_id: str | None = None
    is_all_decimal: bool = False
    restarts_after: int = _NUM_LEVELS
    font: str = ""


class _List(NamedTuple):
    levels: dict[int, _Level]
    counts: dict[int, int]
    """The last number at each level. Lists of one definition share these, and so count on from each other."""
    restarts: dict[int, int]
    """The numbers at which levels start again, the first time that this list uses them."""


class _Numbering:
    """The numbers of list items and clauses. Word stores only the rules for them."""

    def __init__(self, root: Element, styles: _Styles) -> None:
        self._definitions = {attribute(each, "abstractNumId"): each for each in children(root, "abstractNum")}
        self._lists = {attribute(each, "numId"): each for each in children(root, "num")}
        self._styles, self._list = styles, functools.cache(self._read_list)
        self._counts: dict[str | None, dict[int, int]] = {}

    def next_label(self, style: _ParagraphStyle, style_id: str | None) -> tuple[str, int]:
        """The label of the next paragraph in this style, and its depth."""
        levels, counts, restarts = self._list(style.list_id)
        of_style = (at for at, level in levels.items() if style_id and level.style_id == style_id)
        depth = next(of_style, 0) if style.list_level is None else style.list_level
        if (level := levels.get(depth)) is None:
            return "", 0
        for at in [at for at in counts if at > depth and depth < levels.get(at, _Level()).restarts_after]:
            del counts[at]
        for at in range(depth):
            counts.setdefault(at, levels.get(at, _Level()).start)
        counts[depth] = restarts.pop(depth, counts[depth] + 1 if depth in counts else level.start)
        if level.number_format == "bullet":
            sign = in_font(level.template, level.font)
            return sign if sign in ("☐", "☑", "☒") else BULLET, depth

        def number(match: re.Match[str]) -> str:
            shown = levels.get(at := int(match[1]) - 1, _Level())
            numerals = "1" if level.is_all_decimal else _NUMERALS.get(shown.number_format, "1")
            return "" if shown.number_format == "none" else numeral(counts.get(at, shown.start), numerals)

        return re.sub(r"%([1-9])", number, level.template[:100]).strip(), depth

    def _read_list(self, list_id: str | None) -> _List:
        key = value(self._lists.get(list_id), "abstractNumId")
        if style_id := value(self._definitions.get(key), "numStyleLink"):
            key = value(self._lists.get(self._styles.named(style_id).list_id), "abstractNumId") or key
        overrides = children(self._lists.get(list_id), "lvlOverride")
        elements = [each for parent in (self._definitions.get(key), *overrides) for each in children(parent, "lvl")]
        levels = {at: _level(each) for each in elements if 0 <= (at := integer(attribute(each, "ilvl"))) < _NUM_LEVELS}
        starts = ((integer(attribute(each, "ilvl")), value(each, "startOverride")) for each in overrides)
        restarts = {at: integer(start) for at, start in starts if start is not None}
        levels |= {at: levels[at]._replace(start=start) for at, start in restarts.items() if at in levels}
        return _List(levels, self._counts.setdefault(key, {}), restarts)


def _level(element: Element) -> _Level:
    return _Level(
        integer(value(element, "start")),
        value(descendant(element, "numFmt")) or "decimal",
        value(element, "lvlText") or "",
        value(element, "pStyle"),
        is_on(child(element, "isLgl")),
        integer(value(element, "lvlRestart"), _NUM_LEVELS),
        attribute(child(element, "rPr", "rFonts"), "ascii") or "",
    )
