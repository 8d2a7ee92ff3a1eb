"""The engine for llama.cpp and MLX. This needs no torch.

The library runs the model's layers, and hands over the queries, keys and values of each attention. kvpack attends to
the slots and to its own cache of the live tokens, in NumPy's arrays or MLX's. So heads keep their own lengths and
biases, and the library holds no state between passes.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvpack.attention.arrays import (
    SMALL_PAGE_SLOTS,
    Array,
    ArrayPages,
    Partial,
    attend_causally,
    attend_to_pages,
    merge_all,
    merge_joined,
    rotated,
)
from kvpack.engines.context import Context
from kvpack.engines.decoding import CHUNK_TOKENS, Chunk, Turn
from kvpack.engines.engine import Engine
from kvpack.engines.identity import EMBEDDING, Weight, check_checkpoint, check_tokens, mismatch, own_tokenizer
from kvpack.engines.models import Architecture
from kvpack.errors import ModelError
from kvpack.format.contents import Contents
from kvpack.format.header import Header, ModelIdentity
from kvpack.format.slots import Floats, SlotArrays
from kvpack.format.tensors import PartTensors
from kvpack.machine import free_memory

MAX_ROWS, MAX_TOKENS = 64, CHUNK_TOKENS  # The most in one forward pass.
_KEY_TOLERANCE, _FAR_POSITION = 0.03, 2000  # For the check of the rotation. The error is a share of the keys' size.

Attend = Callable[[int, int, Array, Array, Array], Array]
"""A layer, a row, its scaled queries [H × G, N, D], and its new keys and values [H, N, D] -> [H × G, N, D].

All are float32. Queries and keys have been rotated, and have transformers' order of dimensions.
"""


class Row(NamedTuple):
    """One sequence's tokens in a forward pass, and the position of the first."""

    token_ids: Sequence[int]
    position: int
    wants_logits: bool


class Layers(Protocol):
    """The adapter for one library."""

    xp: Any
    """The library of its arrays: numpy or mlx.core."""
    folder: Path
    label: str
    max_positions: int
    stop_ids: set[int]

    def weights(self) -> dict[str, Weight]:
        """The weights by their names in transformers."""

    def run(self, rows: Sequence[Row], attend: Attend) -> list[Floats | None]:
        """One forward pass, of up to MAX_ROWS and MAX_TOKENS. Returns the logits after each row that wants them."""

    def compute(self, arrays: Sequence[Array]) -> None:
        """Have these computed now, where the library would put that off."""


