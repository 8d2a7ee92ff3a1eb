"""Open what the user names, and show the parts that were found in it."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kvpack
from kvpack.cli.terminal import tell, warn
from kvpack.errors import some_of
from kvpack.format.container import list_tensor_files, may_be_pack
from kvpack.format.header import require_document
from kvpack.format.identity import describe_mix
from kvpack.progress import Progress

_PROBLEMS_SHOWN = 5


def packs_in(
    names: list[str], *, recursive: bool = True, is_wanted: Callable[[Path], bool] = may_be_pack
) -> tuple[list[Path], dict[str, str]]:
    """The packs that are named or lie in the named folders, and the folders that cannot be read, with the cause."""
    packs: list[Path] = []
    unreadable: dict[str, str] = {}
    for name in names:
        if os.path.isdir(name):
            listing = list_tensor_files(name, recursive=recursive)
            packs += filter(is_wanted, map(Path, listing.files))
            unreadable |= listing.unreadable
        else:
            packs.append(Path(name))
    return packs, unreadable


def open_reader(paths: list[str], progress: Progress) -> "kvpack.Library | kvpack.Composition":
    if any(map(os.path.isdir, paths)):
        library = open_library(paths, progress)
        if len(models := library.models) > 1:
            warn([f"{describe_mix(models)} Only one model's can answer. Rebuild the folder with -m."])
        return library
    for path in paths:
        require_document(kvpack.read_header(path), path)  # This reports a bad file before torch is imported.
    return kvpack.compose([kvpack.load(path, follow=True) for path in paths])


def open_library(paths: list[str], progress: Progress) -> "kvpack.Library":
    for path in paths:
        if not os.path.isdir(path):
            kvpack.read_header(path)
    library = kvpack.Library(*paths, progress=progress)
    problems = [*library.problems.values(), *(f"{path}: {cause}." for path, cause in library.withdrawn.items())]
    if not (library.num_parts or problems):
        raise kvpack.PackError(f"No packs in {', '.join(paths)}. Make some with: kvpack build FOLDER")
    if not library.num_parts:
        remedy = " Build the folder again, ask the pack by its path, or use kvpack keep." if library.withdrawn else ""
        raise kvpack.PackError(problems[-1 if remedy else 0] + remedy)
    for problem in problems[:_PROBLEMS_SHOWN]:
        tell(f"Warning: left out of the search: {problem}", "yellow")
    if len(problems) > _PROBLEMS_SHOWN:
        tell(f"Warning: {len(problems) - _PROBLEMS_SHOWN:,} more packs are left out.", "yellow")
    return library


def describe(source: "kvpack.Source") -> str:
    """Such as: manual.pdf, part 3 of 9, pages 5-7 (best match: page 6, Leave)."""
    words = [source.name or str(source.path or "unnamed")]
    if source.num_parts > 1:
        words.append(f"part {source.part + 1} of {source.num_parts}")
    if pages := source.pages:
        words.append(f"page {pages[0]}" if len(pages) == 1 else f"pages {pages[0]}-{pages[-1]}")
    if source.is_pending:
        words.append("not built yet, so read from its text")
    if source.other_versions:
        words.append(f"in place of {some_of(source.other_versions)}")
    best = source.passages[0] if source.passages else None
    place = [f"page {best.page}"] if best and len(pages) > 1 else []
    if best and best.heading:
        place.append(best.heading)
    return ", ".join(words) + (f" (best match: {', '.join(place)})" if place else "")


def as_json(source: "kvpack.Source | kvpack.Citation") -> dict[str, Any]:
    return dataclasses.asdict(source) | {"path": source.path and str(source.path)}
