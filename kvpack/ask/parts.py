"""A part of a pack, and the cache that holds the slots of parts once an engine has loaded them."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from kvpack.documents.passages import Source, source_of_part
from kvpack.errors import ModelMismatchError, PackError
from kvpack.format.header import Header, model_difference

if TYPE_CHECKING:  # These import ml_dtypes, which would more than double the time to open a library for a search.
    from kvpack.engines.engine import Placer
    from kvpack.engines.prompt import Prompt
    from kvpack.format.contents import Contents
    from kvpack.format.slots import Integers
    from kvpack.format.tensors import PartTensors

PARTS_HELD = 4  # How many parts a cache holds if it has no limit in bytes.


class Part:
    """A stretch of the document that was prefilled and compacted on its own."""

    # A part does not refer to its Pack. With that cycle, a dropped pack would keep its file and its memory until the
    # garbage collector runs.
    def __init__(
        self,
        contents: Contents,
        index: int,
        path: Path | None,
        cache: PartCache,
        pack_key: Hashable,
        tokenise: Callable[[Prompt], Contents] | None = None,
    ) -> None:
        """tokenise is for a pack whose source has changed. Its contents have the new text, and no tokens yet."""
        self._contents, self._header, self._index, self._path = contents, contents.header, index, path
        self._cache, self._pack_key, self._tokenise = cache, pack_key, tokenise
        self._preloaded: PartTensors | None = None  # Tensors that were read to check them, until their first use.
        self.num_tokens, self.num_slots = self._header.parts[index].tokens, self._header.parts[index].slots

    @property
    def source(self) -> Source:
        return source_of_part(self._header, self._index, self._path)

    @property
    def text(self) -> str:
        require_text(self._header, self._path)
        return self._contents.texts()[self._index]

    @property
    def token_ids(self) -> list[int]:
        require_text(self._header, self._path)
        token_ids = self._read().token_ids
        assert token_ids is not None
        return token_ids.tolist()

    def slots_per_head(self) -> list[list[int]]:
        """The number of slots in each KV head, as a list for each layer."""
        return self._kept(self._read())[0].reshape(-1, self._header.model.heads).tolist()

    def kept_by_token(self) -> list[tuple[str, float]]:
        """Each token's text, and the share of heads that keep a slot for it in the layers that can shrink."""
        tensors, model, text = self._read(), self._header.model, self.text
        assert tensors.token_lengths is not None
        can_shrink = np.repeat([window is None for window in model.windows], model.heads)
        counts, origins = self._kept(tensors)
        shares = np.bincount(origins[can_shrink.repeat(counts)], minlength=self.num_tokens) / can_shrink.sum()
        lengths = tensors.token_lengths.tolist()
        rows = zip(np.cumsum(lengths).tolist(), lengths, shares.tolist(), strict=True)
        return [(text[end - length : end], share) for end, length, share in rows]

    def _read(self) -> PartTensors:
        return self._contents.parts[self._index]()

    def _kept(self, tensors: PartTensors) -> tuple[Integers, Integers]:
        """How many slots each head has, and the token that each slot comes from."""
        model = self._header.model
        if tensors.offsets is None:
            return np.zeros(len(model.windows) * model.heads, np.int64), np.zeros(0, np.int64)
        slots = tensors.slots(model.head_size)
        return slots.counts, slots.origins

    def _with_tokens(self, prompt: Prompt) -> Part:
        """This part as a model can read it. Only the text of a changed source still has to be tokenised."""
        if self._tokenise is None:
            return self
        return Part(self._tokenise(prompt), self._index, self._path, self._cache, self._pack_key)


def require_text(header: Header, path: Path | None) -> None:
    if not header.source.has_text:
        raise PackError(
            f"{path or 'This pack'} holds no text or token ids, which searching, quoting and exact answers "
            "need. To have them, rebuild it without --no-text."
        )


def check_joinable(parts: Sequence[Part]) -> None:
    """Parts can stand behind one prefix only if they share their model and their system prompt."""
    first = parts[0]._header
    for part in parts[1:]:
        ours, theirs = (str(each._path or each._header.source.name or "another pack") for each in (parts[0], part))
        if mismatch := model_difference(first.model, part._header.model):
            raise ModelMismatchError(
                f"{ours} cannot be joined with {theirs}: it was built with {mismatch}. Rebuild them with one model."
            )
        settings = part._header.settings
        if (first.settings.system, first.settings.template_args) != (settings.system, settings.template_args):
            raise PackError(
                f"{ours} cannot be joined with {theirs}: they have different system prompts or template arguments. "
                "Rebuild them with the same."
            )


