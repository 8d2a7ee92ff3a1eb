"""The engine of a stock transformers model, and its side of the decoding loop."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.engines.context import Context
from kvpack.engines.decoding import Batch, Chunk, Sampling, Turn, answers_of, turns_behind
from kvpack.engines.engine import Engine, Plan
from kvpack.engines.prompt import fast_tokenizer
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.cache import CACHE_ARGUMENT, BatchCache
from kvpack.engines.transformers.devices import free_bytes, input_device, lock_of
from kvpack.engines.transformers.hooks import attach, inputs_for, padded, stop_ids
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.placement import ModelPlacer, rotations_for
from kvpack.engines.transformers.prefill import FullCache, empty_context, prefill, read_on
from kvpack.engines.transformers.step import Rotation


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

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    def free_bytes(self) -> int:
        return free_bytes(input_device(self.model))

    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        return empty_context(self.architecture, self.model.dtype, num_tokens=position, frequencies=frequencies)

    def shortened(self, cache: FullCache, count: int) -> FullCache:
        keys, values = ([states[:, :count] for states in own] for own in (cache.keys, cache.values))
        return replace(cache, keys=keys, values=values)

    def inputs(self, plans: Sequence[Plan]) -> dict[str, Any]:
        """Keyword arguments for model.generate."""
        contexts = self.contexts(plans)
        if len({context.rotation_key for context in contexts}) > 1:  # A forward pass rotates all its tokens alike.
            contexts = self.contexts(plans, like=max(contexts, key=lambda context: context.num_tokens))
        with self.lock:
            return inputs_for(self.model, contexts, [plan.turn for plan in plans])

    def _prefill(self, token_ids: tuple[int, ...]) -> Context:
        return replace(prefill(self.model, list(token_ids)).context(), frequencies=self.identity.frequencies)

    def _runner(self) -> "TransformersRunner":
        return TransformersRunner(self.model)

    def _rotations(self, context: Context) -> list[Rotation]:
        return rotations_for(self.model, context)


class TransformersRunner:
    """A pass takes rows that are padded to one length. So answers, new prompts and a long prompt each get their own."""

    def __init__(self, model: PreTrainedModel) -> None:
        attach(model)
        self._model, self._nothing_read = model, prefill(model, [])
        self.overflow_message = f"The model overflowed in {model.dtype}. Use bfloat16 or float32, or rebuild the pack."
        # The turns that are writing, with their cache. Only those that the model rotates alike can share a pass, so
        # they are grouped by their contexts' rotation_key. There is nearly always one group.
        self._groups: dict[Hashable, tuple[BatchCache, list[Turn]]] = {}

    @torch.no_grad()
    def forward(self, chunks: Sequence[Chunk]) -> list[tuple[list[Turn], Tensor]]:
        token_ids = {chunk.turn: chunk.token_ids for chunk in chunks}
        results = []
        for cache, turns in self._groups.values():
            rows = zip(cache.contexts, turns, strict=True)
            cache.contexts = [turn.seen(context) for context, turn in rows]
            input_ids = torch.tensor([token_ids[turn] for turn in turns], device=input_device(self._model))
            results.append((list(turns), self._logits(cache, input_ids=input_ids)))
        starting: dict[Hashable, list[Turn]] = {}
        for turn, new, wants_logits in chunks:
            if not wants_logits:
                turn.read = read_on(self._model, self._read_by(turn), new)
            elif not turn.answer:
                starting.setdefault(turn.context.rotation_key, []).append(turn)
        for key, turns in starting.items():
            # What a turn has read already becomes part of its context, so that it pads no other row.
            cache = BatchCache([self._read_by(turn).context() for turn in turns], self._model.base_model)
            results.append((turns, self._logits(cache, **padded(self._model, [token_ids[turn] for turn in turns]))))
            for turn in turns:
                turn.read = turn.read if turn.on_leave else None  # Only cache_of still needs it.
            if key in self._groups:
                self._groups[key][0].absorb(cache)
                self._groups[key][1].extend(turns)
            else:
                self._groups[key] = cache, list(turns)
        return results

    def cache_of(self, turn: Turn) -> FullCache:
        cache, turns = self._groups[turn.context.rotation_key]
        return self._read_by(turn).then(*cache.states_of(turns.index(turn)))

    def drop(self, turns: Collection[Turn]) -> None:
        for key, (cache, members) in list(self._groups.items()):
            if all(is_gone := [turn in turns for turn in members]):
                del self._groups[key]
            elif any(is_gone):
                members[:] = [members[row] for row in cache.drop(is_gone)]

    def _read_by(self, turn: Turn) -> FullCache:
        return (turn.read or self._nothing_read).behind(turn.context)

    def _logits(self, cache: BatchCache, **inputs: Tensor) -> Tensor:
        return self._model(**inputs, **{CACHE_ARGUMENT: cache}, logits_to_keep=1, use_cache=True).logits[:, -1].float()


def decode(
    model: PreTrainedModel, contexts: Context | Sequence[Context], turns: Sequence[Sequence[int]], sampling: Sampling
) -> list[list[int]]:
    """Each turn's answer."""
    return answers_of(Batch(TransformersRunner(model)), turns_behind(contexts, turns, sampling))
