"""What routing gives: a Hit for each part that a question reads, and their Route. Also the rules that weigh hits."""

import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from kvpack.ask.answers import NO_MATCH, Answer
from kvpack.ask.options import Messages, behind_document
from kvpack.documents.passages import Passage, Source
from kvpack.search.wording import Form
from kvpack.search.words import WORD, words_of

# Unless top_k is given, a question reads up to this many parts, of those that score at least this share of the best.
USUAL_PARTS = 3
CLOSE_SCORE = 0.85
# A part's weight is its share of the best search score, to this power. The least weight is for a part that the user
# chose, which may have the answer in other words.
WEIGHT_POWER = 6
LEAST_WEIGHT = 0.02

# A question has a second subject if another part has this many of its words that the best part lacks, and this share.
_SUBJECT_WORDS = 3
_SUBJECT_SHARE = 0.3
_TITLE_LINE = re.compile(r"(?:# )?([^#\n]{1,80})(?<![.:?!])\n")


class Hit(NamedTuple):
    """A part that a search found, or that is read without one."""

    key: Hashable
    """Identifies the part among the documents that were searched."""
    document: Hashable
    """Identifies its document."""
    source: Source
    relevance: float = math.inf
    """The reranker's logit for its best passage, or inf if none was needed."""
    passages: tuple[tuple[float, Passage], ...] = ()
    """The passages that the search found in it, with their scores, the best first."""
    weight: float = 1.0
    """How much it counts beside the other parts that are read."""
    queries: tuple[str, ...] = ()
    """The questions that it was found for. The model's attention is focused on the sentences that answer them."""
    cosine: float = 0.0
    """The English embedder's, between the query and its best passage. Only a best hit in doubt has one."""

    @property
    def score(self) -> float:
        return self.source.score or 0

    @property
    def best_passage(self) -> Passage:
        return self.passages[0][1]

    @property
    def label(self) -> str:
        source = self.source
        return f"{source.name or 'the document'}{f' part {source.part + 1}' if source.num_parts > 1 else ''}"


@dataclass(frozen=True)
class Route:
    """A question with the parts that it reads, the best first. It has none if the documents do not hold the answer."""

    hits: list[Hit]
    way: Literal["joined", "in turn", "unread"] = "joined"
    """Whether the parts are read together or one at a time. Small talk reads none, and takes only a part's prefix."""
    messages: Messages = ()
    """The conversation, whose last turn of the user is the question."""
    form: Form = "fact"
    nearest: tuple[Source, ...] = ()
    """If the question is declined, the parts that came closest, with their passages."""
    steps: tuple[str, ...] = ()
    """What was searched and found, and why these parts were chosen, a sentence each."""
    is_by_meaning: bool = False
    """Whether the search models chose the passages."""
    is_retold: bool = False
    """Whether the hits are one whole document, which the answer is to go through in order."""

    @property
    def question(self) -> str:
        return next(each["content"] for each in reversed(self.messages) if each["role"] == "user")

    @cached_property
    def conversation(self) -> Messages:
        """The messages as the model reads them."""
        return behind_document(self.messages)

    @property
    def sources(self) -> tuple[Source, ...]:
        return () if self.way == "unread" else tuple(hit.source for hit in self.hits)

    @property
    def declined(self) -> Answer:
        """The answer for a route without hits."""
        return replace(NO_MATCH, nearest=self.nearest, explanation=self.steps)


def best_relevance(hits: list[Hit]) -> float:
    return max((each.relevance for each in hits), default=-math.inf)


def close_to_best(hits: list[Hit]) -> list[Hit]:
    return [each for each in hits[:USUAL_PARTS] if each.score >= CLOSE_SCORE * hits[0].score]


def weighted(query: str, hits: list[Hit]) -> list[Hit]:
    """The hits of one search, with their query, and with weights from their scores."""
    return [
        each._replace(weight=max(LEAST_WEIGHT, (each.score / (hits[0].score or 1)) ** WEIGHT_POWER), queries=(query,))
        for each in hits
    ]


def merged(searches: list[list[Hit]]) -> list[Hit]:
    """The hits of several searches: the best of each, then the second of each, and so on. No part comes twice."""
    hits: dict[Hashable, Hit] = {}
    for hit in filter(None, chain(*zip_longest(*searches))):
        if (first := hits.get(hit.key)) is None:
            hits[hit.key] = hit
        elif hit.weight > LEAST_WEIGHT:
            queries = tuple(dict.fromkeys(first.queries + hit.queries))
            hits[hit.key] = first._replace(weight=max(first.weight, hit.weight), queries=queries)
    return list(hits.values())


def second_document(question: str, best: Hit, candidates: Iterable[Hit]) -> tuple[Hit, str] | None:
    """The candidate that the question needs beside the best hit, if any, and the reason. This takes no model."""
    words, passage, own_titles = set(words_of(question)), best.best_passage.text, _titles(best)
    lacking = words.difference(words_of(" ".join([_stem(best), *(each.text for _, each in best.passages)])))
    asked, own_series = _phrase(question).lower(), set(map(_without_digits, own_titles))
    ranked: list[tuple[tuple[bool, int], Hit, str]] = []
    for other in candidates:
        text, titles = other.best_passage.text, _titles(other)
        # Titles that differ only in their numbers are those of versions, which must not be blended.
        if other.document == best.document or own_series.intersection(map(_without_digits, titles)):
            continue
        num_new = len(lacking.intersection(words_of(text)))
        # One word can be a title by chance, so it counts only if the candidate also has words that the best lacks.
        names = [name for name in map(_name_in, titles) if num_new or len(name.split()) > 1]
        if any(name.lower() in asked for name in names):
            ranked.append(((True, num_new), other, "the question names it"))
        elif any(name in _phrase(passage) for name in names):
            ranked.append(((True, num_new), other, "the best passage names it"))
        elif num_new and any(_name_in(title) in _phrase(text) for title in own_titles):
            ranked.append(((False, num_new), other, "it names the best match and has other words of the question"))
        elif num_new >= max(_SUBJECT_WORDS, _SUBJECT_SHARE * len(words)):
            ranked.append(((False, num_new), other, "it has a second subject of the question"))
    return max(ranked, key=lambda each: each[0])[1:] if ranked else None


def _stem(hit: Hit) -> str:
    return PurePosixPath(hit.source.name or "").stem


def _titles(hit: Hit) -> set[str]:
    """What a document may be called: its file's name, and any title line with which a found passage opens."""
    lines = [match[1] for _, each in hit.passages if (match := _TITLE_LINE.match(each.text))]
    return {title for title in (_stem(hit), *lines) if any(map(str.isalpha, _name_in(title)))}


def _name_in(title: str) -> str:
    """A title as a text would name it, which is "Alien" for "Alien (film)"."""
    return _phrase(re.split(r"[(,:]", title)[0])


def _phrase(text: str) -> str:
    """The text's words, each between spaces, so that `in` matches only whole words."""
    return f" {' '.join(WORD.findall(text))} "


def _without_digits(title: str) -> str:
    return re.sub(r"\d", "", title)
