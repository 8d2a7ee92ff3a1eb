"""The slots of several heads, padded to one length so that they can be fitted together."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.arrays import NEVER
from kvpack.attention.attention import takes_cpu_path, tile_elements
from kvpack.attention.slots import Slots

# Up to this many slots, the size of a head hardly changes what it costs to fit.
_FEW_SLOTS_ON_CPU, _FEW_SLOTS_ON_GPU = 12, 32


class Heads(NamedTuple):
    keys: Tensor  # [H, S, D]
    values: Tensor  # [H, S, D]
    bias: Tensor  # [H, S]
    is_real: Tensor  # [H, S], false for padding

    def masked_bias(self) -> Tensor:
        """What to add to the logits [H, 1, S], so that padding gets no attention."""
        return self.bias.masked_fill(~self.is_real, NEVER)[:, None]

    def mean(self, tensor: Tensor) -> Tensor:
        """[H, S] -> [H], over the real slots."""
        return (tensor * self.is_real).sum(dim=1) / self.is_real.sum(dim=1)


class Group(NamedTuple):
    """Heads that are fitted together. The tensors are on the CPU."""

    rows: Tensor  # [H], the heads' rows in the references
    places: Tensor  # [H, S], the indices of their slots among a part's flat slots
    is_real: Tensor  # [H, S], false for padding
    device: torch.device  # Where they are fitted

    @classmethod
    def of(cls, rows: Tensor, starts: Tensor, counts: Tensor, device: torch.device) -> "Group":
        """Each head has so many slots from its start on, and at least one."""
        steps = torch.arange(int(counts.max()))
        return cls(rows, starts[:, None] + torch.minimum(steps, counts[:, None] - 1), steps < counts[:, None], device)

    def read(self, slots: Slots) -> Heads:
        tensors = (slots.keys[self.places], slots.values[self.places], slots.bias[self.places], self.is_real)
        return Heads(*(tensor.to(self.device) for tensor in tensors))

    def write(self, slots: Slots, heads: Heads) -> None:
        """Write the fitted heads into these slots, in place."""
        for flat, padded in zip((slots.keys, slots.values, slots.bias), heads, strict=False):
            flat[self.places[self.is_real]] = padded.to(flat.device)[self.is_real]


def group_by_size(sizes: dict[int, int], num_queries: int, device: torch.device) -> Iterator[list[int]]:
    """Share heads out into groups that need little padding and fit in a tile. sizes has each head's slots."""
    most_growth, few = (1.25, _FEW_SLOTS_ON_CPU) if takes_cpu_path(device) else (2, _FEW_SLOTS_ON_GPU)
    group: list[int] = []
    for head in sorted(sizes, key=sizes.__getitem__):
        size = max(sizes[head], few)
        is_full = (len(group) + 1) * size * num_queries > tile_elements(device)
        if group and (is_full or size > most_growth * max(sizes[group[0]], few)):
            yield group
            group = []
        group.append(head)
    if group:
        yield group


def solve(matrix: Tensor, right: Tensor) -> Tensor:
    """Solve for positive definite matrices [H, S, S] and right sides [H, S, ...], without waiting for the device."""
    lower = torch.linalg.cholesky_ex(matrix).L
    return torch.linalg.solve_triangular(lower.mT, torch.linalg.solve_triangular(lower, right, upper=False), upper=True)
