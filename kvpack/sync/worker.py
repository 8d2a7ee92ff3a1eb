"""Fit documents and save their packs, with one model."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgspec
import torch

from kvpack.compact.costs import Pace
from kvpack.compact.document import Earlier, build_document, unfinished_pack
from kvpack.compact.layout import Layout, lay_out
from kvpack.compact.sizing import size_by_ratio
from kvpack.compact.study import working_bytes
from kvpack.engines.models import ModelSpec, check_quantize, default_model
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.devices import check_dtype, choose_device, choose_dtype, free_bytes
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.loading import has_weights, load_tokenizer, load_weights
from kvpack.engines.transformers.sizes import empty_model, weight_bytes
from kvpack.errors import OUT_OF_MEMORY, KvpackError, ModelError, is_out_of_memory
from kvpack.format.document import Document
from kvpack.format.guard import Guard
from kvpack.format.header import ModelIdentity, Settings
from kvpack.format.writing import write_contents
from kvpack.progress import Progress, silent
from kvpack.sync.results import FileResult, result_of
from kvpack.sync.resuming import Saver, earlier_work
from kvpack.sync.tasks import Task


@dataclass
class Worker:
    """Loads the weights only when it needs them, so that a document that does not fit is refused before."""

    loading: ModelSpec
    dry_run: bool = False
    progress: Progress = silent

    def __post_init__(self) -> None:
        self._name = str(self.loading.name or default_model())
        self._config, self._tokenizer = load_tokenizer(self._name, self.loading.revision)

    def start(self, settings: Settings) -> ModelIdentity:
        """Load the model. Settings that suit no document at all are refused here once, and not for each."""
        lay_out(self._config, self._tokenizer, Document("a"), msgspec.structs.replace(settings, keep_recent=0))
        return identify(self._model, self._tokenizer)

    def run_all(
        self, tasks: Iterable[Task], progress_of: Callable[[Task], Progress]
    ) -> Iterator[tuple[Task, FileResult | KvpackError]]:
        return ((task, self.run(task, progress_of(task))) for task in tasks)

    def save_text(self, task: Task, model: ModelIdentity) -> Guard:
        """Save the pack without any slots. This loads no weights."""
        settings = task.recipe.settings
        layouts = lay_out(self._config, self._tokenizer, task.document, settings)
        contents = unfinished_pack(model, task.document, layouts, task.source, settings, {})
        return task.guard.write(partial(write_contents, contents), task.readers)

    def run(self, task: Task, progress: Progress = silent) -> FileResult | KvpackError:
        """Whatever is wrong with this one document is its result."""
        saver = Saver(task)
        try:
            earlier = earlier_work(task, lambda: identify(self._model, self._tokenizer))
            pieces = earlier.pieces if earlier else ()
            layouts = lay_out(self._config, self._tokenizer, task.document, task.recipe.settings, pieces)
            if self.dry_run:
                return self._forecast(task, layouts, earlier)
            return self._build(saver, layouts, earlier, progress)
        except BaseException as error:  # Ctrl-C too keeps the parts that are done.
            is_result = isinstance(error, KvpackError) or (isinstance(error, Exception) and is_out_of_memory(error))
            if not self.dry_run:
                saver.stop(has_failed=is_result)
            if not is_result:
                raise
            return error if isinstance(error, KvpackError) else ModelError(OUT_OF_MEMORY)

    def _build(self, saver: Saver, layouts: list[Layout], earlier: Earlier | None, progress: Progress) -> FileResult:
        task, model, start = saver.task, self._model, time.perf_counter()
        path, notes = task.guard.path, task.notes
        contents, num_kept = build_document(
            model,
            task.document,
            layouts,
            task.source,
            task.recipe,
            earlier=earlier,
            on_part=saver.note if task.recipe.keep_text else None,
            spool_folder=path.parent,
            progress=progress,
        )
        saver.finish(contents)
        if len(layouts) > 1 and not task.recipe.keep_text:
            notes += ("Without its text a pack of several parts cannot be searched. Ask it with --all.",)
        seconds = time.perf_counter() - start
        return result_of(task.name, path, "built", contents.header, seconds=seconds, notes=notes, kept_parts=num_kept)

    def _forecast(self, task: Task, layouts: list[Layout], earlier: Earlier | None) -> FileResult:
        known = {part.text for part in earlier.parts if not part.info.is_pending} if earlier else ()
        unfitted = [layout for layout in layouts if layout.text not in known]
        settings, labels = task.recipe.settings, [task.source, task.document.fields]
        identity, pace, architecture = identify(self._model, self._tokenizer), self._pace, architecture_of(self._config)
        longest = max(len(layout.prefix_ids) + len(layout.token_ids) for layout in layouts)
        size = size_by_ratio(layouts, identity, settings, keep_text=task.recipe.keep_text, labels=labels)
        return FileResult(
            task.name,
            task.guard.path,
            "planned",
            tokens=sum(len(layout.token_ids) for layout in layouts),
            parts=len(layouts),
            bytes=min(size(settings.ratio), settings.max_size or size(settings.ratio)),
            seconds=sum(pace.build_seconds(len(layout.token_ids), settings) for layout in unfitted if pace),
            kept_parts=len(layouts) - len(unfitted),
            memory=self._weight_bytes + sum(working_bytes(architecture, longest, self._dtype.itemsize)),
            notes=task.notes,
        )

    @cached_property
    def _model(self) -> Any:
        if not self._loads_weights:
            return self._empty
        return unwrap(load_weights(replace(self.loading, name=self._name), self._config, self.progress))

    @cached_property
    def _loads_weights(self) -> bool:
        """A dry run downloads no weights, and loads them only to time them, where they fit."""
        if not self.dry_run:
            return True
        return has_weights(self._name, self.loading.revision) and self._weight_bytes < free_bytes(self._device)

    @cached_property
    def _empty(self) -> Any:
        return empty_model(self._config)

    @cached_property
    def _device(self) -> torch.device:
        return choose_device("auto" if self.loading.device == "spread" else self.loading.device)

    @cached_property
    def _dtype(self) -> torch.dtype:
        check_dtype(self.loading.dtype)
        widest = weight_bytes(self._empty, torch.float32, check_quantize(self.loading.quantize))
        return choose_dtype(self.loading.dtype, self._device, widest)

    @cached_property
    def _weight_bytes(self) -> int:
        return weight_bytes(self._empty, self._dtype, check_quantize(self.loading.quantize))

    @cached_property
    def _pace(self) -> Pace | None:
        return Pace.measure(self._model) if self._loads_weights else None
