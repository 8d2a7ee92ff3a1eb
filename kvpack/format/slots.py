"""A part's slots, decoded. They are NumPy arrays, so that an engine without torch can read them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class SlotArrays:
    """The slots of all heads end to end. Head h of layer l has those from offsets[l × H + h] to the next offset."""

    keys: Floats  # [S, D]
    values: Floats  # [S, D]
    bias: Floats  # [S]
    origins: Integers  # [S], the token of the part that each slot came from
    offsets: Integers  # [L × H + 1]

    @property
    def counts(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def heads(self) -> Integers:
        return heads_of(self.offsets)

    def followed_by(self, other: "SlotArrays", num_tokens: int) -> "SlotArrays":
        """In each head, these slots, which stand for so many tokens, and then the other's."""
        order = np.concatenate([self.heads, other.heads]).argsort(kind="stable")
        return SlotArrays(
            np.concatenate([self.keys, other.keys])[order],
            np.concatenate([self.values, other.values])[order],
            np.concatenate([self.bias, other.bias])[order],
            np.concatenate([self.origins, other.origins + num_tokens])[order],
            self.offsets + other.offsets,
        )


def heads_of(offsets: Integers) -> Integers:
    """The head of each slot [S]."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
