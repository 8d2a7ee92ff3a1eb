"""Turns that an engine decodes side by side."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvpack.engines.grammar import Grammar
from kvpack.errors import KvpackError


@dataclass(frozen=True)
class Sampling:
    stop: Collection[int]
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    generator: Any = None
    """The engine's own source of random numbers."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: Grammar | None = None
    lean: Callable[[Sequence[int]], Mapping[int, float]] | None = None
    """Given the answer so far, what to add to some tokens' logits."""


@dataclass(eq=False)
class Turn:
    context: Any
    """What stands before it, as the engine has loaded that."""
    token_ids: Sequence[int]
    sampling: Sampling
    answer: list[int] = field(default_factory=list)
    is_done: bool = False
    """After a stop token, max_new_tokens, or the model's last position. Set it to take the turn out of its batch."""
    is_focused: bool = True
    """Clear it to write the rest of the answer without the context's focus."""
    failure: KvpackError | None = None
    read: Any = None
    """The engine's cache of its first tokens, if those have been read before."""
    on_leave: Callable[[Any], None] | None = None
    """Is given the cache of its tokens and of its answer, but for the last, when it leaves its batch."""

    def __post_init__(self) -> None:
        self.context.check_room(len(self.token_ids))

    def write(self, token: int) -> None:
        self.answer.append(token)
        most = min(self.sampling.max_new_tokens, self.context.room - len(self.token_ids) + 1)
        if token in self.sampling.stop or len(self.answer) >= most:
            self.is_done = True
        if (grammar := self.sampling.grammar) is not None:
            try:
                grammar.take(token)
            except KvpackError as error:
                self.failure = error
            self.is_done |= grammar.is_complete or self.failure is not None


class Batch(Protocol):
    """Turns that are decoded together. They can join and leave at any step. Only one thread may use it."""

    def add(self, turn: Turn) -> None: ...

    def step(self) -> Sequence[tuple[Turn, Any]]:
        """Give each turn that is ready its next token, and return those turns with their logits."""

    def drop_done(self) -> None:
        """Let go of the turns that are done, and of their contexts. Each step does this too."""


def run(batch: Batch, turns: Sequence[Turn]) -> Iterator[dict[int, Any]]:
    """Yield, step by step, the index of each turn that got a token, with its logits."""
    indices = {turn: index for index, turn in enumerate(turns)}
    for turn in turns:
        batch.add(turn)
    while not all(turn.is_done for turn in turns):
        advanced = batch.step()
        for turn, _ in advanced:
            if turn.failure is not None:
                raise turn.failure
        if advanced:
            yield {indices[turn]: logits for turn, logits in advanced}


def answers_of(batch: Batch, turns: Sequence[Turn]) -> list[list[int]]:
    for _ in run(batch, turns):
        pass
    return [turn.answer for turn in turns]


def turns_behind(contexts: Any, turns: Sequence[Sequence[int]], sampling: Sampling) -> list[Turn]:
    """There is one context for all the turns, or one for each."""
    contexts = contexts if isinstance(contexts, Sequence) else [contexts] * len(turns)
    return [Turn(context, token_ids, sampling) for context, token_ids in zip(contexts, turns, strict=True)]
