"""Words with their places on a page, the lines that they form, and words that are broken at the end of a line.

Lengths are in points, and y grows downwards.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest
from operator import attrgetter

from kvpack.readers.notation import with_scripts
from kvpack.readers.writer import Table

# As shares of the font's size:
WORD_GAP = 0.14  # A wider gap is a space.
ASCENT, DESCENT = 0.75, 0.2
_SAME_BASELINE = 0.3
_LEAST_SHIFT = 0.12
_SCRIPT_SIZE = 0.92  # An exponent is at most this large beside its base.

_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_BREAK = "\uffff"  # Stands for a hyphen at the end of a line, until mend_broken_words keeps or drops it.
_BROKEN_WORD = re.compile(rf"(?<![^\W_])([^\W_]*+){_BREAK}(?=([^\W_]*))")
_WORD = re.compile(rf"[^\W_]+(?:[-{_BREAK}][^\W_]+)*")
# Without its hyphen, each of these is another word.
_PAIRS = "re-sign re-cover re-form re-creat re-sent re-lease re-count re-collect re-solv re-serv re-press co-op un-ioni"
_ALWAYS_HYPHENATED = (*_PAIRS.split(), "self-", "non-", "well-")
_CONJUNCTIONS = ("and ", "or ", "und ", "oder ")  # As in "pre- and post-war".

Box = tuple[float, float, float, float]  # The least x and y, and the greatest.


def holds(outer: Box, inner: Box) -> bool:
    """Whether the middle of the inner box is in the outer."""
    return outer[0] <= (inner[0] + inner[2]) / 2 <= outer[2] and outer[1] <= (inner[1] + inner[3]) / 2 <= outer[3]


@dataclass(slots=True, eq=False)
class Word:
    text: str
    left: float
    right: float
    base: float
    """The y of its baseline."""
    size: float
    order: int
    """Its place in the file, which is often the order of reading."""
    is_spaced: bool = False
    """Whether the file has a space before it."""
    is_field: bool = False
    table: Table | None = None
    """A ruled table is laid out on the page as one large word without text."""

    @property
    def top(self) -> float:
        return self.base - ASCENT * self.size

    @property
    def bottom(self) -> float:
        return self.base + DESCENT * self.size

    @property
    def box(self) -> Box:
        return self.left, self.top, self.right, self.bottom

    @property
    def middle(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, self.base - 0.3 * self.size


class Line:
    """Words side by side, from left to right. Its baseline and size are those of its larger letters."""

    def __init__(self, words: Iterable[Word]) -> None:
        self.words = sorted(words, key=attrgetter("left"))
        main = _main_word(self.words)
        self.base, self.size = main.base, main.size
        self.left, self.right = self.words[0].left, max(word.right for word in self.words)

    def pieces(self, gap: float) -> list[list[Word]]:
        """The line, cut at each gap of so many font sizes."""
        pieces, right = list[list[Word]](), -1e9
        for word in self.words:
            if word.left - right >= gap * self.size:
                pieces.append([])
            pieces[-1].append(word)
            right = max(right, word.right)
        return pieces

    @property
    def text(self) -> str:
        return with_scripts(self._shifted_words()).strip()

    def _shifted_words(self) -> Iterator[tuple[str, int]]:
        """Each word's text in reading order, with any space before it, and whether it is raised (1) or lowered (-1)."""
        words = _in_reading_order(self.words)
        # The anchor is the last word of ordinary text, against whose baseline a shift is measured.
        anchor = words[0] if words[0].size > _SCRIPT_SIZE * self.size or len(words) == 1 else words[1]
        for before, word in pairwise([words[0], *words]):
            gap = max(word.left - before.right, before.left - word.right)
            rise = (anchor.base - word.base) / anchor.size
            is_script = abs(rise) >= _LEAST_SHIFT and word.size <= _SCRIPT_SIZE * min(anchor.size, self.size)
            if abs(rise) >= 0.25 and gap < WORD_GAP * word.size and word.text.isdigit() and word.size <= anchor.size:
                is_script = True  # Digits can be raised in their full size.
            if not is_script or gap > anchor.size:
                is_script, anchor = False, word
            has_space = word.is_spaced and word.order == before.order + 1
            overlaps = not is_script and word is not before and gap < -0.5 * word.size
            is_apart = gap > WORD_GAP * max(word.size, before.size) or word.is_field or before.is_field
            yield " " * (has_space or overlaps or is_apart) + word.text, (1 if rise > 0 else -1) if is_script else 0


