"""HTML as a browser shows it, and EPUB books. Lexbor parses the pages, and tinycss2 their style sheets."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from kvpack.errors import DocumentError
from kvpack.readers.archives import Archive, attribute, descendant, descendants, integer, resolve
from kvpack.readers.notation import SHIFTS, mathml, numeral, symbol_font, tick_box
from kvpack.readers.writer import BULLET, HIDDEN, OBJECTS, PICTURES, PLAIN, Cell, Look, Table, Writer

MAX_TAGS = 1_500_000  # Start tags and attributes. The parsed page takes up to 500 bytes for each.
MAX_DEPTH = 5_000  # For each start tag, the parser looks through all that are open.
_MAX_SELECTOR_VISITS = 100_000_000  # Each CSS selector visits every tag of the page.
_MAX_CSS_CHARACTERS = 2_000_000

_BLOCK_TAGS = """address article aside blockquote body caption center dd details dialog dir div dl dt fieldset
figcaption figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li listing main menu nav ol p pre section
summary table td th tr ul xmp"""
_BLOCKS = set(_BLOCK_TAGS.split())
_UNSHOWN = {"head", "script", "style", "template", "noscript", "title", "datalist", "rt", "rp", "noframes", "-comment"}
_LEAVES = {"br", "img", "input", "select", "svg", "math", "iframe", "frame", "object", "embed", "progress", "meter"}
_VOID_TAGS = "area|base|br|col|embed|hr|img|input|link|meta|param|source|track|wbr"
_NESTING_TAG = re.compile(rf"(?i)<(/?)(?!(?:{_VOID_TAGS}|p|li|dd|dt|t[dhr]|option|a)\b)([a-z][^\s/<>]*)[^<>]*(?<!/)>")
_SELF_CLOSING_TAG = re.compile(rf"(?i)<(?!(?:{_VOID_TAGS})\b)([a-z][\w:]*+)([^<>]*)/>")
_SPACES = re.compile(r"[ \t\n\r\f]+")
_NUMERALS = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A", "lower-roman": "i"}
_NUMERALS |= {"upper-roman": "I", "decimal": "1", "decimal-leading-zero": "01"}

# The few CSS properties that change what a page says, and the values with which they do.
_ALIASES = {"text-decoration-line": "text-decoration", "list-style": "list-style-type"}
_PROPERTIES = {"display", "visibility", "text-decoration", "vertical-align", "font-family", "list-style-type"}
_PROPERTIES |= {"white-space", "mso-hide", *_ALIASES}
_CHANGES_TEXT = re.compile(r"none|hidden|line-through|super|sub|symbol|dings|alpha|roman|latin")

_Attributes = dict[str, str | None]
_Style = dict[str, str]  # The name of a property that is marked !important starts with "!".


@dataclass
class _List:
    numerals: str | None
    """None for bullets."""
    next_number: int
    step: int
    depth: int


class _Inherited(NamedTuple):
    """What an element hands down to its children."""

    out: Writer
    look: Look = PLAIN
    keeps_lines: bool = False
    spaces_children: bool = False
    items: _List | None = None
    rows: Table | None = None


# Pages nest deeper than Python's calls can. So an element is read by a generator, which yields each child to be read.
_Children = Iterator[tuple[LexborNode, _Inherited]]


def read_html(data: bytes, out: Writer) -> None:
    write_html(out.report.decode(data), out)


def read_epub(data: bytes, out: Writer) -> None:
    """The book's chapters in reading order, each with its style sheets."""
    archive = Archive(data, out.report.label)
    main = attribute(descendant(archive.tree("META-INF/container.xml"), "rootfile"), "full-path")
    if not main:
        raise ValueError("The book names no contents.")
    book = archive.tree(main)
    out.title = next((each.text for each in descendants(book, "title")), None)
    items = {each.get("id"): each for each in descendants(book, "item")}
    # Only an encrypted chapter means DRM. Fonts are often scrambled in books that are otherwise open.
    references = descendants(archive.tree("META-INF/encryption.xml"), "CipherReference")
    encrypted = {resolve("", each.get("URI", "")) for each in references}
    text_of = functools.lru_cache(16)(lambda path: out.report.decode(archive.read(path)))

    def style_sheet(chapter: str, address: str) -> str:
        return text_of(path) if (path := resolve(chapter, address)) in archive and path not in encrypted else ""

    for entry in descendants(book, "itemref"):
        item = items[entry.get("idref")]
        if (chapter := resolve(main, item.get("href"))) in encrypted:
            raise DocumentError(f"{out.report.label} is locked with DRM. Get a copy without it.")
        if "ml" in item.get("media-type", "html"):
            write_html(text_of(chapter), out, functools.partial(style_sheet, chapter))
        else:
            out.report.left_out(PICTURES, chapter)


