"""Tiny random models and tokenizers, made offline, and the stock model's view of a pack."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import kvpack
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.placement import as_slots

TEXT = (
    "The Orrin ferry leaves at 7:40 from pier two. Captain Idra Vell has sailed it for nineteen years.\n\n"
    "A return ticket costs 14 crowns, and bicycles travel free. In fog the crossing is cancelled."
)
QUESTIONS = ["Who is the captain?", "Why?", "What does a return ticket cost, and for whom?"]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<pad>", "<s>", "<|end|>", "<|start|>"]

_SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **_SLIDING},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
    "mistral": {"sliding_window": None},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12, "attn_implementation": "eager", **_SLIDING},
    "gemma3_text": {"query_pre_attn_scalar": 12, **_SLIDING},
    "phi3": {"sliding_window": 1024, "partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo2": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": None, "head_dim": None},
    "gpt_oss": {"num_local_experts": 4, **_EXPERTS, **_SLIDING},
    "granite": {"attention_multiplier": 0.2},
    "cohere": {"logit_scale": 1.0},
    "glm4": {},
    "gpt_neox": {"num_key_value_heads": None, "head_dim": None},
}


def tiny_tokenizer(template=CHATML):
    """A token a byte, so that any script works and every boundary is natural."""
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def tiny_config(family="llama", **changes):
    settings = {
        **{"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        "initializer_range": 0.25,  # Large enough for the document to matter to the logits.
        **FAMILIES.get(family, {}),
        **changes,
    }
    settings = {name: value for name, value in settings.items() if value is not None or name == "sliding_window"}
    return AutoConfig.for_model(family, **settings)


def tiny_model(family="llama", seed=0, **changes):
    return from_config(tiny_config(family, **changes), seed)


def from_config(config, seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def whole_prompt(pack, inputs, row=0):
    """What the stock model has to read to match one row of prepared inputs [1, N]."""
    turn = inputs["input_ids"][row][inputs["attention_mask"][row].bool()].tolist()
    return torch.tensor([pack.prefix_ids + pack.parts[0].token_ids + turn])


@torch.no_grad()
def next_logits(pack, model, tokenizer, question=QUESTIONS[0]):
    return model(**kvpack.Session(pack, model, tokenizer).prepare(question)).logits[0, -1].float()


def cache_of(inputs):
    return inputs[CACHE_ARGUMENT]


def slots_of(pack, part=0):
    return as_slots(pack._contents.parts[part]().slots(pack.header.model.head_size))
