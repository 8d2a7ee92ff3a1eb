"""Open a command's documents and model. In a warm process, the next command gets the same ones if they are current."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import kvpack
from kvpack.cli.options import LoadFlags
from kvpack.documents.following import Follower
from kvpack.engines.models import cached_file
from kvpack.format.files import inode_of, settled_stamp
from kvpack.progress import Progress, silent

T = TypeVar("T")

latest: dict[str, tuple[object, Any]] = {}
"""The "shelf", the "documents" and the "session", each behind a key that has all that opening it depended on."""
_progress: Progress = silent


def shelf(
    path: str, output: str | None, model: str | None, flags: LoadFlags, progress: Progress
) -> "kvpack.Shelf | None":
    """A shelf remembers which of its documents it has checked."""
    new = kvpack.Shelf.of(path, output, model=model, progress=_relayed(progress), **flags.keywords)
    return new and _held("shelf", (os.getcwd(), path, new.packs, inode_of(new.packs), model, flags), lambda: new)  # noqa: PTH109


def library(paths: list[str], progress: Progress, *, embeds_later: bool) -> "kvpack.Library":
    """A library notices by itself when its packs and their sources change."""
    key = [(path, os.path.realpath(path), os.path.isdir(path)) for path in paths], embeds_later
    relay = _relayed(progress)
    return _held("documents", key, lambda: kvpack.Library(*paths, embeds_later=embeds_later, progress=relay))


def packs(paths: list[str]) -> "kvpack.Composition":
    follower = Follower()
    key = [(path, os.path.realpath(path), settled_stamp(path), follower.link(path)) for path in paths]
    return _held("documents", key, lambda: kvpack.compose([kvpack.load(path, follow=True) for path in paths]))


def session(
    documents: "kvpack.Library | kvpack.Composition",
    model: str | None,
    engine: str,
    flags: LoadFlags,
    progress: Progress,
) -> "kvpack.Session":
    def start() -> "kvpack.Session":
        for each in (documents, *getattr(documents, "parts", ())):
            each._cache.clear()  # Loaded slots refer to their engine, whose memory the new one needs.
        gc.collect()
        return kvpack.Session(documents, model, engine=engine, progress=progress, **flags.keywords)

    own = documents._model_identity()
    name, adapter = model or own.name, flags.adapter or own.adapter
    revision = flags.revision or (own.revision if name == own.name else None)
    files = name and _version(name, "config.json", revision), adapter and _version(adapter, "adapter_config.json", None)
    return _held("session", (own, model, engine, flags, files), start).with_documents(documents)


def _relayed(progress: Progress) -> Progress:
    """A shelf or a library keeps its first callback, so it gets one that reports to the present command."""
    global _progress
    _progress = progress
    return lambda *report: _progress(*report)


def _held(kind: str, key: object, make: Callable[[], T]) -> T:
    if kind not in latest or latest[kind][0] != key:
        latest.pop(kind, None)
        latest[kind] = key, make()
    return latest[kind][1]


def _version(name: str, config: str, revision: str | None) -> object:
    """A value that changes whenever a model's files do. Where those cannot be found, it is never the same twice."""
    if os.path.exists(name):
        return [(path, settled_stamp(path)) for path in sorted(Path(name).glob("*")) or [Path(name)]]
    return cached_file(name, config, revision) or object()  # The hub's cache names each folder after its commit.
