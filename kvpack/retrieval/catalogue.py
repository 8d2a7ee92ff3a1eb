"""Keep a search index true to the packs in some folders. The index is a cache: the packs can always rebuild it."""

import copy
import dataclasses
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from kvpack.documents.formats.markdown import front_matter
from kvpack.errors import PackError
from kvpack.format.container import Stamp, list_tensor_files, may_be_pack, stamp_of
from kvpack.format.header import ModelIdentity
from kvpack.format.text import read_texts
from kvpack.progress import Progress
from kvpack.retrieval.index import Index, Writer
from kvpack.retrieval.search import Found, search
from kvpack.retrieval.vectors import Vectors

CACHE_FOLDER = ".kvpack"
INDEX_FOLDER = Path(CACHE_FOLDER, "index-5")  # The number changes with the way that text is indexed.
# A folder that changed this lately may change again within one tick of its clock, and so is not yet trusted.
_SETTLING_NANOSECONDS = 50_000_000
# Up to this many files are all looked at before each search. Of more, only their folders and the files that are found.
_ALWAYS_SCANNED = 1000
_LOCK_SECONDS = 20


class Entry(msgspec.Struct, array_like=True):
    """What is known of one file. One that is not a document's pack has no parts and no problem."""

    key: str
    stamp: Stamp
    num_parts: int = 0
    problem: str | None = None
    model_key: str = ""
    """Equal for packs whose headers describe their model alike."""
    name: str | None = None
    title: str | None = None
    fields: dict[str, Any] = {}
    front_matter: dict[str, Any] = {}


