"""Measure packs on the user's own questions, beside the full cache, a cut document and no document."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvpack.api.comparison import Contender, Kind, Score, compare
from kvpack.api.options import check_questions, check_text, make_sweep_settings
from kvpack.api.pack import Pack
from kvpack.building.assembly import assemble
from kvpack.building.probes import held_back_questions
from kvpack.building.study import evaluating, study_document
from kvpack.errors import DocumentError
from kvpack.library.questions import Question
from kvpack.matching.budget import slots_per_head
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.cache import CACHE_ARGUMENT
from kvpack.runtime.context import Context
from kvpack.runtime.prefill import prefill
from kvpack.runtime.prompt import Prompt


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
    asked = check_questions(questions)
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
    effort: str = "standard",
    keep_recent: int = 0,
    bits: int = 16,
    seed: int = 0,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Measure the packs that build would make at these ratios, from one prefill and one round of probes."""
    asked = check_questions(questions)
    check_text(text, "The document", DocumentError)
    all_settings = make_sweep_settings(
        ratios, effort=effort, keep_recent=keep_recent, bits=bits, seed=seed, system=system, template_args=template_args
    )
    model, start = unwrap(model), time.perf_counter()
    study = study_document(model, tokenizer, text, all_settings[-1], progress=progress)
    study_seconds = time.perf_counter() - start
    packs: list[tuple[Pack, float | None]] = []
    for index, settings in enumerate(all_settings):
        progress("Fitting the packs", index, len(all_settings))
        start = time.perf_counter()
        packs.append((Pack(assemble(study, settings)), study_seconds + time.perf_counter() - start))
    progress("Fitting the packs", len(packs), len(packs))
    return _compare(model, tokenizer, (study.full.context(), study.prefill_seconds), packs, asked, progress)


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

    def opening(kind: Kind, ratio: float) -> Contender:
        count, start = slots_per_head(ratio, len(token_ids)), time.perf_counter()
        with evaluating(model):
            context = prefill(model, first.prefix_ids + token_ids[:count]).context()
        size = header.model.cache_bytes(header.prefix.tokens, header.model.full_slots(count))
        return Contender(kind, ratio, context, size, time.perf_counter() - start)

    progress("Asking the questions", 0, 1)
    contenders = [Contender("full", 1.0, full[0], header.full_cache_bytes, full[1])]
    for pack, seconds in packs:
        context, ratio = pack.prepare(model, tokenizer, "?")[CACHE_ARGUMENT].context, pack.header.settings.ratio
        contenders.append(Contender("pack", ratio, context, pack.file_bytes, seconds))
        if ratio < 1:
            contenders.append(opening("cut", ratio))
    contenders.append(opening("none", 0.0))
    return Evaluation(compare(model, prompt, contenders, questions, progress), used_probes=asked is None)
