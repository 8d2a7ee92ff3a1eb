"""From a document that has been laid out to the contents of its pack."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvpack.building.assembly import FittedPart, assemble, fit_part, stored_prefix
from kvpack.building.layout import Layout
from kvpack.building.settings import Recipe
from kvpack.building.sizing import ratio_for_size, size_by_ratio, smallest_reaching
from kvpack.building.study import study_part
from kvpack.engines.transformers.identity import identify
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import SourceInfo
from kvpack.format.tensors import PrefixTensors
from kvpack.format.writing import Spool
from kvpack.progress import PARTS_STAGE, Progress, silent

PARTS_PER_QUESTION = 3  # An expected question is put to the parts that match it best.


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
        from kvpack.retrieval.index import index_texts
        from kvpack.retrieval.search import search

        index = index_texts([layout.text for layout in layouts])
        for question in questions:
            for found in search(index, question, PARTS_PER_QUESTION):
                shares[int(found.key)].append(question)
    return shares
