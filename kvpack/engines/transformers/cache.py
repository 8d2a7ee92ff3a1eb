"""The caches that a transformers model is handed: the live tokens of a batch, each sequence after its context."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, GenerationMixin

from kvpack.engines.context import Context
from kvpack.engines.models import Architecture
from kvpack.engines.transformers.recurrence import Recurrence
from kvpack.engines.transformers.step import BatchContexts, Step
from kvpack.errors import GenerationError

# transformers 5.27 renamed past_key_values to cache. 5.17 would silently ignore the new name.
_GENERATION_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _GENERATION_PARAMETERS else "past_key_values"

ASK_AGAIN = "Call session.prepare again: each call hands out a fresh cache."
_SPARE_TOKENS = 32  # A buffer grows by this many at least.


@dataclass(frozen=True)
class Handle:
    """Takes the place of keys or values, so that any attention code but kvpack's fails, and cannot skip the pack."""

    cache: "PackCache"
    layer: int
    states: Tensor

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        """A layer that shares another's keys moves them to its own device."""
        return replace(self, states=self.states.to(*args, **kwargs))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise GenerationError("This model's attention does not go through kvpack, so it cannot read a pack.")


class LayerCache(DynamicCache):  # type: ignore[misc]
    """Holds all tokens of the layers that have keys of their own. The state of recurrent layers is kept beside them."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()  # Given no configuration, it keeps every token of the sliding layers too.
        self._places = {layer: place for place, layer in enumerate(architecture.cached_layers)}
        self._num_heads, self._head_size, self._fold = architecture.num_heads, architecture.head_size, architecture.fold
        self.recurrence: Recurrence | None = None
        self.real_tokens: Tensor | None = None
        """For recurrent layers, which of this pass's tokens are no padding [B, N], if any is."""

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(self._places.get(layer_idx, 0))

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length(layer_idx) + query_length, 0

    def widened(self, states: Tensor) -> Tensor:
        """A layer's keys or values [..., heads, N, size] -> [..., H, N, D]. Only Gemma 4's layers differ in shape.

        Smaller heads are folded into one, their dimensions taking turns, or else padded. Fewer heads are repeated.
        """
        if states.shape[-1] < self._head_size:
            states = states.unflatten(-3, (-1, self._fold)).movedim(-3, -1).flatten(-2)
            states = pad(states, (0, self._head_size - states.shape[-1]))
        repeats = self._num_heads // states.shape[-3]
        return states.repeat_interleave(repeats, dim=-3) if repeats > 1 else states

    def widened_query(self, query: Tensor) -> Tensor:
        """[B, H × G, N, size] -> [B, H × G, N, D], with zeros where its key has padding or another head."""
        if query.shape[-1] == self._head_size:
            return query
        query = (query[..., None] * self._own_dimensions(query.shape[1], query)[:, None, None]).flatten(-2)
        return pad(query, (0, self._head_size - query.shape[-1]))

    def narrowed(self, output: Tensor, size: int) -> Tensor:
        """The attention of such queries [B, N, H × G, D] -> [B, N, H × G, size]."""
        if size == self._head_size:
            return output
        folded = output[..., : size * self._fold].unflatten(-1, (size, self._fold))
        return (folded * self._own_dimensions(output.shape[2], output)[:, None]).sum(dim=-1)

    def _own_dimensions(self, num_query_heads: int, like: Tensor) -> Tensor:
        """[H × G, fold], with a 1 for the one of the folded heads that each query reads."""
        by_head = torch.eye(self._fold, dtype=like.dtype, device=like.device).repeat(self._num_heads, 1)
        return by_head.repeat_interleave(num_query_heads // len(by_head), dim=0)


class PackCache(LayerCache):
    """Holds and reports the live tokens alone. If it reported the logical length, generate would cut the question."""

    def __init__(self, contexts: Sequence[Context], owner: Any) -> None:
        """There is a context for each question, all with the same rotation_key. owner is the model's base_model."""
        super().__init__(contexts[0].architecture)
        # The architecture, dtype and frequencies of all rows. It outlives the first row, so it must not hold its slots.
        self.shared, self.owner = contexts[0].without_slots(), owner
        self.modules = list(owner.modules())
        self.rotary_twins: dict[str, Any] = {}
        self.step: Step | None = None
        self.token_ids: Tensor | None = None  # [B, live tokens], with -1 for padding
        self.contexts = list(contexts)
        self._questions, self._batch = self.contexts, BatchContexts(contexts)
        self._num_padding: list[int] = []  # The padding of each sequence, kept on the host.

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackCache":
        """Copy the live tokens, as users of transformers do to branch a conversation, but not the model or pack."""
        twin = copy.copy(self)
        twin.layers = [copy.copy(layer) for layer in self.layers]  # Layers replace their tensors, never change them.
        twin.recurrence = self.recurrence and self.recurrence.copy()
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
        token_ids = input_ids.clone() if self.token_ids is None else torch.cat([self.token_ids, input_ids], dim=1)
        is_real = token_ids >= 0
        live = (is_real.cumsum(dim=1) - 1).clamp(min=0)
        if self.token_ids is None:
            # For beams and samples, generate has already repeated each question.
            repeats, others = divmod(batch_size, len(self._questions))
            if others:
                raise GenerationError(f"This cache is for {len(self._questions)} questions. {ASK_AGAIN}")
            self.contexts = [context for context in self._questions for _ in range(repeats)]
            if self.shared.architecture.recurrent_layers:
                self.recurrence = Recurrence.of([context.state for context in self.contexts], self.owner)
        self.real_tokens = is_real[:, -num_new:].cpu() if self.recurrence and num_new > 1 else None
        if self.token_ids is None or num_new > 1:  # Decoding one more token reads nothing back from the device.
            new = slice(-num_new, None)
            if position_ids is not None and position_ids.ndim == 3:  # Qwen-VL has more axes, for pictures.
                position_ids = position_ids[0]
            if position_ids is not None and ((position_ids.to(live.device) != live[:, new]) & is_real[:, new]).any():
                raise GenerationError("Leave position_ids out: kvpack places the question behind the document itself.")
            self._num_padding = (~is_real).sum(dim=1).tolist()
        for context, num_padding in zip(self.contexts, self._num_padding, strict=True):
            context.check_room(token_ids.shape[1] - num_padding)
        if self._batch.contexts != self.contexts:
            self._batch = BatchContexts(self.contexts)
        self.token_ids, positions = token_ids, live + self._batch.starts(live.device)
        self.step = Step(self._batch, positions, is_real, num_new)
        return positions[:, -num_new:]

    def end(self) -> None:
        assert self.step is not None
        if tuple(self.step.layers_read) != self.shared.architecture.reads:
            raise GenerationError("Not every layer of this model read the pack, so its answer cannot be trusted.")
        self.step = None

    def check_continues(self, input_ids: Tensor) -> None:
        """Refuse a used cache with a longer, unrelated question, which generate would take for a next turn."""
        if self.token_ids is None:
            return
        held = self.token_ids
        is_longer = len(input_ids) == len(held) and input_ids.shape[1] > self.num_live
        if not (is_longer and ((input_ids[:, : self.num_live].to(held.device) == held) | (held < 0)).all()):
            raise GenerationError(f"This cache has already been used for another question. {ASK_AGAIN}")

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Handle, Handle]:
        if self.step is None:
            raise GenerationError(f"This cache belongs to another model, or kvpack was detached from it. {ASK_AGAIN}")
        layer = self._places[layer_idx]
        keys, values = self._add(self.widened(keys), self.widened(values), layer)
        return Handle(self, layer, keys), Handle(self, layer, values)

    def _add(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return super().update(keys, values, layer)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        if self.recurrence is not None:
            raise GenerationError(
                "A recurrent state cannot be cropped. Generate without an assistant or prompt lookup."
            )
        super().crop(*args, **kwargs)
        length = self.get_seq_length()
        self.token_ids = self.token_ids[:, :length] if self.token_ids is not None and length else None

    def reset(self) -> None:
        self.layers.clear()  # In transformers 5.17, reset keeps the cache's length.
        self.token_ids = self.step = self.recurrence = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.token_ids is not None:
            self.batch_select_indices(torch.arange(len(self.token_ids)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.token_ids is not None:
            rows = torch.arange(len(self.token_ids))[torch.as_tensor(indices).cpu()]
            super().reorder_cache(rows)
            self._keep_rows(rows.tolist())

    def _keep_rows(self, rows: list[int]) -> None:
        assert self.token_ids is not None
        self.token_ids, self.contexts = self.token_ids[rows], [self.contexts[row] for row in rows]
        self._num_padding = [self._num_padding[row] for row in rows]
        self.recurrence = self.recurrence and self.recurrence.rows(rows)


class _States:
    """One layer's keys or values [B, H, N, D], as a window on a larger buffer."""

    def __init__(self, like: Tensor) -> None:
        self._buffer, self._rows, self._start, self._end = like[:, :, :0], len(like), 0, 0

    @property
    def window(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def add_tokens(self, new: Tensor) -> Tensor:
        self._grow(right=new.shape[2])
        window = self.window
        window.narrow(2, -new.shape[2], new.shape[2]).copy_(new)
        return window

    def add_rows(self, new: Tensor) -> None:
        """The shorter side is padded on the left, with zeros: a mask does not hide a NaN that was left there."""
        rows, left = self._rows, max(0, new.shape[2] - self.window.shape[2])
        self._grow(rows=len(new), left=left)
        self.window[:rows, :, :left] = 0
        self.window[rows:] = pad(new, (0, 0, self.window.shape[2] - new.shape[2], 0))

    def keep(self, rows: Sequence[int], length: int) -> None:
        """Each row either stays in its place, or comes from behind all that are kept."""
        self._start = self._end - length
        if targets := [target for target, source in enumerate(rows) if target != source]:
            self.window[targets] = self.window[[rows[target] for target in targets]]
        self._rows = len(rows)

    def _grow(self, *, rows: int = 0, left: int = 0, right: int = 0) -> None:
        if self._rows + rows > len(self._buffer) or left > self._start or self._end + right > self._buffer.shape[2]:
            old = self.window
            num_rows, num_heads, length, head_size = old.shape
            self._start = left + _SPARE_TOKENS if left else 0
            self._end = self._start + length
            capacity = self._end + right + max(_SPARE_TOKENS, length // 8)
            with torch.inference_mode(False):  # A stream can be begun in that mode, and finished outside it.
                shape = (num_rows + rows + num_rows // 8, num_heads, capacity, head_size)
                self._buffer = torch.empty(shape, dtype=old.dtype, device=old.device)
            self.window.copy_(old)
        self._rows, self._start, self._end = self._rows + rows, self._start - left, self._end + right


class BatchCache(PackCache):
    """The cache of a batch that kvpack decodes itself, which sequences can join and leave. No user is handed one.

    It is changed in place. transformers copies its whole cache for every token, which makes each step slower.
    """

    def __init__(self, contexts: Sequence[Context], owner: Any) -> None:
        super().__init__(contexts, owner)
        self._states: dict[int, tuple[_States, _States]] = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self._places.get(layer_idx, 0)
        return self._states[layer][0].window.shape[2] if layer in self._states else 0

    def _add(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self._states:
            self._states[layer] = _States(keys), _States(values)
        return self._states[layer][0].add_tokens(keys), self._states[layer][1].add_tokens(values)

    def states_of(self, row: int) -> tuple[list[Tensor], list[Tensor]]:
        """One sequence's keys and values [H, N, D], by layer."""
        own = (row, slice(None), slice(self._num_padding[row], None))
        keys, values = ([pair[kind].window[own] for _, pair in sorted(self._states.items())] for kind in (0, 1))
        return keys, values

    def drop(self, is_gone: Sequence[bool]) -> list[int]:
        """Drop sequences, and the padding that only they needed. Returns the old row of each that is left."""
        assert self.token_ids is not None
        staying = [row for row, gone in enumerate(is_gone) if not gone]
        last = reversed(staying)
        rows = [next(last) if is_gone[row] else row for row in range(len(staying))]
        self._keep_rows(rows)
        unneeded = min(self._num_padding)
        self.token_ids = self.token_ids[:, unneeded:]
        self._num_padding = [each - unneeded for each in self._num_padding]
        self._questions, self._batch = [], BatchContexts(self.contexts)  # Let go of the contexts that have left.
        for pair in self._states.values():
            for states in pair:
                states.keep(rows, self.num_live)
        return rows

    def absorb(self, other: "BatchCache") -> None:
        """Take over another batch's sequences, behind this one's."""
        assert self.token_ids is not None and other.token_ids is not None
        length = max(self.num_live, other.num_live)
        padded = [pad(ids, (length - ids.shape[1], 0), value=-1) for ids in (self.token_ids, other.token_ids)]
        self._num_padding = [each + length - cache.num_live for cache in (self, other) for each in cache._num_padding]
        self.token_ids, self.contexts = torch.cat(padded), self.contexts + other.contexts
        if self.recurrence is not None and other.recurrence is not None:
            self.recurrence = self.recurrence.followed_by(other.recurrence)
        for layer, pair in self._states.items():
            for ours, theirs in zip(pair, other._states[layer], strict=True):
                ours.add_rows(theirs.window)
