"""Planning, the second step of asking: from the chosen parts and the options to what the engine reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from kvpack.asking.choosing import Choice, PartSource
from kvpack.asking.combining import combine
from kvpack.asking.given_parts import check_joinable
from kvpack.asking.messages import behind_document, checked
from kvpack.asking.options import Messages, Options
from kvpack.asking.parts import Part
from kvpack.building.layout import room_for
from kvpack.documents.passages import Source
from kvpack.engines.plan import Plan, Segment
from kvpack.engines.transformers.engine import Engine
from kvpack.engines.transformers.prompt import Prompt
from kvpack.errors import OptionError
from kvpack.format.header import require_document
from kvpack.format.identity import check_identity

# A part's weight is its share of the best search score, to this power. The floor is for a part that the user's own
# retriever chose, which may have the answer in other words.
WEIGHT_POWER = 6
LEAST_WEIGHT = 0.02

NUM_QUOTES = 2
ANSWER_POSITIONS = 96  # A quote is left out if it would leave the answer fewer positions than this.


@dataclass(frozen=True)
class Request:
    """A question, with the parts that were chosen for it."""

    conversation: Messages
    choices: list[Choice]

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(choice.source for choice in self.choices)


class Planner:
    """Chooses parts and makes plans for the questions of one call, which share their options."""

    def __init__(self, source: PartSource, engine: Engine, options: Options) -> None:
        self.source, self.engine, self.options = source, engine, options
        self._opened: dict[Hashable, Part] = {}  # The latest. They stay the same, even if a file is replaced.
        self._prompts: dict[str, Prompt] = {}

    def request(self, question: str | None) -> Request:
        conversation = checked(self.options.messages, question)
        asked = [turn["content"] for turn in conversation if turn["role"] == "user"]
        choices = self.source.choose(asked[-1], self.options)
        if not choices and len(asked) > 1:  # A follow-up such as "Why?" has no words of its own.
            choices = self.source.choose("\n".join(asked), self.options)
        return Request(behind_document(conversation), choices)

    def open(self, choices: Sequence[Choice]) -> list[Part]:
        self._opened = {each.key: self._opened.get(each.key) or self.source.open(each) for each in choices}
        parts = list(self._opened.values())
        for part in parts:
            require_document(part.pack.header, part.pack.path or "This pack")
            check_identity(part.pack.header.model, self.engine.identity, part.pack.path)
        check_joinable(parts)
        return parts

    def prompt(self, part: Part) -> Prompt:
        settings = part.pack.header.settings
        if (key := repr((settings.system, settings.template_args))) not in self._prompts:
            self._prompts[key] = self.engine.prompt(settings)
        return self._prompts[key]

    def combines(self, request: Request) -> bool:
        """Whether each part is asked in turn, which runs the model while the plan is made."""
        return self.options.all_parts and len(request.choices) > 1

    def plans(self, requests: Sequence[Request]) -> list[Plan]:
        if not self.combines(requests[0]):
            return [self.plan(request) for request in requests]

        def plans_for(choice: Choice) -> list[Plan]:
            return [self.plan(replace(request, choices=[choice])) for request in requests]

        prompt = self.prompt(self.open(requests[0].choices[:1])[0])
        return combine(self.engine, prompt, requests[0].choices, plans_for, self.options.progress)

    def plan(self, request: Request, most_room: int | None = None) -> Plan:
        parts = self.open(request.choices)
        prompt, prefix_ids = self.prompt(parts[0]), tuple(parts[0].pack.prefix_ids)
        if self.options.exact:
            plan = Plan(prefix_ids, (Segment(self._exact_tokens(parts, prompt)),))
        else:
            plan = Plan(prefix_ids, tuple(map(Segment, parts, _weights(request))))
        room = min(self.engine.room(plan), most_room or self.engine.room(plan)) - ANSWER_POSITIONS
        return replace(plan, turn=tuple(self._turn(request, prompt, room)))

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
        quotes = _best_passages(request) if self.options.quote else []
        while True:
            turn = prompt.turn([*earlier, {**last, "content": "\n\n".join([*reversed(quotes), last["content"]])}])
            if len(turn) <= room or not quotes:
                return turn
            if len(quotes) == 1:
                raise OptionError("The model has no positions left for a quote. Rebuild with a smaller --part-tokens.")
            quotes.pop()


def _weights(request: Request) -> list[float]:
    scores = [source.score or 0 for source in request.sources]
    best = max(scores)
    return [max(LEAST_WEIGHT, (score / best) ** WEIGHT_POWER) if best else 1.0 for score in scores]


def _best_passages(request: Request) -> list[str]:
    """Each part's best passage, and then each one's second."""
    passages = [source.passages[rank].text for rank in range(2) for source in request.sources if source.passages[rank:]]
    return [*dict.fromkeys(passages)][:NUM_QUOTES]
