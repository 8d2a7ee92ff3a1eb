"""The cache that transformers is handed: the live tokens of one batch, each sequence behind a shared context."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from kvpack.errors import GenerationError
from kvpack.matching.attention import NEVER, Partial
from kvpack.runtime.context import Context, Queries

# transformers 5.27 renamed past_key_values to cache. 5.17 would silently ignore the new name.
_GENERATION_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _GENERATION_PARAMETERS else "past_key_values"

ASK_AGAIN = "Call pack.prepare again: each call hands out a fresh cache."


class Seat(NamedTuple):
    """What one sequence of a batch reads."""

    context: Context
    row: int = 0
    """Which of the context's questions it is."""


@dataclass
class Step:
    """One forward pass."""

    positions: Tensor  # [B × G × N]
    rows: Tensor  # [B × G × N], the row of each token's seat, or -1 for padding
    masks: dict[int | None, Tensor]  # for each window size, [B, 1, G × N, live tokens] to add to the logits
    readers: dict[Context, Tensor]  # for each context, the indices of its queries
    layers_read: list[int] = field(default_factory=list)

    def attend(self, layer: int, queries: Queries, live: Partial) -> Tensor:
        """Finish each query's attention in its own context -> [H, Q, D]."""
        self.layers_read.append(layer)
        if len(self.readers) == 1:
            return next(iter(self.readers)).layers[layer].attend(queries, live).output
        output = torch.empty_like(live.output)
        for context, index in self.readers.items():
            index = index.to(output.device)
            own = Partial(live.output[:, index], live.lse[:, index])
            output[:, index] = context.layers[layer].attend(queries.select(index), own).output
        return output


@dataclass(frozen=True)
class Handle:
    """Takes the place of keys or values, so that any attention code but kvpack's fails, and cannot skip the pack."""

    cache: "PackCache"
    layer: int
    states: Tensor

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise GenerationError("This model's attention does not go through kvpack, so it cannot read a pack.")


