"""Recognise a model quickly, whatever its dtype, device or folder."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.engines.fingerprints import json_hash, tokenizer_hash
from kvpack.engines.mistral import fast_tokenizer
from kvpack.engines.transformers.architecture import architecture_of
from kvpack.engines.transformers.frequencies import frequencies_of
from kvpack.engines.transformers.origin import origin_of
from kvpack.engines.transformers.quantised import is_quantised_linear, method_of, sample_indices, sample_linear
from kvpack.engines.transformers.recurrence import state_size
from kvpack.format.header import ModelIdentity

# Settings that change keys or attention, and that neither the weights nor the rotary frequencies reveal.
_ATTENTION_SETTINGS = (
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier", "embedding_multiplier"),
    *("residual_multiplier", "no_rope_layers", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
)
_ROPE_SETTINGS = ("rope_type", "factor", "attention_factor", "long_factor")


@torch.no_grad()
def identify(model: PreTrainedModel, tokenizer: Any) -> ModelIdentity:
    """The weights are sampled anew on each call: they can change in place, and an adapter can be switched."""
    architecture = architecture_of(model.config)
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    attention = {name: getattr(config, name, None) for name in _ATTENTION_SETTINGS}
    if rope.get("rope_type", "default") != "default":
        attention |= {name: rope.get(name) for name in _ROPE_SETTINGS}
    if method_of(model.config) == "compressed-tensors" and any(
        hasattr(own, "weight_packed") for own in model.modules()
    ):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device))  # Its first pass unpacks the layers.
    weights = sorted(_sample_weights(model, model.dtype), key=lambda weight: weight[0])
    name, revision, adapter, quantize = origin_of(model)
    return ModelIdentity(
        name=name,
        revision=revision,
        adapter=adapter,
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
        quantization=str(quantize) if quantize else method_of(model.config),
        state_size=state_size(model),
    )


def _sample_weights(module: Any, dtype: torch.dtype, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """A label and samples for every weight in use, named as if idle adapters had never been loaded."""
    if hasattr(module, "adapter_layer_names"):  # A peft layer, or a module that peft trains whole.
        yield from _sample_adapted(module, dtype, path)
        return
    if is_quantised_linear(module):
        yield f"{path}weight {module.out_features},{module.in_features}", sample_linear(module, dtype)
        yield from [] if getattr(module, "bias", None) is None else [_sample(f"{path}bias", module.bias)]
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
    if weight.is_meta:  # A forecast has the model without its weights.
        samples = torch.zeros_like(sample_indices(1, torch.device("cpu")))
    else:  # Quantised weights outside a linear layer, such as packed experts, are sampled as they are stored.
        plain = weight.dequantize() if type(weight.data) is not Tensor else weight
        samples = plain.reshape(-1).index_select(0, sample_indices(plain.numel(), plain.device))
    return f"{name} {','.join(map(str, weight.shape))}", samples.to("cpu", torch.bfloat16)