class ArrayEngine(Engine):
    """Once its weights have passed as those of a pack's model, it takes that model's identity."""

    number_bytes = 4

    def __init__(self, name: str, layers: Layers, own: ModelIdentity) -> None:
        self.name, self.tokenizer, self.identity, self.placer = name, own_tokenizer(own, layers.folder), own, self
        weights, numbers = layers.weights(), tuple(range(len(own.windows)))
        check_checkpoint(own, weights, layers.label)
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
        self.stop_ids = layers.stop_ids | {self.tokenizer.eos_token_id} - {None}
        self.model = Decoder(layers, self.architecture, weights[EMBEDDING].shape[0])
        self._empty = Context(self.architecture, functools.partial(_paginate, layers.xp), frequencies=own.frequencies)
        self._prefix_slots = functools.lru_cache(4)(self._slots_of)
        self._check_rotation(layers.label)

    def _check_rotation(self, label: str) -> None:
        """A token that sees only itself has the same keys wherever it stands, but for their rotation."""
        far, token = min(_FAR_POSITION, self._empty.room - 1), len(self.tokenizer) // 3
        (frequencies,) = self.identity.frequencies.values()
        near, moved = (self.model.read(replace(self._empty, num_tokens=at), [token]).slots().keys for at in (0, far))
        if not np.linalg.norm(rotated(np, near, frequencies, far) - moved) <= _KEY_TOLERANCE * np.linalg.norm(moved):
            raise mismatch(self.identity, label, "other position settings, or the pack's model was cast after loading")

    def generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng(seed)

    def free_bytes(self) -> int:
        return free_memory()

    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        return replace(self._empty, num_tokens=position)  # The library rotates only at its own frequencies.

    @property
    def variant(self) -> Hashable:
        return self

    def size(self, header: Header, index: int) -> int:
        info, num_heads = header.parts[index], len(header.model.windows) * header.model.heads
        slots = header.model.full_slots(info.tokens) if info.is_pending else info.slots
        return (slots + num_heads * (header.prefix.tokens + SMALL_PAGE_SLOTS)) * (8 * header.model.head_size + 12)

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        """The prefix is read from its tokens, and so is a part that has no slots yet."""
        part, info = part or contents.parts[index](), contents.header.parts[index]
        prefix = tuple(contents.prefix.token_ids.tolist())
        if info.is_pending:
            assert part.token_ids is not None
            return self._prefill((*prefix, *part.token_ids.tolist())).with_text_of(part)
        slots = self._prefix_slots(prefix).followed_by(part.slots(self.architecture.head_size), len(prefix))
        return self._empty.then(slots, len(prefix) + info.tokens).with_text_of(part)

    def _prefill(self, token_ids: tuple[int, ...]) -> Context:
        return self._empty.then(self._slots_of(token_ids), len(token_ids))

    def _slots_of(self, token_ids: tuple[int, ...]) -> SlotArrays:
        self.architecture.check_room(len(token_ids), 1)
        return self.model.read(self._empty, token_ids).slots()

    def _runner(self) -> "ArrayRunner":
        return ArrayRunner(self.model)


@dataclass(frozen=True)
class LiveCache:
    """For each layer, the keys and values [H, N, D] of the tokens that have been read after a context."""

    keys: list[Array]
    values: list[Array]

    @property
    def num_tokens(self) -> int:
        return self.keys[0].shape[1]

    def slots(self) -> SlotArrays:
        keys, values = (np.concatenate([np.asarray(each) for each in own]) for own in (self.keys, self.values))
        num_heads, count, size = keys.shape
        origins, offsets = np.tile(np.arange(count), num_heads), count * np.arange(num_heads + 1)
        bias = np.zeros(len(origins), np.float32)
        return SlotArrays(keys.reshape(-1, size), values.reshape(-1, size), bias, origins, offsets)


class Decoder:
    """The library's layers with kvpack's attention."""

    def __init__(self, layers: Layers, architecture: Architecture, vocabulary_size: int) -> None:
        self.layers, self.architecture, self._vocabulary_size = layers, architecture, vocabulary_size
        empty = layers.xp.asarray(np.zeros((architecture.num_heads, 0, architecture.head_size), np.float32))
        self.nothing_read = LiveCache([empty] * architecture.num_layers, [empty] * architecture.num_layers)

    def read(self, context: Context, token_ids: Sequence[int]) -> LiveCache:
        cache = self.nothing_read
        for start in range(0, len(token_ids), MAX_TOKENS):
            row = Row(token_ids[start : start + MAX_TOKENS], context.num_tokens + start, False)
            (cache,), _ = self.forward([row], [context], [cache])
        return cache

    def forward(
        self, rows: Sequence[Row], contexts: Sequence[Context], caches: Sequence[LiveCache]
    ) -> tuple[list[LiveCache], list[Floats | None]]:
        """One pass, in which each row follows its context and its cache. Returns the longer caches, and the logits."""
        xp, longer = self.layers.xp, [LiveCache([], []) for _ in rows]
        check_tokens([token for row in rows for token in row.token_ids], self._vocabulary_size)

        def attend(layer: int, row: int, q: Array, k: Array, v: Array) -> Array:
            old, new = caches[row], longer[row]
            new.keys.append(xp.concatenate([old.keys[layer], k], axis=1))
            new.values.append(xp.concatenate([old.values[layer], v], axis=1))
            by_head = q.reshape(len(k), -1, q.shape[2])
            live = attend_causally(xp, by_head, new.keys[layer], new.values[layer], k.shape[1])
            return _attend_to_context(xp, contexts[row], layer, by_head, live).reshape(q.shape)

        logits = self.layers.run(rows, attend)
        if any(len(each.keys) != self.architecture.num_layers for each in longer):
            raise ModelError("Not every layer of this model read the pack, so its answer cannot be trusted.")
        self.layers.compute([states for each in longer for states in (*each.keys, *each.values)])
        return longer, logits


