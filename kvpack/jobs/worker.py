"""Build one document of many, with a model that is already loaded."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from kvpack.api.build import PARTS_STAGE, Recipe, build_document
from kvpack.api.models import load_model
from kvpack.api.options import as_document
from kvpack.building.assembly import source_of
from kvpack.building.costs import Pace
from kvpack.building.layout import lay_out
from kvpack.building.sizing import size_by_ratio
from kvpack.errors import OUT_OF_MEMORY, KvpackError, PackError, is_out_of_memory
from kvpack.format.container import read_header
from kvpack.format.destination import make_folder
from kvpack.format.document import Document
from kvpack.format.header import Header, Settings
from kvpack.jobs.files import check_replaceable
from kvpack.jobs.folders import FileResult
from kvpack.library.sources import Job
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.identity import difference, identify


@dataclass(frozen=True)
class Order:
    """What is the same for every document."""

    recipe: Recipe
    loading: dict[str, Any]
    """The arguments of load_model."""
    encoding: str | None
    force: bool
    dry_run: bool


class Worker:
    def __init__(self, order: Order, progress: Progress = silent) -> None:
        self._order = order
        self._model, self._tokenizer = load_model(**order.loading, progress=progress)
        self._identity = identify(unwrap(self._model), self._tokenizer)
        # Settings that suit no document at all are refused once, not for each.
        settings = msgspec.structs.replace(order.recipe.settings, keep_recent=0)
        lay_out(self._model.config, self._tokenizer, Document("a"), settings)

    def run(self, job: Job, on_part: Callable[[float], None] = lambda share: None) -> FileResult:
        """Whatever is wrong with this one document is its result. on_part hears the share of its parts that is done."""
        start = time.perf_counter()
        try:
            document = as_document(job.read(self._order.encoding))
            if not self._order.force and (header := self._current(job, document)):
                return _result(job, "unchanged", header)
            if self._order.dry_run:
                return self._forecast(job, document)
            make_folder(job.pack.parent)
            check_replaceable(job.pack, document, force=self._order.force)
            pack = build_document(
                self._model,
                self._tokenizer,
                document,
                self._order.recipe,
                collection=job.collection,
                spool_folder=job.pack.parent,
                progress=lambda stage, done, total: on_part(done / total) if stage == PARTS_STAGE else None,
            )
            pack.save(job.pack, force=self._order.force)
        except KvpackError as error:
            return FileResult(job.name, job.pack, "failed", error=str(error))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return FileResult(job.name, job.pack, "failed", error=OUT_OF_MEMORY)
        seconds = time.perf_counter() - start
        return dataclasses.replace(_result(job, "built", pack.header), seconds=seconds, notes=document.notes)

    def _current(self, job: Job, document: Document) -> Header | None:
        """The header of the pack that is there, if it has this text, model and settings."""
        try:
            header = read_header(job.pack)
        except PackError:
            return None
        recipe = self._order.recipe
        source = source_of(document, keep_text=recipe.keep_text, collection=header.source.collection)
        is_same = (header.source, header.fields, _asked(header.settings)) == (source, document.fields, recipe.settings)
        return header if is_same and difference(header.model, self._identity) is None else None

    def _forecast(self, job: Job, document: Document) -> FileResult:
        recipe = self._order.recipe
        settings = recipe.settings
        layouts = lay_out(self._model.config, self._tokenizer, document, settings)
        labels = [source_of(document, keep_text=recipe.keep_text, collection=job.collection), document.fields]
        size = size_by_ratio(layouts, self._identity, settings, keep_text=recipe.keep_text, labels=labels)
        return FileResult(
            job.name,
            job.pack,
            "planned",
            tokens=sum(len(layout.token_ids) for layout in layouts),
            parts=len(layouts),
            bytes=min(size(settings.ratio), settings.max_size or size(settings.ratio)),
            seconds=sum(self._pace.build_seconds(len(layout.token_ids), settings) for layout in layouts),
            notes=document.notes,
        )

    @cached_property
    def _pace(self) -> Pace:
        return Pace.measure(unwrap(self._model))


def _asked(settings: Settings) -> Settings:
    """As they were before a size or a fidelity chose the ratio."""
    has_goal = settings.max_size is not None or settings.min_fidelity is not None
    return msgspec.structs.replace(settings, ratio=1.0) if has_goal else settings


def _result(job: Job, status: Any, header: Header) -> FileResult:
    size = job.pack.stat().st_size
    return FileResult(job.name, job.pack, status, header.num_tokens, len(header.parts), size, fidelity=header.fidelity)
