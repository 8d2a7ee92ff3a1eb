"""Measure packs on the user's own questions, beside the full cache, a cut document and no document."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kvpack.api.answers import make_answer
from kvpack.api.options import check_text, make_sweep_settings
from kvpack.api.pack import Pack
from kvpack.building.assembly import assemble
from kvpack.building.fidelity import Exchange, answer_greedily, divergence, fidelity_of, follow
from kvpack.building.probes import held_back_questions
from kvpack.building.study import evaluating, study_document
from kvpack.errors import DocumentError, OptionError
from kvpack.library.questions import Question
from kvpack.matching.budget import slots_per_head
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.cache import CACHE_ARGUMENT
from kvpack.runtime.context import Context
from kvpack.runtime.decoding import stop_ids
from kvpack.runtime.prefill import prefill
from kvpack.runtime.prompt import Prompt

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
    bytes: int
    """A pack's file, or another cache at 16 bits."""
    build_seconds: float | None
    """To make the cache from the text, where that was done here."""
    answer_seconds: float
    outcomes: tuple[Outcome, ...]


@dataclass(frozen=True)
class Evaluation:
    scores: tuple[Score, ...]
    """The full cache, each pack followed by the start of the document in as many slots, and no document."""
    used_probes: bool
    """Whether the questions were held-back probes, for want of the user's own."""

    @property
    def packs(self) -> tuple[Score, ...]:
        return tuple(score for score in self.scores if score.kind == "pack")


def evaluate(
    model: Any,
    tokenizer: Any,
    pack: Pack,
    questions: Sequence[str | Question] | None = None,
    *,
    progress: Progress = silent,
) -> Evaluation:
    """Measure a pack against its own text. Without questions, the probes that its fit never saw are used."""
    asked = _check_questions(questions)
    token_ids = pack.prefix_ids + pack.parts[0].token_ids
    pack.prepare(model, tokenizer, "?")  # Another model is refused before the prefill.
    model, start = unwrap(model), time.perf_counter()
    num_layers = len(pack.header.model.windows)
    with evaluating(model):
        full = prefill(model, token_ids, lambda layer: progress("Reading the document", layer + 1, num_layers))
    return _compare(model, tokenizer, (full.context(), time.perf_counter() - start), [(pack, None)], asked, progress)


