"""OpenDocument's styles and list numbers."""

import functools
import re
from typing import NamedTuple

from kvpack.readers.archives import Element, attribute, child, descendants, name_of
from kvpack.readers.symbols import integer, numeral, symbol_font
from kvpack.readers.writer import BULLET, Look

OUTLINE = ""  # The name of the list style that numbers headings.


class _Level(NamedTuple):
    form: str | None = None
    """The first numeral. None for a bullet."""
    before: str = ""
    after: str = ""
    start: int = 1
    num_shown: int = 1
    """How many levels the label has: 2 for "1.1"."""


class Styles:
    def __init__(self) -> None:
        self._settings: dict[tuple[str | None, str | None], dict[str, str]] = {}
        self._lists: dict[str | None, dict[int, _Level]] = {}
        self.of = functools.cache(self._of)
        self.look = functools.cache(self._look)

    def add(self, root: Element) -> None:
        self.of.cache_clear()
        self.look.cache_clear()
        for style in descendants(root, "style"):
            own = [child(style, f"{kind}-properties") for kind in ("text", "table", "drawing-page")]
            items = [item for each in (style, *own) if each is not None for item in each.items()]
            key = attribute(style, "family"), attribute(style, "name")
            self._settings[key] = {name.rpartition("}")[2]: text for name, text in items}
        for style in root.iter("{*}list-style", "{*}outline-style"):
            levels = {integer(attribute(each, "level"), 1): _level(each) for each in style}
            self._lists[attribute(style, "name")] = levels
            if name_of(style) == "outline-style":
                self._lists[OUTLINE] = levels

    def _of(self, family: str, name: str | None) -> dict[str, str]:
        """A style's settings over those of its parents. "is-title" is there if one of them is Title."""
        settings: dict[str, str] = {}
        for _ in range(30):
            settings = ({"is-title": ""} if name == "Title" else {}) | self._settings.get((family, name), {}) | settings
            if (name := self._settings.get((family, name), {}).get("parent-style-name")) is None:
                break
        return settings

    def _look(self, family: str, name: str | None, outer: Look) -> Look:
        settings = self.of(family, name)
        is_hidden = settings["display"] == "none" if "display" in settings else outer.is_hidden
        strike = settings.get("text-line-through-style")
        shift = outer.shift
        if position := settings.get("text-position"):
            height = {"super": 1, "sub": -1}.get(position.split()[0], integer(position))
            shift = (height > 0) - (height < 0)
        font = settings.get("font-family") or re.sub(r"(?<=[a-z])\d+$", "", settings.get("font-name", ""))
        return Look(
            is_hidden, strike != "none" if strike else outer.is_struck, shift, symbol_font(font) if font else outer.font
        )

    def next_label(self, style: str | None, counts: dict[int, int], depth: int, start: str | None) -> str:
        """The label of a list's next item at this depth, from 1. counts has the list's last number at each."""
        levels = self._lists.get(style, {})
        level = levels.get(depth, _Level())
        for at in [at for at in counts if at > depth]:
            del counts[at]
        counts[depth] = integer(start, counts[depth] + 1 if depth in counts else level.start)
        if not level.form:
            return BULLET if level.form is None else (level.before + level.after).strip()
        shown = [(at, levels.get(at, _Level())) for at in range(max(1, depth - level.num_shown + 1), depth + 1)]
        numbers = [numeral(counts.setdefault(at, own.start), own.form) for at, own in shown if own.form]
        return (level.before + ".".join(numbers) + level.after).strip()


def _level(element: Element) -> _Level:
    if name_of(element) not in ("list-level-style-number", "outline-level-style"):
        return _Level()
    form, before, after = (attribute(element, f"num-{name}") or "" for name in ("format", "prefix", "suffix"))
    start, num_shown = (integer(attribute(element, name), 1) for name in ("start-value", "display-levels"))
    return _Level(form.partition(",")[0], before[:50], after[:50], start, num_shown)
