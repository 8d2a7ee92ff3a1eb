"""Build a pack from text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvpack.api.options import Recipe, as_document, expected_questions, make_settings
from kvpack.api.pack import Pack
from kvpack.building.assembly import FittedPart, assemble, fit_part, stored_prefix
from kvpack.building.layout import Layout, lay_out
from kvpack.building.sizing import ratio_for_size, size_by_ratio, smallest_reaching
from kvpack.building.study import study_part
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import SourceInfo
from kvpack.format.tensors import PrefixTensors
from kvpack.format.text import source_of
from kvpack.format.writing import Spool
from kvpack.library.questions import Question
from kvpack.progress import PARTS_STAGE, Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.identity import identify

PARTS_PER_QUESTION = 3  # An expected question is put to the parts that match it best.


def build(
    model: Any,
    tokenizer: Any,
    text: str | Document,
    *,
    ratio: float | None = None,
    max_size: int | None = None,
    min_fidelity: float | None = None,
    effort: str = "standard",
    portable: bool = False,
    questions: Sequence[str | Question] | None = None,
    keep_recent: int = 0,
    part_tokens: int | None = None,
    bits: int = 16,
    seed: int = 0,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    name: str | None = None,
    keep_text: bool = True,
    fields: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Pack:
    """Read text once with a stock transformers causal language model, and keep the share `ratio` of its cache.

    The ratio is 0.2 unless it is given, or chosen: max_size fills that many bytes, and min_fidelity finds the smallest
    pack whose own estimate reaches it.

    effort is "fast", "standard" or "best". questions are those that you expect, which the pack is then fitted to as
    well. The last keep_recent tokens stay exact, within the budget. A text that is longer than part_tokens, or by
    default than the model's window, is cut into parts. A portable pack can be exported to other engines, at some cost
    in fidelity.

    system replaces the template's own system prompt, and template_args are variables for the template. name is the
    source's name, and fields are any JSON values of your own; both are stored in the header.
    """
    settings = make_settings(
        ratio=ratio,
        max_size=max_size,
        min_fidelity=min_fidelity,
        effort=effort,
        portable=portable,
        questions=questions,
        keep_recent=keep_recent,
        part_tokens=part_tokens,
        bits=bits,
        seed=seed,
        system=system,
        template_args=template_args,
    )
    recipe = Recipe(settings, expected_questions(questions), keep_text)
    model, document = unwrap(model), as_document(text, name, fields)
    layouts, source = lay_out(model.config, tokenizer, document, settings), source_of(document, keep_text=keep_text)
    return Pack(build_document(model, document, layouts, source, recipe, progress=progress))


def build_document(
    model: Any,
    document: Document,
    layouts: list[Layout],
    source: SourceInfo,
    recipe: Recipe,
    *,
    spool_folder: Path | None = None,
    progress: Progress = silent,
) -> Contents:
    settings, identity = recipe.settings, identify(model, layouts[0].prompt.tokenizer)
    if settings.max_size is not None:
        labels = [source, document.fields]
        size_at = size_by_ratio(layouts, identity, settings, keep_text=recipe.keep_text, labels=labels)
        settings = msgspec.structs.replace(settings, ratio=ratio_for_size(layouts, size_at, settings.max_size))
    prefix, parts = build_parts(model, layouts, replace(recipe, settings=settings), spool_folder, progress)
    if settings.min_fidelity is not None:
        mean = sum(part.ratio * part.info.tokens for part in parts) / sum(part.info.tokens for part in parts)
        settings = msgspec.structs.replace(settings, ratio=parts[0].ratio if len(parts) == 1 else float(f"{mean:.3g}"))
    return assemble(identity, settings, document, source, prefix, parts)


def build_parts(
    model: Any, layouts: list[Layout], recipe: Recipe, spool_folder: Path | None, progress: Progress
) -> tuple[PrefixTensors, list[FittedPart]]:
    """Several parts are reported as one stage, and wait on disk."""
    if len(layouts) == 1:
        prefix, part = _build_part(model, layouts[0], recipe, progress)
        return prefix, [part]
    parts, spool = [], Spool(spool_folder)
    progress(PARTS_STAGE, 0, len(layouts))
    for layout, questions in zip(layouts, _share_out(recipe.questions, layouts), strict=True):
        prefix, part = _build_part(model, layout, replace(recipe, questions=questions), silent)
        parts.append(replace(part, read=spool.add(part.read())))
        progress(PARTS_STAGE, len(parts), len(layouts))
    return prefix, parts


def _build_part(model: Any, layout: Layout, recipe: Recipe, progress: Progress) -> tuple[PrefixTensors, FittedPart]:
    settings = recipe.settings
    study = study_part(model, layout, settings, recipe.questions, progress)
    prefix = stored_prefix(study, settings.bits)
    if settings.min_fidelity is None:
        return prefix, fit_part(study, settings, keep_text=recipe.keep_text, progress=progress)

    def attempt(ratio: float) -> FittedPart:
        def report(stage: str, done: int, total: int) -> None:
            progress(f"{stage} at {ratio:g}", done, total)

        tried = msgspec.structs.replace(settings, ratio=ratio)
        return fit_part(study, tried, keep_text=recipe.keep_text, progress=report)

    return prefix, smallest_reaching(settings.min_fidelity, settings.ratio, layout, attempt)


def _share_out(questions: Sequence[str], layouts: list[Layout]) -> list[list[str]]:
    shares: list[list[str]] = [[] for _ in layouts]
    if questions:
        from kvpack.library.index import index_texts

        index = index_texts([layout.text for layout in layouts])
        for question in questions:
            for key, _ in index.search(question, PARTS_PER_QUESTION):
                shares[int(key)].append(question)
    return shares
