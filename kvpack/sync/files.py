"""From a document's file to a pack's file."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from kvpack.checks import given
from kvpack.documents.sources import Job, collection_of, destination, names_folder
from kvpack.engines.models import ModelSpec, Quantize
from kvpack.errors import PackError
from kvpack.format.container import SUFFIX, StrPath, find_packs, read_header, settled_stamp
from kvpack.format.destination import check_destination, make_folder, remove_old_drafts
from kvpack.format.guard import Guard, taking_turns
from kvpack.format.header import FORMAT_VERSION, require_document
from kvpack.format.provenance import located, real, source_path
from kvpack.format.readers import EVERYONE, Readers
from kvpack.format.text import read_texts
from kvpack.progress import Progress, silent
from kvpack.readers.reading import STDIN, is_pack, read_document, storable
from kvpack.sync.places import enclosing_home, find_place
from kvpack.sync.stored import survey
from kvpack.sync.updating import Request, Update

if TYPE_CHECKING:
    from kvpack.packs.pack import Pack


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
    confirm: Callable[[str], bool] = lambda change: True,
    **settings: Any,
) -> BuildResult:
    """Read a document ("-" is standard input), load the model, build the pack and save it.

    The pack goes beside the document, unless output names a file or a folder. The settings are those of build, such as
    ratio, bits and system. In a folder of packs, those that are not given are the folder's, and so is the model.

    force fits again what has not changed. discard lets go of text that may have no other copy.

    Given a pack, this rebuilds it from its own text and in its place, with its model and settings where none are given.
    One of an older format is only upgraded, which needs no model, unless anything else is given.
    """
    notes: list[str] = []
    request = Request(
        loading=ModelSpec(model, revision, adapter, device, dtype, quantize),
        settings=given(**settings),
        force=force,
        discard=discard,
        reset=reset,
        early=early,
        progress=progress,
        on_note=notes.append,
        confirm=confirm,
    )
    if is_pack(document):
        require_document(header := read_header(document), document)
        is_plain = request.loading == ModelSpec(None, None, None, device, "auto") and not (
            request.settings or force or reset
        )
        if header.format < FORMAT_VERSION and output is None and is_plain:
            return _upgraded(Path(document))
        job, neighbours = _rebuild_job(Path(document), output, request), [Path(document)]
    else:
        job, neighbours = file_job(document, output)
        job = dataclasses.replace(job, content=job.read(encoding))  # Standard input can be read only once.
        if job.collection is not None:  # It may be the first document of a new subfolder.
            make_folder(job.pack.parent, job.folder)
    replaced = check_destination(job.pack, force=discard or (force and job.is_pack_named), option="--discard")
    with Update(request, [job], neighbours, root=None, encoding=encoding) as update:
        (result,) = update.run()
    if result.status == "reused":
        notes.append("A stored pack had the same text, model and settings, so its slots were reused.")

    from kvpack.packs.pack import load

    return BuildResult(load(job.pack), job.pack, replaced, result.seconds, (*result.notes, *notes), result.kept_parts)


def _upgraded(path: Path) -> BuildResult:
    """Only the format's number changes, so this needs neither the text nor the model."""
    from kvpack.format.file import open_contents
    from kvpack.format.writing import write_contents
    from kvpack.packs.pack import load

    start, guard, old = time.perf_counter(), Guard.begin(path), open_contents(path)
    header = msgspec.structs.replace(old.header, format=FORMAT_VERSION)
    # Format 3 holds slots of 8 bits or fewer in memory in another rounding, which would change the answers.
    if is_alike := header.settings.bits >= 16:
        guard.write(partial(write_contents, dataclasses.replace(old, header=header)), EVERYONE)
        note = f"Upgraded from format {old.header.format} to {FORMAT_VERSION}, with every number as it was."
    else:
        note = f"It stays in format {old.header.format}, since an upgrade would round its slots anew."
    notes = (f"{note} --force fits it anew.",)
    return BuildResult(load(path), path, is_alike, time.perf_counter() - start, notes, len(header.parts))


def file_job(document: StrPath, output: StrPath | None) -> tuple[Job, list[Path]]:
    """The job for one file, and the packs of the folder that it joins."""
    is_stdin = document == STDIN
    source = Path("stdin" if is_stdin else document)
    pack = destination(source.parent / (source.name + SUFFIX), output)
    if not is_stdin and real(pack) == real(source):
        raise PackError(f"{pack} is the document itself. Choose another name for the pack.")
    file, is_named = None if is_stdin else located(source), output is not None and not names_folder(output)
    stamp = settled_stamp(file) if file else None
    job = Job(storable(source.name), pack, document, file, is_pack_named=is_named, stamp=stamp)

    place = find_place(source.parent, pack.parent)
    if file and place.selections and (not is_named or located(pack) == located(place.output / (source.name + SUFFIX))):
        name = storable((place.subfolder / source.name).as_posix())
        job = dataclasses.replace(job, name=name, pack=place.output / pack.name, collection=collection_of(place.root))
    if (home := enclosing_home(job.pack.parent)) is not None:
        return job, list(find_packs(home))
    # Packs that only happen to stand beside the document are no folder of packs.
    beside = survey(find_packs(pack.parent, recursive=False)).values()
    is_chosen = output is not None and not is_named
    return job, [each.path for each in beside if is_chosen or each.header.source.collection is not None]


def _rebuild_job(path: Path, output: StrPath | None, request: Request) -> Job:
    header, document, target = read_header(path), read_document(path), destination(path, output)
    if real(target) == real(path) and request.settings.get("keep_text") is False and not request.discard:
        raise PackError(f"This would remove the text from {path} for good. Name another pack, or use --discard.")
    is_named = real(target) == real(path) or not names_folder(output or "")
    name, file = document.name or storable(path.name), source_path(path, header)
    source = header.source
    return Job(name, target, document, file, source.collection, is_pack_named=is_named, rebuilds=source, read_from=path)


def append_file(
    pack: StrPath,
    document: StrPath,
    *,
    model: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    quantize: Quantize = None,
    encoding: str | None = None,
    progress: Progress = silent,
) -> BuildResult:
    """Add a document's text ("-" is standard input) to a pack, and replace the pack's file, whole or not at all."""
    path = Path(pack)
    require_document(read_texts(path)[0], path)
    addition = read_document(document, encoding=encoding)
    check_destination(path)
    remove_old_drafts(path.parent)

    from kvpack.compact.appending import append_document
    from kvpack.format.writing import write_contents
    from kvpack.packs.pack import load

    loaded = load(path).load_model(
        model, revision=revision, adapter=adapter, device=device, dtype=dtype, quantize=quantize, progress=progress
    )
    with taking_turns(path, progress) as guard:
        start, old = time.perf_counter(), load(path)
        require_document(old.header, path)
        old.parts[0].pack.require_text()
        new = append_document(
            old.parts[0].pack.contents, *loaded, addition, spool_folder=path.parent, progress=progress
        )
        guard.write(partial(write_contents, new), EVERYONE if document == STDIN else Readers.of(Path(document), path))
        notes, settings = addition.notes, old.header.settings
        if settings.max_size is not None or settings.min_fidelity is not None:
            notes += (f"The pack keeps its ratio, {settings.ratio:g}, and no longer the size or fidelity behind it.",)
        return BuildResult(load(path), path, True, time.perf_counter() - start, notes)