def write_html(html: str, out: Writer, style_sheet: Callable[[str], str] = lambda address: "") -> None:
    """style_sheet gives the CSS at an address, for a page that comes with its style sheets."""
    num_tags = _count_tags(html, out.report.label)
    if re.search(r"<\?xml|xmlns=", html[:1000]):  # Parsed as HTML, XHTML's <title/> would swallow the page.
        html = _SELF_CLOSING_TAG.sub(r"<\1\2></\1>", html)
    tree = LexborHTMLParser(html)
    if not out.blocks and (title := tree.css_first("head > title")):
        out.title = out.title or title.text()
    css = "\n".join(
        node.text() if node.tag == "style" else style_sheet(node.attrs.get("href") or "")
        for node in tree.css("style, link[rel~=stylesheet i]")
        if node.attrs.get("media") != "print"
    )
    page = _Page(tree, _apply_css(tree, css, num_tags))
    stack = [page.element(tree.root, _Inherited(out))] if tree.root else []
    while stack:
        if (step := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(page.element(*step))
    out.close()


def _count_tags(html: str, label: str) -> int:
    """The number of start tags. A page that would take the parser too much memory or time is refused."""
    if (num_tags := html.count("<") - html.count("</")) + html.count("=") > MAX_TAGS:
        raise DocumentError(f"{label} has more than {MAX_TAGS:,} tags and attributes. Split it into smaller files.")
    if num_tags <= MAX_DEPTH:
        return num_tags
    num_open: dict[str, int] = {}
    depth = 0
    for match in _NESTING_TAG.finditer(html):
        name, step = match[2].lower(), -1 if match[1] else 1
        if name == "table" or (count := num_open.get(name, 0) + step) < 0:
            continue
        num_open[name], depth = count, depth + step
        if depth > MAX_DEPTH:
            raise DocumentError(f"{label} has more than {MAX_DEPTH:,} tags open at once. Save it as text or PDF.")
    return num_tags


class _Page:
    def __init__(self, tree: LexborHTMLParser, styles: dict[int, _Style]) -> None:
        self._styles = styles
        self._unfoldable = {  # The ids of the elements that a click shows.
            name.lstrip("#")
            for key in ("aria-controls", "data-target", "data-bs-target")
            for node in tree.css(f"[{key}]")
            for name in (node.attrs.get(key) or "").split()
        }

    def element(self, node: LexborNode, outer: _Inherited) -> _Children:
        tag, attributes, out = node.tag or "", node.attributes, outer.out
        style = self._styles.get(node.mem_id, {})
        if inline := attributes.get("style"):
            style = style | _inline_style(inline)
        style = style and style | {name[1:]: value for name, value in style.items() if name[0] == "!"}
        if self._is_hidden(tag, attributes, style):
            if tag not in _LEAVES and node.text(strip=True):
                out.report.left_out(HIDDEN)
            if tag in ("td", "th") and "display" not in style and "hidden" not in attributes and outer.rows:
                outer.rows[-1].append(Cell(""))  # An invisible cell keeps its place.
            return
        if attributes.get("aria-hidden") == "true" and (_has_formula(node.prev) or _has_formula(node.next)):
            return  # KaTeX and MathJax draw a formula a second time, in pieces.
        display = style.get("display", "block" if tag in _BLOCKS else "inline")
        is_block = tag in _BLOCKS or display in ("block", "flex", "grid", "list-item", "table", "table-row")
        is_spaced = outer.spaces_children or display != "inline" or tag in ("button", "label", "textarea")
        if style or tag in ("s", "del", "strike", "sup", "sub", "font", "textarea") or outer.spaces_children:
            keeps_lines = outer.keeps_lines or tag == "textarea" or style.get("white-space", "").startswith("pre")
            look, spaces = _look(tag, attributes, style, outer.look), "flex" in display or "grid" in display
            outer = outer._replace(look=look, keeps_lines=keeps_lines, spaces_children=spaces)
        if out.is_code:
            is_block = is_spaced = False
        if is_block:
            out.end()
        elif is_spaced:
            out.write(" ")
        if tag in _LEAVES or (tag in ("i", "span") and node.first_child is None):
            out.write(_leaf(node, tag, attributes, out), outer.look)
        else:
            yield from _content(node, tag, attributes, style, outer)
        if is_block:
            out.end()
        elif is_spaced or (out.is_code and tag in _BLOCKS):
            out.write("\n" if out.is_code else " ")

    def _is_hidden(self, tag: str, attributes: _Attributes, style: _Style) -> bool:
        """Text that a click or a search unfolds is not hidden, nor is a whole page that waits for its script."""
        is_hidden = style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")
        is_hidden |= (attributes.get("hidden", "until-found") or "").lower() != "until-found" or "mso-hide" in style
        if not is_hidden or tag in ("html", "body", "math"):
            return False
        return attributes.get("role") != "tabpanel" and attributes.get("id") not in self._unfoldable


def _content(node: LexborNode, tag: str, attributes: _Attributes, style: _Style, outer: _Inherited) -> _Children:
    out, rows = outer.out, outer.rows
    if tag == "table":
        # A footer is shown last, wherever it is written.
        yield from sorted(_children(node, outer._replace(rows=(rows := []))), key=lambda step: step[0].tag == "tfoot")
        out.table(rows, is_layout=attributes.get("role") in ("presentation", "none"))
    elif tag in ("thead", "tbody", "tfoot") and rows is not None:
        first = len(rows)
        yield from _children(node, outer)
        for at in range(first, len(rows)):  # No cell reaches into the next group of rows.
            most = len(rows) - at
            rows[at] = [cell._replace(num_rows=most) if cell.num_rows > most else cell for cell in rows[at]]
    elif tag == "tr" and rows is not None:
        rows.append([])
        yield from _children(node, outer)
    elif tag in ("td", "th") and rows:
        yield from _children(node, outer._replace(out=(inner := out.inner()), items=None))
        num_rows = integer(attributes.get("rowspan"), 1) or 65534  # A span of 0 covers all remaining rows.
        rows[-1].append(inner.as_cell(integer(attributes.get("colspan"), 1), num_rows))
    elif tag in ("ol", "ul", "menu"):
        yield from _children(node, outer._replace(items=_list(node, attributes, style, outer.items)))
    elif tag == "li":
        out.label, out.depth = _next_label(outer.items, attributes, style), outer.items.depth if outer.items else 0
        yield from _children(node, outer)
        out.close()
    elif tag in ("h1", "h2", "h3", "h4", "h5", "h6"):
        out.heading = int(tag[1])
        yield from _children(node, outer)
        out.close()
    elif tag == "blockquote":
        first = len(out.blocks)
        yield from _children(node, outer)
        out.quote(first)
    elif tag in ("pre", "xmp", "listing") and not out.is_code:
        out.is_code = True
        yield from _children(node, outer._replace(keeps_lines=True))
        out.end()
        out.is_code = False
    else:
        out.write(quote := '"' if tag == "q" else "", outer.look)
        yield from _children(node, outer)
        out.write(quote, outer.look)


def _children(node: LexborNode, outer: _Inherited) -> _Children:
    each = node.first_child
    while each is not None:
        if (tag := each.tag) == "-text":
            text = each.text_content or ""
            outer.out.write(text if outer.keeps_lines else _SPACES.sub(" ", text), outer.look)
        elif tag is not None and tag not in _UNSHOWN:
            yield each, outer
        each = each.next


def _look(tag: str, attributes: _Attributes, style: _Style, outer: Look) -> Look:
    is_struck = outer.is_struck or tag in ("s", "del", "strike") or "line-through" in style.get("text-decoration", "")
    shift = SHIFTS.get(tag) or SHIFTS.get(style.get("vertical-align", "")) or outer.shift
    font = style.get("font-family") or attributes.get("face")
    return Look(False, is_struck, shift, symbol_font(font) if font else outer.font)


def _list(node: LexborNode, attributes: _Attributes, style: _Style, outer: _List | None) -> _List:
    numerals = _numerals(attributes, style) or ("1" if node.tag == "ol" else None)
    is_reversed = "reversed" in attributes
    first = integer(attributes.get("start"), sum(each.tag == "li" for each in node.iter()) if is_reversed else 1)
    return _List(numerals, first, -1 if is_reversed else 1, outer.depth + 1 if outer else 0)


def _numerals(attributes: _Attributes, style: _Style) -> str | None:
    named = (_NUMERALS.get(word) for word in style.get("list-style-type", "").split())
    return next(filter(None, named), attributes.get("type") if attributes.get("type") in tuple("1aAiI") else None)


def _next_label(items: _List | None, attributes: _Attributes, style: _Style) -> str:
    if items is None or (numerals := _numerals(attributes, style) or items.numerals) is None:
        return BULLET
    number = integer(attributes.get("value"), items.next_number)
    items.next_number = number + items.step
    return f"{numeral(number, numerals)}."


def _leaf(node: LexborNode, tag: str, attributes: _Attributes, out: Writer) -> str:
    """What an element shows in place of its children."""
    description = attributes.get("aria-label") or attributes.get("title") or ""
    match tag, (attributes.get("type") or "").lower():
        case "br", _:
            return "\n"
        case "math", _:
            return mathml(_as_xml(node))
        case "input", "checkbox" | "radio":
            return tick_box("checked" in attributes)
        case "input", "hidden" | "password":
            text = ""
        case "input" | "progress" | "meter", _:
            text = attributes.get("value") or ""
        case "select", _:
            options = node.css("option")
            chosen = [each for each in options if "selected" in each.attributes]
            text = ", ".join(each.text() for each in chosen or ([] if "multiple" in attributes else options[:1]))
        case "svg", _:
            shown = [each.text() for each in node.css("title, text, foreignObject")]
            text = " ".join(dict.fromkeys([attributes.get("aria-label") or "", *shown]))
        case "i" | "span", _:  # An icon.
            return description and f" {' '.join(description.split())} "
        case "img", _:
            text = attributes.get("alt") or description
        case _:
            out.report.left_out(OBJECTS, attributes.get("src") or attributes.get("data"))
            text = ""
    return f" {' '.join(text.split())} "


def _has_formula(node: LexborNode | None) -> bool:
    return node is not None and node.first_child is not None and node.first_child.tag == "math"


def _as_xml(node: LexborNode) -> Element:
    element = Element(node.tag or "", {name: value or "" for name, value in node.attributes.items()})
    element.text = node.text(deep=False)
    element.extend([_as_xml(each) for each in node.iter()])
    return element


def _apply_css(tree: LexborHTMLParser, css: str, num_tags: int) -> dict[int, _Style]:
    """The style that the style sheets give to each node, by its mem_id."""
    rules = list(_css_rules(tinycss2.parse_stylesheet(css[:_MAX_CSS_CHARACTERS], True, True)))
    named_nodes = tree.css("[class], [id]") if rules else []
    names = {name for node in named_nodes for key in ("class", "id") for name in (node.attrs.get(key) or "").split()}
    usable = [
        (_specificity(selector), order, selector, style)
        for order, (selector, style) in enumerate(rules)
        if names.issuperset(re.findall(r"[.#]([\w-]+)", re.sub(r"\(.*\)|\[.*\]|\\.*", "", selector)))
    ]
    # If there is no time for all rules, those that hide or strike text are kept.
    usable.sort(key=lambda rule: not _CHANGES_TEXT.search(" ".join(rule[3].values())))
    styles: dict[int, _Style] = {}
    for *_, selector, style in sorted(usable[: _MAX_SELECTOR_VISITS // (num_tags + 1)], key=lambda rule: rule[:2]):
        with suppress(SelectolaxError):  # As in a browser, a selector that is not understood matches nothing.
            for node in tree.css(selector):
                styles[node.mem_id] = styles[node.mem_id] | style if node.mem_id in styles else style
    return styles


def _css_rules(parsed: Iterable[Any]) -> Iterator[tuple[str, _Style]]:
    """Each selector with its style, as they apply on a wide screen."""
    for rule in parsed:
        if rule.type == "qualified-rule" and (style := _declarations(rule.content)):
            selectors = re.split(r",(?![^(]*\))", tinycss2.serialize(rule.prelude))
            yield from ((each.strip(), style) for each in selectors if not re.search("::|:before|:after", each))
        elif rule.type == "at-rule" and rule.content and rule.lower_at_keyword in ("media", "layer"):
            is_for_others = re.search(r"print|max-|prefers-|not |<", tinycss2.serialize(rule.prelude).lower())
            yield from () if is_for_others else _css_rules(tinycss2.parse_rule_list(rule.content, True, True))


def _specificity(selector: str) -> tuple[int, int, int]:
    return selector.count("#"), len(re.findall(r"[.\[:]", selector)), len(re.findall(r"(?:^|[ >+~])[a-zA-Z]", selector))


@functools.lru_cache(4096)
def _inline_style(text: str) -> _Style:
    return _declarations(text[:10_000])


def _declarations(content: Any) -> _Style:
    return {
        "!" * each.important + _ALIASES.get(each.lower_name, each.lower_name): value
        for each in tinycss2.parse_blocks_contents(content, True, True)
        if each.type == "declaration" and each.lower_name in _PROPERTIES
        if (value := tinycss2.serialize(each.value).strip().lower())
    }
