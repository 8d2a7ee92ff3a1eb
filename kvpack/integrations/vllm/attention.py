"""kvpack's attention back end, in each of vLLM's workers. It leaves requests without packs to the one that vLLM chose.

A request's own tokens stay in vLLM's blocks, so preemption and prefix caching work as ever. Its parts stay outside
them, in pages that all requests share. vLLM counts positions as if no document were there, so queries are rotated to
meet the slots, as they are for joined parts.

A pack stores only the tokens of its prefix. Those head each prompt, as a text without slots does, and their keys and
values are taken from the blocks when the turn first needs them.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.utils import extract_layer_index

from kvpack.attention.arrays import Pages
from kvpack.attention.slots import Slots, concatenate
from kvpack.engines.context import Context, Run
from kvpack.engines.transformers.placement import as_slots
from kvpack.engines.transformers.prefill import empty_context, paginate_layers
from kvpack.engines.transformers.step import BatchContexts, Rotation, Step
from kvpack.engines.vllm.protocol import Reading, Server, Source
from kvpack.format.slots import Integers
from kvpack.format.tensors import PartTensors

_PADDED_TOKENS = 128  # Rows of up to this many new tokens are padded to one length, and attended to together.


class Loaded(NamedTuple):
    tensors: PartTensors
    num_tokens: int
    bits: int


@dataclass
class Update:
    """What the scheduler tells the workers before a step. Parts are known by their keys, and requests by their ids."""

    server: Server | None = None
    loads: dict[str, Loaded] = field(default_factory=dict)
    evicted: set[str] = field(default_factory=set)
    readings: dict[str, tuple[Reading, list[str | None]]] = field(default_factory=dict)
    """The new requests, with the part of each source."""
    finished: list[str] = field(default_factory=list)
    blocks: dict[str, list[int]] = field(default_factory=dict)
    """All the blocks of each request that runs in this step."""


@dataclass
class _Held:
    """The pages of a part or a text. They are made a layer at a time, in the first pass that reads them."""

    stored: Loaded | None = None
    num_tokens: int = 0
    layers: list[Pages] = field(default_factory=list)
    slots: list[Slots] = field(default_factory=list)


class _Request(NamedTuple):
    sources: list[tuple[Source, _Held]]
    starts: list[int]
    """The positions from which its tokens attend otherwise: to a source's own tokens alone, or as a stage says."""
    contexts: list[Context]
    turn_start: int


class _Row(NamedTuple):
    """New tokens that follow each other, and have one context."""

    tokens: range
    """Their places in vLLM's batch."""
    positions: range
    """Those of all the live tokens that they attend to, which end with their own."""
    cells: Integers
    context: Context


class _Group(NamedTuple):
    """Rows that are attended to together."""

    step: Step
    tokens: Tensor  # [B, N], the places in vLLM's batch, padded on the left
    real: Tensor  # The indices among those that are no padding.
    places: Tensor  # tokens at those indices.


class _Pass(NamedTuple):
    """The packs' requests in one forward pass."""

    groups: list[_Group]
    tokens: Tensor
    cells: Tensor
    """Where those tokens' keys and values are written."""
    other_cells: Tensor | None
    """vLLM's own list of cells without those. None if no other request is in the batch."""
    turns: set[str]
    """The requests that have come to their turn, and so read their sources."""


