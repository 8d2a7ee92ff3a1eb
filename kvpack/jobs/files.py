"""From a document's file to a pack's file."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.api.options import expected_questions, make_settings
from kvpack.errors import PackError
from kvpack.format.container import SUFFIX, StrPath, read_header
from kvpack.format.destination import check_destination, remove_old_drafts, updating
from kvpack.format.document import Document
from kvpack.format.header import Settings, require_document
from kvpack.format.text import read_texts
from kvpack.library.reading import STDIN, is_pack, read_document
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.api.pack import Pack

_GOALS = ("ratio", "max_size", "min_fidelity")
_KEPT = ("effort", "portable", "keep_recent", "part_tokens", "bits", "seed", "system", "template_args")


@dataclass(frozen=True)
class BuildResult:
    pack: "Pack"
    path: Path
    replaced: bool
    seconds: float
    """Building and saving, without loading the model."""
    notes: tuple[str, ...]
    """What the user should know about how the document was read."""


def build_file(
    document: StrPath,
    output: StrPath | None = None,
    *,
    model: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    encoding: str | None = None,
    keep_text: bool = True,
    force: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> BuildResult:
    """Read a document ("-" is standard input), load the model, build the pack and save it.

    The pack goes beside the document, unless output names a file or a folder. The settings are those of build, such as
    ratio, bits and system. All that can be checked is checked before the weights are loaded.

    Given a pack, this rebuilds it from its own text and in its place, with its model and settings where none are given.
    """
    old = read_header(document) if is_pack(document) else None
    if old is not None:
        require_document(old, document)
        settings = _inherited(old.settings, settings)
        if model is None and old.model.name:
            model, revision, adapter = old.model.name, revision or old.model.revision, adapter or old.model.adapter
    checked = make_settings(**settings)
    read = read_document(document, encoding=encoding)
    source = Path("stdin" if document == STDIN else document)
    path = destination(source if old else source.with_name(source.name + SUFFIX), output)
    if document != STDIN and path.resolve() == source.resolve():
        if old is None:
            raise PackError(f"{path} is the document itself. Choose another name for the pack.")
        if not (keep_text or force):
            raise PackError(f"This would remove the text from {path} for good. Name another pack, or use --force.")
    replaced = check_replaceable(path, read, force=force)
    remove_old_drafts(path.parent)

    from kvpack.api.build import Recipe, build_document
    from kvpack.api.models import load_checked
    from kvpack.api.pack import load
    from kvpack.building.layout import lay_out

    loaded, tokenizer = load_checked(
        lambda config, tokenizer: lay_out(config, tokenizer, read, checked),
        model,
        revision=revision,
        adapter=adapter,
        device=device,
        dtype=dtype,
        progress=progress,
    )
    start = time.perf_counter()
    recipe = Recipe(checked, expected_questions(settings.get("questions")), keep_text)
    collection, is_appended = (old.source.collection, old.source.is_appended) if old else (None, False)
    build_document(
        loaded,
        tokenizer,
        read,
        recipe,
        collection=collection,
        is_appended=is_appended,
        spool_folder=path.parent,
        progress=progress,
    ).save(path, force=force)
    notes = read.notes
    if old is not None and old.settings.questions_sha256 and not checked.questions_sha256:
        notes += ("The earlier pack was fitted to expected questions, which it did not store. Give them again.",)
    pack = load(path)
    if len(pack.parts) > 1 and not keep_text:
        notes += ("Without its text a pack of several parts cannot be searched, so it can only be asked with --all.",)
    return BuildResult(pack, path, replaced, time.perf_counter() - start, notes)


def append_file(
    pack: StrPath,
    document: StrPath,
    *,
    model: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    encoding: str | None = None,
    progress: Progress = silent,
) -> BuildResult:
    """Add a document's text ("-" is standard input) to a pack, and replace the pack's file, whole or not at all."""
    path = Path(pack)
    require_document(read_texts(path)[0], path)
    addition = read_document(document, encoding=encoding)
    check_destination(path)
    remove_old_drafts(path.parent)

    from kvpack.api.appending import append_document
    from kvpack.api.pack import load

    loaded = load(path).load_model(
        model, revision=revision, adapter=adapter, device=device, dtype=dtype, progress=progress
    )
    with updating(path, progress) as check_unchanged:
        start, old = time.perf_counter(), load(path)
        new = append_document(old, *loaded, addition, spool_folder=path.parent, progress=progress)
        check_unchanged()
        new.save(path)
        notes, settings = addition.notes, old.header.settings
        if settings.max_size is not None or settings.min_fidelity is not None:
            notes += (f"The pack keeps its ratio, {settings.ratio:g}, and no longer the size or fidelity behind it.",)
        return BuildResult(load(path), path, True, time.perf_counter() - start, notes)


def check_replaceable(path: Path, document: Document, *, force: bool) -> bool:
    """As check_destination does, but a pack that holds the only copy of some text also needs force."""
    exists = check_destination(path, force=force)
    if exists and not force and _holds_more(path, document):
        raise PackError(
            f"{path} holds a conversation or appended text, which this would lose. Choose another name, or use --force."
        )
    return exists


def _holds_more(path: Path, document: Document) -> bool:
    try:
        header = read_header(path)
        is_longer = header.source.is_appended and not document.text.startswith(read_document(path).text)
    except PackError:
        return False
    return is_longer or header.conversation is not None


def destination(beside: Path, output: StrPath | None) -> Path:
    if output is None:
        return beside
    is_folder = os.path.isdir(output) or str(output).endswith(("/", os.sep))
    return Path(output, beside.name) if is_folder else Path(output)


def _inherited(old: Settings, given: dict[str, Any]) -> dict[str, Any]:
    names = [*_KEPT]
    if all(given.get(name) is None for name in _GOALS):
        names += ["ratio"] if old.max_size is None and old.min_fidelity is None else ["max_size", "min_fidelity"]
    return {name: getattr(old, name) for name in names} | {k: v for k, v in given.items() if v is not None}
