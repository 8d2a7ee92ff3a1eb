"""Describe a loaded model as a `ModelIdentity`: quickly, and alike in any dtype, on any device and from any folder."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from accelerate.utils import align_module_device, has_offloaded_params
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.engines.identity import json_hash, sample_places, tokenizer_hash, weight_label
from kvpack.engines.models import GGUF, ModelSpec, cached_commit, is_gguf, portable_name, safetensors_of
from kvpack.engines.prompt import fast_tokenizer
from kvpack.engines.transformers.architecture import architecture_of, method_of
from kvpack.engines.transformers.hooks import frequencies_of
from kvpack.engines.transformers.recurrence import state_size
from kvpack.format.header import ModelIdentity

# Settings that change keys or attention, and that neither the weights nor the rotary frequencies reveal.
_ATTENTION_SETTINGS = (
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier", "embedding_multiplier"),
    *("residual_multiplier", "no_rope_layers", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
)
_ROPE_SETTINGS = ("rope_type", "factor", "attention_factor", "long_factor")
# The attribute that keeps a quantised weight's samples. Whatever changes one, such as merging an adapter, replaces it.
_KNOWN = "_kvpack_samples"


@torch.no_grad()
def identify(model: PreTrainedModel, tokenizer: Any) -> ModelIdentity:
    """The weights are sampled anew on each call: they can change in place, and an adapter can be switched."""
    architecture = architecture_of(model.config)
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    attention = {name: getattr(config, name, None) for name in _ATTENTION_SETTINGS}
    if rope.get("rope_type", "default") != "default":
        attention |= {name: rope.get(name) for name in _ROPE_SETTINGS}
    is_packed = (hasattr(own, "weight_packed") for own in model.modules())
    if method_of(model.config) == "compressed-tensors" and any(is_packed):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device))  # Its first pass unpacks the layers.
    weights = sorted(_sample_weights(model, model.dtype), key=lambda weight: weight[0])
    spec = _spec_of(model)
    identity = ModelIdentity(
        name=spec.name or "",
        revision=spec.revision,
        adapter=spec.adapter,
        dtype=str(model.dtype).removeprefix("torch."),
        family=architecture.family,
        heads=architecture.num_heads,
        head_size=architecture.head_size,
        windows=architecture.windows,
        attention=msgspec.json.decode(msgspec.json.encode({k: v for k, v in attention.items() if v is not None})),
        frequencies=frequencies_of(model),
        tokenizer=tokenizer_hash(fast_tokenizer(tokenizer)),
        weight_layout=json_hash([label for label, _ in weights]),
        weight_samples=torch.cat([sample for _, sample in weights]).view(torch.uint8).numpy().tobytes(),
        quantization=str(spec.quantize) if spec.quantize else GGUF if is_gguf(spec.name) else method_of(model.config),
        state_size=state_size(model),
    )
    # A GGUF that was loaded for the packs of its original passes for that, until its weights are changed.
    samples, original = getattr(model, "_kvpack_original", (None, identity))
    if samples != identity.weight_samples:
        return identity
    names = ("name", "revision", "quantization", "family", "weight_samples")
    return msgspec.structs.replace(identity, **{name: getattr(original, name) for name in names})


def _spec_of(model: PreTrainedModel) -> ModelSpec:
    """transformers 5.27 forgets the revision that it loaded. Unless kvpack did the loading, main is the best guess."""
    if (known := getattr(model, "_kvpack_spec", None)) is not None:
        return known
    name = model.config.name_or_path
    return ModelSpec(portable_name(name), getattr(model.config, "_commit_hash", None) or cached_commit(name, None))


def _sample_weights(module: Any, dtype: torch.dtype, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """A label and samples for every weight in use, named as if idle adapters had never been loaded."""
    if hasattr(module, "adapter_layer_names"):  # A peft layer, or a module that peft trains whole.
        yield from _sample_adapted(module, dtype, path)
        return
    if is_quantised_linear(module):
        yield weight_label(f"{path}weight", (module.out_features, module.in_features)), _sample_linear(module, dtype)
        if getattr(module, "bias", None) is not None:
            yield _sample(f"{path}bias", module.bias)
        return
    if has_offloaded_params(module):
        with align_module_device(module, "cpu"):
            yield from list(_sample_own(module, path))
    else:
        yield from _sample_own(module, path)
    for name, child in module.named_children():
        yield from _sample_weights(child, dtype, f"{path}{name}.")


def _sample_adapted(module: Any, dtype: torch.dtype, path: str) -> Iterator[tuple[str, Tensor]]:
    yield from _sample_weights(getattr(module, "base_layer", None) or module.original_module, dtype, path)
    is_idle = module.disable_adapters or getattr(module, "merged", False)
    for index, adapter in enumerate([] if is_idle else module.active_adapters):
        for name in (*module.adapter_layer_names, "scaling"):
            holder = getattr(module, name, ())
            if adapter in holder:
                weight, label = holder[adapter], f"{path}{name}.{index}."
                if isinstance(weight, torch.nn.Module):
                    yield from _sample_weights(weight, dtype, label)
                else:
                    yield _sample(label, torch.as_tensor(weight, dtype=torch.float32))


def _sample_own(module: torch.nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
    return (_sample(path + name, weight) for name, weight in module._parameters.items() if weight is not None)


def _sample(name: str, weight: Tensor) -> tuple[str, Tensor]:
    if weight.is_meta:  # A dry run has the model without its weights.
        samples = torch.zeros_like(_sample_indices(1, torch.device("cpu")))
    else:  # Quantised weights outside a linear layer, such as packed experts, are sampled as they are stored.
        plain = weight.dequantize() if type(weight.data) is not Tensor else weight
        samples = plain.reshape(-1).index_select(0, _sample_indices(plain.numel(), plain.device))
    return weight_label(name, weight.shape), samples.to("cpu", torch.bfloat16)


@functools.cache
def _sample_indices(size: int, device: torch.device) -> Tensor:
    return torch.from_numpy(sample_places(size)).to(device)


def is_quantised_linear(module: Any) -> bool:
    if not isinstance(getattr(module, "in_features", None), int) or not hasattr(module, "out_features"):
        return False
    weight = module._parameters.get("weight")
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.element_size() > 1
    return not is_plain or hasattr(module, "quantization_scheme")


def _sample_linear(module: Any, dtype: torch.dtype) -> Tensor:
    """Samples of a quantised layer's matrix. Each library packs it otherwise, but all can multiply by it."""
    tensors = [*module._parameters.values(), *module._buffers.values()]
    stored = max((each for each in tensors if each is not None), key=lambda each: each.numel())
    if (known := getattr(stored, _KNOWN, None)) is None:
        places = _sample_indices(module.in_features * module.out_features, stored.device)
        inputs = torch.zeros(len(places) + 1, module.in_features, dtype=dtype, device=stored.device)
        inputs[torch.arange(len(places)), places % module.in_features] = 1
        bias, module.bias = getattr(module, "bias", None), None
        try:
            known = module(inputs)[torch.arange(len(places)), places // module.in_features].to("cpu", torch.bfloat16)
        finally:
            module.bias = bias
        setattr(stored, _KNOWN, known)
    return known


def remember_originals(model: torch.nn.Module, name: str, revision: str | None) -> None:
    """Give each layer that was just quantised the samples of its weights in the checkpoint.

    The model then has the identity of the unquantised one. Samples of the rounded weights could not show that: the
    rounding is larger than what a fine-tune changes.
    """
    files = [safe_open(path, "pt") for path in safetensors_of(name, revision) if path is not None]
    keys = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (It is no dict.)
    for path, module in model.named_modules():
        if is_quantised_linear(module) and (key := _key_of(f"{path}.weight", keys)):
            stored, size = keys[key].get_slice(key), module.in_features * module.out_features
            places = [divmod(at, module.in_features) for at in sample_places(size).tolist()]
            # GPT-2's layers hold their matrices transposed.
            is_transposed = getattr(module, "source_cls", None) not in (None, torch.nn.Linear)
            if stored.get_shape() == [module.out_features, module.in_features] and not is_transposed:
                samples = [stored[row : row + 1][0, column] for row, column in places]
                setattr(module.weight, _KNOWN, torch.stack(samples).bfloat16())


def _key_of(name: str, keys: dict[str, Any]) -> str | None:
    """A multimodal checkpoint may have its wrappers in another order than the loaded model."""
    if name in keys:
        return name
    words = set(name.split(".")) - {"model", "language_model"}
    ending = name[name.find("layers.") :]
    found = [key for key in keys if key.endswith(ending) and set(key.split(".")) - {"model", "language_model"} == words]
    return found[0] if len(found) == 1 else None
