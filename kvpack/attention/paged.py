"""One layer's attention in torch for a whole batch, whose rows may read different pages.

Every page is attended to on its own, all in one product. A table then lists, for each row and head, the pages that it
read, and their results are merged by their log-sum-exps. So the number of operations depends neither on the heads, nor
on the parts that are joined, nor on the batch. kvpack/attention/reference.py computes the same, a head at a time.

R is the most rows that read one page, and M the most sets of pages that one row reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvpack.attention.arrays import NEVER, PAGE_SLOTS, SMALL_PAGE_SLOTS, Array, Pages, Partial, page_layout
from kvpack.attention.attention import attend, takes_cpu_path
from kvpack.attention.slots import Slots
from kvpack.native.program import SHARPNESS

_SMALL_HEAD_SLOTS = 512


def page_size(slots_per_head: float, device: torch.device) -> int:
    """A CPU reads each pack on its own, so there a small pack can have smaller pages, which hold less padding."""
    return SMALL_PAGE_SLOTS if slots_per_head < _SMALL_HEAD_SLOTS and takes_cpu_path(device) else PAGE_SLOTS


def paginate(slots: Slots, size: int, dtype: torch.dtype) -> Pages:
    """Cut one layer's slots into pages of this size. Gradients flow back to the slots."""
    places, is_padding, pages_per_head = page_layout(slots.offsets.numpy(), size)
    device, shape, index = slots.keys.device, (*places.shape, slots.keys.shape[1]), torch.from_numpy(places).flatten()
    there = index.to(device)
    keys, values = (states.index_select(0, there).to(dtype).view(shape) for states in (slots.keys, slots.values))
    bias = slots.bias.index_select(0, there).view(shape[:2]).masked_fill(torch.from_numpy(is_padding).to(device), NEVER)
    origins = slots.origins.index_select(0, index).to(device, torch.int32).view(shape[:2])
    return Pages(keys, values, bias[:, None], origins[:, None], pages_per_head)


def in_8_bits(pages: Pages, dtype: torch.dtype) -> Pages:
    """Each page has its own range for each channel. The ranges are in this dtype, which the codes decode to."""
    codes, ranges = [], []
    for states in (pages.keys, pages.values):
        low = states.amin(dim=1, keepdim=True).to(dtype)
        step = ((states.amax(dim=1, keepdim=True) - low) / 255).to(dtype)
        codes.append((states - low).div_(step.float().clamp(min=1e-30)).round_().clamp_(0, 255).to(torch.uint8))
        ranges += [low, step]
    return replace(pages, keys=codes[0], values=codes[1], ranges=torch.cat(ranges, dim=1))


def move(pages: Pages, device: torch.device) -> None:
    # The keys move last, so a thread that finds them in place finds everything in place.
    if pages.keys.device != device:
        pages.values, pages.bias, pages.origins = (
            each.to(device) for each in (pages.values, pages.bias, pages.origins)
        )
        pages.ranges = None if pages.ranges is None else pages.ranges.to(device)
        pages.keys = pages.keys.to(device)


class Read(NamedTuple):
    """Pages that one row reads."""

    pages: Pages
    log_weight: float | None = None
    """The log of their share among the row's joined parts. Without one, their mass simply adds to all the rest."""
    gains: Array = None
    """What this row adds to each slot's logit, looked up by the slot's origin [positions]."""


