"""The engine of a stock transformers model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from kvpack.engines.engine import Engine
from kvpack.engines.mistral import fast_tokenizer
from kvpack.engines.plan import Plan
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.decoding import Batch
from kvpack.engines.transformers.devices import free_bytes, lock_of
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.inputs import input_device, inputs_for, stop_ids
from kvpack.engines.transformers.joining import join
from kvpack.engines.transformers.placement import ModelPlacer
from kvpack.engines.transformers.prefill import prefill
from kvpack.engines.turns import Turn


class TransformersEngine(Engine):
    """The model's identity is taken once, so make a new one after changing the weights."""

    name = "transformers"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = unwrap(model), fast_tokenizer(tokenizer)
        self.lock = lock_of(input_device(self.model))
        with self.lock:
            self.identity, self.architecture = identify(self.model, tokenizer), architecture_of(self.model.config)
        self.stop_ids, self.placer = stop_ids(self.model, tokenizer), ModelPlacer(self.model)
        self.number_bytes = self.model.dtype.itemsize

    def batch(self) -> Batch:
        return _LockedBatch(self)

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    def free_bytes(self) -> int:
        return free_bytes(input_device(self.model))

    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        return Context(self.architecture, (), position, self.model.dtype, frequencies)

    def inputs(self, plans: Sequence[Plan]) -> dict[str, Any]:
        """Keyword arguments for model.generate."""
        contexts = self.contexts(plans)
        if len({context.rotation_key for context in contexts}) > 1:  # A forward pass rotates all its tokens alike.
            contexts = self.contexts(plans, like=max(contexts, key=lambda context: context.num_tokens))
        with self.lock:
            return inputs_for(self.model, contexts, [plan.turn for plan in plans])

    def _read(self, token_ids: tuple[int, ...]) -> Context:
        context = prefill(self.model, list(token_ids)).context()
        return dataclasses.replace(context, frequencies=self.identity.frequencies)

    def _join(self, parts: Sequence[Context], weights: Sequence[float], like: Context | None) -> Context:
        return join(self.model, parts, weights, like)


class _LockedBatch(Batch):
    """It holds the engine's lock for a step at a time, so that a stream that is not being read holds up no one."""

    def __init__(self, engine: Engine) -> None:
        self._lock = engine.lock
        with self._lock:
            super().__init__(engine.model)

    def step(self) -> list[tuple[Turn, torch.Tensor]]:
        with self._lock:
            return super().step()

    def drop_done(self) -> None:
        with self._lock:
            super().drop_done()
