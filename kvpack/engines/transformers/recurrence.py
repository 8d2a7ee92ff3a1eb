"""The recurrent layers of a hybrid model. Their state stands for all earlier tokens, and is kept exact.

Outside a batch, a state is one float32 vector: each layer's convolution window and then its recurrent state, flattened.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from kvpack.engines.transformers.architecture import architecture_of, unsupported

_Pair = tuple[Tensor | None, Tensor | None]  # One layer's window and state, each [B, ...]. A layer may lack either.

_templates: weakref.WeakKeyDictionary[Any, tuple[torch.dtype, list[_Pair]]] = weakref.WeakKeyDictionary()


def mixers_of(model: PreTrainedModel) -> list[Any]:
    """The module of each recurrent layer that holds its state. In every family it is the one with the convolution."""
    layers = architecture_of(model.config).recurrent_layers
    mixers = [
        module
        for module in (model.get_decoder().modules() if layers else ())
        if getattr(module, "layer_idx", None) in layers
        and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    ]
    if len(mixers) != len(layers):
        raise unsupported(model.config, "its recurrent layers are of an unknown kind")
    return mixers


def resumes_token_by_token(mixer: Any) -> bool:
    """Mamba 1, as in Jamba, goes on from a state only one token at a time."""
    return hasattr(mixer, "dt_proj")


@torch.no_grad()
def templates_of(model: PreTrainedModel) -> list[_Pair]:
    """The shapes and types of one sequence's state, as tensors without data. They are found by running each layer."""
    if (known := _templates.get(model.base_model)) is None or known[0] != model.dtype:
        size, pairs = model.config.get_text_config(decoder=True).hidden_size, list[_Pair]()
        for mixer in mixers_of(model):
            hidden = torch.zeros(1, 2, size, dtype=model.dtype, device=next(mixer.parameters()).device)
            if hidden.is_meta and hasattr(mixer, "_hf_hook"):  # It is offloaded, and moves its input itself.
                hidden = torch.zeros_like(hidden, device="cpu")
            window, state = _run(mixer.forward, mixer.layer_idx, hidden, (None, None))[1]
            pairs.append((_map(window, lambda own: own.to("meta")), _map(state, lambda own: own.to("meta"))))
        known = _templates[model.base_model] = model.dtype, pairs
    return known[1]


def state_size(model: PreTrainedModel) -> int:
    return sum(each.numel() for pair in templates_of(model) for each in pair if each is not None)


class Recurrence:
    """The state of each sequence of a batch. It is replaced and never changed, so copies can share it."""

    def __init__(self, layers: Sequence[_Pair]) -> None:
        self._layers = list(layers)

    @classmethod
    def of(cls, states: Sequence[Tensor | None], base: Any) -> "Recurrence":
        """None is the state before any token. base is the model's base_model, which has been attached."""
        templates = _templates[base][1]
        sizes = [each.numel() for pair in templates for each in pair if each is not None]
        rows = torch.stack([torch.zeros(sum(sizes)) if state is None else state for state in states])
        pieces = iter(rows.split(sizes, dim=1))

        def take(template: Tensor) -> Tensor:
            return next(pieces).reshape(-1, *template.shape[1:]).to(template.dtype)

        return cls([(_map(window, take), _map(state, take)) for window, state in templates])

    def copy(self) -> "Recurrence":
        return Recurrence(self._layers)

    def state_of(self, row: int) -> Tensor:
        return torch.cat(
            [each[row].flatten().float().cpu() for pair in self._layers for each in pair if each is not None]
        )

    def rows(self, rows: list[int]) -> "Recurrence":
        return Recurrence([_select(pair, rows) for pair in self._layers])

    def followed_by(self, other: "Recurrence") -> "Recurrence":
        return Recurrence(list(map(_concatenated, zip(self._layers, other._layers, strict=True))))

    def advance(
        self, number: int, layer: int, forward: Callable[..., Tensor], hidden: Tensor, real: Tensor | None
    ) -> Tensor:
        """Run one layer over hidden [B, N, width]. real [B, N], on the CPU, is False for padding."""
        if real is None or real.all():
            output, self._layers[number] = _run(forward, layer, hidden, self._layers[number])
            return output
        # Padding would push the document out of the window and decay the state, so rows run without theirs.
        output, pairs, order = torch.zeros_like(hidden), [], []
        for pattern in real.unique(dim=0):
            rows, tokens = (real == pattern).all(dim=1).nonzero()[:, 0], pattern.nonzero()[:, 0]
            pair = _select(self._layers[number], rows.tolist())
            if len(tokens):
                output[rows[:, None], tokens], pair = _run(forward, layer, hidden[rows[:, None], tokens], pair)
            pairs.append(pair)
            order += rows.tolist()
        self._layers[number] = _select(_concatenated(pairs), torch.tensor(order).argsort().tolist())
        return output


