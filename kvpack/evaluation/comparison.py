"""Put the same questions to several ways of holding one document, and score each against the full cache."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kvpack.ask.streams import text_of
from kvpack.compact.fidelity import Exchange, divergence, fidelity_of, follow, write_answers
from kvpack.documents.questions import Question
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.inputs import stop_ids
from kvpack.progress import Progress, silent

Kind = Literal["full", "pack", "cut", "none"]

BATCH_QUESTIONS = 32  # The full cache's log-probabilities are held for this many answers at a time.


@dataclass(frozen=True)
class Outcome:
    """One question under one way of holding the document."""

    question: str
    answer: str
    """The greedy answer, up to 32 tokens."""
    is_right: bool | None
    kl: float


@dataclass(frozen=True)
class Score:
    """One way of holding the document. Fidelity, KL, agreement and perplexity are over the full cache's answers."""

    kind: Kind
    ratio: float
    fidelity: float | None
    kl: float
    top1_agreement: float
    perplexity: float
    accuracy: float | None
    """The share of answers whose first 32 tokens contain a gold answer. It does not say that they are usable."""
    bytes: int
    """A pack's file, or another cache at 16 bits."""
    build_seconds: float | None
    """To make the cache from the text, where that was done here."""
    answer_seconds: float
    outcomes: tuple[Outcome, ...]


@dataclass(frozen=True)
class Contender:
    kind: Kind
    ratio: float
    context: Context
    bytes: int
    build_seconds: float | None
    writes_answers: bool = True
    """Without answers of its own it has no outcomes and no accuracy, and is measured in a third of the time."""


def compare(
    model: Any,
    prompt: Prompt,
    rounds: Iterable[tuple[Sequence[Contender], Sequence[Question]]],
    num_questions: int = 0,
    progress: Progress = silent,
) -> tuple[Score, ...]:
    """A round is one part's contenders and questions. The first is the full cache, and the last has no document."""
    tallies: list[_Tally] = []
    stop, done = stop_ids(model, prompt.tokenizer), 0
    batches = (
        (contenders, questions[start : start + BATCH_QUESTIONS], start == 0)
        for contenders, questions in rounds
        for start in range(0, len(questions), BATCH_QUESTIONS)
    )
    with evaluating(model):
        for contenders, batch, is_new in batches:
            tallies = tallies or [_Tally(contender) for contender in contenders]
            for tally, contender in zip(tallies, contenders, strict=True):
                tally.contender = contender
                if is_new:
                    tally.build_seconds += contender.build_seconds or 0
            turns = [prompt.question(entry.question) for entry in batch]
            for tally in tallies:
                own = tally.answer(model, turns, stop) if tally.contender.writes_answers else []
                if tally is tallies[0]:
                    full, kls = own, tally.add(own, (exchange.log_probs for exchange in own))
                else:
                    kls = tally.add(full, follow(model, tally.contender.context, full))
                for question, exchange, kl in zip(batch, own, kls, strict=False):
                    text = text_of(prompt.tokenizer, exchange.answer, stop)
                    tally.outcomes.append(Outcome(question.question, text, question.is_answered_by(text), kl))
                done += len(batch)
                progress("Asking the questions", done, len(tallies) * num_questions)
    return tuple(tally.score(kl_without_document=tallies[-1].means()[0]) for tally in tallies)


class _Tally:
    """Gathers one contender's score, a batch of questions at a time."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.build_seconds = self.answer_seconds = 0.0
        self.outcomes: list[Outcome] = []
        self.tokens: list[torch.Tensor] = []  # For each answer token: KL, agreement, and its log-probability.

    def answer(self, model: Any, turns: list[list[int]], stop: set[int]) -> list[Exchange]:
        start = time.perf_counter()
        exchanges = write_answers(model, self.contender.context, turns, stop)
        self.answer_seconds += time.perf_counter() - start
        return exchanges

    def add(self, full: list[Exchange], followed: Iterable[torch.Tensor]) -> list[float]:
        """followed has this contender's log-probabilities along the full cache's answers. Returns each one's KL."""
        kls = []
        for exchange, log_probs in zip(full, followed, strict=True):
            answer = torch.tensor(exchange.answer, device=log_probs.device)
            kl = divergence(exchange.log_probs, log_probs).clamp(min=0)
            chosen = log_probs.gather(1, answer[:, None])[:, 0]
            self.tokens.append(torch.stack([kl, log_probs.argmax(dim=1) == answer, chosen], dim=1))
            kls.append(kl.mean().item())
        return kls

    def means(self) -> list[float]:
        return torch.cat(self.tokens).mean(dim=0).tolist()

    def score(self, kl_without_document: float) -> Score:
        kl, agreement, log_prob = self.means()
        judged = [outcome.is_right for outcome in self.outcomes if outcome.is_right is not None]
        return Score(
            kind=self.contender.kind,
            ratio=self.contender.ratio,
            fidelity=fidelity_of(kl, kl_without_document),
            kl=kl,
            top1_agreement=agreement,
            perplexity=math.exp(-log_prob),
            accuracy=sum(judged) / len(judged) if judged else None,
            bytes=self.contender.bytes,
            build_seconds=None if self.contender.build_seconds is None else self.build_seconds,
            answer_seconds=self.answer_seconds,
            outcomes=tuple(self.outcomes),
        )
