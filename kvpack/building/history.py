"""A conversation's cache: slots for its older exchanges, and the latest ones exact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from kvpack.building.assembly import estimate_of, mean_estimate
from kvpack.building.compaction import compact
from kvpack.building.layout import Layout
from kvpack.building.limits import SPARE_POSITIONS
from kvpack.building.stretch import Stretch
from kvpack.building.study import evaluating, study_part
from kvpack.errors import ModelError
from kvpack.format.header import Estimate, Settings
from kvpack.progress import Progress
from kvpack.runtime.context import Context
from kvpack.runtime.prefill import prefill, read_on
from kvpack.runtime.prompt import FollowUp, Message, Prompt

_EXACT = Estimate(fidelity=1.0, kl=0, kl_without_document=0, probes=0)


@dataclass(frozen=True)
class History:
    """It refers to no document, so each turn can put it behind other parts."""

    slots: Stretch
    token_ids: Sequence[int] = ()
    ends: tuple[int, ...] = ()
    """For each exchange that has been read, the number of tokens up to its end."""
    num_compacted: int = 0
    """Exchanges."""
    estimate: Estimate = _EXACT

    @classmethod
    def empty(cls, model: PreTrainedModel) -> "History":
        return cls(Stretch.exact(prefill(model, [])))

    @property
    def first_live(self) -> int:
        return (0, *self.ends)[self.num_compacted]

    @property
    def num_live(self) -> int:
        return len(self.token_ids) - self.first_live

    def unread(self, token_ids: list[int]) -> list[int]:
        """token_ids are all that follows the document."""
        if token_ids[: len(self.token_ids)] != list(self.token_ids):
            raise ModelError(
                "This model's chat template rewrites old turns, so their cache cannot be kept. Use ask with messages."
            )
        return token_ids[len(self.token_ids) :]

    def read(self, model: PreTrainedModel, documents: Context, token_ids: list[int]) -> "History":
        """With one more exchange, which these tokens settle."""
        with evaluating(model):
            full = read_on(model, prefill(model, []).behind(self.slots.behind(documents)), token_ids)
        ids = [*self.token_ids, *token_ids]
        return replace(self, slots=self.slots.then(Stretch.exact(full)), token_ids=ids, ends=(*self.ends, len(ids)))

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
        total, first = len(self.token_ids), self.first_live
        if self.num_live <= max_live_tokens or documents.room - total < SPARE_POSITIONS:
            return self
        count = self._num_to_compact(max_live_tokens)
        end = self.ends[count - 1]
        text = "\n\n".join(message["content"] for message in messages[2 * self.num_compacted : 2 * count])
        layout = Layout(text, None, FollowUp(prompt), [], list(self.token_ids[first:end]), [], 0)
        earlier, recent = self.slots.cut(0, first), self.slots.cut(end, total)
        with evaluating(model):
            full = self.slots.cut(first, total).as_cache(earlier.behind(documents))
            study = study_part(model, layout, settings, progress=progress, full=full)
            slots = earlier.then(compact(study, settings, progress), like=recent).then(recent)
            estimate = estimate_of(study, slots.behind(documents))
        estimate = mean_estimate((self.estimate, first), (estimate, end - first))
        return replace(self, slots=slots, num_compacted=count, estimate=estimate)

    def _num_to_compact(self, max_live_tokens: int) -> int:
        """Half the limit stays live, so that compacting is rare. So does the last exchange, if it fits the whole."""
        for count, end in enumerate(self.ends, 1):
            if len(self.token_ids) - end <= max_live_tokens / (1 if count == len(self.ends) - 1 else 2):
                return count
        raise AssertionError
