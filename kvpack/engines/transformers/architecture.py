"""Read a model's design from its configuration, and refuse those that cannot hold a pack."""

from typing import Any

from transformers import Cache, PreTrainedConfig, PreTrainedModel

from kvpack.engines.architecture import Architecture
from kvpack.errors import ModelError

# Each of these is held to the stock logits by the tests. Any other family has to pass a check on the loaded model.
TESTED_FAMILIES = frozenset(
    {
        *("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3"),
        *("smollm3", "olmo2", "gpt2", "gpt_oss", "granite", "cohere", "glm4", "gpt_neox"),
    }
)

# The tests hold these to the stock logits only with the newest transformers, so each is checked once it is loaded.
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
    # A layer that shares reads the last one of its kind that has keys.
    sources = [max((own for own in cached if own <= at and kinds[own] == kinds[at]), default=None) for at in attending]
    if None in sources:
        raise unsupported(config, "its layers read another model's keys")
    windows = _windows(config, text, [kinds[layer] for layer in cached])
    num_heads, head_size = _heads(config, text, dict(zip(cached, windows, strict=True)))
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


def _heads(config: PreTrainedConfig, text: PreTrainedConfig, windows: dict[int, int | None]) -> tuple[int, int]:
    """Their number and size. Gemma 4's sliding layers have smaller heads, which are padded with zeros."""
    is_mixed = getattr(text, "is_heterogeneous", False)
    own = {layer: text.per_layer_config[layer] if is_mixed else text for layer in windows}
    counts = {getattr(each, "num_key_value_heads", None) or text.num_attention_heads for each in own.values()}
    usual = text.hidden_size // text.num_attention_heads
    sizes = {layer: getattr(each, "head_dim", None) or usual for layer, each in own.items()}
    if len(counts) > 1 or any(sizes[layer] < max(sizes.values()) for layer in windows if windows[layer] is None):
        raise unsupported(config, "its layers differ in their numbers of key heads")
    return counts.pop(), max(sizes.values())


def _windows(config: PreTrainedConfig, text: PreTrainedConfig, kinds: list[str]) -> tuple[int | None, ...]:
    window = getattr(text, "sliding_window", None)
    if window and window >= text.max_position_embeddings:
        window = None
    windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if None not in windows:
        raise unsupported(config, f"every layer slides over the last {window:,} tokens, so there is no layer to shrink")
    return windows
