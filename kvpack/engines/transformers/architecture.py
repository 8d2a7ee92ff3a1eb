"""What a model's configuration tells without its weights: its design, its size, and whether kvpack can use it."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Cache,
    PreTrainedConfig,
    PreTrainedModel,
)

from kvpack.engines.models import Architecture
from kvpack.errors import ModelError

# The tests compare each of these with the stock model's logits. Any other has to pass a check once it is loaded.
TESTED_FAMILIES = frozenset(
    {
        *("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3"),
        *("smollm3", "olmo2", "gpt2", "gpt_oss", "granite", "cohere", "glm4", "gpt_neox"),
    }
)

# The tests cover these only with the newest transformers, so each is checked once it is loaded.
CHECKED_FAMILIES = frozenset(
    {
        *("qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "jamba", "gemma3n_text", "gemma4_text"),
        *("ministral3", "qwen2_5_vl_text", "qwen3_vl_text"),
    }
)

_UNSUPPORTED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    # A slot needs a key and a value for each head, which is 9 to 70 times the latent vector of a token.
    "kv_lora_rank": "it uses latent attention, whose own cache is already smaller than a pack would be",
    "alibi": "it uses ALiBi positions",
    "attention_chunk_size": "it uses chunked attention",
    "lru_width": "its recurrent layers are of an unknown kind",
}
_FULL, _SLIDING = {"full_attention", "attention", "hybrid"}, {"sliding_attention"}
_RECURRENT = {"linear_attention", "conv", "mamba", "hybrid"}
_STATELESS = {"mlp", "moe"}

# A configuration can lead transformers to download kernels from the hub and run them, which kvpack never allows.
_KERNEL_SETTINGS = ("_attn_implementation_internal", "_experts_implementation_internal")
# Any other implementation can come from the hub. So does flash attention, where its package is not installed.
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "flex_attention", "auto", "batched_mm", "grouped_mm")
# Only hub kernels multiply by weights in these formats. transformers can unpack the first kind on loading.
_UNPACKED_FORMATS = ("mxfp4", "mxfp8", "fp8", "metal")
_REFUSED_FORMATS = ("eetq", "nvfp4")


def unwrap(model: Any) -> PreTrainedModel:
    """The transformers model inside a peft or torch.compile wrapper. LoRA layers are part of it."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("Prompt-tuning adapters put tokens before the document. Use a LoRA adapter instead.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ModelError(f"Expected a causal language model; got {type(model).__name__}. Use AutoModelForCausalLM.")
    return model


def unsupported(config: PreTrainedConfig, reason: str) -> ModelError:
    name = config.name_or_path or f"this {config.model_type} model"
    return ModelError(f"kvpack cannot use {name}: {reason}. For models that work, run: kvpack models")


def check_config(config: PreTrainedConfig) -> None:
    """Refuse all that can be refused without the weights."""
    architecture_of(config)
    for own in _with_nested(config):
        if any("/" in str(getattr(own, setting, None)) for setting in _KERNEL_SETTINGS):
            raise unsupported(config, "it asks for code from the hub")
        if (method := method_of(own)) in _REFUSED_FORMATS or (method == "fbgemm_fp8" and torch.xpu.is_available()):
            raise unsupported(config, f"its {method} weights need code from the hub")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise unsupported(config, "it is not a causal language model")


def architecture_of(config: PreTrainedConfig) -> Architecture:
    """Read a model's design from its configuration alone, so that a refusal needs no weights."""
    text = config.get_text_config(decoder=True)
    for setting, reason in _UNSUPPORTED_SETTINGS.items():
        if getattr(config, setting, None) or getattr(text, setting, None):
            raise unsupported(config, reason)
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported(config, "its attention is not causal")
    for setting in ("num_attention_heads", "num_hidden_layers", "max_position_embeddings"):
        if not isinstance(getattr(text, setting, None), int):
            raise unsupported(config, f"it is no transformer of a known kind (its configuration has no {setting})")
    rope, kinds = getattr(text, "rope_parameters", None) or {}, _kinds(config, text)
    attending = [layer for layer, kind in enumerate(kinds) if kind in _FULL | _SLIDING]
    cached = [layer for layer in attending if layer < len(kinds) - (getattr(text, "num_kv_shared_layers", 0) or 0)]
    # A layer without keys of its own reads those of the last layer of its kind that has some.
    sources = [max((own for own in cached if own <= at and kinds[own] == kinds[at]), default=None) for at in attending]
    if None in sources:
        raise unsupported(config, "its layers read another model's keys")
    windows = _windows(config, text, [kinds[layer] for layer in cached])
    num_heads, head_size, fold = _heads(config, text, dict(zip(cached, windows, strict=True)))
    return Architecture(
        family=text.model_type,
        num_heads=num_heads,
        num_query_heads=text.num_attention_heads,
        head_size=head_size,
        windows=windows,
        # Dynamic NTK scaling starts past max_position_embeddings, so this limit also keeps it from moving the keys.
        max_positions=text.max_position_embeddings,
        rope_switch=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
        cached_layers=tuple(cached),
        reads=tuple(cached.index(source) for source in sources if source is not None),
        recurrent_layers=tuple(layer for layer, kind in enumerate(kinds) if kind in _RECURRENT),
        fold=fold,
    )


