"""The second step of asking: from a question's parts to the plan of what the engine reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from kvpack.ask.answers import ReadText
from kvpack.ask.excerpts import excerpt_of
from kvpack.ask.focusing import Evidence, find_evidence
from kvpack.ask.hits import Hit, Route
from kvpack.ask.options import Options
from kvpack.ask.order import events_in_order, in_reading_order
from kvpack.ask.parts import CachedSlots, Part, check_joinable
from kvpack.ask.reasoning import answer_text
from kvpack.ask.routing import Documents
from kvpack.compact.settings import room_for
from kvpack.engines.decoding import Grammar, Sampling, answers_of, turns_behind
from kvpack.engines.engine import Engine, Plan, Segment
from kvpack.engines.prompt import Prompt
from kvpack.errors import OptionError
from kvpack.format.header import check_identity, require_document
from kvpack.search import models
from kvpack.search.wording import events_in, instructed, says_summarise

NUM_QUOTES = 2
ANSWER_POSITIONS = 96  # A quote is left out if it would leave the answer fewer positions than this.

# Parts that are asked in turn each give a note of up to this many tokens, and the answer is written from the notes.
NOTE_TOKENS = 128
# Notes that are longer than this in all are first combined in groups. Small models lose track of a longer list.
GROUP_TOKENS = 2048
_NOTES_OPENING = "Notes on each part of the document, in order:"


@dataclass(frozen=True, eq=False, kw_only=True)
class AnswerPlan(Plan):
    """The engine's plan for one question, with what is needed to guide and to cite its answer."""

    route: Route
    options: Options
    prompt: Prompt
    read: tuple[ReadText, ...]
    """The texts of the route's parts, except those that hold none."""
    evidence: Evidence | None = None
    """None if the answer is not guided."""

    @property
    def is_instructed(self) -> bool:
        """Whether kvpack chooses the answer's form. A system message or a schema is the user's own choice of it."""
        has_system = any(each["role"] == "system" and each["content"].strip() for each in self.route.messages)
        is_users = has_system or self.prompt.system is not None or self.options.json_schema is not None
        return self.options.is_guided and not is_users


