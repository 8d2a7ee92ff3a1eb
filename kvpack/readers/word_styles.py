"""Word's styles and list numbers. The document's text holds neither."""

import functools
import re
from typing import NamedTuple

from kvpack.readers.archives import Element, attribute, child, children, name_of
from kvpack.readers.symbols import in_font, integer, numeral, symbol_font
from kvpack.readers.writer import BULLET, Look

_NUM_LEVELS = 9
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I", "decimalZero": "01"}
_SHIFTS = {"superscript": 1, "subscript": -1}
_LEAST_SHIFT = 4  # In half points. Text that is moved by less is only lined up with its neighbours.


def value(element: Element | None, *names: str) -> str | None:
    return attribute(child(element, *names), "val")


def is_on(element: Element | None) -> bool:
    return element is not None and attribute(element, "val") not in ("0", "false", "off")


class Paragraph(NamedTuple):
    """What a style or a paragraph's own settings say."""

    heading: int = 0
    list_id: str | None = None
    level: int | None = None
    look: Look = Look()


class Styles:
    def __init__(self, root: Element) -> None:
        self._styles = {attribute(each, "styleId"): each for each in children(root, "style")}
        self.paragraph = functools.cache(self._paragraph)
        self._character = functools.cache(self._apply)

    def settings(self, own: Element | None) -> Paragraph:
        """own is the paragraph's w:pPr."""
        return self.paragraph(None) if own is None else _over(self.paragraph(value(own, "pStyle")), own)

    def look(self, own: Element | None, outer: Look) -> Look:
        """own is the run's w:rPr."""
        if own is None:
            return outer
        return _look(own, self._character(style, outer) if (style := value(own, "rStyle")) else outer)

    def _chain(self, style_id: str | None) -> list[Element]:
        """The style and those that it is based on, the most general first."""
        chain: list[Element] = []
        while style_id and (style := self._styles.get(style_id)) is not None and len(chain) < 30:
            chain.insert(0, style)
            style_id = value(style, "basedOn")
        return chain

    def _paragraph(self, style_id: str | None) -> Paragraph:
        settings = Paragraph(look=self._apply(style_id, Look()))
        for style in self._chain(style_id):
            # The names of built-in styles are English in every language. Their ids are not.
            if named := re.fullmatch(r"heading ([1-9])|title", (value(style, "name") or "").lower()):
                settings = settings._replace(heading=int(named[1] or 1))
            settings = _over(settings, child(style, "pPr"))
        if style_id not in self._styles and (named := re.fullmatch(r"Heading([1-9])|Title", style_id or "")):
            settings = settings._replace(heading=int(named[1] or 1))
        return settings

    def _apply(self, style_id: str | None, look: Look) -> Look:
        for style in self._chain(style_id):
            look = _look(child(style, "rPr"), look)
        return look


def _over(settings: Paragraph, own: Element | None) -> Paragraph:
    for each in () if own is None else own:
        if (name := name_of(each)) == "outlineLvl":
            level = integer(attribute(each, "val"), _NUM_LEVELS)
            settings = settings._replace(heading=level + 1 if 0 <= level < _NUM_LEVELS else 0)
        elif name == "numPr":
            given = value(each, "ilvl")
            list_id = value(each, "numId") or settings.list_id
            settings = settings._replace(list_id=list_id, level=settings.level if given is None else integer(given))
    return settings


def _look(own: Element | None, look: Look) -> Look:
    is_hidden, is_struck, shift, font = look
    strikes = []
    for each in () if own is None else own:
        match name_of(each):
            case "vanish":
                is_hidden = is_on(each)
            case "strike" | "dstrike":
                strikes.append(is_on(each))
            case "vertAlign":
                shift = _SHIFTS.get(attribute(each, "val") or "", 0)
            case "position" if abs(height := integer(attribute(each, "val"))) >= _LEAST_SHIFT:
                shift = 1 if height > 0 else -1
            case "rFonts" if name := attribute(each, "ascii") or attribute(each, "hAnsi"):
                font = symbol_font(name)
    return Look(is_hidden, any(strikes) if strikes else is_struck, shift, font)


class _Level(NamedTuple):
    start: int = 1
    form: str = "decimal"
    text: str = ""
    style: str | None = None
    is_legal: bool = False
    restarts_after: int = _NUM_LEVELS
    font: str = ""


class _List(NamedTuple):
    counter: str | None
    """Lists of one definition count on from each other."""
    levels: dict[int, _Level]
    restarts: dict[int, int]
    """The numbers at which levels start again, the first time that this list uses them."""


class Numbering:
    def __init__(self, root: Element, styles: Styles) -> None:
        self._definitions = {attribute(each, "abstractNumId"): each for each in children(root, "abstractNum")}
        self._elements = {attribute(each, "numId"): each for each in children(root, "num")}
        self._styles, self._list = styles, functools.cache(self._read_list)
        self._counters: dict[str | None, dict[int, int]] = {}

    def next_label(self, settings: Paragraph, style_id: str | None) -> tuple[str, int]:
        """The number that the next such paragraph shows, and its level."""
        counter, levels, restarts = self._list(settings.list_id)
        by_style = (at for at, level in levels.items() if style_id and level.style == style_id)
        depth = next(by_style, 0) if settings.level is None else settings.level
        if (level := levels.get(depth)) is None:
            return "", 0
        counts = self._counters.setdefault(counter, {})
        for at in [at for at in counts if at > depth and depth < levels.get(at, _Level()).restarts_after]:
            del counts[at]
        for at in range(depth):
            counts.setdefault(at, levels.get(at, _Level()).start)
        counts[depth] = restarts.pop(depth, counts[depth] + 1 if depth in counts else level.start)
        if level.form == "bullet":
            sign = in_font(level.text, level.font)
            return sign if sign in ("☐", "☑", "☒") else BULLET, depth

        def number(match: re.Match[str]) -> str:
            own = levels.get(at := int(match[1]) - 1, _Level())
            style = "1" if level.is_legal else _NUMERALS.get(own.form, "1")
            return "" if own.form == "none" else numeral(counts.get(at, own.start), style)

        return re.sub(r"%([1-9])", number, level.text[:100]).strip(), depth

    def _read_list(self, list_id: str | None) -> _List:
        own = self._elements.get(list_id)
        key = value(own, "abstractNumId")
        if style := value(self._definitions.get(key), "numStyleLink"):
            key = value(self._elements.get(self._styles.paragraph(style).list_id), "abstractNumId") or key
        overrides = children(own, "lvlOverride")
        elements = children(self._definitions.get(key), "lvl") + [
            each for one in overrides for each in children(one, "lvl")
        ]
        levels = {at: _level(each) for each in elements if 0 <= (at := integer(attribute(each, "ilvl"))) < _NUM_LEVELS}
        restarts = {
            integer(attribute(each, "ilvl")): integer(start)
            for each in overrides
            if (start := value(each, "startOverride")) is not None
        }
        levels |= {at: levels[at]._replace(start=start) for at, start in restarts.items() if at in levels}
        return _List(key, levels, restarts)


def _level(element: Element) -> _Level:
    return _Level(
        integer(value(element, "start")),
        attribute(element.find(".//{*}numFmt"), "val") or "decimal",
        value(element, "lvlText") or "",
        value(element, "pStyle"),
        is_on(child(element, "isLgl")),
        integer(value(element, "lvlRestart"), _NUM_LEVELS),
        attribute(child(element, "rPr", "rFonts"), "ascii") or "",
    )
