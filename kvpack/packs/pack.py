"""A pack: build it, load it and save it. Only what needs a transformers model imports torch."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from kvpack.ask.given_parts import GivenParts
from kvpack.ask.part_cache import PartCache
from kvpack.ask.parts import OpenPack
from kvpack.ask.present import as_it_is_now
from kvpack.compact.settings import BuildOptions, as_document, make_recipe
from kvpack.documents.following import Follower
from kvpack.errors import OptionError, PackError
from kvpack.format.container import StrPath, read_header
from kvpack.format.destination import check_destination
from kvpack.format.document import Document
from kvpack.format.file import Contents, check_whole, open_contents
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.header import Header, require_document
from kvpack.format.identity import check_identity
from kvpack.format.provenance import real
from kvpack.format.readers import EVERYONE
from kvpack.format.text import document_of, is_held_by, source_of
from kvpack.format.writing import file_size, write_contents
from kvpack.packs.composition import Composition
from kvpack.progress import Progress, silent


class Pack(Composition):
    """The compacted cache of one document, or one conversation, for one model.

    It never changes, and threads may share it. Get one from kvpack.build or kvpack.load.
    """

    def __init__(self, contents: Contents | GivenParts) -> None:
        super().__init__(GivenParts([OpenPack(contents).parts()]) if isinstance(contents, Contents) else contents)
        self._open = self.parts[0].pack
        self._contents = self._open.contents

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
        require_document(self.header, self._open.path or "This pack")
        self._open.require_text()
        from kvpack.compact.appending import append_document

        contents = append_document(self._contents, model, tokenizer, text, progress=progress)
        return Pack(GivenParts([OpenPack(contents, began=self._open.began).parts()]))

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
        is_own_file = self._open.began is not None and self._open.began.path == real(guard.path) and guard.seen
        readers = EVERYONE if is_own_file else self._open.readers(guard.path)  # Its own file keeps the readers it has.
        if not force and self._would_drop_text(guard.path):
            raise ConflictError(
                f"{path} holds a conversation or appended text that this pack lacks. Choose another name, or give "
                "force=True to lose it."
            )
        guard.write(
            partial(write_contents, self._contents), readers, lambda: force or not self._would_drop_text(guard.path)
        )

    def _would_drop_text(self, path: Path) -> bool:
        """Whether the pack there has appended text or a conversation that this one lacks."""
        try:
            header = read_header(path)
        except PackError:
            return False
        if header.source.sha256 == self.header.source.sha256 or not (header.source.is_appended or header.conversation):
            return False
        texts = self._contents.texts
        return not (self.header.source.has_text and is_held_by(path, document_of(self.header, texts()).text))


def load(path: StrPath, *, follow: bool = False) -> Pack:
    """Open a pack. A single part is checked against its checksum now, and each of several when it is read.

    With follow, a pack whose source has changed answers from the source's present text, as it does in a library.
    """
    began, contents = Guard.begin(real(Path(path))), open_contents(Path(path))
    if follow:
        follower = Follower()
        standing = follower.standing(follower.link(os.fspath(path)), contents.header)
        if standing.freshness == "changed":
            return Pack(GivenParts([as_it_is_now(contents, standing, Path(path), PartCache(), object()).parts()]))
    opened = OpenPack(contents, Path(path), began=began)
    if len(contents.parts) == 1:
        opened.just_read[0] = contents.parts[0]()
    return Pack(GivenParts([opened.parts()]))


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
    from kvpack.compact.document import build_document
    from kvpack.compact.layout import lay_out
    from kvpack.engines.transformers.architecture import unwrap

    recipe, document, model = make_recipe(**options), as_document(text, name, fields), unwrap(model)
    layouts = lay_out(model.config, tokenizer, document, recipe.settings)
    source = source_of(document, keep_text=recipe.keep_text)
    return Pack(build_document(model, document, layouts, source, recipe, progress=progress).contents)
