"""Build a pack for each document of a folder, or for each record of a file, and deal with the packs left over."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from kvpack.documents.selection import SECRET, IgnoreRules, SecretError, Selection, why_left_out
from kvpack.errors import DocumentError, KvpackError, OptionError, PackError, some_of
from kvpack.format.files import SUFFIX, StrPath, find_packs, is_gone, located, real_path
from kvpack.format.guard import ConflictError, Guard, check_destination, make_folder, unfinished_path
from kvpack.progress import PARTS_STAGE, Progress, silent
from kvpack.readers.reading import STDIN, storable
from kvpack.readers.text import check_encoding
from kvpack.sync.files import file_job
from kvpack.sync.jobs import Job, collection_of, folder_jobs, record_file, record_jobs, records_folder
from kvpack.sync.places import Place, enclosing_home, find_place
from kvpack.sync.stored import StoredPack
from kvpack.sync.tasks import FileResult, Status, Task, result_of
from kvpack.sync.update import Update, UpdateOptions, split_options

if TYPE_CHECKING:
    from kvpack.format.contents import Contents
    from kvpack.sync.cluster import Cluster
    from kvpack.sync.worker import Worker

_GONE, _LEFT_OUT = "its source is gone", "its source is left out"
_Report = Callable[[Job, FileResult | KvpackError], None]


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
    encoding: str | None = None,
    force: bool = False,
    discard: bool = False,
    reset: bool = False,
    early: bool = True,
    progress: Progress = silent,
    on_result: Callable[[FileResult], None] = lambda result: None,
    on_note: Callable[[str], None] = lambda note: None,
    confirm: Callable[[str], bool] = lambda change: True,
    **options: Unpack[UpdateOptions],
) -> list[FileResult]:
    """Build the packs that are missing or out of date, with the options of build_file. A bad file fails alone.

    The packs mirror the folder's tree in output, or stand beside their documents. The model, settings and patterns
    that are not given stay as the packs have them; reset takes the default settings and patterns instead. confirm
    is told of a change of model, and can decline it.

    With early, each new document's pack is first saved with its text alone, so that it can be asked at once.

    With records, the source is JSON Lines, or a folder of such files. ray is the address of a Ray cluster, or "local".
    """
    spec, given = split_options(model, options)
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
    else:  # One file, for a dry run or for Ray.
        job, neighbours = file_job(STDIN if str(source) == STDIN else source, output)
        place, selection, jobs, ignored = Place(located(source), job.pack.parent), chosen, [job], []
    if not (jobs or (is_many and neighbours)):
        passed_over = f" Passed over: {some_of(f'{name} ({reason})' for name, reason in ignored)}." if ignored else ""
        raise DocumentError(
            f"{source} has no document to build.{passed_over} Check the folder, or name more files with --also."
        )
    is_mirrored = is_many and str(source) != STDIN
    if not dry_run:
        make_folder(place.home.parent)
        make_folder(place.output, source if is_mirrored else None)
        check_destination(place.output / ".kvpack-trial")

    update = Update(
        jobs=jobs,
        neighbours=neighbours,
        root=place.root,
        spec=spec,
        options=given,
        encoding=selection.encoding,
        force=force,
        discard=discard,
        reset=reset,
        early=early,
        progress=progress,
        confirm=confirm,
        dry_run=dry_run,
    )
    results = [FileResult(name, None, "ignored", notes=(reason,)) for name, reason in ignored]
    secret: set[Path] = set()  # The packs of the documents that turn out to hold a private key.

    def report(job: Job, outcome: FileResult | KvpackError) -> None:
        if isinstance(outcome, SecretError):
            secret.add(job.pack)
            outcome = FileResult(job.name, None, "ignored", notes=(SECRET,))
        elif isinstance(outcome, KvpackError):
            outcome = FileResult(job.name, job.pack, "failed", error=str(outcome))
        else:
            update.finish(job, outcome)
        results.append(outcome)
        on_result(outcome)

    with _runner(update, ray, workers) as runner:
        update.accept_model(runner.start(update.usual_settings))
        if is_mirrored and not dry_run:
            if jobs or place.selections:
                place.remember(to_remember)
            review_ledgers(update, place, selection, find_orphans(update, place, selection, set()))
        with update.writing():
            # Slots are reused before any document is fitted, since a fit may overwrite the pack that has them.
            unfitted = _reuse_all(update, report)
            if ray is not None:  # The largest go first, so that no worker is left alone with one at the end.
                unfitted.sort(key=lambda job: -job.size)
            _fit_all(update, runner, unfitted, report)
            update.store_moved_model(on_note)
            if is_many:
                # A folder that is empty may only be a disk that is not mounted.
                removes, orphans = prune and (bool(jobs) or discard), find_orphans(update, place, selection, secret)
                for result in settle_orphans(update, orphans, results, removes):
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


def _runner(update: Update, ray: str | None, num_workers: int | None) -> "AbstractContextManager[Worker | Cluster]":
    if ray is None or update.dry_run or not update.jobs:
        return nullcontext(update.worker)
    from kvpack.sync.cluster import Cluster  # This imports torch.

    return Cluster(update.model_to_load, ray, num_workers, list(update.guards), update.progress)


def _reuse_all(update: Update, report: _Report) -> list[Job]:
    """Report each job that needs no fit, and return the others. Only one document is in memory at a time."""
    unfitted, donors = list[Job](), dict[Job, StoredPack]()
    for number, job in enumerate(update.jobs):
        update.progress("Looking for changes", number, len(update.jobs))
        try:
            donor = update.donor_for(task := update.task_for(job))
        except KvpackError as error:
            report(job, error)
            continue
        if donor is None:
            unfitted.append(job)
            _save_text_early(update, job, task)
        elif update.change(task, donor) == "nothing":
            report(job, update.reuse(task, donor))
        else:
            donors[job] = donor
    update.progress("Looking for changes", len(update.jobs), len(update.jobs))

    # Where files took each other's names, a pack that another job needs is opened before it is overwritten.
    needed_by, opened = {located(pack.path): job for job, pack in donors.items()}, dict[Path, "Contents"]()
    for job in donors:
        outcome: FileResult | KvpackError | None = None
        try:
            if needed_by.get(target := located(job.pack), job) is not job:
                opened[target] = update.packs[target].open()
            if donor := update.donor_for(task := update.task_for(job)):
                outcome = update.reuse(task, donor, opened.get(located(donor.path)))
        except ConflictError as error:
            outcome = error
        except KvpackError:
            pass
        if outcome is None:  # The donor is damaged, or the document has just changed.
            unfitted.append(job)
        else:
            report(job, outcome)
        opened.pop(located(donors[job].path), None)
    return unfitted


def _save_text_early(update: Update, job: Job, task: Task) -> None:
    """Let a new document be searched and asked while it waits for its fit."""
    if update.model is not None and task.is_early and task.guard.seen is None and not update.dry_run:
        with suppress(KvpackError):  # The fit will meet the same fault, and report it.
            update.guards[job.pack] = update.worker.save_text(task, update.model)
            update.ledgers.note(job)


def _fit_all(update: Update, runner: "Worker | Cluster", jobs: list[Job], report: _Report) -> None:
    """Fit these jobs' documents. They are one stage of progress, which counts their sizes."""
    stage = f"{'Checking' if update.dry_run else 'Building'} {len(jobs):,} document{'s' if jobs[1:] else ''}"
    by_pack, done, total = {job.pack: job for job in jobs}, 0, sum(job.size + 1 for job in jobs)

    def tasks() -> Iterator[Task]:
        for job in jobs:
            try:
                yield update.task_for(job)
            except KvpackError as error:
                report(job, error)

    def progress_of(task: Task) -> Progress:
        def report_parts(name: str, num_done: int, num_parts: int) -> None:
            if name == PARTS_STAGE and num_parts:
                update.progress(stage, done + (by_pack[task.path].size + 1) * num_done // num_parts, total)

        update.progress(stage, done, total)
        return report_parts

    for task, outcome in runner.run_all(tasks(), progress_of) if jobs else ():
        done += by_pack[task.path].size + 1
        update.progress(stage, done, total)
        report(by_pack[task.path], outcome)


@dataclass(frozen=True)
class _Orphan:
    """A pack whose source is gone or left out. It may be the last copy of its text, so any doubt spares it."""

    pack: StoredPack
    file: Path
    cause: str
    is_ours: bool
    """Whether a build of this source put it where it stands, as far as the pack can tell."""
    is_certain: bool
    """False where the pack knows only its folder's name, which another folder may have too."""


def find_orphans(update: Update, place: Place, selection: Selection, secret: set[Path]) -> Iterator[_Orphan]:
    """secret has the packs of the documents that hold a private key."""
    jobs = [job for job in update.jobs if job.pack not in secret]
    records, secret, rules = selection.records, set(map(located, secret)), IgnoreRules(place.root)
    wanted, output = {located(job.pack) for job in jobs}, real_path(place.output)
    # A record that cannot be read may be any of those that seem to be gone.
    broken = {job.file for job in jobs if isinstance(job.content, DocumentError)}
    read = {job.file for job in jobs if job.is_record} - broken
    names = {(job.file, job.name) for job in jobs}
    for path, pack in update.packs.items():
        source = pack.header.source
        if path in wanted or not path.is_relative_to(output) or pack.header.conversation is not None:
            continue
        is_record = records if source.file is None else source.file.is_record
        expected = _source_of_place(place, path, source.name or "", is_record)
        if source.file is None:
            file, is_certain = expected, real_path(place.home) in (place.root, records_folder(place.root))
            is_ours = source.collection == collection_of(place.root)
        else:
            file, is_certain = pack.source, True
            is_ours = file == expected and is_record == records and source.collection is not None
        if file is None or not (is_ours or source.file):
            continue
        name = os.path.relpath(file, place.root)
        if path in secret or (is_ours and name != "." and not is_gone(file) and why_left_out(name, rules, selection)):
            yield _Orphan(pack, file, _LEFT_OUT, is_ours, is_certain)
        elif is_gone(file) or (is_record and file in read and (file, source.name) not in names):
            yield _Orphan(pack, file, _GONE, is_ours, is_certain)


def review_ledgers(update: Update, place: Place, selection: Selection, orphans: Iterable[_Orphan]) -> None:
    own = {located(each.pack.path): each.file for each in orphans if each.is_ours and each.is_certain}
    update.ledgers.review(real_path(place.output), selection, own)


def _source_of_place(place: Place, path: Path, name: str, is_record: bool) -> Path | None:
    """The file that a build of this source would have read, to put a pack of this name there."""
    relative = path.relative_to(real_path(place.home))
    if not is_record:
        return place.root / relative.with_suffix("") if storable(relative.as_posix()).endswith(name + SUFFIX) else None
    if path.name != record_file(name):
        return None
    if not place.root.is_dir():
        return place.root if relative.parent == Path() else None
    return place.root / relative.parent.with_suffix("") if relative.parent.suffix == ".packs" else None


def settle_orphans(
    update: Update, orphans: Iterable[_Orphan], results: Sequence[FileResult], prune: bool
) -> Iterator[FileResult]:
    """Name each orphan, and remove those that may go. results are those of the documents."""
    done = {each.path: each for each in results if each.status != "failed"}
    copies = {sha256: done[path] for path, sha256 in update.digests.items() if path in done}
    remedy = "--prune" if update.digests else "--prune --discard"
    for orphan in orphans:
        pack, source = orphan.pack, orphan.pack.header.source
        copy, name = copies.get(source.sha256), source.name or str(pack.path)
        status: Status
        if copy and copy.status != "unchanged" and orphan.cause == _GONE and orphan.is_ours and orphan.is_certain:
            status, reason = "pruned", f"its source is now {copy.name}"
        elif doubt := _doubt(orphan, may_lose_text=copy is None and not update.discard):
            status, reason = "orphaned", f"{orphan.cause}, and {doubt}"
        elif prune:
            status, reason = "pruned", orphan.cause
        else:
            status, reason = "orphaned", f"{orphan.cause}, and {remedy} removes it"
        result = result_of(name, pack.path, status, pack.header, notes=(reason,))
        try:
            if status == "pruned" and not update.dry_run:
                pack.guard.remove()
                Guard.begin(unfinished_path(pack.path)).remove()
        except PackError as error:
            result = FileResult(name, pack.path, "failed", error=str(error))
        yield result


def _doubt(orphan: _Orphan, *, may_lose_text: bool) -> str | None:
    if not orphan.is_ours:
        return f"it came from {orphan.pack.source}, not from a build of this folder, so delete it yourself"
    if may_lose_text and orphan.pack.header.source.is_appended:
        return "it holds appended text, so delete it yourself, or use --prune --discard"
    if may_lose_text and not orphan.is_certain:
        return "it may come from another folder of this name, so delete it yourself, or use --prune --discard"
    return None
