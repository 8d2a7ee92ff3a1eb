"""Rotary positions, by which a query or a key is turned to another position."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rotation:
    """One layer's. Each dimension turns with its partner, and the first of a pair has the negative frequency."""

    frequencies: Tensor  # [D], in float64 on the CPU; 0 where a dimension does not turn
    partners: Tensor  # [D]

    @classmethod
    def of(cls, frequencies: Tensor, head_size: int, *, is_interleaved: bool = False) -> "Rotation":
        """frequencies [F], with 2F <= D."""
        pairs = torch.arange(2 * len(frequencies))
        first, second = (pairs[0::2], pairs[1::2]) if is_interleaved else pairs.view(2, len(frequencies))
        signed, partners = torch.zeros(head_size, dtype=torch.float64), torch.arange(head_size)
        signed[first], signed[second] = -frequencies.double(), frequencies.double()
        partners[first], partners[second] = second, first
        return cls(signed, partners)

    def move(self, x: Tensor, num_positions: int) -> Tensor:
        """x [..., D] as it would be so many positions later. Unlike the model's own rotation, this never scales."""
        angles = num_positions * self.frequencies
        cos, sin = (each.float().to(x.device) for each in (angles.cos(), angles.sin()))
        return turn(x, cos, sin, self.partners.to(x.device))


def turn(x: Tensor, cos: Tensor, sin: Tensor, partners: Tensor) -> Tensor:
    """x [..., D], with cos and sin that broadcast against it."""
    return torch.addcmul(x * cos, x.index_select(-1, partners), sin)
