"""Find the documents of a folder or of a file of records, and the place of each one's pack."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvpack.documents.ignoring import LEADS_OUT, NEVER_READ, Rules
from kvpack.documents.ledger import Key, readable_entries
from kvpack.documents.selection import NOT_MATCHED, OTHER_TYPE, Selection
from kvpack.errors import DocumentError
from kvpack.format.container import SUFFIX, Stamp, StrPath, settled_stamp
from kvpack.format.document import Document
from kvpack.format.header import SourceFile, SourceInfo
from kvpack.format.provenance import encode_path, located, real
from kvpack.readers.reading import STDIN, check_contents, display_name, is_pack, read_document, read_text, storable


class Origin(NamedTuple):
    """The fields of a pack's source that say where it came from."""

    file: SourceFile | None
    collection: str | None
    is_appended: bool


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    """A file's path within the folder, or a record's id."""
    pack: Path
    content: StrPath | Document | DocumentError
    """A file to read, a record, or what was wrong with one."""
    file: Path | None
    """The file that it comes from, located. None for standard input."""
    collection: str | None = None
    size: int = 0
    is_record: bool = False
    is_pack_named: bool = False
    """Whether the user named this very pack, and not only its folder."""
    rebuilds: SourceInfo | None = None
    """The source of the pack whose text this is, which the new pack takes over."""
    stamp: Stamp | None = None
    """The file's stamp before it was read."""
    read_from: Path | None = None
    """The pack whose text this is."""

    @property
    def is_followed(self) -> bool:
        """Whether its text comes from its file, which a library can then follow."""
        return self.file is not None and self.rebuilds is None and not isinstance(self.content, DocumentError)

    @property
    def folder(self) -> Path | None:
        """What the folder of its pack mirrors."""
        return self.file if self.is_record else self.file and self.file.parent

    def read(self, encoding: str | None) -> Document:
        if isinstance(self.content, DocumentError):
            raise self.content
        if isinstance(self.content, Document):
            return self.content
        return msgspec.structs.replace(read_document(self.content, encoding=encoding), name=self.name)

    def origin(self, sha256: str, encoding: str | None) -> Origin:
        file: SourceFile | None = SourceFile(path="", sha256=sha256, is_record=self.is_record, encoding=encoding)
        if self.rebuilds is not None:
            file = self.rebuilds.file
        if file is not None and self.file is not None:
            file = msgspec.structs.replace(file, path=encode_path(self.file, real(self.pack).parent))
        is_appended = self.rebuilds is not None and self.rebuilds.is_appended
        return Origin(None if self.file is None else file, self.collection, is_appended)


def names_folder(output: StrPath) -> bool:
    return os.path.isdir(output) or str(output).endswith(("/", os.sep))


def destination(beside: Path, output: StrPath | None) -> Path:
    if output is None:
        return beside
    return Path(output, beside.name) if names_folder(output) else Path(output)


def collection_of(source: Path) -> str:
    return "stdin" if str(source) == STDIN else storable(real(source).name)


def records_folder(records: Path) -> Path:
    return records.with_name(f"{'stdin' if str(records) == STDIN else records.name}.packs")


def why_left_out(name: str, rules: Rules, selection: Selection) -> str | None:
    """Why a file of a folder may not be read, whatever its type. name is its path within that folder."""
    if reason := rules.why_skipped(name):
        return reason
    if selection.excludes(storable(name)):
        return NOT_MATCHED
    target = rules.target_of(name)
    return LEADS_OUT if target is None or selection.excludes(storable(target)) else None


def folder_jobs(
    source: Path, root: Path, output: Path, selection: Selection, chosen: Selection
) -> tuple[list[Job], list[tuple[str, str]]]:
    """The jobs for source, which is root or lies in it, and the name of each file that is passed over, with the reason.

    chosen is the part of the selection that the user has just given, and so knows of.
    """
    jobs: list[Job] = []
    ignored: list[tuple[str, str]] = []
    rules, collection, subfolder = Rules(root), collection_of(root), real(source).relative_to(root)
    key, ledger = Key(), functools.cache(readable_entries)

    def name_of(path: StrPath) -> str:
        return (subfolder / os.path.relpath(path, source)).as_posix()

    def report(error: OSError) -> None:
        problem = DocumentError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")
        jobs.append(Job(storable(name_of(error.filename)), output, problem, None))

    def ignore(name: str, reason: str) -> None:
        if not chosen.leaves_out(name) and not Path(name).name.startswith(".kvpack"):
            ignored.append((storable(name), reason))

    def is_kept_up(name: str, pack: Path) -> bool:
        """An earlier --include must not let other packs go stale. A stranger's pack must not add a type of file."""
        if selection.records or not os.path.isfile(pack):
            return False
        return selection.takes_type(name) or bool(
            (entry := ledger(pack.parent).get(pack.name)) and key.has_sealed(entry)
        )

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
                stamp = settled_stamp(path)
                jobs.append(Job(name, pack, path, located(path), collection, stamp[2] if stamp else 0, stamp=stamp))
    return jobs, ignored


class _Record(msgspec.Struct):
    id: str | int
    text: str


def record_jobs(path: Path, output: Path, collection: str, encoding: str | None) -> Iterator[Job]:
    """JSON Lines of id, text and any other fields."""
    source, file = (STDIN, None) if str(path) == STDIN else (path, located(path))
    stamp = settled_stamp(file) if file else None
    try:
        lines = read_text(source, encoding).split("\n")
    except DocumentError as error:
        yield Job(storable(path.name), output, error, file)
        return
    seen: dict[str, int] = {}
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        label = storable(f"{display_name(source)}, line {number}")
        try:
            document = _read_record(line, label)
            name = str(document.name)
            if seen.setdefault(name, number) != number:
                raise DocumentError(f"{label} repeats the id {name!r} of line {seen[name]}. Give each record its own.")
            pack, size = output / record_file(name), len(document.text)
            yield Job(name, pack, document, file, collection, size, is_record=True, stamp=stamp)
        except DocumentError as error:
            yield Job(label, output, error, file)


def _read_record(line: str, label: str) -> Document:
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
        record = msgspec.convert(fields, _Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DocumentError(f'{label}: {error}. Write one {{"id": ..., "text": "..."}} a line.') from error
    check_contents(record.text, f"The text of {label}")
    if not str(record.id).strip():
        raise DocumentError(f"{label} has an empty id. Give each record its own.")
    title, own = fields.get("title"), {key: fields[key] for key in sorted(fields) if key not in ("id", "text")}
    return Document(record.text, str(record.id), title if isinstance(title, str) else None, fields=own)


def record_file(name: str) -> str:
    """An id is never a path. Ids that differ, if only in case, get different files."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:80].strip("-")
    return (name if plain == name else f"{plain or 'record'}.{hashlib.sha256(name.encode()).hexdigest()[:10]}") + SUFFIX
