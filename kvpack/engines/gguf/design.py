"""A GGUF's settings and tensors as transformers has them. This undoes llama.cpp's conversion/, and needs no torch."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from kvpack.engines.gguf.files import Table, Tensor
from kvpack.engines.rotary import frequencies_for
from kvpack.errors import ModelError

# transformers' family for each of llama.cpp's architectures. llama.cpp counts Mistral as Llama.
_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "olmo2", "smollm3", "granite", "phi3", "gemma2")}
_FAMILIES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text", "gemma4": "gemma4_text"}
_INTERLEAVED = ("llama", "smollm3", "granite")

_OUTER = {
    **{"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_INNER = {
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q", "k", "v", "qkv")},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"post_ffw_norm{each}": f"post_feedforward_layernorm{each}" for each in ("", "_1", "_2")},
    **{"attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj"},
    **{"ffn_norm": "post_attention_layernorm", "post_attention_norm": "post_attention_layernorm"},
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_EXPERTS = {f"ffn_{each}_exps.weight": f"experts.{each}_proj" for each in ("gate", "up", "gate_up", "down")}
_OWN_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen3moe": {"ffn_gate_inp": "mlp.gate"} | {theirs: f"mlp.{ours}" for theirs, ours in _EXPERTS.items()},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": {
        **_GEMMA,
        **_EXPERTS,
        **{"pre_ffw_norm_2": "pre_feedforward_layernorm_2", "layer_output_scale.weight": "layer_scalar"},
        **{"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection"},
        **{"post_norm": "post_per_layer_input_norm", "ffn_gate_inp": "router.proj"},
        "ffn_gate_inp.scale": "router.scale",
        **dict.fromkeys(("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"), "router.per_expert_scale"),
    },
}
# The factors of the rotation become settings. Ollama keeps the parts for pictures and sound in the same file.
_NO_WEIGHTS = ("rope_freqs.", "rope_factors_", "v.", "a.", "mm.", "model.vision_tower.")
_REQUIRED = object()


def unusable(table: Table, reason: str) -> ModelError:
    return ModelError(f"kvpack cannot use {table.located.name}: {reason}. Name the model that it was made from.")


def weights_of(table: Table, config: dict[str, Any]) -> dict[str, Tensor]:
    architecture, weights = table.fields["general.architecture"], {}
    inner = _INNER | _OWN_NAMES.get(architecture, {})
    for name, tensor in table.tensors.items():
        if name.startswith(_NO_WEIGHTS):
            continue
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        names, rest, path = (inner, layer[2], f"model.layers.{layer[1]}.") if layer else (_OUTER, name, "")
        module, _, kind = rest.partition(".")
        if rest not in names and module not in names:
            raise unusable(table, f"it has a tensor of an unknown kind, {name}")
        if architecture in _INTERLEAVED and module in ("attn_q", "attn_k"):
            if tensor.shape[0] % config["head_dim"]:
                raise unusable(table, f"its {name} does not have the size that it states")
            tensor = replace(tensor, interleaved_head=config["head_dim"])
        if architecture in ("gemma2", "gemma3") and module.endswith("norm"):
            tensor = replace(tensor, excess=1.0)
        weights[path + (names.get(rest) or f"{names[module]}.{kind}")] = tensor
    return weights


def config_of(table: Table) -> dict[str, Any]:
    """What config.json would have."""
    architecture = table.fields.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise unusable(table, f"its architecture is {architecture}, and GGUFs are read for {', '.join(_FAMILIES)}")
    try:
        return _Settings(table, architecture).config()
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
        raise unusable(table, f"its settings are incomplete or damaged ({error})") from error


class _Settings:
    """The defaults are those of llama.cpp's src/models/, and for Ollama's own files those of its llama/compat/."""

    def __init__(self, table: Table, architecture: str) -> None:
        self._table, self._architecture, self._tensors = table, architecture, table.tensors
        self._layers, self._heads = self._get("block_count"), self._get("attention.head_count")
        self._head_size = self._get("attention.key_length", self._get("embedding_length") // self._heads)
        self._require(f"blk.{self._layers - 1}.attn_output.weight" in self._tensors, "it lacks weights")

    def config(self) -> dict[str, Any]:
        get, architecture = self._get, self._architecture
        self._require(get("attention.causal", True) and not get("pooling_type", 0), "it is an embedding model")
        has_experts = architecture in ("qwen3moe", "gemma4")
        self._require(has_experts or not get("expert_count", 0), f"it is a {architecture} model with experts")
        config = {
            "model_type": _FAMILIES[architecture],
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": get("embedding_length"),
            "intermediate_size": get("feed_forward_length", 0),
            "num_hidden_layers": self._layers,
            "num_attention_heads": self._heads,
            "num_key_value_heads": get("attention.head_count_kv", self._heads),
            "head_dim": self._head_size,
            "max_position_embeddings": get("context_length"),
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon", 1e-6 if architecture == "gemma3" else _REQUIRED),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "attention_bias": "blk.0.attn_q.bias" in self._tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in self._tensors,
            "bos_token_id": None,
            "pad_token_id": None,
        }
        config |= getattr(self, f"_{architecture}", dict)()
        if "rope_parameters" not in config:
            config["rope_parameters"] = self._rope(get("rope.freq_base", 1e4))
        sizes = (config[name] for name in ("hidden_size", "intermediate_size", "num_key_value_heads", "head_dim"))
        self._require(all(isinstance(each, int) for each in sizes), "its layers differ in size")
        return config

    def _get(self, name: str, default: Any = _REQUIRED) -> Any:
        fields, key = self._table.fields, f"{self._architecture}.{name}"
        return fields[key] if default is _REQUIRED else fields.get(key, default)

    def _require(self, holds: object, fault: str) -> None:
        if not holds:
            raise unusable(self._table, fault)

    def _factors(self, name: str) -> list[float]:
        """Until the file is downloaded, ones stand in for them. That is enough to tell a model's size and design."""
        tensor = self._tensors[name]
        return tensor.read(0, tensor.shape[0]).tolist() if tensor.data.size else [1.0] * tensor.shape[0]

    def _rope(self, base: float) -> dict[str, Any]:
        get, size = self._get, self._get("rope.dimension_count", self._head_size)
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": base}
        if size != self._head_size:
            self._require(self._architecture == "phi3", "only a part of each head rotates")
            rope["partial_rotary_factor"] = size / self._head_size
        kind, factor = get("rope.scaling.type", "linear"), get("rope.scaling.factor", get("rope.scale_linear", 0))
        original = get("rope.scaling.original_context_length", get("context_length"))
        if "rope_factors_long.weight" in self._tensors:
            factors = {f"{each}_factor": self._factors(f"rope_factors_{each}.weight") for each in ("long", "short")}
            return rope | factors | {"rope_type": "longrope", "original_max_position_embeddings": original}
        is_scaled = kind != "none" and factor not in (0, 1)
        self._require(get("rope.scaling.attn_factor", 1) == 1, "its rotation scales the keys in an unknown way")
        if "rope_freqs.weight" in self._tensors:
            self._require(not is_scaled, "its positions are scaled twice")
            return self._llama3_rope(rope)
        if not is_scaled:
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "linear":
            return rope
        known = {f"{self._architecture}.rope.scaling.{each}" for each in ("type", "factor", "original_context_length")}
        others = {name for name in self._table.fields if ".rope.scaling." in name} - known
        self._require(kind == "yarn" and not others, f"its positions have a kind of {kind} scaling that is not known")
        return rope | {"original_max_position_embeddings": original}

    def _llama3_rope(self, plain: dict[str, Any]) -> dict[str, Any]:
        """The file has only what each frequency is divided by, so the settings that give those are searched for."""
        factors = self._factors("rope_freqs.weight")
        wanted = frequencies_for(plain, self._head_size) / factors
        scaled = {"rope_type": "llama3", "factor": max(factors), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        for rope in (plain, *(plain | scaled | {"original_max_position_embeddings": 2**n} for n in range(4, 21))):
            if np.allclose(frequencies_for(rope, self._head_size), wanted, rtol=1e-4, atol=0):
                return rope
        raise unusable(self._table, "its rotary frequencies are scaled in an unknown way")

    def _sliding(self, period: int) -> dict[str, Any]:
        window = self._get("attention.sliding_window", 0)
        pattern = self._get("attention.sliding_window_pattern", period)
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern for layer in range(self._layers)]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in pattern]
        return {"layer_types": kinds, "sliding_window": window or self._get("context_length")}

    # What each architecture adds. `config` finds these methods by the architecture's name.

    def _olmo2(self) -> dict[str, Any]:
        self._require(not self._get("attention.sliding_window", 0), "it is OLMo 3, with sliding layers")
        return {}

    def _smollm3(self) -> dict[str, Any]:
        usual = [(layer + 1) % 4 != 0 for layer in range(self._layers)]
        return {"no_rope_layers": list(map(int, self._get("attention.rope_pattern", usual)))}

    def _granite(self) -> dict[str, Any]:
        self._require(self._get("rope.scaling.finetuned", True), "its layers have no rotation")
        return {
            "attention_multiplier": self._get("attention.scale", 0) or self._head_size**-0.5,
            "embedding_multiplier": self._get("embedding_scale", 0) or 1.0,
            "residual_multiplier": self._get("residual_scale", 0) or 1.0,
            "logits_scaling": self._get("logit_scale"),
        }

    def _phi3(self) -> dict[str, Any]:
        original = self._get("rope.scaling.original_context_length", self._get("context_length"))
        window = self._get("attention.sliding_window", 0) or None
        return {"original_max_position_embeddings": original, "sliding_window": window}

    def _qwen3moe(self) -> dict[str, Any]:
        return {
            "num_experts": self._get("expert_count"),
            "num_experts_per_tok": self._get("expert_used_count"),
            "moe_intermediate_size": self._tensors["blk.0.ffn_down_exps.weight"].shape[-1],
            "norm_topk_prob": True,
        }

    def _query_scalar(self, layers_of_27b: int) -> dict[str, Any]:
        """No field has this. llama.cpp too knows the one model that differs by its number of layers."""
        is_27b = self._layers == layers_of_27b
        return {"query_pre_attn_scalar": self._get("embedding_length") // self._heads if is_27b else self._head_size}

    def _gemma2(self) -> dict[str, Any]:
        return {
            **self._sliding(2),
            **self._query_scalar(46),
            "attn_logit_softcapping": self._get("attn_logit_softcapping"),
            "final_logit_softcapping": self._get("final_logit_softcapping"),
        }

    def _gemma3(self) -> dict[str, Any]:
        get = self._get
        full = self._rope(get("rope.freq_base", get("rope.global.freq_base", 1e6)))
        # Ollama's files leave out the scaling, which all sizes with the long window have.
        if get("context_length") >= 131_072 and get("rope.scaling.type", None) is None:
            full |= {"rope_type": "linear", "factor": 8.0}
        sliding = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", get("rope.local.freq_base", 1e4))}
        return {
            **self._sliding(6),
            **self._query_scalar(62),
            "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
            "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
        }

    def _gemma4(self) -> dict[str, Any]:
        get, layers = self._get, self._sliding(6)
        full, sliding = (layers["layer_types"].index(f"{kind}_attention") for kind in ("full", "sliding"))
        heads, widths = (
            own if isinstance(own, tuple) else (own,) * self._layers
            for own in (get("attention.head_count_kv"), get("feed_forward_length"))
        )
        # A factor of 1e30 stops a pair of dimensions from rotating.
        factors = self._factors("rope_freqs.weight")
        self._require(all(each == 1 or each > 1e20 for each in factors), "its rotary frequencies are scaled")
        share = factors.count(1) / len(factors)
        experts = self._tensors.get("blk.0.ffn_down_exps.weight")
        per_layer = self._tensors.get("per_layer_token_embd.weight", self._tensors["token_embd.weight"])
        return {
            **layers,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "head_dim": get("attention.key_length_swa"),
            "global_head_dim": self._head_size,
            "num_key_value_heads": heads[sliding],
            "num_global_key_value_heads": heads[full],
            "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in self._tensors,
            "num_kv_shared_layers": get("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": per_layer.shape[0],
            "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
            "enable_moe_block": experts is not None,
            "num_experts": get("expert_count", 0) or None,
            "top_k_experts": get("expert_used_count", 0) or None,
            "moe_intermediate_size": experts.shape[-1] if experts else None,
            "rope_parameters": {
                "full_attention": {
                    **{"rope_type": "proportional", "partial_rotary_factor": share},
                    "rope_theta": get("rope.freq_base"),
                },
                "sliding_attention": {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 1e4)},
            },
        }
