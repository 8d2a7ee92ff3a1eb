"""Bring packs up to date with their documents. A build of one file is a build of a folder that holds just that."""

import dataclasses
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.compact.settings import make_recipe
from kvpack.documents.ignoring import SECRET, SecretError
from kvpack.documents.sources import Job
from kvpack.engines.models import ModelSpec, has_moved
from kvpack.errors import KvpackError, ModelMismatchError, OptionError, PackError, some_of
from kvpack.format.container import stamp_of
from kvpack.format.destination import make_folder, remove_old_drafts, unfinished_path
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.header import ModelIdentity
from kvpack.format.identity import difference
from kvpack.format.provenance import located
from kvpack.format.readers import Readers
from kvpack.progress import PARTS_STAGE, Progress
from kvpack.sync.deciding import Decider, Decision
from kvpack.sync.recipes import commonest, completed, recipe_like
from kvpack.sync.recording import Recorder
from kvpack.sync.results import FileResult, Status, result_of
from kvpack.sync.stored import StoredPack, survey
from kvpack.sync.tasks import Task, open_stored, point_to, relabel

if TYPE_CHECKING:
    from kvpack.format.file import Contents
    from kvpack.sync.cluster import Cluster
    from kvpack.sync.worker import Worker


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked of a build."""

    loading: ModelSpec
    settings: Mapping[str, Any]
    """The settings that the user gave, without any defaults."""
    force: bool
    discard: bool
    reset: bool
    progress: Progress
    on_note: Callable[[str], None]
    confirm: Callable[[str], bool]
    early: bool = True
    dry_run: bool = False
    ray: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        make_recipe(**self.settings)


class Update:
    """One run of a build. First the packs are reused that can be, since a fit may overwrite the one to reuse."""

    def __init__(
        self,
        request: Request,
        jobs: Sequence[Job],
        neighbours: Sequence[Path],
        *,
        root: Path | None,
        encoding: str | None,
    ) -> None:
        """neighbours are the packs whose model and settings count where none are given.

        root is the folder of documents. Without it there is one job, whose failure is raised.
        """
        self._request, self._jobs, self._is_single = request, jobs, root is None
        self._guards = {job.pack: Guard.begin(job.pack) for job in jobs}
        self.packs = survey(dict.fromkeys([*neighbours, *self._guards]))
        self.digests: dict[Path, str] = {}
        """The hash of the text that each document's pack is to hold."""
        self._neighbours = set(map(located, neighbours))
        usual = None if request.reset else commonest(self._documents(self._neighbours))
        self._decider = Decider(
            self.packs, request.settings, usual, root, encoding, request.force, request.discard, request.early
        )
        self.recorder = Recorder(root if root and root.is_dir() else None, self.packs)
        self.secret: set[Path] = set()
        """The packs of the documents that turned out to hold a key."""
        self._settings = recipe_like(usual, request.settings).settings
        self._runner: Worker | Cluster | None = None
        self._model: ModelIdentity | None = None
        self._stack = ExitStack()

    def __enter__(self) -> "Update":
        return self

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    def run(self, on_start: Callable[[], None] = lambda: None) -> Generator[FileResult, None, None]:
        """on_start is called once the model has been accepted, and before any pack is written. A dry run skips it."""
        # One file's faults are reported before the weights are loaded.
        tasks = [self._task_for(self._jobs[0])] if self._is_single else None
        if tasks is None or self.packs:
            self._model = self._started().start(self._settings)
            if not any(self._model.weight_samples):  # A dry run without the weights knows a model by its name.
                known = (pack.header.model for pack in self.packs.values())
                self._model = next((own for own in known if own.name == self._model.name), self._model)
            self._check_model(self._model)
        writes, jobs, unfitted = not self._request.dry_run, {job.pack: job for job in self._jobs}, list[Job]()
        if writes:
            self._stack.callback(self._finish)
            on_start()
            self.recorder.begin(self._jobs)
            for folder in {job.pack.parent for job in self._jobs}:
                remove_old_drafts(folder)
        for result in chain(self._reuse_all(unfitted, tasks), self._fit_all(unfitted, tasks)):
            if writes and result.path is not None and result.status != "failed":
                self.recorder.note(jobs[result.path])
                _remove_unfinished(result)
            yield result
        if self._model is not None and writes:
            self._mend_model(self._model)

    def _finish(self) -> None:
        """However the build ended, the packs' readers, the ledgers and the search indexes must agree with it."""
        from kvpack.search.catalogue import forget_removed  # A command that only shows a mistake needs no NumPy.

        replaced = {path.parent for path, pack in self.packs.items() if stamp_of(path) != pack.guard.seen}
        for job in self._jobs:
            if (old := self.packs.get(located(job.pack))) and job.is_followed and old.source == job.file:
                for path in filter(os.path.isfile, (job.pack, unfinished_path(job.pack))):
                    Readers.of(job.file, path).restrict(path)
        self.recorder.forget_missing([*self.packs, *self._guards])
        with suppress(PackError):  # Without its stamp, an entry still leads to its source.
            self.recorder.save()
        forget_removed(replaced, self._request.progress)

    def _documents(self, paths: set[Path]) -> list[StoredPack]:
        return [pack for path, pack in self.packs.items() if path in paths and pack.header.conversation is None]

    def _task_for(self, job: Job) -> Task:
        if not self._request.dry_run:
            make_folder(job.pack.parent, job.folder)
        task = self._decider.task_for(job, self._guards[job.pack])
        if task.recipe.keep_text:
            self.digests[job.pack] = task.source.sha256
        return task

    @cached_property
    def _loading(self) -> ModelSpec:
        return completed(self._request.loading, self._documents(self._neighbours))

    @cached_property
    def _here(self) -> "Worker":
        """Beside a cluster it needs only the tokenizer."""
        loading = self._loading
        from kvpack.sync.worker import Worker

        return Worker(loading, self._request.dry_run, self._request.progress)

    def _started(self) -> "Worker | Cluster":
        request = self._request
        if self._runner is None:
            if request.ray is None or request.dry_run or not self._jobs:
                self._runner = self._here
            else:
                from kvpack.sync.cluster import Cluster

                cluster = Cluster(self._loading, request.ray, request.workers, list(self._guards), request.progress)
                self._runner = self._stack.enter_context(cluster)
        return self._runner

    def _check_model(self, model: ModelIdentity) -> None:
        """A change of model is never made unasked, or in silence."""
        others = [pack for pack in self._documents(set(self.packs)) if difference(pack.header.model, model)]
        if not others:
            return
        old, targets = others[0].header.model, set(map(located, self._guards))
        if self._neighbours and not self._request.loading.names_a_model:
            raise ModelMismatchError(
                f"{others[0].path} was built with {difference(old, model)}. Name the packs' model with -m, or this one "
                "to rebuild them with it."
            )
        left = [pack.path for pack in others if located(pack.path) not in targets]
        message = f"The model changes from {old.label_with_revision} to {model.label_with_revision}."
        if len(others) > len(left):
            message += f" Packs to fit again: {len(others) - len(left):,}."
        if left:
            message += f" These keep the old model, and cannot be asked together with the new ones: {some_of(left)}."
        if not self._request.confirm(message):
            raise OptionError("The change of model was declined, and nothing was changed. Leave out -m to keep it.")

    def _reuse_all(self, unfitted: list[Job], tasks: list[Task] | None) -> Iterator[FileResult]:
        """Settle each job that needs no fit, and add the others to unfitted. Only one document is held at a time."""
        donors: dict[Job, StoredPack] = {}
        for number, job in enumerate(self._jobs):
            if not self._is_single:
                self._request.progress("Looking for changes", number, len(self._jobs))
            try:
                decision = self._decider.decide(tasks[0] if tasks else self._task_for(job), self._model)
            except KvpackError as error:
                yield self._failed(job.name, job.pack, error)
                continue
            if decision.donor is None or (self._is_single and self._changes_nothing(decision)):
                unfitted.append(job)
                self._publish_text(job, decision.task)
            elif decision.is_current:
                yield result_of(job.name, job.pack, "unchanged", decision.donor.header, notes=self._kept(decision))
            else:
                donors[job] = decision.donor
        if not self._is_single:
            self._request.progress("Looking for changes", len(self._jobs), len(self._jobs))

        # Where files took each other's names, a pack is opened before it is overwritten, and read from there.
        wanted, opened = {located(pack.path): job for job, pack in donors.items()}, dict[Path, "Contents"]()
        for job in donors:
            try:
                if wanted.get(target := located(job.pack), job) is not job:
                    opened[target] = open_stored(self.packs[target])
                decision = self._decider.decide(tasks[0] if tasks else self._task_for(job), self._model)
                yield self._reuse(decision, opened)
            except ConflictError as error:
                yield self._failed(job.name, job.pack, error)
            except KvpackError:  # The stored pack is damaged, or the document has just changed.
                unfitted.append(job)
            opened.pop(located(donors[job].path), None)

    def _publish_text(self, job: Job, task: Task) -> None:
        """Let a folder's new document be searched and asked while it waits for its turn."""
        if self._is_single or self._request.dry_run or not task.is_early or task.guard.seen is not None:
            return
        assert self._model is not None
        with suppress(KvpackError):  # Its fit will meet the same fault, and report it.
            self._guards[task.guard.path] = self._here.save_text(task, self._model)
            self.recorder.note(job)

    def _changes_nothing(self, decision: Decision) -> bool:
        """Someone who names one file wants it fitted again, unless only its labels or its model's place are new."""
        assert decision.donor is not None and self._model is not None
        own = decision.donor.header.model
        is_other_dtype = self._request.loading.dtype not in ("auto", own.dtype)
        return is_other_dtype or (decision.only_learns_its_source and not _has_moved(own))

    def _kept(self, decision: Decision) -> tuple[str, ...]:
        """How a document was read was told when it was built."""
        return decision.task.notes[-1:] if decision.task.source.is_appended else ()

    def _reuse(self, decision: Decision, opened: dict[Path, "Contents"]) -> FileResult:
        task, donor = decision.task, decision.donor
        if donor is None or self._model is None:
            raise PackError(f"{task.name} has changed.")
        status: Status = "unchanged" if decision.only_learns_its_source and not self._is_single else "reused"
        if not self._request.dry_run:
            relabel(opened.get(located(donor.path)) or open_stored(donor), task, self._model)
        return result_of(task.name, task.guard.path, status, donor.header, notes=self._kept(decision))

    def _fit_all(self, jobs: list[Job], tasks: list[Task] | None) -> Iterator[FileResult]:
        if not jobs:
            return
        request, failures = self._request, list[FileResult]()
        stage = f"{'Checking' if request.dry_run else 'Building'} {len(jobs):,} document{'s' if jobs[1:] else ''}"
        sizes = {job.pack: job.size + 1 for job in jobs}
        done, total = 0, sum(sizes.values())

        def each_task() -> Iterator[Task]:
            # On a cluster the largest go first, so that no worker is left alone with one at the end.
            for job in jobs if request.ray is None else sorted(jobs, key=lambda job: -job.size):
                try:
                    task = tasks[0] if tasks else self._task_for(job)
                    yield self._with_note_on_questions(task)
                except KvpackError as error:
                    failures.append(self._failed(job.name, job.pack, error))

        def progress_of(task: Task) -> Progress:
            def report_parts(name: str, num_done: int, num_parts: int) -> None:
                if name == PARTS_STAGE:
                    request.progress(stage, done + sizes[task.guard.path] * num_done // num_parts, total)

            if self._is_single:
                return request.progress
            request.progress(stage, done, total)
            return report_parts

        for task, outcome in self._started().run_all(each_task(), progress_of):
            path = task.guard.path
            done += sizes[path]
            if not self._is_single:
                request.progress(stage, done, total)
            yield self._failed(task.name, path, outcome) if isinstance(outcome, KvpackError) else outcome
        yield from failures

    def _with_note_on_questions(self, task: Task) -> Task:
        old = self.packs.get(located(task.guard.path))
        if old is None or not old.header.settings.questions_sha256 or task.recipe.questions:
            return task
        note = f"{task.name} was fitted to expected questions before, which are not stored. Give them again."
        return dataclasses.replace(task, notes=(*task.notes, note))

    def _mend_model(self, model: ModelIdentity) -> None:
        """Tell every pack whose model folder has moved where it is now."""
        moved = survey(pack.path for pack in self.packs.values() if _has_moved(pack.header.model)).values()
        mended = [pack for pack in moved if _has_moved(pack.header.model) and not difference(pack.header.model, model)]
        for number, pack in enumerate(mended):
            self._request.progress("Storing the model's new place", number, len(mended))
            try:
                point_to(pack, model)
            except PackError as error:
                self._request.on_note(str(error))
        if mended:
            self._request.progress("Storing the model's new place", len(mended), len(mended))

    def _failed(self, name: str, path: Path, error: KvpackError) -> FileResult:
        if self._is_single:
            raise error
        if isinstance(error, SecretError):
            self.secret.add(path)
            return FileResult(name, None, "ignored", notes=(SECRET,))
        return FileResult(name, path, "failed", error=str(error))


def _remove_unfinished(result: FileResult) -> None:
    """The work of a build that was cut off may stay only while it has the very text of the pack beside it."""
    assert result.path is not None
    if os.path.lexists(hidden := unfinished_path(result.path)):
        sources = [pack.header.source for pack in survey([result.path, hidden]).values()]
        if result.status != "unchanged" or sources[1:] != sources[:1]:
            Guard.begin(hidden).remove()


def _has_moved(model: ModelIdentity) -> bool:
    return has_moved(model.name) or has_moved(model.adapter)
