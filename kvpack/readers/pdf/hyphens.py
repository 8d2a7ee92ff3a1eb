"""Words that are broken at the end of a line. Only the whole document tells whether the hyphen belongs to the word."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

BREAK = "\uffff"  # Stands for the hyphen and the line's end, until they are resolved.

_BROKEN = re.compile(rf"(?<![^\W_])([^\W_]*+){BREAK}(?=([^\W_]*))")
_WORD = re.compile(rf"[^\W_]+(?:[-{BREAK}][^\W_]+)*")
# Without its hyphen, each of these is another word.
_KEPT = "re-sign re-cover re-form re-creat re-sent re-lease re-count re-collect re-solv re-serv re-press co-op un-ioni"
_KEPT_STARTS = (*_KEPT.split(), "self-", "non-", "well-")
_CONJUNCTIONS = ("and ", "or ", "und ", "oder ")  # As in "pre- and post-war".


def ends_broken(line: str, following: str) -> bool:
    return (
        line[-1:] in ("-", "‐")
        and line[-2:-1].isalnum()
        and following[:1].isalnum()
        and not following.startswith(_CONJUNCTIONS)
    )


def joined_lines(lines: Sequence[str], between: str = " ") -> str:
    pieces = [
        line[:-1] + BREAK if ends_broken(line, following) else line + between
        for line, following in zip(lines, [*lines[1:], ""][: len(lines)], strict=True)
    ]
    return "".join(pieces).removesuffix(between)


class Spelling:
    """The words that a document has whole."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._words: set[str] = set()
        for word in {word for text in texts for word in _WORD.findall(text.lower()) if BREAK not in word}:
            parts = word.split("-")
            self._words.update(parts, map("-".join, pairwise(parts)))

    def mended(self, text: str) -> str:
        return _BROKEN.sub(lambda match: match[1] + "-" * self._keeps_hyphen(match[1], match[2]), text)

    def _keeps_hyphen(self, first: str, second: str) -> bool:
        low = first.lower(), second.lower()
        if "-".join(low) in self._words or not (first[-1:].isalpha() and second[:1].isalpha()):
            return True
        if "".join(low) in self._words:
            return False
        is_soft = (first[-1].islower() and second[0].islower()) or (first.isupper() and second.isupper())
        are_words = all(len(each) > 3 and each in self._words for each in low)
        return not is_soft or are_words or "-".join(low).startswith(_KEPT_STARTS)
