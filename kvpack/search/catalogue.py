"""Keep the search index of some folders up to date with their packs and sources. The index is only a cache."""

import copy
import dataclasses
import hashlib
import os
import shutil
import stat
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from kvpack.documents.following import Follower, SourceLink, with_present_text
from kvpack.errors import PackError
from kvpack.format.document import texts_in
from kvpack.format.files import Stamp, list_tensor_files, may_be_pack, open_pack, settled_stamp, stamp_of
from kvpack.format.header import Header
from kvpack.progress import Progress
from kvpack.readers.text import front_matter
from kvpack.search import models
from kvpack.search.index import CACHE_FOLDER, Index, Vectors, Writer, make_cache_folder, remove_stale_vectors
from kvpack.search.ranking import Found, search, usual_suite
from kvpack.search.versions import Edition, Version, Versions, edition_of

INDEX_FOLDER = Path(CACHE_FOLDER, "index-9")  # The number changes with the way that text is indexed.
_LOCK_SECONDS = 20
ALWAYS_POLLED = 1000  # Looking at this many paths takes about 2 ms.
# On these file systems inotify sees every change, which it does not on a network drive.
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class Entry(msgspec.Struct, array_like=True):
    """What the index stores about one file. A file that is not a document's pack has no parts and no problem."""

    key: str
    version: str
    """The version of the file that was indexed. See _File."""
    hashes: tuple[str, ...] = ()
    """The hash of the pack's text, and then that of its source's present text, if that has changed."""
    withdrawal: str | None = None
    """Why the pack must not answer, such as that its source is gone."""
    num_parts: int = 0
    problem: str | None = None
    model_key: str = ""
    """Equal for packs whose headers describe their model alike."""
    name: str | None = None
    title: str | None = None
    fields: dict[str, Any] = {}
    front_matter: dict[str, Any] = {}
    edition: Edition | None = None
    num_pending: int = 0


class _File(NamedTuple):
    """A file as a scan found it, without opening it or its source."""

    path: str
    link: SourceLink | None
    version: str
    """It changes with the file's stamp and with its link."""


