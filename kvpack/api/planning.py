"""From questions to what the model is given: the chosen parts as one context, and each question's turn."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvpack.api.composition import check_joinable
from kvpack.api.messages import behind_document, checked
from kvpack.api.part import Part
from kvpack.api.reader import Choice, Messages, Options, Reader
from kvpack.building.layout import room_for
from kvpack.building.study import evaluating
from kvpack.errors import OptionError
from kvpack.format.header import ModelIdentity, require_document
from kvpack.format.identity import check_identity
from kvpack.library.passages import Source
from kvpack.runtime.architecture import architecture_of, unwrap
from kvpack.runtime.context import Context
from kvpack.runtime.identity import identify
from kvpack.runtime.joining import join
from kvpack.runtime.prefill import prefill
from kvpack.runtime.prompt import Prompt

# A part's weight is its share of the best search score, to this power. The floor is for a part that the user's own
# retriever chose, which may have the answer in other words.
WEIGHT_POWER = 6
LEAST_WEIGHT = 0.02

NUM_QUOTES = 2
ANSWER_POSITIONS = 96  # Quotes leave at least these.


@dataclass(frozen=True)
class Request:
    conversation: Messages
    choices: list[Choice]

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(choice.source for choice in self.choices)


class Planner:
    """Serves one call."""

    def __init__(
        self, reader: Reader, model: Any, tokenizer: Any, options: Options, identity: ModelIdentity | None = None
    ) -> None:
        """Only one who owns the model, and so knows that it has not changed, may give its identity."""
        self.reader, self.model, self.tokenizer, self.options = reader, unwrap(model), tokenizer, options
        self._identity = identity or identify(self.model, tokenizer)
        self._opened: dict[Hashable, Part] = {}  # The latest. They stay the same, even if a file is replaced.

    def requests(self, questions: Sequence[str | None]) -> list[Request]:
        if isinstance(questions, str) or not isinstance(questions, Sequence) or not questions:
            raise OptionError(f"Expected a list of one or more questions; got {questions!r}.")
        conversations = [checked(self.options.messages, question) for question in questions]
        return [Request(behind_document(conversation), self._choose(conversation)) for conversation in conversations]

    def _choose(self, conversation: Messages) -> list[Choice]:
        asked = [turn["content"] for turn in conversation if turn["role"] == "user"]
        choices = self.reader._choose(asked[-1], self.options)
        if not choices and len(asked) > 1:  # A follow-up such as "Why?" has no words of its own.
            choices = self.reader._choose("\n".join(asked), self.options)
        return choices

    def open(self, choices: Sequence[Choice]) -> list[Part]:
        self._opened = {each.key: self._opened.get(each.key) or self.reader._open(each) for each in choices}
        parts = list(self._opened.values())
        for part in parts:
            require_document(part._header, part.source.path or "This pack")
        check_joinable(parts)
        check_identity(parts[0]._header.model, self._identity, parts[0].source.path)
        return parts

    def prompt(self, part: Part) -> Prompt:
        return Prompt(self.tokenizer, part._header.settings.system, part._header.settings.template_args)

    def plan(self, requests: Sequence[Request], like: Context | None = None) -> tuple[Context, list[list[int]]]:
        """One context for the batch, and its turns. They stand as they would behind `like`, if that is given."""
        choices = {choice.key: choice for request in requests for choice in request.choices}
        parts = self.open(list(choices.values()))
        prompt = self.prompt(parts[0])
        if self.options.exact:
            if any([choice.key for choice in request.choices] != list(choices) for request in requests):
                raise OptionError("These questions read different texts, so they share no cache. Prepare each alone.")
            context = self.read_text(parts[0], self._exact_tokens(parts, prompt))
        else:
            weights = [[_weight(request, key) for request in requests] for key in choices]
            with evaluating(self.model):
                context = join(self.model, [part._context(self.model) for part in parts], torch.tensor(weights), like)
        room = context.room - ANSWER_POSITIONS
        return context, [self._turn(request, prompt, room) for request in requests]

    def read_text(self, part: Part, token_ids: list[int]) -> Context:
        """The full cache of these tokens, behind the part's prefix."""
        with evaluating(self.model):
            return prefill(self.model, part._prefix_ids + token_ids).context()

    def _exact_tokens(self, parts: list[Part], prompt: Prompt) -> list[int]:
        """The best part stands last, next to the question."""
        token_ids = parts[0].token_ids
        for part in parts[1:]:
            token_ids = part.token_ids + prompt.text("\n\n") + token_ids
        room = room_for(architecture_of(self.model.config), parts[0]._header.prefix.tokens, len(token_ids))
        if len(token_ids) > room:
            raise OptionError(
                f"These {len(parts)} parts have {len(token_ids):,} tokens as text, and the model has room for "
                f"{room:,}. Read fewer, with --top-k 1."
            )
        return token_ids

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


def _weight(request: Request, key: object) -> float:
    scores = {choice.key: choice.source.score or 0 for choice in request.choices}
    if key not in scores:
        return 0.0
    best = max(scores.values())
    return max(LEAST_WEIGHT, (scores[key] / best) ** WEIGHT_POWER) if best else 1.0


def _best_passages(request: Request) -> list[str]:
    """Each part's best passage, and then each one's second."""
    passages = [source.passages[rank].text for rank in range(2) for source in request.sources if source.passages[rank:]]
    return [*dict.fromkeys(passages)][:NUM_QUOTES]
