"""The pages that the transformers engine keeps slots in, and what else attention shares. This needs no torch.

Heads hold very different numbers of slots, so padding them all to the longest would waste most of the work. Each head
is cut into pages of W slots instead, and all pages are read in one product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = Any
"""A torch tensor, or a NumPy array."""

# Stands for the log of zero. Unlike -inf it survives subtraction, so a query that sees no key yields no NaN.
NEVER = -1e30
PAGE_SLOTS, SMALL_PAGE_SLOTS = 128, 64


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
    offsets: NDArray[np.int64], size: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int64]]:
    """The heads' offsets [H + 1] -> the slot at each place [pages, W], whether it is padding, and each head's pages."""
    pages_per_head = -(-np.diff(offsets) // size)
    heads = np.repeat(np.arange(len(pages_per_head)), pages_per_head)
    numbers = np.arange(len(heads)) - (pages_per_head.cumsum() - pages_per_head)[heads]
    places, last = (offsets[heads] + size * numbers)[:, None] + np.arange(size), offsets[heads + 1, None] - 1
    return np.minimum(places, last), places > last, pages_per_head  # Padding repeats the head's last slot.


def rotated(x: Array, frequencies: Sequence[float], num_positions: int) -> Array:
    """NumPy's queries or keys x [..., D], as they would be so many positions later."""
    angles = num_positions * np.asarray(frequencies, np.float64)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = x[..., : len(angles)], x[..., len(angles) :]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
