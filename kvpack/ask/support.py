"""Check an answer's figures, codes and names against what the model read."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from kvpack.search.words import words_of

_NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate(
        [
            "zero",
            "one",
            "two",
            "three",
            "four",
            "five",
            "six",
            "seven",
            "eight",
            "nine",
            "ten",
            "eleven",
            "twelve",
            "thirteen",
            "fourteen",
            "fifteen",
            "sixteen",
            "seventeen",
            "eighteen",
            "nineteen",
            "twenty",
        ]
    )
} | {
    word: str(value)
    for value, word in zip(
        range(30, 110, 10), ["thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety", "hundred"], strict=True
    )
}
_FIGURE = re.compile(r"\d+(?:,\d{3})*(?:\.\d+|:\d\d)*")
_CODE = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]+[-_/]?\d[A-Za-z0-9]*(?:[-_/][A-Z0-9]+\b)*")
_WORD = re.compile(r"[^\W\d_]+")
_LIST_MARKER = re.compile(r"(?m)^[ \t]*(?:Step )?\d{1,2}[.):] ")
# A capital says nothing at the start of a sentence, a line or a quotation.
_OPENING = re.compile(r"""(?:\A|[.!?:\n"“(*#|-])[\s"“'*]*\Z""")


class _Terms(NamedTuple):
    figures: frozenset[str]
    words: frozenset[str]
    letters: str
    """All its letters and digits, with a space for each run of anything else."""


def hard_terms(answer: str) -> list[str]:
    """Its codes, figures and names, as it writes them. Numbers that are spelt out count, except "one"."""
    text = _LIST_MARKER.sub("", unicodedata.normalize("NFKC", answer))
    codes, rest = _CODE.findall(text), _CODE.sub("x", text)
    terms = [*codes, *_FIGURE.findall(rest)]
    for word in _WORD.finditer(rest):
        is_name = (
            word[0][0].isupper()
            and len(word[0]) > 1
            and not _OPENING.search(rest[max(0, word.start() - 8) : word.start()])
        )
        if (is_name and words_of(word[0])) or _NUMBER_WORDS.get(word[0].lower(), "1") != "1":
            terms.append(word[0])
    return list(dict.fromkeys(terms))


def missing_from(texts: Iterable[str], terms: Iterable[str]) -> list[str]:
    """The terms that none of the texts has. A figure may be spelt out there, and a code may have other separators."""
    known = list(map(_terms_of, texts))
    return [term for term in terms if not any(_has(each, term) for each in known)]


def _has(known: _Terms, term: str) -> bool:
    if _FIGURE.fullmatch(term) or term.lower() in _NUMBER_WORDS:
        return _NUMBER_WORDS.get(term.lower(), _plain(term)) in known.figures
    if _CODE.fullmatch(term):
        runs = re.findall(r"[a-z]+|\d+", term.lower())
        return re.search(rf"(?<![a-z\d]){' ?'.join(runs)}(?![a-z\d])", known.letters) is not None
    return known.words.issuperset(words_of(term))


@functools.lru_cache(32)
def _terms_of(text: str) -> _Terms:
    text = unicodedata.normalize("NFKC", text).lower()
    spelt = {_NUMBER_WORDS[word] for word in _WORD.findall(text) if word in _NUMBER_WORDS}
    figures = {*map(_plain, _FIGURE.findall(text)), *spelt}
    return _Terms(frozenset(figures), frozenset(words_of(text)), re.sub(r"[\W_]+", " ", text))


def _plain(figure: str) -> str:
    """1,200.50 and 01200.5 are one figure, and so are 7:40 and 07.40."""
    digits = figure.replace(",", "").replace(":", ".").lstrip("0")
    return (digits.rstrip("0").rstrip(".") if digits.count(".") == 1 else digits) or "0"
