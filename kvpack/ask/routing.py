"""The first step of asking: from a question to the parts that it reads.

This needs no language model, and with the search by words no torch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, Unpack

from kvpack.ask.answers import Answer
from kvpack.ask.hits import (
    LEAST_WEIGHT,
    USUAL_PARTS,
    Hit,
    Route,
    best_relevance,
    close_to_best,
    merged,
    second_document,
    weighted,
)
from kvpack.ask.options import Messages, Options, Reading, check_top_k, checked
from kvpack.ask.parts import Part, PartCache
from kvpack.checks import check_question
from kvpack.documents.passages import Source
from kvpack.engines.models import Loading, ModelSpec
from kvpack.errors import OptionError
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress, silent
from kvpack.search import wording
from kvpack.search.options import HYBRID, ListedDocument, Match, Retriever, Where, chosen_retriever, select
from kvpack.search.ranking import LEAST_RELEVANCE, LOOK_ALIKE_RELEVANCE, PLAIN_RELEVANCE
from kvpack.search.words import words_of

# The reranker gives low logits to many right passages if the question has other words than they do. Such a passage
# is still read if its cosine with the question reaches this.
LEAST_COSINE = 0.795
# A short follow-up leaves the conversation's documents only for a hit that reaches one of these.
CLEAR_RELEVANCE = 0.0
CLEAR_COSINE = 0.81
# A conversation moves to another document only if that is better by this many of the reranker's logits.
SWITCH_MARGIN = 2.0

MAX_JOINED_PARTS = 16  # A whole document of more parts is asked a part at a time.
MAX_UNASKED_PARTS = 64  # "Summarise this" reads a whole library only if it has no more parts than this.
MAX_EARLIER_TURNS = 12  # How far back the subject of a follow-up is looked for.
_MAX_QUERY = 2000  # The most characters of earlier questions that a follow-up is searched with.
_MAX_SHOWN = 120  # The most characters of a query that an explanation repeats.
_NEXT_MATCH = 0.9  # Each match of a user's retriever scores this share of the one before.
_NUM_CANDIDATES = 10  # A second document is looked for among this many matches by words.
_LEAST_WORDS = 5  # A question of fewer words, the commonest aside, seldom needs two documents.


class Documents(ABC):
    """What questions are answered from: a pack, a composition or a library."""

    _cache: PartCache
    _has_text: bool
    """Whether all its parts can be searched."""

    @property
    @abstractmethod
    def num_parts(self) -> int:
        """How many parts a question can choose from."""

    def load_model(
        self, name: str | None = None, *, progress: Progress = silent, **loading: Unpack[Loading]
    ) -> tuple[Any, Any]:
        """The first pack's own model and tokenizer, at its revision. Give name or adapter if they have moved."""
        from kvpack.engines.starting import load_transformers

        spec = ModelSpec(name, **loading)
        return load_transformers(self._model_identity(), spec, progress)

    def search(
        self, query: str, *, top_k: int = 5, where: Where | None = None, retriever: str | Retriever | None = None
    ) -> list[Source]:
        """The parts that match the query best, the best first. This needs no language model."""
        options = Options(where=where, retriever=retriever)
        check_top_k(top_k)
        check_question(query, "The query")
        return [hit.source for hit in Router(self, options).find(query, top_k)]

    def declines(self, question: str | None = None, **options: Unpack[Reading]) -> bool:
        """Whether asking would end in "no_match". This needs no language model."""
        return self.declined(question, **options) is not None

    def declined(self, question: str | None = None, **options: Unpack[Reading]) -> Answer | None:
        """The "no_match" answer that asking would give, with the nearest passages and the reason, or else None."""
        route = self._route(question, Options(**options))
        return None if route.hits else route.declined

    def _route(self, question: str | None, options: Options) -> Route:
        return Router(self, options).route(checked(options.messages, question))

    @property
    def _named_packs(self) -> Sequence[Sequence[Hit]] | None:
        """The parts of each pack that the user named. None for a library, where only the search chooses."""
        return None

    @abstractmethod
    def _model_identity(self) -> ModelIdentity:
        """The model that the first pack was built with."""

    @abstractmethod
    def _listing(self) -> list[ListedDocument]:
        """Each document's key, name and fields."""

    @abstractmethod
    def _parts_of(self, document: Hashable) -> list[Hit]: ...

    @abstractmethod
    def _find(
        self, query: str, count: int, within: Collection[Hashable] | None, progress: Progress, *, by_meaning: bool
    ) -> list[Hit]:
        """The best parts of all documents, or of those whose keys are in within."""

    @abstractmethod
    def _open(self, hit: Hit) -> Part: ...


