"""PowerPoint's PPTX, and the shapes (DrawingML) that Word and Excel share with it: text boxes, tables and charts.

Each slide is a page: its title, its other shapes, and its speaker's notes.
"""

import functools
from collections.abc import Iterator

from kvpack.readers.archives import (
    Archive,
    Element,
    Links,
    attribute,
    child,
    children,
    descendant,
    descendants,
    integer,
    is_true,
    name_of,
)
from kvpack.readers.arranging import Shape, arranged
from kvpack.readers.notation import numeral, office_math
from kvpack.readers.numbers import shown_number
from kvpack.readers.writer import BULLET, COMMENTS, HIDDEN, OBJECTS, Cell, Look, Writer

NOTES_LABEL = "Notes:"
HIDDEN_SLIDES = "hidden slides"
BESIDE_SLIDES = "text beside slides"
_TITLES = ("title", "ctrTitle")
_UNITS_PER_CM = 360_000
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}


def read_slides(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    slides = archive.links(main := archive.main_path())
    deck, tree_of = archive.tree(main), functools.lru_cache(32)(archive.tree)
    size = _centimetres(child(deck, "sldSz"), "cx", "cy")
    for number, entry in enumerate(children(child(deck, "sldIdLst"), "sldId"), 1):
        out.page()
        slide = archive.tree(path := slides[attribute(entry, "id")].path)
        if slide.get("show") in ("0", "false"):
            out.report.left_out(HIDDEN_SLIDES, number)
            continue
        links = archive.links(path)
        layout = tree_of(next((link.path for link in links.values() if link.kind == "slideLayout"), None))
        for placed in _arranged(child(slide, "cSld", "spTree"), layout):
            if not placed.is_off(*size):
                for shape in _members(placed.element):
                    _write_shape(shape, archive, links, out, number)
            elif placed.text:
                out.report.left_out(BESIDE_SLIDES, number)
        for link in links.values():
            if link.kind == "comments":
                out.report.left_out(COMMENTS)
            elif link.kind == "notesSlide":
                for shape in descendants(archive.tree(link.path), "sp"):
                    if _placeholder_type(shape) == "body":
                        out.label = NOTES_LABEL
                        write_text_body(child(shape, "txBody"), out)


def _arranged(group: Element | None, layout: Element | None = None) -> list[Shape]:
    """The titles come first. A placeholder without a place of its own has that of the slide's layout."""
    inherited = {_placeholder_index(each): _box(each) for each in descendants(layout, "sp")} | {None: None}
    shapes = []
    for each in () if group is None else group:
        if name_of(each).endswith(("Pr", "Lst")):  # The group's own settings.
            continue
        look, text = descendant(each, "rPr"), "".join(own.text or "" for own in descendants(each, "t")).strip()
        emphasis = integer(attribute(look, "sz"), 1800) + is_true(look, "b")
        box = _box(each) or inherited.get(_placeholder_index(each)) or (0, 0, 0, 0)
        shapes.append(Shape(each, box, text, emphasis))
    titles = [each for each in shapes if _placeholder_type(each.element) in _TITLES]
    return titles + arranged([each for each in shapes if each not in titles])


def _members(shape: Element) -> Iterator[Element]:
    """The shapes of a group in reading order, or else the shape itself."""
    is_group = name_of(shape) == "grpSp" and not _is_hidden(shape)
    if is_group or name_of(shape) == "AlternateContent":
        for each in _arranged(shape if is_group else child(shape, "Choice")):
            yield from _members(each.element)
    else:
        yield shape


def _box(shape: Element) -> tuple[float, float, float, float] | None:
    if (form := descendant(shape, "xfrm")) is None:
        return None
    x, y = _centimetres(child(form, "off"), "x", "y")
    width, height = _centimetres(child(form, "ext"), "cx", "cy")
    turn = (width - height) / 2 if 45 <= integer(form.get("rot")) / 60_000 % 180 < 135 else 0
    return x + turn, y - turn, x + width - turn, y + height + turn


def _centimetres(element: Element | None, *names: str) -> list[float]:
    return [integer(attribute(element, name)) / _UNITS_PER_CM for name in names]


def _placeholder_index(shape: Element) -> str | None:
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "idx")


def _placeholder_type(shape: Element) -> str | None:
    placeholder = shape.find("*/{*}nvPr/{*}ph")
    return None if placeholder is None else placeholder.get("type", "obj")


def _is_hidden(shape: Element) -> bool:
    return is_true(shape.find("*/{*}cNvPr"), "hidden")


def _write_shape(shape: Element, archive: Archive, links: Links, out: Writer, number: int) -> None:
    kind, body = _placeholder_type(shape), child(shape, "txBody")
    if _is_hidden(shape):
        out.report.left_out(HIDDEN)
    elif kind in _TITLES:
        for paragraph in children(body, "p"):
            _write_runs(paragraph, out)
            out.write(" ")
        out.heading = 1
        out.close()
    elif (graphic := child(shape, "graphic")) is not None:
        write_graphic(graphic, archive, links, out)
    elif name_of(shape) == "pic":
        out.report.picture(square_centimetres(child(shape, "spPr", "xfrm", "ext")), f"slide {number}")
        description = attribute(shape.find("*/{*}cNvPr"), "descr") or ""
        out.paragraph(description if " " in description.strip() else "")  # One word is mostly the picture's file name.
    elif kind != "sldNum":
        write_text_body(body, out, has_bullets=kind in ("obj", "body"))