class Backend:
    def __init__(self, config: Any) -> None:
        self._dtype, self._block_size = config.model_config.dtype, config.cache_config.block_size
        self._num_layers, self._num_attended = config.model_config.hf_text_config.num_hidden_layers, 0
        self._held: dict[str, _Held] = {}
        self._requests: dict[str, _Request] = {}
        self._blocks: dict[str, list[int]] = {}
        self._batches: dict[int, BatchContexts] = {}  # Their tables last for as long as the same rows run.
        self._pass: _Pass | None = None
        self._rotations: list[Rotation] = []
        self._all_heads = config.model_config.get_total_num_kv_heads()
        # A draft model's layers come after the model's own, or have another name. They see no pack.
        for name, layer in config.compilation_config.static_forward_context.items():
            if name.startswith("model.layers.") and (number := extract_layer_index(name)) < self._num_layers:
                impl, self._num_heads, self._num_query_heads = layer.impl, layer.num_kv_heads, layer.num_heads
                impl.forward = partial(self._attend, impl.forward, number)
                if hasattr(impl, "do_kv_cache_update"):
                    impl.do_kv_cache_update = partial(self._store_others, impl.do_kv_cache_update)

    def begin(self, update: Update) -> None:
        self._held |= {key: _Held(stored, stored.num_tokens) for key, stored in update.loads.items()}
        for name, (reading, keys) in update.readings.items():
            assert update.server is not None
            self._requests[name] = self._request(update.server, reading, keys)
        for key in update.evicted:
            del self._held[key]
        for name in update.finished:
            self._requests.pop(name, None)
            self._batches.clear()
        self._blocks, self._pass, self._num_attended = update.blocks, None, 0

    def end(self) -> None:
        is_whole = not self._blocks or self._num_attended == self._num_layers
        self._blocks, self._pass = {}, None
        if not is_whole:
            raise RuntimeError("vLLM has skipped kvpack's attention in some layer. Start it with --enforce-eager.")

    def _request(self, server: Server, reading: Reading, keys: list[str | None]) -> _Request:
        own = replace(server.architecture, num_heads=self._num_heads, num_query_heads=self._num_query_heads)
        if not self._rotations:
            (frequencies,) = server.model.frequencies.values()
            rotation = Rotation.of(torch.tensor(frequencies, dtype=torch.float64), own.head_size)
            self._rotations = [rotation] * own.num_layers
        turn_start, sources, runs = reading.stages[0].start, [], []
        for source, key in zip(reading.sources, keys, strict=True):
            held = self._held[key] if key else _Held()
            gains = np.zeros(length := source.end - source.start + held.num_tokens, np.float32)
            for start, end, gain in source.gains:
                gains[start:end] = gain
            run = Run(held.layers, shift=turn_start - length, rotations=self._rotations)
            runs.append(replace(run, gains=gains) if source.gains else run)
            sources.append((source, held))
        empty = empty_context(own, self._dtype)
        whole = replace(empty, runs=tuple(runs), rotations=self._rotations if runs else None)
        starts = sorted({source.start for source in reading.sources if source.start < source.end})
        contexts = [empty] * len(starts)
        for stage in reading.stages:
            starts.append(stage.start)
            contexts.append((whole if stage.is_focused else whole.unfocused()).reweighed(stage.log_weights))
        return _Request(sources, starts, contexts, turn_start)

    def _planned(self, layer: Any) -> _Pass | None:
        """None if no pack is read in this pass."""
        if self._pass is None and self._blocks:
            self._pass = self._plan(get_forward_context().slot_mapping[layer.layer_name])
        return self._pass

    def _plan(self, mapping: Tensor) -> _Pass:
        """Find the packs' requests in vLLM's batch. The cell that a token is written to tells its request and place."""
        cells, size, device = mapping.cpu().numpy(), self._block_size, mapping.device
        # Requests share a block only if its tokens attend alike in them, so any of them can stand for the others.
        owners = {block: (name, at) for name, own in self._blocks.items() for at, block in enumerate(own)}
        found = [
            (token, owner[0], owner[1] * size + cell % size)
            for token, cell in enumerate(cells.tolist())
            if (owner := owners.get(cell // size))
        ]
        by_length, turns = dict[int, list[_Row]](), set[str]()
        for (name, offset), same in groupby(found, lambda each: (each[1], each[0] - each[2])):
            positions = [position for *_, position in same]
            for row in self._rows(name, positions[0], positions[-1] + 1, offset):
                length = 1 if len(row.tokens) == 1 else max(len(row.tokens), _PADDED_TOKENS)
                by_length.setdefault(length, []).append(row)
            if positions[-1] >= self._requests[name].turn_start:
                turns.add(name)

        contexts = {length: [row.context for row in rows] for length, rows in by_length.items()}
        kept = {length: batch for length, batch in self._batches.items() if batch.contexts == contexts.get(length)}
        self._batches = {length: kept.get(length) or BatchContexts(own) for length, own in contexts.items()}
        groups = [_group(rows, self._batches[length], device) for length, rows in by_length.items()]
        ours = np.array([token for token, *_ in found], np.int64)
        tokens, own_cells = (torch.from_numpy(each).to(device) for each in (ours, cells[ours]))
        has_others = (cells >= 0).sum() > len(ours)
        return _Pass(groups, tokens, own_cells, mapping.index_fill(0, tokens, -1) if has_others else None, turns)

    def _rows(self, name: str, first: int, end: int, offset: int) -> Iterator[_Row]:
        """A request's new positions, cut where their context changes. In the batch they stand `offset` further on."""
        request = self._requests[name]
        for start, stop in pairwise([first, *sorted({each for each in request.starts if first < each < end}), end]):
            index = bisect_right(request.starts, start) - 1
            seen = range(min(request.starts[index], request.turn_start), stop)
            yield _Row(range(start + offset, stop + offset), seen, self._cells(name, seen), request.contexts[index])

    def _cells(self, name: str, positions: range) -> Integers:
        blocks, offsets = np.divmod(np.arange(positions.start, positions.stop), self._block_size)
        return np.array(self._blocks[name])[blocks] * self._block_size + offsets

    def _store_others(self, stock: Any, layer: Any, key: Tensor, value: Tensor, cache: Tensor, cells: Tensor) -> None:
        """vLLM's CPU kernel packs a block in a way of its own, so it must not write to the packs' requests."""
        if (own := self._planned(layer)) is None:
            stock(layer, key, value, cache, cells)
        elif own.other_cells is not None:
            stock(layer, key, value, cache, own.other_cells)

    def _attend(
        self, stock: Any, number: int, layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor,
        metadata: Any, output: Tensor, **scales: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """query and output [tokens, H × G, D], key and value [tokens, H, D], cache [blocks, H, block size, 2 D]."""
        own = self._planned(layer)
        if own is None or own.other_cells is not None:
            stock(layer, query, key, value, cache, metadata, output=output, **scales)
        if own is None:
            return output
        if cache.shape[1::2] != (key.shape[1], 2 * key.shape[2]) or any(each is not None for each in scales.values()):
            raise RuntimeError("kvpack cannot read this attention's cache. Choose FLASH_ATTN or TRITON_ATTN.")
        size = cache.shape[2]
        cache[own.cells // size, :, own.cells % size] = torch.cat([key, value], dim=2)[own.tokens]
        for name in own.turns:
            for source, held in self._requests[name].sources:
                if len(held.layers) == number:
                    cells = torch.from_numpy(self._cells(name, range(source.start, source.end))).to(cache.device)
                    self._add_layer(
                        held, source, *cache[cells // size, :, cells % size].transpose(0, 1).chunk(2, dim=2)
                    )
        options = {"scale": layer.impl.scale, "softcap": None, "sinks": None, "module": layer}
        for step, tokens, real, places in own.groups:
            attended = step.attend(number, query[tokens].transpose(1, 2), *cache.chunk(2, dim=3), **options)
            output.view(query.shape)[places] = attended.flatten(0, 1)[real]
        self._num_attended += 1
        return output

    def _add_layer(self, held: _Held, source: Source, keys: Tensor, values: Tensor) -> None:
        """keys and values [H, N, D] are those of the source's tokens, which move to the first positions."""
        slots, bits = Slots.exact(self._rotations[0].move(keys.float(), -source.start), values.float()), 16
        if (stored := held.stored) is not None:
            if not held.slots:  # With tensor parallelism, each worker has some of a layer's heads.
                world, rank = get_tensor_model_parallel_world_size(), get_tensor_model_parallel_rank()
                pieces = as_slots(stored.tensors.slots(keys.shape[2])).shifted(keys.shape[1]).split(self._num_heads)
                each_layer = self._all_heads // self._num_heads
                held.slots = pieces[rank * each_layer // world :: each_layer]
            slots, bits = concatenate(slots, held.slots[len(held.layers)].to(keys.device)), stored.bits
        per_head = sum(map(len, held.slots)) / self._num_layers / self._num_heads + keys.shape[1]
        held.layers += paginate_layers([slots], per_head, keys.dtype, keys.device, bits)
        if len(held.layers) == self._num_layers:
            held.stored, held.slots = None, []


def _group(rows: list[_Row], batch: BatchContexts, device: torch.device) -> _Group:
    num_new, num_live = max(len(row.tokens) for row in rows), max(len(row.positions) for row in rows)
    tokens, (cells, positions) = np.full((len(rows), num_new), -1), np.full((2, len(rows), num_live), -1)
    for number, row in enumerate(rows):
        tokens[number, -len(row.tokens) :] = row.tokens
        cells[number, -len(row.cells) :], positions[number, -len(row.cells) :] = row.cells, row.positions
    real = np.flatnonzero(tokens >= 0)
    own = [torch.from_numpy(each).to(device) for each in (positions, cells, tokens, real, tokens.ravel()[real])]
    return _Group(Step(batch, own[0], own[1] >= 0, num_new, own[1]), *own[2:])
