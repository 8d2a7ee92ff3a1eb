"""The exchanges of a conversation that an engine has read, and how they are stored as a pack. This needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import msgspec
import numpy as np
from tokenizers.decoders import DecodeStream

from kvpack.compact.parts import FittedPart, PartTokens, assemble
from kvpack.compact.settings import SPARE_POSITIONS
from kvpack.engines.array_engine import Decoder
from kvpack.engines.context import Context
from kvpack.engines.prompt import Prompt
from kvpack.errors import ModelError
from kvpack.format.contents import Contents
from kvpack.format.document import Document, source_of
from kvpack.format.header import ConversationInfo, Estimate, ModelIdentity, Settings
from kvpack.format.slots import Floats, SlotArrays
from kvpack.format.tensors import PartTensors
from kvpack.native.tiles import LiveCache

_EXACT = Estimate(fidelity=1.0, kl=0, kl_without_document=0, probes=0)


@dataclass(frozen=True, kw_only=True)
class Exchanges(ABC):
    """A conversation's tokens, to which a subclass adds their cache. Each turn may put them behind other documents."""

    token_ids: Sequence[int] = ()
    ends: tuple[int, ...] = ()
    """For each exchange that has been read, the number of tokens up to its end."""
    num_compacted_exchanges: int = 0
    estimate: Estimate = _EXACT

    @property
    def first_live(self) -> int:
        """The first token that has not been compacted."""
        return (0, *self.ends)[self.num_compacted_exchanges]

    @property
    def num_live(self) -> int:
        return len(self.token_ids) - self.first_live

    def unread(self, token_ids: Sequence[int]) -> list[int]:
        """Given all the tokens that follow the document, return those that the history has not read yet."""
        if list(token_ids[: len(self.token_ids)]) != list(self.token_ids):
            raise ModelError(
                "This model's chat template rewrites old turns, so their cache cannot be kept. Use ask with messages."
            )
        return list(token_ids[len(self.token_ids) :])

    @property
    @abstractmethod
    def num_slots(self) -> int: ...

    @abstractmethod
    def stored(self) -> tuple[SlotArrays, Floats | None]:
        """The slots, with origins that count from the conversation's first token, and a hybrid model's state."""

    @abstractmethod
    def behind(self, documents: Any) -> Any:
        """The engine's context of these documents, followed by the exchanges."""

    @abstractmethod
    def read(self, model: Any, documents: Any, token_ids: list[int]) -> Self:
        """These exchanges and one more, which the tokens complete."""

    def is_over(self, max_live_tokens: int, documents: Context) -> bool:
        """Whether to compact. Probes take positions too, so nothing is compacted near the end of the model's window."""
        return self.num_live > max_live_tokens and documents.room - len(self.token_ids) >= SPARE_POSITIONS

    @property
    def bookkeeping(self) -> dict[str, Any]:
        """All but the cache, for the same exchanges in another engine."""
        return {each.name: getattr(self, each.name) for each in fields(Exchanges)}


@dataclass(frozen=True, kw_only=True)
class ArrayHistory(Exchanges):
    """A conversation's cache in an `ArrayEngine`. appending.History is the one for transformers."""

    slots: SlotArrays

    @classmethod
    def of(cls, model: Decoder, saved: PartTensors | None, **exchanges: Any) -> "ArrayHistory":
        slots = saved.slots(model.architecture.head_size) if saved else _slots_of(model.new_cache())
        return cls(slots=slots, **exchanges)

    @property
    def num_slots(self) -> int:
        return len(self.slots.bias)

    def stored(self) -> tuple[SlotArrays, None]:
        return self.slots, None

    def behind(self, documents: Context) -> Context:
        return documents.then(self.slots, len(self.token_ids))

    def read(self, model: Decoder, documents: Context, token_ids: list[int]) -> "ArrayHistory":
        new = _slots_of(model.read(self.behind(documents), token_ids))
        slots, ids = self.slots.followed_by(new, len(self.token_ids)), [*self.token_ids, *token_ids]
        return replace(self, slots=slots, token_ids=ids, ends=(*self.ends, len(ids)))


def _slots_of(cache: LiveCache) -> SlotArrays:
    keys, values = cache.states()
    num_heads, count, size = keys.shape
    origins, offsets = np.tile(np.arange(count), num_heads), count * np.arange(num_heads + 1)
    bias = np.zeros(len(origins), np.float32)
    return SlotArrays(keys.reshape(-1, size), values.reshape(-1, size), bias, origins, offsets)


def conversation_pack(
    history: Exchanges,
    info: ConversationInfo,
    documents: Sequence[Contents],
    first: Contents,
    model: ModelIdentity,
    settings: Settings,
    tokenizer: Any,
) -> Contents:
    """The prefix and the system prompt are those of the pack `first`. The text includes the template's own tokens."""
    own = first.header.settings
    settings = msgspec.structs.replace(
        settings, system=own.system, template_args=own.template_args, bits=32 if own.bits == 32 else 16
    )
    decoder = DecodeStream(skip_special_tokens=False)
    pieces = [decoder.step(tokenizer.backend_tokenizer, token) or "" for token in history.token_ids]
    document = Document("".join(pieces), "conversation")
    part = PartTokens(document.text, list(history.token_ids), list(map(len, pieces)), Prompt(tokenizer))
    slots, state = history.stored()
    tensors = PartTensors.of(slots, settings.bits, state)
    fitted = FittedPart.of(part, tensors, history.estimate, settings.ratio, kind="conversation")
    contents = assemble(model, settings, document, source_of(document), first.prefix, [fitted], info)
    return replace(contents, documents=documents)
