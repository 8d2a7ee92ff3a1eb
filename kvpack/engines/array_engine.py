"""The engine for kvpack's own layers, and for those of llama.cpp and MLX. This needs no torch.

All three attend in kvpack's kernel, to the slots and to its cache of the live tokens. So heads keep their own lengths
and biases, and the layers hold no state between passes.
"""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kvpack.attention.arrays import rotated
from kvpack.engines.context import Context
from kvpack.engines.decoding import CHUNK_TOKENS, Chunk, Turn
from kvpack.engines.drafting import Drafter
from kvpack.engines.engine import Engine
from kvpack.engines.identity import EMBEDDING, Weight, check_tokens, mismatch
from kvpack.engines.models import Architecture
from kvpack.errors import ModelError
from kvpack.format.contents import Contents
from kvpack.format.header import Header, ModelIdentity
from kvpack.format.slots import Floats, SlotArrays, encode_keys, encode_values
from kvpack.format.tensors import PartTensors
from kvpack.native.program import Kind, Operation, Pass, Program, Read, Row, rotations
from kvpack.native.tiles import TILE, LiveCache, Tiles

MAX_ROWS, MAX_TOKENS = 64, CHUNK_TOKENS  # The most in one forward pass.
DRAFTED_TOKENS = 12  # Drafts fill a pass up to this many tokens. Beyond that, it is no longer bound by the weights.
_KEY_TOLERANCE, _FAR_POSITION = 0.03, 2000  # For the check of the rotation. The error is a share of the keys' size.


class Layers(Protocol):
    """kvpack's own layers, or the adapter for another library's."""

    folder: Path
    label: str
    max_positions: int
    stop_ids: set[int]
    takes_rotations: bool
    """Whether it rotates as the rows say. Another library rotates at its own frequencies."""

    def weights(self) -> dict[str, Weight]:
        """The weights by their names in transformers."""

    def run(self, own: Pass) -> Floats:
        """One forward pass, of up to MAX_ROWS and MAX_TOKENS. Returns the logits after the picked tokens."""


def attend(own: Pass, layer: int, q: Floats, k: Floats, v: Floats, scale: float) -> Floats:
    """One layer's attention for another library: q [N, H × G, D], and k and v [N, H, D] -> [N, H × G, D].

    Queries and keys have been rotated, and have transformers' order of dimensions.
    """
    q, k, v = (np.ascontiguousarray(each, np.float32) for each in (q, k, v))
    if k.shape != (len(own.token_ids), *own.head_shape) or layer >= len(own.rows[0].live.keys) // k.shape[1]:
        raise ModelError("This model's attention has another shape than the pack's, so its answer cannot be trusted.")
    output = np.empty_like(q)
    store = Operation(Kind.STORE, k, None, v, k[0].size, layer)
    Program([store, Operation(Kind.ATTEND, q, output, None, q[0].size, layer, scale)]).run(own)
    own.num_attended += 1
    return output


