"""The few CSS properties that change what a page says, for each element that sets them."""

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, SelectolaxError

Style = dict[str, str]

_SAME_AS = {"text-decoration-line": "text-decoration", "list-style": "list-style-type"}
_PROPERTIES = {"display", "visibility", "text-decoration", "vertical-align", "font-family", "list-style-type"}
_PROPERTIES |= {"white-space", "mso-hide", *_SAME_AS}
_TELLING = re.compile(r"none|hidden|line-through|super|sub|symbol|dings|alpha|roman|latin")
_NAMES = re.compile(r"[.#]([\w-]+)")
_IMPORTANT = "!"  # Before a property's name.
# Each selector is a pass over the page. These bound the work, and the rules that hide or strike text go first.
_MAX_VISITS = 100_000_000
_MAX_SHEET_CHARACTERS = 2_000_000


class Styles:
    def __init__(self, tree: LexborHTMLParser, sheets: Iterable[str], num_tags: int) -> None:
        rules = list(_rules(tinycss2.parse_stylesheet("\n".join(sheets)[:_MAX_SHEET_CHARACTERS], True, True)))
        named = tree.css("[class], [id]") if rules else []
        used = {name for node in named for key in ("class", "id") for name in (node.attrs.get(key) or "").split()}
        usable = [
            (_specificity(selector), order, selector, style)
            for order, (selector, style) in enumerate(rules)
            if used.issuperset(_NAMES.findall(re.sub(r"\(.*\)|\[.*\]|\\.*", "", selector)))
        ]
        usable.sort(key=lambda rule: not _TELLING.search(" ".join(rule[3].values())))
        self._by_node: dict[int, Style] = {}
        for *_, selector, style in sorted(usable[: _MAX_VISITS // (num_tags + 1)], key=lambda rule: rule[:2]):
            with suppress(SelectolaxError):  # As in a browser, a selector that is not understood matches nothing.
                for node in tree.css(selector):
                    earlier = self._by_node.get(node.mem_id)
                    self._by_node[node.mem_id] = style if earlier is None else earlier | style

    def of(self, node_id: int, inline: str | None) -> Style:
        style = self._by_node.get(node_id, {})
        if inline:
            style = style | _inline(inline)
        return style and style | {name[1:]: value for name, value in style.items() if name[0] == _IMPORTANT}


@functools.lru_cache(4096)
def _inline(text: str) -> Style:
    return _style(text[:10_000])


def _style(content: Any) -> Style:
    return {
        _IMPORTANT * each.important + _SAME_AS.get(each.lower_name, each.lower_name): value
        for each in tinycss2.parse_blocks_contents(content, True, True)
        if each.type == "declaration" and each.lower_name in _PROPERTIES
        if (value := tinycss2.serialize(each.value).strip().lower())
    }


def _rules(parsed: Iterable[Any]) -> Iterator[tuple[str, Style]]:
    """Each selector with its style, as on a wide screen."""
    for rule in parsed:
        if rule.type == "qualified-rule" and (style := _style(rule.content)):
            selectors = re.split(r",(?![^(]*\))", tinycss2.serialize(rule.prelude))
            yield from ((each.strip(), style) for each in selectors if not re.search("::|:before|:after", each))
        elif rule.type == "at-rule" and rule.content and _applies(rule):
            yield from _rules(tinycss2.parse_rule_list(rule.content, True, True))


def _applies(rule: Any) -> bool:
    condition = tinycss2.serialize(rule.prelude).lower()
    return rule.lower_at_keyword in ("media", "layer") and not re.search(r"print|max-|prefers-|not |<", condition)


def _specificity(selector: str) -> tuple[int, int, int]:
    return selector.count("#"), len(re.findall(r"[.\[:]", selector)), len(re.findall(r"(?:^|[ >+~])[a-zA-Z]", selector))
