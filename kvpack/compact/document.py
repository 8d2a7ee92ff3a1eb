"""From a document that has been laid out to the contents of its pack."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvpack.compact.assembly import FittedPart, assemble, fit_part, pending_part, stored_prefix
from kvpack.compact.layout import Layout
from kvpack.compact.settings import Recipe
from kvpack.compact.sizing import ratio_for_size, size_by_ratio, smallest_reaching
from kvpack.compact.study import study_part
from kvpack.documents.splitting import Span
from kvpack.engines.transformers.identity import identify
from kvpack.errors import PackError
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import ModelIdentity, Settings, SourceInfo
from kvpack.format.tensors import PrefixTensors, stored_integers
from kvpack.format.writing import Spool
from kvpack.progress import PARTS_STAGE, Progress, silent

PARTS_PER_QUESTION = 3  # An expected question is put to the parts that match it best.


class Earlier(NamedTuple):
    """The parts of an earlier build with the same model and settings. Its text may have been another."""

    prefix: PrefixTensors
    parts: list[FittedPart]

    @property
    def pieces(self) -> list[tuple[str, Span]]:
        return [(part.text, part.info.span) for part in self.parts if part.info.span]


class Built(NamedTuple):
    contents: Contents
    num_kept: int
    """How many parts were taken over from the earlier build."""


def build_document(
    model: Any,
    document: Document,
    layouts: list[Layout],
    source: SourceInfo,
    recipe: Recipe,
    *,
    earlier: Earlier | None = None,
    on_part: Callable[[Callable[[], Contents]], None] | None = None,
    spool_folder: Path | None = None,
    progress: Progress = silent,
) -> Built:
    """on_part is given a way to make the unfinished pack: before the first part is fitted, and after each."""
    settings, identity = recipe.settings, identify(model, layouts[0].prompt.tokenizer)
    if settings.max_size is not None:
        labels = [source, document.fields]
        size_at = size_by_ratio(layouts, identity, settings, keep_text=recipe.keep_text, labels=labels)
        settings = msgspec.structs.replace(settings, ratio=ratio_for_size(layouts, size_at, settings.max_size))
    spool = None if len(layouts) == 1 else Spool(spool_folder)
    done = {} if earlier is None or spool is None else dict(_kept(earlier, layouts, settings, spool))
    prefix, num_kept = earlier.prefix if earlier and done else None, len(done)
    unfinished = partial(unfinished_pack, identity, document, layouts, source, settings, done)
    if on_part is not None and spool is not None:
        on_part(partial(unfinished, prefix))
    for index, prefix, part in build_parts(model, layouts, replace(recipe, settings=settings), spool, progress, done):
        done[index] = part
        if on_part is not None and len(done) < len(layouts):
            on_part(partial(unfinished, prefix))
    parts = [done[index] for index in range(len(layouts))]
    if settings.min_fidelity is not None:
        mean = sum(part.ratio * part.info.tokens for part in parts) / sum(part.info.tokens for part in parts)
        settings = msgspec.structs.replace(settings, ratio=parts[0].ratio if len(parts) == 1 else float(f"{mean:.3g}"))
    assert prefix is not None
    return Built(assemble(identity, settings, document, source, prefix, parts), num_kept)


def unfinished_pack(
    model: ModelIdentity,
    document: Document,
    layouts: list[Layout],
    source: SourceInfo,
    settings: Settings,
    done: dict[int, FittedPart],
    prefix: PrefixTensors | None = None,
) -> Contents:
    """The parts that are not done have only their text."""
    parts = [done.get(index) or pending_part(layout, settings.ratio) for index, layout in enumerate(layouts)]
    prefix = prefix or PrefixTensors(stored_integers(layouts[0].prefix_ids))
    return assemble(model, settings, document, source, prefix, parts)


def build_parts(
    model: Any,
    layouts: list[Layout],
    recipe: Recipe,
    spool: Spool | None,
    progress: Progress,
    done: Container[int] = (),
) -> Iterator[tuple[int, PrefixTensors, FittedPart]]:
    """Each part that is not done, with its index. Several are reported as one stage, and wait in the spool."""
    if len(layouts) == 1:
        yield 0, *_build_part(model, layouts[0], recipe, progress)
        return
    shares = _share_out(recipe.questions, layouts)
    left = [index for index in range(len(layouts)) if index not in done]
    progress(PARTS_STAGE, 0, len(left))
    for number, index in enumerate(left, 1):
        prefix, part = _build_part(model, layouts[index], replace(recipe, questions=shares[index]), silent)
        yield index, prefix, part if spool is None else replace(part, read=spool.add(part.read()))
        progress(PARTS_STAGE, number, len(left))


def _kept(
    earlier: Earlier, layouts: list[Layout], settings: Settings, spool: Spool
) -> Iterator[tuple[int, FittedPart]]:
    """The earlier parts that a fit would only make again, by their new index."""
    if earlier.prefix.token_ids.tolist() != layouts[0].prefix_ids:  # Some templates write today's date.
        return
    has_recent = bool(settings.keep_recent)
    known = {
        (part.text, has_recent and part is earlier.parts[-1]): part
        for part in earlier.parts
        if not part.info.is_pending
    }
    for index, layout in enumerate(layouts):
        part = known.get((layout.text, layout.num_recent > 0))
        if part is not None and (settings.min_fidelity is not None or part.ratio == settings.ratio):
            with suppress(PackError):  # A part that is damaged is fitted again.
                info = msgspec.structs.replace(part.info, span=layout.span)
                yield index, replace(part, info=info, read=spool.add(part.read()))


def _build_part(model: Any, layout: Layout, recipe: Recipe, progress: Progress) -> tuple[PrefixTensors, FittedPart]:
    settings = recipe.settings
    study = study_part(model, layout, settings, recipe.questions, progress)
    prefix = stored_prefix(study, settings)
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
        from kvpack.search.index import index_texts
        from kvpack.search.search import search

        index = index_texts([layout.text for layout in layouts])
        for question in questions:
            for found in search(index, question, PARTS_PER_QUESTION):
                shares[int(found.key)].append(question)
    return shares
