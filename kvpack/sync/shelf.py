"""Make a folder of documents ready to be asked, by giving each a pack that holds its text. No slots are fitted."""

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from kvpack.documents.following import LEDGER_FILE, Follower, LedgerKey, edit_ledger, readable_entries
from kvpack.documents.selection import MEMORY_FILE, SecretError, Selection
from kvpack.engines.models import Loading, ModelSpec, default_model, has_moved, portable_name
from kvpack.errors import DocumentError, KvpackError, OptionError, PackError
from kvpack.format.files import (
    Stamp,
    StrPath,
    escape,
    find_packs,
    list_tensor_files,
    may_be_pack,
    read_header,
    real_path,
    stamp_of,
)
from kvpack.format.guard import make_folder
from kvpack.format.header import Header, ModelIdentity
from kvpack.machine import cache_folder
from kvpack.progress import Progress, silent
from kvpack.sync.folders import find_orphans, review_ledgers, settle_orphans
from kvpack.sync.jobs import Job, folder_jobs
from kvpack.sync.places import Place, find_place
from kvpack.sync.tasks import FileResult
from kvpack.sync.update import Update

if TYPE_CHECKING:
    from kvpack.sync.worker import Worker

# This file marks a folder of packs that a shelf has made. Only there are the packs of deleted documents removed.
_OWN_MARK = ".kvpack-shelf"


