"""Decide what one document needs: nothing, the slots of a stored pack under new labels, or a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvpack.compact.settings import as_document
from kvpack.documents.ignoring import check_not_secret
from kvpack.documents.sources import Job
from kvpack.errors import PackError
from kvpack.format.guard import Guard
from kvpack.format.header import Header, ModelIdentity, SourceFile, SourceInfo
from kvpack.format.identity import difference
from kvpack.format.provenance import is_gone, located
from kvpack.format.readers import Readers
from kvpack.format.text import digest, source_of
from kvpack.readers.reading import read_document
from kvpack.sync.recipes import follows, reads_alike, recipe_like
from kvpack.sync.stored import StoredPack, check_replaceable, loss
from kvpack.sync.tasks import Task


class Decision(NamedTuple):
    task: Task
    old: StoredPack | None
    """The pack that is already at the job's output path."""
    donor: StoredPack | None
    """A pack that has the very slots that a fit would give."""

    @property
    def is_current(self) -> bool:
        """Whether the old pack has all that the new one would."""
        return self.old is not None and self.donor is self.old and self._has_labels(self.old.header, self.task.source)

    @property
    def only_learns_its_source(self) -> bool:
        """Whether the old pack lacks nothing but the place of its source."""
        if self.old is None or self.donor is not self.old:
            return False
        own = self.old.header.source
        source = msgspec.structs.replace(self.task.source, file=own.file, collection=own.collection)
        return self._has_labels(self.old.header, source)

    def _has_labels(self, header: Header, source: SourceInfo) -> bool:
        return (header.source, header.fields) == (source, self.task.document.fields)


@dataclass
class Decider:
    packs: Mapping[Path, StoredPack]
    given: Mapping[str, Any]
    """The settings that the user gave."""
    usual: Header | None
    """A pack with the settings for new documents. None where settings are not taken from packs."""
    root: Path | None
    """The folder of documents, in a build of many."""
    encoding: str | None
    force: bool
    discard: bool
    early: bool

    def __post_init__(self) -> None:
        self._by_text: dict[str, list[StoredPack]] = {}
        self._appended_by_source: dict[str, list[StoredPack]] = {}
        for pack in (pack for pack in self.packs.values() if pack.header.conversation is None):
            source = pack.header.source
            self._by_text.setdefault(source.sha256, []).append(pack)
            if source.is_appended and source.file is not None:
                self._appended_by_source.setdefault(source.file.sha256, []).append(pack)

    def task_for(self, job: Job, guard: Guard) -> Task:
        """Read the document. Raises if it cannot be read, or its pack may not be replaced."""
        old, document = self.packs.get(located(job.pack)), as_document(job.read(self.encoding))
        if self.root is not None:
            check_not_secret(document.text, job.name)
        origin, notes = job.origin(digest(document.text), self.encoding), document.notes
        if longer := self._with_appended_text(job, old, origin.file):
            document = msgspec.structs.replace(read_document(longer.path), name=document.name, fields=document.fields)
            origin = origin._replace(is_appended=True)
            notes += (f"{job.name} keeps the text that was appended to its pack.",)
        like = longer or old or next(iter(self._by_text.get(digest(document.text), ())), None)
        recipe = recipe_like(self.usual and (like.header if like else self.usual), self.given)
        if self.discard:
            lost = old and loss(job, old, document)
            notes = (f"Discarding {job.pack}, which {lost}", *notes) if lost else notes
        else:
            check_replaceable(job, old, document, force=self.force)
            if not recipe.keep_text and (
                longer or (old and old.header.source.is_appended and old.header.source.has_text)
            ):
                raise PackError(f"{job.pack} holds appended text, which --no-text would lose. Use --discard to do so.")
            if old is not None and old.belongs_to_another(job) and not job.is_pack_named:  # The two are copies.
                origin = origin._replace(file=old.header.source.file, collection=old.header.source.collection)
        source = msgspec.structs.replace(source_of(document, keep_text=recipe.keep_text), **origin._asdict())
        readers, is_early = self._readers(job, source, old, longer), self.early and recipe.keep_text
        return Task(job.name, guard, document, source, recipe, readers, notes, self.force, is_early, old is None)

    def _readers(self, job: Job, source: SourceInfo, old: StoredPack | None, longer: StoredPack | None) -> Readers:
        """Those of the document. A pack that was locked passes that on when its file is renamed or copied."""
        readers = Readers.of(job.read_from or job.file, job.pack)
        alike = () if old and old.header.source.sha256 == source.sha256 else self._by_text.get(source.sha256, ())
        for pack in filter(None, (longer, *alike)):
            readers &= pack.readers & Readers.of(pack.path.parent, job.pack)
        return readers

    def decide(self, task: Task, model: ModelIdentity | None) -> Decision:
        old = self.packs.get(located(task.guard.path))

        def serves(pack: StoredPack) -> bool:
            return (
                not pack.header.num_pending
                and follows(pack.header, task.recipe, keeps_questions=self.usual is not None)
                and reads_alike(pack.header, task.document)
                and model is not None
                and difference(pack.header.model, model) is None
            )

        candidates = [] if self.force else self._by_text.get(task.source.sha256, [])
        return Decision(task, old, next(filter(serves, sorted(candidates, key=lambda pack: pack is not old)), None))

    def _with_appended_text(self, job: Job, old: StoredPack | None, file: SourceFile | None) -> StoredPack | None:
        """The pack of this very text that was appended to: in its place, or left behind when the file was renamed."""
        if self.root is None or file is None:
            return None
        candidates = self._appended_by_source.get(file.sha256, [])
        if old is not None:
            return old if old in candidates and not old.belongs_to_another(job) else None
        root = self.root
        left = (
            each for each in candidates if each.source and each.source.is_relative_to(root) and is_gone(each.source)
        )
        return next(left, None)
