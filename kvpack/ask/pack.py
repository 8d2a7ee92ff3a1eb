"""A pack, and a composition of packs. Only building, appending and checking a model import torch."""

import hashlib
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Unpack

import cachetools
import msgspec

from kvpack.ask.hits import Hit
from kvpack.ask.parts import Part, PartCache, check_joinable, require_text
from kvpack.ask.routing import Documents
from kvpack.compact.settings import BuildOptions, as_document
from kvpack.documents.following import Follower, SourceStatus, with_present_text
from kvpack.errors import OptionError, PackError
from kvpack.format.contents import Contents, check_whole, file_size, open_contents, write_contents
from kvpack.format.document import Document, document_of, is_held_by
from kvpack.format.files import StrPath, encode_path, located, read_header, real_path, stamp_of
from kvpack.format.guard import EVERYONE, ConflictError, Guard, Permissions, check_destination
from kvpack.format.header import Header, ModelIdentity, check_identity, require_document
from kvpack.format.tensors import PartTensors, checksum, named, text_tensors, token_lengths
from kvpack.progress import Progress, silent
from kvpack.readers.text import front_matter
from kvpack.search.index import CACHE_FOLDER, Index, Vectors, remove_stale_vectors
from kvpack.search.options import ListedDocument
from kvpack.search.ranking import search
from kvpack.search.versions import Version, Versions, edition_of

if TYPE_CHECKING:
    from kvpack.engines.prompt import Prompt

# Embedding this many tokens takes a few seconds on a CPU. The vectors of more are kept in a file beside the packs.
_MAX_UNSAVED_TOKENS = 8192


class Composition(Documents):
    """Packs that are asked together. Get one from kvpack.compose."""

    def __init__(self, packs: Sequence[Sequence[Part]]) -> None:
        """packs has the parts of each. A question reads at least one part of every pack, unless top_k is given."""
        self.parts = tuple(part for pack in packs for part in pack)
        self._pack_sizes, self._cache, self._searching = list(map(len, packs)), self.parts[0]._cache, Lock()
        self._has_text = all(part._header.source.has_text for part in self.parts)

    @property
    def num_parts(self) -> int:
        return len(self.parts)

    @property
    def prefix_ids(self) -> list[int]:
        return self.parts[0]._contents.prefix.token_ids.tolist()

    @cached_property
    def _named_packs(self) -> list[list[Hit]]:
        """A hit's key is its part's number in self.parts."""
        hits = (Hit(number, part._pack_key, part.source) for number, part in enumerate(self.parts))
        return [[next(hits) for _ in range(size)] for size in self._pack_sizes]

    def _model_identity(self) -> ModelIdentity:
        return self.parts[0]._header.model

    def _listing(self) -> list[ListedDocument]:
        listing = []
        for key, part in {part._pack_key: part for part in self.parts}.items():
            header, source = part._header, part._header.source
            fields = front_matter(part._contents.texts()[0] if source.has_text else "") | header.fields
            listing.append(ListedDocument(key, source.name, source.title, part._path, fields, len(header.parts)))
        return listing

    def _parts_of(self, document: Hashable) -> list[Hit]:
        return [hit for pack in self._named_packs for hit in pack if hit.document == document]

    def _find(
        self, query: str, count: int, within: Collection[Hashable] | None, progress: Progress, *, by_meaning: bool
    ) -> list[Hit]:
        keys = None if within is None else [str(at) for at, part in enumerate(self.parts) if part._pack_key in within]
        with self._searching:
            found = search(
                self._index, query, count, by_meaning=by_meaning, keys=keys, progress=progress, versions=self._versions
            )
        hits = []
        for key, source, relevance, passages, cosine in found:
            part = self.parts[int(key)]
            own = replace(source, path=part._path, fields=part._header.fields)
            hits.append(Hit(int(key), part._pack_key, own, relevance, passages, cosine=cosine))
        return hits

    def _open(self, hit: Hit) -> Part:
        assert isinstance(hit.key, int)
        return self.parts[hit.key]

    @cached_property
    def _index(self) -> Index:
        index = Index(vectors=self._vectors())
        with index.writing() as writer:
            for number, part in enumerate(self.parts):
                writer.add(str(number), part._header, part._index, part.text)
        return index

    @cached_property
    def _versions(self) -> Versions:
        numbers: dict[Hashable, list[int]] = {}
        for number, part in enumerate(self.parts):
            numbers.setdefault(part._pack_key, []).append(number)
        members = []
        for own in numbers.values() if len(numbers) > 1 else ():
            contents = self.parts[own[0]]._contents
            edition = edition_of(contents.header.source.name, contents.header.source.title, contents.texts())
            members.append(Version(edition, tuple(map(str, own))))
        return Versions(members)

    def _vectors(self) -> Vectors:
        packs = {part._path: part._header.source.sha256 for part in self.parts if part._path}
        if not packs or sum(part.num_tokens for part in self.parts) <= _MAX_UNSAVED_TOKENS:
            return Vectors(None)
        name = hashlib.sha256(repr([path.name for path in sorted(packs)]).encode()).hexdigest()[:16]
        remove_stale_vectors(folder := min(packs).parent)
        hashes = {encode_path(located(path), folder / CACHE_FOLDER): sha256 for path, sha256 in packs.items()}
        return Vectors(folder / CACHE_FOLDER / f"vectors-{name}", packs=hashes)


