"""PowerPoint's PPTX. Each slide is a page: its title, its shapes from the top down, and its speaker's notes."""

from collections.abc import Iterator

from kvpack.readers.archives import Archive, Element, Link, attribute, child, children, is_true, name_of
from kvpack.readers.drawings import note_picture, write_graphic, write_runs, write_text_body
from kvpack.readers.report import COMMENTS, HIDDEN
from kvpack.readers.symbols import integer
from kvpack.readers.writer import Writer

NOTES_LABEL = "Notes:"
HIDDEN_SLIDES = "hidden slides"
_TITLES = ("title", "ctrTitle")
_SAME_HEIGHT = 180_000  # Shapes whose tops are in the same half centimetre are read from left to right.


def read_slides(data: bytes, out: Writer) -> None:
    archive = Archive(data, out.report.label)
    links = archive.links(main := archive.main_part())
    for number, entry in enumerate(children(child(archive.tree(main), "sldIdLst"), "sldId"), 1):
        out.page()
        slide = archive.tree(part := links[attribute(entry, "id") or ""].part)
        if slide.get("show") in ("0", "false"):
            out.report.left_out(HIDDEN_SLIDES, number)
            continue
        own = archive.links(part)
        for shape in _in_order(child(slide, "cSld", "spTree")):
            _write_shape(shape, archive, own, out, number)
        for link in own.values():
            if link.kind == "comments":
                out.report.left_out(COMMENTS)
            elif link.kind == "notesSlide":
                for shape in _in_order(child(archive.tree(link.part), "cSld", "spTree")):
                    if _role(shape) == "body":
                        out.label = NOTES_LABEL
                        write_text_body(child(shape, "txBody"), out)


def _in_order(tree: Element | None) -> Iterator[Element]:
    shapes = [each for each in (() if tree is None else tree) if not name_of(each).endswith(("Pr", "Lst"))]
    places = {shape: shape.find("{*}xfrm/{*}off") for shape in shapes}
    places |= {shape: shape.find("*/{*}xfrm/{*}off") for shape, place in places.items() if place is None}

    def place_of(shape: Element) -> tuple[bool, int, int]:
        """A placeholder that keeps its layout's place comes before the shapes that were added."""
        x, y = (integer(attribute(places[shape], axis)) for axis in "xy")
        return _role(shape) not in _TITLES, y // _SAME_HEIGHT, x

    for shape in sorted(shapes, key=place_of):
        if name_of(shape) == "AlternateContent":
            yield from _in_order(child(shape, "Choice"))
        elif name_of(shape) == "grpSp" and not _is_hidden(shape):
            yield from _in_order(shape)
        else:
            yield shape


def _write_shape(shape: Element, archive: Archive, links: dict[str, Link], out: Writer, number: int) -> None:
    role, body = _role(shape), child(shape, "txBody")
    if _is_hidden(shape):
        out.report.left_out(HIDDEN)
    elif role in _TITLES:
        for paragraph in children(body, "p"):
            write_runs(paragraph, out)
            out.write(" ")
        out.heading = 1
        out.close()
    elif (graphic := child(shape, "graphic")) is not None:
        write_graphic(graphic, archive, links, out)
    elif name_of(shape) == "pic":
        note_picture(child(shape, "spPr", "xfrm", "ext"), out, f"slide {number}")
        description = attribute(shape.find("*/{*}cNvPr"), "descr") or ""
        out.paragraph(description if " " in description.strip() else "")  # One word is mostly the file's name.
    elif role != "sldNum":
        write_text_body(body, out, has_bullets=role in ("obj", "body"))


def _role(shape: Element) -> str | None:
    placeholder = shape.find("*/{*}nvPr/{*}ph")
    return None if placeholder is None else placeholder.get("type", "obj")


def _is_hidden(shape: Element) -> bool:
    return is_true(attribute(shape.find("*/{*}cNvPr"), "hidden"))
