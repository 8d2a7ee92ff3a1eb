"""Word's DOCX, as its pages show it with all tracked changes accepted."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from kvpack.readers.archives import Archive, Element, attribute, child, children, name_of
from kvpack.readers.drawings import note_picture, write_graphic
from kvpack.readers.formulas import equation_field, office_math
from kvpack.readers.grids import Cell
from kvpack.readers.report import COMMENTS, OBJECTS, STRUCK
from kvpack.readers.symbols import integer, tick_box
from kvpack.readers.word_styles import Numbering, Styles, is_on, value
from kvpack.readers.writer import Embed, Look, Writer

_BLOCKS = ("p", "tr", "altChunk")
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_UNSHOWN = {"pPr", "rPr", "sdtPr", "sdtEndPr", "rt", "rubyPr", "Fallback", "delInstrText", "tcPr"}
_PAGE_FIELD = re.compile(r"\s*(PAGE|NUMPAGES|SECTIONPAGES)\b")


@dataclass
class _Field:
    """A field's code comes first, and is not shown. Then comes its result."""

    code: str = ""
    shows: bool = False


def read_word(data: bytes, out: Writer, embed: Embed) -> None:
    archive = Archive(data, out.report.label)
    _Reader(archive, archive.main_part(), embed).read(out)


class _Reader:
    def __init__(self, archive: Archive, part: str, embed: Embed) -> None:
        self._archive, self._part, self._embed, self._links = archive, part, embed, archive.links(part)
        self._styles = Styles(archive.tree(archive.linked(part, "styles")))
        self._numbering = Numbering(archive.tree(archive.linked(part, "numbering")), self._styles)
        self._notes = {
            (kind, attribute(note, "id")): note
            for kind in ("footnote", "endnote")
            for note in archive.tree(archive.linked(part, f"{kind}s"))
        }
        self._num_notes = 0
        self._fields: list[_Field] = []
        self._is_in_margin = False

    def read(self, out: Writer) -> None:
        elements = self._archive.stream(self._part, *_BLOCKS, "Fallback")  # A copy, for older readers.
        self._blocks((each for each in elements if name_of(each) != "Fallback"), out)
        margins = out.inner()
        self._is_in_margin = True
        for link in [link for link in self._links.values() if link.kind in ("header", "footer")]:
            self._links, self._fields = self._archive.links(link.part), []
            self._blocks(_blocks_in(self._archive.tree(link.part)), margins)
        out.add_margins(margins)

    def _blocks(self, elements: Iterable[Element], out: Writer) -> None:
        for table, group in groupby(elements, _table_of):
            if table is not None:
                out.table(self._rows(group, out))
                continue
            for element in group:
                if name_of(element) == "p":
                    self._paragraph(element, out)
                elif link := self._links.get(attribute(element, "id") or ""):
                    self._embed(link.part, self._archive.read(link.part), out)
        out.close()

    def _rows(self, elements: Iterable[Element], out: Writer) -> list[list[Cell]]:
        rows: list[list[Cell]] = []
        tops: dict[int, tuple[list[Cell], int]] = {}  # Where the cell that last started in each column is.
        for element in elements:
            settings = child(element, "trPr")
            if child(settings, "del") is not None:
                out.report.left_out(STRUCK)
                continue
            column = max(0, integer(value(settings, "gridBefore")))
            row, above, tops = [Cell("", column)] if column else [], tops, {}
            for cell in _blocks_in(element, ("tc",)):
                own = child(cell, "tcPr")
                width = max(1, integer(value(own, "gridSpan"), 1))
                if _continues(own, "vMerge") and column in above:
                    top, at = tops[column] = above[column]
                    top[at] = top[at]._replace(num_rows=top[at].num_rows + 1)
                elif _continues(own, "hMerge") and row:
                    row[-1] = row[-1]._replace(num_columns=row[-1].num_columns + width)
                else:
                    self._blocks(_blocks_in(cell), inner := out.inner())
                    tops[column] = row, len(row)
                    row.append(inner.cell(width))
                column += width
            rows.append(row)
        return rows

    def _paragraph(self, element: Element, out: Writer) -> None:
        own = child(element, "pPr")
        settings, mark = self._styles.settings(own), child(own, "rPr")
        self._inline(element, settings.look, out)
        # A paragraph whose end is deleted or hidden runs on into the next, and takes no number.
        if mark is not None and (child(mark, "del") is not None or child(mark, "moveFrom") is not None):
            return
        if self._styles.look(mark, settings.look).is_hidden:
            out.write(" ")
            return
        out.heading = settings.heading
        if settings.list_id:
            out.label, out.depth = self._numbering.next_label(settings, value(own, "pStyle"))
        out.close()

    def _inline(self, parent: Element, look: Look, out: Writer) -> None:
        for element in parent:
            match name := name_of(element):
                case "r":
                    self._inline(element, self._styles.look(child(element, "rPr"), look), out)
                case "t":
                    self._show(element.text, look, out)
                case _ if name in _UNSHOWN:
                    pass
                case _ if name in _SIGNS:
                    self._show(_SIGNS[name], look, out)
                case "sym":
                    code = int(attribute(element, "char") or "20", 16)
                    self._show(chr(code), look._replace(font=attribute(element, "font") or ""), out)
                case "del":
                    out.report.left_out(STRUCK)
                case "moveFrom":
                    pass
                case "fldChar":
                    self._field_mark(element, look, out)
                case "instrText" if self._fields:
                    self._fields[-1].code = (self._fields[-1].code + (element.text or ""))[:500]
                case "fldSimple" if self._is_page_number(attribute(element, "instr") or ""):
                    pass
                case "sdt" if (box := child(element, "sdtPr", "checkbox")) is not None:
                    self._show(tick_box(is_on(child(box, "checked"))), look._replace(font=""), out)
                case "oMath" | "oMathPara":
                    self._show(office_math(element), look, out)
                case "footnoteReference" | "endnoteReference" if not (look.is_hidden or look.is_struck):
                    self._note(name.removesuffix("Reference"), attribute(element, "id"), out)
                case "commentReference":
                    out.report.left_out(COMMENTS)
                case "OLEObject" | "control":
                    out.report.left_out(OBJECTS, element.get("ProgID") or attribute(element, "name"))
                case "drawing" | "pict" if look.is_hidden:
                    pass
                case "inline" | "anchor" if element.find("{*}graphic/*/{*}pic") is not None:
                    self._show(f" {attribute(child(element, 'docPr'), 'descr') or ''} ", Look(), out)
                    note_picture(child(element, "extent"), out)
                case "graphic":
                    write_graphic(element, self._archive, self._links, inner := out.inner())
                    out.aside(inner)
                    self._inline(element, look, out)
                case "txbxContent":
                    self._blocks(_blocks_in(element), inner := out.inner())
                    out.aside(inner)
                case "textpath":
                    self._show(f" {element.get('string', '')} ", look, out)
                case _:
                    self._inline(element, look, out)

    def _show(self, text: str | None, look: Look, out: Writer) -> None:
        if not self._fields or all(field.shows for field in self._fields):
            out.write(text, look)

    def _field_mark(self, mark: Element, look: Look, out: Writer) -> None:
        kind = attribute(mark, "fldCharType")
        if kind == "begin":
            if (box := child(mark, "ffData", "checkBox")) is not None:
                state = child(box, "checked")
                self._show(tick_box(is_on(child(box, "default") if state is None else state)), look, out)
            if (menu := child(mark, "ffData", "ddList")) is not None:
                chosen = integer(value(menu, "result") or value(menu, "default"))
                for entry in children(menu, "listEntry")[chosen : chosen + 1]:
                    self._show(attribute(entry, "val"), look, out)
            self._fields = [*self._fields[-20:], _Field()]
        elif kind == "separate" and self._fields:
            code = self._fields[-1].code
            self._fields[-1].shows = not (self._is_page_number(code) or re.match(r"\s*FORM(CHECK|DROP)", code))
        elif self._fields and not (field := self._fields.pop()).shows:
            self._show(equation_field(field.code), look, out)

    def _is_page_number(self, code: str) -> bool:
        return self._is_in_margin and bool(_PAGE_FIELD.match(code))

    def _note(self, kind: str, note_id: str | None, out: Writer) -> None:
        """A note follows its paragraph, so that both fall in one part."""
        if (note := self._notes.pop((kind, note_id), None)) is not None:
            self._num_notes += 1
            out.write(f"[^{self._num_notes}]")
            (inner := out.inner()).write(f"[^{self._num_notes}]: ")
            self._blocks(_blocks_in(note), inner)
            out.aside(inner)


def _blocks_in(parent: Element, names: tuple[str, ...] = _BLOCKS) -> Iterator[Element]:
    """The outermost elements of these names. Tables and content controls stand around them."""
    for element in parent:
        if (name := name_of(element)) in names:
            yield element
        elif name not in _UNSHOWN:
            yield from _blocks_in(element, names)


def _table_of(element: Element) -> Element | None:
    return next(element.iterancestors("{*}tbl"), None) if name_of(element) == "tr" else None


def _continues(settings: Element | None, merge: str) -> bool:
    return (own := child(settings, merge)) is not None and attribute(own, "val") != "restart"