def _main_word(words: Sequence[Word]) -> Word:
    """The largest word such that a third of the letters are at least its size."""
    if len(words) == 1:
        return words[0]
    count, third = 0, sum(len(word.text) for word in words) / 3
    by_size = sorted(words, key=lambda word: -word.size)
    return next(word for word in by_size if (count := count + len(word.text)) >= third)


def _in_reading_order(words: list[Word]) -> list[Word]:
    """In Arabic and Hebrew the words run from the right, and a run of Latin ones among them from the left."""
    if not any(_RIGHT_TO_LEFT.search(word.text) for word in words if not word.text.isascii()):
        return words
    groups = groupby(words, lambda word: not _RIGHT_TO_LEFT.search(word.text) and any(map(str.isalpha, word.text)))
    runs = [list(run) if is_latin else list(run)[::-1] for is_latin, run in groups]
    return [word for run in (runs[::-1] if is_right_to_left(words) else runs) for word in run]


def is_right_to_left(words: Iterable[Word]) -> bool:
    text = "".join(word.text for word in words)
    return not text.isascii() and 2 * len(_RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))


def lines_of(words: Iterable[Word]) -> list[Line]:
    """From the top down, without ruled tables. Raised and lowered words go to the line that they touch."""
    groups: list[list[Word]] = []
    for word in sorted((word for word in words if not word.table), key=attrgetter("base")):
        if groups and word.base - groups[-1][0].base <= _SAME_BASELINE * min(word.size, groups[-1][0].size):
            groups[-1].append(word)
        else:
            groups.append([word])
    lines: list[Line] = []
    for line in map(Line, groups):
        while lines and _are_one_line(lines[-1], line):
            line = Line(lines.pop().words + line.words)
        lines.append(line)
    return lines


def _are_one_line(upper: Line, lower: Line) -> bool:
    if lower.base - upper.base > 0.6 * max(upper.size, lower.size) or len(upper.words) * len(lower.words) >= 10_000:
        return False
    return not any(  # Words that stand over each other are two lines, however close.
        min(one.right, other.right) - max(one.left, other.left) > 0.5 * min(one.size, other.size)
        and min(len(one.text), len(other.text)) > 3
        for one in upper.words
        for other in lower.words
    )


def join_lines(lines: Sequence[str], between: str = " ") -> str:
    """A word that is broken at the end of a line is joined with a mark, which mend_broken_words later removes."""
    pieces = []
    for line, following in zip_longest(lines, lines[1:], fillvalue=""):
        is_broken = line[-1:] in ("-", "‐") and line[-2:-1].isalnum() and following[:1].isalnum()
        pieces.append(line[:-1] + _BREAK if is_broken and not following.startswith(_CONJUNCTIONS) else line + between)
    return "".join(pieces).removesuffix(between)


def mend_broken_words(texts: list[str]) -> list[str]:
    """Keep or drop the hyphen of each broken word, by how the rest of the document spells it."""
    known: set[str] = set()
    for word in {word for text in texts for word in _WORD.findall(text.lower()) if _BREAK not in word}:
        known.update(pieces := word.split("-"), map("-".join, pairwise(pieces)))

    def keeps_hyphen(first: str, second: str) -> bool:
        halves = first.lower(), second.lower()
        if "-".join(halves) in known or not (first[-1:].isalpha() and second[:1].isalpha()):
            return True
        if "".join(halves) in known:
            return False
        is_same_case = (first[-1].islower() and second[0].islower()) or (first.isupper() and second.isupper())
        are_words = all(len(half) > 3 and half in known for half in halves)
        return not is_same_case or are_words or "-".join(halves).startswith(_ALWAYS_HYPHENATED)

    return [_BROKEN_WORD.sub(lambda match: match[1] + "-" * keeps_hyphen(*match.groups()), text) for text in texts]
