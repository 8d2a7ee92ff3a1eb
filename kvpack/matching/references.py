"""Step 1: the reference queries, thinned to a fixed number for each head as they arrive."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.arrays import Partial
from kvpack.attention.attention import merge


class References(NamedTuple):
    """Queries, and what the full cache made of them. Vectors are [H, Q, D], and the others [H, Q]."""

    q: Tensor
    output: Tensor
    """The head's whole output: what the slots have to reproduce."""
    lse: Tensor
    rest_output: Tensor
    """Attention over all that is not the document: the prefix and the probe's own tokens."""
    rest_lse: Tensor
    stake: Tensor
    """The size of the document's part in the output. Most queries have next to none, and so teach the fit nothing."""
    weight: Tensor
    """How many of the recorded queries this one stands for."""

    def of_heads(self, rows: Tensor, device: torch.device) -> "References":
        """Some of the heads, in float32."""
        return References(*(tensor.index_select(0, rows).to(device).float() for tensor in self))

    def chances(self) -> Tensor:
        """Each query's share of its head's stake [H, Q]."""
        stakes = self.stake * self.weight
        return stakes / stakes.sum(dim=1, keepdim=True)


class Reservoir:
    """A sample of one layer's references, in the host's memory, in which a query's chance follows its stake.

    This is priority sampling (Duffield, Lund and Thorup, 2007): weighted sums over the sample are unbiased.
    """

    def __init__(self, capacity: int, generator: torch.Generator) -> None:
        self._capacity = capacity
        self._generator = generator
        self._batches: list[References] = []
        self._priorities: list[Tensor] = []
        self._threshold = torch.zeros(1, 1)

    def add(self, q: Tensor, document: Partial, rest: Partial, weight: Tensor | float = 1.0) -> None:
        """q [H, Q, D], with its attention over the document and over the rest. Each query counts `weight` [Q] times."""
        whole = merge(rest, document)
        stake = (document.lse - whole.lse).exp() * document.output.norm(dim=-1) + 1e-6
        weights = torch.ones_like(stake) * weight
        batch = _halved(q), _halved(whole.output), whole.lse, _halved(rest.output), rest.lse, stake, weights
        self._batches.append(References(*(tensor.cpu() for tensor in batch)))
        self._priorities.append((weights * stake).cpu() / (1 - torch.rand(stake.shape, generator=self._generator)))
        if sum(priority.shape[1] for priority in self._priorities) > 1.25 * self._capacity:
            self._thin()

    def __len__(self) -> int:
        return min(self._capacity, sum(priority.shape[1] for priority in self._priorities))

    def take(self) -> References:
        """The sample, which the reservoir then no longer holds."""
        self._thin()
        sample = self._batches.pop()
        return sample._replace(weight=torch.maximum(self._threshold / sample.stake, sample.weight))

    def _thin(self) -> None:
        sample = References(*(torch.cat(tensors, dim=1) for tensors in zip(*self._batches, strict=True)))
        priority = torch.cat(self._priorities, dim=1)
        if priority.shape[1] > self._capacity:
            best, order = priority.topk(self._capacity + 1, dim=1)
            self._threshold = torch.maximum(self._threshold, best[:, -1:])
            kept = (torch.arange(len(order))[:, None], order[:, :-1])
            sample, priority = References(*(tensor[kept] for tensor in sample)), best[:, :-1]
        self._batches, self._priorities = [sample], [priority]


def stack_layers(reservoirs: Sequence[Reservoir]) -> References:
    """The heads of all layers in one. This is the largest store of a build, so it is filled a layer at a time."""
    stacked: list[Tensor] = []
    size = max(len(reservoir) for reservoir in reservoirs)
    for number, reservoir in enumerate(reservoirs):
        layer = _filled(reservoir.take(), size)
        stacked = stacked or [tensor.new_empty((len(reservoirs), *tensor.shape)) for tensor in layer]
        for index, tensor in enumerate(layer):
            stacked[index] = stacked[index].to(torch.promote_types(stacked[index].dtype, tensor.dtype))
            stacked[index][number] = tensor
    return References(*(tensor.flatten(0, 1) for tensor in stacked))


def _filled(sample: References, size: int) -> References:
    """A layer whose keys others share has more queries. The rest repeat theirs, and divide the weights."""
    if sample.q.shape[1] == size:
        return sample
    index = torch.arange(size) % sample.q.shape[1]
    repeated = References(*(tensor[:, index] for tensor in sample))
    return repeated._replace(weight=repeated.weight / index.bincount()[index])


def _halved(tensor: Tensor) -> Tensor:
    """float16 is precise enough to fit to, and halves the largest store of a build."""
    return tensor if tensor.element_size() == 2 or tensor.abs().max() > 6e4 else tensor.half()
