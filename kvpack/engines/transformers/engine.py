"""Turn plans into contexts for a stock transformers model."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from kvpack.engines.plan import Plan, Segment
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.devices import free_bytes
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.inputs import input_device, inputs_for, stop_ids
from kvpack.engines.transformers.joining import join
from kvpack.engines.transformers.mistral import fast_tokenizer
from kvpack.engines.transformers.prefill import prefill
from kvpack.engines.transformers.prompt import Prompt
from kvpack.format.header import Settings


class Engine:
    """A model with its tokenizer. Its identity is taken once, so make a new one after changing the weights."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = unwrap(model), fast_tokenizer(tokenizer)
        self.identity, self.architecture = identify(self.model, tokenizer), architecture_of(self.model.config)
        self.stop_ids = stop_ids(self.model, tokenizer)

    def prompt(self, settings: Settings) -> Prompt:
        return Prompt(self.tokenizer, settings.system, settings.template_args)

    def room(self, plan: Plan) -> int:
        """The positions that are left for the turn and its answer."""
        return min(self.architecture.room_behind(len(plan.prefix_ids) + each.num_tokens) for each in plan.segments)

    def free_bytes(self) -> int:
        return free_bytes(input_device(self.model))

    def memory(self, plan: Plan) -> dict[Hashable, int]:
        """The bytes that each segment takes once it is loaded."""
        sizes: dict[Hashable, int] = {each.key: each.memory(self.model) for each in plan.stored}
        for text in (segment.content for segment in plan.segments if isinstance(segment.content, tuple)):
            at_16_bits = self.identity.cache_bytes(len(plan.prefix_ids), self.identity.full_slots(len(text)))
            sizes[text] = at_16_bits * self.model.dtype.itemsize // 2
        return sizes

    def contexts(self, plans: Sequence[Plan], like: Context | None = None) -> list[Context]:
        """Each plan's segments, joined. Their turns stand as they would behind `like`, if that is given.

        A segment that several plans have is loaded or prefilled once.
        """
        loaded: dict[Hashable, Context] = {}

        def load(plan: Plan, segment: Segment) -> Context:
            content = segment.content
            key = (plan.prefix_ids, content) if isinstance(content, tuple) else content.key
            if key not in loaded:
                loaded[key] = (
                    self._read(plan.prefix_ids + content) if isinstance(content, tuple) else content.context(self.model)
                )
            return loaded[key].focused(segment.focus) if segment.focus else loaded[key]

        return [
            join(
                self.model, [load(plan, each) for each in plan.segments], [each.weight for each in plan.segments], like
            )
            for plan in plans
        ]

    def inputs(self, plans: Sequence[Plan]) -> dict[str, Any]:
        """Keyword arguments for model.generate."""
        contexts = self.contexts(plans)
        if len({context.rotation_key for context in contexts}) > 1:  # A forward pass rotates all its tokens alike.
            contexts = self.contexts(plans, like=max(contexts, key=lambda context: context.num_tokens))
        return inputs_for(self.model, contexts, [plan.turn for plan in plans])

    def _read(self, token_ids: tuple[int, ...]) -> Context:
        context = prefill(self.model, list(token_ids)).context()
        return dataclasses.replace(context, frequencies=self.identity.frequencies)
