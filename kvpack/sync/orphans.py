"""Find the packs whose source is gone or left out. A pack may be its text's last copy, so any doubt spares it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvpack.documents.ignoring import Rules
from kvpack.documents.selection import Selection
from kvpack.documents.sources import Job, collection_of, record_file, records_folder, why_left_out
from kvpack.errors import DocumentError, PackError
from kvpack.format.container import SUFFIX
from kvpack.format.destination import unfinished_path
from kvpack.format.guard import Guard
from kvpack.format.provenance import is_gone, located, real
from kvpack.readers.reading import storable
from kvpack.sync.places import Place
from kvpack.sync.results import FileResult, Status, result_of
from kvpack.sync.stored import StoredPack

_GONE, _LEFT_OUT = "its source is gone", "its source is left out"


@dataclass(frozen=True)
class Orphan:
    pack: StoredPack
    file: Path
    cause: str
    is_ours: bool
    """Whether a build of this source put it where it stands, as far as the pack can tell."""
    is_certain: bool
    """False where the pack knows only its folder's name, which another folder may have too."""


def find_orphans(
    place: Place, packs: Iterable[StoredPack], jobs: Sequence[Job], selection: Selection, secret: Iterable[Path] = ()
) -> Iterator[Orphan]:
    """secret are the packs of documents that hold a key."""
    records, secret, rules = selection.records, set(map(located, secret)), Rules(place.root)
    wanted, output = {located(job.pack) for job in jobs}, real(place.output)
    # A record that cannot be read may be any of those that seem to be gone.
    broken = {job.file for job in jobs if isinstance(job.content, DocumentError)}
    read = {job.file for job in jobs if job.is_record} - broken
    names = {(job.file, job.name) for job in jobs}
    for pack in packs:
        path, source = located(pack.path), pack.header.source
        if path in wanted or not path.is_relative_to(output) or pack.header.conversation is not None:
            continue
        is_record = records if source.file is None else source.file.is_record
        expected = _source_of_place(place, path, source.name or "", is_record)
        if source.file is None:
            file, is_certain = expected, real(place.home) in (place.root, records_folder(place.root))
            is_ours = source.collection == collection_of(place.root)
        else:
            file, is_certain = pack.source, True
            is_ours = file == expected and is_record == records and source.collection is not None
        if file is None or not (is_ours or source.file):
            continue
        name = os.path.relpath(file, place.root)
        if path in secret or (is_ours and name != "." and not is_gone(file) and why_left_out(name, rules, selection)):
            yield Orphan(pack, file, _LEFT_OUT, is_ours, is_certain)
        elif is_gone(file) or (is_record and file in read and (file, source.name) not in names):
            yield Orphan(pack, file, _GONE, is_ours, is_certain)


def _source_of_place(place: Place, path: Path, name: str, is_record: bool) -> Path | None:
    """The file that a build of this source would have read, to put a pack of this name there."""
    relative = path.relative_to(real(place.home))
    if not is_record:
        return place.root / relative.with_suffix("") if storable(relative.as_posix()).endswith(name + SUFFIX) else None
    if path.name != record_file(name):
        return None
    if not place.root.is_dir():
        return place.root if relative.parent == Path() else None
    return place.root / relative.parent.with_suffix("") if relative.parent.suffix == ".packs" else None


def settle(
    orphans: Iterable[Orphan],
    results: Sequence[FileResult],
    digests: Mapping[Path, str],
    *,
    prune: bool,
    discard: bool,
    dry_run: bool,
) -> Iterator[FileResult]:
    """Name each orphan, and remove those that may go. results are the documents', and digests those of their texts."""
    done = {each.path: each for each in results if each.status != "failed"}
    copies = {sha256: done[path] for path, sha256 in digests.items() if path in done}
    for orphan in orphans:
        pack, source = orphan.pack, orphan.pack.header.source
        copy, name = copies.get(source.sha256), source.name or str(pack.path)
        status: Status
        if copy and copy.status != "unchanged" and orphan.cause == _GONE and orphan.is_ours and orphan.is_certain:
            status, reason = "pruned", f"its source is now {copy.name}"
        elif doubt := _doubt(orphan, may_lose_text=copy is None and not discard):
            status, reason = "orphaned", f"{orphan.cause}, and {doubt}"
        elif prune:
            status, reason = "pruned", orphan.cause
        else:
            status, reason = "orphaned", f"{orphan.cause}, and --prune{'' if digests else ' --discard'} removes it"
        result = result_of(name, pack.path, status, pack.header, notes=(reason,))
        try:
            if status == "pruned" and not dry_run:
                pack.guard.remove()
                Guard.begin(unfinished_path(pack.path)).remove()
        except PackError as error:
            result = FileResult(name, pack.path, "failed", error=str(error))
        yield result


def _doubt(orphan: Orphan, *, may_lose_text: bool) -> str | None:
    if not orphan.is_ours:
        return f"it came from {orphan.pack.source}, not from a build of this folder, so delete it yourself"
    if may_lose_text and orphan.pack.header.source.is_appended:
        return "it holds appended text, so delete it yourself, or use --prune --discard"
    if may_lose_text and not orphan.is_certain:
        return "it may come from another folder of this name, so delete it yourself, or use --prune --discard"
    return None
