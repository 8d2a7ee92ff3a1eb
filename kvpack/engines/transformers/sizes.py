"""A model's layers and size from its configuration, without its weights."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from kvpack.engines.transformers.hub_kernels import without_hub_kernels
from kvpack.engines.transformers.quantised import bits_of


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
    ends = {
        id(weight)
        for own in (empty.get_input_embeddings(), empty.get_output_embeddings())
        if own
        for weight in own.parameters()
    }
    linear = {id(module.weight) for module in empty.modules() if isinstance(module, torch.nn.Linear)} - ends
    stored = bits_of(empty.config)

    def size(weight: torch.Tensor) -> float:
        if stored and weight.ndim > 1 and id(weight) not in ends:
            return stored / 8
        return bits / 8 if bits and id(weight) in linear else dtype.itemsize

    return round(sum(weight.numel() * size(weight) for weight in empty.parameters()))