@contextmanager
def _panics_as_errors() -> Iterator[None]:
    """On a broken file tantivy panics, which Python sees as a BaseException of a class that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise ValueError(f"The search index is damaged: {error}") from error
        raise


class Catalogue:
    """The packs under some paths, and their index. Each call first takes in what has changed. Threads may share it.

    The index is on disk if there is a single folder, and otherwise in memory.
    """

    def __init__(
        self, roots: Sequence[Path], progress: Progress, whole: "Catalogue | None" = None, *, defers: bool = False
    ) -> None:
        """whole is a larger catalogue that has these packs too. Its vectors are then used, and nothing is written.

        With defers, a search does not wait for many passages to be embedded.
        """
        self._defers: bool = whole._defers if whole else defers
        self._roots, self._progress, self._lock = roots, progress, threading.RLock()
        self._home = roots[0] / INDEX_FOLDER if len(roots) == 1 and roots[0].is_dir() and whole is None else None
        self._vectors: Path | None = whole._vectors if whole else self._home and self._home.with_name("vectors")
        self._named: Collection[Path] = whole._named if whole else [root for root in roots if not root.is_dir()]
        # What the last scan found.
        self._watch: _Watch | None = None
        self._files: dict[str, _File] = {}  # By key.
        self._keys: dict[str, str] = {}  # By path.
        self._unreadable: dict[str, str] = {}
        # What the index holds.
        self._index: Index | None = None
        self._entries: dict[str, Entry] = {}
        self._versions: Versions | None = None

    def entries(self) -> list[tuple[str, Entry]]:
        """Each file's path with its entry, by name."""
        with self._lock:
            self._refresh()
            return [(file.path, self._entries[key]) for key, file in self._files.items()]

    def unreadable_folders(self) -> dict[str, str]:
        with self._lock:
            self._refresh()
            return dict(self._unreadable)

    def path_of(self, key: str) -> Path:
        with self._lock:
            if key not in self._files:
                raise PackError("A pack was removed while it was being asked. Ask again.")
            return Path(self._files[key].path)

    def link_to_read(self, path: Path) -> SourceLink | None:
        """The link to a pack's source, unless the pack is known to answer from its own text."""
        with self._lock:
            self._refresh()
            if (key := self._keys.get(os.path.normpath(path))) is None:
                return Follower().link(str(path))
            entry = self._entries[key]
            return self._files[key].link if entry.withdrawal or entry.hashes[1:] else None

    def search(self, query: str, count: int, by_meaning: bool, keys: Collection[str] | None) -> list[Found]:
        def find() -> list[Found]:
            index = self._refresh()
            self._versions = versions = self._versions or Versions(
                Version(entry.edition, (key,)) for key, entry in self._entries.items() if entry.edition
            )
            with _panics_as_errors():
                return search(
                    index, query, count, by_meaning=by_meaning, keys=keys, progress=self._progress, versions=versions
                )

        with self._lock:
            try:
                found = find()
            except ValueError:  # The index is damaged.
                self._discard()
                found = find()
            return [self._with_path_and_fields(each) for each in found if each.key in self._files]

    def embed_some(self, count: int) -> int:
        with self._lock, _panics_as_errors():
            index = self._refresh()
            if not any(entry.num_parts for entry in self._entries.values()):
                return 0
            models.load_models(suite := usual_suite(index), self._progress)
            return index.embed_some(suite.embedders, count)

    def _with_path_and_fields(self, found: Found) -> Found:
        path, fields = Path(self._files[found.key].path), copy.deepcopy(self._entries[found.key].fields)
        return found._replace(source=dataclasses.replace(found.source, path=path, fields=fields))

    def _refresh(self) -> Index:
        # An index on disk that fails is rebuilt. If that fails too, as in a read-only folder, it is built in memory.
        for home in (self._home, self._home) if self._home else ():
            try:
                return self._update(home)
            except (OSError, ValueError):
                self._discard()
        return self._update(None)

    def _discard(self) -> None:
        self._index = None
        if self._home is not None:
            with suppress(OSError):
                make_cache_folder(self._home.parent)
                shutil.rmtree(self._home)

    @_panics_as_errors()
    def _update(self, home: Path | None) -> Index:
        if self._index is None:
            self._watch, self._index = None, self._open(home)
            self._read_entries(self._index)
        self._index.check()
        if self._watch is not None and not self._watch.has_changed():
            return self._index
        self._watch, watch = None, _Watch()
        follower, deadline = Follower(watch.look), time.monotonic() + _LOCK_SECONDS
        self._scan(watch, follower)
        versions = {key: file.version for key, file in self._files.items()}
        while versions != {key: entry.version for key, entry in self._entries.items()}:
            if time.monotonic() > deadline and home is not None:  # Another process keeps the index locked.
                self._index = self._home = None
                return self._update(None)
            if not self._try_to_write(self._index, follower):
                time.sleep(0.1)
        self._watch = watch
        return self._index

    def _open(self, home: Path | None) -> Index:
        if home is not None:
            make_cache_folder(home.parent)
            if home.is_symlink():
                home.unlink()
            home.mkdir(mode=0o700, exist_ok=True)
            for older in set(home.parent.glob("index-*")) - {home}:  # These may have the text of deleted packs.
                shutil.rmtree(older, ignore_errors=True)
        return Index(home, Vectors(self._vectors, is_borrowed=home is None), defers=self._defers)

    def _scan(self, watch: "_Watch", follower: Follower) -> None:
        """List the files. No pack or source is opened."""
        self._files, self._unreadable, seen = {}, {}, set()

        def enter(folder: str) -> None:
            watch.look(folder)
            if self._home is not None and os.path.isdir(os.path.join(folder, CACHE_FOLDER)):  # noqa: PTH118
                remove_stale_vectors(Path(folder))

        for number, root in enumerate(map(str, self._roots)):
            watch.look(root)
            files, unreadable = list_tensor_files(root, enter) if os.path.isdir(root) else ([root], {})
            self._unreadable |= unreadable
            for path in files:
                identity = os.path.realpath(path) if len(self._roots) > 1 else path
                if (stamp := watch.look(path)) and identity not in seen:
                    key = f"{number}/{quote(os.fsencode(path.removeprefix(root).lstrip(os.sep)))}"
                    link = follower.link(path)
                    self._files[key] = _File(path, link, f"{tuple(stamp)} {link and link.version}")
                    seen.add(identity)
        self._keys = {os.path.normpath(file.path): key for key, file in self._files.items()}

    def _try_to_write(self, index: Index, follower: Follower) -> bool:
        """Index the files that have changed. Returns False if another process is writing to the index."""
        try:
            with index.writing() as writer:
                self._read_entries(index)
                old, files = self._entries, self._files
                new = {key: entry for key, entry in old.items() if key in files and entry.version == files[key].version}
                for key in (old.keys() | files.keys()) - new.keys():
                    writer.remove(key)
                changed = [key for key in files if key not in new]
                for done, key in enumerate(changed):
                    self._progress("Indexing", done, len(changed))
                    new[key] = self._add(writer, key, follower)
                    writer.note(key, msgspec.json.encode(new[key]))
                    self._progress("Indexing", done + 1, len(changed))
                if has_lost_text := bool(_hashes(old.values()) - _hashes(new.values())):
                    writer.rewrite({key: msgspec.json.encode(entry) for key, entry in new.items()})
        except ValueError as error:
            if "LockBusy" in str(error):
                return False
            raise
        if has_lost_text or not old:  # The file of vectors may be older than a new index.
            index.forget_vectors()
        self._read_entries(index)
        return True

    def _add(self, writer: Writer, key: str, follower: Follower) -> Entry:
        file = self._files[key]
        path, entry = Path(file.path), Entry(key, file.version)
        try:
            if path not in self._roots and not may_be_pack(path):
                return entry
            pack = open_pack(path)
            header, status = pack.header, follower.status(file.link, pack.header)
            entry.hashes = (_contents_hash(header),) if header.source.has_text else ()
            # A pack that the user named by its path still answers when its source is gone or left out.
            if status.problem and (status.freshness == "changed" or path not in self._named):
                entry.withdrawal = _storable(status.problem)
                return entry
            texts = texts_in(pack)
        except (PackError, OSError) as error:
            entry.problem = _storable(str(error))
            return entry
        if header.conversation is not None:
            return entry
        if status.document is not None:
            header, texts = with_present_text(header, texts, status.document)
            entry.hashes += (_contents_hash(header),)
        for index, text in enumerate(texts):
            writer.add(key, header, index, text)
        entry.num_parts, entry.model_key, entry.fields = len(texts), _hash(header.model)[:16], header.fields
        entry.name, entry.title, entry.front_matter = header.source.name, header.source.title, front_matter(texts[0])
        entry.edition, entry.num_pending = edition_of(entry.name, entry.title, texts), header.num_pending
        return entry

    def _read_entries(self, index: Index) -> None:
        self._entries = {entry.key: entry for entry in map(msgspec.json.Decoder(Entry).decode, index.notes())}
        self._versions = None


