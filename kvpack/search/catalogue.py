"""Keep a search index true to some folders' packs and their sources. The index is only a cache."""

import copy
import dataclasses
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from kvpack.documents.following import Follower, Link, with_present_text
from kvpack.errors import PackError
from kvpack.format.container import list_tensor_files, may_be_pack, read_header
from kvpack.format.header import Header, ModelIdentity
from kvpack.format.text import read_texts
from kvpack.progress import Progress
from kvpack.readers.markdown import front_matter
from kvpack.search.index import Index, Writer
from kvpack.search.search import Found, search
from kvpack.search.vectors import CACHE_FOLDER, Vectors, make_cache_folder, remove_stale_vectors
from kvpack.search.versions import Edition, Member, Versions, edition_of
from kvpack.search.watch import Watch

INDEX_FOLDER = Path(CACHE_FOLDER, "index-7")  # The number changes with the way that text is indexed.
_LOCK_SECONDS = 20


class Entry(msgspec.Struct, array_like=True):
    """What is known of one file. One that is not a document's pack has no parts and no problem."""

    key: str
    version: str
    """It changes with the file's stamp and with what is known of its source."""
    hashes: tuple[str, ...] = ()
    """Those of the pack's text and of its source's, where that has changed."""
    withdrawal: str | None = None
    """Why its source keeps it from answering."""
    num_parts: int = 0
    problem: str | None = None
    model_key: str = ""
    """Equal for packs whose headers describe their model alike."""
    name: str | None = None
    title: str | None = None
    fields: dict[str, Any] = {}
    front_matter: dict[str, Any] = {}
    edition: Edition | None = None


