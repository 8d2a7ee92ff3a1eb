"""One pack to write, and what became of it. These are all that passes between a build and its workers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from kvpack.compact.settings import make_settings
from kvpack.errors import PackError
from kvpack.format.document import Document, is_held_by
from kvpack.format.files import read_header, stamp_of
from kvpack.format.guard import Guard, Permissions
from kvpack.format.header import Header, Settings, SourceInfo
from kvpack.sync.stored import options_of

if TYPE_CHECKING:
    from kvpack.format.contents import Contents


@dataclass(frozen=True, kw_only=True)
class Task:
    """A document that has been read, and how and where its pack is to be written."""

    name: str
    guard: Guard
    readers: Permissions
    document: Document
    source: SourceInfo
    settings: Settings
    questions: Sequence[str]
    notes: tuple[str, ...]
    fit_notes: tuple[str, ...]
    """Notes that the user gets only if the document is fitted, such as how it was read."""
    force: bool
    """Whether every part is fitted, also those that the pack has already."""
    is_early: bool
    """Whether a new pack is saved with its text before it has all its slots."""
    is_new: bool
    """Whether there was no pack in its place when the build began."""
    draft: Path | None = None
    """On a cluster, where the worker puts the finished pack, for the build to save."""

    @property
    def path(self) -> Path:
        return self.guard.path

    def has_settings_of(self, header: Header, *, any_questions: bool = False) -> bool:
        """With any_questions, a task that expects no questions also matches a pack that was fitted to some."""
        questions = None if any_questions and not self.questions else header.settings.questions_sha256
        settings = msgspec.structs.replace(make_settings(**options_of(header)), questions_sha256=questions)
        return (settings, header.source.has_text) == (self.settings, self.source.has_text)

    def has_headings_of(self, header: Header) -> bool:
        """Whether the parts would open as that pack's do. Each of several parts opens with the title and headings."""
        old, new = header.source, self.document
        old_name, new_name = PurePath(old.name or ""), PurePath(new.name or "")
        if len(header.parts) == 1:
            return True
        if not old.has_text:  # The pack stores no title or headings, so compare what they come from.
            return old_name.name == new_name.name and header.fields.get("title") == new.fields.get("title")
        return (old.title or old_name.stem, old.headings) == (new.title or new_name.stem, new.headings)

    def save(self, contents: "Contents") -> None:
        from kvpack.format.contents import write_contents

        def loses_nothing() -> bool:
            """Another writer may have removed the pack meanwhile, or built it from the same text."""
            return not os.path.lexists(self.path) or is_held_by(self.path, self.document.text)

        guard = self.guard if self.draft is None else Guard(self.draft, None)
        guard.write(partial(write_contents, contents), self.readers, loses_nothing)

    def remove_if_unfitted(self) -> None:
        """After a failure, remove the pack that was saved early for a new document, unless a part has its slots."""
        with suppress(PackError):
            if self.is_new and all(part.is_pending for part in read_header(self.path).parts):
                self.guard.remove()


Status = Literal["built", "reused", "unchanged", "failed", "ignored", "orphaned", "pruned", "planned"]


@dataclass(frozen=True)
class FileResult:
    """What a build did with one document, or with one pack that has no document."""

    name: str
    path: Path | None
    """The pack's file."""
    status: Status
    """A dry run has "planned" for "built", with bytes and seconds estimated, and reuses and prunes nothing.

    The seconds are 0 where the weights are not on this machine, or do not fit.
    """
    tokens: int = 0
    parts: int = 0
    bytes: int = 0
    seconds: float = 0.0
    fidelity: float | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()
    memory: int = 0
    """In a dry run, the fewest bytes of memory that the build needs, the weights included."""
    kept_parts: int = 0
    """How many of its parts needed no fit, after an edit or a build that was cut off."""


def result_of(name: str, path: Path, status: Status, header: Header, **more: Any) -> FileResult:
    size = stamp.size if (stamp := stamp_of(path)) else 0
    return FileResult(name, path, status, header.num_tokens, len(header.parts), size, fidelity=header.fidelity, **more)
