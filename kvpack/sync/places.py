"""Where a source's packs go, and the choice of files that the folder of packs remembers for it.

The model and the settings are not stored here. The packs have them, so they cannot be lost or fall out of step.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path

import msgspec

from kvpack.documents.selection import MEMORY_FILE, Selection
from kvpack.errors import PackError
from kvpack.format.container import inode_of
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.provenance import decode_path, encode_path, is_gone, real
from kvpack.format.readers import EVERYONE


class _Source(msgspec.Struct, frozen=True):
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
    """The part of them that is being built."""
    selections: tuple[Selection, ...] = ()
    """What earlier builds of root chose: one for documents, and one for records."""
    known_as: tuple[str, ...] = ()
    """The paths that those are remembered under."""
    include: tuple[str, ...] = ()
    """What a source that is new to these packs takes over."""

    @property
    def output(self) -> Path:
        return self.home / self.subfolder

    def remembered(self, records: bool) -> Selection:
        """Records, if they are asked for, or are all that was ever built from here."""
        by_kind = {selection.records: selection for selection in self.selections}
        is_records = records or set(by_kind) == {True}
        selection = by_kind.get(is_records, Selection(records=is_records, include=self.include))
        # A source that is new to these packs may be an old one in a new place, so it leaves out what any of them did.
        for each in () if is_records in by_kind else _read(enclosing_home(self.home) or self.home):
            if each.selection.records == is_records:
                selection = selection.excluding(each.selection)
        for home in _homes_below(self.home):  # A subfolder may have been built on its own before.
            subfolder = home.relative_to(self.home)
            for each in _read(home) if os.path.isdir(self.root / subfolder) else ():
                if each.selection.records == is_records:
                    selection = selection.excluding(each.selection, subfolder)
        return selection

    def selection(self, chosen: Selection, *, reset: bool) -> tuple[Selection, Selection]:
        """What this build takes, and what to remember. Of a subfolder's patterns only the exclusions are kept."""
        remembered = self.remembered(chosen.records)
        selection = chosen if reset else chosen.over(remembered)
        if self.subfolder == Path():
            return selection, selection
        scoped = {name: own for name, own in remembered.exclude_in.items() if not (reset and self._holds(name))}
        return selection, msgspec.structs.replace(remembered, exclude_in=scoped).excluding(chosen, self.subfolder)

    def remember(self, selection: Selection) -> None:
        ours = _Source(encode_path(self.root, self.home), selection, inode_of(self.root))
        replaced = {(path, selection.records) for path in (ours.path, *self.known_as)}
        while True:
            guard, known = Guard.begin(self.home / MEMORY_FILE), _read(self.home)
            if ours in known:
                return
            others = [each for each in known if (each.path, each.selection.records) not in replaced]
            data = msgspec.json.format(msgspec.json.encode([*others, ours])) + b"\n"
            with suppress(ConflictError):  # Another build has just added its own source.
                guard.write(methodcaller("write", data), EVERYONE)

    def _holds(self, name: str) -> bool:
        return Path(name).is_relative_to(self.subfolder)


def find_place(source: Path, output: Path) -> Place:
    """A subfolder's packs go where a build of the whole folder put them, so that no document gets two."""
    source, folder = real(source), real(output)
    for home in (folder, *folder.parents):
        known = [(_root_of(each, home, source), each) for each in _read(home)]
        roots = {root for root, _ in known if root == source or (source.is_dir() and source.is_relative_to(root))}
        for root in sorted(roots, reverse=True):
            if folder in (home, home / (subfolder := source.relative_to(root))):
                own = [each for path, each in known if path == root]
                selections, names = tuple(each.selection for each in own), tuple(each.path for each in own)
                return Place(root, output if home == folder else _like(output, home), subfolder, selections, names)
    # A source that is nowhere to be found may be this one, copied to a new place. Its --include then still holds.
    lost = (each.selection for each in _read(folder) if is_gone(decode_path(each.path, folder)))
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
    homes = (real(folder), *real(folder).parents)
    return next((_like(folder, home) for home in homes if os.path.isfile(home / MEMORY_FILE)), None)


def _like(given: Path, path: Path) -> Path:
    return path if given.is_absolute() else Path(os.path.relpath(path))


def _read(home: Path) -> list[_Source]:
    path = home / MEMORY_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[_Source]) if os.path.isfile(path) else []
    except (OSError, ValueError) as error:
        raise PackError(f"Cannot read {path}: {error}. Delete it, and give the folder's patterns again.") from error
