"""The packs that a build finds when it begins, and which of them it may replace."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvpack.documents.sources import Job
from kvpack.errors import PackError
from kvpack.format.container import read_header
from kvpack.format.destination import check_destination
from kvpack.format.document import Document
from kvpack.format.guard import Guard
from kvpack.format.header import Header, NewerFormatError
from kvpack.format.provenance import is_gone, located, source_path
from kvpack.format.readers import Readers
from kvpack.format.text import digest, is_held_by


@dataclass(frozen=True)
class StoredPack:
    guard: Guard
    header: Header
    source: Path | None
    """Where its source file is or was, if the pack records that."""
    readers: Readers
    """Whom its own mode lets in."""

    @property
    def path(self) -> Path:
        return self.guard.path

    def belongs_to_another(self, job: Job) -> bool:
        """Whether it is known to come from another file, which is still there."""
        return self.source not in (None, job.file) and os.path.lexists(str(self.source))


def survey(paths: Iterable[Path]) -> dict[Path, StoredPack]:
    """The packs whose header can be read, by their located paths."""
    found = {}
    for path in paths:
        with suppress(PackError):
            guard, header = Guard.begin(path), read_header(path)
            found[located(path)] = StoredPack(guard, header, source_path(path, header), Readers.of(path, path))
    return found


def check_replaceable(job: Job, old: StoredPack | None, document: Document, *, force: bool) -> None:
    """Raise if a pack of this document would take the place of something that may have no other copy."""
    if old is None:
        if os.path.lexists(job.pack):
            check_destination(job.pack, force=force and job.is_pack_named, option="--discard")
            _refuse_newer(job.pack)
    elif reason := loss(job, old, document):
        raise PackError(f"{job.pack} {reason} To lose it, delete the pack or use --discard.")


def loss(job: Job, old: StoredPack, document: Document) -> str | None:
    """What replacing the old pack with one of this document would lose."""
    source, is_held = old.header.source, is_held_by(old.path, document.text)
    if not is_held and (source.is_appended or old.header.conversation is not None):
        return "holds a conversation or appended text, which this would lose."
    if old.belongs_to_another(job) and not job.is_pack_named:
        is_copy = (source.sha256, old.header.fields) == (digest(document.text), document.fields)
        return None if is_copy else f"is the pack of {old.source}. Give this source a folder of its own, with -o."
    if is_held or (old.source is not None and old.source == job.file):
        return None
    if old.source is None and not job.is_pack_named:
        return "holds other text, and does not record which file that came from. It may be the only copy."
    if old.source is not None and is_gone(old.source):
        return f"holds the text of {old.source}, which is gone. It may be the only copy."
    return None


def _refuse_newer(path: Path) -> None:
    try:
        read_header(path)
    except NewerFormatError:
        raise
    except PackError:
        pass  # Building it again is the remedy for damage.
