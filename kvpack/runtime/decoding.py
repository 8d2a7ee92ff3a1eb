"""Run a batch of turns behind a context."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.runtime.cache import CACHE_ARGUMENT, PackCache
from kvpack.runtime.context import Context
from kvpack.runtime.hooks import attach


def inputs_for(model: PreTrainedModel, context: Context, turns: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Keyword arguments for model.generate or model(...): the turns padded on the left, and a fresh cache."""
    attach(model)
    width = max(map(len, turns))
    pad = min(stop_ids(model), default=0)
    input_ids = [[pad] * (width - len(turn)) + list(turn) for turn in turns]
    mask = [[0] * (width - len(turn)) + [1] * len(turn) for turn in turns]
    device = input_device(model)
    return {
        "input_ids": torch.tensor(input_ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
        CACHE_ARGUMENT: PackCache(context, model.base_model),
    }


def input_device(model: PreTrainedModel) -> torch.device:
    """Offloaded weights report the meta device; accelerate then moves the inputs itself."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def stop_ids(model: PreTrainedModel, tokenizer: Any = None) -> set[int]:
    ids = model.generation_config.eos_token_id
    ids = [*(ids if isinstance(ids, list) else [ids]), getattr(tokenizer, "eos_token_id", None)]
    return {token for token in ids if token is not None}


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    context: Context,
    turns: Sequence[Sequence[int]],
    *,
    stop: set[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    generator: torch.Generator | None = None,
) -> Iterator[dict[int, tuple[int, Tensor]]]:
    """Yield, step by step, each unfinished turn's index with its next token and logits.

    A turn ends with its stop token, at max_new_tokens, or at the model's last position, and then leaves the batch.
    """
    inputs = inputs_for(model, context, turns)
    cache = inputs[CACHE_ARGUMENT]
    room = context.architecture.position_limit(context.num_tokens) - context.num_tokens
    rows = list(range(len(turns)))
    for count in range(1, max_new_tokens + 1):
        logits = model(**inputs, logits_to_keep=1, use_cache=True).logits[:, -1].float()
        tokens = _choose(logits, temperature, generator).tolist()
        yield dict(zip(rows, zip(tokens, logits, strict=True), strict=True))
        going = [i for i, row in enumerate(rows) if tokens[i] not in stop and len(turns[row]) + count <= room]
        if not going:
            return
        if len(going) < len(rows):
            cache.batch_select_indices(torch.tensor(going))
            rows = [rows[i] for i in going]
        input_ids = torch.tensor([[tokens[i]] for i in going], device=inputs["input_ids"].device)
        inputs = {"input_ids": input_ids, CACHE_ARGUMENT: cache}


def decode_all(
    model: PreTrainedModel, context: Context, turns: Sequence[Sequence[int]], **options: Any
) -> list[list[int]]:
    """Each turn's answer, with the options of decode."""
    answers: list[list[int]] = [[] for _ in turns]
    for step in decode(model, context, turns, **options):
        for row, (token, _) in step.items():
            answers[row].append(token)
    return answers


def _choose(logits: Tensor, temperature: float, generator: torch.Generator | None) -> Tensor:
    if temperature == 0:
        return logits.argmax(dim=-1)
    # Drawn on the CPU, so that one generator serves every device.
    weights = ((logits - logits.amax(dim=-1, keepdim=True)) / max(temperature, 1e-6)).softmax(dim=-1)
    return torch.multinomial(weights.cpu(), 1, generator=generator)[:, 0]