class Catalogue:
    """Threads may share it. Only a single folder has its index on disk."""

    def __init__(self, roots: Sequence[Path], progress: Progress, whole: "Catalogue | None" = None) -> None:
        """whole is a catalogue that has these packs too. Its vectors are then used, and nothing is written."""
        self._roots, self._progress = roots, progress
        self._home = roots[0] / INDEX_FOLDER if len(roots) == 1 and roots[0].is_dir() and whole is None else None
        self.vectors_file: Path | None = whole.vectors_file if whole else self._home and self._home.with_name("vectors")
        self._lock = threading.RLock()
        self._index: Index | None = None
        self._folders: dict[str, Stamp | None] = {}
        self._paths: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}
        self._unreadable: dict[str, str] = {}

    def entries(self) -> list[tuple[str, Entry]]:
        """Each file's path with its entry, by name."""
        with self._lock:
            self._refresh()
            return [(path, self._entries[key]) for key, path in self._paths.items()]

    def unreadable_folders(self) -> dict[str, str]:
        with self._lock:
            self._refresh()
            return dict(self._unreadable)

    def path_of(self, key: str) -> Path:
        with self._lock:
            if key not in self._paths:
                raise PackError("A pack was removed while it was being asked. Ask again.")
            return Path(self._paths[key])

    def search(self, query: str, count: int, by_meaning: bool, keys: Collection[str] | None) -> list[Found]:
        def find() -> list[Found]:
            return search(self._refresh(), query, count, by_meaning=by_meaning, keys=keys, progress=self._progress)

        with self._lock:
            try:
                found = find()
                # Copying over a pack does not touch its folder, and another process may have added to the index.
                is_stale = any(each.key not in self._paths or self._has_changed(each.key) for each in found)
            except ValueError:
                self._discard()
                is_stale = True
            if is_stale:
                self._folders.clear()
                found = find()
            return [self._completed(each) for each in found if each.key in self._paths]

    def _completed(self, found: Found) -> Found:
        path, fields = Path(self._paths[found.key]), copy.deepcopy(self._entries[found.key].fields)
        return found._replace(source=dataclasses.replace(found.source, path=path, fields=fields))

    def _has_changed(self, key: str) -> bool:
        return stamp_of(self._paths[key]) != self._entries[key].stamp

    def _refresh(self) -> Index:
        can_skip = len(self._paths) > _ALWAYS_SCANNED and self._folders
        if self._index is not None and can_skip and all(stamp_of(path) == old for path, old in self._folders.items()):
            return self._index
        # An index on disk that fails is made anew. If that fails too, as in a read-only folder, one in memory serves.
        for home in (self._home, self._home, None):
            try:
                return self._update(home)
            except (OSError, ValueError):
                if home is None:
                    raise
                self._discard()
        raise AssertionError

    def _discard(self) -> None:
        self._index = None
        if self._home is not None:
            shutil.rmtree(self._home, ignore_errors=True)

    def _update(self, home: Path | None) -> Index:
        if self._index is None:
            if home is not None:
                home.mkdir(parents=True, exist_ok=True)
                for older in set(home.parent.glob("index-*")) - {home}:  # It would keep the text of deleted packs.
                    shutil.rmtree(older, ignore_errors=True)
            self._index = Index(home, Vectors(self.vectors_file, is_borrowed=home is None))
            self._read_entries(self._index)
        folders, stamps = self._scan()
        if stamps != {key: entry.stamp for key, entry in self._entries.items()}:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not self._try_to_write(self._index, stamps):
                if time.monotonic() > deadline:  # Another process is busy with it.
                    self._index = self._home = None
                    return self._update(None)
                time.sleep(0.1)
        self._folders = folders
        return self._index

    def _scan(self) -> tuple[dict[str, Stamp | None], dict[str, Stamp]]:
        """The stamps of the folders, and of the files by their keys. No file is opened."""
        folders: dict[str, Stamp | None] = {}
        settled = time.time_ns() - _SETTLING_NANOSECONDS

        def note(folder: str) -> None:
            stamp = stamp_of(folder)
            folders[folder] = stamp if stamp and stamp[0] < settled else None

        self._paths, self._unreadable, stamps, seen = {}, {}, {}, set()
        for number, root in enumerate(map(str, self._roots)):
            note(root)
            files, unreadable = list_tensor_files(root, note) if os.path.isdir(root) else ([root], {})
            self._unreadable |= unreadable
            for path in files:
                identity = os.path.realpath(path) if len(self._roots) > 1 else path
                if (stamp := stamp_of(path)) and identity not in seen:
                    key = f"{number}/{quote(os.fsencode(path.removeprefix(root).lstrip(os.sep)))}"
                    self._paths[key], stamps[key] = path, stamp
                    seen.add(identity)
        return folders, stamps

    def _try_to_write(self, index: Index, stamps: dict[str, Stamp]) -> bool:
        try:
            with index.writing() as writer:
                self._read_entries(index)
                for key in self._entries.keys() - stamps.keys():
                    writer.remove(key)
                changed = [key for key in stamps if key not in self._entries or self._entries[key].stamp != stamps[key]]
                for done, key in enumerate(changed):
                    self._progress("Indexing", done, len(changed))
                    writer.remove(key)
                    writer.note(key, msgspec.json.encode(self._add(writer, key, stamps[key])))
                    self._progress("Indexing", done + 1, len(changed))
        except ValueError as error:
            if "LockBusy" in str(error):
                return False
            raise
        self._read_entries(index)
        return True

    def _add(self, writer: Writer, key: str, stamp: Stamp) -> Entry:
        path = Path(self._paths[key])
        try:
            if path not in self._roots and not may_be_pack(path):
                return Entry(key, stamp)
            header, texts = read_texts(path)
        except (PackError, OSError) as error:
            return Entry(key, stamp, problem=str(error).encode(errors="replace").decode())
        if header.conversation is not None:
            return Entry(key, stamp)
        for index, text in enumerate(texts):
            writer.add(key, header, index, text)
        labels = header.source.name, header.source.title, header.fields, front_matter(texts[0])
        return Entry(key, stamp, len(texts), None, _model_key(header.model), *labels)

    def _read_entries(self, index: Index) -> None:
        self._entries = {entry.key: entry for entry in map(msgspec.json.Decoder(Entry).decode, index.notes())}


def _model_key(model: ModelIdentity) -> str:
    return hashlib.sha256(msgspec.json.encode(model)).hexdigest()[:16]
