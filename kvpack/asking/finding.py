"""Search a source of parts as the options say: with which retriever, and in which documents."""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable
from itertools import islice

from kvpack.asking.choosing import Choice, PartSource
from kvpack.asking.options import Options, check_top_k
from kvpack.checks import check_question
from kvpack.documents.passages import Source
from kvpack.errors import OptionError
from kvpack.retrieval.filters import Listed, select
from kvpack.retrieval.retriever import WORDS, Match, Retriever, chosen_retriever
from kvpack.retrieval.search import PLAIN_RELEVANCE

_NEXT_MATCH = 0.9  # Each match of a user's retriever scores this share of the one before.


class Finder:
    def __init__(self, source: PartSource, options: Options) -> None:
        self._source, self._options = source, options
        self._retriever = chosen_retriever(options.retriever)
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
        by_meaning = self._retriever != WORDS
        return self._source.search(query, count, by_meaning=by_meaning, within=within, progress=self._options.progress)

    def by_words(self, query: str, count: int, within: Collection[Hashable] | None) -> list[Choice]:
        return self._source.search(query, count, by_meaning=False, within=within, progress=self._options.progress)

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


def search_parts(source: PartSource, query: str, options: Options) -> list[Source]:
    """A search that asks nothing, for the top_k best parts."""
    check_question(query, "The query")
    check_top_k(options.top_k)
    return [choice.source for choice in Finder(source, options).find(query, options.top_k or 1)]
