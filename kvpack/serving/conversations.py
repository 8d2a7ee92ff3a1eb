"""The cache of each conversation's earlier turns, so that its next request reads only what is new."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from kvpack.ask.options import Messages


class Earlier(NamedTuple):
    """All that followed the documents in a request, its answer included."""

    token_ids: Sequence[int]
    cache: Any
    """The engine's, with keys and values [H, N, D] by layer."""
    start: Any
    """Where those tokens stand, without slots."""

    @property
    def num_bytes(self) -> int:
        return sum(states.nbytes for states in (*self.cache.keys, *self.cache.values))

    def shared_with(self, turn: Sequence[int]) -> Any:
        """The cache of the tokens that this turn starts with too. Its last is left to read, for its logits."""
        pairs = enumerate(zip(self.token_ids, turn[:-1], strict=False))
        count = next((at for at, (old, new) in pairs if old != new), min(len(self.token_ids), len(turn) - 1))
        keys, values = ([states[:, :count] for states in own] for own in (self.cache.keys, self.cache.values))
        return replace(self.cache, keys=keys, values=values)


def key_of(scope: object, conversation: Messages) -> bytes:
    """scope has all that must be equal for a cache to be used again, above all the caller."""
    return hashlib.sha256(msgspec.json.encode([scope, conversation])).digest()


class Conversations:
    """The least recently used goes first. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.num_bytes = max_bytes, 0
        self._entries: OrderedDict[bytes, Earlier] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Earlier | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, earlier: Earlier) -> None:
        with self._lock:
            if (old := self._entries.pop(key, None)) is not None:
                self.num_bytes -= old.num_bytes
            if earlier.num_bytes <= self.max_bytes:
                self._entries[key] = earlier
                self.num_bytes += earlier.num_bytes
            while self.num_bytes > self.max_bytes:
                self.num_bytes -= self._entries.popitem(last=False)[1].num_bytes
