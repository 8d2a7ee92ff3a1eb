"""Attach kvpack's attention to a stock model, and take it off again.

A hook before the base model's forward pass checks the call and moves the positions behind the document. `PackCache`
returns handles in place of keys and values, which only `_attention` opens. A hook after the pass checks that every
layer read the pack.
"""

import copy
import functools
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvpack.engines.context import Context
from kvpack.engines.models import stop_ids_in
from kvpack.engines.transformers.architecture import unsupported, unwrap
from kvpack.engines.transformers.cache import ASK_AGAIN, CACHE_ARGUMENT, Handle, PackCache
from kvpack.engines.transformers.devices import input_device, without_dropout
from kvpack.engines.transformers.recurrence import attach_recurrent_layers, templates_of
from kvpack.errors import GenerationError, ModelError

# The name that kvpack's attention is registered under, for each implementation that it can wrap.
_NAMES = {own: f"kvpack_{own}" for own in ("sdpa", "eager", "flex_attention", *(f"flash_attention_{n}" for n in "234"))}
_OWN = {ours: own for own, ours in _NAMES.items()}
_ORIGINAL = "original_inv_freq"  # The ending of the buffers that hold a rotary module's unscaled frequencies.

_lock = threading.Lock()
# Rotary modules and mask functions are not passed the cache, so they find that of this thread's forward pass here.
_running: ContextVar[PackCache | None] = ContextVar("kvpack_running", default=None)
# Puts a model back in training mode when this thread's pass ends.
_restoring: ContextVar[ExitStack | None] = ContextVar("kvpack_restoring", default=None)


def inputs_for(
    model: PreTrainedModel, contexts: Context | Sequence[Context], turns: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """Keyword arguments for model.generate or model(...): the turns padded on the left, and a fresh cache.

    There is one context for all the turns, or one for each.
    """
    attach(model)
    cache = PackCache([contexts] if isinstance(contexts, Context) else contexts, model.base_model)
    return padded(model, turns) | {CACHE_ARGUMENT: cache}


def padded(model: PreTrainedModel, turns: Sequence[Sequence[int]]) -> dict[str, Any]:
    width = max(map(len, turns))
    pad = min(stop_ids(model), default=0)
    input_ids = [[pad] * (width - len(turn)) + list(turn) for turn in turns]
    mask = [[0] * (width - len(turn)) + [1] * len(turn) for turn in turns]
    device = input_device(model)
    return {"input_ids": torch.tensor(input_ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def stop_ids(model: PreTrainedModel, tokenizer: Any = None) -> set[int]:
    return stop_ids_in(model.generation_config.eos_token_id) | stop_ids_in(getattr(tokenizer, "eos_token_id", None))


def check_attachable(model: PreTrainedModel) -> None:
    # Many models take an attention function without declaring it. transformers then tells from their source.
    if not (model.is_backend_compatible() or model._can_set_attn_implementation()):
        raise unsupported(model.config, "it does not take an attention function from transformers")


def attach(model: PreTrainedModel) -> None:
    """Let the model read packs. Calls without a pack still run its own attention. Attaching twice does nothing."""
    config = model.config.get_text_config(decoder=True)
    with _lock:
        own = _OWN.get(config._attn_implementation, config._attn_implementation)
        if own not in _NAMES or own not in AttentionMaskInterface():
            raise ModelError(
                f"kvpack cannot run beside {own} attention. Load the model with attn_implementation='sdpa'."
            )
        check_attachable(model)
        AttentionInterface.register(_NAMES[own], functools.partial(_attention, own))
        AttentionMaskInterface.register(_NAMES[own], functools.partial(_mask, AttentionMaskInterface()[own]))
        config._attn_implementation = _NAMES[own]
        if hasattr(model, "_kvpack_hooks"):
            if model._kvpack_undo:
                templates_of(model)  # The recurrent state follows the model's dtype, which may have changed.
            return
        base, model._kvpack_undo = model.base_model, attach_recurrent_layers(model)
        model._kvpack_hooks = [
            base.register_forward_pre_hook(_before_forward, with_kwargs=True),
            base.register_forward_hook(_after_forward, with_kwargs=True, always_call=True),
            *(
                module.register_forward_hook(functools.partial(_after_rotary, path), with_kwargs=True)
                for path, module in rotary_modules(model)
            ),
        ]
        model.prepare_inputs_for_generation = types.MethodType(_checked_preparation(type(model)), model)


def detach(model: Any) -> None:
    """Remove all that kvpack has attached to a model. Caches that were prepared for it raise from then on."""
    model = unwrap(model)
    config = model.config.get_text_config(decoder=True)
    with _lock:
        config._attn_implementation = _OWN.get(config._attn_implementation, config._attn_implementation)
        if hasattr(model, "_kvpack_hooks"):
            for hook in model._kvpack_hooks:
                hook.remove()
            for undo in model._kvpack_undo:
                undo()
            del model._kvpack_hooks, model._kvpack_undo, model.prepare_inputs_for_generation


def _cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackCache | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, PackCache)), None)


