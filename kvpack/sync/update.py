"""The steps that a build of one file and a build of a folder share: all but fitting, which a Worker does."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from kvpack.checks import given
from kvpack.compact.settings import BuildOptions, as_document, expected_questions, make_settings
from kvpack.documents.selection import check_not_secret
from kvpack.engines.models import Loading, ModelSpec
from kvpack.errors import ModelMismatchError, OptionError, PackError, some_of
from kvpack.format.document import digest, source_of
from kvpack.format.files import is_gone, located, stamp_of
from kvpack.format.guard import Guard, Permissions, make_folder, remove_old_drafts, unfinished_path
from kvpack.format.header import ModelIdentity, SourceFile, SourceInfo, model_difference
from kvpack.progress import Progress
from kvpack.readers.reading import read_document
from kvpack.sync.jobs import Job
from kvpack.sync.places import Ledgers
from kvpack.sync.stored import (
    StoredPack,
    check_replaceable,
    commonest,
    inherited_model,
    inherited_options,
    loss,
    survey,
)
from kvpack.sync.tasks import FileResult, Status, Task, result_of

if TYPE_CHECKING:
    from kvpack.format.contents import Contents
    from kvpack.sync.worker import Worker


class UpdateOptions(Loading, BuildOptions, total=False):
    """How to load the model, and how to build the packs."""


def split_options(model: str | None, options: Mapping[str, Any]) -> tuple[ModelSpec, dict[str, Any]]:
    """Check UpdateOptions, and return the model and those build options that are not None."""
    spec = ModelSpec(model, **{name: value for name, value in options.items() if name in Loading.__annotations__})
    others = {name: value for name, value in options.items() if name not in Loading.__annotations__}
    make_settings(**others)
    return spec, given(**others)


@dataclass(kw_only=True)
class Update:
    """One run of a build: its documents, the packs that were there when it began, and what the user asked for."""

    jobs: Sequence[Job]
    neighbours: Sequence[Path]
    """The packs whose model and settings count where the user gives none."""
    root: Path | None
    """The folder of documents, or the file of records. None in a build of one file."""
    spec: ModelSpec
    options: Mapping[str, Any]
    """The build options that the user gave, without any defaults."""
    encoding: str | None
    progress: Progress
    force: bool = False
    discard: bool = False
    reset: bool = False
    early: bool = True
    confirm: Callable[[str], bool] = lambda change: False
    dry_run: bool = False
    only_text: bool = False
    """Whether nothing will be fitted, so that a pack will do with whatever slots it has."""

    def __post_init__(self) -> None:
        self.guards = {job.pack: Guard.begin(job.pack) for job in self.jobs}
        self.packs = survey(dict.fromkeys([*self.neighbours, *self.guards]))
        self.ledgers = Ledgers(self.root if self.root and self.root.is_dir() else None, self.packs)
        self.model: ModelIdentity | None = None
        """Known once accept_model has been called."""
        self.digests: dict[Path, str] = {}
        """For each pack that keeps its text, the hash of the document that has been read for it."""
        documents = {path: pack for path, pack in self.packs.items() if pack.header.conversation is None}
        neighbours, self._documents = set(map(located, self.neighbours)), list(documents.values())
        self._neighbours = [pack for path, pack in documents.items() if path in neighbours]
        self._usual = None if self.reset else commonest(self._neighbours)
        self.usual_settings = make_settings(**inherited_options(self._usual, self.options))
        self._by_text: dict[str, list[StoredPack]] = defaultdict(list)
        self._appended_by_file_text: dict[str, list[StoredPack]] = defaultdict(list)
        for pack in self._documents:
            source = pack.header.source
            self._by_text[source.sha256].append(pack)
            if source.is_appended and source.file is not None:
                self._appended_by_file_text[source.file.sha256].append(pack)

    # The model

    @cached_property
    def model_to_load(self) -> ModelSpec:
        return inherited_model(self.spec, self._neighbours, list(self.guards))

    @cached_property
    def worker(self) -> "Worker":
        """The worker in this process. With Ray, other workers load the model, and this one only the tokenizer."""
        spec = self.model_to_load  # A mistake in it is reported before torch is imported.
        from kvpack.sync.worker import DryWorker, Worker

        return (DryWorker if self.dry_run else Worker)(spec, self.progress)

    def accept_model(self, model: ModelIdentity) -> None:
        """Take this as the build's model. If packs have another, the user must have named it, and must confirm."""
        if not any(model.weight_samples):  # A dry run without the weights knows a model only by its name.
            known = (pack.header.model for pack in self.packs.values())
            model = next((own for own in known if own.name == model.name), model)
        self.model = model
        others = [pack for pack in self._documents if model_difference(pack.header.model, model)]
        if not others:
            return
        old, targets = others[0].header.model, set(map(located, self.guards))
        if self.neighbours and not self.spec.names_a_model:
            raise ModelMismatchError(
                f"{others[0].path} was built with {model_difference(old, model)}. Name the packs' model with -m, "
                "or this one to rebuild them with it."
            )
        left = [pack.path for pack in others if located(pack.path) not in targets]
        message = f"The model changes from {old.label_with_revision} to {model.label_with_revision}."
        if len(others) > len(left):
            message += f" Packs to fit again: {len(others) - len(left):,}."
        if left:
            message += f" These keep the old model, and cannot be asked together with the new ones: {some_of(left)}."
        if not self.confirm(message):
            raise OptionError("The change of model was declined, and nothing was changed. Leave out -m to keep it.")

    def store_moved_model(self, on_note: Callable[[str], None]) -> None:
        """Where a pack's model is the build's model in a folder that has moved, store the new place in the pack."""
        if (model := self.model) is None or self.dry_run:
            return
        now = survey(pack.path for pack in self.packs.values() if pack.model_has_moved).values()
        moved = [pack for pack in now if pack.model_has_moved and not model_difference(pack.header.model, model)]
        for number, pack in enumerate(moved):
            self.progress("Storing the model's new place", number, len(moved))
            try:
                pack.edit_header(model=self._with_present_place(pack.header.model))
            except PackError as error:
                on_note(str(error))
        if moved:
            self.progress("Storing the model's new place", len(moved), len(moved))

    def _with_present_place(self, own: ModelIdentity) -> ModelIdentity:
        model = self.model or own
        return msgspec.structs.replace(own, name=model.name, revision=model.revision, adapter=model.adapter)

    # What each document needs

    def task_for(self, job: Job) -> Task:
        """Read the job's document. Raises if it cannot be read, or if the pack in its place may not be replaced."""
        if not self.dry_run:
            make_folder(job.pack.parent, job.folder)
        old, document = self.packs.get(located(job.pack)), as_document(job.read(self.encoding))
        if self.root is not None:
            check_not_secret(document.text, job.name)
        file, collection = job.source_file(digest(document.text), self.encoding), job.collection
        notes, fit_notes = list[str](), document.notes
        if appended := self._appended_pack(job, old, file):
            document = msgspec.structs.replace(read_document(appended.path), name=document.name, fields=document.fields)
            notes.append(f"{job.name} keeps the text that was appended to its pack.")
        # In a folder of packs a document keeps the settings of its own pack, and a new one gets the usual settings.
        own = appended or old or next(iter(self._by_text[digest(document.text)]), None)
        options = inherited_options(self._usual and (own.header if own else self._usual), self.options)
        keep_text = bool(options.get("keep_text", True))
        if not self.discard:
            check_replaceable(job, old, document, force=self.force)
            if not keep_text and (appended or (old and old.header.source.is_appended and old.header.source.has_text)):
                raise PackError(f"{job.pack} holds appended text, which --no-text would lose. Use --discard to do so.")
            if old and old.belongs_to_another(job) and not job.is_pack_named:
                # This file is a copy of the pack's source, which stays its source.
                file, collection = old.header.source.file, old.header.source.collection
        elif lost := old and loss(job, old, document):
            notes.append(f"Discarding {job.pack}, which {lost}")
        is_appended = appended is not None or (job.rebuilds is not None and job.rebuilds.is_appended)
        source = source_of(document, keep_text=keep_text)
        source = msgspec.structs.replace(source, file=file, collection=collection, is_appended=is_appended)
        if keep_text:
            self.digests[job.pack] = source.sha256
        questions = expected_questions(options.get("questions"))
        if old and old.header.settings.questions_sha256 and not questions:
            fit_notes += (
                f"{job.name} was fitted to expected questions before, which are not stored. Give them again.",
            )
        return Task(
            name=job.name,
            guard=self.guards[job.pack],
            readers=self._readers(job, source, old, appended),
            document=document,
            source=source,
            settings=make_settings(**options),
            questions=questions,
            notes=tuple(notes),
            fit_notes=fit_notes,
            force=self.force,
            is_early=self.early and keep_text,
            is_new=old is None,
        )

    def _appended_pack(self, job: Job, old: StoredPack | None, file: SourceFile | None) -> StoredPack | None:
        """The pack that holds this file's text and appended text: in its place, or left behind by a rename."""
        if (root := self.root) is None or file is None:
            return None
        candidates = self._appended_by_file_text[file.sha256]
        if old is not None:
            return old if old in candidates and not old.belongs_to_another(job) else None
        of_root = (pack for pack in candidates if pack.source and pack.source.is_relative_to(root))
        return next((pack for pack in of_root if pack.source and is_gone(pack.source)), None)

    def _readers(
        self, job: Job, source: SourceInfo, old: StoredPack | None, appended: StoredPack | None
    ) -> Permissions:
        """Who may read the new pack: those who may read the document, and every other pack of the same text.

        So a pack whose mode the user has tightened passes that on when its document is renamed or copied.
        """
        readers = Permissions.of(job.read_from or job.file, job.pack)
        alike = () if old and old.header.source.sha256 == source.sha256 else self._by_text[source.sha256]
        for pack in filter(None, (appended, *alike)):
            readers &= pack.readers & Permissions.of(pack.path.parent, job.pack)
        return readers

    def donor_for(self, task: Task) -> StoredPack | None:
        """A stored pack with the very slots that a fit would give. The task's own pack comes first."""
        if self.force or self.model is None:
            return None
        old = self.packs.get(located(task.path))
        for pack in sorted(self._by_text[task.source.sha256], key=lambda pack: pack is not old):
            if (
                (self.only_text or all(map(pack.header.is_as_built, pack.header.parts)))
                and task.has_settings_of(pack.header, any_questions=self._usual is not None)
                and task.has_headings_of(pack.header)
                and model_difference(pack.header.model, self.model) is None
            ):
                return pack
        return None

    def change(self, task: Task, donor: StoredPack) -> Literal["nothing", "source path", "labels"]:
        """How the task's pack will differ from its donor. Labels are its name, its fields and its own path."""
        old = donor.header.source
        if donor is not self.packs.get(located(task.path)) or donor.header.fields != task.document.fields:
            return "labels"
        if task.source == old:
            return "nothing"
        at_old_path = msgspec.structs.replace(task.source, file=old.file, collection=old.collection)
        return "source path" if at_old_path == old else "labels"

    # Writing

    def reuse(self, task: Task, donor: StoredPack, opened: "Contents | None" = None) -> FileResult:
        """Save the donor's slots as the task's pack, unless nothing would change. Each part's checksum is checked."""
        change = self.change(task, donor)
        if change != "nothing" and not self.dry_run:
            from kvpack.format.contents import file_size

            contents, model = opened or donor.open(), self._with_present_place(donor.header.model)
            header = msgspec.structs.replace(donor.header, source=task.source, fields=task.document.fields, model=model)
            contents = replace(contents, header=header)
            if task.settings.max_size is not None and file_size(contents) > task.settings.max_size:
                raise PackError(f"With its new name and fields, {task.path} would pass its size.")
            task.save(contents)
        status: Status = "reused" if change == "labels" else "unchanged"
        return result_of(task.name, task.path, status, donor.header, notes=task.notes)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Packs are written only inside this. However it ends, modes, ledgers and indexes then agree with them."""
        if self.dry_run:
            yield
            return
        try:
            self.ledgers.begin(self.jobs)
            for folder in {job.pack.parent for job in self.jobs}:
                remove_old_drafts(folder)
            yield
        finally:
            from kvpack.search.catalogue import forget_removed  # A command that only shows a mistake needs no NumPy.

            replaced = {path.parent for path, pack in self.packs.items() if stamp_of(path) != pack.guard.seen}
            for job in self.jobs:  # A document may have lost readers since its pack was written.
                if (old := self.packs.get(located(job.pack))) and job.is_followed and old.source == job.file:
                    for path in filter(os.path.isfile, (job.pack, unfinished_path(job.pack))):
                        Permissions.of(job.file, path).restrict(path)
            self.ledgers.forget_missing([*self.packs, *self.guards])
            with suppress(PackError):  # An entry that lacks its stamp still leads to its source.
                self.ledgers.save()
            forget_removed(replaced, self.progress)

    def finish(self, job: Job, result: FileResult) -> None:
        """Note in the ledger that the job's pack is up to date, and remove what an interrupted build of it left."""
        if self.dry_run or result.path is None or result.status == "failed":
            return
        self.ledgers.note(job)
        if os.path.lexists(hidden := unfinished_path(job.pack)):
            # Unfinished work on the same text, with other settings, stays as long as the pack does.
            sources = [pack.header.source for pack in survey([job.pack, hidden]).values()]
            if result.status != "unchanged" or sources[1:] != sources[:1]:
                Guard.begin(hidden).remove()
