"""Find the documents of a folder or of a file of records, and the place of each one's pack."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from kvpack.errors import DocumentError
from kvpack.format.container import SUFFIX
from kvpack.format.document import Document
from kvpack.library.reading import (
    HTML_SUFFIXES,
    MARKDOWN_SUFFIXES,
    STDIN,
    UNREAD_SUFFIXES,
    check_contents,
    display_name,
    is_pack,
    read_document,
    read_text,
    storable,
)

_TEXT = """txt text rst adoc org tex log csv tsv json jsonl yaml yml toml ini cfg xml sql py pyi js mjs jsx ts tsx
java kt scala c h cc cpp cxx hpp cs go rs rb php swift m lua pl r jl sh bash ps1 css vue proto cu hs ml ex dart zig"""
# Formats that cannot be read count too, so that their files are reported and not passed over.
DOCUMENT_SUFFIXES = {
    *(f".{suffix}" for suffix in _TEXT.split()),
    *(".pdf", ".docx", *MARKDOWN_SUFFIXES, *HTML_SUFFIXES, *UNREAD_SUFFIXES),
}
RECORD_SUFFIXES = {".jsonl", ".ndjson"}
_BARE_NAMES = {"README", "LICENSE", "NOTICE", "CHANGELOG", "Makefile", "Dockerfile"}
_TOOL_FOLDERS = {"node_modules", "__pycache__"}


@dataclass(frozen=True)
class Job:
    name: str
    """A file's path within the folder, or a record's id."""
    pack: Path
    collection: str
    size: int
    origin: Path | Document | DocumentError
    """A file to read, a record, or what was wrong with one."""

    def read(self, encoding: str | None) -> Document:
        if isinstance(self.origin, DocumentError):
            raise self.origin
        if isinstance(self.origin, Document):
            return self.origin
        return msgspec.structs.replace(read_document(self.origin, encoding=encoding), name=self.name)


@dataclass(frozen=True)
class Selection:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    records: bool = False

    def takes(self, name: str) -> bool:
        if _matches(name, self.exclude):
            return False
        if self.include:
            return _matches(name, self.include)
        path = PurePosixPath(name)
        suffixes = RECORD_SUFFIXES if self.records else DOCUMENT_SUFFIXES
        return path.suffix.lower() in suffixes or (path.name in _BARE_NAMES and not self.records)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern may match the whole path, or a file's or a folder's name in it. As in a shell, ** can be no folder."""
    parts = name.lower().split("/")
    stretches = ["/".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)]
    bare = [pattern.lower().removeprefix("./").rstrip("/") for pattern in patterns]
    return any(fnmatchcase(stretch, pattern.replace("**/", "*")) for stretch in stretches for pattern in bare)


def collection_of(source: Path) -> str:
    return "stdin" if str(source) == STDIN else storable(source.resolve().name)


def records_folder(records: Path) -> Path:
    return records.with_name(f"{'stdin' if str(records) == STDIN else records.name}.packs")


def folder_jobs(source: Path, output: Path, selection: Selection, encoding: str | None) -> tuple[list[Job], list[str]]:
    """The jobs, and the names of the files that are passed over for their type."""
    jobs, others, collection = [], [], collection_of(source)

    def report(error: OSError) -> None:
        problem = DocumentError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")
        jobs.append(Job(storable(os.path.relpath(error.filename, source)), output, collection, 0, problem))

    for folder, subfolders, files in os.walk(source, onerror=report):
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in _TOOL_FOLDERS)
        # Word keeps a lock file, named ~$..., beside an open document.
        for path in (Path(folder, name) for name in sorted(files) if not name.startswith((".", "~$"))):
            relative = path.relative_to(source)
            name = storable(relative.as_posix())
            if path.suffix == SUFFIX or (path.exists() and not path.is_file()) or is_pack(path):
                continue
            if not selection.takes(name):
                others += [name] * (not selection.include and not _matches(name, selection.exclude))
            elif selection.records:
                jobs += record_jobs(path, records_folder(output / relative), collection, encoding)
            else:
                size = path.stat().st_size if path.exists() else 0
                jobs.append(Job(name, output / f"{relative}{SUFFIX}", collection, size, path))
    return jobs, others


class _Record(msgspec.Struct):
    id: str | int
    text: str


def record_jobs(path: Path, output: Path, collection: str, encoding: str | None) -> Iterator[Job]:
    """JSON Lines of id, text and any other fields."""
    source = STDIN if str(path) == STDIN else path
    try:
        lines = read_text(source, encoding).split("\n")
    except DocumentError as error:
        yield Job(storable(path.name), output, collection, 0, error)
        return
    seen: dict[str, int] = {}
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        label = storable(f"{display_name(source)}, line {number}")
        try:
            document = _read_record(line, label)
            name = str(document.name)
            if seen.setdefault(name, number) != number:
                raise DocumentError(f"{label} repeats the id {name!r} of line {seen[name]}. Give each record its own.")
            yield Job(name, output / record_file(name), collection, len(document.text), document)
        except DocumentError as error:
            yield Job(label, output, collection, 0, error)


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
