"""Slots as the file has them: those of all heads end to end, without padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Slots:
    """Head i has the slots from offsets[i] to offsets[i + 1]. Heads are counted layer by layer."""

    keys: Tensor  # [S, D]
    values: Tensor  # [S, D]
    bias: Tensor  # [S], in float32
    origins: Tensor  # [S], the token that each slot came from, ascending within a head; on the CPU
    offsets: Tensor  # [heads + 1], on the CPU

    @classmethod
    def exact(cls, keys: Tensor, values: Tensor, first_origin: int = 0) -> "Slots":
        """One slot for each token of keys and values [H, T, D]."""
        num_heads, num_tokens, _ = keys.shape
        origins = torch.arange(first_origin, first_origin + num_tokens).repeat(num_heads)
        bias = torch.zeros(len(origins), device=keys.device)
        return cls(keys.flatten(0, 1), values.flatten(0, 1), bias, origins, num_tokens * torch.arange(num_heads + 1))

    def __len__(self) -> int:
        return len(self.bias)

    @property
    def counts(self) -> Tensor:
        """The slots of each head [heads]."""
        return self.offsets.diff()

    @property
    def heads(self) -> Tensor:
        """The head of each slot [S]."""
        return torch.repeat_interleave(self.counts)

    def split(self, num_heads: int) -> list["Slots"]:
        """Views of so many heads each, such as a layer's."""
        bounds, pieces = self.offsets[::num_heads].tolist(), []
        for number, span in enumerate(map(slice, bounds, bounds[1:])):
            offsets = self.offsets[number * num_heads : (number + 1) * num_heads + 1] - span.start
            pieces.append(Slots(self.keys[span], self.values[span], self.bias[span], self.origins[span], offsets))
        return pieces

    def where(self, is_kept: Tensor) -> "Slots":
        """The slots for which is_kept [S], on the CPU, is true."""
        return self._take(is_kept.nonzero()[:, 0], pad(is_kept.cumsum(dim=0), (1, 0))[self.offsets])

    def shifted(self, num_tokens: int) -> "Slots":
        return replace(self, origins=self.origins + num_tokens)

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> "Slots":
        keys, values = (states.to(device=device, dtype=dtype) for states in (self.keys, self.values))
        return replace(self, keys=keys, values=values, bias=self.bias.to(device=device))

    def _take(self, index: Tensor, offsets: Tensor) -> "Slots":
        there = index.to(self.keys.device)
        keys, values, bias = (each.index_select(0, there) for each in (self.keys, self.values, self.bias))
        return Slots(keys, values, bias, self.origins[index], offsets)


def stack_heads(pieces: Sequence[Slots]) -> Slots:
    """The heads of each piece after those of the one before."""
    columns = ([each.keys, each.values, each.bias, each.origins, each.counts] for each in pieces)
    keys, values, bias, origins, counts = map(torch.cat, zip(*columns, strict=True))
    return Slots(keys, values, bias, origins, pad(counts.cumsum(dim=0), (1, 0)))


def concatenate(*runs: Slots) -> Slots:
    """In each head, the slots of each run after those of the one before."""
    order = torch.cat([run.heads for run in runs]).argsort(stable=True)
    return stack_heads(runs)._take(order, torch.stack([run.offsets for run in runs]).sum(dim=0))
