"""HTML as a browser shows it, parsed by Lexbor."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from selectolax.lexbor import LexborHTMLParser, LexborNode

from kvpack.errors import DocumentError
from kvpack.readers.css import Style, Styles
from kvpack.readers.formulas import MathNode, mathml
from kvpack.readers.grids import Cell
from kvpack.readers.report import HIDDEN, OBJECTS
from kvpack.readers.symbols import integer, numeral, symbol_font, tick_box
from kvpack.readers.writer import BULLET, PLAIN, Look, Writer

MAX_TAGS = 1_500_000  # Start tags and attributes. The parsed page takes up to 500 bytes for each.
MAX_DEPTH = 5_000  # For each start tag, the parser looks through all that are open.

_BLOCKS = """address article aside blockquote body caption center dd details dialog dir div dl dt fieldset figcaption
figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li listing main menu nav ol p pre section summary table td
th tr ul xmp"""
_IS_BLOCK = set(_BLOCKS.split())
_UNSHOWN = {"head", "script", "style", "template", "noscript", "title", "datalist", "rt", "rp", "noframes", "-comment"}
_LEAVES = {"br", "img", "input", "select", "svg", "math", "iframe", "frame", "object", "embed", "progress", "meter"}
_NEEDS_NO_END = "area|base|br|col|embed|hr|img|input|link|meta|param|source|track|wbr"
_TAG = re.compile(rf"(?i)<(/?)(?!(?:{_NEEDS_NO_END}|p|li|dd|dt|t[dhr]|option|a)\b)([a-z][^\s/<>]*)[^<>]*(?<!/)>")
_EMPTY_TAG = re.compile(rf"(?i)<(?!(?:{_NEEDS_NO_END})\b)([a-z][\w:]*+)([^<>]*)/>")
_SPACES = re.compile(r"[ \t\n\r\f]+")
_NUMERALS = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A", "lower-roman": "i"}
_NUMERALS |= {"upper-roman": "I", "decimal": "1", "decimal-leading-zero": "01"}
_SHIFTS = {"sup": 1, "super": 1, "sub": -1}

Attributes = dict[str, str | None]


@dataclass
class _List:
    style: str | None
    """Its numerals. None for bullets."""
    number: int
    step: int
    depth: int


class _Context(NamedTuple):
    """What an element hands down to those in it."""

    out: Writer
    look: Look = PLAIN
    keeps_lines: bool = False
    spaces_children: bool = False
    items: _List | None = None
    rows: list[list[Cell]] | None = None


# An element's work is a generator that yields each child to be read. Pages nest deeper than Python's calls can.
_Steps = Iterator[tuple[LexborNode, _Context]]


def read_html(html: str, out: Writer, linked_sheet: Callable[[str], str] | None = None) -> None:
    """linked_sheet gives the style sheet at an address, where the page comes with its sheets."""
    num_tags = _check_size(html, out.report.label)
    if re.search(r"<\?xml|xmlns=", html[:1000]):  # As HTML, XHTML's <title/> would swallow the page.
        html = _EMPTY_TAG.sub(r"<\1\2></\1>", html)
    tree = LexborHTMLParser(html)
    if not out.blocks and (title := tree.css_first("head > title")):
        out.title = out.title or title.text()
    sheets = [
        node.text() if node.tag == "style" else linked_sheet(node.attrs.get("href") or "") if linked_sheet else ""
        for node in tree.css("style, link[rel~=stylesheet i]")
        if node.attrs.get("media") != "print"
    ]
    page = _Page(tree, Styles(tree, sheets, num_tags))
    stack = [page.element(tree.root, _Context(out))] if tree.root else []
    while stack:
        if (step := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(page.element(*step))
    out.close()


def _check_size(html: str, label: str) -> int:
    if (num_tags := html.count("<") - html.count("</")) + html.count("=") > MAX_TAGS:
        raise DocumentError(f"{label} has more than {MAX_TAGS:,} tags and attributes. Split it into smaller files.")
    counts: dict[str, int] = {}
    depth = 0
    for match in _TAG.finditer(html) if num_tags > MAX_DEPTH else ():
        name, step = match[2].lower(), -1 if match[1] else 1
        if name in ("p", "td", "table") or (count := counts.get(name, 0) + step) < 0:
            continue
        counts[name], depth = count, depth + step
        if depth > MAX_DEPTH:
            raise DocumentError(f"{label} has more than {MAX_DEPTH:,} tags open at once. Save it as text or PDF.")
    return num_tags


class _Page:
    def __init__(self, tree: LexborHTMLParser, styles: Styles) -> None:
        self._styles = styles
        controls = tree.css("[aria-controls], [data-target], [data-bs-target]")
        self._folded = {
            name.lstrip("#")
            for node in controls
            for key in ("aria-controls", "data-target", "data-bs-target")
            for name in (node.attrs.get(key) or "").split()
        }

    def element(self, node: LexborNode, context: _Context) -> _Steps:
        tag, attributes, out = node.tag or "", node.attributes, context.out
        style = self._styles.of(node.mem_id, attributes.get("style"))
        if self._is_hidden(tag, attributes, style):
            if tag not in _LEAVES and node.text(strip=True):
                out.report.left_out(HIDDEN)
            if tag in ("td", "th") and "display" not in style and "hidden" not in attributes and context.rows:
                context.rows[-1].append(Cell(""))
            return
        if attributes.get("aria-hidden") == "true" and (_has_formula(node.prev) or _has_formula(node.next)):
            return  # KaTeX and MathJax draw a formula again, in pieces.
        display = style.get("display", "block" if tag in _IS_BLOCK else "inline")
        is_block = tag in _IS_BLOCK or display in ("block", "flex", "grid", "list-item", "table", "table-row")
        is_apart = context.spaces_children or display != "inline" or tag in ("button", "label", "textarea")
        if style or tag in ("s", "del", "strike", "sup", "sub", "font", "textarea") or context.spaces_children:
            keeps_lines = context.keeps_lines or tag == "textarea" or style.get("white-space", "").startswith("pre")
            look, spaces = _look(tag, attributes, style, context.look), "flex" in display or "grid" in display
            context = context._replace(look=look, keeps_lines=keeps_lines, spaces_children=spaces)
        if out.is_code:
            is_block = is_apart = False
        if is_block:
            out.end()
        elif is_apart:
            out.write(" ")
        if tag in _LEAVES or (tag in ("i", "span") and node.first_child is None):
            out.write(_leaf(node, tag, attributes, out), context.look)
        else:
            yield from self._content(node, tag, attributes, style, context)
        if is_block:
            out.end()
        elif is_apart or (out.is_code and tag in _IS_BLOCK):
            out.write("\n" if out.is_code else " ")

    def _is_hidden(self, tag: str, attributes: Attributes, style: Style) -> bool:
        """Text that a click or a search unfolds is not hidden, nor is a page that waits for its script."""
        is_hidden = style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")
        is_hidden |= (attributes.get("hidden", "until-found") or "").lower() != "until-found" or "mso-hide" in style
        if not is_hidden or tag in ("html", "body", "math"):
            return False
        return attributes.get("role") != "tabpanel" and attributes.get("id") not in self._folded

    def _content(self, node: LexborNode, tag: str, attributes: Attributes, style: Style, context: _Context) -> _Steps:
        out = context.out
        if tag == "table":
            rows: list[list[Cell]] = []
            # A footer is shown last, wherever it is written.
            yield from sorted(_children(node, context._replace(rows=rows)), key=lambda step: step[0].tag == "tfoot")
            out.table(rows, is_layout=attributes.get("role") in ("presentation", "none"))
        elif tag in ("td", "th") and context.rows:
            yield from _children(node, context._replace(out=(inner := out.inner()), items=None))
            num_rows = integer(attributes.get("rowspan"), 1) or 65534  # 0 is all that are left.
            context.rows[-1].append(inner.cell(integer(attributes.get("colspan"), 1), num_rows))
        elif tag in ("thead", "tbody", "tfoot") and context.rows is not None:
            first = len(context.rows)
            yield from _children(node, context)
            for at in range(first, len(context.rows)):  # No cell reaches into the next group of rows.
                left = len(context.rows) - at
                context.rows[at] = [c._replace(num_rows=left) if c.num_rows > left else c for c in context.rows[at]]
        elif tag in ("ol", "ul", "menu"):
            yield from _children(node, context._replace(items=_list(node, attributes, style, context.items)))
        elif tag in ("pre", "xmp", "listing") and not out.is_code:
            out.is_code = True
            yield from _children(node, context._replace(keeps_lines=True))
            out.end()
            out.is_code = False
        else:
            is_heading = len(tag) == 2 and tag[0] == "h" and tag[1] in "123456"
            if tag == "tr" and context.rows is not None:
                context.rows.append([])
            elif tag == "li":
                out.label, out.depth = (
                    _label(context.items, attributes, style),
                    context.items.depth if context.items else 0,
                )
            elif is_heading:
                out.heading = int(tag[1])
            out.write('"' if tag == "q" else "", context.look)
            yield from _children(node, context)
            out.write('"' if tag == "q" else "", context.look)
            if tag == "li" or is_heading:
                out.close()


def _children(node: LexborNode, context: _Context) -> _Steps:
    each = node.first_child
    while each is not None:
        if (tag := each.tag) == "-text":
            text = each.text_content or ""
            context.out.write(text if context.keeps_lines else _SPACES.sub(" ", text), context.look)
        elif tag is not None and tag not in _UNSHOWN:
            yield each, context
        each = each.next


def _has_formula(node: LexborNode | None) -> bool:
    return node is not None and node.first_child is not None and node.first_child.tag == "math"


def _look(tag: str, attributes: Attributes, style: Style, outer: Look) -> Look:
    is_struck = outer.is_struck or tag in ("s", "del", "strike") or "line-through" in style.get("text-decoration", "")
    shift = _SHIFTS.get(tag) or _SHIFTS.get(style.get("vertical-align", "")) or outer.shift
    font = style.get("font-family") or attributes.get("face")
    return Look(False, is_struck, shift, symbol_font(font) if font else outer.font)


def _list(node: LexborNode, attributes: Attributes, style: Style, outer: _List | None) -> _List:
    numerals = _numerals(attributes, style) or ("1" if node.tag == "ol" else None)
    is_reversed = "reversed" in attributes
    first = integer(attributes.get("start"), sum(each.tag == "li" for each in node.iter()) if is_reversed else 1)
    return _List(numerals, first, -1 if is_reversed else 1, outer.depth + 1 if outer else 0)


def _numerals(attributes: Attributes, style: Style) -> str | None:
    named = (_NUMERALS.get(word) for word in style.get("list-style-type", "").split())
    return next(filter(None, named), attributes.get("type") if attributes.get("type") in tuple("1aAiI") else None)


def _label(items: _List | None, attributes: Attributes, style: Style) -> str:
    if items is None or (numerals := _numerals(attributes, style) or items.style) is None:
        return BULLET
    number = integer(attributes.get("value"), items.number)
    items.number = number + items.step
    return f"{numeral(number, numerals)}."


def _leaf(node: LexborNode, tag: str, attributes: Attributes, out: Writer) -> str:
    """What an element shows in place of its children."""
    match tag, (attributes.get("type") or "").lower():
        case "br", _:
            return "\n"
        case "math", _:
            return mathml(_math(node))
        case "input", "checkbox" | "radio":
            return tick_box("checked" in attributes)
        case "input", "hidden" | "password":
            text = ""
        case "input" | "progress" | "meter", _:
            text = attributes.get("value") or ""
        case "select", _:
            options = node.css("option")
            chosen = [each for each in options if "selected" in each.attributes]
            text = ", ".join(each.text() for each in chosen or options[: "multiple" not in attributes])
        case "svg", _:
            shown = [each.text() for each in node.css("title, text, foreignObject")]
            text = " ".join(dict.fromkeys([attributes.get("aria-label") or "", *shown]))
        case "i" | "span", _:  # An icon.
            if not (text := attributes.get("aria-label") or attributes.get("title") or ""):
                return ""
        case "img", _:
            text = attributes.get("alt") or attributes.get("aria-label") or attributes.get("title") or ""
        case _:
            out.report.left_out(OBJECTS, attributes.get("src") or attributes.get("data"))
            text = ""
    return f" {' '.join(text.split())} "


def _math(node: LexborNode) -> MathNode:
    attributes = {name: value or "" for name, value in node.attributes.items()}
    return MathNode(node.tag or "", node.text(deep=False), attributes, [_math(each) for each in node.iter()])
