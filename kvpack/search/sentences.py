"""Rank the sentences of one part by the words that they share with a query."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from kvpack.search.words import words_of

# A full stop ends no sentence after an initial, or before a word in lower case. Nor does the end of a long line that
# is followed by a letter, as in a PDF or other wrapped text.
_SENTENCE = re.compile(
    r"""(?s).{1,500}?(?:(?<!\b[A-Z])[.!?؟।]["'”’)]?\s+(?![a-z])|[。！？]\s*"""
    r"|(?=\n)(?:(?<![^\n]{50})|(?!\n[^\W\d_]))\s+|\Z)|.{1,300}\s+|.{1,300}"
)
# A word of the query counts this much if it stands only in a neighbouring sentence, which may name the subject.
_NEIGHBOUR_SHARE = 0.3


class Sentence(NamedTuple):
    start: int
    end: int
    score: float


class _Analysis(NamedTuple):
    spans: list[tuple[int, int]]
    words: list[frozenset[str]]
    rarity: dict[str, float]
    """BM25's inverse document frequency, with sentences as the documents."""


def rank_sentences(text: str, wanted: Iterable[str]) -> list[Sentence]:
    """The sentences that have any of these words, the best first. A word counts for more the rarer it is."""
    spans, words, rarity = _analyse(text)
    values = {word: rarity[word] for word in wanted if word in rarity}
    shared = [values.keys() & own for own in words]
    ranked = []
    for index, (span, own) in enumerate(zip(spans, shared, strict=True)):
        if own:
            near = set().union(*shared[max(0, index - 2) : index + 2]) - own
            score = math.fsum(map(values.__getitem__, own)) + _NEIGHBOUR_SHARE * math.fsum(
                map(values.__getitem__, near)
            )
            ranked.append(Sentence(*span, score))
    return sorted(ranked, key=lambda sentence: -sentence.score)


def highest_score(text: str, wanted: Iterable[str]) -> float:
    """What a sentence with all of these words would score. A word that the text lacks counts as its rarest do."""
    spans, _, rarity = _analyse(text)
    return math.fsum(rarity.get(word, _rarity(1, len(spans))) for word in set(wanted))


def _rarity(count: int, num_sentences: int) -> float:
    return math.log1p((num_sentences - count + 0.5) / (count + 0.5))


def sentence_at(text: str, place: int) -> tuple[int, int]:
    return next(span for span in _analyse(text).spans if place < span[1])


def split_sentences(text: str) -> list[str]:
    return _SENTENCE.findall(text)


@functools.lru_cache(32)
def _analyse(text: str) -> _Analysis:
    spans = [match.span() for match in _SENTENCE.finditer(text)]
    words = [frozenset(words_of(text[start:end])) for start, end in spans]
    counts = Counter(word for own in words for word in own)
    rarity = {word: _rarity(count, len(spans)) for word, count in counts.items()}
    return _Analysis(spans, words, rarity)