@dataclass(frozen=True)
class Product:
    """The pages that are attended to in one product."""

    members: list[Pages]
    queries: Tensor  # [pages × R], which of the batch's heads each page is read by
    bias: Tensor  # [pages, 1, W], or [pages, R, W] where readers have gains of their own
    ranges: tuple[Tensor, ...]  # Four of [pages, 1, D], where the pages are in 8 bits.

    def states(self) -> tuple[Tensor, Tensor]:
        """Keys and values. Codes are decoded for this one use."""
        keys, values = self.joined("keys"), self.joined("values")
        if not self.ranges:
            return keys, values
        return self.ranges[0].addcmul(keys, self.ranges[1]), self.ranges[2].addcmul(values, self.ranges[3])

    def joined(self, name: str) -> Tensor:
        """One field of all members. They are copied together anew each time, so that slots stay in memory once."""
        tensors = [getattr(pages, name) for pages in self.members]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class PagedAttention:
    """One layer's attention over the pages of a batch. It is made once, and used at every step."""

    @torch.inference_mode(False)  # It may outlive the caller's mode, and meet a pass that records gradients.
    def __init__(self, rows: Sequence[Sequence[Read]], num_heads: int, device: torch.device, has_own_queries: bool):
        """rows has what each row reads. With has_own_queries, a row brings other queries for each of its reads."""
        width = max(map(len, rows))
        readers: dict[Pages, list[tuple[int, int]]] = {}
        for row, reads in enumerate(rows):
            for number, read in enumerate(reads):
                if len(read.pages.keys):
                    move(read.pages, device)
                    readers.setdefault(read.pages, []).append((row, number))
        # On a CPU, copying packs together costs more than a product for each.
        groups: dict[object, list[Pages]] = {}
        for pages in readers:
            kind = pages if takes_cpu_path(device) else (pages.keys.shape[1], pages.keys.dtype)
            groups.setdefault(kind, []).append(pages)

        most_pages = max((pages.pages_per_head.max() for pages in readers), default=1)
        table, steps = np.full((len(rows), num_heads, width + 1, most_pages), -1), np.arange(most_pages)
        self.products, num_results = [], 0
        for group in groups.values():
            num_readers, queries = max(len(readers[pages]) for pages in group), []
            for pages in group:
                counts, (own_rows, numbers) = pages.pages_per_head, np.array(readers[pages]).T
                sources = np.resize(own_rows * width + numbers if has_own_queries else own_rows, num_readers)
                queries.append(sources * num_heads + np.repeat(np.arange(num_heads), counts)[:, None])
                results = num_results + ((counts.cumsum() - counts)[:, None] + steps) * num_readers
                results = results + np.arange(len(own_rows))[:, None, None]
                table[own_rows, :, numbers] = np.where(steps < counts[:, None], results, -1)
                num_results += len(pages.keys) * num_readers
            index = torch.from_numpy(np.concatenate(queries).ravel()).to(device)
            gains = [[rows[row][number].gains for row, number in readers[pages]] for pages in group]
            self.products.append(Product(group, index, _biases(group, gains, num_readers), _ranges(group)))

        # The live tokens' results follow those of the pages. The table is padded with one more, which has no mass.
        table[:, :, width, 0] = num_results + np.arange(len(rows) * num_heads).reshape(len(rows), num_heads)
        table[table < 0] = padding = num_results + len(rows) * num_heads
        table = table.reshape(len(rows) * num_heads, -1)
        weights = [[*(read.log_weight for read in reads), *[None] * (width + 1 - len(reads))] for reads in rows]
        is_joined = any(read.log_weight is not None for reads in rows for read in reads)
        self.num_heads, self.log_weights = num_heads, np.array(weights, dtype=np.float32) if is_joined else None
        """Each read's log weight [B, M + 1], with NaN for what is not joined."""
        self._blend = None if self.log_weights is None else _Blend.of(self.log_weights, device)
        if self._blend is None:
            table = np.sort(table)[:, : (table < padding).sum(axis=1).max()]
        self.table = torch.from_numpy(table).to(device)
        self._merge_table: _MergeTable | None = None
        self.num_logits = sum(len(each.queries) * each.bias.shape[2] for each in self.products)
        """The logits that are computed for each query of a head, over the whole batch."""

    def attend(
        self,
        q: Tensor,
        live: Partial,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        first_seen: Tensor | None = None,
        is_decoding: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Attend to the pages, and merge that with the attention over the live tokens [B × H, Q, ...].

        q is [B × H, Q, D], or with own queries [B × M × H, Q, D]. In a sliding layer, first_seen [..., Q] has the
        earliest origin that each query can see. Returns the output [B × H, Q, D], and logits [B × H, Q, ...] whose
        log-sum-exp is that of the whole attention.
        """
        _, num_queries, head_size = q.shape
        outputs, lses = [], []
        for product in self.products:
            num_pages, bias = len(product.bias), product.bias
            if bias.shape[1] > 1:
                bias = bias[:, :, None].expand(-1, -1, num_queries, -1).flatten(1, 2)
            if first_seen is not None:
                first = first_seen.index_select(0, product.queries).view(num_pages, -1, 1)
                bias = torch.where(product.joined("origins") < first, NEVER, bias)
            own = q.index_select(0, product.queries).view(num_pages, -1, head_size)
            output, lse = attend(own, *product.states(), bias, softcap, scale)
            outputs.append(output.reshape(-1, head_size))
            lses.append(lse.reshape(-1))
        merging = self._merge_table
        if merging is None or merging.num_queries != num_queries:
            merging = _MergeTable.of(self.table, num_queries, head_size)
        if is_decoding:  # The next step needs the same table. That of a whole question is large, and is needed once.
            self._merge_table = merging
        places = merging.results.view(-1)  # torch 2.13 has no Tensor.take for MPS.
        logits = (
            torch.cat([*lses, live.lse.reshape(-1), merging.no_mass]).index_select(0, places).view_as(merging.results)
        )
        if self._blend is not None:
            logits = self._blend.apply(logits)
        results = torch.cat([*outputs, live.output.reshape(-1, head_size), merging.no_output])
        # A weighted sum of rows, which unlike index_add is repeatable on CUDA.
        weights = logits.softmax(dim=-1).view(-1)
        output = torch.embedding_bag(results, places, merging.starts, per_sample_weights=weights)[0]
        return output.view(-1, num_queries, head_size), logits


def _ranges(group: list[Pages]) -> tuple[Tensor, ...]:
    own = [pages.ranges for pages in group if pages.ranges is not None]
    return (own[0] if len(own) == 1 else torch.cat(own)).split(1, dim=1) if own else ()


def _biases(group: list[Pages], gains: list[list[Array]], num_readers: int) -> Tensor:
    """The bias of a product's pages. gains has those of each reader, for each member of the group."""
    if all(own is None for each in gains for own in each):
        return torch.cat([pages.bias for pages in group])
    if all(own is each[0] for each in gains for own in each):  # Beams and probes share their question's gains.
        gains, num_readers = [each[:1] for each in gains], 1
    biases = []
    for pages, each in zip(group, gains, strict=True):
        table = torch.zeros(num_readers, max((len(own) for own in each if own is not None), default=0))
        for reader, own in enumerate(each):
            if own is not None:
                table[reader] = torch.as_tensor(own)
        if table.numel():
            biases.append(pages.bias + table.to(pages.bias.device)[:, pages.origins[:, 0]].transpose(0, 1))
        else:
            biases.append(pages.bias.expand(-1, num_readers, -1))
    return torch.cat(biases).contiguous()


class _MergeTable(NamedTuple):
    """The table of the results that each row and head merges, written out for each query as embedding_bag takes it."""

    num_queries: int
    results: Tensor  # [B × H, Q, E], the results that each query merges
    starts: Tensor  # [B × H × Q]
    no_mass: Tensor  # [Q]
    no_output: Tensor  # [Q, D]

    @classmethod
    @torch.inference_mode(False)
    def of(cls, table: Tensor, num_queries: int, head_size: int) -> "_MergeTable":
        device = table.device
        results = torch.arange(num_queries, device=device)[:, None].add(table[:, None], alpha=num_queries)
        starts = torch.arange(0, results.numel(), table.shape[1], device=device)
        no_mass = torch.full((num_queries,), NEVER, device=device)
        return cls(
            num_queries, results.contiguous(), starts, no_mass, torch.zeros(num_queries, head_size, device=device)
        )


class _Blend(NamedTuple):
    """Turns the sum of joined parts' masses into their power mean. Each tensor is [B, 1, M + 1, 1]."""

    is_joined: Tensor
    log_weights: Tensor
    """The parts' log weights, with NEVER for what is not joined."""
    finite_log_weights: Tensor
    """The same, with 0 for what is not joined."""

    @classmethod
    def of(cls, log_weights: NDArray[np.float32], device: torch.device) -> "_Blend":
        weights = log_weights[:, None, :, None]
        arrays = np.stack([~np.isnan(weights), np.nan_to_num(weights, nan=NEVER), np.nan_to_num(weights)])
        return cls(*torch.from_numpy(arrays).to(device))

    def apply(self, logits: Tensor) -> Tensor:
        """With a part's mass m and weight a, its pages are scaled by a m³ / (Σ a m⁴)^(3/4), for a sharpness of 4."""
        by_part = logits.view(
            len(self.is_joined), -1, self.is_joined.shape[2], logits.shape[2] // self.is_joined.shape[2]
        )
        masses = by_part.logsumexp(dim=3, keepdim=True)
        total = self.log_weights.add(masses, alpha=SHARPNESS).logsumexp(dim=2, keepdim=True)
        scaled = masses.add(total, alpha=-1 / SHARPNESS)
        factors = torch.addcmul(self.finite_log_weights, self.is_joined, scaled, value=SHARPNESS - 1)
        return (by_part + factors).view_as(logits)
