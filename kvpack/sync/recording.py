"""Note in the ledgers which file each pack of a build comes from, so that a library can follow its sources."""

import functools
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from kvpack.documents.ledger import Entry, Key, Root, edit_ledger, readable_entries
from kvpack.documents.selection import Selection
from kvpack.documents.sources import Job
from kvpack.errors import PackError
from kvpack.format.container import inode_of, stamp_of
from kvpack.format.destination import make_folder
from kvpack.format.provenance import encode_path, escape, located, real, unescape
from kvpack.readers.reading import storable
from kvpack.sync.stored import StoredPack, survey

_SECONDS_BETWEEN_SAVES = 5.0


class Recorder:
    """Entries are written before their packs are. One that lacks its stamp only makes a library read the source."""

    def __init__(self, root: Path | None, packs: Mapping[Path, StoredPack]) -> None:
        """root is the folder of documents, or None where the user named a file. packs are those before the build."""
        self._root, self._packs, self._key = root, packs, Key(create=True)
        self._ledger = functools.cache(readable_entries)
        self._root_from = functools.cache(_root_from)
        self._changes: dict[Path, dict[str, Entry | None]] = {}
        self._due = 0.0

    def begin(self, jobs: Iterable[Job]) -> None:
        """Follow each job's source from now on, unless a pack of something else stands in its place."""
        for job in jobs:
            old = self._packs.get(located(job.pack))
            if job.is_followed and (old is None or old.source == job.file):
                with suppress(PackError):  # Its build will meet the same fault, and report it.
                    make_folder(job.pack.parent, job.folder)
                    self._follow(job.pack, job.name, job.file)
        self.save()

    def review(self, output: Path, selection: Selection, own: Mapping[Path, Path]) -> None:
        """Tell the packs in output where the root is now, and whether their files are excluded.

        own has the files of packs that a build of this root left, for those that have no entry yet.
        """
        for path, pack in self._packs.items():
            source, entry = pack.header.source, self._entry(path)
            if source.file is None or source.file.is_record != selection.records or not path.is_relative_to(output):
                continue
            is_known = entry is not None and entry.name == source.name and self._is_of_root(entry)
            if file := self._root / unescape(entry.file) if self._root and entry and is_known else own.get(path):
                is_excluded = self._root and selection.excludes(storable(os.path.relpath(file, self._root)))
                self._follow(path, source.name or "", file, "excluded" if is_excluded else None)

    def note(self, job: Job) -> None:
        """The job's pack now holds what its file said."""
        path = located(job.pack)
        pack = self._packs.get(path)
        if pack is None or pack.guard.seen != stamp_of(path):
            pack = survey([path]).get(path)
        if job.is_followed and pack is not None and pack.source == job.file:
            entry = self._follow(path, job.name, job.file)
            self._set(path, msgspec.structs.replace(entry, stamp=job.stamp, proof=self._key.proof_of(pack.header)))
        if time.monotonic() > self._due:
            self.save()

    def forget_missing(self, packs: Iterable[Path]) -> None:
        for pack in packs:
            if not os.path.lexists(pack) and self._entry(pack) is not None:
                self._set(pack, None)

    def save(self) -> None:
        start = time.monotonic()
        while self._changes:
            folder, changes = self._changes.popitem()
            if os.path.isdir(folder):
                edit_ledger(folder, changes)
        self._due = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, 30 * (time.monotonic() - start))

    def _follow(self, pack: Path, name: str, file: Path | None, kind: Literal["excluded"] | None = None) -> Entry:
        assert file is not None
        root = self._root or file.parent
        place = self._root_from(root, real(pack.parent))
        entry = Entry(name, place, escape(os.path.relpath(file, root)), kind or ("found" if self._root else "named"))
        if (
            (old := self._entry(pack))
            and (old.name, old.file) == (entry.name, entry.file)
            and self._key.has_sealed(old)
        ):
            entry = msgspec.structs.replace(entry, stamp=old.stamp, proof=old.proof)
        self._set(pack, entry)
        return entry

    def _is_of_root(self, entry: Entry) -> bool:
        is_same = self._root and (
            entry.root.inode == inode_of(self._root) or entry.root.absolute == escape(str(self._root))
        )
        return bool(is_same) and self._key.has_sealed(entry)

    def _entry(self, pack: Path) -> Entry | None:
        return self._ledger(real(pack.parent)).get(pack.name)

    def _set(self, pack: Path, entry: Entry | None) -> None:
        folder, entry = real(pack.parent), entry and self._key.sealed(entry)
        ledger = self._ledger(folder)
        if ledger.pop(pack.name, None) != entry:
            self._changes.setdefault(folder, {})[pack.name] = entry
        if entry is not None:
            ledger[pack.name] = entry


def _root_from(root: Path, packs: Path) -> Root:
    return Root(encode_path(root, packs), escape(str(root)), inode_of(root), inode_of(packs))