@dataclass(frozen=True)
class CachedSlots:
    """A part's slots in a plan. They are loaded into the part's cache when an engine first needs them."""

    part: Part

    @property
    def key(self) -> Hashable:
        return self.part._pack_key, self.part._index

    @property
    def num_tokens(self) -> int:
        return self.part.num_tokens

    def bytes_in(self, placer: Placer) -> int:
        return placer.size(self.part._header, self.part._index)

    def context_in(self, placer: Placer) -> Any:
        part = self.part

        def load() -> Any:
            tensors, part._preloaded = part._preloaded, None
            return placer.place(part._contents, part._index, tensors)

        return part._cache.get(self.key, placer.variant, self.bytes_in(placer), load)


def context_of(part: Part, model: Any) -> Any:
    """The part's slots, loaded for a transformers model."""
    from kvpack.engines.transformers.placement import ModelPlacer

    return CachedSlots(part).context_in(ModelPlacer(model))


class _Loaded(NamedTuple):
    variant: Hashable
    num_bytes: int
    context: Any


class PartCache:
    """Parts as an engine has loaded them. The least recently used is evicted first. Threads may share it."""

    def __init__(self, max_bytes: int | None = None, max_parts: int = PARTS_HELD) -> None:
        self.max_bytes, self._max_parts, self.num_loads = max_bytes, max_parts, 0
        # _make_room evicts, and not LRUCache: that must happen before a load, and must spare the reserved parts.
        self._loaded = LRUCache[Hashable, _Loaded](math.inf, getsizeof=lambda each: each.num_bytes)
        self._reserved: dict[Hashable, int] = {}
        self._num_reservations: Counter[Hashable] = Counter()
        # Loads have a lock of their own, so that they do not hold up a thread whose parts are in memory.
        self._lock, self._loading = threading.Lock(), threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._loaded

    @property
    def num_bytes(self) -> int:
        return int(self._loaded.currsize)

    def get(self, key: Hashable, variant: Hashable, num_bytes: int, load: Callable[[], Any]) -> Any:
        """The part's context, which is loaded if need be. A part is held in one variant at a time, such as a dtype."""
        if (context := self._held(key, variant)) is not None:
            return context
        with self._loading:
            if (context := self._held(key, variant)) is None:
                self._make_room(key, num_bytes)
                context = load()
                with self._lock:
                    self._loaded[key] = _Loaded(variant, num_bytes, context)
                    self.num_loads += 1
            return context

    def clear(self) -> None:
        with self._lock:
            self._loaded.clear()

    def forget(self, is_stale: Callable[[Any], bool]) -> None:
        with self._lock:
            for key in list(filter(is_stale, self._loaded)):
                del self._loaded[key]

    def reserve(self, sizes: Mapping[Hashable, int]) -> bool:
        """Protect these parts from eviction until they are released. False if they do not fit beside the others."""
        with self._lock:
            if self.max_bytes is not None and sum({**self._reserved, **sizes}.values()) > self.max_bytes:
                return False
            self._reserved |= sizes
            self._num_reservations.update(sizes.keys())
            unloaded = sum(size for key, size in self._reserved.items() if key not in self._loaded)
        if unloaded:  # A text that is prefilled never enters the cache, and needs its room too.
            self._make_room(None, unloaded)
        return True

    def release(self, sizes: Mapping[Hashable, int]) -> None:
        with self._lock:
            self._num_reservations -= Counter(sizes.keys())
            self._reserved = {key: self._reserved[key] for key in self._num_reservations}

    def _held(self, key: Hashable, variant: Hashable) -> Any:
        with self._lock:
            loaded = self._loaded.get(key)
            return loaded.context if loaded and loaded.variant == variant else None

    def _make_room(self, key: Hashable, num_bytes: int) -> None:
        with self._lock:
            self._loaded.pop(key, None)
            # Looking the reserved parts up makes them the most recently used, so all others are evicted before them.
            num_reserved = sum(self._loaded.get(each) is not None for each in self._reserved)
            while len(self._loaded) > num_reserved and not self._has_room(num_bytes):
                self._loaded.popitem()

    def _has_room(self, num_bytes: int) -> bool:
        if self.max_bytes is None:
            return len(self._loaded) < self._max_parts
        return self.num_bytes + num_bytes <= self.max_bytes
