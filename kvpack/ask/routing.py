"""Retrieving, the first step of asking: which parts a question reads. docs/asking.md has the rules."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple

from kvpack.ask import intent
from kvpack.ask.choosing import Choice, PartSource, Route
from kvpack.ask.finding import Finder
from kvpack.ask.options import Messages, Options
from kvpack.errors import OptionError
from kvpack.search.retriever import HYBRID
from kvpack.search.search import LEAST_RELEVANCE, PLAIN_RELEVANCE
from kvpack.search.words import words_of

# Unless told how many, read up to this many parts, of those that score at least this share of the best.
USUAL_PARTS = 3
CLOSE_SCORE = 0.85
# A part's weight is its share of the best search score, to this power. The floor is for a part that the user chose,
# which may have the answer in other words.
WEIGHT_POWER = 6
LEAST_WEIGHT = 0.02

# The reranker gives low logits to many right passages where a question has other words than they do. Such a passage
# is still read if its cosine by the English embedder reaches this.
LEAST_COSINE = 0.79
# A code that no document has is close in meaning to its look-alikes, so no cosine makes up for a relevance this low.
WRONG_CODE_RELEVANCE = LEAST_RELEVANCE - 5
# A turn of few words leaves the documents at hand only for a match that reaches one of these.
CLEAR_RELEVANCE = 0.0
CLEAR_COSINE = 0.805

MAX_JOINED_PARTS = 16  # A whole document of more parts is asked a part at a time.
MAX_UNASKED_PARTS = 64  # "Summarise this" reads a whole library only if it has no more parts than this.
MAX_EARLIER_TURNS = 12  # How far back the subject of a follow-up is looked for.
# In a conversation, another document has to be this many of the reranker's logits better than the one at hand.
LOYALTY = 2.0
_MAX_QUERY = 2000  # The most characters of earlier questions that a follow-up is searched with.
_MAX_SHOWN = 120  # The most characters of a query that a step repeats.


class _Turn(NamedTuple):
    """One of the user's turns."""

    text: str
    reply: str = ""
    """What the assistant answered."""


@dataclass
class _Trail:
    """What happened on the way to one route."""

    steps: list[str] = field(default_factory=list)
    nearest: list[Choice] = field(default_factory=list)
    """What the first search found, however weak."""

    def searched(self, query: str, found: list[Choice]) -> None:
        self.nearest = self.nearest or found
        shown = " ".join(query.split())
        shown = shown if len(shown) <= _MAX_SHOWN else f"...{shown[-_MAX_SHOWN:]}"
        self.steps.append(f'The search for "{shown}" found {", ".join(map(_scored, found)) or "nothing"}.')


