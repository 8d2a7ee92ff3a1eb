"""The names by which one caller chooses documents. A name is only ever looked up, never made into a path."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from kvpack.format.container import SUFFIX
from kvpack.packs.composition import compose
from kvpack.packs.library import Library
from kvpack.packs.reader import Reader
from kvpack.readers.reading import storable
from kvpack.serving.requests import RefusalError

LIBRARY = "library"
_FOLDERS_OPEN = 16  # Each has a search index in memory.


class Names:
    def __init__(self, library: Library, root: Path) -> None:
        """library holds all that the caller may read, and nothing else. Names start at root."""
        self.library, self._root = library, root
        self._folder = root if root.is_dir() else root.parent
        self._within = functools.lru_cache(_FOLDERS_OPEN)(library.within)

    def all(self) -> dict[str, Path]:
        """The names now. A pack that cannot be searched is listed too: it may have no text, and still answer."""
        paths = sorted([*self.library.paths, *filter(os.path.isfile, self.library.problems)])
        folders = {self._folder / own for path in paths for own in path.relative_to(self._folder).parents[:-1]}
        named = {f"{self._relative(folder)}/": folder for folder in sorted(folders)}
        return {LIBRARY: self._root} | {self.name_of(path): path for path in paths} | named

    def name_of(self, path: Path) -> str:
        name = self._relative(path)
        return name if name == LIBRARY + SUFFIX else name.removesuffix(SUFFIX)

    def path_of(self, name: str) -> Path:
        return self._root if name == LIBRARY else _look_up(self.all(), name, "model")

    def documents(self, model: str, packs: Sequence[str] | None = None) -> Reader:
        """The library, a folder or a pack. packs, if given, are read in its place."""
        if packs is not None:
            known = {name: path for name, path in self.all().items() if name != LIBRARY and name[-1] != "/"}
            return compose([self.library.load(_look_up(known, name, "packs")) for name in dict.fromkeys(packs)])
        if model == LIBRARY:
            return self.library
        path = self.path_of(model)
        return self._within(path) if path.is_dir() else self.library.load(path)

    def without_folder(self, message: str) -> str:
        return message.replace(f"{self._folder}{os.sep}", "") if self._folder.name else message

    def _relative(self, path: Path) -> str:
        return storable(str(PurePosixPath(path.relative_to(self._folder))))


def _look_up(known: dict[str, Path], name: str, param: str) -> Path:
    """What the caller may not read is refused in the same words as what is not there."""
    if (path := known.get(name) or known.get(f"{name}/")) is None:
        message = f"There is no model {name[:200]!r}. /v1/models lists the packs, and {LIBRARY!r} searches them all."
        raise RefusalError(404, "model_not_found", message, param)
    return path
