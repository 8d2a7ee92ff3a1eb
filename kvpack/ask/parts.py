"""One part of a pack."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvpack.ask.part_cache import PartCache
from kvpack.documents.passages import Source, source_of_part
from kvpack.engines.plan import Placer
from kvpack.engines.prompt import Prompt
from kvpack.errors import PackError
from kvpack.format.container import stamp_of
from kvpack.format.file import Contents
from kvpack.format.guard import Guard
from kvpack.format.header import Header
from kvpack.format.readers import Readers
from kvpack.format.slots import Integers
from kvpack.format.tensors import PartTensors


@dataclass(eq=False)
class OpenPack:
    """What the parts of one pack share."""

    contents: Contents
    path: Path | None = None
    cache: PartCache = field(default_factory=PartCache)
    key: Hashable = field(default_factory=object)
    """The pack's key in the part cache."""
    just_read: dict[int, PartTensors] = field(default_factory=dict)
    """Spares the first question a second reading of the file."""
    began: Guard | None = None
    """The file as it was when this pack, or the one that it was appended to, was loaded."""

    def readers(self, destination: Path) -> Readers:
        """Who may read a copy: those who can read the file that it was loaded from, if that is still the same."""
        is_same = self.path is not None and self.began is not None and stamp_of(self.path) == self.began.seen
        return Readers.of(self.path if is_same else None, destination)

    @property
    def header(self) -> Header:
        return self.contents.header

    @property
    def prefix_ids(self) -> list[int]:
        return self.contents.prefix.token_ids.tolist()

    @property
    def texts(self) -> Sequence[str]:
        self.require_text()
        return self.contents.texts()

    def for_prompt(self, prompt: Prompt) -> "OpenPack":
        """The pack with the tokens of its text, which a stored pack has already."""
        return self

    def parts(self) -> list["Part"]:
        return [Part(self, index) for index in range(len(self.contents.parts))]

    def require_text(self) -> None:
        if not self.header.source.has_text:
            raise PackError(
                f"{self.path or 'This pack'} holds no text or token ids, which searching, quoting and exact answers "
                "need. To have them, rebuild it without --no-text."
            )


class Part:
    """A stretch of the document that was prefilled and compacted on its own."""

    def __init__(self, pack: OpenPack, index: int) -> None:
        self.pack, self.index, self.key = pack, index, (pack.key, index)
        self._header, self._read = pack.header, pack.contents.parts[index]
        self.num_tokens, self.num_slots = pack.header.parts[index].tokens, pack.header.parts[index].slots

    @property
    def source(self) -> Source:
        return source_of_part(self._header, self.index, self.pack.path)

    @property
    def text(self) -> str:
        return self.pack.texts[self.index]

    @property
    def token_ids(self) -> list[int]:
        return self._tokens(self._read())[0]

    def slots_per_head(self) -> list[list[int]]:
        """The number of slots in each KV head, as a list for each layer."""
        return self._kept(self._read())[0].reshape(-1, self._header.model.heads).tolist()

    def kept_by_token(self) -> list[tuple[str, float]]:
        """Each token's text, and the share of heads that keep a slot for it in the layers that can shrink."""
        tensors, model = self._read(), self._header.model
        text, lengths = self.text, self._tokens(tensors)[1]
        can_shrink = np.repeat([window is None for window in model.windows], model.heads)
        counts, origins = self._kept(tensors)
        shares = (
            np.bincount(origins[can_shrink.repeat(counts)], minlength=self.num_tokens) / can_shrink.sum()
        ).tolist()
        ends = np.cumsum(lengths).tolist()
        return [(text[end - length : end], share) for end, length, share in zip(ends, lengths, shares, strict=True)]

    def bytes_in(self, placer: Placer) -> int:
        return placer.size(self._header, self.index)

    def context_in(self, placer: Placer) -> Any:
        """Its slots as an engine reads them, from the cache if they are there."""

        def load() -> Any:
            return placer.place(self.pack.contents, self.index, self.pack.just_read.pop(self.index, None))

        return self.pack.cache.get(self.key, placer.variant, self.bytes_in(placer), load)

    def memory(self, model: Any) -> int:
        """The bytes that it takes once it is loaded for this transformers model."""
        return self.bytes_in(_placer_of(model))

    def context(self, model: Any) -> Any:
        return self.context_in(_placer_of(model))

    def _kept(self, tensors: PartTensors) -> tuple[Integers, Integers]:
        """How many slots each head has, and their origins."""
        model = self._header.model
        if tensors.offsets is None:
            return np.zeros(len(model.windows) * model.heads, np.int64), np.zeros(0, np.int64)
        slots = tensors.slots(model.head_size)
        return slots.counts, slots.origins

    def _tokens(self, tensors: PartTensors) -> tuple[list[int], list[int]]:
        self.pack.require_text()
        assert tensors.token_ids is not None and tensors.token_lengths is not None
        return tensors.token_ids.tolist(), tensors.token_lengths.tolist()


def _placer_of(model: Any) -> Placer:
    from kvpack.engines.transformers.placement import ModelPlacer

    return ModelPlacer(model)
