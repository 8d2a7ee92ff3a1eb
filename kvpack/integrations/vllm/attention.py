"""kvpack's attention back end, in each of vLLM's workers. It leaves requests without packs to the one that vLLM chose.

A request's own tokens stay in vLLM's blocks, so preemption and prefix caching work as ever. Its parts stay outside
them, in pages that all requests share. vLLM counts positions as if no document were there, so queries are rotated to
meet the slots, as they are for joined parts.

A pack stores only the tokens of its prefix. Those head each prompt, as a text without slots does, and their keys and
values are taken from the blocks when the turn first needs them.
"""

from bisect import bisect_right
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
    step: Step
    tokens: Tensor  # [B, N], the places in vLLM's batch, padded on the left
    real: Tensor  # The indices of those that are no padding, and then their places.
    places: Tensor


class Backend:
    def __init__(self, config: Any) -> None:
        self._config, self._block_size = config, config.cache_config.block_size
        self._held, self._requests, self._batches = (
            dict[str, _Held](),
            dict[str, _Request](),
            dict[int, BatchContexts](),
        )
        self._blocks: dict[str, list[int]] = {}
        self._num_layers, self._num_attended = config.model_config.hf_text_config.num_hidden_layers, 0
        self._groups: list[_Group] | None = None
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
        self._blocks, self._groups, self._num_attended = update.blocks, None, 0

    def end(self) -> None:
        is_whole = not self._blocks or self._num_attended == self._num_layers
        self._blocks, self._groups = {}, None
        if not is_whole:
            raise RuntimeError("vLLM has skipped kvpack's attention in some layer. Start it with --enforce-eager.")

    def _request(self, server: Server, reading: Reading, keys: list[str | None]) -> _Request:
        own = replace(server.architecture, num_heads=self._num_heads, num_query_heads=self._num_query_heads)
        ((frequencies,), turn_start) = server.model.frequencies.values(), reading.stages[0].start
        if not hasattr(self, "_rotation"):
            self._rotation = Rotation.of(torch.tensor(frequencies, dtype=torch.float64), own.head_size)
            self._all_heads = server.architecture.num_heads
        sources = [
            (source, self._held[key] if key else _Held()) for source, key in zip(reading.sources, keys, strict=True)
        ]
        rotations, runs = [self._rotation] * own.num_layers, []
        for source, held in sources:
            gains = np.zeros(length := source.end - source.start + held.num_tokens, np.float32)
            for start, end, gain in source.gains:
                gains[start:end] = gain
            runs.append(Run(held.layers, None, turn_start - length, rotations, gains=gains if source.gains else None))
        empty = empty_context(own, self._config.model_config.dtype)
        whole = replace(empty, runs=tuple(runs), rotations=rotations if runs else None)
        starts = sorted({source.start for source in reading.sources if source.start < source.end})
        stages = [
            (whole if each.is_focused else whole.unfocused()).reweighed(each.log_weights) for each in reading.stages
        ]
        return _Request(
            sources, starts + [each.start for each in reading.stages], [empty] * len(starts) + stages, turn_start
        )

    def _plan(self, layer: Any) -> list[_Group]:
        """Find the packs' requests in vLLM's batch. The cell that a token is written to tells its request and place."""
        if self._groups is not None:
            return self._groups
        mapping = get_forward_context().slot_mapping[layer.layer_name]
        cells, size, device = mapping.cpu().numpy(), self._block_size, mapping.device
        # Requests share a block only if its tokens attend alike in them, so any of them can stand for the others.
        owners = {block: (name, at) for name, own in self._blocks.items() for at, block in enumerate(own)}
        found = [
            (token, owner[0], owner[1] * size + cell % size)
            for token, cell in enumerate(cells.tolist())
            if (owner := owners.get(cell // size))
        ]
        rows, self._reading = [], set[str]()
        for (name, offset), same in groupby(found, lambda each: (each[1], each[0] - each[2])):
            request, positions = self._requests[name], [position for *_, position in same]
            first, end = positions[0], positions[-1] + 1
            for start, stop in pairwise([first, *sorted({each for each in request.starts if first < each < end}), end]):
                index = bisect_right(request.starts, start) - 1
                seen = range(min(request.starts[index], request.turn_start), stop)
                rows.append(
                    _Row(range(start + offset, stop + offset), seen, self._cells(name, seen), request.contexts[index])
                )
            if end > request.turn_start:
                self._reading.add(name)

        ours = np.array([token for token, *_ in found], np.int64)
        self._tokens, self._own_cells = (torch.from_numpy(each).to(device) for each in (ours, cells[ours]))
        self._other_cells, self._has_others = mapping.index_fill(0, self._tokens, -1), (cells >= 0).sum() > len(ours)
        by_length: dict[int, list[_Row]] = {}
        for row in rows:
            by_length.setdefault(1 if len(row.tokens) == 1 else max(len(row.tokens), _PADDED_TOKENS), []).append(row)
        contexts = {kind: [row.context for row in own] for kind, own in by_length.items()}
        kept = {kind: batch for kind, batch in self._batches.items() if batch.contexts == contexts.get(kind)}
        self._batches = {kind: kept.get(kind) or BatchContexts(own) for kind, own in contexts.items()}
        self._groups = [_group(own, self._batches[kind], device) for kind, own in by_length.items()]
        return self._groups

    def _cells(self, name: str, positions: range) -> Integers:
        blocks, offsets = np.divmod(np.arange(positions.start, positions.stop), self._block_size)
        return np.array(self._blocks[name])[blocks] * self._block_size + offsets

    def _store_others(self, stock: Any, layer: Any, key: Tensor, value: Tensor, cache: Tensor, cells: Tensor) -> None:
        """vLLM's CPU kernel packs a block in a way of its own, so it must not write to the packs' requests."""
        if self._blocks:
            self._plan(layer)
            if not self._has_others:
                return
            cells = self._other_cells
        stock(layer, key, value, cache, cells)

    def _attend(
        self, stock: Any, number: int, layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor,
        metadata: Any, output: Tensor, **scales: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """query and output [tokens, H × G, D], key and value [tokens, H, D], cache [blocks, H, block size, 2 D]."""
        groups = self._plan(layer) if self._blocks else []
        if not groups or self._has_others:
            stock(layer, query, key, value, cache, metadata, output=output, **scales)
        if not groups:
            return output
        if cache.shape[1::2] != (key.shape[1], 2 * key.shape[2]) or any(each is not None for each in scales.values()):
            raise RuntimeError("kvpack cannot read this attention's cache. Choose FLASH_ATTN or TRITON_ATTN.")
        size = cache.shape[2]
        cache[self._own_cells // size, :, self._own_cells % size] = torch.cat([key, value], dim=2)[self._tokens]
        for name in self._reading:
            for source, held in self._requests[name].sources:
                if len(held.layers) == number:
                    cells = torch.from_numpy(self._cells(name, range(source.start, source.end))).to(cache.device)
                    self._add_layer(
                        held, source, *cache[cells // size, :, cells % size].transpose(0, 1).chunk(2, dim=2)
                    )
        options = {"scale": layer.impl.scale, "softcap": None, "sinks": None, "module": layer}
        for step, tokens, real, places in groups:
            attended = step.attend(number, query[tokens].transpose(1, 2), *cache.chunk(2, dim=3), **options)
            output.view(query.shape)[places] = attended.flatten(0, 1)[real]
        self._num_attended += 1
        return output

    def _add_layer(self, held: _Held, source: Source, keys: Tensor, values: Tensor) -> None:
        """keys and values [H, N, D] are those of the source's tokens, which move to the first positions."""
        slots, bits = Slots.exact(self._rotation.move(keys.float(), -source.start), values.float()), 16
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
