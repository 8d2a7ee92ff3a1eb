"""Attend on a GPU with two launches for each layer, which copy no slots and read nothing back.

The kernel is compiled on first use, and checked against torch. Without Triton, or if it differs, torch does the work.
"""

import functools
import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kvpack.attention.arrays import NEVER, SMALL_PAGE_SLOTS, Array, Pages, Partial
from kvpack.attention.attention import attend, rotate, takes_fused_path
from kvpack.attention.paged import PagedAttention, Read, in_8_bits, move, paginate
from kvpack.attention.slots import Slots

_MOST_SPLITS = 32  # A head's slots are shared out among up to this many programs, so that a small batch fills a GPU.
_PROGRAMS_PER_CORE = 4
# The queries of one program, and the slots that it takes at once. Larger tiles spill, as benchmarks/kernel.py shows.
_LOW_TILE, _HIGH_TILE, _TILE_SLOTS = 16, 64, 32
_TOLERANCE = 0.03  # The error allowed in the check, as a share of the output. bfloat16 alone takes a fifth of that.

_log = logging.getLogger(__name__)


class Run(Protocol):
    """A `Read` of all layers at once."""

    @property
    def layers(self) -> Sequence[Pages]: ...
    @property
    def log_weight(self) -> float | None: ...
    @property
    def gains(self) -> Array: ...


class Turns(NamedTuple):
    """How queries rotate to meet each run: cos and sin [B, M, 1, G × N, D], and each dimension's partner [D]."""

    cos: Tensor
    sin: Tensor
    partners: Tensor