def attach_recurrent_layers(model: PreTrainedModel) -> list[Callable[[], None]]:
    """Make the recurrent layers keep their state in kvpack's caches. Returns what undoes that."""
    templates_of(model)
    undoing: list[Callable[[], None]] = []
    for number, mixer in enumerate(mixers_of(model)):
        undoing.append(functools.partial(_restore_forward, mixer, vars(mixer).get("forward")))
        resuming = mixer.forward
        if resumes_token_by_token(mixer):
            resuming = functools.partial(_token_by_token, mixer.forward, mixer.layer_idx)
        mixer.forward = functools.partial(_forward, mixer.forward, resuming, number, mixer.layer_idx)
    return undoing


def _restore_forward(mixer: Any, forward: Any) -> None:
    del mixer.forward
    if forward is not None:
        mixer.forward = forward


def _token_by_token(own: Callable[..., Tensor], layer: int, hidden: Tensor, cache: Cache) -> Tensor:
    pieces = hidden.split(1, dim=1) if cache.get_recurrent_state(layer).any() else [hidden]
    return torch.cat([own(piece, cache=cache) for piece in pieces], dim=1)


def _forward(
    own: Callable[..., Tensor], resuming: Callable[..., Tensor], number: int, layer: int, *args: Any, **kwargs: Any
) -> Tensor:
    cache = next((each for each in (*args, *kwargs.values()) if hasattr(each, "recurrence")), None)
    if cache is None:
        return own(*args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]
    return cache.recurrence.advance(number, layer, resuming, hidden, cache.real_tokens)


def _run(forward: Callable[..., Tensor], index: int, hidden: Tensor, pair: _Pair) -> tuple[Tensor, _Pair]:
    layer = _layer_class()()
    if pair[0] is not None:
        layer.update_conv_state(pair[0].to(hidden.device))
    if pair[1] is not None:
        layer.update_recurrent_state(pair[1].to(hidden.device, copy=True))  # A fused step changes it in place.
    output = forward(hidden, cache=Cache(layers=[layer] * (index + 1)))
    return output, (layer.conv_states[0], layer.recurrent_states[0])


@functools.cache
def _layer_class() -> Any:
    """Made on first use, since older versions of transformers lack its base class."""
    from transformers.cache_utils import LinearAttentionLayer

    class Layer(LinearAttentionLayer):  # type: ignore[misc]
        def update_recurrent_state(self, states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
            """transformers copies the new state over the old, which a gradient still needs."""
            self.recurrent_states[state_idx], self.is_recurrent_states_initialized[state_idx] = states, True
            return states

    return Layer


def _map(tensor: Tensor | None, function: Callable[[Tensor], Tensor]) -> Tensor | None:
    return None if tensor is None else function(tensor)


def _select(pair: _Pair, rows: list[int]) -> _Pair:
    return _map(pair[0], lambda own: own[rows]), _map(pair[1], lambda own: own[rows])


def _concatenated(pairs: Sequence[_Pair]) -> _Pair:
    def joined(tensors: Sequence[Any]) -> Tensor | None:
        return _map(tensors[-1], lambda last: torch.cat([each.to(last.device) for each in tensors]))

    return joined([pair[0] for pair in pairs]), joined([pair[1] for pair in pairs])
