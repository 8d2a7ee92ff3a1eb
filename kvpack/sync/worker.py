"""Fit documents with one model and save their packs, so that a build that is cut off can go on later."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from kvpack.compact.building import (
    build_parts,
    fit_document,
    part_limit,
    reusable_parts,
    split_into_parts,
    unfinished_pack,
)
from kvpack.compact.costs import Pace, size_by_ratio, working_bytes
from kvpack.compact.parts import PartTokens, stored_parts
from kvpack.compact.predictors import find_predictor
from kvpack.engines.models import ModelSpec, check_quantize, default_model
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import architecture_of, empty_model, unwrap, weight_bytes
from kvpack.engines.transformers.devices import check_dtype, choose_device, choose_dtype, free_bytes
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.loading import describe_download, has_weights, load_tokenizer, load_weights
from kvpack.errors import KvpackError, PackError, as_failure
from kvpack.format.contents import Contents, Spool, open_contents, write_contents
from kvpack.format.document import Document
from kvpack.format.guard import ConflictError, Guard, unfinished_path
from kvpack.format.header import Header, ModelIdentity, PartInfo, Settings, check_identity, model_difference
from kvpack.format.tensors import PartTensors
from kvpack.progress import Progress, silent
from kvpack.sync.stored import survey
from kvpack.sync.tasks import FileResult, Task, result_of

# Each save writes the whole pack, so saves are kept this far apart, and to this share of the build's time.
SECONDS_BETWEEN_SAVES, SAVING_SHARE = 20.0, 0.03


class Worker:
    """It loads the weights only when it needs them, so that a document that does not fit is refused before that."""

    def __init__(self, spec: ModelSpec, progress: Progress = silent) -> None:
        self._name = str(spec.name or default_model())
        self._spec, self._progress = replace(spec, name=self._name), progress
        self._config, self._tokenizer = load_tokenizer(self._name, spec.revision)

    @cached_property
    def _model(self) -> Any:
        return unwrap(load_weights(self._spec, self._config, self._progress))

    def start(self, settings: Settings) -> ModelIdentity:
        """Load the model. Settings that suit no document at all are refused here once, and not for each."""
        split_into_parts(self._config, self._tokenizer, Document("a"), msgspec.structs.replace(settings, keep_recent=0))
        return identify(self._model, self._tokenizer)

    def save_text(self, task: Task, model: ModelIdentity) -> Guard:
        """Save the pack with only those slots that an edit has left right. This loads no weights."""
        parts, settings = self._split(task, earlier := self._earlier_pack(task, model)), task.settings
        done = dict(reusable_parts(earlier, parts, settings, Spool(task.path.parent))) if earlier and parts[1:] else {}
        prefix = earlier.prefix if earlier and done else None
        contents = unfinished_pack(model, task.document, parts, task.source, settings, done, prefix)
        return task.guard.write(partial(write_contents, contents), task.readers)

    def identify_and_unload(self) -> ModelIdentity:
        return identify(unwrap(load_weights(self._spec, self._config, self._progress)), self._tokenizer)

    def usual_part_tokens(self) -> int:
        return part_limit(architecture_of(self._config), len(Prompt(self._tokenizer, None, {}).prefix_ids()), None)

    def fit_stored(self, path: Path, index: int) -> tuple[Header, PartInfo, PartTensors]:
        """Fit one part of a pack from its stored tokens, and write nothing. Returns the pack's header too."""
        header, tensors = (contents := open_contents(path)).header, contents.parts[index]()
        check_identity(header.model, identify(self._model, self._tokenizer), path)
        assert tensors.token_ids is not None and tensors.token_lengths is not None
        part = PartTokens(
            contents.texts()[index],
            tensors.token_ids.tolist(),
            tensors.token_lengths.tolist(),
            Prompt(self._tokenizer, header.settings.system, header.settings.template_args),
            contents.prefix.token_ids.tolist(),
            header.parts[index].span,
        )
        ((_, _, fitted),) = build_parts(self._model, [part], header.settings, None, silent)
        return header, fitted.info, fitted.read()

    def run_all(
        self, tasks: Iterable[Task], progress_of: Callable[[Task], Progress]
    ) -> Iterator[tuple[Task, FileResult | KvpackError]]:
        return ((task, self.run(task, progress_of(task))) for task in tasks)

    def run(self, task: Task, progress: Progress = silent) -> FileResult | KvpackError:
        """Build the task's pack. An error that concerns only this document is returned, not raised."""
        try:
            return self._build(task, progress)
        except Exception as error:
            if (failure := as_failure(error)) is None:
                raise
            return failure

    def _build(self, task: Task, progress: Progress) -> FileResult:
        with _Saver(task) as saver:
            parts = self._split(task, earlier := self._earlier_pack(task))
            model, start, notes = self._model, time.perf_counter(), task.notes + task.fit_notes
            contents, num_kept = fit_document(
                model,
                task.document,
                parts,
                task.source,
                task.settings,
                task.questions,
                earlier=earlier,
                checkpoint=saver.checkpoint,
                spool_folder=task.path.parent,
                progress=progress,
            )
            saver.finish(contents)
        if len(parts) > 1 and not task.source.has_text:
            notes += ("Without its text a pack of several parts cannot be searched. Ask it with --all.",)
        seconds, header = time.perf_counter() - start, contents.header
        return result_of(task.name, task.path, "built", header, seconds=seconds, notes=notes, kept_parts=num_kept)

    def _split(self, task: Task, earlier: Contents | None) -> list[PartTokens]:
        pieces = [(part.text, part.info.span) for part in stored_parts(earlier) if part.info.span] if earlier else []
        return split_into_parts(self._config, self._tokenizer, task.document, task.settings, pieces)

    def _earlier_pack(self, task: Task, model: ModelIdentity | None = None) -> Contents | None:
        """A pack whose parts may be kept: that of a build that was cut off, or else the one from before an edit."""
        usable = []
        for path in (unfinished_path(task.path), task.path):
            with suppress(PackError):
                header = (contents := open_contents(path)).header
                is_unfinished = not all(map(header.is_as_built, header.parts))
                is_wanted = is_unfinished or not (task.force or header.source.sha256 == task.source.sha256)
                if is_wanted and self._would_fit_alike(header, task, model):
                    contents.texts()  # This raises if they are damaged.
                    usable.append(contents)
        # Builds with and without `early` save in different places. Of two packs of one text, the fuller one counts.
        alike = (each for each in usable if each.header.source.sha256 == usable[0].header.source.sha256)
        return max(alike, key=lambda each: sum(map(each.header.is_as_built, each.header.parts)), default=None)

    def _would_fit_alike(self, header: Header, task: Task, model: ModelIdentity | None) -> bool:
        if len(header.parts) == 1 or not header.source.has_text or not task.has_settings_of(header):
            return False
        own, model = header.model, model or identify(self._model, self._tokenizer)
        is_loaded_alike = (own.frequencies, own.quantization) == (model.frequencies, model.quantization)
        return is_loaded_alike and model_difference(own, model) is None


