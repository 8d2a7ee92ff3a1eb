"""The commands for one pack's file: build it, append to it, compare it with its source, or cut it loose from that."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import msgspec

from kvpack.documents.following import Follower, Freshness, edit_ledger
from kvpack.engines.models import Loading, ModelSpec
from kvpack.errors import KvpackError, PackError
from kvpack.format.document import read_texts
from kvpack.format.files import (
    SUFFIX,
    StrPath,
    find_packs,
    is_gone,
    located,
    read_header,
    real_path,
    settled_stamp,
    source_path,
)
from kvpack.format.guard import (
    EVERYONE,
    ConflictError,
    Permissions,
    append_lock,
    check_destination,
    make_folder,
    remove_old_drafts,
)
from kvpack.format.header import FORMAT_VERSION, require_document
from kvpack.progress import Progress, silent
from kvpack.readers.reading import STDIN, is_pack, read_document, storable
from kvpack.sync.jobs import Job, collection_of, destination, names_folder
from kvpack.sync.places import enclosing_home, find_place
from kvpack.sync.stored import StoredPack, survey
from kvpack.sync.tasks import FileResult, Task
from kvpack.sync.update import Update, UpdateOptions, split_options

if TYPE_CHECKING:
    from kvpack.ask.pack import Pack


@dataclass(frozen=True)
class BuildResult:
    pack: "Pack"
    path: Path
    replaced: bool
    seconds: float
    """The time to build and save, without loading the model."""
    notes: tuple[str, ...]
    """What the user should know about how the document was read."""
    kept_parts: int = 0
    """How many parts needed no fit, after an edit or a build that was cut off."""


def build_file(
    document: StrPath,
    output: StrPath | None = None,
    *,
    model: str | None = None,
    encoding: str | None = None,
    force: bool = False,
    discard: bool = False,
    reset: bool = False,
    early: bool = True,
    progress: Progress = silent,
    confirm: Callable[[str], bool] = lambda change: True,
    **options: Unpack[UpdateOptions],
) -> BuildResult:
    """Read a document ("-" is standard input), load the model, build the pack and save it.

    The pack goes beside the document, unless output names a file or a folder. The options are those of load_model and
    of build, such as dtype and ratio. In a folder of packs, the model and the settings default to the folder's.

    force fits again what has not changed. discard lets go of text that may have no other copy.

    Given a pack, this rebuilds it from its own text and in its place, with its model and settings where none are given.
    One of an older format is only upgraded, which needs no model, unless anything else is given.
    """
    spec, given = split_options(model, options)
    if is_pack(document):
        require_document((old := StoredPack.at(Path(document))).header, document)
        asks_for_more = output is not None or spec != ModelSpec(device=spec.device) or given or force or reset
        if old.header.format < FORMAT_VERSION and not asks_for_more:
            return _upgrade(old)
        job = _rebuild_job(old, output, drops_text=given.get("keep_text") is False and not discard)
        neighbours = [old.path]
    else:
        job, neighbours = file_job(document, output)
        job = replace(job, content=job.read(encoding))  # Standard input can be read only once.
        if job.collection is not None:  # The file may be the first document of a new subfolder.
            make_folder(job.pack.parent, job.folder)
    replaced = check_destination(job.pack, force=discard or (force and job.is_pack_named), option="--discard")

    update = Update(
        jobs=[job],
        neighbours=neighbours,
        root=None,
        spec=spec,
        options=given,
        encoding=encoding,
        force=force,
        discard=discard,
        reset=reset,
        early=early,
        progress=progress,
        confirm=confirm,
    )
    task, notes = update.task_for(job), list[str]()
    if update.packs:  # Otherwise the weights can wait until the worker has seen that the document fits.
        update.accept_model(update.worker.start(update.usual_settings))
    with update.writing():
        result = _reuse(update, task) or update.worker.run(task, progress)
        if isinstance(result, KvpackError):
            raise result
        update.finish(job, result)
        update.store_moved_model(notes.append)
    if result.status == "reused":
        notes.append("A stored pack had the same text, model and settings, so its slots were reused.")
    return BuildResult(_load(job.pack), job.pack, replaced, result.seconds, (*result.notes, *notes), result.kept_parts)


def _reuse(update: Update, task: Task) -> FileResult | None:
    """Someone who names one file wants it fitted. Stored slots serve only for new labels, or a model that has moved."""
    donor = update.donor_for(task)
    if donor is None or update.spec.dtype not in ("auto", donor.header.model.dtype):
        return None
    if update.change(task, donor) != "labels" and not donor.model_has_moved:
        return None
    try:
        return update.reuse(task, donor)
    except ConflictError:
        raise
    except KvpackError:  # The donor is damaged.
        return None


def _load(path: Path) -> "Pack":
    from kvpack.ask.pack import load  # A command that only shows a mistake needs no NumPy.

    return load(path)


def _upgrade(old: StoredPack) -> BuildResult:
    """Only the format's number changes, so this needs neither the text nor the model."""
    start, header = time.perf_counter(), old.header
    # Format 3 rounds slots of 8 bits or fewer in another way when it loads them, which would change the answers.
    if is_upgraded := header.settings.bits >= 16:
        old.edit_header(format=FORMAT_VERSION)
        note = f"Upgraded from format {header.format} to {FORMAT_VERSION}, with every number as it was."
    else:
        note = f"It stays in format {header.format}, since an upgrade would round its slots anew."
    notes = (f"{note} --force fits it anew.",)
    return BuildResult(_load(old.path), old.path, is_upgraded, time.perf_counter() - start, notes, len(header.parts))


