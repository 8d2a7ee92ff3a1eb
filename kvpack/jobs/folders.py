"""Build a pack for each document of a folder, or for each record of a file."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kvpack.api.options import default_model, expected_questions, make_settings
from kvpack.errors import DocumentError, OptionError
from kvpack.format.container import SUFFIX, StrPath
from kvpack.format.destination import check_destination, make_folder, remove_old_drafts
from kvpack.jobs.files import destination
from kvpack.library.pruning import orphans
from kvpack.library.reading import STDIN, check_encoding, storable
from kvpack.library.sources import Job, Selection, collection_of, folder_jobs, record_jobs, records_folder
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.jobs.worker import Order


@dataclass(frozen=True)
class FileResult:
    name: str
    path: Path | None
    """The pack."""
    status: Literal["built", "unchanged", "failed", "ignored", "pruned", "planned"]
    """A dry run has "planned" for "built", with bytes and seconds estimated, and leaves what is "pruned"."""
    tokens: int = 0
    parts: int = 0
    bytes: int = 0
    seconds: float = 0.0
    fidelity: float | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()


def build_folder(
    source: StrPath,
    output: StrPath | None = None,
    *,
    records: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    prune: bool = False,
    dry_run: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    model: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    encoding: str | None = None,
    keep_text: bool = True,
    force: bool = False,
    progress: Progress = silent,
    on_result: Callable[[FileResult], None] = lambda result: None,
    **settings: Any,
) -> list[FileResult]:
    """Build the packs that are missing or out of date, with the settings of build. A bad file fails alone.

    The packs mirror the folder's tree in output, or stand beside their documents. With records, the source is JSON
    Lines, or a folder of such files. ray is the address of a Ray cluster, or "local".
    """
    checked = make_settings(**settings)
    check_encoding(encoding)
    if isinstance(include, str) or isinstance(exclude, str):
        raise OptionError('include and exclude are lists of patterns, such as ["*.pdf"].')
    if workers is not None and (ray is None or not isinstance(workers, int) or workers < 1):
        raise OptionError(f"workers is the number of Ray workers, 1 or more, and needs --ray; got {workers!r}.")
    source, is_folder = Path(source), os.path.isdir(source)
    if prune and not (is_folder or records):
        raise OptionError("Only a folder's or records' packs can be pruned. Leave --prune out.")
    root, jobs, others = _find_jobs(source, is_folder, output, Selection(include, exclude, records), encoding)
    if not dry_run:
        make_folder(root)
        check_destination(root / ".kvpack-trial")
        for folder in {job.pack.parent for job in jobs}:
            remove_old_drafts(folder)

    from kvpack.api.build import Recipe
    from kvpack.jobs.worker import Order

    recipe = Recipe(checked, expected_questions(settings.get("questions")), keep_text)
    loading = {"name": model or default_model(), "revision": revision, "adapter": adapter}
    order = Order(recipe, loading | {"device": device, "dtype": dtype}, encoding, force, dry_run)
    results = [FileResult(name, None, "ignored") for name in others]
    with closing(_run(jobs, order, None if dry_run else ray, workers, progress)) as outcomes:
        for result in outcomes:
            results.append(result)
            on_result(result)
    for name, path in orphans(source, root, jobs, records) if prune else ():
        results.append(_remove(name, path, dry_run))
        on_result(results[-1])
    return results


def _find_jobs(
    source: Path, is_folder: bool, output: StrPath | None, selection: Selection, encoding: str | None
) -> tuple[Path, list[Job], list[str]]:
    """The folder of the packs, the jobs, and the files that are passed over for their type."""
    if not is_folder and (selection.include or selection.exclude):
        raise OptionError(
            f"--include and --exclude choose among a folder's files, and {source} is none. Leave them out."
        )
    if str(source) != STDIN and not os.path.exists(source):
        raise DocumentError(f"Cannot read {source}: No such file or directory. Check the path.")
    others: list[str] = []
    if is_folder:
        root = Path(output or source)
        jobs, others = folder_jobs(source, root, selection, encoding)
    elif selection.records:
        root = Path(output or records_folder(source))
        jobs = list(record_jobs(source, root, collection_of(source), encoding))
    else:
        pack = destination(source.with_name(source.name + SUFFIX), output)
        root, jobs = pack.parent, [Job(storable(source.name), pack, collection_of(source), 1, source)]
    if not jobs:
        raise DocumentError(f"{source} has no document to build. Check the folder, or name file types with --include.")
    return root, jobs, others


def _run(
    jobs: list[Job], order: "Order", ray: str | None, workers: int | None, progress: Progress
) -> Generator[FileResult, None, None]:
    from kvpack.jobs.cluster import run_on_ray
    from kvpack.jobs.worker import Worker

    stage = f"{'Checking' if order.dry_run else 'Building'} {len(jobs):,} document{'s' * (len(jobs) != 1)}"
    done, total = 0, sum(job.size + 1 for job in jobs)

    def run_here() -> Generator[tuple[Job, FileResult], None, None]:
        worker = Worker(order, progress)
        for job in jobs:
            progress(stage, done, total)
            yield job, worker.run(job, partial(report, job))

    def report(job: Job, share: float) -> None:
        progress(stage, done + int(share * job.size), total)

    with closing(run_here() if ray is None else run_on_ray(jobs, order, ray, workers, progress)) as outcomes:
        for job, result in outcomes:
            done += job.size + 1
            progress(stage, done, total)
            yield result


def _remove(name: str, path: Path, dry_run: bool) -> FileResult:
    try:
        size = path.stat().st_size
        if not dry_run:
            path.unlink()
    except OSError as error:
        return FileResult(name, path, "failed", error=f"Cannot remove {path}: {error.strerror}. Check its folder.")
    return FileResult(name, path, "pruned", bytes=size)
