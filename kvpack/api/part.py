"""One part of a pack."""

import threading
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kvpack.errors import PackError
from kvpack.format.file import Contents
from kvpack.format.tensors import PartTensors
from kvpack.library.passages import Source, source_of_part
from kvpack.runtime.architecture import architecture_of
from kvpack.runtime.context import Context
from kvpack.runtime.placement import place

PARTS_HELD = 4


class Store:
    """A pack's contents, and its latest parts' slots in the model's dtype. Threads may share it."""

    def __init__(self, contents: Contents, path: Path | None) -> None:
        self.contents, self.path = contents, path
        self.just_read: dict[int, PartTensors] = {}  # Spares the first question a second reading of the file.
        self._contexts: OrderedDict[int, tuple[object, Context]] = OrderedDict()
        self._lock = threading.Lock()

    def context(self, index: int, model: Any) -> Context:
        architecture, header = architecture_of(model.config), self.contents.header
        key = (architecture, model.dtype, model.device)
        with self._lock:
            if index not in self._contexts or self._contexts[index][0] != key:
                context = place(
                    self.contents.prefix,
                    self.just_read.pop(index) if index in self.just_read else self.contents.parts[index](),
                    architecture=architecture,
                    num_document_tokens=header.parts[index].tokens,
                    frequencies=header.model.frequencies,
                    dtype=model.dtype,
                )
                self._contexts[index] = key, context
            self._contexts.move_to_end(index)
            if len(self._contexts) > PARTS_HELD:
                self._contexts.popitem(last=False)
            return self._contexts[index][1]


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

    def _context(self, model: Any) -> Context:
        return self._store.context(self._index, model)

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