class Router:
    def __init__(self, source: PartSource, options: Options) -> None:
        self._source, self._options, self._finder = source, options, Finder(source, options)
        self._subjects: dict[tuple[_Turn, ...], list[Choice]] = {}
        allowed = self._finder.allowed
        self._groups = source.groups
        if self._groups is not None and allowed is not None:
            kept = ([each for each in group if each.document in allowed] for group in self._groups)
            self._groups = [group for group in kept if group]

    def route(self, messages: Messages) -> Route:
        """The messages have been checked, and end with the question."""
        turns, trail = _turns(messages), _Trail()
        route, question = self._chosen(turns, trail), turns[-1].text
        named = intent.summary_subject(question)
        # Named packs and several searches can bring two versions together, which the model would blend.
        if route.way == "joined" and self._options.parts is None and len(intent.questions_in(question)) == 1:
            passed = route.choices[0].source.other_versions if route.choices else ()
            route = route._replace(choices=[each for each in route.choices if each.source.name not in passed])
        return route._replace(
            nearest=() if route.choices else tuple(each.source for each in trail.nearest[:USUAL_PARTS]),
            steps=(*trail.steps, _outcome(route)),
            is_by_meaning=self._finder.has_gone_by_meaning,
            is_small_talk=intent.is_small_talk(question),
            is_summary=named is not None and bool(not named or intent.says_summarise(question) or self._called(named)),
        )

    def _chosen(self, turns: Sequence[_Turn], trail: _Trail) -> Route:
        options = self._options
        if self._finder.allowed is not None and not self._finder.allowed:
            trail.steps.append("No document passes the filter.")
            return Route([])
        if options.parts is not None:
            return Route(self._weighed(turns, self._numbered(options.parts), trail))
        if options.all_parts:
            trail.steps.append("Every part was asked for, so nothing was searched.")
            return Route(self._parts_of(each.key for each in self._finder.documents), "in turn")
        if self._groups is not None and not self._finder.is_users_own:
            given = list(chain(*self._groups))
            if len(self._groups) == len(given) <= (options.top_k or len(given)):
                return Route(self._weighed(turns, given, trail))
        route = self._searched(turns, trail)
        if self._groups is None or self._finder.is_users_own:
            return route
        return self._with_every_group(turns, route, self._groups, trail)

    def _searched(self, turns: Sequence[_Turn], trail: _Trail) -> Route:
        earlier, question = turns[:-1], turns[-1].text
        if intent.is_small_talk(question):
            trail.steps.append("The turn is small talk, so it was not searched.")
            if subject := self._subject(earlier):
                return Route([each._replace(queries=()) for each in subject])
            return Route(self._parts_of(each.key for each in self._finder.documents[:1])[:1], "unread")
        if self._options.top_k is None and (named := intent.summary_subject(question)) is not None:
            if documents := self._called(named) if named else self._at_hand(earlier):
                trail.steps.append("The turn asks for a summary of whole documents, so it was not searched.")
                return self._whole(self._parts_of(documents))
            if named and intent.says_summarise(question) and (found := self._matches(named, trail)):
                return Route(found)
        return Route(self._follow(earlier, question, trail) if earlier else self._matches(question, trail))

    def _subject(self, earlier: Sequence[_Turn]) -> list[Choice]:
        """The parts that the conversation was last about. They are worked out again, so a server needs no state."""
        if (key := tuple(earlier)) not in self._subjects:
            route = self._searched(earlier, _Trail()) if earlier else Route([])
            self._subjects[key] = [] if route.way == "unread" else route.choices[:MAX_JOINED_PARTS]
        return self._subjects[key]

    def _follow(self, earlier: Sequence[_Turn], question: str, trail: _Trail) -> list[Choice]:
        """The parts that a later turn finds alone, if they match clearly, or else with the turns before it."""
        is_vague, may_go_on = intent.is_vague(question), intent.may_go_on(question)
        found = [] if is_vague else self._matches(question, trail)
        if found and found[0].relevance >= PLAIN_RELEVANCE and (self._finder.can_judge or not may_go_on):
            return found
        subject = self._subject(earlier)
        documents, own_words = {each.document for each in subject}, intent.own_words(question)
        if found and (not subject or len(own_words) >= intent.INDEPENDENT_WORDS or self._is_clear(question, found[0])):
            least = max(found[0].relevance - LOYALTY, LEAST_RELEVANCE)
            near = [each for each in trail.nearest if each.document in documents and each.relevance >= least]
            if near and found[0].document not in documents and len({each.queries for each in found}) == 1:
                trail.steps.append("The document at hand matches nearly as well as the best, so it is preferred.")
                return _closest(_for(question, near))
            return found
        # A turn that asks about a word of the last reply goes on from it too.
        is_new = not (may_go_on or own_words.issubset(words_of(earlier[-1].reply)))
        if is_new and not found and (self._finder.can_judge or not subject):
            return []
        trail.steps.append("The turn has no clear subject of its own, so it goes on from the turns before it.")
        asked = dict.fromkeys(chain(*(each.queries for each in subject))) if subject else [earlier[-1].text]
        query = "\n".join([*asked, question])[-_MAX_QUERY:]
        if not subject:
            return self._matches(query, trail)
        if own_words:  # They may lead to another part, or to another document that answers.
            found = self._nearest(query, trail)
            leads = found and self._finder.can_judge and found[0].relevance >= LEAST_RELEVANCE
            if not leads and len(documents) == 1 and not (found and found[0].document in documents):
                found = self._nearest(query, trail, documents)
            if len(documents) == 1 or leads:
                subject = found or subject
        return [each._replace(queries=(query,)) for each in subject]

    def _is_clear(self, question: str, best: Choice) -> bool:
        return best.relevance >= CLEAR_RELEVANCE or self._finder.closeness(question, best) >= CLEAR_COSINE

    def _matches(self, text: str, trail: _Trail) -> list[Choice]:
        """The parts that answer the question, or each of the questions, in one turn."""
        if self._options.top_k is not None or self._finder.is_users_own:
            return self._found(text, trail, self._options.top_k or USUAL_PARTS)
        if len(questions := intent.questions_in(text)) > 1:
            searches = [self._nearest(each, trail) for each in questions]
            # Once the turn is taken, the model answers all its questions. So even a weak match is better than none.
            searches.sort(key=lambda each: _relevance(each) < LEAST_RELEVANCE)
            if _relevance(searches[0]) >= LEAST_RELEVANCE:
                return _merged(searches)
        found = self._found(text, trail)
        if not self._answers(text, chosen := _closest(found), trail):
            return []
        if len(questions) > 1:
            return _merged([*searches, chosen[:1]])
        if second := self._finder.second_document(text, found):
            other, reason = second
            trail.steps.append(f"{_name(other)} is read too, since {reason}.")
            rest = [each for each in chosen[1:] if each.key != other.key]
            return [chosen[0], other._replace(weight=1.0, queries=(text,)), *rest][:USUAL_PARTS]
        return chosen

    def _answers(self, query: str, found: list[Choice], trail: _Trail) -> bool:
        """Whether these parts are worth reading: by the reranker's logit, or else by the best one's meaning."""
        relevance = _relevance(found)
        if relevance >= LEAST_RELEVANCE:
            return True
        if not found:
            return False
        if relevance <= WRONG_CODE_RELEVANCE and any(map(str.isdigit, query)):
            trail.steps.append("The question has a code or a number, and no passage comes close to answering it.")
            return False
        cosine = self._finder.closeness(query, found[0])
        is_close = cosine >= LEAST_COSINE
        trail.steps.append(
            f"No passage reaches a relevance of {LEAST_RELEVANCE:g}, {'but' if is_close else 'and'} the best has a "
            f"cosine of {cosine:.3f} with the question, where {LEAST_COSINE} is needed."
        )
        return is_close

    def _nearest(self, query: str, trail: _Trail, within: Collection[Hashable] | None = None) -> list[Choice]:
        return _closest(self._found(query, trail, USUAL_PARTS, within))

    def _found(
        self, query: str, trail: _Trail, count: int = USUAL_PARTS, within: Collection[Hashable] | None = None
    ) -> list[Choice]:
        trail.searched(query, found := self._finder.find(query, count, within))
        return _for(query, found)

    def _called(self, named: str) -> list[Hashable]:
        """The few documents that have these words in their name or title."""
        wanted = set(words_of(named))
        labels = {each.key: words_of(f"{each.name or ''} {each.title or ''}") for each in self._finder.documents}
        called = [key for key, words in labels.items() if wanted.issubset(words)]
        return called if len(called) <= USUAL_PARTS else []

    def _at_hand(self, earlier: Sequence[_Turn]) -> list[Hashable]:
        """The documents that "Summarise this" means."""
        if self._groups is None and (subject := self._subject(earlier)):
            return list(dict.fromkeys(each.document for each in subject))
        documents = self._finder.documents
        is_small = len(documents) == 1 or sum(each.num_parts for each in documents) <= MAX_UNASKED_PARTS
        return [each.key for each in documents] if is_small or self._groups is not None else []

    def _whole(self, choices: list[Choice]) -> Route:
        can_join = len(choices) <= (USUAL_PARTS if self._options.exact else MAX_JOINED_PARTS)
        return Route(choices, "joined" if can_join else "in turn")

    def _with_every_group(
        self, turns: Sequence[_Turn], route: Route, groups: Sequence[Sequence[Choice]], trail: _Trail
    ) -> Route:
        """What a user chose is read, whether or not it matches."""
        if route.way != "joined" or (route.choices and self._options.top_k is not None):
            return route
        trail.steps.append("A pack that was named is read, however well it matches.")
        chosen = route.choices or self._nearest(turns[-1].text, _Trail())
        given = list(chain(*groups))
        if not chosen and len(given) <= min(self._options.top_k or MAX_JOINED_PARTS, MAX_JOINED_PARTS):
            return self._whole(given)
        keys = {each.key for each in chosen}
        for group in groups[: self._options.top_k]:
            if keys.isdisjoint(own := {each.key for each in group}):
                found = self._finder.find(turns[-1].text, self._source.num_parts, {each.document for each in group})
                best = next((each for each in found if each.key in own), group[0])
                chosen = [*chosen, best._replace(weight=LEAST_WEIGHT if keys else 1.0)]
        return Route(chosen)

    def _weighed(self, turns: Sequence[_Turn], given: list[Choice], trail: _Trail) -> list[Choice]:
        """All of these parts. The search only weighs them, and finds passages to quote and pages to cite."""
        trail.steps.append("The parts were named, so all of them are read.")
        *earlier, text = questions = [turn.text for turn in turns]
        is_general = intent.is_small_talk(text) or intent.summary_subject(text) == ""
        if not self._options.quote and (is_general or not self._source.has_text):
            return given
        while earlier and intent.is_vague(questions[len(earlier)]):
            text = f"{earlier.pop()}\n{text}"
        queries = intent.questions_in(text) if text == questions[-1] else [text]
        # Within one part, words find the place well enough. The search models are loaded only if they were asked for.
        by_words = len(given) == 1 and self._options.retriever != HYBRID
        if by_words and not (self._options.quote or given[0].source.pages):
            return [given[0]._replace(queries=tuple(queries))]
        keys, count = {each.key for each in given}, self._source.num_parts
        found = []
        for query in queries:
            ranked = self._finder.by_words(query, count, None) if by_words else self._finder.find(query, count)
            found.append(_for(query, [each for each in ranked if each.key in keys]))
            trail.searched(query, found[-1][:USUAL_PARTS])
        chosen = _merged(found)
        weight, keys = LEAST_WEIGHT if chosen else 1.0, {each.key for each in chosen}
        return [*chosen, *(each._replace(weight=weight) for each in given if each.key not in keys)]

    def _numbered(self, numbers: Sequence[int]) -> list[Choice]:
        if self._source.groups is None:
            raise OptionError("A library has no numbered parts. Load the packs, and join them with kvpack.compose.")
        given = list(chain(*self._source.groups))
        is_list = isinstance(numbers, Sequence) and len(numbers) > 0
        if not (is_list and all(isinstance(number, int) and 0 <= number < len(given) for number in numbers)):
            raise OptionError(f"parts is a list of numbers from 0 to {len(given) - 1}; got {numbers!r}.")
        return [given[number] for number in dict.fromkeys(numbers)]

    def _parts_of(self, documents: Iterable[Hashable]) -> list[Choice]:
        return [choice for document in documents for choice in self._source.parts_of(document)]


