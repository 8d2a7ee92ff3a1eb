"""Attach kvpack's attention to a stock model, and take it off again."""

import functools
import threading
import types
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvpack.engines.transformers.architecture import unsupported, unwrap
from kvpack.engines.transformers.attention import attention
from kvpack.engines.transformers.cache import ASK_AGAIN, CACHE_ARGUMENT, PackCache
from kvpack.engines.transformers.evaluating import without_dropout
from kvpack.engines.transformers.frequencies import rotary_modules, twin_with
from kvpack.engines.transformers.recurrence import take_over, templates_of
from kvpack.errors import GenerationError, ModelError

# Our name for each implementation that we can stand in front of.
_NAMES = {own: f"kvpack_{own}" for own in ("sdpa", "eager", "flex_attention", *(f"flash_attention_{n}" for n in "234"))}
_OWN = {ours: own for own, ours in _NAMES.items()}

_lock = threading.Lock()
# Rotary modules and mask functions are not passed the cache, so they find that of this thread's forward pass here.
_running: ContextVar[PackCache | None] = ContextVar("kvpack_running", default=None)
# Puts a model back in training mode when this thread's pass ends.
_restoring: ContextVar[ExitStack | None] = ContextVar("kvpack_restoring", default=None)


def check_attachable(model: PreTrainedModel) -> None:
    # Many models take one without declaring it. transformers then tells from their source.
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
        AttentionInterface.register(_NAMES[own], functools.partial(attention, own))
        AttentionMaskInterface.register(_NAMES[own], functools.partial(_mask, AttentionMaskInterface()[own]))
        config._attn_implementation = _NAMES[own]
        if hasattr(model, "_kvpack_hooks"):
            if model._kvpack_undoing:
                templates_of(model)  # Its dtype may have changed.
            return
        base, model._kvpack_undoing = model.base_model, take_over(model)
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
            for undo in model._kvpack_undoing:
                undo()
            del model._kvpack_hooks, model._kvpack_undoing, model.prepare_inputs_for_generation


def _cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackCache | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, PackCache)), None)


def _before_forward(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = _cache_in(args, kwargs)
    _running.set(cache)
    if cache is None:
        return None
    input_ids = args[0] if args else kwargs.get("input_ids")
    if cache.owner is not base or cache.like.dtype != base.dtype:
        raise GenerationError(f"This cache was prepared for another model or dtype. {ASK_AGAIN}")
    if base.config.get_text_config(decoder=True)._attn_implementation not in _OWN:
        raise GenerationError(f"The model's attention was switched after this cache was prepared. {ASK_AGAIN}")
    if input_ids is None or len(args) > 1 or kwargs.get("pixel_values") is not None:
        raise GenerationError("A pack takes text alone, as input_ids. Pass on what pack.prepare returns, as keywords.")
    if not isinstance(kwargs.get(CACHE_ARGUMENT), PackCache):
        raise GenerationError(f"This version of transformers takes the cache as {CACHE_ARGUMENT}=.")
    if kwargs.get("use_cache") is False:
        raise GenerationError("A pack is a cache, so it cannot run with use_cache=False. Pass use_cache=True.")
    positions = cache.begin(input_ids, kwargs.get("attention_mask"), kwargs.get("position_ids"))
    _restoring.set(stack := ExitStack())
    stack.enter_context(without_dropout(cache.modules))
    # kvpack keeps padding from attention and from the recurrent layers itself.
    return args, {**kwargs, "position_ids": positions, "attention_mask": None}


def _mask(own: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's mask would grow with the square of a turn. kvpack's attention makes its own, a tile at a time."""
    return own(*args, **kwargs) if _running.get() is None else None


def _after_forward(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    _running.set(None)
    if (stack := _restoring.get()) is not None:
        stack.close()
    if output is not None and (cache := _cache_in(args, kwargs)) is not None:
        cache.end()


def _after_rotary(path: str, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    if (cache := _running.get()) is None:
        return None
    if path not in cache.rotary_twins:
        cache.rotary_twins[path] = twin_with(cache.like.frequencies, path, module)
    twin = cache.rotary_twins[path]
    return None if twin is None else type(module).forward(twin, *args, **kwargs)


def _checked_preparation(model_class: Any) -> Any:
    original = model_class.prepare_inputs_for_generation

    @functools.wraps(original)  # generate reads the signature to see which arguments are allowed.
    def prepare_inputs_for_generation(
        model: PreTrainedModel, input_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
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
