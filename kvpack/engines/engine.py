"""A `Plan` says what to read for one question. An `Engine` loads that as a context, and decodes after it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kvpack.engines.context import Context, Focus, join
from kvpack.engines.decoding import Batch, Runner
from kvpack.engines.models import Architecture
from kvpack.engines.prompt import Prompt
from kvpack.format.contents import Contents
from kvpack.format.header import Header, ModelIdentity, Settings
from kvpack.format.tensors import PartTensors
from kvpack.machine import free_memory


class Placer(Protocol):
    """Loads parts into memory for one model."""

    @property
    def variant(self) -> Hashable:
        """Equal for placers that can share a loaded part."""

    def size(self, header: Header, index: int) -> int:
        """An upper bound on the bytes that a part takes once it is loaded."""

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        """The context of the part at this index. part has its tensors, if they have been read already."""


class StoredSlots(Protocol):
    """A part of a pack, as a plan refers to it."""

    @property
    def key(self) -> Hashable: ...

    @property
    def num_tokens(self) -> int: ...

    def bytes_in(self, placer: Placer) -> int: ...

    def context_in(self, placer: Placer) -> Context: ...


@dataclass(frozen=True)
class Segment:
    """Slots, or the tokens of a text to prefill. Either stands right behind the prefix, as if it were alone."""

    content: StoredSlots | tuple[int, ...]
    weight: float = 1.0
    """How much it counts beside the plan's other segments."""
    focus: tuple[Focus, ...] = ()
    token_lengths: tuple[int, ...] = ()
    """For a text with a focus, each token's length in characters."""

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
    def texts(self) -> list[tuple[int, ...]]:
        return [segment.content for segment in self.segments if isinstance(segment.content, tuple)]

    @property
    def num_cached_tokens(self) -> int:
        """The number of tokens that stored slots stand for."""
        return len(self.prefix_ids) + sum(each.num_tokens for each in self.stored) if self.stored else 0

    @property
    def num_read_tokens(self) -> int:
        """The number of tokens that the model has to read."""
        return len(self.turn) + sum(len(self.prefix_ids) + len(text) for text in self.texts)


class Engine(ABC):
    """A model with its tokenizer, in one of the libraries that can run it."""

    name: str
    model: Any
    tokenizer: Any
    identity: ModelIdentity
    architecture: Architecture
    stop_ids: set[int]
    placer: Placer
    number_bytes: int
    """The size of each number in the cache of a text that is prefilled."""
    holds_caches = True
    """Whether the caches of live tokens are in this process, so that a conversation can keep and compact them."""
    lock: AbstractContextManager[object] = nullcontext()
    """For a device that takes one thread at a time. The engine's methods and batches hold it, and so must any other
    code that runs the model or changes a context."""

    def generator(self, seed: int) -> Any:
        """A source of random numbers for `Sampling`, from the library that the engine's logits are in."""
        return np.random.default_rng(seed)

    def free_bytes(self) -> int:
        return free_memory()

    @abstractmethod
    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        """A context without slots, after which live tokens start at this position."""

    @abstractmethod
    def _prefill(self, token_ids: tuple[int, ...]) -> Context: ...

    @abstractmethod
    def _runner(self) -> Runner: ...

    def _rotations(self, context: Context) -> Any:
        """How each layer rotates the tokens after this context. None where all do as its frequencies say."""
        return None

    @abstractmethod
    def shortened(self, cache: Any, count: int) -> Any:
        """A turn's cache, with only its first tokens. The given one stays as it is."""

    def stock(self) -> Any:
        """The transformers engine of the same model, for what only that can do. It stays loaded while it is held."""
        return self

    def prompt(self, settings: Settings) -> Prompt:
        return Prompt(self.tokenizer, settings.system, settings.template_args)

    def room(self, plan: Plan) -> int:
        """The positions that are left for the turn and its answer."""
        return min(self.architecture.room_behind(len(plan.prefix_ids) + each.num_tokens) for each in plan.segments)

    def memory(self, plan: Plan) -> dict[Hashable, int]:
        """The bytes that each segment takes once it is loaded."""
        sizes: dict[Hashable, int] = {each.key: each.bytes_in(self.placer) for each in plan.stored}
        for text in plan.texts:
            at_16_bits = self.identity.cache_bytes(len(plan.prefix_ids), self.identity.full_slots(len(text)))
            sizes[text] = at_16_bits * self.number_bytes // 2
        return sizes

    def contexts(self, plans: Sequence[Plan], like: Context | None = None) -> list[Context]:
        """Each plan's segments, joined. A segment that several plans have is loaded or prefilled once.

        With `like`, such as a conversation's first context, live tokens get the positions that they have after it.
        """
        loaded: dict[Hashable, Context] = {}

        def load(plan: Plan, segment: Segment) -> Context:
            content = segment.content
            key = (plan.prefix_ids, content) if isinstance(content, tuple) else content.key
            if key not in loaded:
                loaded[key] = (
                    self._prefill(plan.prefix_ids + content)
                    if isinstance(content, tuple)
                    else content.context_in(self.placer)
                )
            context = loaded[key]
            if segment.token_lengths:
                text = PartTensors(token_ids=np.array(content), token_lengths=np.array(segment.token_lengths))
                context = context.with_text_of(text)
            return context.focused(segment.focus)

        def joined(plan: Plan) -> Context:
            parts, weights = [load(plan, each) for each in plan.segments], [each.weight for each in plan.segments]
            return join(parts, weights, self._rotations, like)

        with self.lock:
            return [joined(plan) for plan in plans]

    def batch(self) -> Batch:
        with self.lock:
            return Batch(self._runner(), self.lock)
