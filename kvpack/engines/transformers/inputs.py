"""What a model is called with, to read turns behind a context."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpack.engines.transformers.cache import CACHE_ARGUMENT, PackCache
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.hooks import attach


def inputs_for(
    model: PreTrainedModel, contexts: Context | Sequence[Context], turns: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """Keyword arguments for model.generate or model(...): the turns padded on the left, and a fresh cache.

    There is one context for all the turns, or one for each.
    """
    attach(model)
    cache = PackCache([contexts] if isinstance(contexts, Context) else contexts, model.base_model)
    return padded(model, turns) | {CACHE_ARGUMENT: cache}


def padded(model: PreTrainedModel, turns: Sequence[Sequence[int]]) -> dict[str, Any]:
    width = max(map(len, turns))
    pad = min(stop_ids(model), default=0)
    input_ids = [[pad] * (width - len(turn)) + list(turn) for turn in turns]
    mask = [[0] * (width - len(turn)) + [1] * len(turn) for turn in turns]
    device = input_device(model)
    return {"input_ids": torch.tensor(input_ids, device=device), "attention_mask": torch.tensor(mask, device=device)}


def input_device(model: PreTrainedModel) -> torch.device:
    """Offloaded weights report the meta device; accelerate then moves the inputs itself."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def stop_ids(model: PreTrainedModel, tokenizer: Any = None) -> set[int]:
    ids = model.generation_config.eos_token_id
    ids = [*(ids if isinstance(ids, list) else [ids]), getattr(tokenizer, "eos_token_id", None)]
    return {token for token in ids if token is not None}
