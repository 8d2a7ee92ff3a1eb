"""The names by which clients choose a pack. A name is only ever looked up, never made into a path."""

import os
from pathlib import Path

from kvpack.documents.reading import storable
from kvpack.format.container import SUFFIX
from kvpack.packs.library import Library
from kvpack.serving.requests import RefusalError

LIBRARY = "library"


class Names:
    def __init__(self, library: Library, root: Path) -> None:
        self._library, self._root = library, root
        self._folder = root if root.is_dir() else root.parent

    def all(self) -> dict[str, Path]:
        """The packs' names now. A pack that cannot be searched is listed too: it may have no text, and still answer."""
        paths = sorted([*self._library.paths, *filter(os.path.isfile, self._library.problems)])
        return {LIBRARY: self._root} | {self.name_of(path): path for path in paths}

    def name_of(self, path: Path) -> str:
        name = storable(path.relative_to(self._folder).as_posix())
        return name if name == LIBRARY + SUFFIX else name.removesuffix(SUFFIX)

    def path_of(self, name: str) -> Path:
        if (path := self._root if name == LIBRARY else self.all().get(name)) is None:
            message = (
                f"There is no model {name[:200]!r}. /v1/models lists the packs, and {LIBRARY!r} searches them all."
            )
            raise RefusalError(404, "model_not_found", message, "model")
        return path

    def without_folder(self, message: str) -> str:
        return message.replace(f"{self._folder}{os.sep}", "") if self._folder.name else message
