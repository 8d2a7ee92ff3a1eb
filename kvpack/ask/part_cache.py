"""Bound the slots that are held in memory."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

PARTS_HELD = 4  # The default, where no limit in bytes is given.


class _Entry(NamedTuple):
    variant: Hashable
    size: int
    context: Any


class PartCache:
    """Parts as the model reads them. The least recently used goes first. Threads may share it."""

    def __init__(self, max_bytes: int | None = None, max_parts: int = PARTS_HELD) -> None:
        self.max_bytes, self._max_parts = max_bytes, max_parts
        self.num_bytes = self.num_loads = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._users: Counter[Hashable] = Counter()
        self._reserved: dict[Hashable, int] = {}
        # Loads take turns under a lock of their own, so that none holds up a thread whose parts are in memory.
        self._lock, self._loading = threading.Lock(), threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, variant: Hashable, size: int, load: Callable[[], Any]) -> Any:
        """A part is held in one variant at a time, such as one dtype."""
        if (context := self._held(key, variant)) is not None:
            return context
        with self._loading:
            if (context := self._held(key, variant)) is None:
                self._make_room(key, size)
                context = load()
                with self._lock:
                    self._entries[key] = _Entry(variant, size, context)
                    self.num_bytes += size
                    self.num_loads += 1
            return context

    def reserve(self, sizes: Mapping[Hashable, int]) -> bool:
        """Keep these parts from going until they are released, if they fit beside those that are reserved already."""
        with self._lock:
            if self.max_bytes is not None and sum({**self._reserved, **sizes}.values()) > self.max_bytes:
                return False
            self._reserved |= sizes
            self._users.update(sizes.keys())
            return True

    def release(self, sizes: Mapping[Hashable, int]) -> None:
        with self._lock:
            self._users -= Counter(sizes.keys())
            self._reserved = {key: self._reserved[key] for key in self._users}

    def _held(self, key: Hashable, variant: Hashable) -> Any:
        with self._lock:
            if key not in self._entries or self._entries[key].variant != variant:
                return None
            self._entries.move_to_end(key)
            return self._entries[key].context

    def _make_room(self, key: Hashable, size: int) -> None:
        with self._lock:
            if key in self._entries:
                self.num_bytes -= self._entries.pop(key).size
            idle = [each for each in self._entries if each not in self._reserved]
            while idle and not self._has_room(size):
                self.num_bytes -= self._entries.pop(idle.pop(0)).size

    def _has_room(self, size: int) -> bool:
        if self.max_bytes is None:
            return len(self._entries) < self._max_parts
        return self.num_bytes + size <= self.max_bytes
