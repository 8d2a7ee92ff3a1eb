"""Read tokens with a transformers model and keep their whole cache, and make contexts of such caches."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.attention.arrays import Pages
from kvpack.attention.paged import in_8_bits, page_size, paginate
from kvpack.attention.slots import Slots, concatenate, stack_heads
from kvpack.engines.context import Context
from kvpack.engines.identity import check_tokens
from kvpack.engines.models import Architecture
from kvpack.engines.transformers.architecture import TESTED_FAMILIES, architecture_of, method_of, unsupported
from kvpack.engines.transformers.cache import CACHE_ARGUMENT, LayerCache
from kvpack.engines.transformers.devices import evaluating, input_device
from kvpack.engines.transformers.hooks import attach, detach, inputs_for
from kvpack.engines.transformers.recurrence import Recurrence, mixers_of, resumes_token_by_token
from kvpack.errors import ModelError

# The tokens in one pass. That bounds its activations, and keeps attention's logits and mask linear in the prompt.
_READ_TOKENS = 512
# A CPU's fused attention holds no logits, and is quickest in the first pass, which needs no mask.
_FUSED_READ_TOKENS = 4096
_CHECK_TOKENS = 6  # The length of the turn in the check of an untested family.

_checked_models: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()


def empty_context(architecture: Architecture, dtype: torch.dtype, **fields: Any) -> Context:
    return Context(architecture, _paginate_after, dtype=dtype, **fields)


def _paginate_after(context: Context, slots: Slots) -> list[Pages]:
    layers = slots.shifted(context.num_tokens).split(context.architecture.num_heads)
    return paginate_layers(layers, len(slots) / len(slots.counts), context.dtype, slots.keys.device)


def paginate_layers(
    layers: Iterable[Slots], slots_per_head: float, dtype: torch.dtype, device: torch.device, bits: int = 16
) -> list[Pages]:
    """Slots that were stored in 8 bits or fewer are held in 8."""
    size = page_size(slots_per_head, device)
    if bits <= 8:
        return [in_8_bits(paginate(slots, size, torch.float32), dtype) for slots in layers]
    return [paginate(slots, size, dtype) for slots in layers]


@dataclass(frozen=True)
class FullCache:
    """The exact keys and values [H, N, D] of some tokens, for each layer."""

    architecture: Architecture
    keys: list[Tensor]
    values: list[Tensor]
    dtype: torch.dtype
    earlier: Context | None = None
    """The context that these tokens follow, if they are not the first."""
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
        """These tokens and more. The result refers to no earlier context, so it holds none in memory."""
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
        return self.earlier or empty_context(self.architecture, self.dtype)

    def context(self, without: slice = slice(0, 0)) -> Context:
        """The earlier context and then these tokens. `without` leaves some out of the layers that can shrink."""
        if not self.num_tokens:
            return self.before

        def slots_of(layer: int, window: int | None) -> Slots:
            if window is not None or without.start == without.stop:
                return self.layer_slots(layer)
            return concatenate(self.layer_slots(layer, 0, without.start), self.layer_slots(layer, without.stop))

        layers = (slots_of(*each).shifted(self.before.num_tokens) for each in enumerate(self.architecture.windows))
        per_head = self.num_tokens - (without.stop - without.start)
        pages = paginate_layers(layers, per_head, self.dtype, self.keys[0].device)
        return self.before.followed_by(pages, self.num_tokens, self.state)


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


def _has_fused_attention(model: PreTrainedModel) -> bool:
    return "eager" not in model.config._attn_implementation


def first_pass_tokens(model: PreTrainedModel, num_tokens: int) -> int:
    """How many of a prompt's tokens to read in the first pass, for several to give the same cache as a single one."""
    if any(map(resumes_token_by_token, mixers_of(model))) and _has_fused_attention(model):
        return num_tokens  # A second pass would be many times slower, and fused attention holds no logits.
    # LongRoPE picks its frequencies by the last position that it is shown, so the first pass has to cross its switch.
    switch = architecture_of(model.config).rope_switch
    return max(_READ_TOKENS, switch + 1 if switch is not None and num_tokens > switch else 0)


@torch.no_grad()
def prefill(
    model: PreTrainedModel, token_ids: list[int], on_layer: Callable[[int], None] = lambda layer: None
) -> FullCache:
    """Read the start of a prompt with the model's own attention."""
    architecture = architecture_of(model.config)
    device = input_device(model)
    if not token_ids:
        shape = (architecture.num_heads, 0, architecture.head_size)
        empty = [torch.empty(shape, dtype=model.dtype, device=device)] * architecture.num_layers
        return FullCache(architecture, empty, empty, model.dtype)
    check_tokens(token_ids, model.get_input_embeddings().num_embeddings)
    cache = _ReportingCache(architecture, len(token_ids), on_layer)
    if architecture.recurrent_layers:
        attach(model)
        cache.recurrence = Recurrence.of([None], model.base_model)
    # Left to itself, Qwen-VL would shift the later passes' positions by the pictures of its last prompt.
    prompt = torch.tensor([token_ids, range(len(token_ids))], device=device)
    first = first_pass_tokens(model, len(token_ids))
    if device.type == "cpu" and _has_fused_attention(model) and not any(architecture.windows):
        first = max(first, _FUSED_READ_TOKENS)
    cuts = list(range(first, len(token_ids), _READ_TOKENS))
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


def check_family(model: PreTrainedModel, architecture: Architecture) -> None:
    """Try a model of an untested family against itself, before trusting it with a document."""
    attach(model)
    if architecture.family in TESTED_FAMILIES or model in _checked_models:
        return
    try:
        error = _relative_error(model, architecture)
    except Exception as cause:  # Code that was not written with packs in mind can fail in any way.
        detach(model)
        if isinstance(cause, ModelError):
            raise
        reason = f"it failed a quick check with an exact pack ({type(cause).__name__})"
        raise unsupported(model.config, reason) from cause
    if not error < (1e-3 if model.dtype == torch.float32 and not method_of(model.config) else 0.1):
        detach(model)
        raise unsupported(model.config, "an exact pack does not reproduce its own output")
    _checked_models.add(model)


@torch.no_grad()
def _relative_error(model: PreTrainedModel, architecture: Architecture) -> float:
    """The error of an exact context, as a share of the difference that another document makes."""
    past_every_window = max(window or 0 for window in architecture.windows) + 32
    length = min(past_every_window, architecture.position_limit(0) - _CHECK_TOKENS)
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)
    ids = torch.randint(vocabulary // 2, vocabulary, (2, length + _CHECK_TOKENS), generator=generator)
    ids[1, length:] = ids[0, length:]
    stock = model.base_model(input_ids=ids.to(input_device(model))).last_hidden_state[:, -_CHECK_TOKENS:].float()

    full = prefill(model, ids[0, :length].tolist())
    context = full.before.then(_doubled(full.slots(), architecture), length, full.state)
    inputs = inputs_for(model, context, [ids[0, length:].tolist()])
    packed = model.base_model(**inputs, use_cache=True).last_hidden_state[0].float()
    return float((packed - stock[0]).norm() / (stock[1] - stock[0]).norm())


def _doubled(slots: Slots, architecture: Architecture) -> Slots:
    """Store some keys twice at half the weight, a different number in each head. Only a working bias undoes that."""
    is_doubled = slots.origins % (2 + slots.heads % architecture.num_heads) == 0
    halved = replace(slots, bias=torch.where(is_doubled, -math.log(2), 0.0))
    return concatenate(halved, halved.where(is_doubled))