class _Saver:
    """Saves one task's pack: now and then during the fit, when the fit is cut off, and at its end.

    An unfinished pack has the text of all its parts, and slots for some. It is saved in the pack's own place, where it
    can be asked. But a finished pack there stays until the new one is whole, and the work then goes to a hidden file.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._unsaved: Callable[[], Contents] | None = None
        is_free = not os.path.lexists(task.path)
        is_unfinished = any(pack.header.num_pending for pack in survey([task.path]).values())
        self._is_in_place = task.is_early and (is_free or is_unfinished)
        self._due = 0.0 if self._is_in_place and is_free else time.monotonic() + SECONDS_BETWEEN_SAVES

    def __enter__(self) -> "_Saver":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, keep the parts that are done. A new document that failed before its first leaves no pack."""
        if error is not None:
            with suppress(PackError):
                self._save_unfinished()
                if as_failure(error) and self._is_in_place:
                    self._task.remove_if_unfitted()

    def checkpoint(self, unfinished: Callable[[], Contents]) -> None:
        if self._task.source.has_text:  # Parts are recognised by their text, so without it none could be taken up.
            self._unsaved = unfinished
            if time.monotonic() >= self._due:
                self._save_unfinished()

    def finish(self, contents: Contents) -> None:
        self._unsaved = None
        self._task.save(contents)

    def _save_unfinished(self) -> None:
        start, task, unfinished, self._unsaved = time.monotonic(), self._task, self._unsaved, None
        if unfinished is None:
            return
        write = partial(write_contents, contents := unfinished())
        if self._is_in_place:
            try:
                self._task = replace(task, guard=task.guard.write(write, task.readers))
            except ConflictError:  # Another build of this document may have finished it.
                self._is_in_place = False
        if not self._is_in_place and contents.header.num_pending < len(contents.header.parts):
            Guard.begin(unfinished_path(task.path)).without_link().write(write, task.readers, lambda: True)
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - start) / SAVING_SHARE)


class DryWorker(Worker):
    """Forecasts each pack and writes nothing. It loads weights only to time them, if they are here and fit."""

    def __init__(self, spec: ModelSpec, progress: Progress) -> None:
        super().__init__(spec, progress)
        check_dtype(spec.dtype)
        self._empty, bits = empty_model(self._config), check_quantize(spec.quantize)
        device = choose_device("auto" if spec.device == "spread" else spec.device)
        self._dtype = choose_dtype(spec.dtype, device, weight_bytes(self._empty, torch.float32, bits))
        self._weight_bytes = weight_bytes(self._empty, self._dtype, bits)
        if not (is_here := has_weights(self._name, spec.revision)):
            progress(f"A build would download {describe_download(self._name, self._empty)}", 0, 0)
        self._loads_weights = is_here and self._weight_bytes < free_bytes(device)

    @cached_property
    def _model(self) -> Any:
        return super()._model if self._loads_weights else self._empty

    @cached_property
    def _pace(self) -> Pace | None:
        return Pace.measure(self._model) if self._loads_weights else None

    def _build(self, task: Task, progress: Progress) -> FileResult:
        parts, settings, pace = self._split(task, earlier := self._earlier_pack(task)), task.settings, self._pace
        fitted = (
            {part.text for part in stored_parts(earlier) if earlier.header.is_as_built(part.info)} if earlier else ()
        )
        unfitted = [part for part in parts if part.text not in fitted]
        identity = identify(self._model, self._tokenizer)
        has_predictor = pace is not None and find_predictor(identity) is not None
        size = size_by_ratio(parts, identity, settings, task.source, task.document.fields)(settings.ratio)
        longest = max(len(part.prefix_ids) + len(part.token_ids) for part in parts)
        return FileResult(
            task.name,
            task.path,
            "planned",
            tokens=sum(len(part.token_ids) for part in parts),
            parts=len(parts),
            bytes=min(size, settings.max_size or size),
            seconds=sum(pace.build_seconds(len(part.token_ids), settings, has_predictor) for part in unfitted if pace),
            kept_parts=len(parts) - len(unfitted),
            memory=self._weight_bytes
            + sum(working_bytes(architecture_of(self._config), longest, self._dtype.itemsize)),
            notes=task.notes + task.fit_notes,
        )
