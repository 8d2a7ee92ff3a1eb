"""Planning, the second step of asking: from the chosen parts and the options to what the engine reads."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvpack.ask.choosing import Choice, PartSource, Route
from kvpack.ask.citing import ReadPart, ground
from kvpack.ask.combining import combine
from kvpack.ask.focusing import Aim, aim_at
from kvpack.ask.given_parts import check_joinable
from kvpack.ask.guiding import Guide
from kvpack.ask.instruction import Form, form_of, instructed
from kvpack.ask.messages import behind_document, checked
from kvpack.ask.options import Messages, Options
from kvpack.ask.parts import Part
from kvpack.ask.routing import Router
from kvpack.ask.streams import AnswerWriter
from kvpack.compact.limits import room_for
from kvpack.documents.passages import Source
from kvpack.engines.engine import Engine
from kvpack.engines.grammar import Grammar
from kvpack.engines.plan import Plan, Segment
from kvpack.engines.prompt import Prompt
from kvpack.errors import OptionError
from kvpack.format.header import require_document
from kvpack.format.identity import check_identity
from kvpack.search import models

MAX_CITED_PARTS = 32  # An answer from more parts than this has no citations.
NUM_QUOTES = 2
ANSWER_POSITIONS = 96  # A quote is left out if it would leave the answer fewer positions than this.


@dataclass(frozen=True)
class Request:
    """A question, with the parts that were chosen for it."""

    conversation: Messages
    route: Route
    question: str
    """The last turn as the user wrote it."""
    has_instructions: bool
    """Whether a system message says how to answer."""

    @functools.cached_property
    def form(self) -> Form:
        return "free" if self.route.is_summary or self.route.is_small_talk else form_of(self.question)

    @property
    def choices(self) -> list[Choice]:
        return self.route.choices

    @property
    def sources(self) -> tuple[Source, ...]:
        return () if self.route.way == "unread" else tuple(choice.source for choice in self.choices)

    @property
    def combines(self) -> bool:
        """Whether each part is asked in turn, which runs the model while the plan is made."""
        return self.route.way == "in turn" and len(self.choices) > 1

    @property
    def key(self) -> Hashable:
        return self.question, *((each.key, each.queries) for each in self.choices)

    def of_one(self, choice: Choice) -> "Request":
        return replace(self, route=self.route._replace(choices=[choice], way="joined"))


class Planner:
    """Chooses parts and makes plans for the questions of one call, which share their options."""

    def __init__(self, source: PartSource, engine: Engine, options: Options) -> None:
        self.source, self.engine, self.options = source, engine, options
        self._router = Router(source, options)
        self._opened: dict[Hashable, Part] = {}  # The latest. They stay the same, even if a file is replaced.
        self._texts: dict[Hashable, ReadPart] = {}
        self._prompts: dict[str, Prompt] = {}
        self._aims: dict[Hashable, tuple[Aim, Prompt]] = {}

    def request(self, question: str | None) -> Request:
        conversation = checked(self.options.messages, question)
        route = self._router.route(conversation)
        if self._reads_one_part and route.way == "joined" and not all(map(_has_match, route.choices[1:])):
            route = route._replace(way="in turn")
        question = next(turn["content"] for turn in reversed(conversation) if turn["role"] == "user")
        has_instructions = any(turn["role"] == "system" and turn["content"].strip() for turn in conversation)
        return Request(behind_document(conversation), route, question, has_instructions)

    @property
    def _reads_one_part(self) -> bool:
        """A recurrent state cannot be joined. So the best part is read, and the others' passages follow it as text."""
        return bool(self.engine.architecture.recurrent_layers) and not self.options.exact

    def open(self, choices: Sequence[Choice]) -> list[Part]:
        self._opened = {each.key: self._opened.get(each.key) or self.source.open(each) for each in choices}
        parts = list(self._opened.values())
        for part in parts:
            require_document(part.pack.header, part.pack.path or "This pack")
            check_identity(part.pack.header.model, self.engine.identity, part.pack.path)
        check_joinable(parts)
        return [Part(part.pack.for_prompt(self.prompt(part)), part.index) for part in parts]

    def writer(self, request: Request, context: Any, turn: Sequence[int]) -> AnswerWriter:
        """What writes the answer to a request that has been planned, and then cites the parts that it read."""
        keys = [each.key for each in request.choices] if 0 < len(request.sources) <= MAX_CITED_PARTS else []
        parts = [self._texts[key] for key in keys if key in self._texts]
        aim, prompt = self._aims.get(request.key, (Aim([]), None))
        # A thought or a schema comes before any wording that the evidence suggests.
        is_led = prompt is not None and not prompt.thinks and self.options.json_schema is None
        guide = Guide(aim, request.form, request.question, prompt, self.engine.stop_ids) if prompt and is_led else None
        is_whole = len(parts) == len(request.sources) and not request.route.is_small_talk
        grounding = functools.partial(ground, parts, request.question, request.route, aim, is_whole)
        return AnswerWriter(self.engine, context, turn, self.options, request.sources, guide, grounding)

    def prompt(self, part: Part) -> Prompt:
        settings = part.pack.header.settings
        if (key := repr((settings.system, settings.template_args))) not in self._prompts:
            self._prompts[key] = self.engine.prompt(settings)
        return self._prompts[key]

    def plans(self, requests: Sequence[Request]) -> list[Plan]:
        plans = {row: self.plan(request) for row, request in enumerate(requests) if not request.combines}
        # Questions that ask the same parts in turn do so side by side.
        alike: dict[tuple[Hashable, ...], list[int]] = {}
        for row, request in enumerate(requests):
            if request.combines:
                alike.setdefault(tuple(choice.key for choice in request.choices), []).append(row)
        for rows in alike.values():
            plans.update(zip(rows, self._combined([requests[row] for row in rows]), strict=True))
        return [plans[row] for row in range(len(requests))]

    def _combined(self, requests: Sequence[Request]) -> list[Plan]:
        def plans_for(choice: Choice) -> list[Plan]:
            return [self.plan(request.of_one(choice)) for request in requests]

        prompt = self.prompt(self.open(requests[0].choices[:1])[0])
        return combine(self.engine, prompt, requests[0].choices, plans_for, self.options.progress)

    def check_schema(self) -> None:
        if self.options.json_schema is not None:
            Grammar(self.options.json_schema, self.engine.tokenizer, self.engine.stop_ids)

    def plan(self, request: Request, most_room: int | None = None) -> Plan:
        parts = self.open(request.choices)
        prompt, prefix_ids = self.prompt(parts[0]), tuple(parts[0].pack.prefix_ids)
        for part, choice in zip(parts, request.choices, strict=True):
            if part.pack.header.source.has_text:
                self._texts[choice.key] = ReadPart(choice.source, part.pack.header, part.text)
        if request.route.way == "unread":
            plan = Plan(prefix_ids, (Segment(()),))
        elif self.options.exact:
            plan = Plan(prefix_ids, (Segment(self._exact_tokens(parts, prompt)),))
        else:
            read = parts[:1] if self._reads_one_part else parts
            weights, focus = (each.weight for each in request.choices), self._aim(request, read, prompt).focus
            plan = Plan(prefix_ids, tuple(map(Segment, read, weights, map(tuple, focus))))
        room = min(self.engine.room(plan), most_room or self.engine.room(plan)) - ANSWER_POSITIONS
        return replace(plan, turn=tuple(self._turn(request, prompt, room)))

    def _aim(self, request: Request, parts: Sequence[Part], prompt: Prompt) -> Aim:
        if not self.options.is_guided:
            return Aim([[] for _ in parts])
        if by_meaning := request.route.is_by_meaning:
            models.load_reader(self.options.progress)
        texts = [part.text if part.pack.header.source.has_text else "" for part in parts]
        said = "".join(turn["content"] for turn in request.conversation[-2:-1] if turn["role"] == "assistant")
        aim = aim_at(texts, request.choices[: len(parts)], request.form, said, by_meaning=by_meaning)
        self._aims[request.key] = aim, prompt
        return aim

    def _exact_tokens(self, parts: list[Part], prompt: Prompt) -> tuple[int, ...]:
        """The best part stands last, next to the question."""
        token_ids = parts[0].token_ids
        for part in parts[1:]:
            token_ids = part.token_ids + prompt.text("\n\n") + token_ids
        room = room_for(self.engine.architecture, len(parts[0].pack.prefix_ids), len(token_ids))
        if len(token_ids) > room:
            raise OptionError(
                f"These {len(parts)} parts have {len(token_ids):,} tokens as text, and the model has room for "
                f"{room:,}. Read fewer, with --top-k 1."
            )
        return tuple(token_ids)

    def _turn(self, request: Request, prompt: Prompt, room: int) -> list[int]:
        *earlier, last = request.conversation
        has_own = request.has_instructions or prompt.system is not None or self.options.json_schema is not None
        if self.options.is_guided and not has_own and request.form != "free":
            has_list = request.key in self._aims and self._aims[request.key][0].is_list
            last = {**last, "content": instructed(last["content"], has_list=has_list)}
        quotes = _best_passages(request) if self.options.quote else []
        if self._reads_one_part:
            others = [each.text for choice in request.choices[1:] for each in choice.source.passages[:NUM_QUOTES]]
            quotes = [*dict.fromkeys(quotes + others)]
        while True:
            turn = prompt.turn([*earlier, {**last, "content": "\n\n".join([*reversed(quotes), last["content"]])}])
            if len(turn) <= room or not quotes:
                return turn
            if len(quotes) == 1:
                raise OptionError("The model has no positions left for a quote. Rebuild with a smaller --part-tokens.")
            quotes.pop()


def _has_match(choice: Choice) -> bool:
    return bool(choice.queries and choice.source.passages)


def _best_passages(request: Request) -> list[str]:
    """Each part's best passage, and then each one's second."""
    passages = [source.passages[rank].text for rank in range(2) for source in request.sources if source.passages[rank:]]
    return [*dict.fromkeys(passages)][:NUM_QUOTES]