class PackCache(DynamicCache):  # type: ignore[misc]
    """Holds and reports the live tokens alone. If it reported the logical length, generate would cut the question."""

    def __init__(self, context: Context, owner: Any, seats: Sequence[Seat] = ()) -> None:
        """Without seats, all sequences read `context`. With them it only stands for their model and rotation."""
        super().__init__()
        self.context = context
        self.owner = owner
        self.step: Step | None = None
        self.token_ids: Tensor | None = None  # [B, live tokens], with -1 for padding
        self.seats, self._has_seats = list(seats), bool(seats)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackCache":
        """Copy the live tokens, as users of transformers do to branch a conversation, but not the model or pack."""
        twin = copy.copy(self)
        twin.layers = [copy.copy(layer) for layer in self.layers]  # Layers replace their tensors, never change them.
        return twin

    @property
    def num_live(self) -> int:
        return 0 if self.token_ids is None else self.token_ids.shape[1]

    def begin(self, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
        """Check the next tokens [B, N] against those held, and return their positions behind the document [B, N]."""
        if self.step is not None:
            raise GenerationError(f"This cache is in use, or its last forward pass failed. {ASK_AGAIN}")
        batch_size, num_new = input_ids.shape
        if self.token_ids is not None and len(self.token_ids) != batch_size:
            raise GenerationError(f"This cache holds {len(self.token_ids)} sequences, not {batch_size}. {ASK_AGAIN}")
        if attention_mask is not None:
            if getattr(attention_mask, "shape", None) != (batch_size, self.num_live + num_new):
                raise GenerationError(
                    f"attention_mask must cover the {self.num_live} tokens that this cache has already read and the "
                    f"{num_new} new ones. To start over: {ASK_AGAIN}"
                )
            input_ids = input_ids.masked_fill(attention_mask[:, -num_new:].to(input_ids.device) == 0, -1)
        token_ids = input_ids if self.token_ids is None else torch.cat([self.token_ids, input_ids], dim=1)
        is_real = token_ids >= 0
        live = (is_real.cumsum(dim=1) - 1).clamp(min=0)
        new = live[:, -num_new:]
        if position_ids is not None and ((position_ids.to(new.device) != new) & is_real[:, -num_new:]).any():
            raise GenerationError("Leave position_ids out: kvpack places the question behind the document itself.")
        if self.token_ids is None and not self._has_seats:
            # For beams and samples, generate has already repeated each question.
            repeats, others = divmod(batch_size, self.context.num_questions or batch_size)
            if others:
                raise GenerationError(f"This cache is for {self.context.num_questions} questions. {ASK_AGAIN}")
            self.seats = [Seat(self.context, row // repeats) for row in range(batch_size)]
        for seat, last in zip(self.seats, new[:, -1].tolist(), strict=True):
            seat.context.check_room(last + 1)
        self.token_ids = token_ids.clone()
        positions = live + live.new_tensor([[seat.context.num_tokens] for seat in self.seats])
        self.step = self._plan(positions, is_real, num_new)
        return positions[:, -num_new:]

    def _plan(self, live: Tensor, is_real: Tensor, num_new: int) -> Step:
        """What every layer would otherwise work out again. live [B, live tokens] has the positions."""
        architecture = self.context.architecture
        group = architecture.num_query_heads // architecture.num_heads
        new = live[:, -num_new:].repeat(1, group)
        distance = new[:, None, :, None] - live[:, None, None, :]
        is_seen = is_real[:, None, None, :] & (distance >= 0)
        masks = {
            window: torch.where(is_seen if window is None else is_seen & (distance < window), 0.0, NEVER)
            for window in set(architecture.windows)
        }
        rows = torch.where(is_real[:, -num_new:], live.new_tensor([[seat.row] for seat in self.seats]), -1)
        sequences: dict[Context, list[int]] = {}
        for number, seat in enumerate(self.seats):
            sequences.setdefault(seat.context, []).append(number)
        indices = torch.arange(new.numel(), device=new.device).view_as(new)
        readers = {context: indices[numbers].flatten() for context, numbers in sequences.items()}
        return Step(new.flatten(), rows.repeat(1, group).flatten(), masks, readers)

    def end(self) -> None:
        assert self.step is not None
        if self.step.layers_read != list(range(self.context.architecture.num_layers)):
            raise GenerationError("Not every layer of this model read the pack, so its answer cannot be trusted.")
        self.step = None

    def check_continues(self, input_ids: Tensor) -> None:
        """To generate, a used cache with a longer, unrelated question looks just like a next turn."""
        if self.token_ids is None:
            return
        held = self.token_ids
        is_longer = len(input_ids) == len(held) and input_ids.shape[1] > self.num_live
        if not (is_longer and ((input_ids[:, : self.num_live].to(held.device) == held) | (held < 0)).all()):
            raise GenerationError(f"This cache has already been used for another question. {ASK_AGAIN}")

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Handle, Handle]:
        if self.step is None:
            raise GenerationError(f"This cache belongs to another model, or kvpack was detached from it. {ASK_AGAIN}")
        keys, values = super().update(keys, values, layer_idx, *args, **kwargs)
        return Handle(self, layer_idx, keys), Handle(self, layer_idx, values)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        super().crop(*args, **kwargs)
        length = self.get_seq_length()
        self.token_ids = self.token_ids[:, :length] if self.token_ids is not None and length else None

    def reset(self) -> None:
        self.layers.clear()  # 5.17's own reset keeps the length.
        self.token_ids = self.step = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.token_ids is not None:
            self.batch_select_indices(torch.arange(len(self.token_ids)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.token_ids is not None:
            rows = torch.arange(len(self.token_ids))[torch.as_tensor(indices).cpu()]
            super().reorder_cache(rows)
            self.token_ids, self.seats = self.token_ids[rows], [self.seats[row] for row in rows.tolist()]
