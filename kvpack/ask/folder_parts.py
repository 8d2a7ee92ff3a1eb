"""The parts of the packs in some folders. A pack is opened only when a question reads it."""

import copy
import functools
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvpack.ask.choosing import Choice
from kvpack.ask.part_cache import PartCache
from kvpack.documents.following import Follower, Link
from kvpack.documents.passages import source_of_part
from kvpack.errors import PackError
from kvpack.format.container import Stamp, read_header, stamp_of
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress, silent
from kvpack.search.catalogue import Catalogue
from kvpack.search.filters import Listed

if TYPE_CHECKING:
    from kvpack.ask.given_parts import GivenParts
    from kvpack.ask.parts import Part

PACKS_OPEN = 32  # Each holds a file, its header and its prefix.
PARTS_HELD = 8


class FolderParts:
    groups, has_text = None, True  # Packs without text are left out.

    def __init__(self, roots: Sequence[Path], max_memory: int | None, progress: Progress) -> None:
        self.roots, self.catalogue = roots, Catalogue(roots, progress)
        self.cache = PartCache(max_memory, PARTS_HELD)
        self._load = functools.lru_cache(PACKS_OPEN)(functools.partial(_load, self.cache))
        self.catalogue.entries()

    def within(self, folders: Sequence[Path]) -> "FolderParts":
        """The parts in these folders, with an index of their own. They share the memory of the loaded ones."""
        pairs = ((own, root) for own in folders for root in self.roots)
        roots = dict.fromkeys(max(pair, key=lambda path: len(path.parts)) for pair in pairs if _nest(*pair))
        other = copy.copy(self)
        other.roots, other.catalogue = list(roots), Catalogue(list(roots), silent, self.catalogue)
        return other

    @property
    def num_parts(self) -> int:
        return sum(entry.num_parts for _, entry in self.catalogue.entries())

    def paths(self) -> list[Path]:
        return [Path(path) for path, entry in self.catalogue.entries() if entry.num_parts]

    def load(self, path: Path) -> "GivenParts":
        """One pack, as its file and its source are now."""
        return self._load(path, stamp_of(path), self.catalogue.link_to_read(path))

    def model(self) -> ModelIdentity:
        left_out = (Path(path) for path, entry in self.catalogue.entries() if entry.problem or entry.withdrawal)
        for path in (*self.paths(), *left_out):
            with suppress(PackError):
                return read_header(path).model
        raise PackError(f"No pack in {', '.join(map(str, self.roots))}. Make some with `kvpack build`.")

    def documents(self) -> list[Listed]:
        return [
            Listed(entry.key, entry.name, entry.title, Path(path), entry.front_matter | entry.fields, entry.num_parts)
            for path, entry in self.catalogue.entries()
            if entry.num_parts
        ]

    def parts_of(self, document: Hashable) -> list[Choice]:
        path = self.catalogue.path_of(str(document))
        is_changed = self.catalogue.link_to_read(path) is not None
        header = self.load(path).parts[0].pack.header if is_changed else read_header(path)
        return [Choice((path, at), document, source_of_part(header, at, path)) for at in range(len(header.parts))]

    def search(
        self, query: str, count: int, *, by_meaning: bool, within: Collection[Hashable] | None, progress: Progress
    ) -> list[Choice]:
        """A library reports to the progress that it was opened with, and not to the question's."""
        keys = None if within is None else set(map(str, within))
        return [
            Choice((source.path, source.part), key, source, relevance, passages)
            for key, source, relevance, passages in self.catalogue.search(query, count, by_meaning, keys)
        ]

    def open(self, choice: Choice) -> "Part":
        path = choice.source.path
        assert path is not None
        parts = self.load(path).parts
        if choice.source.part >= len(parts):
            raise PackError(f"{path} was replaced while it was being asked. Ask again.")
        return parts[choice.source.part]


def _nest(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _load(cache: PartCache, path: Path, stamp: Stamp | None, link: Link | None) -> "GivenParts":
    """Open a pack. The stamp is only part of the cache's key, so that a changed file is opened anew."""
    from kvpack.ask.given_parts import GivenParts
    from kvpack.ask.present import as_it_is_now
    from kvpack.format.file import open_contents

    contents = open_contents(path)
    standing = Follower().standing(link, contents.header)
    return GivenParts([as_it_is_now(contents, standing, path, cache, (path, stamp)).parts()])