class ArrayRunner:
    """Each turn's `read` is the cache of all its live tokens. Prompts and answers share a forward pass."""

    overflow_message = "The model overflowed. Rebuild the pack, or use other weights."

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._focused: dict[Turn, Context] = {}

    def forward(self, chunks: Sequence[Chunk]) -> list[tuple[list[Turn], Floats]]:
        logits: dict[Turn, Floats] = {}
        for group in _in_passes(chunks):
            turns = [chunk.turn for chunk in group]
            caches = [turn.read or self._decoder.nothing_read for turn in turns]
            rows = [
                Row(token_ids, turn.context.num_tokens + cache.num_tokens, wants_logits)
                for (turn, token_ids, wants_logits), cache in zip(group, caches, strict=True)
            ]
            longer, outputs = self._decoder.forward(rows, [self._context_of(turn) for turn in turns], caches)
            for turn, cache, output in zip(turns, longer, outputs, strict=True):
                turn.read = cache
                if output is not None:
                    logits[turn] = output
        return [(list(logits), np.stack(list(logits.values())))] if logits else []

    def cache_of(self, turn: Turn) -> LiveCache:
        return turn.read

    def drop(self, turns: Collection[Turn]) -> None:
        self._focused = {turn: context for turn, context in self._focused.items() if turn not in turns}

    def _context_of(self, turn: Turn) -> Context:
        if not turn.is_focused:
            return turn.context
        if turn not in self._focused:
            self._focused[turn] = _with_gains_in_bias(self._decoder.layers.xp, turn.context)
        return self._focused[turn]


def _in_passes(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    passes: list[list[Chunk]] = []
    room = 0
    for chunk in chunks:
        if len(chunk.token_ids) > room or len(passes[-1]) == MAX_ROWS:
            passes.append([])
            room = MAX_TOKENS
        passes[-1].append(chunk)
        room -= len(chunk.token_ids)
    return passes


def _paginate(xp: Any, context: Context, slots: SlotArrays) -> list[ArrayPages]:
    num_heads = context.architecture.num_heads
    starts = range(0, len(slots.counts) if len(slots.bias) else 0, num_heads)
    return [ArrayPages.of(xp, slots, slots.offsets[start : start + num_heads + 1]) for start in starts]


def _with_gains_in_bias(xp: Any, context: Context) -> Context:
    """Attention on arrays reads only the bias, so a focus is added to that once, and not at every step."""
    runs = list(context.runs)
    for number, run in enumerate(runs):
        if run.gains is not None:
            layers = [
                replace(each, bias=xp.asarray(np.asarray(each.bias) + run.gains[each.origins])) for each in run.layers
            ]
            runs[number] = replace(run, layers=layers)
    return replace(context, runs=tuple(runs))


def _attend_to_context(xp: Any, context: Context, layer: int, q: Array, live: Partial) -> Array:
    """Attend with q [H, Q, D] to the context, and merge that with the attention over the live tokens."""
    (frequencies,), added, joined = context.frequencies.values(), [live], []
    for run in context.runs:
        partial = attend_to_pages(xp, rotated(xp, q, frequencies, -run.shift) if run.shift else q, run.layers[layer])
        if run.log_weight is None:
            added.append(partial)
        else:
            joined.append((partial, run.log_weight))
    if joined:
        added.append(merge_joined(xp, joined))
    return merge_all(xp, added).output
