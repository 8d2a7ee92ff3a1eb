"""The live tokens of a batch that kvpack decodes itself, changed in place.

transformers copies its whole cache for every token, so that a step would take longer the more has been written.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpack.engines.transformers.cache import PackCache
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.step import Seating

_SPARE_TOKENS = 32


class _States:
    """One layer's keys or values [B, H, N, D], as a window on a larger buffer."""

    def __init__(self, like: Tensor) -> None:
        self._buffer, self._rows, self._start, self._end = like[:, :, :0], len(like), 0, 0

    @property
    def window(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def add_tokens(self, new: Tensor) -> Tensor:
        self._grow(right=new.shape[2])
        window = self.window
        window.narrow(2, -new.shape[2], new.shape[2]).copy_(new)
        return window

    def add_rows(self, new: Tensor) -> None:
        """The shorter side is padded on the left, with zeros: a mask does not hide a NaN that was left there."""
        rows, left = self._rows, max(0, new.shape[2] - self.window.shape[2])
        self._grow(rows=len(new), left=left)
        self.window[:rows, :, :left] = 0
        self.window[rows:] = pad(new, (0, 0, self.window.shape[2] - new.shape[2], 0))

    def keep(self, rows: Sequence[int], length: int) -> None:
        """Each row either stays in its place, or comes from behind all that are kept."""
        self._start = self._end - length
        if targets := [target for target, source in enumerate(rows) if target != source]:
            self.window[targets] = self.window[[rows[target] for target in targets]]
        self._rows = len(rows)

    def _grow(self, *, rows: int = 0, left: int = 0, right: int = 0) -> None:
        if self._rows + rows > len(self._buffer) or left > self._start or self._end + right > self._buffer.shape[2]:
            old = self.window
            num_rows, num_heads, length, head_size = old.shape
            self._start = left + _SPARE_TOKENS if left else 0
            self._end = self._start + length
            capacity = self._end + right + max(_SPARE_TOKENS, length // 8)
            with torch.inference_mode(False):  # A stream can be begun in that mode, and finished outside it.
                shape = (num_rows + rows + num_rows // 8, num_heads, capacity, head_size)
                self._buffer = torch.empty(shape, dtype=old.dtype, device=old.device)
            self.window.copy_(old)
        self._rows, self._start, self._end = self._rows + rows, self._start - left, self._end + right


class BatchCache(PackCache):
    """Sequences can join and leave it. It is never handed to generate, or to a user."""

    def __init__(self, contexts: Sequence[Context], owner: Any) -> None:
        super().__init__(contexts, owner)
        self._states: dict[int, tuple[_States, _States]] = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self._places.get(layer_idx, 0)
        return self._states[layer][0].window.shape[2] if layer in self._states else 0

    def _add(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self._states:
            self._states[layer] = _States(keys), _States(values)
        return self._states[layer][0].add_tokens(keys), self._states[layer][1].add_tokens(values)

    def states_of(self, row: int) -> tuple[list[Tensor], list[Tensor]]:
        """One sequence's keys and values [H, N, D], by layer."""
        own = (row, slice(None), slice(self._num_padding[row], None))
        keys, values = ([pair[kind].window[own] for _, pair in sorted(self._states.items())] for kind in (0, 1))
        return keys, values

    def drop(self, is_gone: Sequence[bool]) -> list[int]:
        """Drop sequences, and the padding that only they needed. Returns the old row of each that is left."""
        assert self.token_ids is not None
        staying = [row for row, gone in enumerate(is_gone) if not gone]
        last = reversed(staying)
        rows = [next(last) if is_gone[row] else row for row in range(len(staying))]
        self._keep_rows(rows)
        unneeded = min(self._num_padding)
        self.token_ids, self._num_padding = (
            self.token_ids[:, unneeded:],
            [each - unneeded for each in self._num_padding],
        )
        self._questions, self._seating = [], Seating(self.contexts)  # Let go of the contexts that have left.
        for pair in self._states.values():
            for states in pair:
                states.keep(rows, self.num_live)
        return rows

    def absorb(self, other: "BatchCache") -> None:
        """Take over another batch's sequences, behind this one's."""
        assert self.token_ids is not None and other.token_ids is not None
        length = max(self.num_live, other.num_live)
        padded = [pad(ids, (length - ids.shape[1], 0), value=-1) for ids in (self.token_ids, other.token_ids)]
        self._num_padding = [each + length - cache.num_live for cache in (self, other) for each in cache._num_padding]
        self.token_ids, self.contexts = torch.cat(padded), self.contexts + other.contexts
        if self.recurrence is not None and other.recurrence is not None:
            self.recurrence = self.recurrence.followed_by(other.recurrence)
        for layer, pair in self._states.items():
            for ours, theirs in zip(pair, other._states[layer], strict=True):
                ours.add_rows(theirs.window)
