"""Measure packs on the user's own questions, beside the full cache, a cut document and no document."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvpack.compact.assembly import assemble_one
from kvpack.compact.layout import Layout, lay_out
from kvpack.compact.probe_texts import held_back_questions
from kvpack.compact.settings import as_document, check_questions, make_sweep_settings
from kvpack.compact.study import study_for_each
from kvpack.documents.questions import Question
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import unwrap
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.prefill import prefill
from kvpack.errors import DocumentError
from kvpack.evaluation.comparison import Contender, Kind, Score, compare
from kvpack.format.document import Document
from kvpack.format.header import Settings, require_document, require_finished
from kvpack.format.identity import check_identity
from kvpack.matching.budget import slots_per_head
from kvpack.packs.pack import Pack
from kvpack.progress import Progress, silent
from kvpack.search.retriever import WORDS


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
    """Measure a pack against its own text. Without questions, the probes that its fit never saw are used.

    Of several parts, each is measured against its own full cache, on the questions that a search sends to it.
    """
    require_document(pack.header, pack.parts[0].pack.path or "This pack")
    require_finished(pack.header, pack.parts[0].pack.path or "This pack")
    asked = check_questions(questions)
    prompt = Prompt(tokenizer, pack.header.settings.system, pack.header.settings.template_args)
    shares = _share_out(pack, asked, prompt)
    model = unwrap(model)
    check_identity(pack.header.model, identify(model, tokenizer))

    def read(index: int) -> tuple[Context, float]:
        def report(layer: int) -> None:
            if len(pack.parts) == 1:
                progress("Reading the document", layer + 1, len(pack.header.model.windows))

        token_ids, start = pack.prefix_ids + pack.parts[index].token_ids, time.perf_counter()
        return prefill(model, token_ids, report).context(), time.perf_counter() - start

    packs = [(pack, pack.file_bytes, None)]
    rounds = ((_contenders(model, read(index), packs, index), share) for index, share in shares.items())
    scores = compare(model, prompt, rounds, sum(map(len, shares.values())), progress)
    return Evaluation(scores, used_probes=asked is None)


def sweep(
    model: Any,
    tokenizer: Any,
    text: str | Document,
    ratios: Sequence[float],
    questions: Sequence[str | Question] | None = None,
    *,
    progress: Progress = silent,
    **settings: Any,
) -> Evaluation:
    """Measure the packs that build would make at these ratios, with one study for those that take the same effort."""
    asked = check_questions(questions)
    document = as_document(text)
    all_settings = make_sweep_settings(ratios, **settings)
    model = unwrap(model)
    layout = only_part(model.config, tokenizer, document, all_settings[-1])
    packs = []
    for index, (one, study, study_seconds) in enumerate(study_for_each(model, layout, all_settings, progress)):
        progress("Fitting the packs", index, len(all_settings))
        start = time.perf_counter()
        pack = Pack(assemble_one(study, one))
        packs.append((pack, pack.file_bytes, study_seconds + time.perf_counter() - start))
    progress("Fitting the packs", len(packs), len(packs))
    shares, full = _share_out(packs[0][0], asked, layout.prompt), (study.full.context(), study.prefill_seconds)
    rounds = ((_contenders(model, full, packs, index), share) for index, share in shares.items())
    return Evaluation(compare(model, layout.prompt, rounds, len(shares[0]), progress), used_probes=asked is None)


def _share_out(pack: Pack, asked: list[Question] | None, prompt: Prompt) -> dict[int, list[Question]]:
    """The questions of each part that has any."""
    texts = [part.text for part in pack.parts]
    if asked is None:
        probes = (held_back_questions(text, prompt, pack.header.settings) for text in texts)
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
        start = time.perf_counter()
        context = prefill(model, first.prefix_ids + token_ids[: slots_per_head(ratio, len(token_ids))]).context()
        slots = sum(header.model.full_slots(slots_per_head(ratio, part.tokens)) for part in header.parts)
        size = header.model.cache_bytes(header.prefix.tokens, slots)
        return Contender(kind, ratio, context, size, time.perf_counter() - start)

    contenders = [Contender("full", 1.0, full[0], header.full_cache_bytes, full[1])]
    for pack, size, seconds in packs:
        ratio = pack.header.settings.ratio
        contenders.append(Contender("pack", ratio, pack.parts[index].context(model), size, seconds))
        if ratio < 1:
            contenders.append(opening("cut", ratio))
    return [*contenders, opening("none", 0.0)]


def only_part(config: Any, tokenizer: Any, document: Document, settings: Settings) -> Layout:
    layouts = lay_out(config, tokenizer, document, settings)
    if len(layouts) > 1:
        raise DocumentError(
            "This document is longer than the model's window, and a sweep is for one part. Build its pack and evaluate "
            "that, or sweep an excerpt."
        )
    return layouts[0]
