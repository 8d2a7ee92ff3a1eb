"""Time decoding and attention. Every figure waits for the device, and is taken after a round that only warms up."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kvpack.engines.context import Context
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.replaying import captured, greedy_step
from kvpack.engines.transformers.step import BatchContexts, Step

Prepare = Callable[[], dict[str, Any]]

_CPU_STEPS, _GPU_STEPS = 5, 30
_COPIED_BYTES = 1 << 28  # This is larger than any cache of a CPU or GPU.


def _seconds(work: Callable[[], object], device: torch.device, rounds: int | None = None) -> float:
    times = []
    for _ in range(rounds or _steps(device)):
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times)


def _steps(device: torch.device) -> int:
    return _CPU_STEPS if device.type == "cpu" else _GPU_STEPS


class Decoding:
    """Greedy answers to one prompt, which is read at once."""

    def __init__(self, model: Any, prepare: Prepare) -> None:
        self._model, self._inputs = model, prepare()
        self._device = self._inputs["input_ids"].device
        self.step()

    def step(self) -> None:
        output = self._model(**self._inputs, logits_to_keep=1, use_cache=True)
        self._inputs = {"input_ids": output.logits.argmax(dim=-1), CACHE_ARGUMENT: output[CACHE_ARGUMENT]}

    def rate(self, rows: int = 1) -> float:
        """Tokens a second, with so many copies of the prompt from now on."""
        if rows > 1:
            self._inputs[CACHE_ARGUMENT].reorder_cache(torch.zeros(rows, dtype=torch.long, device=self._device))
            self._inputs["input_ids"] = self._inputs["input_ids"].expand(rows, -1)
        self.step()
        return rows / _seconds(self.step, self._device)

    def graph_rate(self) -> tuple[float, bool]:
        """Tokens a second from a captured step, and whether it writes what the same step does uncaptured."""
        cache, count = self._inputs[CACHE_ARGUMENT], _steps(self._device)
        tokens, expected = (self._inputs["input_ids"].clone() for _ in range(2))
        replay = captured(greedy_step(self._model, cache, tokens, count), self._device)
        plain = captured(greedy_step(self._model, cache, expected, count), torch.device("cpu"))
        seconds = _seconds(replay, self._device)
        _seconds(plain, self._device)
        return len(tokens) / seconds, torch.equal(tokens, expected)


def first_token_seconds(model: Any, prepare: Prepare, device: torch.device) -> float:
    Decoding(model, prepare)
    return _seconds(lambda: Decoding(model, prepare), device, 1)


def slot_bytes(context: Context) -> int:
    pages = [each for run in context.runs for each in run.layers]
    tensors = (own for each in pages for own in (each.keys, each.values, each.bias, each.origins, each.ranges))
    return sum(own.nbytes for own in tensors if own is not None)


def bandwidth_share(context: Context, device: torch.device) -> float:
    """How fast one token's attention reads the slots, as a share of how fast the device reads and writes in a copy."""
    own, batch = context.architecture, BatchContexts([context])
    query, keys = (
        torch.zeros(1, heads, 1, own.head_size, dtype=context.dtype, device=device)
        for heads in (own.num_query_heads, own.num_heads)
    )
    positions: Tensor = batch.starts(device)

    def attend() -> None:
        step = Step(batch, positions, positions >= 0, 1)
        for layer in range(own.num_layers):
            step.attend(layer, query, keys, keys, scale=1.0, softcap=None, sinks=None, module=None)

    source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    copying, attending = (_seconds(captured(each, device), device) for each in (lambda: target.copy_(source), attend))
    return slot_bytes(context) / attending / (2 * _COPIED_BYTES / copying)
