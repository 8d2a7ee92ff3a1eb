"""What kernels/paged.py computes, in the few operations that NumPy and MLX both have. xp is one of those two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvpack.engines.guests.layers import Array
from kvpack.format.slots import Integers, SlotArrays

PAGE_SLOTS = 64
NEVER = -1e30
_LOWEST_LOGIT = -60.0  # Below that, the exponential is a denormal number, which slows many CPUs tenfold.
SHARPNESS = 4.0  # As in kernels/paged.py.


class Partial(NamedTuple):
    """Attention over some of the keys: the output [H, Q, D], and the log-sum-exp of the logits [H, Q, 1]."""

    output: Array
    lse: Array


@dataclass(frozen=True, eq=False)
class Pages:
    """One layer's slots. Each page belongs to one head, and each head has a page at least."""

    keys: Array  # [pages, D, W]
    values: Array  # [pages, W, D]
    bias: Array  # [pages, 1, W], NEVER for padding
    origins: Integers  # [pages, 1, W]
    heads: Array  # [pages]
    owners: Array  # [H, pages], 1 where the page is the head's and otherwise 0
    gains: Array | None = None  # [pages, 1, W], what a question in focus adds to the logits

    @classmethod
    def of(cls, xp: Any, slots: SlotArrays, offsets: Integers) -> "Pages":
        """offsets [H + 1] are those of the layer's heads. The slots are not empty."""
        counts = np.maximum(-(-np.diff(offsets) // PAGE_SLOTS), 1)
        heads = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(heads)) - (counts.cumsum() - counts)[heads]
        places = (offsets[heads] + PAGE_SLOTS * numbers)[:, None] + np.arange(PAGE_SLOTS)
        index = np.minimum(places, len(slots.bias) - 1)
        bias = np.where(places < offsets[heads + 1, None], slots.bias[index], np.float32(NEVER))
        keys, values = np.ascontiguousarray(slots.keys[index].swapaxes(1, 2)), slots.values[index]
        owners = (np.arange(len(counts))[:, None] == heads).astype(np.float32)
        return cls(
            xp.asarray(keys),
            xp.asarray(values),
            xp.asarray(bias[:, None]),
            slots.origins[index][:, None],
            xp.asarray(heads),
            xp.asarray(owners),
        )


def attend_to_pages(xp: Any, q: Array, pages: Pages) -> Partial:
    """q [H, Q, D]."""
    logits = q[pages.heads] @ pages.keys + pages.bias
    logits = logits if pages.gains is None else logits + pages.gains
    peaks = xp.where(pages.owners[:, :, None] > 0, logits.max(axis=2), NEVER).max(axis=1)[:, :, None]
    weights = xp.exp(xp.maximum(logits - peaks[pages.heads], _LOWEST_LOGIT))
    totals = (pages.owners @ weights.sum(axis=2))[:, :, None]
    outputs = (pages.owners @ (weights @ pages.values).reshape(len(weights), -1)).reshape(q.shape)
    return Partial(outputs / totals, peaks + xp.log(totals))


def attend_causally(xp: Any, q: Array, keys: Array, values: Array, num_new: int) -> Partial:
    """q [H, G × N, D] are those of the last N of keys and values [H, T, D]."""
    logits = q @ keys.swapaxes(1, 2)
    if num_new > 1:
        places = xp.arange(keys.shape[1])
        logits = logits + xp.tile(
            (places > places[-num_new:, None]).astype(q.dtype) * NEVER, (q.shape[1] // num_new, 1)
        )
    peaks = logits.max(axis=2, keepdims=True)
    weights = xp.exp(xp.maximum(logits - peaks, _LOWEST_LOGIT))
    totals = weights.sum(axis=2, keepdims=True)
    return Partial(weights @ values / totals, peaks + xp.log(totals))


def merge(xp: Any, partials: Sequence[Partial]) -> Partial:
    """Attention over the keys of all."""
    output, lse = partials[0]
    for other in partials[1:]:
        lse = xp.logaddexp(lse, other.lse)
        output = output + xp.exp(other.lse - lse) * (other.output - output)
    return Partial(output, lse)


def blend(xp: Any, parts: Sequence[Partial], log_weights: Sequence[float]) -> Partial:
    """Joined parts have the weighted power mean of their masses. docs/method.md gives the reasons."""
    sharpened = [Partial(each.output, SHARPNESS * each.lse + own) for each, own in zip(parts, log_weights, strict=True)]
    output, lse = merge(xp, sharpened)
    return Partial(output, lse / SHARPNESS)


def turned(xp: Any, x: Array, frequencies: Sequence[float], num_positions: int) -> Array:
    """x [..., D] as it would be so many positions later."""
    angles = num_positions * np.asarray(frequencies, np.float64)
    cos, sin = (xp.asarray(each.astype(np.float32)) for each in (np.cos(angles), np.sin(angles)))
    first, second = x[..., : len(angles)], x[..., len(angles) :]
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