def file_job(document: StrPath, output: StrPath | None) -> tuple[Job, list[Path]]:
    """The job for one file, and the packs of the folder that it joins."""
    is_stdin = document == STDIN
    source = Path("stdin" if is_stdin else document)
    pack = destination(source.parent / (source.name + SUFFIX), output)
    if not is_stdin and real_path(pack) == real_path(source):
        raise PackError(f"{pack} is the document itself. Choose another name for the pack.")
    file, is_named = None if is_stdin else located(source), output is not None and not names_folder(output)
    stamp = settled_stamp(file) if file else None
    job = Job(storable(source.name), pack, document, file, is_pack_named=is_named, stamp=stamp)

    # If the file belongs to a folder that was built into this output, its pack goes where that build would put it.
    place = find_place(source.parent, pack.parent)
    if file and place.selections and (not is_named or located(pack) == located(place.output / (source.name + SUFFIX))):
        name = storable((place.subfolder / source.name).as_posix())
        job = replace(job, name=name, pack=place.output / pack.name, collection=collection_of(place.root))
    if (home := enclosing_home(job.pack.parent)) is not None:
        return job, list(find_packs(home))
    # Packs that only happen to stand beside the document are no folder of packs.
    beside = survey(find_packs(pack.parent, recursive=False)).values()
    is_chosen = output is not None and not is_named
    return job, [each.path for each in beside if is_chosen or each.header.source.collection is not None]


def _rebuild_job(old: StoredPack, output: StrPath | None, *, drops_text: bool) -> Job:
    """The job that builds a pack again from the text that it holds."""
    path, source = old.path, old.header.source
    document, target = read_document(path), destination(path, output)
    is_in_place = real_path(target) == real_path(path)
    if is_in_place and drops_text:
        raise PackError(f"This would remove the text from {path} for good. Name another pack, or use --discard.")
    name, is_named = document.name or storable(path.name), is_in_place or not names_folder(output or "")
    return Job(
        name, target, document, old.source, source.collection, is_pack_named=is_named, rebuilds=source, read_from=path
    )


def append_file(
    pack: StrPath,
    document: StrPath,
    *,
    model: str | None = None,
    encoding: str | None = None,
    progress: Progress = silent,
    **loading: Unpack[Loading],
) -> BuildResult:
    """Add a document's text ("-" is standard input) to a pack, and replace the pack's file, whole or not at all."""
    path = Path(pack)
    require_document(read_texts(path)[0], path)
    addition = read_document(document, encoding=encoding)
    check_destination(path)
    remove_old_drafts(path.parent)

    from kvpack.ask.parts import require_text
    from kvpack.compact.appending import append_document
    from kvpack.format.contents import write_contents

    loaded = _load(path).load_model(model, progress=progress, **loading)
    with append_lock(path, progress) as guard:
        start, old = time.perf_counter(), _load(path)
        require_document(old.header, path)
        require_text(old.header, path)
        new = append_document(old._contents, *loaded, addition, spool_folder=path.parent, progress=progress)
        guard.write(
            partial(write_contents, new), EVERYONE if document == STDIN else Permissions.of(Path(document), path)
        )
        notes, settings = addition.notes, old.header.settings
        if settings.max_size is not None or settings.min_fidelity is not None:
            notes += (f"The pack keeps its ratio, {settings.ratio:g}, and no longer the size or fidelity behind it.",)
        return BuildResult(_load(path), path, True, time.perf_counter() - start, notes)


def check_sources(packs: Iterable[StrPath]) -> dict[Path, Freshness]:
    """Read each pack's source again, and compare. Text that was appended to a pack does not count as a change.

    A source that is empty or cannot be read has "changed". It is "unchecked" where no build by this user has noted the
    source, which is then not opened, and "unknown" where the pack has no source or cannot be read.
    """
    follower = Follower()

    def check(pack: Path) -> Freshness:
        try:
            header = read_header(pack)
            freshness = follower.status(follower.link(str(pack)), header, rereads=True).freshness
        except KvpackError:
            return "unknown"
        if freshness != "unknown" or header.source.file is None or (file := source_path(pack, header)) is None:
            return freshness
        return "gone" if is_gone(file) else "unchecked"

    return {pack: check(pack) for pack in map(Path, packs)}


def keep(pack: StrPath) -> None:
    """Let a pack stand on its own. It stays in its library whatever becomes of its source, and is never pruned."""
    stored = StoredPack.at(Path(pack))
    require_document(stored.header, pack)
    source = msgspec.structs.replace(stored.header.source, file=None, collection=None)
    if source != stored.header.source:
        stored.edit_header(source=source)
    edit_ledger(real_path(stored.path.parent), {stored.path.name: None})