class Pack(Composition):
    """The compacted cache of one document, or one conversation, for one model.

    It never changes, and threads may share it. Get one from kvpack.build or kvpack.load.
    """

    def __init__(
        self,
        contents: Contents,
        path: Path | None = None,
        *,
        loaded_from: Guard | None = None,
        cache: PartCache | None = None,
        key: Hashable = None,
        lacks_tokens: bool = False,
    ) -> None:
        """A library gives the cache that its packs share, and this pack's key in it.

        loaded_from is the file as it was when this pack, or the one that it was appended to, was loaded.
        """
        self._contents, self._path, self._loaded_from = contents, path, loaded_from
        cache, key = cache or PartCache(), key or object()
        # Every model that may read the pack has the same tokenizer, so the first prompt's result serves them all.
        tokenise = cachetools.cached({}, key=lambda _: ())(partial(_tokenised, contents)) if lacks_tokens else None
        super().__init__([[Part(contents, index, path, cache, key, tokenise) for index in range(len(contents.parts))]])

    def __repr__(self) -> str:
        header = self.header
        return f"<Pack of {header.num_tokens:,} tokens at ratio {header.settings.ratio:g} for {header.model.label}>"

    @property
    def header(self) -> Header:
        return self._contents.header

    @property
    def fidelity(self) -> float | None:
        """1 is the full cache and 0 is no document. None where the document makes almost no difference."""
        return self.header.fidelity

    @property
    def file_bytes(self) -> int:
        """The size of the file that save writes."""
        return file_size(self._contents)

    def append(self, model: Any, tokenizer: Any, text: str | Document, *, progress: Progress = silent) -> "Pack":
        """A new pack, with this text added. Only the new text is read. The settings are this pack's."""
        require_document(self.header, self._path or "This pack")
        require_text(self.header, self._path)
        from kvpack.compact.appending import append_document

        contents = append_document(self._contents, model, tokenizer, text, progress=progress)
        return Pack(contents, loaded_from=self._loaded_from)

    def verify(self, model: Any = None, tokenizer: Any = None) -> None:
        """Raise unless every part is whole and well-formed, with finite numbers. Given a model, check that too."""
        if (model is None) != (tokenizer is None):
            raise OptionError("Give the model and its tokenizer, or neither.")
        check_whole(self._contents)
        if model is not None:
            from kvpack.engines.transformers.architecture import unwrap
            from kvpack.engines.transformers.identity import identify

            identity = identify(unwrap(model), tokenizer)
            for contents in (self._contents, *self._contents.documents):
                check_identity(contents.header.model, identity)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the pack whole or not at all. It replaces another pack, but any other file only with force.

        A pack with a conversation or appended text that this one lacks needs force too. Only its owner can read a new
        file, unless this pack was loaded from a file that others can read.
        """
        check_destination(path, force=force)
        guard = Guard.begin(path)
        is_own_file = self._loaded_from is not None and self._loaded_from.path == real_path(guard.path) and guard.seen
        readers = EVERYONE if is_own_file else self._readers_of_copy(guard.path)  # Its own file keeps its readers.
        if not force and self._would_drop_text(guard.path):
            raise ConflictError(
                f"{path} holds a conversation or appended text that this pack lacks. Choose another name, or give "
                "force=True to lose it."
            )
        guard.write(
            partial(write_contents, self._contents), readers, lambda: force or not self._would_drop_text(guard.path)
        )

    def _readers_of_copy(self, destination: Path) -> Permissions:
        """Who may read a copy: those who can read the file that it was loaded from, if that is unchanged."""
        path, loaded_from = self._path, self._loaded_from
        is_unchanged = path is not None and loaded_from is not None and stamp_of(path) == loaded_from.seen
        return Permissions.of(path if is_unchanged else None, destination)

    def _would_drop_text(self, path: Path) -> bool:
        """Whether the pack at this path has appended text or a conversation that this one lacks."""
        try:
            header = read_header(path)
        except PackError:
            return False
        if header.source.sha256 == self.header.source.sha256 or not (header.source.is_appended or header.conversation):
            return False
        if not self.header.source.has_text:
            return True
        return not is_held_by(path, document_of(self.header, self._contents.texts()).text)


def build(
    model: Any,
    tokenizer: Any,
    text: str | Document,
    *,
    name: str | None = None,
    fields: Mapping[str, Any] | None = None,
    progress: Progress = silent,
    **options: Unpack[BuildOptions],
) -> Pack:
    """Read text once with a stock transformers causal language model, and keep the share `ratio` of its cache.

    The ratio is 0.2 unless it is given, or chosen: max_size fills that many bytes, and min_fidelity finds the smallest
    pack whose own estimate reaches it.

    effort is "fast", "standard" or "best". questions are those that you expect, which the pack is then fitted to as
    well. The last keep_recent tokens stay exact, within the budget. A text that is longer than part_tokens, or by
    default than the model's window, is cut into parts. A portable pack can be exported to other engines, at some cost
    in fidelity.

    system replaces the template's own system prompt, and template_args are variables for the template. name is the
    source's name, and fields are any JSON values of your own; both are stored in the header.
    """
    from kvpack.compact.building import build_contents

    return Pack(build_contents(model, tokenizer, as_document(text, name, fields), options, progress))


def load(path: StrPath, *, follow: bool = False) -> Pack:
    """Open a pack. A single part is checked against its checksum now, and each of several when it is read.

    With follow, a pack whose source has changed answers from the source's present text, as it does in a library.
    """
    loaded_from, contents = Guard.begin(real_path(Path(path))), open_contents(Path(path))
    if follow:
        follower = Follower()
        status = follower.status(follower.link(os.fspath(path)), contents.header)
        if status.freshness == "changed":
            return following_source(contents, status, Path(path))
    pack = Pack(contents, Path(path), loaded_from=loaded_from)
    if len(contents.parts) == 1:
        pack.parts[0]._preloaded = contents.parts[0]()
    return pack


def following_source(
    contents: Contents, status: SourceStatus, path: Path, cache: PartCache | None = None, key: tuple[Any, ...] = ()
) -> Pack:
    """The pack as its source is now. If that has changed, its present text is read in place of the stored slots."""
    if status.problem is not None:
        raise PackError(f"{path} does not answer, since {status.problem}.")
    if status.document is None:
        return Pack(contents, path, cache=cache, key=key)

    def refuse() -> PartTensors:
        raise PackError(f"The source of {path} has changed, so it can only be asked. Build it again.")

    header, texts = with_present_text(contents.header, list(contents.texts()), status.document)
    present = Contents(header, contents.prefix, [refuse] * len(texts), lambda: texts)
    return Pack(present, path, cache=cache, key=key and (*key, header.source.sha256), lacks_tokens=True)


def _tokenised(contents: Contents, prompt: "Prompt") -> Contents:
    """The contents with each part's token ids. The parts still have no slots, so an engine prefills them."""
    infos, readers = [], []
    for info, text in zip(contents.header.parts, contents.texts(), strict=True):
        token_ids, ends = prompt.document(text)
        tensors = text_tensors(PartTensors(), text, token_ids, token_lengths(ends, text))
        infos.append(msgspec.structs.replace(info, tokens=len(token_ids), checksum=checksum(named(tensors))))
        readers.append(partial(replace, tensors))
    return replace(contents, header=msgspec.structs.replace(contents.header, parts=tuple(infos)), parts=readers)


def compose(packs: Sequence[Composition | Part]) -> Composition:
    """Join packs, or single parts of them, behind one prefix. They must share their model and system prompt."""
    if not isinstance(packs, Sequence) or not packs or not all(isinstance(each, Composition | Part) for each in packs):
        raise OptionError("compose takes a list of one or more packs, as kvpack.load gives them, or of their parts.")
    groups = []
    seen: set[object] = set()
    for each in packs:
        parts = {_identity(part): part for part in ([each] if isinstance(each, Part) else each.parts)}
        if group := [part for identity, part in parts.items() if identity not in seen]:
            groups.append(group)
        seen |= parts.keys()
    check_joinable([group[0] for group in groups])
    return Composition(groups)


def _identity(part: Part) -> tuple[object, ...]:
    """Equal for the same part of the same pack, even if that was loaded twice."""
    header = part._header
    return header.prefix.checksum, header.source.name, part._index, header.parts[part._index].checksum