class _Turn(NamedTuple):
    """What the user wrote, and the assistant's reply."""

    text: str
    reply: str = ""


@dataclass
class _Log:
    """What happened on the way to one route."""

    steps: list[str] = field(default_factory=list)
    nearest: list[Hit] = field(default_factory=list)
    """The hits of the first search that had any, however weak."""

    def searched(self, query: str, found: list[Hit]) -> None:
        self.nearest = self.nearest or found
        shown = " ".join(query.split())
        shown = shown if len(shown) <= _MAX_SHOWN else f"...{shown[-_MAX_SHOWN:]}"
        self.steps.append(f'The search for "{shown}" found {", ".join(map(_with_scores, found)) or "nothing"}.')


class Router:
    """Routes the questions of one call, which share their options."""

    def __init__(self, documents: Documents, options: Options) -> None:
        self._documents, self._options = documents, options
        self._retriever = chosen_retriever(options.retriever)
        self._is_users_retriever = isinstance(self._retriever, Retriever)
        # Only the reranker can tell a part that answers from one that merely shares a word with the question.
        self._has_reranker, self._has_searched_by_meaning = self._retriever == HYBRID, False
        self._subjects: dict[tuple[_Turn, ...], list[Hit]] = {}
        self._allowed = {each.key for each in self._filtered} if options.where else None
        self._named_packs = documents._named_packs
        if self._named_packs is not None and self._allowed is not None:
            kept = ([each for each in pack if each.document in self._allowed] for pack in self._named_packs)
            self._named_packs = [pack for pack in kept if pack]

    def route(self, messages: Messages) -> Route:
        """The messages have been checked, and end with the question."""
        turns, log = _turns(messages), _Log()
        route, question = self._choose(turns, log), turns[-1].text
        # Named packs and several searches can bring two versions of a document together, which the model would blend.
        is_one_question = len(wording.questions_in(question)) == 1
        if route.hits and route.way == "joined" and self._options.parts is None and is_one_question:
            other_versions = route.hits[0].source.other_versions
            route = replace(route, hits=[each for each in route.hits if each.source.name not in other_versions])
        return replace(
            route,
            messages=messages,
            form=self._form_of(question),
            nearest=() if route.hits else tuple(each.source for each in log.nearest[:USUAL_PARTS]),
            steps=(*log.steps, _outcome(route)),
            is_by_meaning=self._has_searched_by_meaning,
        )

    def _form_of(self, question: str) -> wording.Form:
        """A question such as "What is the handbook about?" asks for a summary only if a document has that name."""
        form, subject = wording.form_of(question), wording.summary_subject(question)
        return "free" if form != "free" and subject and self._documents_called(subject) else form

    def _choose(self, turns: Sequence[_Turn], log: _Log) -> Route:
        options, packs = self._options, None if self._is_users_retriever else self._named_packs
        if self._allowed is not None and not self._allowed:
            log.steps.append("No document passes the filter.")
            return Route([])
        if options.parts is not None:
            return Route(self._weigh(turns, self._numbered(options.parts), log))
        if options.all_parts:
            log.steps.append("Every part was asked for, so nothing was searched.")
            return Route(self._parts_of(each.key for each in self._filtered), "in turn")
        if packs is None:
            return self._by_search(turns, log)
        given = list(chain(*packs))
        if len(packs) == len(given) <= (options.top_k or len(given)):  # Each pack has one part, and all are read.
            return Route(self._weigh(turns, given, log))
        return self._with_every_pack(turns, self._by_search(turns, log), packs, log)

    # Parts that the search chooses.

    def _by_search(self, turns: Sequence[_Turn], log: _Log) -> Route:
        earlier, question = turns[:-1], turns[-1].text
        if wording.is_small_talk(question):
            log.steps.append("The turn is small talk, so it was not searched.")
            if subject := self._subject(earlier):
                return Route([each._replace(queries=()) for each in subject])
            return Route(self._parts_of(each.key for each in self._filtered[:1])[:1], "unread")
        if self._options.top_k is None and (named := wording.summary_subject(question)) is not None:
            if documents := self._documents_called(named) if named else self._current_documents(earlier):
                log.steps.append("The turn asks for a summary of whole documents, so it was not searched.")
                is_retold = len(documents) == 1 and wording.asks_to_retell(question)
                return replace(self._whole(self._parts_of(documents)), is_retold=is_retold)
            if named and wording.says_summarise(question) and (found := self._matches(named, log)):
                return Route(found)
        return Route(self._follow_up(earlier, question, log) if earlier else self._matches(question, log))

    def _matches(self, text: str, log: _Log) -> list[Hit]:
        """The parts that answer one turn, taken by itself. It may have several questions."""
        if self._options.top_k is not None or self._is_users_retriever:
            return self._search(text, log, self._options.top_k or USUAL_PARTS)
        if len(questions := wording.queries_in(text)) > 1:
            searches = [close_to_best(self._search(each, log)) for each in questions]
            # If one question is matched, the model will answer them all. So even a weak match is better than none.
            searches.sort(key=lambda each: best_relevance(each) < LEAST_RELEVANCE)
            if best_relevance(searches[0]) >= LEAST_RELEVANCE:
                return merged(searches)
        found = self._search(text, log)
        if not self._is_worth_reading(text, chosen := close_to_best(found), log):
            return []
        if len(questions) > 1:
            return merged([*searches, chosen[:1]])
        if second := self._second_document(text, found):
            other, reason = second
            log.steps.append(f"{other.label} is read too, since {reason}.")
            rest = [each for each in chosen[1:] if each.key != other.key]
            return [chosen[0], other._replace(weight=1.0, queries=(text,)), *rest][:USUAL_PARTS]
        return chosen

    def _is_worth_reading(self, query: str, found: list[Hit], log: _Log) -> bool:
        """Judged by the reranker's logit, or else by the best hit's cosine."""
        relevance = best_relevance(found)
        if relevance >= LEAST_RELEVANCE:
            return True
        if not found:
            return False
        # A code that no document has is close in meaning to its look-alikes, so no cosine makes up for that.
        if relevance <= LOOK_ALIKE_RELEVANCE and any(map(str.isdigit, query)):
            log.steps.append("The question has a code or a number, and no passage comes close to answering it.")
            return False
        is_close = found[0].cosine >= LEAST_COSINE
        log.steps.append(
            f"No passage reaches a relevance of {LEAST_RELEVANCE:g}, {'but' if is_close else 'and'} the best has a "
            f"cosine of {found[0].cosine:.3f} with the question, where {LEAST_COSINE} is needed."
        )
        return is_close

    def _second_document(self, question: str, found: list[Hit]) -> tuple[Hit, str] | None:
        best, *others = found
        if not best.passages or len(set(words_of(question))) < _LEAST_WORDS:
            return None
        others += self._by_words(f"{question}\n{best.best_passage.text}", _NUM_CANDIDATES, self._allowed)
        return second_document(question, best, others)

    # Later turns of a conversation, and summaries.

    def _subject(self, earlier: Sequence[_Turn]) -> list[Hit]:
        """The parts that the conversation was last about. They are searched for again, so a server needs no state."""
        while earlier and wording.is_small_talk(earlier[-1].text):
            earlier = earlier[:-1]
        if (key := tuple(earlier)) not in self._subjects:
            self._subjects[key] = self._by_search(earlier, _Log()).hits[:MAX_JOINED_PARTS] if earlier else []
        return self._subjects[key]

    def _follow_up(self, earlier: Sequence[_Turn], question: str, log: _Log) -> list[Hit]:
        """The parts that a later turn finds by itself, if they match clearly, or else together with earlier turns."""
        may_go_on = wording.may_go_on(question)
        found = [] if wording.is_vague(question) else self._matches(question, log)
        if found and found[0].relevance >= PLAIN_RELEVANCE and (self._has_reranker or not may_go_on):
            return found
        subject, own_words = self._subject(earlier), wording.own_words(question)
        if found and (not subject or len(own_words) >= wording.INDEPENDENT_WORDS or _is_clear(found[0])):
            documents = {each.document for each in subject}
            least = max(found[0].relevance - SWITCH_MARGIN, LEAST_RELEVANCE)
            near = [each for each in log.nearest if each.document in documents and each.relevance >= least]
            if near and found[0].document not in documents and len({each.queries for each in found}) == 1:
                log.steps.append("The document at hand matches nearly as well as the best, so it is preferred.")
                return close_to_best(weighted(question, near))
            return found
        # A turn that asks about a word of the last reply also continues the conversation.
        is_new = not (may_go_on or own_words.issubset(words_of(earlier[-1].reply)))
        if is_new and not found and (self._has_reranker or not subject):
            return []
        log.steps.append("The turn has no clear subject of its own, so it goes on from the turns before it.")
        asked = dict.fromkeys(chain(*(each.queries for each in subject))) if subject else [earlier[-1].text]
        query = "\n".join([*asked, question])[-_MAX_QUERY:]
        if not subject:
            return self._matches(query, log)
        if own_words:
            subject = self._moved_subject(subject, query, log)
        return [each._replace(queries=(query,)) for each in subject]

    def _moved_subject(self, subject: list[Hit], query: str, log: _Log) -> list[Hit]:
        """A follow-up's own words may lead to another document that answers, or to another part of the same one."""
        documents, found = {each.document for each in subject}, close_to_best(self._search(query, log))
        if found and self._has_reranker and found[0].relevance >= LEAST_RELEVANCE:
            return found
        if len(documents) > 1:
            return subject
        if found and found[0].document in documents:
            return found
        return close_to_best(self._search(query, log, within=documents)) or subject

    def _documents_called(self, name: str) -> list[Hashable]:
        """The documents that have these words in their name or title, if they are few."""
        wanted = set(words_of(name))
        labels = {each.key: words_of(f"{each.name or ''} {each.title or ''}") for each in self._filtered}
        called = [key for key, words in labels.items() if wanted.issubset(words)]
        return called if len(called) <= USUAL_PARTS else []

    def _current_documents(self, earlier: Sequence[_Turn]) -> list[Hashable]:
        """The documents that "Summarise this" means."""
        is_library = self._named_packs is None
        if is_library and (subject := self._subject(earlier)):
            return list(dict.fromkeys(each.document for each in subject))
        is_small = len(self._filtered) == 1 or sum(each.num_parts for each in self._filtered) <= MAX_UNASKED_PARTS
        return [each.key for each in self._filtered] if is_small or not is_library else []

    def _whole(self, hits: list[Hit]) -> Route:
        can_join = len(hits) <= (USUAL_PARTS if self._options.exact else MAX_JOINED_PARTS)
        return Route(hits, "joined" if can_join else "in turn")

    def _parts_of(self, documents: Iterable[Hashable]) -> list[Hit]:
        return [hit for document in documents for hit in self._documents._parts_of(document)]

    # Packs and parts that the user named.

    def _with_every_pack(
        self, turns: Sequence[_Turn], route: Route, packs: Sequence[Sequence[Hit]], log: _Log
    ) -> Route:
        """The route with a part of each named pack, whether or not that matches."""
        question, top_k = turns[-1].text, self._options.top_k
        if route.way != "joined" or (route.hits and top_k is not None):
            return route
        log.steps.append("A pack that was named is read, however well it matches.")
        chosen, given = route.hits or close_to_best(self._search(question, _Log())), list(chain(*packs))
        if not chosen and len(given) <= min(top_k or MAX_JOINED_PARTS, MAX_JOINED_PARTS):
            return self._whole(given)
        keys = {each.key for each in chosen}
        for pack in packs[:top_k]:
            if keys.isdisjoint(own := {each.key for each in pack}):
                found = self.find(question, self._documents.num_parts, {each.document for each in pack})
                best = next((each for each in found if each.key in own), pack[0])
                chosen = [*chosen, best._replace(weight=LEAST_WEIGHT if keys else 1.0)]
        return replace(route, hits=chosen)

    def _weigh(self, turns: Sequence[_Turn], given: list[Hit], log: _Log) -> list[Hit]:
        """All of the given parts. The search only weighs them, and finds passages to quote and pages to cite."""
        log.steps.append("The parts were named, so all of them are read.")
        text, first = turns[-1].text, len(turns) - 1
        is_general = wording.is_small_talk(text) or wording.summary_subject(text) == ""
        if not self._options.quote and (is_general or not self._documents._has_text):
            return given
        while first and wording.is_vague(turns[first].text):  # A vague turn is searched with the one before it.
            first -= 1
        is_follow_up = first < len(turns) - 1
        queries = ["\n".join(turn.text for turn in turns[first:])] if is_follow_up else wording.queries_in(text)
        # Within one part, words find the place well enough. The search models are loaded only if they were asked for.
        by_words = len(given) == 1 and self._options.retriever != HYBRID
        if by_words and not (self._options.quote or given[0].source.pages):
            return [given[0]._replace(queries=tuple(queries))]
        keys, count = {each.key for each in given}, self._documents.num_parts
        searches = []
        for query in queries:
            found = self._by_words(query, count, None) if by_words else self.find(query, count)
            searches.append(weighted(query, [each for each in found if each.key in keys]))
            log.searched(query, searches[-1][:USUAL_PARTS])
        chosen = merged(searches)
        weight, keys = LEAST_WEIGHT if chosen else 1.0, {each.key for each in chosen}
        return [*chosen, *(each._replace(weight=weight) for each in given if each.key not in keys)]

    def _numbered(self, numbers: Sequence[int]) -> list[Hit]:
        if self._named_packs is None:
            raise OptionError("A library has no numbered parts. Load the packs, and join them with kvpack.compose.")
        given = list(chain(*self._named_packs))
        is_list = isinstance(numbers, Sequence) and len(numbers) > 0
        if not (is_list and all(isinstance(number, int) and 0 <= number < len(given) for number in numbers)):
            raise OptionError(f"parts is a list of numbers from 0 to {len(given) - 1}; got {numbers!r}.")
        return [given[number] for number in dict.fromkeys(numbers)]

    # Searching, with the retriever and the filter of the options.

    @cached_property
    def _filtered(self) -> list[ListedDocument]:
        """The documents that the filter lets through."""
        listing = self._documents._listing()
        return select(listing, self._options.where) if self._options.where else listing

    def find(self, query: str, count: int, within: Collection[Hashable] | None = None) -> list[Hit]:
        """The best parts. within has the keys of some of the documents that the filter lets through."""
        within = self._allowed if within is None else within
        if isinstance(self._retriever, Retriever):
            return self._by_retriever(self._retriever, query, count, within)
        self._has_searched_by_meaning = self._has_reranker
        return self._documents._find(query, count, within, self._options.progress, by_meaning=self._has_reranker)

    def _search(
        self, query: str, log: _Log, count: int = USUAL_PARTS, within: Collection[Hashable] | None = None
    ) -> list[Hit]:
        """Find the best parts, note them in the log, and weigh them."""
        log.searched(query, found := self.find(query, count, within))
        return weighted(query, found)

    def _by_words(self, query: str, count: int, within: Collection[Hashable] | None) -> list[Hit]:
        return self._documents._find(query, count, within, self._options.progress, by_meaning=False)

    def _by_retriever(
        self, retriever: Retriever, query: str, count: int, within: Collection[Hashable] | None
    ) -> list[Hit]:
        """A user's retriever names documents. The search by words then picks a part of each."""
        listing, hits = self._documents._listing(), dict[Hashable, Hit]()
        for match in islice(retriever.retrieve(query, count), count):
            if not isinstance(match, Match):
                raise OptionError(f"A retriever returns a list of kvpack.Match; got {match!r:.80}.")
            named = [each.key for each in listing if each.is_called(str(match.name))]
            if not named:
                raise OptionError(f"The retriever found {match.name!r}, and no pack here has that name or path.")
            if named := [key for key in named if within is None or key in within]:
                found = self._by_words(match.text or query, 1, named) if self._documents._has_text else []
                hit = (found or self._documents._parts_of(named[0]))[0]
                source = replace(hit.source, score=_NEXT_MATCH ** len(hits))
                # Text that the retriever matched is trusted as a passage that the reranker chose would be.
                relevance = PLAIN_RELEVANCE if match.text and found else math.inf
                hits.setdefault(hit.key, hit._replace(source=source, relevance=relevance))
        return list(hits.values())


def _is_clear(best: Hit) -> bool:
    return best.relevance >= CLEAR_RELEVANCE or best.cosine >= CLEAR_COSINE


def _turns(messages: Messages) -> list[_Turn]:
    turns: list[_Turn] = []
    for message in messages:
        if message["role"] == "user":
            turns.append(_Turn(message["content"]))
        elif message["role"] == "assistant" and turns:
            turns[-1] = turns[-1]._replace(reply=message["content"])
    return turns[-MAX_EARLIER_TURNS - 1 :]


def _with_scores(hit: Hit) -> str:
    relevance = f", relevance {hit.relevance:.1f}" if math.isfinite(hit.relevance) else ""
    return f"{hit.label} (score {hit.score:.2f}{relevance})"


def _outcome(route: Route) -> str:
    if not route.hits:
        return "So the question is declined."
    if route.way == "unread":
        return "No document is read."
    if route.way == "in turn" or len(route.hits) > MAX_JOINED_PARTS:
        return f"The model reads {len(route.hits)} parts{', one at a time' if route.way == 'in turn' else ''}."
    return f"The model reads {', '.join(f'{each.label} with weight {each.weight:.2f}' for each in route.hits)}."
