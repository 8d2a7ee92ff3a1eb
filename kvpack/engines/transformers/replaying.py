"""Decoding steps that keep all their shapes and addresses, so that one can be captured as a CUDA graph and replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpack.engines.transformers.cache import CACHE_ARGUMENT, PackCache
from kvpack.engines.transformers.step import Step

_WARM_UPS = 2  # The calls that compile kernels and fill tables, neither of which a graph can hold.


class FixedCache(PackCache):
    """Goes on from another cache for so many tokens. Those that are yet to come count as padding."""

    def __init__(self, read: PackCache, room: int) -> None:
        super().__init__(read.contexts, read.owner)
        assert read.token_ids is not None and read.recurrence is None
        self._states = [[pad(each, (0, 0, 0, room)) for each in (layer.keys, layer.values)] for layer in read.layers]
        self._is_real = pad(read.token_ids >= 0, (0, room))
        self._last = torch.tensor([read.num_live - 1], device=self._is_real.device)

    def begin(self, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
        self._is_real.index_fill_(1, self._last.add_(1), True)
        positions = self._is_real.cumsum(dim=1) - 1 + self._batch.starts(self._is_real.device)
        self.step = Step(self._batch, positions, self._is_real, 1)
        return positions[:, -1:]

    def _add(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self._states[layer]
        return all_keys.index_copy_(2, self._last, keys), all_values.index_copy_(2, self._last, values)


def greedy_step(model: Any, cache: PackCache, token_ids: Tensor, num_steps: int) -> Callable[[], object]:
    """Each call reads token_ids [B, 1] and writes the next ones over them. There is room for `captured` to warm up."""
    fixed = FixedCache(cache, num_steps + _WARM_UPS)
    return lambda: token_ids.copy_(model(token_ids, **{CACHE_ARGUMENT: fixed}, use_cache=True).logits.argmax(dim=-1))


def captured(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """The work as a CUDA graph, after it has been run a few times. On another device it stays as it is."""
    if device.type != "cuda":
        for _ in range(_WARM_UPS):
            work()
        return work
    with torch.cuda.device(device):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                work()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()

    def replay(work: object = work) -> None:  # A graph has only addresses. The work keeps their memory alive.
        graph.replay()

    return replay
