"""Retrieving, the first step of asking: which parts a question reads. docs/asking.md has the rules."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from kvpack.asking import intent
from kvpack.asking.choosing import Choice, PartSource, Route
from kvpack.asking.finding import Finder
from kvpack.asking.options import Messages, Options
from kvpack.errors import OptionError
from kvpack.retrieval.search import LEAST_RELEVANCE, PLAIN_RELEVANCE
from kvpack.retrieval.words import words_of

# Unless told how many, read up to this many parts, of those that score at least this share of the best.
USUAL_PARTS = 3
CLOSE_SCORE = 0.85
# A part's weight is its share of the best search score, to this power. The floor is for a part that the user chose,
# which may have the answer in other words.
WEIGHT_POWER = 6
LEAST_WEIGHT = 0.02

MAX_JOINED_PARTS = 16  # A whole document of more parts is asked a part at a time.
MAX_UNASKED_PARTS = 64  # "Summarise this" reads a whole library only if it has no more parts than this.
MAX_EARLIER_TURNS = 12  # How far back the subject of a follow-up is looked for.
# In a conversation, another document has to be this many of the reranker's logits better than the one at hand.
LOYALTY = 2.0
_MAX_QUERY = 2000  # The most characters of earlier questions that a follow-up is searched with.


class _Turn(NamedTuple):
    """One of the user's turns."""

    text: str
    reply: str = ""
    """What the assistant answered."""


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
        options, turns = self._options, _turns(messages)
        if self._finder.allowed is not None and not self._finder.allowed:
            return Route([])
        if options.parts is not None:
            return Route(self._weighed(turns, self._numbered(options.parts)))
        if options.all_parts:
            return Route(self._parts_of(each.key for each in self._finder.documents), "in turn")
        if self._groups is not None and not self._finder.is_users_own:
            given = list(chain(*self._groups))
            if len(self._groups) == len(given) <= (options.top_k or len(given)):
                return Route(self._weighed(turns, given))
        route = self._searched(turns)
        if self._groups is None or self._finder.is_users_own:
            return route
        return self._with_every_group(turns, route, self._groups)

    def _searched(self, turns: Sequence[_Turn]) -> Route:
        earlier, question = turns[:-1], turns[-1].text
        if intent.is_small_talk(question):
            if subject := self._subject(earlier):
                return Route([each._replace(queries=()) for each in subject])
            return Route(self._parts_of(each.key for each in self._finder.documents[:1])[:1], "unread")
        if self._options.top_k is None and (named := intent.summary_subject(question)) is not None:
            if documents := self._to_summarise(named, earlier):
                return self._whole(self._parts_of(documents))
            if named and (found := self._matches(named)):
                return Route([each._replace(queries=()) for each in found])
        return Route(self._follow(earlier, question) if earlier else self._matches(question))

    def _subject(self, earlier: Sequence[_Turn]) -> list[Choice]:
        """The parts that the conversation was last about. They are worked out again, so a server needs no state."""
        if (key := tuple(earlier)) not in self._subjects:
            route = self._searched(earlier) if earlier else Route([])
            self._subjects[key] = [] if route.way == "unread" else route.choices[:MAX_JOINED_PARTS]
        return self._subjects[key]

    def _follow(self, earlier: Sequence[_Turn], question: str) -> list[Choice]:
        """The parts for a later question: those of its own subject, or those that the conversation is about."""
        is_vague, has_pronoun = intent.is_vague(question), intent.has_pronoun(question)
        found = [] if is_vague else self._matches(question)
        if found and found[0].relevance >= PLAIN_RELEVANCE and (self._finder.can_judge or not has_pronoun):
            return found
        if not (subject := self._subject(earlier)):
            return self._matches(question) if is_vague else found
        documents = {each.document for each in subject}
        near = [] if is_vague else self._matches(question, documents)
        if near and (not found or near[0].relevance >= found[0].relevance - LOYALTY):
            return near
        if found and not (has_pronoun and found[0].relevance < 0):
            return found
        if self._finder.can_judge and not _goes_on(earlier, question):
            return []
        query = "\n".join([*dict.fromkeys(chain(*(each.queries for each in subject))), question])[-_MAX_QUERY:]
        if len(documents) == 1 and intent.own_words(question):  # Its own words may lead to another part.
            subject = self._nearest(query, documents) or subject
        return [each._replace(queries=(query,)) for each in subject]

    def _matches(self, text: str, within: Collection[Hashable] | None = None) -> list[Choice]:
        """The parts that answer the question, or each of the questions, in one turn."""
        if self._options.top_k is not None or self._finder.is_users_own:
            return _for(text, self._finder.find(text, self._options.top_k or USUAL_PARTS, within))
        if len(questions := intent.questions_in(text)) > 1:
            searches = [self._nearest(each, within) for each in questions]
            # Once the turn is taken, the model answers all its questions. So even a weak match is better than none.
            return _merged(searches) if any(map(_answers, searches)) else self._answering(text, within)
        found = self._answering(text, within)
        if not self._finder.can_judge or (found and found[0].relevance >= PLAIN_RELEVANCE):
            return found
        # No passage plainly answers it, so it may be about two subjects. Beside a match, a side has to match well.
        sides = [self._answering(side, within)[:1] for side in intent.subjects_in(text)]
        return _merged([found, *(_for(text, side) for side in sides if side and (not found or side[0].relevance > 0))])

    def _answering(self, query: str, within: Collection[Hashable] | None) -> list[Choice]:
        return found if _answers(found := self._nearest(query, within)) else []

    def _nearest(self, query: str, within: Collection[Hashable] | None) -> list[Choice]:
        return _for(query, _closest(self._finder.find(query, USUAL_PARTS, within)))

    def _to_summarise(self, named: str, earlier: Sequence[_Turn]) -> list[Hashable]:
        """The documents that a request for a summary means as a whole. None if it means one subject in them."""
        documents = self._finder.documents
        if wanted := set(words_of(named)):
            labels = {each.key: words_of(f"{each.name or ''} {each.title or ''}") for each in documents}
            called = [key for key, words in labels.items() if wanted.issubset(words)]
            return called if len(called) <= USUAL_PARTS else []
        if self._groups is None and (subject := self._subject(earlier)):
            return list(dict.fromkeys(each.document for each in subject))
        is_small = len(documents) == 1 or sum(each.num_parts for each in documents) <= MAX_UNASKED_PARTS
        return [each.key for each in documents] if is_small or self._groups is not None else []

    def _whole(self, choices: list[Choice]) -> Route:
        can_join = len(choices) <= (USUAL_PARTS if self._options.exact else MAX_JOINED_PARTS)
        return Route(choices, "joined" if can_join else "in turn")

    def _with_every_group(self, turns: Sequence[_Turn], route: Route, groups: Sequence[Sequence[Choice]]) -> Route:
        """What a user chose is read, whether or not it matches."""
        if route.way != "joined" or (route.choices and self._options.top_k is not None):
            return route
        chosen = route.choices or self._nearest(turns[-1].text, None)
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

    def _weighed(self, turns: Sequence[_Turn], given: list[Choice]) -> list[Choice]:
        """All of these parts. The search only weighs them, and finds passages to quote and pages to cite."""
        *earlier, text = questions = [turn.text for turn in turns]
        is_general = intent.is_small_talk(text) or intent.summary_subject(text) == ""
        if not self._options.quote and (is_general or not self._source.has_text):
            return given
        while earlier and intent.is_vague(questions[len(earlier)]):
            text = f"{earlier.pop()}\n{text}"
        queries = intent.questions_in(text) if text == questions[-1] else [text]
        if len(given) == 1 and not (self._options.quote or given[0].source.pages):
            return [given[0]._replace(queries=tuple(queries))]
        keys, count = {each.key for each in given}, self._source.num_parts
        found = []
        for query in queries:
            # Within one part, words find the place well enough, and need no other model.
            ranked = self._finder.find(query, count) if len(given) > 1 else self._finder.by_words(query, count, None)
            found.append(_for(query, [each for each in ranked if each.key in keys]))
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


def _goes_on(earlier: Sequence[_Turn], text: str) -> bool:
    """Whether a turn that no passage answers still belongs to the conversation, and so is not declined."""
    if intent.is_vague(text) or intent.has_pronoun(text) or intent.is_fragment(text) or not intent.is_question(text):
        return True
    # It may ask about something that was said. An earlier question does not count: it may have been declined too.
    said = [turn.reply for turn in earlier] + [turn.text for turn in earlier if not intent.is_question(turn.text)]
    return intent.own_words(text).issubset(words_of("\n".join(said)))


def _answers(found: list[Choice]) -> bool:
    return any(each.relevance >= LEAST_RELEVANCE for each in found)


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
