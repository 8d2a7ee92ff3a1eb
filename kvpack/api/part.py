"""One part of a pack."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kvpack.api.shelf import Shelf
from kvpack.errors import PackError
from kvpack.format.file import Contents
from kvpack.format.tensors import PartTensors
from kvpack.library.passages import Source, source_of_part
from kvpack.runtime.architecture import architecture_of
from kvpack.runtime.context import Context
from kvpack.runtime.placement import place


@dataclass(eq=False)
class Store:
    """What the parts of one pack share."""

    contents: Contents
    path: Path | None
    shelf: Shelf
    key: Hashable
    """What the shelf knows this pack by."""
    just_read: dict[int, PartTensors] = field(default_factory=dict)
    """Spares the first question a second reading of the file."""


class Part:
    """A stretch of the document that was prefilled and compacted on its own."""

    def __init__(self, store: Store, index: int) -> None:
        self._store, self._index = store, index
        self._header = store.contents.header
        self._read = store.contents.parts[index]
        self.num_tokens = self._header.parts[index].tokens
        self.num_slots = self._header.parts[index].slots

    @property
    def source(self) -> Source:
        return source_of_part(self._header, self._index, self._store.path)

    @cached_property
    def text(self) -> str:
        self._require_text()
        return self._store.contents.texts()[self._index]

    @property
    def token_ids(self) -> list[int]:
        return self._tokens(self._read())[0]

    def slots_per_head(self) -> list[list[int]]:
        """By layer, then by KV head."""
        return torch.tensor(self._read().slots_per_head()).view(-1, self._header.model.heads).tolist()

    def kept_by_token(self) -> list[tuple[str, float]]:
        """Each token's text, and the share of heads that keep a slot for it in the layers that can shrink."""
        tensors, model = self._read(), self._header.model
        text, lengths = self.text, self._tokens(tensors)[1]
        can_shrink = torch.tensor([window is None for window in model.windows]).repeat_interleave(model.heads)
        origins = tensors.origins.long()[can_shrink.repeat_interleave(torch.tensor(tensors.slots_per_head()))]
        shares = (origins.bincount(minlength=self.num_tokens) / can_shrink.sum()).tolist()
        ends = torch.tensor(lengths).cumsum(0).tolist()
        return [(text[end - length : end], share) for end, length, share in zip(ends, lengths, shares, strict=True)]

    @property
    def _prefix_ids(self) -> list[int]:
        return self._store.contents.prefix.token_ids.tolist()

    @property
    def _key(self) -> Hashable:
        return self._store.key, self._index

    def _memory(self, model: Any) -> int:
        """The bytes of its keys, values and biases, with the prefix."""
        own = self._header.model
        num_slots = self.num_slots + self._header.prefix.tokens * own.heads * len(own.windows)
        return num_slots * (2 * own.head_size * model.dtype.itemsize + 4)

    def _context(self, model: Any) -> Context:
        store, architecture = self._store, architecture_of(model.config)

        def load() -> Context:
            return place(
                store.contents.prefix,
                store.just_read.pop(self._index) if self._index in store.just_read else self._read(),
                architecture=architecture,
                num_document_tokens=self.num_tokens,
                frequencies=self._header.model.frequencies,
                dtype=model.dtype,
            )

        return store.shelf.get(self._key, (architecture, model.dtype, model.device), self._memory(model), load)

    def _tokens(self, tensors: PartTensors) -> tuple[list[int], list[int]]:
        self._require_text()
        assert tensors.token_ids is not None and tensors.token_lengths is not None
        return tensors.token_ids.tolist(), tensors.token_lengths.tolist()

    def _require_text(self) -> None:
        if not self._header.source.has_text:
            raise PackError(
                f"{self._store.path or 'This pack'} holds no text or token ids, which searching, quoting and exact "
                "answers need. To have them, rebuild it without --no-text."
            )