class ArrayEngine(Engine):
    """Its weights must have passed as those of a pack's model, whose identity it then takes."""

    number_bytes = 4

    def __init__(
        self, name: str, layers: Layers, own: ModelIdentity, tokenizer: Any, start_stock: Callable[[], Engine]
    ) -> None:
        """start_stock loads the same model in transformers."""
        self.name, self.tokenizer, self.identity, self.placer = name, tokenizer, own, self
        self._start_stock, self._starting = start_stock, threading.Lock()
        self._stock: Callable[[], Engine | None] = lambda: None
        weights, numbers = layers.weights(), tuple(range(len(own.windows)))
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
        self._empty = Context(self.architecture, _paginate, frequencies=own.frequencies)
        self._prefix_tiles = functools.lru_cache(4)(self._tiles_of)
        if not layers.takes_rotations:
            self._check_rotation(layers.label)

    def _check_rotation(self, label: str) -> None:
        """A token that sees only itself has the same keys wherever it stands, but for their rotation."""
        far, token = min(_FAR_POSITION, self._empty.room - 1), len(self.tokenizer) // 3
        (frequencies,) = self.identity.frequencies.values()
        near, moved = (self.model.read(replace(self._empty, num_tokens=at), [token]).states()[0] for at in (0, far))
        if not np.linalg.norm(rotated(near, frequencies, far) - moved) <= _KEY_TOLERANCE * np.linalg.norm(moved):
            raise mismatch(self.identity, label, "other position settings, or the pack's model was cast after loading")

    def stock(self) -> Engine:
        with self._starting:
            if (engine := self._stock()) is None:
                self._stock = weakref.ref(engine := self._start_stock())
        return engine

    def place_at(self, position: int, frequencies: dict[str, list[float]]) -> Context:
        if not self.model.layers.takes_rotations:
            (own,), (wanted,) = self.identity.frequencies.values(), frequencies.values()
            if not np.allclose(own, wanted, rtol=1e-5, atol=0):
                raise mismatch(self.identity, self.model.layers.label, "its positions rounded otherwise")
        return replace(self._empty, num_tokens=position, frequencies=frequencies)

    def shortened(self, cache: LiveCache, count: int) -> LiveCache:
        return cache.first(count)

    @property
    def variant(self) -> Hashable:
        return "tiles", self.name, self.identity.weight_samples

    def size(self, header: Header, index: int) -> int:
        """An upper bound: it counts the prefix, which parts share, and a tile of padding for each head."""
        own, info, num_heads = header.model, header.parts[index], len(header.model.windows) * header.model.heads
        slots, exact = own.full_slots(info.tokens) if info.is_pending else info.slots, 8 * own.head_size + 8
        slot_bytes = 2 * own.head_size + 12 if header.memory_bits <= 8 and not info.is_pending else exact
        return (slots + num_heads * TILE) * slot_bytes + num_heads * (header.prefix.tokens + TILE) * exact

    def place(self, contents: Contents, index: int, part: PartTensors | None) -> Context:
        """The prefix is read from its tokens, and so is a part that has no slots yet."""
        header, part = contents.header, part or contents.parts[index]()
        prefix, info = tuple(contents.prefix.token_ids.tolist()), header.parts[index]
        if info.is_pending:
            assert part.token_ids is not None
            return self._prefill((*prefix, *part.token_ids.tolist())).with_text_of(part)
        self.architecture.check_room(len(prefix) + info.tokens, 0)
        empty = self.place_at(0, header.model.frequencies)
        tiles = [self._prefix_tiles(prefix), _part_tiles(part, header, len(prefix))]
        return empty.followed_by(tiles, len(prefix) + info.tokens).with_text_of(part)

    def place_prefix(self, token_ids: Sequence[int]) -> Context:
        """The prefix with no document behind it."""
        return self._empty.followed_by([self._prefix_tiles(tuple(token_ids))], len(token_ids))

    def _prefill(self, token_ids: tuple[int, ...]) -> Context:
        context = self._empty.followed_by([self._tiles_of(token_ids)], len(token_ids))
        return replace(context, runs=(replace(context.runs[0], token_ids=token_ids),))

    def _tiles_of(self, token_ids: tuple[int, ...]) -> Tiles:
        self.architecture.check_room(len(token_ids), 1)
        return self.model.read(self._empty, token_ids).tiles()

    def _rotations(self, context: Context) -> Any:
        return context.frequencies

    def _runner(self) -> "ArrayRunner":
        return ArrayRunner(self.model)


def _paginate(context: Context, slots: SlotArrays) -> list[Tiles]:
    return [Tiles.of(slots.offsets, slots.keys, slots.values, slots.bias, slots.origins)] if len(slots.bias) else []


def _part_tiles(part: PartTensors, header: Header, num_prefix: int) -> Tiles:
    """8-bit codes stay as they are stored, and slots of fewer bits become such codes."""
    size, coding = header.model.head_size, [part.key_lows, part.key_steps, part.value_steps]
    if part.key_lows is not None and part.keys is not None and part.keys.shape[1] == size:
        slots: Any = part
    else:
        slots, coding = part.slots(size), []
        if header.memory_bits <= 8:
            (keys, *ranges), (values, steps) = encode_keys(slots), encode_values(slots.values)
            slots, coding = replace(slots, keys=keys, values=values), [*ranges, steps]
    offsets, origins = slots.offsets.astype(np.int64), slots.origins.astype(np.int64) + num_prefix
    ranges_and_steps = [each for each in coding if each is not None]
    return Tiles.of(offsets, slots.keys, slots.values, slots.bias, origins, ranges_and_steps)


class Decoder:
    """Runs forward passes through a model's layers, and keeps each row's cache up to date."""

    def __init__(self, layers: Layers, architecture: Architecture, vocabulary_size: int) -> None:
        self.layers, self.architecture, self.vocabulary_size = layers, architecture, vocabulary_size

    def new_cache(self) -> LiveCache:
        return LiveCache(self.architecture.num_layers * self.architecture.num_heads, self.architecture.head_size)

    def read(self, context: Context, token_ids: Sequence[int]) -> LiveCache:
        cache = self.new_cache()
        cache.reserve(len(token_ids))
        for start in range(0, len(token_ids), MAX_TOKENS):
            self.forward([row_behind(context, cache, token_ids[start : start + MAX_TOKENS], 0)])
        return cache

    def forward(self, rows: Sequence[Row]) -> Floats:
        """One pass, which adds each row's tokens to its cache. Returns the logits that the rows want, end to end."""
        own = Pass(rows, self.architecture.num_heads)
        check_tokens(own.token_ids, self.vocabulary_size)
        logits = self.layers.run(own)
        if not self.layers.takes_rotations and own.num_attended != self.architecture.num_layers:
            raise ModelError("Not every layer of this model read the pack, so its answer cannot be trusted.")
        for row in rows:
            row.live.num_tokens += len(row.token_ids)
        return logits


