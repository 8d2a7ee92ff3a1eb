"""Run a GGUF in transformers, with its weights widened to floats.

transformers' own gguf_file= reads no split files, drops the rotary scaling of Llama 3, and knows neither Ollama's
layouts nor several tokenizers.
"""

import math
from typing import Any

import msgspec
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from kvpack.engines.checkpoint import Checkpoint, Stored
from kvpack.engines.identity import Weight, check_checkpoint
from kvpack.engines.transformers.identity import identify
from kvpack.errors import ModelError
from kvpack.format.header import ModelIdentity, check_identity

_NUMBERS_AT_ONCE = 1 << 22


def config_from(settings: dict[str, Any], name: str) -> PreTrainedConfig:
    try:
        return AutoConfig.for_model(**settings, name_or_path=name)
    except Exception as error:  # Each configuration checks its fields in its own way.
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"transformers does not take the settings of {name} ({cause}). Try another GGUF.") from error


def widened_model(checkpoint: Checkpoint, dtype: torch.dtype, device_map: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the loading."""
    config = config_from(checkpoint.config, checkpoint.label)
    weights = {name: _widened(stored, dtype) for name, stored in checkpoint.tensors.items()}
    options = {"dtype": dtype, "device_map": device_map, "use_kernels": False, "output_loading_info": True}
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, **options
    )
    if unused := report["unexpected_keys"]:
        raise ModelError(
            f"kvpack cannot use {checkpoint.label}: transformers has no place for its {min(unused)}. Name the model "
            "that it was made from."
        )
    return model, report


def _widened(stored: Stored, dtype: torch.dtype) -> torch.Tensor:
    tensor, step = torch.empty(stored.shape, dtype=dtype), max(1, _NUMBERS_AT_ONCE // math.prod(stored.shape[1:]))
    for start in range(0, len(tensor), step):
        tensor[start : start + step] = torch.tensor(stored.read(start, start + step))
    return tensor


def stand_in_for(own: ModelIdentity, model: Any, tokenizer: Any, checkpoint: Checkpoint) -> None:
    """Give a GGUF's model the identity of the model that it was made from, if rounding explains the difference."""

    def sampled(weight: torch.Tensor, bits: int) -> Weight:
        return Weight(tuple(weight.shape), bits, lambda places: weight.detach().flatten()[places].float().cpu().numpy())

    weights = {name: sampled(each, checkpoint.tensors[name].bits) for name, each in model.named_parameters()}
    check_checkpoint(own, weights, checkpoint.label)
    found = identify(model, tokenizer)
    family = "mistral" if (own.family, found.family) == ("mistral", "llama") else found.family
    check_identity(own, msgspec.structs.replace(found, family=family, weight_samples=own.weight_samples))
    model._kvpack_original = found.weight_samples, own
