"""A conversation's cache: slots for its older exchanges, and the latest ones exact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kvpack.building.assembly import estimate_of, mean_estimate
from kvpack.building.compaction import compact
from kvpack.building.layout import Layout
from kvpack.building.limits import SPARE_POSITIONS
from kvpack.building.study import followed_by, study_part
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.prefill import FullCache, prefill, read_on
from kvpack.engines.transformers.prompt import FollowUp, Message, Prompt
from kvpack.errors import ModelError
from kvpack.format.header import Estimate, Settings
from kvpack.kernels.slots import Slots, concatenate
from kvpack.progress import Progress

_EXACT = Estimate(fidelity=1.0, kl=0, kl_without_document=0, probes=0)


@dataclass(frozen=True)
class History:
    """A conversation's cache. It refers to no document, so each turn can put it behind other parts."""

    slots: Slots
    """On the CPU, with origins that count from the conversation's first token."""
    token_ids: Sequence[int] = ()
    ends: tuple[int, ...] = ()
    """For each exchange that has been read, the number of tokens up to its end."""
    num_compacted_exchanges: int = 0
    estimate: Estimate = _EXACT
    state: Tensor | None = None
    """A hybrid model's. Unlike the slots, it holds only behind the documents that it was read behind."""

    @classmethod
    def empty(cls, model: PreTrainedModel) -> "History":
        return cls(prefill(model, []).slots())

    @property
    def first_live(self) -> int:
        return (0, *self.ends)[self.num_compacted_exchanges]

    @property
    def num_live(self) -> int:
        return len(self.token_ids) - self.first_live

    def behind(self, documents: Context) -> Context:
        return documents.then(self.slots, len(self.token_ids), self.state)

    def unread(self, token_ids: Sequence[int]) -> list[int]:
        """Given all the tokens that follow the document, return those that the history has not read yet."""
        if list(token_ids[: len(self.token_ids)]) != list(self.token_ids):
            raise ModelError(
                "This model's chat template rewrites old turns, so their cache cannot be kept. Use ask with messages."
            )
        return list(token_ids[len(self.token_ids) :])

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
