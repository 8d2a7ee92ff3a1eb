"""What an engine is asked to read for one question."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvpack.format.file import Contents
from kvpack.format.header import Header
from kvpack.format.slots import Floats, Integers
from kvpack.format.tensors import PartTensors


class StoredSlots(Protocol):
    """A part of a pack."""

    @property
    def key(self) -> Hashable: ...

    @property
    def num_tokens(self) -> int: ...

    def bytes_in(self, placer: "Placer") -> int: ...

    def context_in(self, placer: "Placer") -> Any: ...


class Placer(Protocol):
    """Loads parts for one model."""

    @property
    def variant(self) -> Hashable:
        """Equal for those that can share a loaded part."""

    def size(self, header: Header, index: int) -> int:
        """An upper bound on the bytes that a part takes once it is loaded."""

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Any:
        """Its context. part has its tensors, if they have been read already."""


class Focus(NamedTuple):
    """Characters of a part's text whose slots get more attention."""

    start: int
    end: int
    gain: float
    """What is added to those slots' logits. Where spans overlap, their gains add up."""


def gains_of(spans: Sequence[Focus], token_ends: Integers, num_positions: int) -> Floats:
    """The gain at each position. token_ends says where each of the last tokens ends in their text."""
    gains = np.zeros(num_positions, np.float32)
    own, starts = gains[-len(token_ends) :], np.pad(token_ends[:-1], (1, 0))
    for span in spans:
        own[(token_ends > span.start) & (starts < span.end)] += span.gain
    return gains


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
