"""Fidelity: how closely the model follows its own full-cache answers when it is given something less."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.runtime.context import Context
from kvpack.runtime.decoding import decode, inputs_for

ANSWER_TOKENS = 32
# Below this KL the document makes almost no difference to the model, and a ratio of two KLs would be noise.
MEASURABLE_KL = 0.02


@dataclass(frozen=True)
class Exchange:
    """A turn, the full cache's answer to it, and its log-probabilities [answer, vocabulary]."""

    turn: list[int]
    answer: list[int]
    log_probs: Tensor


def answer_greedily(
    model: PreTrainedModel,
    context: Context,
    turns: Sequence[list[int]],
    stop: set[int],
    *,
    first_kept: int = 0,
    on_step: Callable[[int], None] = lambda step: None,
) -> list[Exchange]:
    """Answer the turns in one batch, and return the exchanges of those from first_kept on."""
    tokens: dict[int, list[int]] = {row: [] for row in range(first_kept, len(turns))}
    log_probs: dict[int, list[Tensor]] = {row: [] for row in tokens}
    for index, step in enumerate(decode(model, context, turns, stop=stop, max_new_tokens=ANSWER_TOKENS)):
        for row in tokens.keys() & step.keys():
            token, logits = step[row]
            tokens[row].append(token)
            log_probs[row].append(logits.log_softmax(dim=-1))
        on_step(index + 1)
    return [Exchange(turns[row], tokens[row], torch.stack(log_probs[row])) for row in tokens]


def follow(model: PreTrainedModel, context: Context, exchanges: Sequence[Exchange]) -> Iterator[Tensor]:
    """Feed each answer to the model behind this context, and yield its log-probabilities [answer, vocabulary]."""
    for start in range(0, len(exchanges), 8):
        batch = exchanges[start : start + 8]
        inputs = inputs_for(model, context, [exchange.turn + exchange.answer[:-1] for exchange in batch])
        longest = max(len(exchange.answer) for exchange in batch)
        logits = model(**inputs, logits_to_keep=longest, use_cache=True).logits
        for row, exchange in zip(logits, batch, strict=True):
            yield row[-len(exchange.answer) :].float().log_softmax(dim=-1)


def divergence(full: Tensor, other: Tensor) -> Tensor:
    """KL(full ‖ other) for each token, from log-probabilities [N, vocabulary] -> [N]."""
    return (full.exp() * (full - other)).sum(dim=-1)


@torch.no_grad()
def mean_kl(model: PreTrainedModel, context: Context, exchanges: Sequence[Exchange]) -> float:
    """The KL from the full cache, averaged over all answer tokens."""
    pairs = zip(exchanges, follow(model, context, exchanges), strict=True)
    return max(0.0, torch.cat([divergence(exchange.log_probs, other) for exchange, other in pairs]).mean().item())


def fidelity_of(kl: float, kl_without_document: float) -> float | None:
    return None if kl_without_document < MEASURABLE_KL else 1 - kl / kl_without_document
