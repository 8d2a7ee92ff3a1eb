"""What stands before the live tokens. It is read-only, and shared by all questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvpack.engines.architecture import Architecture
from kvpack.engines.guests.attention import Pages, Partial, attend_to_pages, blend, merge, turned
from kvpack.engines.guests.layers import Array
from kvpack.engines.plan import Focus, gains_of
from kvpack.format.slots import Integers, SlotArrays


@dataclass(frozen=True, eq=False)
class Run:
    """The slots that stand for one run of tokens. The fields are those of the transformers engine's."""

    layers: list[Pages]
    log_weight: float | None = None
    shift: int = 0
    token_ends: Integers | None = None


@dataclass(frozen=True, eq=False)
class Context:
    xp: Any
    architecture: Architecture
    frequencies: dict[str, list[float]]
    runs: tuple[Run, ...] = ()
    num_tokens: int = 0
    """The position of the first live token."""
    state: None = None

    @property
    def room(self) -> int:
        return self.architecture.room_behind(self.num_tokens)

    def check_room(self, num_live: int) -> None:
        self.architecture.check_room(self.num_tokens, num_live)

    def then(self, slots: SlotArrays, num_tokens: int, token_ends: Integers | None = None) -> "Context":
        """This context, followed by slots that stand for num_tokens more."""
        if not len(slots.bias):
            return replace(self, num_tokens=self.num_tokens + num_tokens)
        size, starts = self.architecture.num_heads, range(0, len(slots.counts), self.architecture.num_heads)
        layers = [Pages.of(self.xp, slots, slots.offsets[start : start + size + 1]) for start in starts]
        runs = (*self.runs, Run(layers, token_ends=token_ends))
        return replace(self, runs=runs, num_tokens=self.num_tokens + num_tokens)

    def focused(self, spans: Sequence[Focus]) -> "Context":
        """This context of one part, with more attention on some of its text. It shares keys and values."""
        (run,) = self.runs
        if run.token_ends is None:
            return self
        gains = gains_of(spans, run.token_ends, self.num_tokens)
        layers = [replace(pages, gains=self.xp.asarray(gains[pages.origins])) for pages in run.layers]
        return replace(self, runs=(replace(run, layers=layers),))

    def unfocused(self) -> "Context":
        runs = (replace(run, layers=[replace(pages, gains=None) for pages in run.layers]) for run in self.runs)
        return replace(self, runs=tuple(runs))

    def without_slots(self) -> "Context":
        return replace(self, runs=())

    def attend(self, layer: int, q: Array, live: Partial) -> Array:
        """Go on with the attention of q [H, Q, D] that began on the live tokens."""
        (frequencies,), added, joined = self.frequencies.values(), [live], {}
        for run in self.runs:
            own = turned(self.xp, q, frequencies, -run.shift) if run.shift else q
            partial = attend_to_pages(self.xp, own, run.layers[layer])
            if run.log_weight is None:
                added.append(partial)
            else:
                joined[run] = partial, run.log_weight
        if joined:
            added.append(blend(self.xp, *zip(*joined.values(), strict=True)))
        return merge(self.xp, added).output


def join(parts: Sequence[Context], weights: Sequence[float], like: Context | None) -> Context:
    """Live tokens stand behind `like`, by default the longest part. Queries turn back to where each expects them."""
    like = like or max(parts, key=lambda part: part.num_tokens)
    runs = tuple(
        replace(
            run,
            log_weight=math.log(weight / sum(weights)) if len(parts) > 1 else None,
            shift=like.num_tokens - part.num_tokens,
        )
        for part, weight in zip(parts, weights, strict=True)
        for run in part.runs
    )
    limit = like.num_tokens + min(context.room for context in (like, *parts))
    return replace(like, architecture=replace(like.architecture, max_positions=limit), runs=runs)
