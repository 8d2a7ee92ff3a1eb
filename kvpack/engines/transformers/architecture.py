"""What kvpack needs to know of a model's design, and which designs it refuses."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from kvpack.errors import ModelError

# Each of these is held to the stock logits by the tests. Any other family has to pass a check on the loaded model.
TESTED_FAMILIES = frozenset(
    {
        *("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3"),
        *("smollm3", "olmo2", "gpt2", "gpt_oss", "granite", "cohere", "glm4", "gpt_neox"),
    }
)

_UNSUPPORTED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "kv_lora_rank": "it uses latent attention",
    "num_kv_shared_layers": "its layers share their keys and values",
    "kv_sharing_modes": "its layers share their keys and values",
    "alibi": "it uses ALiBi positions",
    "attention_chunk_size": "it uses chunked attention",
    "use_bidirectional_attention": "its attention is not causal",
    "state_size": "it has recurrent layers",
    "mamba_d_state": "it has recurrent layers",
    "lru_width": "it has recurrent layers",
}


@dataclass(frozen=True)
class Architecture:
    family: str
    num_heads: int
    num_query_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """For each layer its sliding window, or None where it sees everything and so can shrink."""
    max_positions: int
    rope_switch: int | None
    """LongRoPE rotates all keys anew once a prompt is longer than this, which a stored cache cannot follow."""

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def full_layers(self) -> list[int]:
        return [layer for layer, window in enumerate(self.windows) if window is None]

    def position_limit(self, num_cached: int) -> int:
        """How long a prompt and its answer may grow, once their first num_cached tokens have been cached."""
        is_below_switch = self.rope_switch is not None and num_cached <= self.rope_switch
        return min(self.rope_switch or 0, self.max_positions) if is_below_switch else self.max_positions

    def room_behind(self, num_cached: int) -> int:
        return self.position_limit(num_cached) - num_cached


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
    return ModelError(f"kvpack cannot use {name}: {reason}. Choose a Llama, Qwen, Mistral, Gemma or Phi-3 model.")


def architecture_of(config: PreTrainedConfig) -> Architecture:
    """Read a model's design from its configuration alone, so that a refusal needs no weights."""
    text = config.get_text_config(decoder=True)
    for setting, reason in _UNSUPPORTED_SETTINGS.items():
        if getattr(config, setting, None) or getattr(text, setting, None):
            raise unsupported(config, reason)
    if getattr(config, "quantization_config", None):
        name = config.name_or_path or "This model"
        raise ModelError(f"{name} has quantised weights, which kvpack does not support. Load it in 16 or 32 bits.")
    for setting in ("num_attention_heads", "num_hidden_layers", "max_position_embeddings"):
        if not isinstance(getattr(text, setting, None), int):
            raise unsupported(config, f"it is not a plain transformer (its configuration has no {setting})")
    rope = getattr(text, "rope_parameters", None) or {}
    return Architecture(
        family=text.model_type,
        num_heads=getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
        num_query_heads=text.num_attention_heads,
        head_size=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        windows=_windows(config, text),
        # Dynamic NTK scaling starts past max_position_embeddings, so this limit also keeps it from moving the keys.
        max_positions=text.max_position_embeddings,
        rope_switch=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
    )


def _windows(config: PreTrainedConfig, text: PreTrainedConfig) -> tuple[int | None, ...]:
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None)
    kinds = kinds or ["sliding_attention" if window else "full_attention"] * text.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise unsupported(config, f"it has layers of type {', '.join(sorted(others))}")
    if window and window >= text.max_position_embeddings:
        window = None
    windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if None not in windows:
        raise unsupported(config, f"every layer slides over the last {window:,} tokens, so there is no layer to shrink")
    return windows
