"""Build a pack for each document of a folder, or for each record of a file."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from kvpack.checks import given
from kvpack.documents.selection import Selection
from kvpack.documents.sources import Job, collection_of, folder_jobs, record_jobs, records_folder
from kvpack.engines.models import ModelSpec, Quantize
from kvpack.errors import DocumentError, OptionError, some_of
from kvpack.format.container import StrPath, find_packs
from kvpack.format.destination import check_destination, make_folder
from kvpack.format.provenance import located, real
from kvpack.progress import Progress, silent
from kvpack.readers.reading import STDIN
from kvpack.readers.text import check_encoding
from kvpack.sync.files import file_job
from kvpack.sync.orphans import find_orphans, settle
from kvpack.sync.places import Place, enclosing_home, find_place
from kvpack.sync.results import FileResult
from kvpack.sync.updating import Request, Update


def build_folder(
    source: StrPath,
    output: StrPath | None = None,
    *,
    records: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    also: Sequence[str] = (),
    prune: bool = False,
    dry_run: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    model: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    quantize: Quantize = None,
    encoding: str | None = None,
    force: bool = False,
    discard: bool = False,
    reset: bool = False,
    early: bool = True,
    progress: Progress = silent,
    on_result: Callable[[FileResult], None] = lambda result: None,
    on_note: Callable[[str], None] = lambda note: None,
    confirm: Callable[[str], bool] = lambda change: True,
    **settings: Any,
) -> list[FileResult]:
    """Build the packs that are missing or out of date, with the settings of build. A bad file fails alone.

    The packs mirror the folder's tree in output, or stand beside their documents. The model, settings and patterns
    that are not given stay as the packs have them; reset takes the default settings and patterns instead. confirm
    is told of a change of model, and can decline it.

    force fits again what has not changed. discard lets go of text that may have no other copy.

    With early, each new document's pack is first saved with its text alone, so that it can be asked at once.

    With records, the source is JSON Lines, or a folder of such files. ray is the address of a Ray cluster, or "local".
    """
    request = Request(
        loading=ModelSpec(model, revision, adapter, device, dtype, quantize),
        settings=given(**settings),
        force=force,
        discard=discard,
        reset=reset,
        early=early,
        progress=progress,
        on_note=on_note,
        confirm=confirm,
        dry_run=dry_run,
        ray=ray,
        workers=workers,
    )
    check_encoding(encoding)
    if any(isinstance(patterns, str) for patterns in (include, exclude, also)):
        raise OptionError('include, exclude and also are lists of patterns, such as ["*.pdf"].')
    if workers is not None and (ray is None or not isinstance(workers, int) or workers < 1):
        raise OptionError(f"workers is the number of Ray workers, 1 or more, and needs --ray; got {workers!r}.")
    source = Path(source)
    chosen = Selection(include=(*include,), exclude=(*exclude,), also=(*also,), records=records, encoding=encoding)
    _check_source(source, chosen, prune)

    is_many = records or source.is_dir()
    if is_many:
        place = find_place(source, Path(output or (source if source.is_dir() else records_folder(source))))
        selection, to_remember = place.selection(chosen, reset=reset)
        jobs, ignored = _find_jobs(source, place, selection, chosen)
        neighbours = list(find_packs(place.home)) or list(find_packs(enclosing_home(place.home) or place.home))
    else:
        job, neighbours = file_job(STDIN if str(source) == STDIN else source, output)
        place, selection, jobs, ignored = Place(located(source), job.pack.parent), chosen, [job], []
    if not (jobs or (is_many and neighbours)):
        passed_over = f" Passed over: {some_of(f'{name} ({reason})' for name, reason in ignored)}." if ignored else ""
        raise DocumentError(
            f"{source} has no document to build.{passed_over} Check the folder, or name more files with --also."
        )
    if not dry_run:
        make_folder(place.home.parent)
        make_folder(place.output, source if is_many and str(source) != STDIN else None)
        check_destination(place.output / ".kvpack-trial")

    def start() -> None:
        if is_many and str(source) != STDIN:
            if jobs or place.selections:
                place.remember(to_remember)
            orphans = find_orphans(place, update.packs.values(), jobs, selection)
            own = {located(each.pack.path): each.file for each in orphans if each.is_ours and each.is_certain}
            update.recorder.review(real(place.output), selection, own)

    def settle_orphans() -> Iterator[FileResult]:
        documents = [job for job in jobs if job.pack not in update.secret]
        orphans = find_orphans(place, update.packs.values(), documents, selection, update.secret) if is_many else ()
        # A folder that is empty may only be a disk that is not mounted.
        removes = prune and (bool(jobs) or discard)
        yield from settle(orphans, results, update.digests, prune=removes, discard=discard, dry_run=dry_run)

    results = [FileResult(name, None, "ignored", notes=(reason,)) for name, reason in ignored]
    update = Update(request, jobs, neighbours, root=place.root, encoding=selection.encoding)
    with update, closing(update.run(start)) as outcomes:
        for result in chain(outcomes, settle_orphans()):
            results.append(result)
            on_result(result)
    order = {(job.name, job.pack): number for number, job in enumerate(jobs)}
    return sorted(results, key=lambda each: -1 if each.path is None else order.get((each.name, each.path), len(jobs)))


def _check_source(source: Path, chosen: Selection, prune: bool) -> None:
    is_folder = os.path.isdir(source)
    if prune and not (is_folder or chosen.records):
        raise OptionError("Only a folder's or records' packs can be pruned. Leave --prune out.")
    if not is_folder and (chosen.include or chosen.exclude or chosen.also):
        raise OptionError(f"Patterns choose among a folder's files, and {source} is none. Leave them out.")
    if str(source) != STDIN and not os.path.exists(source):
        raise DocumentError(f"Cannot read {source}: No such file or directory. Check the path.")


def _find_jobs(
    source: Path, place: Place, selection: Selection, chosen: Selection
) -> tuple[list[Job], list[tuple[str, str]]]:
    if source.is_dir():
        return folder_jobs(source, place.root, place.output, selection, chosen)
    return list(record_jobs(source, place.home, collection_of(source), selection.encoding)), []
