"""Parts that are at hand: those of one pack, or of several that the user chose."""

import dataclasses
import hashlib
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from threading import Lock

from kvpack.ask.choosing import Choice
from kvpack.ask.parts import OpenPack, Part
from kvpack.errors import ModelMismatchError, PackError
from kvpack.format.header import ModelIdentity
from kvpack.format.identity import difference
from kvpack.format.provenance import encode_path, located
from kvpack.progress import Progress
from kvpack.readers.markdown import front_matter
from kvpack.search.filters import Listed
from kvpack.search.index import Index
from kvpack.search.search import search
from kvpack.search.vectors import CACHE_FOLDER, Vectors, remove_stale_vectors
from kvpack.search.versions import Member, Versions, edition_of

# Embedding this many tokens takes a few seconds on a CPU. The vectors of more are kept in a file beside the packs.
_MAX_UNSAVED_TOKENS = 8192


class GivenParts:
    def __init__(self, groups: Sequence[Sequence[Part]]) -> None:
        """A question reads at least one part of each group, unless it asks for the best few of all."""
        self.parts = tuple(part for group in groups for part in group)
        self.cache, self._searching = self.parts[0].pack.cache, Lock()
        self.has_text = all(part.pack.header.source.has_text for part in self.parts)
        self._sizes = [len(group) for group in groups]

    @property
    def num_parts(self) -> int:
        return len(self.parts)

    @cached_property
    def groups(self) -> list[list[Choice]]:
        choices = (Choice(number, part.pack, part.source) for number, part in enumerate(self.parts))
        return [[next(choices) for _ in range(size)] for size in self._sizes]

    def model(self) -> ModelIdentity:
        return self.parts[0].pack.header.model

    def documents(self) -> list[Listed]:
        return [_listed(pack) for pack in dict.fromkeys(part.pack for part in self.parts)]

    def parts_of(self, document: Hashable) -> list[Choice]:
        return [choice for group in self.groups for choice in group if choice.document is document]

    def search(
        self, query: str, count: int, *, by_meaning: bool, within: Collection[Hashable] | None, progress: Progress
    ) -> list[Choice]:
        keys = None if within is None else [str(at) for at, part in enumerate(self.parts) if part.pack in within]
        with self._searching:
            results = search(
                self._index, query, count, by_meaning=by_meaning, keys=keys, progress=progress, versions=self._versions
            )
        choices = []
        for key, source, relevance, passages in results:
            pack = self.parts[int(key)].pack
            own = dataclasses.replace(source, path=pack.path, fields=pack.header.fields)
            choices.append(Choice(int(key), pack, own, relevance, passages))
        return choices

    @cached_property
    def _index(self) -> Index:
        index = Index(vectors=self._vectors())
        with index.writing() as writer:
            for number, part in enumerate(self.parts):
                writer.add(str(number), part.pack.header, part.index, part.text)
        return index

    @cached_property
    def _versions(self) -> Versions:
        keys: dict[OpenPack, list[str]] = {}
        for number, part in enumerate(self.parts):
            keys.setdefault(part.pack, []).append(str(number))
        return Versions(
            Member(edition_of(pack.header.source.name, pack.header.source.title, pack.texts), tuple(own))
            for pack, own in keys.items()
            if len(keys) > 1
        )

    def _vectors(self) -> Vectors:
        packs = {part.pack.path: part.pack.header.source.sha256 for part in self.parts if part.pack.path}
        if not packs or sum(part.num_tokens for part in self.parts) <= _MAX_UNSAVED_TOKENS:
            return Vectors(None)
        name = hashlib.sha256(repr([path.name for path in sorted(packs)]).encode()).hexdigest()[:16]
        remove_stale_vectors(folder := min(packs).parent)
        hashes = {encode_path(located(path), folder / CACHE_FOLDER): sha256 for path, sha256 in packs.items()}
        return Vectors(folder / CACHE_FOLDER / f"vectors-{name}", packs=hashes)

    def open(self, choice: Choice) -> Part:
        return self.parts[_number(choice)]


def _listed(pack: OpenPack) -> Listed:
    header = pack.header
    fields = front_matter(pack.texts[0] if header.source.has_text else "") | header.fields
    return Listed(pack, header.source.name, header.source.title, pack.path, fields, len(header.parts))


def _number(choice: Choice) -> int:
    assert isinstance(choice.key, int)
    return choice.key


def check_joinable(parts: Sequence[Part]) -> None:
    first = parts[0].pack.header
    for part in parts[1:]:
        ours, theirs = (str(each.source.path or each.source.name or "another pack") for each in (parts[0], part))
        if mismatch := difference(first.model, part.pack.header.model):
            raise ModelMismatchError(
                f"{ours} cannot be joined with {theirs}: it was built with {mismatch}. Rebuild them with one model."
            )
        settings = part.pack.header.settings
        if (first.settings.system, first.settings.template_args) != (settings.system, settings.template_args):
            raise PackError(
                f"{ours} cannot be joined with {theirs}: they have different system prompts or template arguments. "
                "Rebuild them with the same."
            )
