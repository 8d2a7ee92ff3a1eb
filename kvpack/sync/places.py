"""Where a source's packs go, and what a folder of packs remembers: the patterns of each source, and each pack's file.

The model and the settings are not stored here. The packs have them, so they cannot be lost or fall out of step.
"""

import functools
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Literal

import msgspec

from kvpack.documents.following import LedgerEntry, LedgerKey, SourceRoot, edit_ledger, readable_entries
from kvpack.documents.selection import MEMORY_FILE, Selection
from kvpack.errors import PackError
from kvpack.format.files import (
    decode_path,
    encode_path,
    escape,
    inode_of,
    is_gone,
    located,
    real_path,
    stamp_of,
    unescape,
)
from kvpack.format.guard import EVERYONE, ConflictError, Guard, make_folder
from kvpack.readers.reading import storable
from kvpack.sync.jobs import Job
from kvpack.sync.stored import StoredPack, survey

_SECONDS_BETWEEN_SAVES = 5.0


class _Source(msgspec.Struct, frozen=True):
    """An entry of MEMORY_FILE: one source that was built into this folder of packs."""

    path: str
    """The folder of documents, relative to the folder of packs."""
    selection: Selection
    inode: int = 0


@dataclass(frozen=True)
class Place:
    """A folder of documents and the folder of its packs. It may be a subfolder of one that was built before."""

    root: Path
    """The whole folder of documents, resolved."""
    home: Path
    """The whole folder of packs, which mirrors root."""
    subfolder: Path = Path()
    """The subfolder of both that is being built."""
    selections: tuple[Selection, ...] = ()
    """What earlier builds of root chose: one for documents, and one for records."""
    known_as: tuple[str, ...] = ()
    """The paths under which those selections are stored, which differ from root's if a folder has moved."""
    include: tuple[str, ...] = ()
    """The patterns that root takes over from sources that are gone, if it is new to these packs."""

    @property
    def output(self) -> Path:
        return self.home / self.subfolder

    def _remembered(self, records: bool) -> Selection:
        """The stored selection: that for records if they are asked for, or if only records were ever built here."""
        by_kind = {selection.records: selection for selection in self.selections}
        is_records = records or set(by_kind) == {True}
        selection = by_kind.get(is_records, Selection(records=is_records, include=self.include))
        # A source that is new to these packs may be an old one in a new place, so it leaves out what any of them did.
        for each in () if is_records in by_kind else _read_sources(enclosing_home(self.home) or self.home):
            if each.selection.records == is_records:
                selection = selection.excluding(each.selection)
        for home in _homes_below(self.home):  # A subfolder may have been built on its own before.
            subfolder = home.relative_to(self.home)
            for each in _read_sources(home) if os.path.isdir(self.root / subfolder) else ():
                if each.selection.records == is_records:
                    selection = selection.excluding(each.selection, subfolder)
        return selection

    def selection(self, chosen: Selection, *, reset: bool) -> tuple[Selection, Selection]:
        """What this build takes, and what to remember. Of a subfolder's patterns only the exclusions are kept."""
        remembered = self._remembered(chosen.records)
        selection = chosen if reset else chosen.over(remembered)
        if self.subfolder == Path():
            return selection, selection
        scoped = dict(remembered.exclude_in)
        if reset:
            scoped = {name: own for name, own in scoped.items() if not Path(name).is_relative_to(self.subfolder)}
        return selection, msgspec.structs.replace(remembered, exclude_in=scoped).excluding(chosen, self.subfolder)

    def remember(self, selection: Selection) -> None:
        ours = _Source(encode_path(self.root, self.home), selection, inode_of(self.root))
        replaced = {(path, selection.records) for path in (ours.path, *self.known_as)}
        while True:
            guard, known = Guard.begin(self.home / MEMORY_FILE), _read_sources(self.home)
            if ours in known:
                return
            others = [each for each in known if (each.path, each.selection.records) not in replaced]
            data = msgspec.json.format(msgspec.json.encode([*others, ours])) + b"\n"
            with suppress(ConflictError):  # Another build has just added its own source.
                guard.without_link().write(methodcaller("write", data), EVERYONE)


def find_place(source: Path, output: Path) -> Place:
    """A subfolder's packs go where a build of the whole folder put them, so that no document gets two."""
    source, folder = real_path(source), real_path(output)
    for home in (folder, *folder.parents):
        known = [(_root_of(each, home, source), each) for each in _read_sources(home)]
        roots = {root for root, _ in known if root == source or (source.is_dir() and source.is_relative_to(root))}
        for root in sorted(roots, reverse=True):
            if folder in (home, home / (subfolder := source.relative_to(root))):
                own = [each for path, each in known if path == root]
                selections, names = tuple(each.selection for each in own), tuple(each.path for each in own)
                return Place(
                    root, output if home == folder else _styled_like(output, home), subfolder, selections, names
                )
    # A source that is nowhere to be found may be this one, copied to a new place. Its --include then still holds.
    lost = (each.selection for each in _read_sources(folder) if is_gone(decode_path(each.path, folder)))
    includes = tuple(dict.fromkeys(pattern for each in lost for pattern in each.include)) if source.is_dir() else ()
    return Place(source, output, include=includes)


