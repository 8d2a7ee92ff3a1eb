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
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.provenance import decode_path, encode_path, real


class _Source(msgspec.Struct, frozen=True):
    path: str
    """The folder of documents, relative to the folder of packs."""
    selection: Selection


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

    @property
    def output(self) -> Path:
        return self.home / self.subfolder

    def remembered(self, records: bool) -> Selection:
        """Records, if they are asked for, or are all that was ever built from here."""
        by_kind = {selection.records: selection for selection in self.selections}
        is_records = records or set(by_kind) == {True}
        return by_kind.get(is_records, Selection(records=is_records))

    def remember(self, selection: Selection) -> None:
        """The patterns of a subfolder's build are not kept."""
        ours = _Source(encode_path(self.root, self.home), selection)

        while self.subfolder == Path():
            guard, known = Guard.begin(self.home / MEMORY_FILE), _read(self.home)
            if ours in known:
                return
            others = [each for each in known if (each.path, each.selection.records) != (ours.path, selection.records)]
            data = msgspec.json.format(msgspec.json.encode([*others, ours])) + b"\n"
            with suppress(ConflictError):  # Another build has just added its own source.
                guard.write(methodcaller("write", data))


def find_place(source: Path, output: Path) -> Place:
    """A subfolder's packs go where a build of the whole folder put them, so that no document gets two."""
    source, folder = real(source), real(output)
    for home in (folder, *folder.parents):
        known = [(decode_path(each.path, home), each.selection) for each in _read(home)]
        roots = {root for root, _ in known if root == source or (source.is_dir() and source.is_relative_to(root))}
        for root in sorted(roots, reverse=True):
            if folder in (home, home / (subfolder := source.relative_to(root))):
                selections = tuple(selection for path, selection in known if path == root)
                return Place(root, output if home == folder else _like(output, home), subfolder, selections)
    return Place(source, output)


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