class Shelf:
    """A folder of documents, and the folder of packs that answers for it. Ask it as `Library(shelf.packs)`.

    The packs go to output, or stay beside the documents if they were built there, or else go to the user's cache
    folder. model counts only while there are no packs.
    """

    def __init__(
        self,
        folder: StrPath,
        output: StrPath | None = None,
        *,
        model: str | None = None,
        progress: Progress = silent,
        **loading: Unpack[Loading],
    ) -> None:
        self.folder, self._spec, self._progress = Path(folder), ModelSpec(model, **loading), progress
        if not os.path.isdir(folder):
            raise OptionError(f"{folder} is not a folder of documents. Name one, or leave out -o.")
        self.packs = Path(output or (folder if _is_built_in_place(self.folder) else self._default_place()))
        self.failures: dict[str, str] = {}
        """The documents that cannot be read, by their paths in the folder, each with the cause."""
        self.waiting: list[str] = []
        """The documents that the last update did not come to."""
        self._root, self._options = real_path(self.folder), dict[str, Any]()
        self._seen: dict[Path, tuple[Stamp | None, Stamp | None]] = {}  # By pack: its stamp and its document's.
        self._spared: set[Path] = set()  # The packs without a document that the last update left.

    @classmethod
    def of(cls, path: StrPath, output: StrPath | None = None, **options: Any) -> "Shelf | None":
        """None for a pack or a folder of packs, which is asked as it is."""
        if output is None and not os.path.isdir(path):
            return None
        shelf = cls(path, output, **options)
        is_known = output is not None or os.path.isdir(shelf.packs)
        return shelf if is_known or not _holds_packs(shelf.folder) else None

    def _default_place(self) -> Path:
        """Each model has its own folder of packs, so that trying another model costs no slots."""
        own = portable_name(self._spec.name or default_model()), self._spec.revision, self._spec.adapter
        return cache_folder() / "packs" / label_of(self.folder, *own)

    def update(self, seconds: float = math.inf, *, quiet_seconds: float = 0) -> None:
        """Take in what has changed, the smallest files first. A file waits until it has been quiet for so long."""
        if not os.path.isdir(self.folder):
            self._withdraw_all()
            return
        place = find_place(self.folder, self.packs)
        selection, to_remember = place.selection(Selection(), reset=False)
        jobs, _ = folder_jobs(self.folder, place.root, place.output, selection, Selection())
        names = {job: os.path.relpath(job.name, place.subfolder) for job in jobs}
        follower, key, wanted = Follower(), LedgerKey(), {job.pack for job in jobs}
        stale = sorted((job for job in jobs if not self._is_settled(job, follower, key)), key=lambda job: job.size)
        known = set(names.values()) - {names[job] for job in stale}
        self.failures = {name: cause for name, cause in self.failures.items() if name in known}
        self._seen = {pack: stamps for pack, stamps in self._seen.items() if pack in wanted}
        self.waiting = [names[job] for job in stale]
        others = set(filter(may_be_pack, set(map(Path, list_tensor_files(str(place.output)).files)) - wanted))
        if not stale and others <= self._spared:
            return
        # Of the packs that are up to date, only a few are read: for their settings, and where a new file may be a copy.
        sizes = {job.size for job in stale}
        alike = (job.pack for at, job in enumerate(jobs) if job.size in sizes or at % (len(jobs) // 16 + 1) == 0)
        packs = [*others, *filter(os.path.isfile, alike)] or list(islice(find_packs(place.home), 16))
        update = self._begin(place, stale, packs, selection)
        self.make_folder()
        place.remember(to_remember)
        secret, results, deadline = set[Path](), list[FileResult](), time.monotonic() + seconds
        with update.writing():
            for number, job in enumerate(stale):
                if job.stamp and 0 <= time.time() - job.stamp.mtime / 1e9 < quiet_seconds:
                    continue
                if number and time.monotonic() > deadline:
                    break
                self._progress("Reading the documents", number, len(stale))
                try:
                    results.append(self._read(update, job))
                    self._progress("Reading the documents", number + 1, len(stale))
                except SecretError:
                    secret.add(job.pack)
                except KvpackError as error:
                    self.failures = self.failures | {names[job]: str(error)}
                self._seen[job.pack] = stamp_of(job.pack), job.stamp
            self.waiting = [names[job] for job in stale if not self._has_seen(job)]
            orphans = list(find_orphans(update, place, selection, secret))
            review_ledgers(update, place, selection, orphans)
            # A file that waits may be an orphan's under a new name, and an empty folder a disk that is not mounted.
            prunes = bool(jobs) and not self.waiting and os.path.isfile(place.home / _OWN_MARK)
            list(settle_orphans(update, orphans, results, prunes))
        self._spared = set() if self.waiting else set(filter(os.path.lexists, others))

    def _has_seen(self, job: Job) -> bool:
        return self._seen.get(job.pack) == (stamp_of(job.pack), job.stamp)

    def _is_settled(self, job: Job, follower: Follower, key: LedgerKey) -> bool:
        """Whether the pack has the document's text, or reading this version of it has failed."""
        if not self._has_seen(job):
            with suppress(PackError):
                stamp, link = stamp_of(job.pack), follower.link(str(job.pack))
                if link and link.proof and link.proof == key.proof_of(read_header(job.pack)):
                    self._seen[job.pack] = stamp, job.stamp
        return self._has_seen(job)

    def _begin(self, place: Place, jobs: list[Job], packs: list[Path], selection: Selection) -> Update:
        if jobs and not packs and not self._options:  # In short parts, only what is asked has to be fitted.
            self._options = {"part_tokens": self.worker.usual_part_tokens()}
        update = Update(
            jobs=jobs,
            neighbours=packs,
            root=place.root,
            spec=self._spec,
            options=self._options,
            encoding=selection.encoding,
            progress=self._progress,
            only_text=True,
        )
        update.model = self.model if jobs else None
        return update

    def _read(self, update: Update, job: Job) -> FileResult:
        task, result = update.task_for(job), None
        if donor := update.donor_for(task):
            with suppress(PackError):  # It is damaged, or has just been replaced.
                result = update.reuse(task, donor)
        if result is None:
            if not task.source.has_text:
                raise DocumentError(f"The packs in {self.packs} hold no text, so {job.name} needs kvpack build.")
            self.worker.save_text(task, self.model)
            result = FileResult(job.name, job.pack, "built")
        update.finish(job, result)
        return result

    @cached_property
    def model(self) -> ModelIdentity:
        """The packs' model. While there are none, its weights are loaded once to identify it."""
        return own.model if (own := self._first_header()) else self.worker.identify_and_unload()

    @cached_property
    def spec(self) -> ModelSpec:
        """The model that builds. One that only answers, such as a GGUF of it, may have been named in its place."""
        from kvpack.engines.starting import prefers_native

        spec, header = self._spec, self._first_header()
        if prefers_native(header.model if header else None, spec):  # That engine rounds the weights by itself.
            spec = replace(spec, quantize=None)
        if header is None:
            return replace(spec, name=spec.name or default_model())
        return (spec if has_moved(header.model.name) else replace(spec, name=None)).for_pack(header.model)

    @cached_property
    def worker(self) -> "Worker":
        from kvpack.sync.worker import Worker

        return Worker(self.spec, self._progress)

    def _first_header(self) -> Header | None:
        return next(_document_headers(self.packs), None)

    def make_folder(self) -> None:
        if not os.path.lexists(self.packs):
            make_folder(self.packs.parent)
            is_cached = self.packs.is_relative_to(cache_folder())
            make_folder(self.packs, None if is_cached else self.folder)
            with suppress(OSError):  # Writing a pack will meet the same fault, and report it.
                if is_cached:
                    self.packs.chmod(0o700)
                (self.packs / _OWN_MARK).touch()

    def _withdraw_all(self) -> None:
        """Mark the packs of a folder that is gone as excluded. A library would take them for shipped, and answer."""
        self._seen, self.failures, self.waiting = {}, {}, []
        for ledger in self.packs.rglob(LEDGER_FILE):
            entries = readable_entries(ledger.parent).items()
            own = {name: each for name, each in entries if each.root.absolute == escape(str(self._root))}
            edit_ledger(ledger.parent, {name: msgspec.structs.replace(own[name], kind="excluded") for name in own})


def label_of(folder: Path, *more: object) -> str:
    """A file's name that stands for this folder."""
    key = ascii((str(root := real_path(folder)), *more))
    return f"{root.name[:40]}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def _is_built_in_place(folder: Path) -> bool:
    """Whether `kvpack build` has put the packs of this whole folder beside its documents, with their text."""
    if not (os.path.isfile(folder / MEMORY_FILE) and os.access(folder, os.W_OK)):
        return False
    with suppress(PackError):
        place = find_place(folder, folder)
        is_own = place.root == real_path(folder) and any(not each.records for each in place.selections)
        return is_own and all(each.source.has_text for each in islice(_document_headers(folder), 1))
    return False


def _holds_packs(folder: Path) -> bool:
    """Whether this is a folder of packs. A saved conversation does not make it one."""
    if os.path.isfile(folder / MEMORY_FILE):
        return True
    try:
        return any(read_header(path).conversation is None for path in find_packs(folder))
    except PackError:
        return True


def _document_headers(folder: Path) -> Iterator[Header]:
    for path in find_packs(folder):
        with suppress(PackError):
            if (header := read_header(path)).conversation is None:
                yield header
