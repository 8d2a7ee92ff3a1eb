"""A folder of packs, to search and to ask."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvpack.api.options import check_count
from kvpack.api.reader import Choice, Reader
from kvpack.api.shelf import Shelf
from kvpack.errors import OptionError, PackError
from kvpack.format.container import Stamp, StrPath, read_header, stamp_of
from kvpack.format.header import ModelIdentity
from kvpack.format.identity import group_by_model
from kvpack.library.catalogue import Catalogue
from kvpack.library.passages import source_of_part
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.api.pack import Pack
    from kvpack.api.part import Part

PACKS_OPEN = 32  # Each holds a file, its header and its prefix.
PARTS_HELD = 8


class Library(Reader):
    """The packs in a folder and those below it, or in several folders and files. Threads may share it.

    It notices packs that are added, changed or removed, and opens only those that a question reads. It holds the
    slots of its latest few parts, or as many as fit in max_memory bytes.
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
        self._catalogue = Catalogue(self._roots, progress)
        self._shelf = Shelf(max_memory, PARTS_HELD)
        self._load = functools.lru_cache(PACKS_OPEN)(functools.partial(_load, self._shelf))
        self._catalogue.entries()

    def __repr__(self) -> str:
        return f"<Library of {self.num_parts:,} parts in {', '.join(map(str, self._roots))}>"

    @property
    def paths(self) -> list[Path]:
        """The packs that can be searched, by name."""
        return [Path(path) for path, entry in self._catalogue.entries() if entry.num_parts]

    @property
    def problems(self) -> dict[Path, str]:
        """The packs that are left out, with the reason: they are damaged, or hold no text. Unreadable folders too."""
        packs = {path: entry.problem for path, entry in self._catalogue.entries() if entry.problem}
        return {Path(path): problem for path, problem in (self._catalogue.unreadable_folders() | packs).items()}

    @property
    def models(self) -> list[tuple[ModelIdentity, list[Path]]]:
        """Each model that its packs were built with, and those packs. One model can answer only from its own."""
        alike: dict[str, list[Path]] = {}
        for path, entry in self._catalogue.entries():
            if entry.num_parts:
                alike.setdefault(entry.model_key, []).append(Path(path))
        groups = group_by_model((read_header(paths[0]).model, paths) for paths in alike.values())
        return [(model, sorted(path for paths in members for path in paths)) for model, members in groups]

    @property
    def num_parts(self) -> int:
        return sum(entry.num_parts for _, entry in self._catalogue.entries())

    def load(self, path: StrPath) -> "Pack":
        """One of its packs, as the file is now. It shares the library's memory."""
        return self._load(Path(path), stamp_of(Path(path)))

    def _model(self) -> ModelIdentity:
        for path in (*self.paths, *self.problems):
            with suppress(PackError):
                return read_header(path).model
        raise PackError(f"No pack in {', '.join(map(str, self._roots))}. Make some with `kvpack build`.")

    def _search(self, query: str, count: int) -> list[Choice]:
        return [Choice((source.path, source.part), source) for source in self._catalogue.search(query, count)]

    def _everything(self) -> list[Choice]:
        headers = ((path, read_header(path)) for path in self.paths)
        return [
            Choice((path, index), source_of_part(header, index, path))
            for path, header in headers
            for index in range(len(header.parts))
        ]

    def _open(self, choice: Choice) -> "Part":
        path = choice.source.path
        assert path is not None
        parts = self.load(path).parts
        if choice.source.part >= len(parts):
            raise PackError(f"{path} was replaced while it was being asked. Ask again.")
        return parts[choice.source.part]


def _load(shelf: Shelf, path: Path, stamp: Stamp | None) -> "Pack":
    """The stamp tells the versions of a file apart."""
    from kvpack.api.pack import Pack
    from kvpack.format.file import open_contents

    return Pack(open_contents(path), path, shelf, key=(path, stamp))