def _kinds(config: PreTrainedConfig, text: PreTrainedConfig) -> list[str]:
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    kinds = list(kinds or [usual] * text.num_hidden_layers)
    if others := set(kinds) - _FULL - _SLIDING - _RECURRENT - _STATELESS:
        raise unsupported(config, f"it has layers of type {', '.join(sorted(others))}")
    if set(kinds).isdisjoint(_FULL | _SLIDING):
        raise unsupported(config, "it has no attention, so there is no layer to shrink")
    if not (_RECURRENT.isdisjoint(kinds) or hasattr(Cache, "get_recurrent_state")):
        raise ModelError("A model with recurrent layers needs a newer transformers: pip install 'transformers~=5.27.0'")
    return kinds


def _heads(config: PreTrainedConfig, text: PreTrainedConfig, windows: dict[int, int | None]) -> tuple[int, int, int]:
    """The number and size of the key heads that a pack has in every layer, and the architecture's fold.

    Gemma 4's sliding layers have smaller heads than its others, and in the large models more of them.
    """
    is_mixed = getattr(text, "is_heterogeneous", False)
    own = {layer: text.per_layer_config[layer] if is_mixed else text for layer in windows}
    counts = {at: getattr(each, "num_key_value_heads", None) or text.num_attention_heads for at, each in own.items()}
    usual = text.hidden_size // text.num_attention_heads
    sizes = {layer: getattr(each, "head_dim", None) or usual for layer, each in own.items()}
    size, fewest = max(sizes.values()), min(counts.values())
    smaller, ratio = [layer for layer in own if sizes[layer] < size], size // min(sizes.values())
    can_fold = all(sizes[layer] * ratio == size and counts[layer] % (ratio * fewest) == 0 for layer in smaller)
    fold = ratio if can_fold else 1
    stored = [counts[layer] // (fold if layer in smaller else 1) for layer in own]
    if any(max(stored) % count for count in stored) or any(windows[layer] is None for layer in smaller):
        raise unsupported(config, "its layers differ in their key heads, in a way that a pack cannot hold")
    return max(stored), size, fold


def _windows(config: PreTrainedConfig, text: PreTrainedConfig, kinds: list[str]) -> tuple[int | None, ...]:
    window = getattr(text, "sliding_window", None)
    if window and window >= text.max_position_embeddings:
        window = None
    windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if None not in windows:
        raise unsupported(config, f"every layer slides over the last {window:,} tokens, so there is no layer to shrink")
    return windows


def without_hub_kernels(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy that asks only for what transformers has built in. from_pretrained also needs use_kernels=False."""
    config = copy.deepcopy(config)
    for own in _with_nested(config):
        for setting in _KERNEL_SETTINGS:
            if getattr(own, setting, None) not in _BUILT_IN_KERNELS:
                setattr(own, setting, None)
        if method_of(own) in _UNPACKED_FORMATS and isinstance(own.quantization_config, dict):
            own.quantization_config["dequantize"] = True
    return config


def _with_nested(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _with_nested(value)


def method_of(config: PreTrainedConfig) -> str | None:
    """The library that a model's weights are quantised with, such as "gptq"."""
    own = getattr(config, "quantization_config", None)
    method = own.get("quant_method", "bitsandbytes") if isinstance(own, dict) else getattr(own, "quant_method", None)
    return getattr(method, "value", method)


def _stored_bits(config: PreTrainedConfig) -> int | None:
    """The bits of a checkpoint's quantised weights. Where it does not say, 4, so that no model is refused wrongly."""
    if not (own := getattr(config, "quantization_config", None)):
        return None
    own = own if isinstance(own, dict) else own.to_dict()
    if own.get("dequantize"):  # They are unpacked on loading.
        return None
    groups = [
        group.get("weights") or {} for group in (own.get("config_groups") or {}).values() if isinstance(group, dict)
    ]
    is_8 = own.get("load_in_8bit") or "fp8" in str(own.get("quant_method"))
    return own.get("bits") or min((group.get("num_bits", 4) for group in groups), default=8 if is_8 else 4)


def loader_for(config: PreTrainedConfig) -> Any:
    """Some models come only inside a wrapper that also takes pictures."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def empty_model(config: PreTrainedConfig) -> Any:
    """The model's layers without their weights, which takes no memory."""
    with init_empty_weights(include_buffers=False):
        model = loader_for(config).from_config(without_hub_kernels(config), trust_remote_code=False)
    model.tie_weights()
    return model


def weight_bytes(empty: Any, dtype: torch.dtype, bits: int | None = None) -> int:
    """A lower bound. Quantising leaves the embeddings as they are, and on loading also fused experts."""
    embeddings = {
        id(weight)
        for own in (empty.get_input_embeddings(), empty.get_output_embeddings())
        if own
        for weight in own.parameters()
    }
    linear = {id(module.weight) for module in empty.modules() if isinstance(module, torch.nn.Linear)} - embeddings
    stored = _stored_bits(empty.config)

    def size(weight: torch.Tensor) -> float:
        if stored and weight.ndim > 1 and id(weight) not in embeddings:
            return stored / 8
        return bits / 8 if bits and id(weight) in linear else dtype.itemsize

    return round(sum(weight.numel() * size(weight) for weight in empty.parameters()))
