"""List the work of a build: a Job for each document of a folder or of a file of records, with its pack's path."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvpack.documents.following import LedgerKey, readable_entries
from kvpack.documents.selection import (
    NEVER_READ,
    NOT_MATCHED,
    OTHER_TYPE,
    IgnoreRules,
    Selection,
    read_records,
    why_left_out,
)
from kvpack.errors import DocumentError
from kvpack.format.document import Document
from kvpack.format.files import SUFFIX, Stamp, StrPath, encode_path, located, real_path, settled_stamp
from kvpack.format.header import SourceFile, SourceInfo
from kvpack.readers.reading import STDIN, is_pack, read_document, storable


@dataclass(frozen=True, eq=False)
class Job:
    """One document, and the pack that it is to become."""

    name: str
    """A file's path within the folder, or a record's id."""
    pack: Path
    content: StrPath | Document | DocumentError
    """A file to read, a record, or the error that a folder or a record gave."""
    file: Path | None
    """The file that the document comes from, with its folder's links resolved. None for standard input."""
    collection: str | None = None
    size: int = 0
    is_record: bool = False
    is_pack_named: bool = False
    """Whether the user named this very pack, and not only its folder."""
    rebuilds: SourceInfo | None = None
    """When a pack is rebuilt from its own text: its source, which the new pack keeps."""
    stamp: Stamp | None = None
    """The file's stamp before it was read."""
    read_from: Path | None = None
    """When a pack is rebuilt from its own text: its path."""

    @property
    def is_followed(self) -> bool:
        """Whether the text is read from a source file, which a library can then watch for changes."""
        return self.file is not None and self.rebuilds is None and not isinstance(self.content, DocumentError)

    @property
    def folder(self) -> Path | None:
        """The folder, or the file of records, that the pack's folder corresponds to."""
        return self.file if self.is_record else self.file and self.file.parent

    def read(self, encoding: str | None) -> Document:
        if isinstance(self.content, DocumentError):
            raise self.content
        if isinstance(self.content, Document):
            return self.content
        return msgspec.structs.replace(read_document(self.content, encoding=encoding), name=self.name)

    def source_file(self, sha256: str, encoding: str | None) -> SourceFile | None:
        """What the pack records of the job's file. sha256 is the hash of the text that was read."""
        if self.file is None:
            return None
        path = encode_path(self.file, real_path(self.pack).parent)
        if self.rebuilds is not None:
            return self.rebuilds.file and msgspec.structs.replace(self.rebuilds.file, path=path)
        return SourceFile(path=path, sha256=sha256, is_record=self.is_record, encoding=encoding)


def names_folder(output: StrPath) -> bool:
    return os.path.isdir(output) or str(output).endswith(("/", os.sep))


def destination(beside: Path, output: StrPath | None) -> Path:
    """Where to write, given the default path and the user's -o."""
    if output is None:
        return beside
    return Path(output, beside.name) if names_folder(output) else Path(output)


def collection_of(source: Path) -> str:
    return "stdin" if str(source) == STDIN else storable(real_path(source).name)


def records_folder(records: Path) -> Path:
    return records.with_name(f"{'stdin' if str(records) == STDIN else records.name}.packs")


def folder_jobs(
    source: Path, root: Path, output: Path, selection: Selection, chosen: Selection
) -> tuple[list[Job], list[tuple[str, str]]]:
    """The jobs for source, which is root or lies in it, and the name of each file that is left out, with the reason.

    selection includes what earlier builds remembered. chosen has only the options of this command: the user knows what
    those leave out, so such files are not listed.
    """
    jobs: list[Job] = []
    ignored: list[tuple[str, str]] = []
    rules, collection, subfolder = IgnoreRules(root), collection_of(root), real_path(source).relative_to(root)
    key, ledger = LedgerKey(), functools.cache(readable_entries)

    def name_of(path: StrPath) -> str:
        return (subfolder / os.path.relpath(path, source)).as_posix()

    def report(error: OSError) -> None:
        problem = DocumentError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")
        jobs.append(Job(storable(name_of(error.filename)), output, problem, None))

    def ignore(name: str, reason: str) -> None:
        if not chosen.leaves_out(name) and not Path(name).name.startswith(".kvpack"):
            ignored.append((storable(name), reason))

    def is_kept_up(name: str, pack: Path) -> bool:
        """Whether a file that the selection does not take is built anyway, because it already has a pack.

        That keeps packs from going stale after an --include. A file of an unknown type needs a pack that this user
        built, so that a stranger's pack cannot make kvpack read it.
        """
        if selection.records or not os.path.isfile(pack):
            return False
        entry = ledger(pack.parent).get(pack.name)
        return selection.takes_type(name) or bool(entry and key.has_sealed(entry))

    for folder, subfolders, files in os.walk(source, onerror=report):
        for path in (Path(folder, name) for name in sorted(subfolders)):
            if reason := rules.why_skipped(f"{name_of(path)}/"):
                subfolders.remove(path.name)
                ignore(f"{name_of(path)}/", reason)
        subfolders.sort()
        for path in (Path(folder, name) for name in sorted(files)):
            if path.suffix == SUFFIX:
                continue
            name, target = storable(name_of(path)), output / path.relative_to(source)
            pack = target.with_name(target.name + SUFFIX)
            if reason := why_left_out(name_of(path), rules, selection):
                ignore(name, reason)
            elif os.path.exists(path) and not os.path.isfile(path):
                ignore(name, NEVER_READ)
            elif is_pack(path):
                continue
            elif chosen.leaves_out(name) or (selection.leaves_out(name) and not is_kept_up(name, pack)):
                ignore(name, NOT_MATCHED)
            elif not selection.takes_type(name) and not is_kept_up(name, pack):
                ignore(name, OTHER_TYPE)
            elif selection.records:
                jobs += record_jobs(path, records_folder(target), collection, selection.encoding)
            else:
                size = stamp.size if (stamp := settled_stamp(path)) else 0
                jobs.append(Job(name, pack, path, located(path), collection, size, stamp=stamp))
    return jobs, ignored


def record_jobs(path: Path, output: Path, collection: str, encoding: str | None) -> Iterator[Job]:
    source, file = (STDIN, None) if str(path) == STDIN else (path, located(path))
    stamp = settled_stamp(file) if file else None
    for name, record in read_records(source, encoding):
        if isinstance(record, DocumentError):
            yield Job(name, output, record, file)
        else:
            pack = output / record_file(name)
            yield Job(name, pack, record, file, collection, len(record.text), is_record=True, stamp=stamp)


def record_file(name: str) -> str:
    """The file name of a record's pack. An id cannot name a path, and ids that differ only in case get two files."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:80].strip("-")
    return (name if plain == name else f"{plain or 'record'}.{hashlib.sha256(name.encode()).hexdigest()[:10]}") + SUFFIX
