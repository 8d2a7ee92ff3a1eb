"""Read a prompt with the model's own attention, and keep its whole cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kvpack.errors import ModelError, PackError
from kvpack.runtime.architecture import Architecture, architecture_of, unsupported
from kvpack.runtime.cache import CACHE_ARGUMENT, Seat
from kvpack.runtime.context import Context, Layer, exact_layer
from kvpack.runtime.inputs import input_device, inputs_for

_READ_TOKENS = 512  # A pass behind a context holds a mask of its tokens squared.


@dataclass(frozen=True)
class FullCache:
    """For each layer, keys and values [H, P + T, D]."""

    architecture: Architecture
    keys: list[Tensor]
    values: list[Tensor]
    dtype: torch.dtype
    earlier: Context | None = None
    """What stands before these tokens, if they are not the first."""

    @property
    def num_tokens(self) -> int:
        return self.keys[0].shape[1]

    def first_visible(self, layer: int) -> int:
        """The first of its tokens that a later token can still see in this layer."""
        window = self.architecture.windows[layer]
        return 0 if window is None else max(0, self.num_tokens - window + 1)

    def behind(self, earlier: Context) -> "FullCache":
        return replace(self, earlier=earlier)

    def context(self, replaced: Mapping[int, Layer] | None = None) -> Context:
        """Some layers can be given in place of this cache's own."""
        if self.earlier is not None and not self.num_tokens:
            return self.earlier
        layers, end = [], self.num_tokens + (0 if self.earlier is None else self.earlier.num_tokens)
        for index, window in enumerate(self.architecture.windows):
            seen = slice(self.first_visible(index), None)
            exact = exact_layer(self.keys[index][:, seen], self.values[index][:, seen], window, end)
            layers.append((replaced or {}).get(index, exact))
        if self.earlier is None:
            return Context(self.architecture, layers, self.num_tokens, self.dtype)
        return self.earlier.then(layers, self.num_tokens)


class _ReportingCache(DynamicCache):  # type: ignore[misc]
    def __init__(self, on_layer: Callable[[int], None]) -> None:
        super().__init__()  # Given no configuration, it keeps every token of the sliding layers too.
        self.on_layer = on_layer

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.on_layer(layer_idx)
        return super().update(keys, values, layer_idx, *args, **kwargs)


@torch.no_grad()
def prefill(
    model: PreTrainedModel, token_ids: list[int], on_layer: Callable[[int], None] = lambda layer: None
) -> FullCache:
    """One pass, not chunks: LongRoPE picks its frequencies by the last position that it is shown."""
    architecture = architecture_of(model.config)
    device = input_device(model)
    if not token_ids:
        shape = (architecture.num_heads, 0, architecture.head_size)
        empty = [torch.empty(shape, dtype=model.dtype, device=device)] * architecture.num_layers
        return FullCache(architecture, empty, empty, model.dtype)
    if max(token_ids) >= model.get_input_embeddings().num_embeddings:
        raise PackError("This pack holds a token that its model does not have. Rebuild it from its document.")
    cache = _ReportingCache(on_layer)
    model.base_model(input_ids=torch.tensor([token_ids], device=device), use_cache=True, **{CACHE_ARGUMENT: cache})
    keys, values = [layer.keys[0] for layer in cache.layers], [layer.values[0] for layer in cache.layers]
    expected = (architecture.num_heads, len(token_ids), architecture.head_size)
    if len(keys) != architecture.num_layers or any(states.shape != expected for states in (*keys, *values)):
        raise unsupported(model.config, "its cache does not have the shape that its configuration describes")
    if not all(states.isfinite().all() for states in (*keys, *values)):
        raise ModelError(f"The model overflowed in {model.dtype} on this document. Use bfloat16 or float32.")
    return FullCache(architecture, keys, values, model.dtype)


@torch.no_grad()
def read_on(model: PreTrainedModel, full: FullCache, token_ids: Sequence[int], *, row: int = 0) -> FullCache:
    """The cache with these tokens added. row is the question that they belong to, where the context has several."""
    for start in range(0, len(token_ids), _READ_TOKENS):
        context = full.context()
        inputs = inputs_for(model, context, [token_ids[start : start + _READ_TOKENS]], [Seat(context, row)])
        model.base_model(**inputs, use_cache=True)
        layers = inputs[CACHE_ARGUMENT].layers
        keys = [_joined(old, layer.keys[0]) for old, layer in zip(full.keys, layers, strict=True)]
        values = [_joined(old, layer.values[0]) for old, layer in zip(full.values, layers, strict=True)]
        full = replace(full, keys=keys, values=values)
    return full


def _joined(old: Tensor, new: Tensor) -> Tensor:
    return torch.cat([old.to(new.device), new], dim=1)
