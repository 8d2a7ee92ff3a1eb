"""The seam: what asking needs of an engine, and what all engines do alike."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kvpack.engines.architecture import Architecture
from kvpack.engines.plan import Placer, Plan, Segment
from kvpack.engines.prompt import Prompt
from kvpack.engines.turns import Batch
from kvpack.errors import OptionError
from kvpack.format.header import ModelIdentity, Settings


class Engine(ABC):
    """A model with its tokenizer. It turns plans into contexts of its own kind, and decodes turns behind those."""

    name: str
    model: Any
    tokenizer: Any
    identity: ModelIdentity
    architecture: Architecture
    stop_ids: set[int]
    placer: Placer
    number_bytes: int
    """Of each number in the cache of a text."""
    lock: AbstractContextManager[object] = nullcontext()
    """For a device that takes one thread at a time. The engine's methods and batches hold it, and so must any other
    code that runs the model or changes a context."""

    @abstractmethod
    def batch(self) -> Batch: ...

    @abstractmethod
    def generator(self, seed: int) -> Any: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Any:
        """A context without slots, behind which live tokens start at this position."""

    @abstractmethod
    def _read(self, token_ids: tuple[int, ...]) -> Any:
        """The context of a text."""

    @abstractmethod
    def _join(self, parts: Sequence[Any], weights: Sequence[float], like: Any) -> Any: ...

    def inputs(self, plans: Sequence[Plan]) -> dict[str, Any]:
        """Keyword arguments for model.generate."""
        raise OptionError(
            f"prepare is for transformers' generate, and this session runs {self.name}. Use ask or stream."
        )

    def prompt(self, settings: Settings) -> Prompt:
        return Prompt(self.tokenizer, settings.system, settings.template_args)

    def room(self, plan: Plan) -> int:
        """The positions that are left for the turn and its answer."""
        return min(self.architecture.room_behind(len(plan.prefix_ids) + each.num_tokens) for each in plan.segments)

    def memory(self, plan: Plan) -> dict[Hashable, int]:
        """The bytes that each segment takes once it is loaded."""
        sizes: dict[Hashable, int] = {each.key: each.bytes_in(self.placer) for each in plan.stored}
        for text in (segment.content for segment in plan.segments if isinstance(segment.content, tuple)):
            at_16_bits = self.identity.cache_bytes(len(plan.prefix_ids), self.identity.full_slots(len(text)))
            sizes[text] = at_16_bits * self.number_bytes // 2
        return sizes

    def contexts(self, plans: Sequence[Plan], like: Any = None) -> list[Any]:
        """Each plan's segments, joined. Their turns stand as they would behind `like`, if that is given.

        A segment that several plans have is loaded or prefilled once.
        """
        loaded: dict[Hashable, Any] = {}

        def load(plan: Plan, segment: Segment) -> Any:
            content = segment.content
            key = (plan.prefix_ids, content) if isinstance(content, tuple) else content.key
            if key not in loaded:
                loaded[key] = (
                    self._read(plan.prefix_ids + content)
                    if isinstance(content, tuple)
                    else content.context_in(self.placer)
                )
            return loaded[key].focused(segment.focus) if segment.focus else loaded[key]

        with self.lock:
            return [
                self._join([load(plan, each) for each in plan.segments], [each.weight for each in plan.segments], like)
                for plan in plans
            ]