def _before_forward(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = _cache_in(args, kwargs)
    _running.set(cache)
    if cache is None:
        return None
    input_ids = args[0] if args else kwargs.get("input_ids")
    if cache.owner is not base or cache.shared.dtype != base.dtype:
        raise GenerationError(f"This cache was prepared for another model or dtype. {ASK_AGAIN}")
    if base.config.get_text_config(decoder=True)._attn_implementation not in _OWN:
        raise GenerationError(f"The model's attention was switched after this cache was prepared. {ASK_AGAIN}")
    if input_ids is None or len(args) > 1 or kwargs.get("pixel_values") is not None:
        raise GenerationError("A pack takes text alone, as input_ids. Pass on what prepare returns, as keywords.")
    if not isinstance(kwargs.get(CACHE_ARGUMENT), PackCache):
        raise GenerationError(f"This version of transformers takes the cache as {CACHE_ARGUMENT}=.")
    if kwargs.get("use_cache") is False:
        raise GenerationError("A pack is a cache, so it cannot run with use_cache=False. Pass use_cache=True.")
    positions = cache.begin(input_ids, kwargs.get("attention_mask"), kwargs.get("position_ids"))
    _restoring.set(stack := ExitStack())
    stack.enter_context(without_dropout(cache.modules))
    # The model gets no mask, since kvpack itself hides the padding from attention and from recurrent layers.
    return args, {**kwargs, "position_ids": positions, "attention_mask": None}


def _attention(
    own: str, module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """query [B, H × G, N, D] -> [B, N, H × G, D]. Without a pack, the model's own implementation runs."""
    if not isinstance(key, Handle):
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        module = _AsLoaded(module, own) if "flash" in own else module
        return ALL_ATTENTION_FUNCTIONS.get_interface(own, eager)(module, query, key, value, attention_mask, **kwargs)

    assert key.cache.step is not None
    options = {
        "scale": kwargs.get("scaling") or query.shape[-1] ** -0.5,
        # transformers 5.17 lets Gemma 2 run under sdpa, which ignores the cap. A pack follows the model as it runs.
        "softcap": None if own == "sdpa" else kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
        "module": module,
    }
    # Autocast would take the logits in 16 bits.
    device_type = query.device.type
    with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
        output = key.cache.step.attend(key.layer, key.cache.widened_query(query), key.states, value.states, **options)
    return key.cache.narrowed(output, query.shape[-1]).contiguous(), None


class _AsLoaded:
    """A module whose configuration names its own attention again. transformers finds the flash kernel by that name."""

    def __init__(self, module: torch.nn.Module, own: str) -> None:
        self._module, self.config = module, object.__new__(type(module.config))
        vars(self.config).update(vars(module.config), _attn_implementation_internal=own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _mask(own: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's mask would grow with the square of a turn. kvpack's attention makes its own, a tile at a time."""
    return own(*args, **kwargs) if _running.get() is None else None


def _after_forward(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    _running.set(None)
    if (stack := _restoring.get()) is not None:
        stack.close()
    if output is not None and (cache := _cache_in(args, kwargs)) is not None:
        cache.end()


def _checked_preparation(model_class: Any) -> Any:
    original = model_class.prepare_inputs_for_generation

    @functools.wraps(original)  # generate reads the signature to see which arguments are allowed.
    def prepare_inputs_for_generation(model: PreTrainedModel, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache = _cache_in(args, kwargs)
        mask = kwargs.get("attention_mask")
        # A mask that is longer than the ids means that the caller passes the new tokens alone, on purpose.
        is_whole = mask is None or mask.shape[-1] == input_ids.shape[1]
        if cache is not None and is_whole and kwargs.get("is_first_iteration", True):
            cache.check_continues(input_ids)
        inputs = original(model, input_ids, *args, **kwargs)
        if cache is not None and _cache_in((), inputs) is None:
            raise GenerationError("The model dropped its cache at this length, and the pack with it. Shorten the turn.")
        return inputs

    return prepare_inputs_for_generation


def rotary_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, module in model.named_modules():
        if any(buffer.endswith(_ORIGINAL) for buffer in module._buffers):
            yield name, module


def frequencies_of(model: torch.nn.Module) -> dict[str, list[float]]:
    """The unscaled buffers: dynamic and LongRoPE models overwrite their working copy as they run."""
    return {
        f"{path}.{name}": buffer.tolist()
        for path, module in rotary_modules(model)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if name.endswith(_ORIGINAL)
    }


def _after_rotary(path: str, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """Rotate queries at the frequencies that the stored keys were made with.

    `model.to(torch.bfloat16)` rounds the frequencies along with the weights. The model alone hardly notices, since its
    keys and queries rotate alike. Against stored keys, an error of 0.4% is several radians after a thousand tokens.
    """
    if (cache := _running.get()) is None:
        return None
    if path not in cache.rotary_twins:
        cache.rotary_twins[path] = _with_frequencies(cache.shared.frequencies, path, module)
    twin = cache.rotary_twins[path]
    return None if twin is None else type(module).forward(twin, *args, **kwargs)


def _with_frequencies(frequencies: dict[str, list[float]], path: str, module: Any) -> Any:
    """A copy of a rotary module that has these frequencies, or None if they are its own."""
    wanted = {name: frequencies[f"{path}.{name}"] for name in module._buffers if f"{path}.{name}" in frequencies}
    if all(module._buffers[name].tolist() == values for name, values in wanted.items()):
        return None
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    for name, values in wanted.items():
        for buffer in (name, name.replace(_ORIGINAL, "inv_freq")):
            twin._buffers[buffer] = torch.tensor(values, device=module._buffers[name].device)
    return twin
