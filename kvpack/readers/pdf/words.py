"""Words with their places on a page, and the rows that they form. Lengths are in points, and y grows downwards."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter

from kvpack.readers.symbols import shifted

# The next are shares of the font's size.
WORD_GAP = 0.14  # A wider gap is a space.
ASCENT, DESCENT = 0.75, 0.2
_SAME_LINE = 0.3
_LEAST_SHIFT = 0.12
_SCRIPT_SIZE = 0.92  # An exponent is at most this large beside its base.

_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")

Box = tuple[float, float, float, float]  # The least x and y, and the most.


def holds(outer: Box, inner: Box) -> bool:
    """Whether the middle of the inner box is in the outer."""
    return outer[0] <= (inner[0] + inner[2]) / 2 <= outer[2] and outer[1] <= (inner[1] + inner[3]) / 2 <= outer[3]


@dataclass(slots=True, eq=False)
class Word:
    text: str
    left: float
    right: float
    base: float
    size: float
    order: int
    """Its place in the file, which is often the order of reading."""
    is_spaced: bool = False
    """Whether the file has a space before it."""
    is_field: bool = False

    @property
    def top(self) -> float:
        return self.base - ASCENT * self.size

    @property
    def bottom(self) -> float:
        return self.base + DESCENT * self.size

    @property
    def box(self) -> Box:
        return self.left, self.top, self.right, self.bottom


class Row:
    """Words side by side, from left to right, with the baseline and size of most of their letters."""

    def __init__(self, words: Iterable[Word]) -> None:
        self.words = sorted(words, key=attrgetter("left"))
        main = _main(self.words)
        self.base, self.size = main.base, main.size
        self.left, self.right = self.words[0].left, max(word.right for word in self.words)

    def pieces(self, gap: float) -> list[list[Word]]:
        """The row, cut at each gap of so many font sizes."""
        pieces, right = list[list[Word]](), -1e9
        for word in self.words:
            if word.left - right >= gap * self.size:
                pieces.append([])
            pieces[-1].append(word)
            right = max(right, word.right)
        return pieces

    @property
    def text(self) -> str:
        runs = [(shift, _spelled(list(own))) for shift, own in groupby(self._marked(), lambda each: each[0])]
        texts = ["", *(text for _, text in runs), ""]
        return "".join(shifted(text, shift, texts[at], texts[at + 2]) for at, (shift, text) in enumerate(runs)).strip()

    def _marked(self) -> list[tuple[int, str]]:
        """Each word in the order of reading, with its shift and the space before it."""
        words, marked = _in_reading_order(self.words), []
        anchor = words[0] if words[0].size > _SCRIPT_SIZE * self.size or len(words) == 1 else words[1]
        for before, word in pairwise([words[0], *words]):
            gap = max(word.left - before.right, before.left - word.right)
            rise = (anchor.base - word.base) / anchor.size
            is_script = abs(rise) >= _LEAST_SHIFT and word.size <= _SCRIPT_SIZE * min(anchor.size, self.size)
            if abs(rise) >= 0.25 and gap < WORD_GAP * word.size and word.text.isdigit() and word.size <= anchor.size:
                is_script = True  # Raised, but in the full size.
            if not is_script or gap > anchor.size:
                is_script, anchor = False, word
            is_apart = gap > WORD_GAP * max(word.size, before.size) or (
                word.is_spaced and word.order == before.order + 1
            )
            is_apart |= (
                word.is_field or before.is_field or (not is_script and word is not before and gap < -0.5 * word.size)
            )
            marked.append(((1 if rise > 0 else -1) if is_script else 0, " " * is_apart + word.text))
        return marked


def _spelled(marked: list[tuple[int, str]]) -> str:
    return "".join(text for _, text in marked)


def _main(words: Sequence[Word]) -> Word:
    if len(words) == 1:
        return words[0]
    by_size, count = sorted(words, key=lambda word: -word.size), 0
    third = sum(len(word.text) for word in words) / 3
    return next(word for word in by_size if (count := count + len(word.text)) >= third)


def _in_reading_order(words: list[Word]) -> list[Word]:
    """In Arabic and Hebrew the words run from the right, and a run of Latin ones among them from the left."""
    if not any(_RIGHT_TO_LEFT.search(word.text) for word in words if not word.text.isascii()):
        return words
    is_backward = runs_backward(words)
    is_other = [not _RIGHT_TO_LEFT.search(word.text) and any(map(str.isalpha, word.text)) for word in words]
    runs = [
        (other, [word for _, word in run])
        for other, run in groupby(zip(is_other, words, strict=True), lambda each: each[0])
    ]
    ordered = [run if other else run[::-1] for other, run in runs]
    return [word for run in (ordered[::-1] if is_backward else ordered) for word in run]


def runs_backward(words: Iterable[Word]) -> bool:
    text = "".join(word.text for word in words)
    return not text.isascii() and 2 * len(_RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))


def rows_of(words: Iterable[Word]) -> list[Row]:
    """From the top down. Raised and lowered words go to the row that they touch."""
    groups: list[list[Word]] = []
    for word in sorted(words, key=attrgetter("base")):
        if groups and word.base - groups[-1][0].base <= _SAME_LINE * min(word.size, groups[-1][0].size):
            groups[-1].append(word)
        else:
            groups.append([word])
    rows: list[Row] = []
    for row in map(Row, groups):
        while rows and _share_a_line(rows[-1], row):
            row = Row(rows.pop().words + row.words)
        rows.append(row)
    return rows


def _share_a_line(upper: Row, lower: Row) -> bool:
    if lower.base - upper.base > 0.6 * max(upper.size, lower.size):
        return False
    few, many = sorted((upper.words, lower.words), key=len)
    # Words that stand over each other are two lines, however close.
    return len(few) * len(many) < 10_000 and not any(
        min(one.right, other.right) - max(one.left, other.left) > 0.5 * min(one.size, other.size)
        and min(len(one.text), len(other.text)) > 3
        for one in few
        for other in many
    )
