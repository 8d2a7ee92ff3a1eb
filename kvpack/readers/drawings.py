"""DrawingML, which Word and PowerPoint share: text bodies, tables, charts, diagrams and pictures."""

from kvpack.readers.archives import (
    Archive,
    Element,
    Link,
    attribute,
    child,
    children,
    descendants,
    is_true,
    name_of,
)
from kvpack.readers.cell_formats import shown_number
from kvpack.readers.formulas import office_math
from kvpack.readers.grids import Cell
from kvpack.readers.report import OBJECTS, PICTURES
from kvpack.readers.symbols import integer, numeral
from kvpack.readers.writer import BULLET, Look, Writer

# A picture of this many square centimetres may hold text or a chart, so it is named as unread. A logo is smaller.
LARGE_PICTURE = 40
_EMU_PER_CM = 360_000
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}


def write_text_body(body: Element | None, out: Writer, *, has_bullets: bool = False) -> None:
    counters: dict[int, tuple[str, int, int]] = {}  # For each level: the scheme, its start, and the last number.
    for paragraph in children(body, "p"):
        settings = child(paragraph, "pPr")
        level, numbering = integer(attribute(settings, "lvl")), child(settings, "buAutoNum")
        if not any(each.text for each in descendants(paragraph, "t")):
            continue
        counters = {own: each for own, each in counters.items() if own < level + (numbering is not None)}
        out.depth = level
        if numbering is not None:
            scheme, start = numbering.get("type", ""), integer(numbering.get("startAt"), 1)
            number = counters[level][2] + 1 if counters.get(level, ())[:2] == (scheme, start) else start
            counters[level] = scheme, start, number
            form = "({})" if "ParenBoth" in scheme else "{})" if "ParenR" in scheme else "{}."
            out.label = form.format(numeral(number, _NUMERALS.get(scheme[:7], "1")))
        elif child(settings, "buChar") is not None or (has_bullets and child(settings, "buNone") is None):
            out.label = BULLET
        write_runs(paragraph, out)
        out.close()


def write_runs(parent: Element, out: Writer, line_break: str = "\n") -> None:
    for run in parent:
        match name_of(run):
            case "br":
                out.write(line_break)
            case "r" | "fld":
                settings, text = child(run, "rPr"), run.findtext("{*}t") or ""
                height = integer(attribute(settings, "baseline"))
                # The symbol font is only for characters in the private use area.
                font = attribute(
                    child(settings, "sym" if "\uf000" <= max(text or " ") <= "\uf0ff" else "latin"), "typeface"
                )
                is_struck = attribute(settings, "strike") not in (None, "noStrike")
                out.write(text, Look(False, is_struck, (height > 0) - (height < 0), font or ""))
            case "m":
                out.write(" ".join(map(office_math, run)))
            case "AlternateContent" if len(run):
                write_runs(run[0], out)


def write_graphic(graphic: Element, archive: Archive, links: dict[str, Link], out: Writer) -> None:
    """What a frame holds: a table, a chart, a diagram or another program's file."""
    for content in children(graphic, "graphicData"):
        for each in content:
            match name_of(each):
                case "tbl":
                    out.table([_row(row, out) for row in children(each, "tr")])
                case "chart" if link := links.get(attribute(each, "id") or ""):
                    write_chart(archive.tree(link.part), out)
                case "relIds" if link := links.get(attribute(each, "dm") or ""):
                    for body in archive.tree(link.part).iterfind("{*}ptLst/{*}pt/{*}t"):
                        write_text_body(body, out, has_bullets=True)
                case "oleObj" | "AlternateContent":
                    out.report.left_out(OBJECTS, attribute(next(descendants(each, "oleObj"), None), "progId"))


def note_picture(size: Element | None, out: Writer, name: object = None) -> None:
    if integer(attribute(size, "cx")) * integer(attribute(size, "cy")) >= LARGE_PICTURE * _EMU_PER_CM**2:
        out.report.left_out(PICTURES, name)


def _row(row: Element, out: Writer) -> list[Cell]:
    cells = []
    for cell in children(row, "tc"):
        if not is_true(cell.get("hMerge")) and not is_true(cell.get("vMerge")):
            write_text_body(child(cell, "txBody"), inner := out.inner())
            cells.append(inner.cell(integer(cell.get("gridSpan"), 1), integer(cell.get("rowSpan"), 1)))
    return cells


def write_chart(chart: Element, out: Writer) -> None:
    """Its title, and the values that it plots as a table with a column for each series."""
    for title in descendants(chart, "title"):
        out.paragraph("".join(each.text or "" for each in title.iter("{*}t", "{*}v")))
    names: list[str] = []
    rows: dict[tuple[int, str], dict[int, str]] = {}
    for column, series in enumerate(descendants(chart, "ser")):
        names.append(" ".join(each.text or "" for each in descendants(child(series, "tx"), "v")))
        labels = _points(child(series, "cat")) or _points(child(series, "xVal"))
        for index, value in (_points(child(series, "val")) or _points(child(series, "yVal"))).items():
            rows.setdefault((index, labels.get(index, "")), {})[column] = value
    if not rows:
        out.report.left_out("charts")
        return
    out.report.count(len(rows) * len(names))
    table = [
        ["", *names],
        *([label, *(own.get(at, "") for at in range(len(names)))] for (_, label), own in rows.items()),
    ]
    out.table([[Cell(" ".join(text.split())) for text in row] for row in table])


def _points(data: Element | None) -> dict[int, str]:
    points: dict[int, str] = {}
    code = next((each.text for each in descendants(data, "formatCode")), None)
    for point in descendants(data, "pt"):
        text = point.findtext("{*}v") or ""
        points.setdefault(integer(point.get("idx")), shown_number(text, code) if code else text)
    return points
