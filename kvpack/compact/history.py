"""A conversation's cache in the transformers engine: slots for its older exchanges, and the latest ones exact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kvpack.attention.slots import Slots, concatenate
from kvpack.compact.assembly import estimate_of, mean_estimate
from kvpack.compact.compaction import compact
from kvpack.compact.exchanges import Exchanges
from kvpack.compact.layout import Layout
from kvpack.compact.limits import SPARE_POSITIONS
from kvpack.compact.study import followed_by, study_part
from kvpack.engines.prompt import FollowUp, Message, Prompt
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.placement import as_arrays, as_slots, state_array, state_tensor
from kvpack.engines.transformers.prefill import FullCache, prefill, read_on
from kvpack.format.header import Settings
from kvpack.format.slots import Floats, SlotArrays
from kvpack.format.tensors import PartTensors
from kvpack.progress import Progress


@dataclass(frozen=True, kw_only=True)
class History(Exchanges):
    slots: Slots
    """On the CPU, with origins that count from the conversation's first token."""
    state: Tensor | None = None
    """A hybrid model's. Unlike the slots, it holds only behind the documents that it was read behind."""

    @classmethod
    def of(cls, model: PreTrainedModel, saved: PartTensors | None, **exchanges: Any) -> "History":
        if saved is None:
            return cls(slots=prefill(model, []).slots())
        slots = as_slots(saved.slots(architecture_of(model.config).head_size)).to(dtype=model.dtype)
        return cls(slots=slots, state=state_tensor(saved), **exchanges)

    @property
    def num_slots(self) -> int:
        return len(self.slots)

    def stored(self) -> tuple[SlotArrays, Floats | None]:
        return as_arrays(self.slots), state_array(self.state)

    def behind(self, documents: Context) -> Context:
        return documents.then(self.slots, len(self.token_ids), self.state)

    def read(self, model: PreTrainedModel, documents: Context, token_ids: list[int]) -> "History":
        """This history with one more exchange, which these tokens complete."""
        full = read_on(model, prefill(model, []).behind(self.behind(documents)), token_ids)
        ids = [*self.token_ids, *token_ids]
        slots = followed_by(self.slots, len(self.token_ids), full.slots(), len(token_ids), documents.architecture)
        return replace(self, slots=slots, token_ids=ids, ends=(*self.ends, len(ids)), state=full.state)

    def held_to(
        self,
        max_live_tokens: int,
        model: PreTrainedModel,
        documents: Context,
        prompt: Prompt,
        messages: Sequence[Message],
        settings: Settings,
        progress: Progress,
    ) -> "History":
        """Past the limit, compact the older exchanges. Probes need positions, so the model's last few are exempt."""
        total, first, origins = len(self.token_ids), self.first_live, self.slots.origins
        if self.num_live <= max_live_tokens or documents.room - total < SPARE_POSITIONS:
            return self
        count = self._num_to_compact(max_live_tokens)
        end = self.ends[count - 1]
        text = "\n\n".join(message["content"] for message in messages[2 * self.num_compacted_exchanges : 2 * count])
        layout = Layout(text, None, FollowUp(prompt), [], list(self.token_ids[first:end]), [], 0)
        earlier, recent = self.slots.where(origins < first), self.slots.where(origins >= end)
        with evaluating(model):
            full = self._live_cache(documents.then(earlier, first, documents.state), documents)
            study = study_part(model, layout, settings, progress=progress, full=full)
            new = compact(study, settings, progress).shifted(first).to(dtype=recent.keys.dtype)
            slots = concatenate(earlier, new, recent)
            estimate = estimate_of(study, documents.then(slots, total, self.state))
        estimate = mean_estimate((self.estimate, first), (estimate, end - first))
        return replace(self, slots=slots, num_compacted_exchanges=count, estimate=estimate)

    def _live_cache(self, earlier: Context, documents: Context) -> FullCache:
        """The exact tokens. What a sliding layer has lost comes back as zeros, which nothing can see."""
        architecture, live = earlier.architecture, self.slots.where(self.slots.origins >= self.first_live)

        def whole(states: Tensor, device: torch.device) -> Tensor:
            by_head = states.unflatten(0, (architecture.num_heads, -1))
            return pad(by_head, (0, 0, self.num_live - by_head.shape[1], 0)).to(device)

        # The documents have been read, so each of their layers is on the device where that layer runs.
        layers = [*zip(live.split(architecture.num_heads), documents.runs[0].layers, strict=True)]
        keys = [whole(slots.keys, pages.keys.device) for slots, pages in layers]
        values = [whole(slots.values, pages.keys.device) for slots, pages in layers]
        return FullCache(architecture, keys, values, earlier.dtype, earlier, self.state)

    def _num_to_compact(self, max_live_tokens: int) -> int:
        """Half the limit stays live, so that compacting is rare. So does the last exchange, if it fits the whole."""
        for count, end in enumerate(self.ends, 1):
            if len(self.token_ids) - end <= max_live_tokens / (1 if count == len(self.ends) - 1 else 2):
                return count
        raise AssertionError
