"""The engine around a guest's layers."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kvpack.engines.architecture import Architecture
from kvpack.engines.engine import Engine
from kvpack.engines.guests.attention import PAGE_SLOTS
from kvpack.engines.guests.context import Context, join
from kvpack.engines.guests.decoding import Decoder, GuestBatch
from kvpack.engines.guests.identity import check_rotation, check_weights
from kvpack.engines.guests.layers import Layers
from kvpack.format.file import Contents
from kvpack.format.header import Header, ModelIdentity
from kvpack.format.slots import SlotArrays
from kvpack.format.tensors import PartTensors
from kvpack.machine import free_memory


class GuestEngine(Engine):
    """Once its weights have passed as those of a pack's model, it takes that model's identity."""

    number_bytes = 4

    def __init__(self, name: str, layers: Layers, tokenizer: Any, own: ModelIdentity) -> None:
        weights, numbers = layers.weights(), tuple(range(len(own.windows)))
        check_weights(own, weights, layers.label)
        self.architecture = Architecture(
            family=own.family,
            num_heads=own.heads,
            num_query_heads=weights["model.layers.0.self_attn.q_proj.weight"].shape[0] // own.head_size,
            head_size=own.head_size,
            windows=own.windows,
            max_positions=layers.max_positions,
            rope_switch=None,
            cached_layers=numbers,
            reads=numbers,
            recurrent_layers=(),
        )
        self.name, self.tokenizer, self.identity, self.placer = name, tokenizer, own, self
        self.stop_ids = layers.stop_ids | {tokenizer.eos_token_id} - {None}
        self.model = Decoder(layers, self.architecture, weights["model.embed_tokens.weight"].shape[0])
        self._start = Context(layers.xp, self.architecture, own.frequencies)
        self._prefix = functools.lru_cache(4)(self._slots_of)
        check_rotation(own, self.model, self._start, len(tokenizer) // 3, layers.label)

    def batch(self) -> GuestBatch:
        return GuestBatch(self.model)

    def generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng(seed)

    def free_bytes(self) -> int:
        return free_memory()

    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        return self._start.then(self.model.nothing_read.slots(), position)

    @property
    def variant(self) -> Hashable:
        return self

    def size(self, header: Header, index: int) -> int:
        info, num_heads = header.parts[index], len(header.model.windows) * header.model.heads
        slots = header.model.full_slots(info.tokens) if info.is_pending else info.slots
        return (slots + num_heads * (header.prefix.tokens + PAGE_SLOTS)) * (8 * header.model.head_size + 12)

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        """The guest reads the prefix itself, as it does a part that has no slots yet."""
        part, info = part or contents.parts[index](), contents.header.parts[index]
        prefix = tuple(contents.prefix.token_ids.tolist())
        if info.is_pending:
            assert part.token_ids is not None
            slots = self._slots_of((*prefix, *part.token_ids.tolist()))
        else:
            slots = self._prefix(prefix).followed_by(part.slots(self.architecture.head_size), len(prefix))
        ends = None if part.token_lengths is None else part.token_lengths.cumsum(dtype=np.int64)
        return self._start.then(slots, len(prefix) + info.tokens, ends)

    def _read(self, token_ids: tuple[int, ...]) -> Context:
        return self._start.then(self._slots_of(token_ids), len(token_ids))

    def _slots_of(self, token_ids: tuple[int, ...]) -> SlotArrays:
        self.architecture.check_room(len(token_ids), 1)
        return self.model.read(self._start, token_ids).slots()

    def _join(self, parts: Sequence[Context], weights: Sequence[float], like: Context | None) -> Context:
        return join(parts, weights, like)
