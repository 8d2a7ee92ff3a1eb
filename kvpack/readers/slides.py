"""PowerPoint's PPTX, and the shapes (DrawingML) that Word and Excel share with it: text boxes, tables and charts.

Each slide is a page: its title, its other shapes from the top down, and its speaker's notes.
"""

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
from kvpack.readers.notation import numeral, office_math
from kvpack.readers.sheets import shown_number
from kvpack.readers.writer import BULLET, COMMENTS, HIDDEN, OBJECTS, Cell, Look, Writer

NOTES_LABEL = "Notes:"
HIDDEN_SLIDES = "hidden slides"
_TITLES = ("title", "ctrTitle")
_UNITS_PER_CM = 360_000
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}


def read_slides(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    slides = archive.links(main := archive.main_path())
    for number, entry in enumerate(children(child(archive.tree(main), "sldIdLst"), "sldId"), 1):
        out.page()
        slide = archive.tree(path := slides[attribute(entry, "id")].path)
        if slide.get("show") in ("0", "false"):
            out.report.left_out(HIDDEN_SLIDES, number)
            continue
        links = archive.links(path)
        for shape in _in_reading_order(child(slide, "cSld", "spTree")):
            _write_shape(shape, archive, links, out, number)
        for link in links.values():
            if link.kind == "comments":
                out.report.left_out(COMMENTS)
            elif link.kind == "notesSlide":
                for shape in _in_reading_order(child(archive.tree(link.path), "cSld", "spTree")):
                    if _placeholder_type(shape) == "body":
                        out.label = NOTES_LABEL
                        write_text_body(child(shape, "txBody"), out)


def _in_reading_order(group: Element | None) -> Iterator[Element]:
    shapes = [each for each in (() if group is None else group) if not name_of(each).endswith(("Pr", "Lst"))]
    for shape in sorted(shapes, key=_position):
        if name_of(shape) == "AlternateContent":
            yield from _in_reading_order(child(shape, "Choice"))
        elif name_of(shape) == "grpSp" and not _is_hidden(shape):
            yield from _in_reading_order(shape)
        else:
            yield shape


def _position(shape: Element) -> tuple[bool, int, int]:
    """Shapes in the same half centimetre of height are read from the left. One placed by its layout counts as 0, 0."""
    offset = next(iter(shape.findall("{*}xfrm/{*}off") or shape.findall("*/{*}xfrm/{*}off")), None)
    x, y = (integer(attribute(offset, axis)) for axis in "xy")
    return _placeholder_type(shape) not in _TITLES, 2 * y // _UNITS_PER_CM, x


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
    points: dict[int, str] = {}
    code = next((each.text for each in descendants(data, "formatCode")), None)
    for point in descendants(data, "pt"):
        text = point.findtext("{*}v") or ""
        points.setdefault(integer(point.get("idx")), shown_number(text, code) if code else text)
    return points