class FusedAttention:
    """Does what the paged attention does, for all layers and with the live tokens. It has no window, cap or gradient.

    Its tables last until a row joins or leaves. Rows that read the same pages share tiles, and so load them once.
    """

    @torch.inference_mode(False)
    def __init__(self, rows: Sequence[Sequence[Run]], device: torch.device) -> None:
        self._device, self._num_runs = device, 1 + max(map(len, rows))
        runs = [(row, number, run) for row, own in enumerate(rows) for number, run in enumerate(own, 1)]
        gains = {id(run.gains): np.asarray(run.gains, np.float32) for *_, run in runs if run.gains is not None}
        self._gains = torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *gains.values()])).to(device)
        starts = dict(zip(gains, np.cumsum([0, *map(len, gains.values())]).tolist(), strict=False))

        log_weights = np.full((len(rows), self._num_runs), math.nan, np.float32)
        readers: dict[int, list[tuple[int, ...]]] = {}
        for row, number, run in runs:
            log_weights[row, number] = math.nan if run.log_weight is None else run.log_weight
            address = self._gains.data_ptr() + 4 * starts.get(id(run.gains), 0)
            readers.setdefault(id(run.layers), []).append((row, number, address, len(gains.get(id(run.gains), ()))))
        self._sources = list({id(run.layers): run.layers for *_, run in runs}.values())
        self._num_readers = [*map(len, readers.values()), *[1] * len(rows)]
        live: list[tuple[int, ...]] = [(row, 0, 0, 0) for row in range(len(rows))]
        self._readers = torch.tensor([each for own in (*readers.values(), live) for each in own], device=device)
        self._counts = torch.tensor([1 + len(own) for own in rows], device=device)
        self._log_weights = torch.from_numpy(log_weights).to(device)
        self._tiles: dict[int, tuple[Tensor, int, int]] = {}
        self._addresses: dict[int, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, cells: Tensor, scale: float, turns: Turns | None
    ) -> Partial:
        """query [B, H × G, N, D] -> the output [B, N, H × G, D] in its dtype, and the log-sum-exp [B, N, H × G].

        The live keys and values are in blocks [blocks, H, W, D]. cells [B, T] numbers each row's places in those, block
        by block, with -1 for padding. The new tokens are the last.
        """
        if not (keys.stride() == values.stride() and keys.stride(3) == query.stride(3) == 1):
            query, keys, values = query.contiguous(), keys.contiguous(), values.contiguous()
        (batch_size, num_query_heads, num_new, size), num_heads = query.shape, keys.shape[1]
        group, shape = num_query_heads // num_heads, (batch_size, num_new, num_query_heads)
        tiles, height, num_splits = self._tiles_for(num_new * group, num_heads, _tile_limit(size, query.dtype))
        # One allocation holds each program's output, then its log-sum-exp, and then those of the whole.
        count = math.prod(shape) * self._num_runs * num_splits
        scratch = query.new_empty(count * (size + 1) + math.prod(shape), dtype=torch.float32)
        outputs, lses, lse = scratch.split([count * size, count, math.prod(shape)])
        output, sizes = query.new_empty((*shape, size)), {"size": size, "padded": _padded(size)}
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            launch(
                "attend",
                (len(tiles), num_heads, num_splits),
                *(query, *query.stride()[:3], keys, values, *keys.stride()[:3], cells, cells.shape[1], keys.shape[2]),
                *(tiles, self._readers, self._addresses_in(layer), *(turns or (outputs, outputs, tiles))),
                *(int(turns is not None), outputs, lses, num_new, self._num_runs, scale),
                **sizes | {"group": group, "height": height, "width": _TILE_SLOTS, "num_warps": max(4, height // 8)},
            )
            launch(
                "merge",
                (-(-len(lse) * num_splits // _MOST_SPLITS),),
                *(outputs, lses, self._counts, self._log_weights, output, lse, len(lse), len(lse) // batch_size),
                self._num_runs,
                **sizes | {"height": _MOST_SPLITS // num_splits, "num_splits": num_splits},
            )
        return Partial(output, lse.view(shape))

    @torch.inference_mode(False)
    def _tiles_for(self, num_queries: int, num_heads: int, limit: int) -> tuple[Tensor, int, int]:
        """Each tile's source, or -1 for live tokens, and its first and end query. Also their height, and the splits."""
        if num_queries not in self._tiles:
            ends = np.cumsum([0, *self._num_readers]) * num_queries
            height = _LOW_TILE if np.diff(ends).max() <= 2 * _LOW_TILE else limit
            tiles = [
                (source if source < len(self._sources) else -1, first, min(first + height, end))
                for source, (start, end) in enumerate(zip(ends.tolist(), ends[1:].tolist(), strict=False))
                for first in range(start, end, height)
            ]
            is_gpu, num_large = self._device.type == "cuda", sum(source >= 0 for source, *_ in tiles) or len(tiles)
            cores = torch.cuda.get_device_properties(self._device).multi_processor_count if is_gpu else 2
            wanted = max(_PROGRAMS_PER_CORE * cores // (num_large * num_heads), 1)
            num_splits = min(1 << wanted.bit_length() - 1, _MOST_SPLITS)
            self._tiles[num_queries] = torch.tensor(tiles, device=self._device), height, num_splits
        return self._tiles[num_queries]

    @torch.inference_mode(False)
    def _addresses_in(self, layer: int) -> Tensor:
        """For each source: the addresses of its five tensors, its page size, and the slot at which each head starts."""
        if layer not in self._addresses:
            rows = []
            for pages in (layers[layer] for layers in self._sources):
                move(pages, self._device)
                tensors, size = (pages.keys, pages.values, pages.bias, pages.origins, pages.ranges), pages.keys.shape[1]
                assert size % _TILE_SLOTS == 0 and all(each is None or each.is_contiguous() for each in tensors)
                addresses = [0 if each is None else each.data_ptr() for each in tensors]
                rows.append([*addresses, size, 0, *(size * pages.pages_per_head.cumsum()).tolist()])
            self._addresses[layer] = torch.tensor(rows or [[0]], device=self._device)
        return self._addresses[layer]


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _tile_limit(size: int, dtype: torch.dtype) -> int:
    """The most queries of one program. They must fit a core's registers."""
    return min(_HIGH_TILE, max(_LOW_TILE, 16384 // (_padded(size) * dtype.itemsize)))


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
    from kvpack.attention import kernel

    getattr(kernel, name)[grid](*arguments, **constants)


def is_available(device: torch.device, dtype: torch.dtype, group: int, head_size: int) -> bool:
    return takes_fused_path(device) and _passes_check(device, dtype, group, head_size)


@functools.cache
def _passes_check(device: torch.device, dtype: torch.dtype, group: int, head_size: int) -> bool:
    try:
        errors = [_error(device, dtype, group, head_size, num_new) for num_new in (1, 1 + 2 * _LOW_TILE // group)]
        if all(error <= _TOLERANCE for error in errors):
            return True
        cause = f"it is {max(errors):.0%} off torch's result"
    except Exception as error:  # Triton can be missing, lack a C compiler, or fail on this GPU, each in its own way.
        cause = repr(error)
    _log.warning("kvpack's GPU kernel is not used, so answers are slower: %s", cause)
    return False


class PlainRun(NamedTuple):
    layers: Sequence[Pages]
    log_weight: float | None = None
    gains: Array = None


@torch.no_grad()
def _error(device: torch.device, dtype: torch.dtype, group: int, size: int, num_new: int) -> float:
    """The largest relative error of a query, on random slots that are ragged, coded, focused, joined and rotated."""
    generator, num_live = torch.Generator().manual_seed(0), num_new + 2

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    slots = Slots(noise(90, size), noise(90, size), noise(90).float(), torch.arange(90), torch.tensor([0, 70, 90]))
    plain = paginate(slots, SMALL_PAGE_SLOTS, dtype)
    coded = in_8_bits(paginate(slots.where(slots.origins % 2 == 0), SMALL_PAGE_SLOTS, dtype), dtype)
    reads = [Read(plain, -1.0, noise(90).float().cpu()), Read(coded, -2.0)]
    query, (keys, values), angles = noise(1, 2 * group, num_new, size), noise(2, 1, 2, num_live, size), noise(2, size)
    angles = angles.float()[None, :, None, None].expand(-1, -1, 1, group * num_new, -1).contiguous()
    turns, q = Turns(angles.cos(), angles.sin(), torch.arange(size, device=device).flip(0)), query.view(2, -1, size)

    mask = torch.full((num_new, num_live), NEVER, device=device).triu(3).repeat(2, group, 1)
    live = attend(q, keys[0], values[0], mask, scale=size**-0.5)
    paged = PagedAttention([reads], 2, device, has_own_queries=True)
    expected = paged.attend(rotate(q[None, None], *turns).flatten(0, 2).to(dtype), live, scale=size**-0.5)[0]
    fused = FusedAttention([[PlainRun([each.pages], *each[1:]) for each in reads]], device)
    cells = torch.arange(num_live, device=device)[None]
    actual = fused.attend(0, query, keys, values, cells, size**-0.5, turns).output.transpose(1, 2).reshape_as(expected)
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
