"""Read a prompt with the model's own attention, and keep its whole cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.attention.slots import Slots, concatenate, stack_heads
from kvpack.engines.architecture import Architecture
from kvpack.engines.transformers.architecture import architecture_of, unsupported
from kvpack.engines.transformers.cache import CACHE_ARGUMENT, LayerCache
from kvpack.engines.transformers.context import Context, Run
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.hooks import attach
from kvpack.engines.transformers.inputs import input_device, inputs_for
from kvpack.engines.transformers.recurrence import Recurrence, mixers_of, resumes_token_by_token
from kvpack.errors import ModelError, PackError

# The tokens in one pass. That bounds its activations, and keeps attention's logits and mask linear in the prompt.
_READ_TOKENS = 512


@dataclass(frozen=True)
class FullCache:
    """For each layer, keys and values [H, P + T, D]."""

    architecture: Architecture
    keys: list[Tensor]
    values: list[Tensor]
    dtype: torch.dtype
    earlier: Context | None = None
    """What stands before these tokens, if they are not the first."""
    state: Tensor | None = None
    """The recurrent layers' state after them."""

    @property
    def num_tokens(self) -> int:
        return self.keys[0].shape[1]

    def first_visible(self, layer: int) -> int:
        """The first of its tokens that a later token can still see in this layer."""
        window = self.architecture.windows[layer]
        return 0 if window is None else max(0, self.num_tokens - window + 1)

    def first(self, num_tokens: int) -> tuple[Tensor, Tensor]:
        """The first tokens' keys and values [L, H, N, D], in float32 on the CPU."""
        keys, values = ([layer[:, :num_tokens].cpu().float() for layer in own] for own in (self.keys, self.values))
        return torch.stack(keys), torch.stack(values)

    def behind(self, earlier: Context) -> "FullCache":
        return replace(self, earlier=earlier)

    def then(self, keys: Sequence[Tensor], values: Sequence[Tensor]) -> "FullCache":
        """These tokens and more, behind nothing in particular."""
        keys, values = list(map(_joined, self.keys, keys)), list(map(_joined, self.values, values))
        return replace(self, keys=keys, values=values, earlier=None)

    def layer_slots(self, layer: int, start: int = 0, stop: int | None = None) -> Slots:
        """The tokens in this range that can still be seen, as they are."""
        seen = slice(max(start, self.first_visible(layer)), stop)
        return Slots.exact(self.keys[layer][:, seen], self.values[layer][:, seen], seen.start)

    def slots(self, start: int = 0, stop: int | None = None) -> Slots:
        """These tokens as exact slots of all layers, on the CPU."""
        return stack_heads([self.layer_slots(layer, start, stop).to("cpu") for layer in range(len(self.keys))])

    @property
    def before(self) -> Context:
        return self.earlier or Context(self.architecture, (), 0, self.dtype)

    def context(self, without: slice = slice(0, 0)) -> Context:
        """without names tokens to leave out of the layers that can shrink."""
        if not self.num_tokens:
            return self.before

        def slots_of(layer: int, window: int | None) -> Slots:
            if window is not None or without.start == without.stop:
                return self.layer_slots(layer)
            return concatenate(self.layer_slots(layer, 0, without.start), self.layer_slots(layer, without.stop))

        layers = (slots_of(*each).shifted(self.before.num_tokens) for each in enumerate(self.architecture.windows))
        run = Run.of(layers, self.num_tokens - (without.stop - without.start), self.dtype, self.keys[0].device)
        return self.before.followed_by(run, self.num_tokens, self.state)


class _ReportingCache(LayerCache):
    """Reports how many layers' worth of a prompt's tokens have been read."""

    def __init__(self, architecture: Architecture, num_tokens: int, on_layer: Callable[[int], None]) -> None:
        super().__init__(architecture)
        self._num_tokens, self._on_layer, self._num_read = num_tokens, on_layer, 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._on_layer(self._num_read // self._num_tokens)
        self._num_read += keys.shape[2]
        return super().update(keys, values, self._places[layer_idx])

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return False


def first_pass_tokens(model: PreTrainedModel, num_tokens: int) -> int:
    """How many of a prompt's tokens to read in the first pass, for several to give the same cache as a single one."""
    if any(map(resumes_token_by_token, mixers_of(model))) and "eager" not in model.config._attn_implementation:
        return num_tokens  # A second pass would be many times slower, and fused attention holds no logits.
    # LongRoPE picks its frequencies by the last position that it is shown, so the first pass has to cross its switch.
    switch = architecture_of(model.config).rope_switch
    return max(_READ_TOKENS, switch + 1 if switch is not None and num_tokens > switch else 0)


@torch.no_grad()
def prefill(
    model: PreTrainedModel, token_ids: list[int], on_layer: Callable[[int], None] = lambda layer: None
) -> FullCache:
    architecture = architecture_of(model.config)
    device = input_device(model)
    if not token_ids:
        shape = (architecture.num_heads, 0, architecture.head_size)
        empty = [torch.empty(shape, dtype=model.dtype, device=device)] * architecture.num_layers
        return FullCache(architecture, empty, empty, model.dtype)
    check_tokens(model, token_ids)
    cache = _ReportingCache(architecture, len(token_ids), on_layer)
    if architecture.recurrent_layers:
        attach(model)
        cache.recurrence = Recurrence.of([None], model.base_model)
    # Left to itself, Qwen-VL would shift the later passes' positions by the pictures of its last prompt.
    prompt = torch.tensor([token_ids, range(len(token_ids))], device=device)
    cuts = list(range(first_pass_tokens(model, len(token_ids)), len(token_ids), _READ_TOKENS))
    with evaluating(model):
        for ids, positions in prompt[:, None].tensor_split(cuts, dim=2):
            model.base_model(input_ids=ids, position_ids=positions, use_cache=True, **{CACHE_ARGUMENT: cache})
    keys = [cache.widened(layer.keys[0]) for layer in cache.layers]
    values = [cache.widened(layer.values[0]) for layer in cache.layers]
    state = _state_of(cache)
    expected = (architecture.num_heads, len(token_ids), architecture.head_size)
    if len(keys) != architecture.num_layers or any(states.shape != expected for states in (*keys, *values)):
        raise unsupported(model.config, "its cache does not have the shape that its configuration describes")
    if not all(states.isfinite().all() for states in (*keys, *values, state) if states is not None):
        raise ModelError(f"The model overflowed in {model.dtype} on this document. Use bfloat16 or float32.")
    return FullCache(architecture, keys, values, model.dtype, state=state)


def check_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    if max(token_ids, default=0) >= model.get_input_embeddings().num_embeddings:
        raise PackError("This pack holds a token that its model does not have. Rebuild it from its document.")


@torch.no_grad()
def read_on(model: PreTrainedModel, full: FullCache, token_ids: Sequence[int]) -> FullCache:
    """The cache with these tokens added."""
    for start in range(0, len(token_ids), _READ_TOKENS):
        inputs = inputs_for(model, full.context(), [token_ids[start : start + _READ_TOKENS]])
        model.base_model(**inputs, use_cache=True)
        layers = inputs[CACHE_ARGUMENT].layers
        longer = full.then([layer.keys[0] for layer in layers], [layer.values[0] for layer in layers])
        full = replace(longer, earlier=full.earlier, state=_state_of(inputs[CACHE_ARGUMENT]))
    return full


def _state_of(cache: LayerCache) -> Tensor | None:
    return None if cache.recurrence is None else cache.recurrence.state_of(0)


def _joined(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old.to(new.device), new], dim=1)