def _root_of(known: _Source, home: Path, source: Path) -> Path:
    """Where a remembered source is now. If it or the packs were moved, its inode finds it among source's folders."""
    path = decode_path(known.path, home)
    if inode_of(path) == known.inode or not known.inode:
        return path
    return next((each for each in (source, *source.parents) if inode_of(each) == known.inode), path)


def _homes_below(home: Path) -> list[Path]:
    return [Path(folder) for folder, _, files in os.walk(home) if MEMORY_FILE in files and Path(folder) != home]


def enclosing_home(folder: Path) -> Path | None:
    """The nearest folder, this one included, that a folder of documents was built into."""
    homes = (real_path(folder), *real_path(folder).parents)
    return next((_styled_like(folder, home) for home in homes if os.path.isfile(home / MEMORY_FILE)), None)


def _styled_like(given: Path, path: Path) -> Path:
    """The path, made relative if the one that the user gave is."""
    return path if given.is_absolute() else Path(os.path.relpath(path))


def _read_sources(home: Path) -> list[_Source]:
    path = home / MEMORY_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[_Source]) if os.path.isfile(path) else []
    except (OSError, ValueError) as error:
        raise PackError(f"Cannot read {path}: {error}. Delete it, and give the folder's patterns again.") from error


class Ledgers:
    """Notes in the ledgers which file each pack of a build comes from, so that a library can follow its sources.

    An entry is written before its pack, and gets the file's stamp afterwards. Without a stamp a library only has to
    read the source to see whether it changed, so a build may be killed at any time.
    """

    def __init__(self, root: Path | None, packs: Mapping[Path, StoredPack]) -> None:
        """root is the folder of documents, or None where the user named a file. packs are those before the build."""
        self._root, self._packs, self._key = root, packs, LedgerKey(create=True)
        self._ledger = functools.cache(readable_entries)
        self._root_from = functools.cache(_root_from)
        self._changes: dict[Path, dict[str, LedgerEntry | None]] = {}
        self._due = 0.0

    def begin(self, jobs: Iterable[Job]) -> None:
        """Follow each job's source from now on, unless a pack of something else stands in its place."""
        for job in jobs:
            old = self._packs.get(located(job.pack))
            if job.is_followed and (old is None or old.source == job.file):
                with suppress(PackError):  # The job's fit will meet the same fault, and report it.
                    make_folder(job.pack.parent, job.folder)
                    self._follow(job.pack, job.name, job.file)
        self.save()

    def review(self, output: Path, selection: Selection, own: Mapping[Path, Path]) -> None:
        """Update the entries of the packs in output: where the root is now, and whether their files are excluded.

        own has the source files of the orphans that a build of this root left, which may have no entry yet.
        """
        root = self._root
        for path, pack in self._packs.items():
            source, entry = pack.header.source, self._entry(path)
            if source.file is None or source.file.is_record != selection.records or not path.is_relative_to(output):
                continue
            file = own.get(path)
            if root and entry and entry.name == source.name and self._is_of(root, entry):
                file = root / unescape(entry.file)
            if file is not None:
                is_excluded = root and selection.excludes(storable(os.path.relpath(file, root)))
                self._follow(path, source.name or "", file, "excluded" if is_excluded else None)

    def note(self, job: Job) -> None:
        """Note that the job's pack now has the text that its file had when it was stamped."""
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

    def _follow(self, pack: Path, name: str, file: Path | None, kind: Literal["excluded"] | None = None) -> LedgerEntry:
        assert file is not None
        root = self._root or file.parent
        place = self._root_from(root, real_path(pack.parent))
        entry = LedgerEntry(
            name, place, escape(os.path.relpath(file, root)), kind or ("found" if self._root else "named")
        )
        old = self._entry(pack)
        if old and (old.name, old.file) == (entry.name, entry.file) and self._key.has_sealed(old):
            entry = msgspec.structs.replace(entry, stamp=old.stamp, proof=old.proof)
        self._set(pack, entry)
        return entry

    def _is_of(self, root: Path, entry: LedgerEntry) -> bool:
        """Whether this user's build of this root wrote the entry."""
        is_same = entry.root.inode == inode_of(root) or entry.root.absolute == escape(str(root))
        return is_same and self._key.has_sealed(entry)

    def _entry(self, pack: Path) -> LedgerEntry | None:
        return self._ledger(real_path(pack.parent)).get(pack.name)

    def _set(self, pack: Path, entry: LedgerEntry | None) -> None:
        folder, entry = real_path(pack.parent), entry and self._key.sealed(entry)
        ledger = self._ledger(folder)
        if ledger.pop(pack.name, None) != entry:
            self._changes.setdefault(folder, {})[pack.name] = entry
        if entry is not None:
            ledger[pack.name] = entry


def _root_from(root: Path, packs: Path) -> SourceRoot:
    return SourceRoot(encode_path(root, packs), escape(str(root)), inode_of(root), inode_of(packs))