class Catalogue:
    """Threads may share it. Only a single folder has its index on disk."""

    def __init__(self, roots: Sequence[Path], progress: Progress, whole: "Catalogue | None" = None) -> None:
        """whole is a catalogue that has these packs too. Its vectors are then used, and nothing is written."""
        self._roots, self._progress = roots, progress
        self._home = roots[0] / INDEX_FOLDER if len(roots) == 1 and roots[0].is_dir() and whole is None else None
        self.vectors_file: Path | None = whole.vectors_file if whole else self._home and self._home.with_name("vectors")
        self._lock = threading.RLock()
        self._index: Index | None = None
        self._named: Collection[Path] = whole._named if whole else [root for root in roots if not root.is_dir()]
        self._watch: Watch | None = None
        self._keys: dict[str, str] = {}
        self._links: dict[str, Link | None] = {}
        self._paths: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}
        self._unreadable: dict[str, str] = {}
        self._versions: Versions | None = None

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

    def link_to_read(self, path: Path) -> Link | None:
        """The link to a pack's source, unless the pack is known to answer from its own text."""
        with self._lock:
            self._refresh()
            if (key := self._keys.get(os.path.normpath(path))) is None:
                return Follower().link(str(path))
            entry = self._entries[key]
            return self._links[key] if entry.withdrawal or entry.hashes[1:] else None

    def search(self, query: str, count: int, by_meaning: bool, keys: Collection[str] | None) -> list[Found]:
        def find() -> list[Found]:
            index = self._refresh()
            self._versions = versions = self._versions or Versions(
                Member(entry.edition, (key,)) for key, entry in self._entries.items() if entry.edition
            )
            with _panics_as_errors():
                return search(
                    index, query, count, by_meaning=by_meaning, keys=keys, progress=self._progress, versions=versions
                )

        with self._lock:
            try:
                found = find()
            except ValueError:
                self._discard()
                found = find()
            return [self._completed(each) for each in found if each.key in self._paths]

    def _completed(self, found: Found) -> Found:
        path, fields = Path(self._paths[found.key]), copy.deepcopy(self._entries[found.key].fields)
        return found._replace(source=dataclasses.replace(found.source, path=path, fields=fields))

    def _refresh(self) -> Index:
        # An index on disk that fails is made anew. If that fails too, as in a read-only folder, one in memory serves.
        for home in (self._home, self._home, None):
            try:
                with _panics_as_errors():
                    return self._update(home)
            except (OSError, ValueError):
                if home is None:
                    raise
                self._discard()
        raise AssertionError

    def _discard(self) -> None:
        self._index = None
        if self._home is not None:
            with suppress(OSError):
                make_cache_folder(self._home.parent)
                shutil.rmtree(self._home)

    def _update(self, home: Path | None) -> Index:
        if self._index is None:
            self._watch, self._index = None, self._open(home)
            self._read_entries(self._index)
        self._index.check()
        if self._watch is not None and not self._watch.has_changed():
            return self._index
        self._watch, watch = None, Watch()
        follower, deadline = Follower(watch.look), time.monotonic() + _LOCK_SECONDS
        versions = self._scan(watch, follower)
        while versions != {key: entry.version for key, entry in self._entries.items()}:
            if time.monotonic() > deadline and home is not None:  # Another process is busy with it.
                self._index = self._home = None
                return self._update(None)
            if not self._try_to_write(self._index, versions, follower):
                time.sleep(0.1)
        self._watch = watch
        return self._index

    def _open(self, home: Path | None) -> Index:
        if home is not None:
            make_cache_folder(home.parent)
            if home.is_symlink():
                home.unlink()
            home.mkdir(mode=0o700, exist_ok=True)
            for older in set(home.parent.glob("index-*")) - {home}:  # It would keep the text of deleted packs.
                shutil.rmtree(older, ignore_errors=True)
        return Index(home, Vectors(self.vectors_file, is_borrowed=home is None))

    def _scan(self, watch: Watch, follower: Follower) -> dict[str, str]:
        """The version of each file, by its key. No pack or source is opened."""
        self._paths, self._links, self._unreadable, versions, seen = {}, {}, {}, {}, set()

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
                    self._paths[key], self._links[key] = path, (link := follower.link(path))
                    versions[key] = f"{stamp} {link and link.version}"
                    seen.add(identity)
        self._keys = {os.path.normpath(path): key for key, path in self._paths.items()}
        return versions

    def _try_to_write(self, index: Index, versions: dict[str, str], follower: Follower) -> bool:
        try:
            with index.writing() as writer:
                self._read_entries(index)
                old = self._entries
                new = {key: entry for key, entry in old.items() if entry.version == versions.get(key)}
                for key in old.keys() - new.keys():
                    writer.remove(key)
                changed = [key for key in versions if key not in new]
                for done, key in enumerate(changed):
                    self._progress("Indexing", done, len(changed))
                    writer.remove(key)
                    new[key] = self._add(writer, Entry(key, versions[key]), follower)
                    writer.note(key, msgspec.json.encode(new[key]))
                    self._progress("Indexing", done + 1, len(changed))
                if has_lost_text := bool(_hashes(old.values()) - _hashes(new.values())):
                    writer.rewrite({key: msgspec.json.encode(entry) for key, entry in new.items()})
        except ValueError as error:
            if "LockBusy" in str(error):
                return False
            raise
        if has_lost_text or not old:
            index.forget_vectors()
        self._read_entries(index)
        return True

    def _add(self, writer: Writer, entry: Entry, follower: Follower) -> Entry:
        path = Path(self._paths[entry.key])
        try:
            if path not in self._roots and not may_be_pack(path):
                return entry
            header = read_header(path)
            standing = follower.standing(self._links[entry.key], header)
            entry.hashes = (_contents_hash(header),) if header.source.has_text else ()
            if standing.problem and (standing.freshness == "changed" or path not in self._named):
                entry.withdrawal = _storable(standing.problem)
                return entry
            header, texts = read_texts(path)
        except (PackError, OSError) as error:
            entry.problem = _storable(str(error))
            return entry
        if header.conversation is not None:
            return entry
        if standing.document is not None:
            header, texts = with_present_text(header, texts, standing.document)
            entry.hashes += (_contents_hash(header),)
        for index, text in enumerate(texts):
            writer.add(entry.key, header, index, text)
        entry.num_parts, entry.model_key, entry.fields = len(texts), _model_key(header.model), header.fields
        entry.name, entry.title, entry.front_matter = header.source.name, header.source.title, front_matter(texts[0])
        entry.edition = edition_of(entry.name, entry.title, texts)
        return entry

    def _read_entries(self, index: Index) -> None:
        self._entries = {entry.key: entry for entry in map(msgspec.json.Decoder(Entry).decode, index.notes())}
        self._versions = None


def forget_removed(folders: Iterable[Path], progress: Progress) -> None:
    """Packs in these folders were replaced or removed. Take their old text out of every index that covers them."""
    for folder in {each for own in folders for each in (own, *own.parents)}:
        cache = folder / CACHE_FOLDER
        if os.access(cache, os.W_OK):
            remove_stale_vectors(folder)
            if any(cache.glob("index-*")):
                Catalogue([folder], progress).entries()


@contextmanager
def _panics_as_errors() -> Iterator[None]:
    """On a broken file tantivy panics, which Python sees as a BaseException of a class that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise ValueError(f"The search index is damaged: {error}") from error
        raise


def _contents_hash(header: Header) -> str:
    return hashlib.sha256(msgspec.json.encode([header.source.sha256, header.source.title, header.fields])).hexdigest()


def _hashes(entries: Iterable[Entry]) -> set[str]:
    return {sha256 for entry in entries for sha256 in entry.hashes}


def _storable(message: str) -> str:
    return message.encode(errors="replace").decode()


def _model_key(model: ModelIdentity) -> str:
    return hashlib.sha256(msgspec.json.encode(model)).hexdigest()[:16]