class Planner:
    """Makes the plans for the questions of one call, which share their options."""

    def __init__(self, documents: Documents, engine: Engine, options: Options) -> None:
        self._documents, self._engine, self._options = documents, engine, options
        # Recurrent states cannot be joined. Such a model reads the best part, and the others' passages as text.
        self._reads_one_part = bool(engine.architecture.recurrent_layers) and not options.exact
        self._opened: dict[Hashable, Part] = {}
        self._prompts: dict[str, Prompt] = {}

    def plans(self, routes: Sequence[Route], most_room: int | None = None) -> list[AnswerPlan]:
        """A plan for each route. most_room limits the positions behind the documents, as an ongoing chat does."""
        plans: dict[int, AnswerPlan] = {}
        in_turn: dict[tuple[Hashable, ...], list[int]] = {}  # Questions that ask the same parts in turn share a batch.
        for row, route in enumerate(routes):
            if self.asks_in_turn(route):
                in_turn.setdefault(tuple(hit.key for hit in route.hits), []).append(row)
            else:
                plans[row] = self._plan(route, most_room)
        for rows in in_turn.values():
            plans.update(zip(rows, self._from_notes([routes[row] for row in rows]), strict=True))
        return [plans[row] for row in range(len(routes))]

    def asks_in_turn(self, route: Route) -> bool:
        """Whether the route's parts are asked one at a time. Making its plan then runs the model."""
        if self._reads_one_part and route.way == "joined":
            return not all(hit.queries and hit.source.passages for hit in route.hits[1:])
        return route.way == "in turn" and len(route.hits) > 1

    def first_plan(self, route: Route) -> AnswerPlan:
        """The first plan that the engine will run for the route. Making it does not run the model."""
        return self._plan_of_hit(route, 0) if self.asks_in_turn(route) else self._plan(route)

    def check_schema(self) -> None:
        """Raise if the JSON schema of the options cannot be used."""
        if self._options.json_schema is not None:
            Grammar(self._options.json_schema, self._engine.tokenizer, self._engine.stop_ids)

    def open(self, hits: Sequence[Hit]) -> list[Part]:
        """The hits' parts, checked against the model. Those of the last call are reused, even if a file has changed."""
        self._opened = {hit.key: self._opened.get(hit.key) or self._documents._open(hit) for hit in hits}
        parts = list(self._opened.values())
        for part in parts:
            require_document(part._header, part._path or "This pack")
            check_identity(part._header.model, self._engine.identity, part._path)
        check_joinable(parts)
        return [part._with_tokens(self._prompt(part)) for part in parts]

    def _prompt(self, part: Part) -> Prompt:
        settings = part._header.settings
        if (key := repr((settings.system, settings.template_args))) not in self._prompts:
            self._prompts[key] = self._engine.prompt(settings)
        return self._prompts[key]

    def _plan(self, route: Route, most_room: int | None = None) -> AnswerPlan:
        """The plan that reads the route's parts together."""
        parts = self.open(route.hits)
        prompt, prefix_ids = self._prompt(parts[0]), tuple(parts[0]._contents.prefix.token_ids.tolist())
        texts = tuple(
            ReadText(hit.source, part._header, part.text)
            for hit, part in zip(route.hits, parts, strict=True)
            if part._header.source.has_text
        )
        evidence = None
        if route.way == "unread":
            segments = [Segment(())]
        elif self._options.exact:
            in_order = [parts[row] for row in in_reading_order(route.hits)]
            segments = [Segment(self._exact_tokens(in_order, prompt, len(prefix_ids)))]
        else:
            read = parts[:1] if self._reads_one_part else parts
            evidence = self._evidence(route, read) if self._options.is_guided else None
            segments = _segments(route, read, evidence, prompt)
        plan = AnswerPlan(
            prefix_ids,
            tuple(segments),
            route=route,
            options=self._options,
            prompt=prompt,
            read=texts,
            evidence=evidence,
        )
        room = self._engine.room(plan)
        return replace(plan, turn=self._turn(plan, min(room, most_room or room) - ANSWER_POSITIONS))

    def _evidence(self, route: Route, parts: Sequence[Part]) -> Evidence:
        if route.is_by_meaning:
            models.load_reader(self._options.progress)
        texts = [part.text if part._header.source.has_text else "" for part in parts]
        last_answer = "".join(turn["content"] for turn in route.conversation[-2:-1] if turn["role"] == "assistant")
        return find_evidence(texts, route.hits[: len(parts)], route.form, last_answer, by_meaning=route.is_by_meaning)

    def _exact_tokens(self, parts: list[Part], prompt: Prompt, num_prefix: int) -> tuple[int, ...]:
        """The parts as one text."""
        token_ids = parts[0].token_ids
        for part in parts[1:]:
            token_ids = token_ids + prompt.text("\n\n") + part.token_ids
        room = room_for(self._engine.architecture, num_prefix, len(token_ids))
        if len(token_ids) > room:
            raise OptionError(
                f"These {len(parts)} parts have {len(token_ids):,} tokens as text, and the model has room for "
                f"{room:,}. Read fewer, with --top-k 1."
            )
        return tuple(token_ids)

    def _turn(self, plan: AnswerPlan, room: int) -> tuple[int, ...]:
        """The conversation's tokens. The question gets an instruction on how to answer, and the quotes that fit."""
        route, prompt, options = plan.route, plan.prompt, self._options
        *earlier, last = route.conversation
        question = last["content"]
        if plan.is_instructed:
            question = instructed(question, route.form, has_list=plan.evidence is not None and plan.evidence.is_list)
        quotes = _best_passages(route) if options.quote else []
        if self._reads_one_part:
            others = [each.text for hit in route.hits[1:] for each in hit.source.passages[:NUM_QUOTES]]
            quotes = [*dict.fromkeys(quotes + others)]
        if plan.evidence is not None and len(plan.read) == len(route.hits) and (events := events_in(route.question)):
            quotes += filter(None, [events_in_order([each.text for each in plan.read], route.hits, events)])
        while True:
            turn = prompt.turn([*earlier, {**last, "content": "\n\n".join([*reversed(quotes), question])}])
            if len(turn) <= room or not quotes:
                return tuple(turn)
            if len(quotes) == 1 and (options.quote or self._reads_one_part):
                raise OptionError("The model has no positions left for a quote. Rebuild with a smaller --part-tokens.")
            quotes.pop()

    # Asking the parts one at a time.

    def _plan_of_hit(self, route: Route, index: int) -> AnswerPlan:
        return self._plan(replace(route, hits=[route.hits[index]], way="joined"))

    def _from_notes(self, routes: Sequence[Route]) -> list[AnswerPlan]:
        """For routes with the same parts: ask each part for a note, and return the plans that read those notes."""
        firsts, num_parts = [self._plan_of_hit(route, 0) for route in routes], len(routes[0].hits)
        opening = firsts[0].prompt.document(_NOTES_OPENING)[0]
        room = min(GROUP_TOKENS, room_for(self._engine.architecture, len(firsts[0].prefix_ids), 0)) - len(opening)
        longest = max(2, min(NOTE_TOKENS, room // 4))

        def reading(plan: AnswerPlan, notes: Sequence[list[int]]) -> AnswerPlan:
            return replace(plan, segments=(Segment((*opening, *(token for note in notes for token in note))),))

        notes_by_part, texts = [], list[ReadText]()
        for index in range(num_parts):
            self._options.progress("Asking each part", index, num_parts)
            plans = [self._plan_of_hit(route, index) for route in routes] if index else firsts
            notes_by_part.append(self._write_notes(plans, longest))
            texts += plans[0].read
        self._options.progress("Asking each part", num_parts, num_parts)
        plans, size = [], max(2, room // longest)
        for route, first, notes in zip(routes, firsts, map(list, zip(*notes_by_part, strict=True)), strict=True):
            while len(notes) > 1 and sum(map(len, notes)) > room:
                groups = (notes[start : start + size] for start in range(0, len(notes), size))
                notes = [self._write_notes([reading(first, group)], longest)[0] for group in groups]
            plans.append(replace(reading(first, notes), route=route, read=tuple(texts), evidence=None))
        return plans

    def _write_notes(self, plans: Sequence[AnswerPlan], longest: int) -> list[list[int]]:
        """Each plan's greedy answer, as the tokens of a paragraph."""
        engine, turns = self._engine, [plan.turn for plan in plans]
        sampling = Sampling(engine.stop_ids, longest)
        answers = answers_of(engine.batch(), turns_behind(engine.contexts(plans), turns, sampling))
        texts = (answer_text(engine, turn, token_ids).strip() for turn, token_ids in zip(turns, answers, strict=True))
        return [plans[0].prompt.text(f"\n\n{text}")[:longest] for text in texts]


def _segments(route: Route, parts: Sequence[Part], evidence: Evidence | None, prompt: Prompt) -> list[Segment]:
    """Each part with its weight and focus. Of a part that has no slots yet, a guided answer may read an excerpt."""
    may_excerpt, segments = evidence is not None and not says_summarise(route.question), []
    for row, (hit, part) in enumerate(zip(route.hits, parts, strict=False)):
        focus = tuple(evidence.focus[row]) if evidence else ()
        excerpt = excerpt_of(part.text, hit, focus, prompt) if may_excerpt and part.source.is_pending else None
        segments.append(excerpt or Segment(CachedSlots(part), hit.weight, focus))
    return segments


def _best_passages(route: Route) -> list[str]:
    """Each part's best passage, and then each one's second."""
    passages = [source.passages[rank].text for rank in range(2) for source in route.sources if source.passages[rank:]]
    return [*dict.fromkeys(passages)][:NUM_QUOTES]