def sweep(
    model: Any,
    tokenizer: Any,
    text: str,
    ratios: Sequence[float],
    questions: Sequence[str | Question] | None = None,
    *,
    bits: int = 16,
    seed: int = 0,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Measure the packs that build would make at these ratios, from one prefill and one round of probes."""
    asked = _check_questions(questions)
    check_text(text, "The document", DocumentError)
    all_settings = make_sweep_settings(ratios, bits=bits, seed=seed, system=system, template_args=template_args)
    model, start = unwrap(model), time.perf_counter()
    study = study_document(model, tokenizer, text, all_settings[-1], progress)
    study_seconds = time.perf_counter() - start
    packs: list[tuple[Pack, float | None]] = []
    for index, settings in enumerate(all_settings):
        progress("Fitting the packs", index, len(all_settings))
        start = time.perf_counter()
        packs.append((Pack(assemble(study, settings)), study_seconds + time.perf_counter() - start))
    progress("Fitting the packs", len(packs), len(packs))
    return _compare(model, tokenizer, (study.full.context(), study.prefill_seconds), packs, asked, progress)


def _check_questions(questions: Sequence[str | Question] | None) -> list[Question] | None:
    if questions is None:
        return None
    if isinstance(questions, str) or not questions:
        raise OptionError("questions must be a list of one or more. Leave it out to use held-back probes.")
    entries = [entry if isinstance(entry, Question) else Question(entry) for entry in questions]
    for entry in entries:
        check_text(entry.question, "A question")
    return entries


class _Tally:
    """Gathers one row of the comparison, a batch of questions at a time."""

    def __init__(self, kind: Kind, ratio: float, context: Context, size: int, build_seconds: float | None) -> None:
        self.kind, self.ratio, self.context, self.size, self.build_seconds = kind, ratio, context, size, build_seconds
        self.answer_seconds = 0.0
        self.outcomes: list[Outcome] = []
        self.tokens: list[torch.Tensor] = []  # For each answer token: KL, agreement, and its log-probability.

    def add(
        self, model: Any, tokenizer: Any, questions: list[Question], turns: list[list[int]], full: list[Exchange] | None
    ) -> list[Exchange]:
        """Answer the questions, and follow the full cache's answers. Without those, this is the full cache."""
        stop, start = stop_ids(model, tokenizer), time.perf_counter()
        own = answer_greedily(model, self.context, turns, stop)
        self.answer_seconds += time.perf_counter() - start
        followed = [exchange.log_probs for exchange in own] if full is None else follow(model, self.context, full)
        for question, mine, theirs, log_probs in zip(questions, own, full or own, followed, strict=True):
            answer = torch.tensor(theirs.answer, device=log_probs.device)
            kl = divergence(theirs.log_probs, log_probs).clamp(min=0)
            chosen = log_probs.gather(1, answer[:, None])[:, 0]
            self.tokens.append(torch.stack([kl, log_probs.argmax(dim=1) == answer, chosen], dim=1))
            text = make_answer(tokenizer, mine.answer, stop, ()).text
            self.outcomes.append(Outcome(question.question, text, question.is_answered_by(text), kl.mean().item()))
        return own

    def means(self) -> list[float]:
        return torch.cat(self.tokens).mean(dim=0).tolist()

    def score(self, kl_without_document: float) -> Score:
        kl, agreement, log_prob = self.means()
        judged = [outcome.is_right for outcome in self.outcomes if outcome.is_right is not None]
        return Score(
            kind=self.kind,
            ratio=self.ratio,
            fidelity=fidelity_of(kl, kl_without_document),
            kl=kl,
            top1_agreement=agreement,
            perplexity=math.exp(-log_prob),
            accuracy=sum(judged) / len(judged) if judged else None,
            bytes=self.size,
            build_seconds=self.build_seconds,
            answer_seconds=self.answer_seconds,
            outcomes=tuple(self.outcomes),
        )


def _compare(
    model: Any,
    tokenizer: Any,
    full: tuple[Context, float],
    packs: list[tuple[Pack, float | None]],
    asked: list[Question] | None,
    progress: Progress,
) -> Evaluation:
    """The full cache and each pack come with the seconds that they took to make."""
    first = packs[0][0]
    header, token_ids = first.header, first.parts[0].token_ids
    prompt = Prompt(tokenizer, header.settings.system, header.settings.template_args)
    questions = asked or list(map(Question, held_back_questions(first.parts[0].text, prompt, header.settings)))

    def opening(kind: Kind, ratio: float) -> _Tally:
        count, start = slots_per_head(ratio, len(token_ids)), time.perf_counter()
        context = prefill(model, first.prefix_ids + token_ids[:count]).context()
        size = header.model.cache_bytes(header.prefix.tokens, header.model.full_slots(count))
        return _Tally(kind, ratio, context, size, time.perf_counter() - start)

    with evaluating(model):
        progress("Asking the questions", 0, 1)
        tallies = [_Tally("full", 1.0, full[0], header.full_cache_bytes, full[1])]
        for pack, seconds in packs:
            context, ratio = pack.prepare(model, tokenizer, "?")[CACHE_ARGUMENT].context, pack.header.settings.ratio
            tallies.append(_Tally("pack", ratio, context, pack.file_bytes, seconds))
            if ratio < 1:
                tallies.append(opening("cut", ratio))
        tallies.append(opening("none", 0.0))
        for start in range(0, len(questions), BATCH_QUESTIONS):
            batch = questions[start : start + BATCH_QUESTIONS]
            turns, reference = [prompt.question(entry.question) for entry in batch], None
            for tally in tallies:
                own = tally.add(model, tokenizer, batch, turns, reference)
                reference = reference or own
                done = sum(len(other.outcomes) for other in tallies)
                progress("Asking the questions", done, len(tallies) * len(questions))
    kl_without_document = tallies[-1].means()[0]
    return Evaluation(tuple(tally.score(kl_without_document) for tally in tallies), used_probes=asked is None)
