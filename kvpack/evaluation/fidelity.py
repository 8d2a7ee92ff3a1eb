"""Measure packs on the user's own questions, beside the full cache, a cut document and no document."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kvpack.ask.pack import Pack
from kvpack.ask.parts import context_of
from kvpack.ask.reasoning import text_of
from kvpack.compact.building import assemble_one, split_into_parts
from kvpack.compact.fidelity import Asked, Exchange, answer_asked, as_asked, divergence, fidelity_of, follow
from kvpack.compact.parts import PartTokens
from kvpack.compact.predictors import find_predictor
from kvpack.compact.probes import held_back
from kvpack.compact.probing import probe_for_each
from kvpack.compact.settings import as_document, check_questions, effort_for, make_sweep_settings
from kvpack.documents.questions import Question
from kvpack.engines.context import Context
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import unwrap
from kvpack.engines.transformers.devices import evaluating
from kvpack.engines.transformers.hooks import stop_ids
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.prefill import prefill
from kvpack.errors import DocumentError
from kvpack.format.document import Document
from kvpack.format.header import Settings, check_identity, require_document, require_finished
from kvpack.matching.score import slots_per_head
from kvpack.progress import Progress, silent
from kvpack.search.options import WORDS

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
    """The size of a pack's file, or of another cache at 16 bits."""
    build_seconds: float | None
    """The time to make the cache from the text. None for a pack that was built before."""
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


@dataclass(frozen=True)
class Contender:
    """One way of holding a part of the document, ready to be asked."""

    kind: Kind
    ratio: float
    context: Context
    bytes: int
    build_seconds: float | None
    writes_answers: bool = True
    """Without answers of its own it has no outcomes and no accuracy, and is measured in a third of the time."""


def evaluate(
    model: Any,
    tokenizer: Any,
    pack: Pack,
    questions: Sequence[str | Question] | None = None,
    *,
    focus: bool = True,
    progress: Progress = silent,
) -> Evaluation:
    """Measure a pack against its own text. Without questions, the probes that its fit never saw are used.

    With focus, questions get the instruction and the focus by words that `ask` gives them, with the full cache too.
    Of several parts, each is measured against its own full cache, on the questions that a search sends to it.
    """
    require_document(pack.header, pack._path or "This pack")
    require_finished(pack.header, pack._path or "This pack")
    asked = check_questions(questions)
    prompt = Prompt(tokenizer, pack.header.settings.system, pack.header.settings.template_args)
    shares = _questions_by_part(pack, asked, prompt)

    model = unwrap(model)
    check_identity(pack.header.model, identify(model, tokenizer))

    def read(index: int) -> tuple[Context, float]:
        def report(layer: int) -> None:
            if len(pack.parts) == 1:
                progress("Reading the document", layer + 1, len(pack.header.model.windows))

        token_ids, start = pack.prefix_ids + pack.parts[index].token_ids, time.perf_counter()
        return prefill(model, token_ids, report).context(), time.perf_counter() - start

    packs = [(pack, pack.file_bytes, None)]
    rounds = (
        (_tokens_of(pack, index, prompt), _contenders(model, read(index), packs, index), share)
        for index, share in shares.items()
    )
    scores = compare(model, tokenizer, rounds, sum(map(len, shares.values())), progress, focus=focus)
    return Evaluation(scores, used_probes=asked is None)


def sweep(
    model: Any,
    tokenizer: Any,
    text: str | Document,
    ratios: Sequence[float],
    questions: Sequence[str | Question] | None = None,
    *,
    focus: bool = True,
    progress: Progress = silent,
    **settings: Any,
) -> Evaluation:
    """Measure the packs that build would make at these ratios. Those of one effort share their prefill and probes."""
    asked = check_questions(questions)
    document = as_document(text)
    all_settings = make_sweep_settings(ratios, **settings)
    model = unwrap(model)
    part = only_part(model.config, tokenizer, document, all_settings[-1])
    predictor = find_predictor(identify(model, tokenizer))
    packs: list[tuple[Pack, int, float]] = []
    for own, probed, probing_seconds in probe_for_each(model, part, all_settings, predictor, progress):
        progress("Fitting the packs", len(packs), len(all_settings))
        start = time.perf_counter()
        pack = Pack(assemble_one(probed, own))
        packs.append((pack, pack.file_bytes, probing_seconds + time.perf_counter() - start))
    progress("Fitting the packs", len(packs), len(packs))
    shares, full = _questions_by_part(packs[0][0], asked, part.prompt), (probed.full.context(), probed.prefill_seconds)
    rounds = [(part, _contenders(model, full, packs, 0), shares[0])]
    scores = compare(model, tokenizer, rounds, len(shares[0]), progress, focus=focus)
    return Evaluation(scores, used_probes=asked is None)