def _turns(messages: Messages) -> list[_Turn]:
    turns: list[_Turn] = []
    for message in messages:
        if message["role"] == "user":
            turns.append(_Turn(message["content"]))
        elif message["role"] == "assistant" and turns:
            turns[-1] = turns[-1]._replace(reply=message["content"])
    return turns[-MAX_EARLIER_TURNS - 1 :]


def _name(choice: Choice) -> str:
    source = choice.source
    return f"{source.name or 'the document'}{f' part {source.part + 1}' if source.num_parts > 1 else ''}"


def _scored(choice: Choice) -> str:
    relevance = f", relevance {choice.relevance:.1f}" if math.isfinite(choice.relevance) else ""
    return f"{_name(choice)} (score {choice.source.score or 0:.2f}{relevance})"


def _outcome(route: Route) -> str:
    if not route.choices:
        return "So the question is declined."
    if route.way == "unread":
        return "No document is read."
    if route.way == "in turn" or len(route.choices) > MAX_JOINED_PARTS:
        return f"The model reads {len(route.choices)} parts{', one at a time' if route.way == 'in turn' else ''}."
    return f"The model reads {', '.join(f'{_name(each)} with weight {each.weight:.2f}' for each in route.choices)}."


def _relevance(found: list[Choice]) -> float:
    return max((each.relevance for each in found), default=-math.inf)


def _closest(found: list[Choice]) -> list[Choice]:
    least = CLOSE_SCORE * (found[0].source.score or 0) if found else 0
    return [each for each in found[:USUAL_PARTS] if (each.source.score or 0) >= least]


def _for(query: str, found: list[Choice]) -> list[Choice]:
    """The results of one search, weighed by their scores."""
    shares = [(each.source.score or 0) / (found[0].source.score or 1) for each in found]
    return [
        each._replace(weight=max(LEAST_WEIGHT, share**WEIGHT_POWER), queries=(query,))
        for each, share in zip(found, shares, strict=True)
    ]


def _merged(searches: list[list[Choice]]) -> list[Choice]:
    """The results of several searches: the best of each, then the second of each. A part stands once."""
    merged: dict[Hashable, Choice] = {}
    for choice in filter(None, chain(*zip_longest(*searches))):
        if (first := merged.get(choice.key)) is None:
            merged[choice.key] = choice
        elif choice.weight > LEAST_WEIGHT:
            queries = tuple(dict.fromkeys(first.queries + choice.queries))
            merged[choice.key] = first._replace(weight=max(first.weight, choice.weight), queries=queries)
    return list(merged.values())
