"""The cached prefix and slots that a question attends to, in any engine.

The tokens that come after a context, a question and its answer, are called live. A context is read-only, so all
questions can share one.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kvpack.attention.arrays import Array
from kvpack.engines.models import Architecture
from kvpack.format.slots import Floats, Integers
from kvpack.format.tensors import PartTensors


class Focus(NamedTuple):
    """Characters of a part's text whose slots get more attention."""

    start: int
    end: int
    gain: float
    """What is added to those slots' logits. Where spans overlap, their gains add up."""


@dataclass(frozen=True, eq=False)
class Run:
    """The slots that stand for one run of tokens, such as a part or a conversation. Their origins are positions."""

    layers: list[Any]
    """In transformers, the `Pages` of each layer. In an array engine, `Tiles`, which each span all layers. For
    vLLM, which holds the slots itself, only what identifies them."""
    log_weight: float | None = None
    """The log of its share, where it is one of several joined parts."""
    shift: int = 0
    """How many positions a query is rotated back by, to stand right behind this run."""
    rotations: Any = None
    """How the engine rotated this run's keys, where queries have to be rotated to meet them."""
    token_ids: Any = None
    """For a part with a text, its tokens, which answers are drafted from."""
    token_ends: Integers | None = None
    """For a part with a text, the character at which each of its tokens ends."""
    gains: Floats | None = None
    """What a question's focus adds to the logits of the slots that came from each position."""


@dataclass(frozen=True, eq=False)
class Context:
    architecture: Architecture
    paginate: Callable[["Context", Any], list[Any]]
    """The engine's way to cut slots that follow a context into each layer's pages."""
    runs: tuple[Run, ...] = ()
    num_tokens: int = 0
    """How many tokens it stands for, prefix included. This is the position of the first live token."""
    frequencies: dict[str, list[float]] = field(default_factory=dict)
    """The rotary frequencies of the live tokens, by buffer name."""

    # Only transformers uses the remaining fields.
    dtype: Any = None
    rotations: Any = None
    """How each layer rotates the live tokens, where a run has rotations of its own."""
    recording: Any = None
    """During a build, the `Recording` that takes note of the queries."""
    state: Array = None
    """What a hybrid model's recurrent layers hold after the context's last token, on the CPU."""

    @property
    def room(self) -> int:
        """The positions that are left for live tokens."""
        return self.architecture.room_behind(self.num_tokens)

    def check_room(self, num_live: int) -> None:
        self.architecture.check_room(self.num_tokens, num_live)

    @property
    def is_past_rope_switch(self) -> bool:
        switch = self.architecture.rope_switch
        return switch is not None and self.num_tokens > switch

    @property
    def rotation_key(self) -> tuple[bool, str]:
        """Equal for contexts behind which the model rotates live tokens alike."""
        return self.is_past_rope_switch, repr(self.frequencies)

    def then(self, slots: Any, num_tokens: int, state: Array = None) -> "Context":
        """This context, followed by slots that stand for num_tokens more, and the recurrent state after those."""
        return self.followed_by(self.paginate(self, slots), num_tokens, state) if num_tokens else self

    def followed_by(self, layers: list[Any], num_tokens: int, state: Array = None) -> "Context":
        """As `then`, for slots that are in pages already."""
        runs = (*self.runs, Run(layers)) if layers else self.runs
        return replace(self, runs=runs, num_tokens=self.num_tokens + num_tokens, state=state)

    def with_text_of(self, part: PartTensors) -> "Context":
        """This context of one part, with the places of its tokens in the part's text, which a focus needs."""
        if part.token_lengths is None:
            return self
        ends = part.token_lengths.cumsum(dtype=np.int64)
        return replace(self, runs=tuple(replace(run, token_ids=part.token_ids, token_ends=ends) for run in self.runs))

    def focused(self, spans: Sequence[Focus]) -> "Context":
        """This context of one part, with more attention on some of its text. It shares the slots."""
        if not spans or (ends := self.runs[0].token_ends) is None:
            return self
        return self.with_gains(token_gains(spans, ends, self.num_tokens))

    def with_gains(self, gains: Floats | None) -> "Context":
        """This context with a focus's gain for each position. Those past its own end are ignored."""
        if gains is None:
            return self
        return replace(self, runs=tuple(replace(run, gains=gains[: self.num_tokens]) for run in self.runs))

    def unfocused(self) -> "Context":
        if all(run.gains is None for run in self.runs):
            return self
        return replace(self, runs=tuple(replace(run, gains=None) for run in self.runs))

    def reweighed(self, log_weights: Sequence[float] | None) -> "Context":
        """This context with other shares for its joined parts, whose runs come first."""
        if log_weights is None or all(run.log_weight == own for run, own in zip(self.runs, log_weights, strict=False)):
            return self
        runs = (replace(run, log_weight=own) for run, own in zip(self.runs, log_weights, strict=False))
        return replace(self, runs=(*runs, *self.runs[len(log_weights) :]))

    def without_slots(self) -> "Context":
        return replace(self, runs=(), recording=None, state=None)


def token_gains(spans: Iterable[tuple[int, int, float]], token_ends: Integers, num_positions: int) -> Floats:
    """The gain for each position, where the last ones hold a text's tokens, which end at these characters."""
    gains, starts = np.zeros(num_positions, np.float32), np.pad(token_ends[:-1], (1, 0))
    for start, end, gain in spans:
        gains[-len(token_ends) :][(token_ends > start) & (starts < end)] += gain
    return gains


def join(
    parts: Sequence[Context], weights: Sequence[float], rotations: Callable[[Context], Any], like: Context | None = None
) -> Context:
    """Read several parts at once, each with a weight above 0. docs/method.md has the equations.

    Each part was fitted to a question that stands right behind it. So no key moves: the queries are rotated back, for
    each part, to where that part expects them. Parts then take no positions from each other, and their order does not
    matter. Live tokens get the positions and frequencies that they have after `like`, by default the longest part.
    """
    assert len(parts) == 1 or not parts[0].architecture.recurrent_layers, "Recurrent states cannot be joined."
    like = like or max(parts, key=lambda part: part.num_tokens)
    if len(parts) == 1 and (parts[0].num_tokens, parts[0].frequencies) == (like.num_tokens, like.frequencies):
        return parts[0]
    runs = tuple(
        replace(
            run,
            log_weight=math.log(weight / sum(weights)) if len(parts) > 1 else None,
            shift=like.num_tokens - part.num_tokens,
            rotations=rotations(part),
        )
        for part, weight in zip(parts, weights, strict=True)
        for run in part.runs
    )
    # No part may be seen from further away than the model allows.
    limit = like.num_tokens + min(context.room for context in (like, *parts))
    architecture = replace(like.architecture, max_positions=limit)
    return replace(like, architecture=architecture, runs=runs, rotations=rotations(like), state=parts[0].state)