def _tokens_of(pack: Pack, index: int, prompt: Prompt) -> PartTokens:
    part, lengths = pack.parts[index], pack._contents.parts[index]().token_lengths
    assert lengths is not None
    return PartTokens(part.text, part.token_ids, lengths.tolist(), prompt, pack.prefix_ids)


def _questions_by_part(pack: Pack, asked: list[Question] | None, prompt: Prompt) -> dict[int, list[Question]]:
    """Each question under the part that a search sends it to. Without questions, each part's held-back probes."""
    texts = [part.text for part in pack.parts]
    if asked is None:
        settings, parts = pack.header.settings, zip(texts, pack.header.parts, strict=True)
        probes = (held_back(text, prompt, settings, effort_for(settings, info.tokens)) for text, info in parts)
        return {index: list(map(Question, questions)) for index, questions in enumerate(probes)}
    shares: dict[int, list[Question]] = {}
    for entry in asked:
        found = pack.search(entry.question, top_k=1, retriever=WORDS) if len(texts) > 1 else []
        shares.setdefault(found[0].part if found else 0, []).append(entry)
    return shares


def _contenders(
    model: Any, full: tuple[Context, float], packs: Sequence[tuple[Pack, int, float | None]], index: int
) -> list[Contender]:
    """One part's contenders. The full cache comes with its seconds, and each pack with its bytes and seconds."""
    first = packs[0][0]
    header, token_ids = first.header, first.parts[index].token_ids

    def opening(kind: Kind, ratio: float) -> Contender:
        """The start of the document, in as many slots as a pack of this ratio has."""
        start = time.perf_counter()
        context = prefill(model, first.prefix_ids + token_ids[: slots_per_head(ratio, len(token_ids))]).context()
        slots = sum(header.model.full_slots(slots_per_head(ratio, part.tokens)) for part in header.parts)
        size = header.model.cache_bytes(header.prefix.tokens, slots)
        return Contender(kind, ratio, context, size, time.perf_counter() - start)

    contenders = [Contender("full", 1.0, full[0], header.full_cache_bytes, full[1])]
    for pack, size, seconds in packs:
        ratio = pack.header.settings.ratio
        contenders.append(Contender("pack", ratio, context_of(pack.parts[index], model), size, seconds))
        if ratio < 1:
            contenders.append(opening("cut", ratio))
    return [*contenders, opening("none", 0.0)]


def only_part(config: Any, tokenizer: Any, document: Document, settings: Settings) -> PartTokens:
    parts = split_into_parts(config, tokenizer, document, settings)
    if len(parts) > 1:
        raise DocumentError(
            "This document is longer than the model's window, and a sweep is for one part. Build its pack and evaluate "
            "that, or sweep an excerpt."
        )
    return parts[0]


def compare(
    model: Any,
    tokenizer: Any,
    rounds: Iterable[tuple[PartTokens, Sequence[Contender], Sequence[Question]]],
    num_questions: int = 0,
    progress: Progress = silent,
    *,
    focus: bool,
) -> tuple[Score, ...]:
    """Score each contender against the full cache.

    A round has a part, its contenders and its questions. The first contender is the full cache, the last no document.
    """
    tallies: list[_Tally] = []
    stop, done = stop_ids(model, tokenizer), 0
    batches = (
        (part, contenders, questions[start : start + BATCH_QUESTIONS], start == 0)
        for part, contenders, questions in rounds
        for start in range(0, len(questions), BATCH_QUESTIONS)
    )
    with evaluating(model):
        for part, contenders, batch, is_new in batches:
            tallies = tallies or [_Tally(contender) for contender in contenders]
            for tally, contender in zip(tallies, contenders, strict=True):
                tally.contender = contender
                if is_new:
                    tally.build_seconds += contender.build_seconds or 0
            end, texts = len(part.prefix_ids) + len(part.token_ids), [entry.question for entry in batch]
            asked = [as_asked(text, part, end) if focus else Asked(part.prompt.question(text)) for text in texts]
            for tally in tallies:
                own = tally.answer(model, asked, stop) if tally.contender.writes_answers else []
                if tally is tallies[0]:
                    full, kls = own, tally.add(own, (exchange.log_probs for exchange in own))
                else:
                    kls = tally.add(full, follow(model, tally.contender.context, full))
                for question, exchange, kl in zip(batch, own, kls, strict=False):
                    text = text_of(tokenizer, exchange.answer, stop)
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

    def answer(self, model: Any, asked: list[Asked], stop: set[int]) -> list[Exchange]:
        start = time.perf_counter()
        exchanges = answer_asked(model, self.contender.context, asked, stop)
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
