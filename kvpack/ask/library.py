"""A folder of packs, to search and to ask."""

import copy
import functools
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.ask.hits import Hit
from kvpack.ask.parts import Part, PartCache
from kvpack.ask.routing import Documents
from kvpack.checks import check_count
from kvpack.documents.following import Follower, SourceLink
from kvpack.documents.passages import source_of_part
from kvpack.errors import OptionError, PackError
from kvpack.format.files import Stamp, StrPath, read_header, stamp_of
from kvpack.format.header import ModelIdentity, group_by_model
from kvpack.progress import Progress, silent
from kvpack.search.catalogue import Catalogue
from kvpack.search.options import ListedDocument

if TYPE_CHECKING:  # A search opens no pack, and starts sooner without the code that does.
    from kvpack.ask.pack import Pack

PACKS_OPEN = 32  # Each open pack holds a file, its header and its prefix.
PARTS_HELD = 8  # How many parts stay loaded if max_memory is not given.


class Library(Documents):
    """The packs in a folder and those below it, or in several folders and files. Threads may share it.

    It notices packs and sources that are added, changed or removed, and opens only the packs that a question reads.
    It holds the slots of its latest few parts, or as many as fit in max_memory bytes.

    With embeds_later, a search does not wait for many new passages to be embedded. Call `embed` for that.
    """

    _has_text = True  # Packs without text are left out.

    def __init__(
        self, *paths: StrPath, max_memory: int | None = None, embeds_later: bool = False, progress: Progress = silent
    ) -> None:
        if not paths:
            raise OptionError("Name the library's folder.")
        if max_memory is not None:
            check_count(max_memory, "max_memory", "bytes")
        self._roots = [Path(path) for path in paths]
        for root in self._roots:
            if stamp_of(root) is None:
                raise PackError(f"Cannot read {root}: No such file or directory. Check the path.")
        self._catalogue = Catalogue(self._roots, progress, defers=embeds_later)
        self._cache = PartCache(max_memory, PARTS_HELD)
        self._open_pack = functools.lru_cache(PACKS_OPEN)(functools.partial(_open_pack, self._cache))
        self._catalogue.entries()  # Index the packs now, and not during the first question.

    def __repr__(self) -> str:
        return f"<Library of {self.num_parts:,} parts in {', '.join(map(str, self._roots))}>"

    @property
    def num_parts(self) -> int:
        return sum(entry.num_parts for _, entry in self._catalogue.entries())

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
        """A library of only the packs in these folders. It has an index of its own, and shares this one's memory."""
        pairs = ((Path(folder), root) for folder in folders for root in self._roots)
        nested = (pair for pair in pairs if pair[0].is_relative_to(pair[1]) or pair[1].is_relative_to(pair[0]))
        other = copy.copy(self)
        other._roots = list(dict.fromkeys(max(pair, key=lambda path: len(path.parts)) for pair in nested))
        other._catalogue = Catalogue(other._roots, silent, self._catalogue)
        return other

    def embed(self, goes_on: Callable[[int], bool] = lambda left: True) -> int:
        """Embed passages for as long as goes_on says, and return how many are left. Searches can run meanwhile.

        The search by meaning sees a passage without a vector only if the query shares words with it.
        """
        left = self._catalogue.embed_some(0)
        while left and goes_on(left):
            left = self._catalogue.embed_some(1)
        return left and self._catalogue.embed_some(0)

    def load(self, path: StrPath) -> "Pack":
        """One of its packs, as its file and its source are now. It shares the library's memory."""
        path = Path(path)
        return self._open_pack(path, stamp_of(path), self._catalogue.link_to_read(path))

    def _forget_replaced(self) -> None:
        """Index what has changed, and let go of the files and the slots of packs that have been replaced."""

        def is_stale(key: Any) -> bool:
            (path, stamp, *_), _ = key  # The pack's key, from _open_pack, and the part's number.
            return stamp_of(path) != stamp

        self._catalogue.entries()
        self._open_pack.cache_clear()
        self._cache.forget(is_stale)

    def _model_identity(self) -> ModelIdentity:
        left_out = (Path(path) for path, entry in self._catalogue.entries() if entry.problem or entry.withdrawal)
        for path in (*self.paths, *left_out):
            with suppress(PackError):
                return read_header(path).model
        raise PackError(f"No pack in {', '.join(map(str, self._roots))}. Make some with `kvpack build`.")

    def _listing(self) -> list[ListedDocument]:
        return [
            ListedDocument(
                entry.key, entry.name, entry.title, Path(path), entry.front_matter | entry.fields, entry.num_parts
            )
            for path, entry in self._catalogue.entries()
            if entry.num_parts
        ]

    def _parts_of(self, document: Hashable) -> list[Hit]:
        path = self._catalogue.path_of(str(document))
        has_changed = self._catalogue.link_to_read(path) is not None
        header = self.load(path).header if has_changed else read_header(path)
        return [Hit((path, at), document, source_of_part(header, at, path)) for at in range(len(header.parts))]

    def _find(
        self, query: str, count: int, within: Collection[Hashable] | None, progress: Progress, *, by_meaning: bool
    ) -> list[Hit]:
        """A library reports to the progress that it was opened with, and not to the question's."""
        keys = None if within is None else set(map(str, within))
        return [
            Hit((source.path, source.part), key, source, relevance, passages, cosine=cosine)
            for key, source, relevance, passages, cosine in self._catalogue.search(query, count, by_meaning, keys)
        ]

    def _open(self, hit: Hit) -> Part:
        assert hit.source.path is not None
        parts = self.load(hit.source.path).parts
        if hit.source.part >= len(parts):
            raise PackError(f"{hit.source.path} was replaced while it was being asked. Ask again.")
        return parts[hit.source.part]


def _open_pack(cache: PartCache, path: Path, stamp: Stamp | None, link: SourceLink | None) -> "Pack":
    """The file's stamp is in the keys of both caches, so that a file that has changed is opened and loaded anew."""
    from kvpack.ask.pack import following_source
    from kvpack.format.contents import open_contents

    contents = open_contents(path)
    return following_source(contents, Follower().status(link, contents.header), path, cache, (path, stamp))