def square_centimetres(extent: Element | None) -> float:
    return integer(attribute(extent, "cx")) * integer(attribute(extent, "cy")) / _UNITS_PER_CM**2


def write_text_body(body: Element | None, out: Writer, *, has_bullets: bool = False) -> None:
    counters: dict[int, tuple[str, int, int]] = {}  # For each level: the scheme, its start, and the last number.
    for paragraph in children(body, "p"):
        settings = child(paragraph, "pPr")
        level, numbering = integer(attribute(settings, "lvl")), child(settings, "buAutoNum")
        if not any(each.text for each in descendants(paragraph, "t")):
            continue
        # A paragraph ends the lists of deeper levels, and that of its own level unless it is numbered.
        counters = {at: each for at, each in counters.items() if at < level + (numbering is not None)}
        out.depth = level
        if numbering is not None:
            scheme, start = numbering.get("type", ""), integer(numbering.get("startAt"), 1)
            number = counters[level][2] + 1 if counters.get(level, ())[:2] == (scheme, start) else start
            counters[level] = scheme, start, number
            form = "({})" if "ParenBoth" in scheme else "{})" if "ParenR" in scheme else "{}."
            out.label = form.format(numeral(number, _NUMERALS.get(scheme[:7], "1")))
        elif child(settings, "buChar") is not None or (has_bullets and child(settings, "buNone") is None):
            out.label = BULLET
        _write_runs(paragraph, out)
        out.close()


def _write_runs(paragraph: Element, out: Writer) -> None:
    for run in paragraph:
        match name_of(run):
            case "br":
                out.write("\n")
            case "r" | "fld":
                settings, text = child(run, "rPr"), run.findtext("{*}t") or ""
                height = integer(attribute(settings, "baseline"))
                is_symbol = "\uf000" <= max(text or " ") <= "\uf0ff"  # Only these characters use a run's symbol font.
                font = attribute(child(settings, "sym" if is_symbol else "latin"), "typeface")
                is_struck = attribute(settings, "strike") not in (None, "noStrike")
                out.write(text, Look(False, is_struck, (height > 0) - (height < 0), font or ""))
            case "m":
                out.write(" ".join(map(office_math, run)))
            case "AlternateContent" if len(run):
                _write_runs(run[0], out)


def write_graphic(graphic: Element, archive: Archive, links: Links, out: Writer) -> None:
    """Write a table, a chart or a diagram (SmartArt). Another program's embedded file is named as unread."""
    for content in graphic.iterfind("{*}graphicData/*"):
        match name_of(content):
            case "tbl":
                out.table([list(_cells(row, out)) for row in children(content, "tr")])
            case "chart" if link := links.get(attribute(content, "id")):
                _write_chart(archive.tree(link.path), out)
            case "relIds" if link := links.get(attribute(content, "dm")):
                for body in archive.tree(link.path).iterfind("{*}ptLst/{*}pt/{*}t"):
                    write_text_body(body, out, has_bullets=True)
            case "oleObj" | "AlternateContent":
                out.report.left_out(OBJECTS, attribute(descendant(content, "oleObj"), "progId"))


def _cells(row: Element, out: Writer) -> Iterator[Cell]:
    for cell in children(row, "tc"):
        if not is_true(cell, "hMerge") and not is_true(cell, "vMerge"):
            write_text_body(child(cell, "txBody"), inner := out.inner())
            yield inner.as_cell(integer(cell.get("gridSpan"), 1), integer(cell.get("rowSpan"), 1))


def _write_chart(chart: Element, out: Writer) -> None:
    """Write a chart's titles, and the values that it plots as a table with a column for each series."""
    for title in descendants(chart, "title"):
        out.paragraph("".join(each.text or "" for each in title.iter("{*}t", "{*}v")))
    names: list[str] = []
    rows: dict[tuple[int, str], dict[int, str]] = {}  # By each category's index and label: its value in each series.
    for column, series in enumerate(descendants(chart, "ser")):
        names.append(" ".join(each.text or "" for each in descendants(child(series, "tx"), "v")))
        labels = _points(child(series, "cat")) or _points(child(series, "xVal"))
        for index, text in (_points(child(series, "val")) or _points(child(series, "yVal"))).items():
            rows.setdefault((index, labels.get(index, "")), {})[column] = text
    if not rows:
        out.report.left_out("charts")
        return
    out.report.count(len(rows) * len(names))
    table = [[label, *(row.get(at, "") for at in range(len(names)))] for (_, label), row in rows.items()]
    out.table([[Cell(" ".join(text.split())) for text in row] for row in (["", *names], *table)])


def _points(data: Element | None) -> dict[int, str]:
    """An axis may have outer levels, such as years around months. Each of their labels holds until the next."""
    code, points = next((each.text for each in descendants(data, "formatCode")), None), dict[int, str]()
    for number, level in enumerate(list(descendants(data, "lvl"))[:8] or [data]):
        own = {integer(each.get("idx")): each.findtext("{*}v") or "" for each in descendants(level, "pt")}
        label = ""
        for index in sorted(own.keys() | points.keys()):
            label = own.get(index, label if number else "")[:200]
            points[index] = f"{shown_number(label, code) if code else label} {points.get(index, '')}".strip()
    return points