def row_behind(context: Context, cache: LiveCache, token_ids: Sequence[int], num_logits: int) -> Row:
    """A row of a pass, whose tokens follow the context and those in the cache."""
    first, reads = context.num_tokens + cache.num_tokens, []

    def angles(frequencies: dict[str, list[float]], shift: int) -> Floats:
        """In float32, as transformers rounds them."""
        (own,) = frequencies.values()
        positions = np.arange(first - shift, first - shift + len(token_ids), dtype=np.float32)
        return np.outer(positions, np.array(own, np.float32))

    live = angles(context.frequencies, 0)
    for run in context.runs:
        turns, frequencies = None, run.rotations or context.frequencies
        if run.shift or frequencies != context.frequencies:
            turns = rotations(angles(frequencies, run.shift).astype(np.float64) - live)
        reads += [Read(each, run.gains, turns, run.log_weight, each is run.layers[-1]) for each in run.layers]
    return Row(token_ids, first, num_logits, rotations(live), reads, cache)


@dataclass
class _Ahead:
    """The tokens that were guessed for one turn and read ahead, each with the logits that follow it."""

    drafter: Drafter
    guesses: deque[tuple[int, Floats]] = field(default_factory=deque)
    read_with: Hashable = None
    """The turn's focus and weights when they were read."""


class ArrayRunner:
    """Each turn's `read` is the cache of all its live tokens. Prompts and answers share a forward pass.

    An answer's last token is read together with a draft of the next ones. Where the sampler then chooses the same
    token, its logits are there already. So a draft changes no answer, however that is sampled or constrained.
    """

    overflow_message = "The model overflowed. Rebuild the pack, or use other weights."

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._ahead = decoder, dict[Turn, _Ahead]()

    def forward(self, chunks: Sequence[Chunk]) -> list[tuple[list[Turn], Floats]]:
        logits = {turn: own for turn, _, _ in chunks if (own := self._guessed(turn)) is not None}
        if not logits:  # The other turns wait, so that all share the next pass.
            most = DRAFTED_TOKENS // max(1, sum(len(chunk.token_ids) for chunk in chunks)) - 1
            for group in _in_passes(chunks):
                logits |= self._read(group, most)
        return [(list(logits), np.stack(list(logits.values())))] if logits else []

    def cache_of(self, turn: Turn) -> LiveCache:
        return turn.read

    def drop(self, turns: Collection[Turn]) -> None:
        self._ahead = {turn: ahead for turn, ahead in self._ahead.items() if turn not in turns}

    def _guessed(self, turn: Turn) -> Floats | None:
        """The logits after the turn's last token, if that was guessed, and read with the same focus."""
        if (ahead := self._ahead.get(turn)) is None or not ahead.guesses:
            return None
        token, logits = ahead.guesses.popleft()
        if token == turn.answer[-1] and ahead.read_with == (turn.is_focused, turn.log_weights):
            turn.read.num_tokens += 1
            return logits
        ahead.guesses.clear()
        return None

    def _read(self, chunks: Sequence[Chunk], most_drafted: int) -> dict[Turn, Floats]:
        rows, drafts = [], [self._draft(chunk.turn, most_drafted) for chunk in chunks]
        for (turn, token_ids, wants_logits), draft in zip(chunks, drafts, strict=True):
            turn.read = turn.read or self._decoder.new_cache()
            context = turn.seen(turn.context)
            rows.append(row_behind(context, turn.read, [*token_ids, *draft], wants_logits + len(draft)))
        outputs, logits = iter(self._decoder.forward(rows)), {}
        for (turn, _, wants_logits), draft in zip(chunks, drafts, strict=True):
            if wants_logits:
                logits[turn] = next(outputs)
            if draft:
                turn.read.num_tokens -= len(draft)
                self._ahead[turn].guesses.extend(zip(draft, outputs, strict=False))
                self._ahead[turn].read_with = turn.is_focused, turn.log_weights
        return logits

    def _draft(self, turn: Turn, most: int) -> list[int]:
        if not turn.answer or most <= 0:
            return []
        if turn not in self._ahead:
            self._ahead[turn] = _Ahead(Drafter(turn))
        draft = self._ahead[turn].drafter.draft(min(most, turn.num_left - 1))
        return draft if max(draft, default=0) < self._decoder.vocabulary_size else []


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
