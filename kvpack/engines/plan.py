"""What an engine is asked to read for one question."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class StoredSlots(Protocol):
    """A part of a pack."""

    @property
    def key(self) -> Hashable: ...

    @property
    def num_tokens(self) -> int: ...

    def memory(self, model: Any) -> int: ...

    def context(self, model: Any) -> Any: ...


class Focus(NamedTuple):
    """Characters of a part's text whose slots get more attention."""

    start: int
    end: int
    gain: float
    """What is added to those slots' logits. Where spans overlap, their gains add up."""


@dataclass(frozen=True)
class Segment:
    """Slots, or the tokens of a text to prefill. Either stands right behind the prefix, as if it were alone."""

    content: StoredSlots | tuple[int, ...]
    weight: float = 1.0
    """How much it counts beside the plan's other segments."""
    focus: tuple[Focus, ...] = ()

    @property
    def num_tokens(self) -> int:
        return len(self.content) if isinstance(self.content, tuple) else self.content.num_tokens


@dataclass(frozen=True)
class Plan:
    prefix_ids: tuple[int, ...]
    segments: tuple[Segment, ...]
    turn: tuple[int, ...] = ()
    """All that follows the documents, up to where the answer starts."""

    @property
    def stored(self) -> list[StoredSlots]:
        return [segment.content for segment in self.segments if not isinstance(segment.content, tuple)]

    @property
    def num_cached_tokens(self) -> int:
        """The number of tokens that stored slots stand for."""
        return len(self.prefix_ids) + sum(each.num_tokens for each in self.stored) if self.stored else 0

    @property
    def num_read_tokens(self) -> int:
        """The number of tokens that the model has to read."""
        texts = (segment.content for segment in self.segments if isinstance(segment.content, tuple))
        return len(self.turn) + sum(len(self.prefix_ids) + len(text) for text in texts)
