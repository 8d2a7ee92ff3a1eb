"""What stands before the live tokens, ready to be attended to. It is read-only, and shared by all questions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from kvpack.errors import GenerationError
from kvpack.matching.attention import NEVER, Partial, attend, merge, stack, tile_rows
from kvpack.runtime.architecture import Architecture


@dataclass(frozen=True)
class Queries:
    """One layer's queries, with batch, group and token folded into one axis so that the slots are read once."""

    q: Tensor  # [H, Q, D]
    positions: Tensor  # [Q]
    rows: Tensor  # [Q], the turn in the batch that each query belongs to, or -1 for padding
    softcap: float | None
    module: torch.nn.Module

    def select(self, index: Tensor) -> "Queries":
        return replace(self, q=self.q[:, index], positions=self.positions[index], rows=self.rows[index])


class Layer(Protocol):
    def attend(self, queries: Queries, live: Partial) -> Partial:
        """Go on with the attention that began on the later tokens [H, Q, ...]."""


@dataclass
class SlotLayer:
    """For each head: keys and values [S, D] and a bias [S]. S differs from head to head."""

    heads: list[tuple[Tensor, Tensor, Tensor | None]]
    last_seen_at: Tensor | None = None
    """In a sliding layer, the last position whose window still holds each slot [S]."""

    def attend(self, queries: Queries, live: Partial) -> Partial:
        return merge(live, self.partial(queries))

    def partial(self, queries: Queries) -> Partial:
        self._follow(queries.q.device)
        return stack([self._attend_head(queries, q, *head) for q, head in zip(queries.q, self.heads, strict=True)])

    def _attend_head(self, queries: Queries, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Partial:
        rows = tile_rows(len(k), q.device)
        tiles = []
        for start in range(0, len(q), rows):
            if self.last_seen_at is not None:
                bias = torch.where(queries.positions[start : start + rows, None] > self.last_seen_at, NEVER, 0.0)
            tiles.append(attend(q[start : start + rows], k, v, bias, queries.softcap))
        return tiles[0] if len(tiles) == 1 else Partial(*map(torch.cat, zip(*tiles, strict=True)))

    def _follow(self, device: torch.device) -> None:
        # Only the queries tell for sure where a layer of a dispatched or offloaded model runs. The heads move last,
        # so a thread that finds them in place finds everything in place.
        if self.heads[0][0].device != device:
            with torch.inference_mode(False):
                self.last_seen_at = None if self.last_seen_at is None else self.last_seen_at.to(device)
                self.heads = [(k.to(device), v.to(device), b if b is None else b.to(device)) for k, v, b in self.heads]


@dataclass(frozen=True)
class StackedLayer:
    """Refers to the earlier layer, which so stays in memory once however many go on from it."""

    earlier: Layer
    later: Layer

    def attend(self, queries: Queries, live: Partial) -> Partial:
        return self.earlier.attend(queries, self.later.attend(queries, live))


@dataclass(frozen=True, eq=False)
class Context:
    architecture: Architecture
    layers: list[Layer]
    num_tokens: int
    """The logical length, prefix included: the position of the first live token."""
    dtype: torch.dtype
    frequencies: dict[str, list[float]] = field(default_factory=dict)
    """The rotary frequencies that the keys were made with, by buffer name."""
    num_questions: int | None = None
    """Set where the layers treat each question of the batch differently."""

    @property
    def room(self) -> int:
        """The positions that are left for live tokens."""
        return self.architecture.position_limit(self.num_tokens) - self.num_tokens

    @property
    def rotation_key(self) -> tuple[bool, str]:
        """Equal for contexts behind which the model turns live tokens alike."""
        switch = self.architecture.rope_switch
        return switch is not None and self.num_tokens > switch, repr(self.frequencies)

    def then(self, layers: Sequence[Layer], num_tokens: int) -> "Context":
        """This context, followed by layers that stand for num_tokens more."""
        stacked: list[Layer] = [StackedLayer(*pair) for pair in zip(self.layers, layers, strict=True)]
        return replace(self, layers=stacked, num_tokens=self.num_tokens + num_tokens) if num_tokens else self

    def without_slots(self) -> "Context":
        return replace(self, layers=[])

    def check_room(self, num_live: int) -> None:
        if num_live > self.room:
            raise GenerationError(
                f"The model allows {self.num_tokens + self.room:,} positions here and the document takes "
                f"{self.num_tokens:,}, which leaves {self.room:,} for question and answer. Shorten one of them."
            )


def exact_layer(keys: Tensor, values: Tensor, window: int | None, num_tokens: int) -> SlotLayer:
    """keys and values [H, S, D] of the last S of num_tokens tokens, as the model made them."""
    positions = torch.arange(num_tokens - keys.shape[1], num_tokens, device=keys.device)
    heads: list[tuple[Tensor, Tensor, Tensor | None]] = [(k, v, None) for k, v in zip(keys, values, strict=True)]
    return SlotLayer(heads, None if window is None else positions + window - 1)
