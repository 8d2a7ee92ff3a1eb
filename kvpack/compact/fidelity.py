"""Fidelity: how closely the model follows its own full-cache answers when it is given something less."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.compact.parts import PartTokens
from kvpack.compact.probes import instruction
from kvpack.engines.context import Context, token_gains
from kvpack.engines.decoding import Batch, Sampling, run, turns_behind
from kvpack.engines.transformers.engine import TransformersRunner
from kvpack.engines.transformers.hooks import inputs_for
from kvpack.format.header import Estimate
from kvpack.format.slots import Floats
from kvpack.search.words import sentence_gains

ANSWER_TOKENS = 32
LESSON_TOKENS = 64
_FOLLOWED_AT_ONCE = 8
# Below this KL the document makes almost no difference to the model, and a ratio of two KLs would be noise.
MEASURABLE_KL = 0.02
# A build measures the first tokens of its held-back probes' answers. People's questions, with their whole answers, lose
# about MARGIN times as much. docs/benchmarks.md sets the two side by side.
MARGIN = 1.1


class Asked(NamedTuple):
    """A question's turn, and what its focus adds to the logits of the slots from each position."""

    turn: list[int]
    gains: Floats | None = None


def as_asked(question: str, part: PartTokens, end: int, answer: str = "") -> Asked:
    """The question as `ask` puts it to one part by default: with an instruction, and a focus that its words find.

    The part's tokens end at the position `end`. A part without their lengths keeps no text, and so gets no focus.
    """
    turn = part.prompt.question(instruction(question, part.prompt), answer)
    if not part.token_lengths:
        return Asked(turn)
    return Asked(turn, token_gains(sentence_gains(part.text, question)[0], np.cumsum(part.token_lengths), end))


@dataclass(frozen=True)
class Exchange:
    """A turn, an answer to it, and the full cache's log-probabilities [answer, vocabulary]."""

    turn: list[int]
    answer: list[int]
    log_probs: Tensor
    gains: Floats | None = None


@dataclass(frozen=True)
class Lesson:
    """An exchange to distil from. To save memory it keeps only the likeliest tokens [answer, LESSON_TOKENS]."""

    turn: list[int]
    answer: list[int]
    log_probs: Tensor
    token_ids: Tensor
    gains: None = None

    @classmethod
    def of(cls, exchange: Exchange) -> "Lesson":
        log_probs, token_ids = exchange.log_probs.topk(LESSON_TOKENS)
        return cls(exchange.turn, exchange.answer, log_probs, token_ids)

    def divergence(self, other: Tensor) -> Tensor:
        """KL(full ‖ other) for each token, with the unlikely tokens as one. other [answer, vocabulary] -> [answer]."""
        both = torch.stack([self.log_probs, other.gather(1, self.token_ids)])
        others = (1 - both.exp().sum(dim=-1, keepdim=True)).clamp(min=1e-6).log()
        return divergence(*torch.cat([both, others], dim=-1))


def write_answers(
    model: PreTrainedModel,
    contexts: Context | Sequence[Context],
    turns: Sequence[list[int]],
    stop: set[int],
    *,
    on_step: Callable[[], None] = lambda: None,
    max_new_tokens: int = ANSWER_TOKENS,
    **sampling: Any,
) -> list[Exchange]:
    """Answer the turns in one batch, greedily by default."""
    running = turns_behind(contexts, turns, Sampling(stop, max_new_tokens, **sampling))
    log_probs: dict[int, list[Tensor]] = {row: [] for row in range(len(turns))}
    for step in run(Batch(TransformersRunner(model)), running):
        for row, logits in step.items():
            log_probs[row].append(logits.log_softmax(dim=-1))
        on_step()
    return [Exchange(turn, running[row].answer, torch.stack(log_probs.pop(row))) for row, turn in enumerate(turns)]


def answer_asked(
    model: PreTrainedModel, context: Context, questions: Sequence[Asked], stop: set[int], **options: Any
) -> list[Exchange]:
    """As write_answers, with each question's focus."""
    contexts = [context.with_gains(each.gains) for each in questions]
    exchanges = write_answers(model, contexts, [each.turn for each in questions], stop, **options)
    return [replace(exchange, gains=each.gains) for exchange, each in zip(exchanges, questions, strict=True)]


def follow(model: PreTrainedModel, context: Context, exchanges: Sequence[Exchange | Lesson]) -> Iterator[Tensor]:
    """Feed each answer to the model behind the context, and yield its log-probabilities [answer, vocabulary]."""
    for start in range(0, len(exchanges), _FOLLOWED_AT_ONCE):
        batch = exchanges[start : start + _FOLLOWED_AT_ONCE]
        contexts = [context.with_gains(exchange.gains) for exchange in batch]
        inputs = inputs_for(model, contexts, [exchange.turn + exchange.answer[:-1] for exchange in batch])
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
    return kl_along(exchanges, follow(model, context, exchanges))


def kl_along(exchanges: Sequence[Exchange], log_probs: Iterable[Tensor]) -> float:
    """The same mean, from any engine's log-probabilities along the answers."""
    pairs = zip(exchanges, log_probs, strict=True)
    return max(0.0, torch.cat([divergence(exchange.log_probs, other) for exchange, other in pairs]).mean().item())


def fidelity_of(kl: float, kl_without_document: float) -> float | None:
    return None if kl_without_document < MEASURABLE_KL else 1 - kl / kl_without_document


def estimate_with_margin(kl: float, without: float, num_probes: int) -> Estimate:
    """A part's estimate, from its KL on the probes and the KL without it. The margin takes no fidelity below 0."""
    kl = max(kl, min(MARGIN * kl, without))
    return Estimate(fidelity=fidelity_of(kl, without), kl=kl, kl_without_document=without, probes=num_probes)


def mean_estimate(*weighted: tuple[Estimate, int]) -> Estimate:
    """One estimate for several runs of tokens, each weighted by its length."""
    total = sum(count for _, count in weighted)
    kl = sum(estimate.kl * count for estimate, count in weighted) / total
    without = sum(estimate.kl_without_document * count for estimate, count in weighted) / total
    probes = sum(estimate.probes for estimate, _ in weighted)
    return Estimate(fidelity=fidelity_of(kl, without), kl=kl, kl_without_document=without, probes=probes)
