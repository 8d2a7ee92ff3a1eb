"""Answer turns side by side, each behind its own context. They can join and leave the batch at any step."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.engines.transformers.batch_cache import BatchCache
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.hooks import attach
from kvpack.engines.transformers.inputs import input_device, padded
from kvpack.engines.transformers.prefill import FullCache, prefill, read_on
from kvpack.engines.transformers.sampling import choose_tokens, constrained
from kvpack.engines.turns import Sampling, Turn, answers_of, turns_behind
from kvpack.errors import ModelError

# A longer turn is read this many tokens a step, into a context of its own. So it neither stalls the others for long,
# nor pads them all to its length.
CHUNK_TOKENS = 256


class Batch:
    """Turns that are decoded together. Only one thread may use it."""

    def __init__(self, model: PreTrainedModel) -> None:
        attach(model)
        self._model, self._nothing_read = model, prefill(model, [])
        self._waiting: dict[Turn, FullCache] = {}  # Each with the cache of its tokens that have been read.
        # Only turns that the model rotates alike can share a forward pass. There is nearly always one such lane.
        self._lanes: dict[Hashable, tuple[BatchCache, list[Turn]]] = {}

    def add(self, turn: Turn) -> None:
        self._waiting[turn] = (turn.read or self._nothing_read).behind(turn.context)

    @torch.no_grad()
    def step(self) -> list[tuple[Turn, Tensor]]:
        """Give each turn that is ready its next token, and return those turns with their logits."""
        self.drop_done()
        advanced = []
        for cache, turns in self._lanes.values():
            rows = zip(cache.contexts, turns, strict=True)
            cache.contexts = [context if turn.is_focused else context.unfocused() for context, turn in rows]
            input_ids = torch.tensor([turn.answer[-1:] for turn in turns], device=input_device(self._model))
            advanced += self._advance(turns, {"input_ids": input_ids, CACHE_ARGUMENT: cache})
        for key, turns in self._ready().items():
            read = [self._waiting.pop(turn) for turn in turns]
            for turn, each in zip(turns, read, strict=True):
                turn.read = each if turn.on_leave else None
            unread = [turn.token_ids[each.num_tokens :] for turn, each in zip(turns, read, strict=True)]
            cache = BatchCache([each.context() for each in read], self._model.base_model)
            advanced += self._advance(turns, padded(self._model, unread) | {CACHE_ARGUMENT: cache})
            if key in self._lanes:
                self._lanes[key][0].absorb(cache)
                self._lanes[key][1].extend(turns)
            else:
                self._lanes[key] = cache, turns
        self.drop_done()
        return advanced

    def _ready(self) -> dict[Hashable, list[Turn]]:
        """Read on in one long turn, and return by lane those that one more pass will finish reading."""
        ready: dict[Hashable, list[Turn]] = {}
        has_read = False
        for turn, read in self._waiting.items():
            if len(turn.token_ids) - read.num_tokens <= CHUNK_TOKENS:
                ready.setdefault(turn.context.rotation_key, []).append(turn)
            elif not has_read:
                chunk = turn.token_ids[read.num_tokens : read.num_tokens + CHUNK_TOKENS]
                self._waiting[turn], has_read = read_on(self._model, read, chunk), True
        return ready

    def _advance(self, turns: list[Turn], inputs: dict[str, Any]) -> list[tuple[Turn, Tensor]]:
        logits = self._model(**inputs, logits_to_keep=1, use_cache=True).logits[:, -1].float()
        samplings = [turn.sampling for turn in turns]
        tokens = choose_tokens(constrained(logits, samplings, [turn.answer for turn in turns]), samplings)
        for turn, token in zip(turns, tokens, strict=True):
            if token >= 0:
                turn.write(token)
            else:
                cause = f"The model overflowed in {self._model.dtype}. Use bfloat16 or float32, or rebuild the pack."
                turn.is_done, turn.failure = True, ModelError(cause)
        return list(zip(turns, logits, strict=True))

    def drop_done(self) -> None:
        """Let go of the turns that are done, and of their contexts. Each step does this too."""
        self._waiting = {turn: read for turn, read in self._waiting.items() if not turn.is_done}
        for key, (cache, turns) in list(self._lanes.items()):
            for row, turn in enumerate(turns):
                if turn.is_done and turn.on_leave and turn.read and turn.failure is None:
                    turn.on_leave(turn.read.then(*cache.states_of(row)))
            if all(is_done := [turn.is_done for turn in turns]):
                del self._lanes[key]
            elif any(is_done):
                turns[:] = [turns[row] for row in cache.drop(is_done)]


def decode(
    model: PreTrainedModel, contexts: Context | Sequence[Context], turns: Sequence[Sequence[int]], sampling: Sampling
) -> list[list[int]]:
    """Each turn's answer."""
    return answers_of(Batch(model), turns_behind(contexts, turns, sampling))
