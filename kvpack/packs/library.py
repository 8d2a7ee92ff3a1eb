"""A folder of packs, to search and to ask."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

from kvpack.ask.folder_parts import FolderParts
from kvpack.checks import check_count
from kvpack.errors import OptionError, PackError
from kvpack.format.container import StrPath, read_header, stamp_of
from kvpack.format.header import ModelIdentity
from kvpack.format.identity import group_by_model
from kvpack.packs.reader import Reader
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.packs.pack import Pack


class Library(Reader):
    """The packs in a folder and those below it, or in several folders and files. Threads may share it.

    It notices packs and sources that are added, changed or removed, and opens only the packs that a question reads.
    It holds the slots of its latest few parts, or as many as fit in max_memory bytes.
    """

    def __init__(self, *paths: StrPath, max_memory: int | None = None, progress: Progress = silent) -> None:
        if not paths:
            raise OptionError("Name the library's folder.")
        if max_memory is not None:
            check_count(max_memory, "max_memory", "bytes")
        self._roots = [Path(path) for path in paths]
        for root in self._roots:
            if stamp_of(root) is None:
                raise PackError(f"Cannot read {root}: No such file or directory. Check the path.")
        self._parts = FolderParts(self._roots, max_memory, progress)
        self._catalogue = self._parts.catalogue
        super().__init__(self._parts)

    def __repr__(self) -> str:
        return f"<Library of {self.num_parts:,} parts in {', '.join(map(str, self._roots))}>"

    @property
    def paths(self) -> list[Path]:
        """The packs that can be searched, by name."""
        return self._parts.paths()

    @property
    def problems(self) -> dict[Path, str]:
        """The packs that are left out, with the reason: they are damaged, or hold no text. Unreadable folders too."""
        packs = {path: entry.problem for path, entry in self._catalogue.entries() if entry.problem}
        return {Path(path): problem for path, problem in (self._catalogue.unreadable_folders() | packs).items()}

    @property
    def withdrawn(self) -> dict[Path, str]:
        """The packs that are left out because their source is gone, excluded or unreadable, with the reason."""
        return {Path(path): entry.withdrawal for path, entry in self._catalogue.entries() if entry.withdrawal}

    @property
    def models(self) -> list[tuple[ModelIdentity, list[Path]]]:
        """Each model that its packs were built with, and those packs. One model can answer only from its own."""
        alike: dict[str, list[Path]] = {}
        for path, entry in self._catalogue.entries():
            if entry.num_parts:
                alike.setdefault(entry.model_key, []).append(Path(path))
        groups = group_by_model((read_header(paths[0]).model, paths) for paths in alike.values())
        return [(model, sorted(path for paths in members for path in paths)) for model, members in groups]

    def within(self, *folders: StrPath) -> "Library":
        """The part of this library in these folders. It shares this one's memory, and knows of no other pack."""
        other = copy.copy(self)
        other.part_source = other._parts = self._parts.within([Path(folder) for folder in folders])
        other._roots, other._catalogue = list(other._parts.roots), other._parts.catalogue
        return other

    def load(self, path: StrPath) -> "Pack":
        """One of its packs, as its file and its source are now. It shares the library's memory."""
        from kvpack.packs.pack import Pack

        return Pack(self._parts.load(Path(path)))
