"""A pack: load it and save it."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

from kvpack.api.composition import Composition
from kvpack.api.part import Part, Store
from kvpack.api.shelf import Shelf
from kvpack.errors import OptionError, PackError
from kvpack.format.container import StrPath, read_header
from kvpack.format.destination import check_destination
from kvpack.format.document import Document
from kvpack.format.file import Contents, check_whole, open_contents
from kvpack.format.guard import Guard
from kvpack.format.header import Header
from kvpack.format.identity import check_identity
from kvpack.format.provenance import real
from kvpack.format.text import document_of, is_held_by
from kvpack.format.writing import file_size, write_contents
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.identity import identify


class Pack(Composition):
    """The compacted cache of one document, or one conversation, for one model.

    It never changes, and threads may share it. Get one from kvpack.build or kvpack.load.
    """

    def __init__(
        self, contents: Contents, path: Path | None = None, shelf: Shelf | None = None, key: Hashable = None
    ) -> None:
        self._contents, self._store = contents, Store(contents, path, shelf or Shelf(), key)
        self._began: Guard | None = None  # The file that this pack, or the one that it was appended to, was read from.
        super().__init__([[Part(self._store, index) for index in range(len(contents.parts))]])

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
        from kvpack.api.appending import append_document

        longer = append_document(self, model, tokenizer, text, progress=progress)
        longer._began = self._began
        return longer

    def verify(self, model: Any = None, tokenizer: Any = None) -> None:
        """Raise unless every part is whole and well-formed, with finite numbers. Given a model, check that too."""
        if (model is None) != (tokenizer is None):
            raise OptionError("Give the model and its tokenizer, or neither.")
        check_whole(self._contents)
        if model is not None:
            identity = identify(unwrap(model), tokenizer)
            for contents in (self._contents, *self._contents.documents):
                check_identity(contents.header.model, identity)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the pack whole or not at all. It replaces another pack, but any other file only with force.

        Saving to the file that it was loaded from also needs force if someone else has added to that since.
        """
        check_destination(path, force=force)
        guard = Guard.begin(path)
        if not force and self._began is not None and self._began.path == real(guard.path):
            guard = Guard(guard.path, self._began.seen)
        guard.write(partial(write_contents, self._contents), lambda: force or not self._would_drop_text(guard.path))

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


def load(path: StrPath) -> Pack:
    """Open a pack. A single part is checked against its checksum now, and each of several when it is read."""
    began, contents = Guard.begin(real(Path(path))), open_contents(Path(path))
    pack = Pack(contents, Path(path))
    pack._began = began
    if len(contents.parts) == 1:
        pack._store.just_read[0] = contents.parts[0]()
    return pack
