"""Search a source of parts as the options say: with which retriever, and in which documents."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Hashable
from itertools import islice
from pathlib import PurePosixPath

from kvpack.ask.choosing import Choice, PartSource
from kvpack.ask.options import Options, check_top_k
from kvpack.checks import check_question
from kvpack.documents.passages import Source
from kvpack.errors import OptionError
from kvpack.search import models
from kvpack.search.filters import Listed, select
from kvpack.search.retriever import WORDS, Match, Retriever, chosen_retriever
from kvpack.search.search import PLAIN_RELEVANCE
from kvpack.search.words import words_of

_NEXT_MATCH = 0.9  # Each match of a user's retriever scores this share of the one before.
_NUM_CANDIDATES = 10  # A second document is looked for among this many matches by words.
_LEAST_WORDS = 5  # A question of fewer words, the commonest aside, seldom needs two documents.
# A second subject is this many words that the best part lacks, and this share of the question's.
_SUBJECT_WORDS = 3
_SUBJECT_SHARE = 0.3
_WORD = re.compile(r"[^\W_]+")
_TITLE_LINE = re.compile(r"(?:# )?([^#\n]{1,80})(?<![.:?!])\n")


class Finder:
    def __init__(self, source: PartSource, options: Options) -> None:
        self._source, self._options = source, options
        self._retriever = chosen_retriever(options.retriever)
        self._cosines: dict[tuple[str, str], float] = {}
        self.has_gone_by_meaning = False
        self.allowed = {each.key for each in self.documents} if options.where else None
        """The keys of the documents that the filter lets through, if there is one."""

    @functools.cached_property
    def documents(self) -> list[Listed]:
        """The documents that the filter lets through."""
        documents = self._source.documents()
        return select(documents, self._options.where) if self._options.where else documents

    @property
    def is_users_own(self) -> bool:
        return isinstance(self._retriever, Retriever)

    @property
    def can_judge(self) -> bool:
        """Whether a reranker tells the parts that answer from those that only share a word."""
        return self._retriever != WORDS and not self.is_users_own

    def find(self, query: str, count: int, within: Collection[Hashable] | None = None) -> list[Choice]:
        """The best parts. within has the keys of some of the allowed documents."""
        within = self.allowed if within is None else within
        if isinstance(self._retriever, Retriever):
            return self._retrieved(self._retriever, query, count, within)
        self.has_gone_by_meaning = by_meaning = self._retriever != WORDS
        return self._source.search(query, count, by_meaning=by_meaning, within=within, progress=self._options.progress)

    def by_words(self, query: str, count: int, within: Collection[Hashable] | None) -> list[Choice]:
        return self._source.search(query, count, by_meaning=False, within=within, progress=self._options.progress)

    def closeness(self, query: str, choice: Choice) -> float:
        """The English embedder's cosine between a query and the best passage of a part that it found."""
        passage = choice.passages[0][1]
        text = f"{_stem(choice)} {passage.heading or ''}".strip() + f"\n{passage.text}"
        if (query, text) not in self._cosines:
            vector = models.embed_passages([text])[0, models.EMBEDDERS.index(models.ENGLISH)]
            self._cosines[query, text] = float(vector @ models.embed_query(models.ENGLISH, query))
        return self._cosines[query, text]

    def second_document(self, question: str, found: list[Choice]) -> tuple[Choice, str] | None:
        """A part that the question needs beside the best one that was found, and why. Finding it takes no model."""
        first, words = found[0], set(words_of(question))
        if not first.passages or len(words) < _LEAST_WORDS:
            return None
        passage, own_titles = first.passages[0][1].text, _titles(first)
        lacking = words.difference(words_of(" ".join([_stem(first), *(each.text for _, each in first.passages)])))
        asked, own_kinds = _phrase(question).lower(), set(map(_without_digits, own_titles))
        ranked: list[tuple[tuple[bool, int], Choice, str]] = []
        for other in (*found[1:], *self.by_words(f"{question}\n{passage}", _NUM_CANDIDATES, self.allowed)):
            text, titles = other.passages[0][1].text, _titles(other)
            # Titles that differ only in their numbers are those of versions, which must not be blended.
            if other.document == first.document or own_kinds.intersection(map(_without_digits, titles)):
                continue
            num_new = len(lacking.intersection(words_of(text)))
            # One word can be a title by chance, so it counts only where the part also adds to the best one.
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

    def _retrieved(
        self, retriever: Retriever, query: str, count: int, within: Collection[Hashable] | None
    ) -> list[Choice]:
        documents = self._source.documents()
        chosen: dict[Hashable, Choice] = {}
        for match in islice(retriever.retrieve(query, count), count):
            if not isinstance(match, Match):
                raise OptionError(f"A retriever returns a list of kvpack.Match; got {match!r:.80}.")
            named = [each.key for each in documents if each.is_called(str(match.name))]
            if not named:
                raise OptionError(f"The retriever found {match.name!r}, and no pack here has that name or path.")
            if named := [key for key in named if within is None or key in within]:
                found = self.by_words(match.text or query, 1, named) if self._source.has_text else []
                choice = (found or self._source.parts_of(named[0]))[0]
                source = dataclasses.replace(choice.source, score=_NEXT_MATCH ** len(chosen))
                # Text that the retriever matched is trusted as a passage that the reranker chose would be.
                relevance = PLAIN_RELEVANCE if match.text and found else math.inf
                chosen.setdefault(choice.key, choice._replace(source=source, relevance=relevance))
        return list(chosen.values())


def _stem(choice: Choice) -> str:
    return PurePosixPath(choice.source.name or "").stem


def _titles(choice: Choice) -> set[str]:
    """What a document may be called: its file's name, and a line of its own that a found passage opens with."""
    lines = [match[1] for _, each in choice.passages if (match := _TITLE_LINE.match(each.text))]
    return {title for title in (_stem(choice), *lines) if any(map(str.isalpha, _name_in(title)))}


def _name_in(title: str) -> str:
    """A title as a text would name it, which is "Alien" for "Alien (film)"."""
    return _phrase(re.split(r"[(,:]", title)[0])


def _phrase(text: str) -> str:
    """The words between spaces, so that one phrase is in another only as whole words."""
    return f" {' '.join(_WORD.findall(text))} "


def _without_digits(title: str) -> str:
    return re.sub(r"\d", "", title)


def search_parts(source: PartSource, query: str, options: Options) -> list[Source]:
    """A search that asks nothing, for the top_k best parts."""
    check_question(query, "The query")
    check_top_k(options.top_k)
    return [choice.source for choice in Finder(source, options).find(query, options.top_k or 1)]
