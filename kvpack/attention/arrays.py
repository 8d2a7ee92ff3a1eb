"""The pages that all engines keep slots in, and attention over them for NumPy and MLX. This needs no torch.

Heads hold very different numbers of slots, so padding them all to the longest would waste most of the work. Each head
is cut into pages of W slots instead, and all pages are read in one product. xp is numpy or mlx.core.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = Any
"""A torch tensor, or an array of NumPy or MLX."""

# Stands for the log of zero. Unlike -inf it survives subtraction, so a query that sees no key yields no NaN.
NEVER = -1e30
# Joined parts have the weighted power mean of their masses, with this power. docs/method.md gives the reasons.
SHARPNESS = 4.0
PAGE_SLOTS, SMALL_PAGE_SLOTS = 128, 64
_LOWEST_LOGIT = -60.0  # Below that, the exponential is a denormal number, which slows many CPUs tenfold.


class Partial(NamedTuple):
    """Attention over some of the keys: output [..., Q, D] and the log-sum-exp of the logits [..., Q], in float32."""

    output: Array
    lse: Array


@dataclass(eq=False)
class Pages:
    """One layer's slots. Each page belongs to one head, and a head's pages stand together."""

    keys: Array  # [pages, W, D]
    values: Array  # [pages, W, D]
    bias: Array  # [pages, 1, W], NEVER for padding
    origins: Array  # [pages, 1, W]
    pages_per_head: NDArray[np.int64]  # [H]
    ranges: Array = None
    """[pages, 4, D], where keys and values are 8-bit codes: the keys' lows and steps, and then the values'."""


def page_layout(
    offsets: NDArray[np.int64], size: int, min_pages: int = 0
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int64]]:
    """The heads' offsets [H + 1] -> the slot at each place [pages, W], whether it is padding, and each head's pages."""
    pages_per_head = np.maximum(-(-np.diff(offsets) // size), min_pages)
    heads = np.repeat(np.arange(len(pages_per_head)), pages_per_head)
    numbers = np.arange(len(heads)) - (pages_per_head.cumsum() - pages_per_head)[heads]
    places, last = (offsets[heads] + size * numbers)[:, None] + np.arange(size), offsets[heads + 1, None] - 1
    return np.minimum(places, last), places > last, pages_per_head  # Padding repeats the head's last slot.


@dataclass(eq=False, kw_only=True)
class ArrayPages(Pages):
    """NumPy and MLX have no fast sum over uneven groups, so a head's pages are summed by a product with a matrix."""

    heads: Array  # [pages]
    owners: Array  # [H, pages], 1 where the page is the head's and otherwise 0

    @classmethod
    def of(cls, xp: Any, slots: Any, offsets: NDArray[np.int64]) -> "ArrayPages":
        """slots is a SlotArrays that is not empty, and offsets [H + 1] are those of one layer's heads in it."""
        index, is_padding, pages_per_head = page_layout(offsets, SMALL_PAGE_SLOTS, min_pages=1)
        keys = np.ascontiguousarray(slots.keys[index].swapaxes(1, 2)).swapaxes(1, 2)  # NumPy is faster on this order.
        bias = np.where(is_padding, np.float32(NEVER), slots.bias[index])
        owners = np.eye(len(pages_per_head), dtype=np.float32).repeat(pages_per_head, axis=1)
        return cls(
            keys=xp.asarray(keys),
            values=xp.asarray(slots.values[index]),
            bias=xp.asarray(bias[:, None]),
            origins=slots.origins[index][:, None],
            pages_per_head=pages_per_head,
            heads=xp.asarray(owners.argmax(axis=0)),
            owners=xp.asarray(owners),
        )


def attend_to_pages(xp: Any, q: Array, pages: ArrayPages) -> Partial:
    """q [H, Q, D]."""
    logits = q[pages.heads] @ pages.keys.swapaxes(1, 2) + pages.bias
    peaks = xp.where(pages.owners[:, :, None] > 0, logits.max(axis=2), NEVER).max(axis=1)
    weights = xp.exp(xp.maximum(logits - peaks[pages.heads][:, :, None], _LOWEST_LOGIT))
    totals = pages.owners @ weights.sum(axis=2)
    outputs = (pages.owners @ (weights @ pages.values).reshape(len(weights), -1)).reshape(q.shape)
    return Partial(outputs / totals[:, :, None], peaks + xp.log(totals))


def attend_causally(xp: Any, q: Array, keys: Array, values: Array, num_new: int) -> Partial:
    """q [H, G × N, D] are the queries of the last N tokens of keys and values [H, T, D]."""
    logits = q @ keys.swapaxes(1, 2)
    if num_new > 1:
        places = xp.arange(keys.shape[1])
        mask = (places > places[-num_new:, None]).astype(q.dtype) * NEVER
        logits = logits + xp.tile(mask, (q.shape[1] // num_new, 1))
    peaks = logits.max(axis=2)
    weights = xp.exp(xp.maximum(logits - peaks[:, :, None], _LOWEST_LOGIT))
    totals = weights.sum(axis=2)
    return Partial(weights @ values / totals[:, :, None], peaks + xp.log(totals))


def merge_all(xp: Any, partials: Sequence[Partial]) -> Partial:
    """Attention over the keys of all."""
    output, lse = partials[0]
    for other in partials[1:]:
        lse = xp.logaddexp(lse, other.lse)
        output = output + xp.exp(other.lse - lse)[:, :, None] * (other.output - output)
    return Partial(output, lse)


def merge_joined(xp: Any, parts: Sequence[tuple[Partial, float]]) -> Partial:
    """Attention over joined parts, each with its log weight. Their mass is the weighted power mean of the parts'."""
    output, lse = merge_all(xp, [Partial(part.output, SHARPNESS * part.lse + weight) for part, weight in parts])
    return Partial(output, lse / SHARPNESS)


def rotated(xp: Any, x: Array, frequencies: Sequence[float], num_positions: int) -> Array:
    """Queries or keys x [..., D], as they would be so many positions later."""
    angles = num_positions * np.asarray(frequencies, np.float64)
    cos, sin = (xp.asarray(each.astype(np.float32)) for each in (np.cos(angles), np.sin(angles)))
    first, second = x[..., : len(angles)], x[..., len(angles) :]
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
