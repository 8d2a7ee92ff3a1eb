"""A pack: load it and save it."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

from kvpack.api.composition import Composition
from kvpack.api.part import Part, Store
from kvpack.api.shelf import Shelf
from kvpack.errors import OptionError
from kvpack.format.container import StrPath
from kvpack.format.destination import write_whole
from kvpack.format.document import Document
from kvpack.format.file import Contents, check_whole, open_contents
from kvpack.format.header import Header
from kvpack.format.writing import file_size, write_contents
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.identity import check_identity, identify


class Pack(Composition):
    """The compacted cache of one document, or one conversation, for one model.

    It never changes, and threads may share it. Get one from kvpack.build or kvpack.load.
    """

    def __init__(
        self, contents: Contents, path: Path | None = None, shelf: Shelf | None = None, key: Hashable = None
    ) -> None:
        self._contents, self._store = contents, Store(contents, path, shelf or Shelf(), key)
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

        return append_document(self, model, tokenizer, text, progress=progress)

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
        """Write the pack whole or not at all. It replaces another pack, but any other file only with force."""
        write_whole(path, partial(write_contents, self._contents), force=force)


def load(path: StrPath) -> Pack:
    """Open a pack. A single part is checked against its checksum now, and each of several when it is read."""
    contents = open_contents(Path(path))
    pack = Pack(contents, Path(path))
    if len(contents.parts) == 1:
        pack._store.just_read[0] = contents.parts[0]()
    return pack