def forget_removed(folders: Iterable[Path], progress: Progress) -> None:
    """After packs in these folders were replaced or removed, take their old text out of each index that has it."""
    for folder in {each for own in folders for each in (own, *own.parents)}:
        cache = folder / CACHE_FOLDER
        if os.access(cache, os.W_OK):
            remove_stale_vectors(folder)
            if any(cache.glob("index-*")):
                Catalogue([folder], progress).entries()


def _contents_hash(header: Header) -> str:
    return _hash([header.source.sha256, header.source.title, header.fields])


def _hash(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def _hashes(entries: Iterable[Entry]) -> set[str]:
    return {sha256 for entry in entries for sha256 in entry.hashes}


def _storable(message: str) -> str:
    return message.encode(errors="replace").decode()


class _Watch:
    """Tells whether any of the paths that a scan looked at has changed since.

    Each check compares the stamps of them all. If there are many, Linux's inotify names the few that need comparing. It
    queues an event before the write that caused it returns, so no change is missed.
    """

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp | None] = {}
        self._notifier: _Notifier | None = None
        self._has_tried = self._has_changed = False

    def look(self, path: str) -> Stamp | None:
        """Note a path's stamp. Call this before reading it."""
        if path not in self._stamps:
            self._stamps[path] = settled_stamp(path)
            self._notifier, self._has_tried = None, False
        return self._stamps[path]

    def has_changed(self) -> bool:
        suspects = self._notifier.suspects() if self._notifier else None
        if not self._has_tried and len(self._stamps) > ALWAYS_POLLED and sys.platform == "linux":
            self._has_tried = True
            with suppress(OSError, ImportError):  # The system's watches may run out, or inotify-simple be missing.
                self._notifier = _Notifier(list(self._stamps))
        stamps = self._stamps
        paths = stamps if suspects is None else filter(stamps.__contains__, suspects)
        self._has_changed = self._has_changed or any(stamp_of(path) != stamps[path] for path in paths)
        return self._has_changed


class _Notifier:
    def __init__(self, paths: list[str]) -> None:
        import psutil
        from inotify_simple import INotify, flags

        self._inotify, self._process = INotify(), os.getpid()
        weakref.finalize(self, self._inotify.close)
        self._lost = flags.Q_OVERFLOW | flags.UNMOUNT | flags.IGNORED
        changes = flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB  # A write through a mapping shows only on closing.
        changes |= flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        mounts = {each.mountpoint.rstrip("/") + "/": each.fstype for each in psutil.disk_partitions(all=True)}
        self._folders: dict[int, list[str]] = {}
        shared = []
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
                    shared.append(path)  # A link can change through a folder that is not watched.
                if not stat.S_ISREG(status.st_mode) and os.path.isdir(path):
                    mount = max(filter(f"{os.path.realpath(path)}/".startswith, mounts), key=len, default="")
                    if mounts.get(mount) in _LOCAL:
                        self._folders.setdefault(self._inotify.add_watch(path, changes), []).append(path)
        watched = {path for each in self._folders.values() for path in each}
        unwatched = [path for path in paths if os.path.split(path)[0] not in watched]
        # The topmost folders are polled too, since mounting a disk over a folder causes no event.
        self._polled = {*shared, *unwatched, *sorted(watched, key=len)[: ALWAYS_POLLED // 4]}

    def suspects(self) -> set[str] | None:
        """The paths that may have changed since the last call. None if any may have."""
        if os.getpid() != self._process:  # A forked process would take its parent's events.
            return None
        paths = set(self._polled)
        for event in self._inotify.read(timeout=0):
            if event.mask & self._lost:
                self._process = 0  # Events were lost, so every later call polls too.
                return None
            for folder in self._folders.get(event.wd, ()):
                paths |= {folder, os.path.join(folder, event.name)}  # noqa: PTH118
        return paths
