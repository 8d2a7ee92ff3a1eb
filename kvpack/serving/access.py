"""Who is let in, and to which packs. This is decided before a request's body is read."""

import functools
import hashlib
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from kvpack.ask.library import Library
from kvpack.ask.pack import compose
from kvpack.ask.routing import Documents
from kvpack.errors import KvpackError, OptionError, some_of
from kvpack.format.files import SUFFIX, StrPath, real_path
from kvpack.readers.reading import read_text, storable
from kvpack.serving.limits import RefusalError

LIBRARY = "library"  # The model name for all the packs that a caller may read.
_FOLDERS_OPEN = 16  # Each open folder has a search index in memory.
_SHORTEST_KEY = 16
_FORM = '[NAME], then key = "..." and folders = ["hr", "public"]'


class Caller(msgspec.Struct, frozen=True):
    """The holder of a key, and the folders that it may read, relative to the folder that is served."""

    name: str
    folders: tuple[str, ...] = (".",)

    @property
    def reads_everything(self) -> bool:
        return "." in self.folders

    def reads(self, name: str) -> bool:
        return any(map(PurePosixPath(name).is_relative_to, self.folders))


Keys = dict[bytes, Caller]
"""Callers by the hash of their key, so that the time of a look-up tells nothing about any key."""


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    folders: list[str]


class KeysFile:
    """A file of keys. It is read again for each request, since its time of change can miss a quick edit."""

    def __init__(self, path: StrPath, root: Path, on_warning: Callable[[str], None]) -> None:
        self._path, self._root, self._on_warning = path, root, on_warning
        self._text_hash, self._problem = b"", ""
        self._is_pipe = not os.path.isfile(path)  # A pipe can be read only once, and cannot change.
        self._read()

    def current(self) -> Keys:
        """While the file is missing or has a mistake, no key works: its last keys may include one that was removed."""
        if self._is_pipe:
            return self._keys
        try:
            if not os.path.isfile(self._path):
                raise OptionError(f"{self._path} is gone. Put it back.")
            self._read()
        except KvpackError as error:
            if self._problem != str(error):
                self._on_warning(f"no key works until the keys file is mended: {error}")
            self._problem = str(error)
            raise RefusalError(
                503, "keys_unusable", "The server cannot read its keys. Its log has the cause."
            ) from None
        self._problem = ""
        return self._keys

    def _read(self) -> None:
        text = read_text(self._path)
        if (text_hash := digest(text.encode())) != self._text_hash:
            self._keys, self._text_hash = _keys_in(text, self._path), text_hash
            named = ((each.name, folder) for each in self._keys.values() for folder in each.folders)
            if missing := [f"{name}: {folder}" for name, folder in named if not os.path.exists(self._root / folder)]:
                self._on_warning(f"these keys name folders that are not there: {some_of(missing)}.")


def _keys_in(text: str, path: StrPath) -> Keys:
    """No message quotes the file, since a mistake in it may stand beside a key, or be one."""
    try:
        entries = msgspec.convert(tomllib.loads(text), dict[str, _Entry])
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line \d+", str(error))
        raise OptionError(f"{path} is not TOML{f', at {place[0]}' if place else ''}. Write {_FORM}.") from None
    except msgspec.ValidationError:
        raise OptionError(f"{path} has an entry of another form. Write {_FORM}.") from None
    if not entries:
        raise OptionError(f"{path} has no key. Write {_FORM}.")
    keys: Keys = {}
    for name, entry in entries.items():
        if not re.fullmatch(rf"[!-~]{{{_SHORTEST_KEY},}}", entry.key) or digest(entry.key.encode()) in keys:
            raise OptionError(
                f"In {path}, {name} needs a key of its own, of {_SHORTEST_KEY} or more ASCII letters or signs. "
                "Make one with: openssl rand -hex 24"
            )
        folders = [PurePosixPath(each) for each in entry.folders]
        if not all(entry.folders) or not folders or any(each.is_absolute() or ".." in each.parts for each in folders):
            raise OptionError(f'In {path}, {name} needs folders within the one that is served. "." is all of it.')
        keys[digest(entry.key.encode())] = Caller(name, tuple(sorted(set(map(str, folders)))))
    return keys


class Names:
    """The model names by which one caller chooses documents. A name is only looked up, never made into a path."""

    def __init__(self, library: Library, root: Path, documents: Path | None = None) -> None:
        """library holds all that the caller may read, and no more. Names start at root, which mirrors documents."""
        self.library, self._root, self._documents = library, root, documents
        self._folder = root if root.is_dir() else root.parent
        self._within = functools.lru_cache(_FOLDERS_OPEN)(library.within)

    def only(self, folders: Sequence[str]) -> "Names":
        return Names(self.library.within(*(self._root / each for each in folders)), self._root, self._documents)

    def all(self) -> dict[str, Path]:
        """Each name with its path. A pack that cannot be searched is listed too: one without text still answers."""
        paths = sorted([*self.library.paths, *filter(os.path.isfile, self.library.problems)])
        folders = {self._folder / own for path in paths for own in path.relative_to(self._folder).parents[:-1]}
        named = {f"{self._relative(folder)}/": folder for folder in sorted(folders)}
        return {LIBRARY: self._root} | {self.name_of(path): path for path in paths} | named

    def name_of(self, path: Path) -> str:
        name = self._relative(path)
        return name if name == LIBRARY + SUFFIX else name.removesuffix(SUFFIX)

    def path_of(self, name: str) -> Path:
        return self._root if name == LIBRARY else _look_up(self.all(), name, "model")

    def pack_of(self, name: str) -> Path:
        return _look_up(self._packs(), name, "name")

    def _packs(self) -> dict[str, Path]:
        return {name: path for name, path in self.all().items() if name != LIBRARY and name[-1] != "/"}

    def documents(self, model: str, packs: Sequence[str] | None = None) -> Documents:
        """The library, a folder or a pack. packs, if given, are read in its place."""
        if packs is not None:
            known = self._packs()
            return compose([self.library.load(_look_up(known, name, "packs")) for name in dict.fromkeys(packs)])
        if model == LIBRARY:
            return self.library
        path = self.path_of(model)
        return self._within(path) if path.is_dir() else self.library.load(path)

    def without_folder(self, message: str) -> str:
        """A client must not learn from an error where the packs and the documents are stored."""
        own = [self._folder, *([real_path(self._documents), self._documents] if self._documents else [])]
        for folder in (each for each in own if each.name):
            message = message.replace(f"{folder}{os.sep}", "")
        return message

    def _relative(self, path: Path) -> str:
        return storable(str(PurePosixPath(path.relative_to(self._folder))))


def _look_up(known: dict[str, Path], name: str, param: str) -> Path:
    """What the caller may not read is refused in the same words as what is not there."""
    if (path := known.get(name) or known.get(f"{name}/")) is None:
        message = f"There is no model {name[:200]!r}. /v1/models lists the packs, and {LIBRARY!r} searches them all."
        raise RefusalError(404, "model_not_found", message, param)
    return path


class Grant(NamedTuple):
    """Who sent a request, and what it may read."""

    caller: Caller
    names: Names
    is_shared: bool = False
    """Whether the server has several keys, each of which gets only its share."""


class Access:
    """Checks each request's key and origin. Once the server runs, only the thread that serves HTTP uses it."""

    def __init__(self, keys: Callable[[], Keys], whole: Names, hosts: set[str] | None, origins: Sequence[str]) -> None:
        """hosts, unless None, are the only host names that a request without a key may be addressed to."""
        self.keys, self.origins, self._whole, self._hosts = keys, origins, whole, hosts
        self._names: dict[tuple[str, ...], Names] = {}

    def grant(self, method: str, headers: Mapping[str, str]) -> Grant:
        """A server without keys lets everyone in, except the pages of other sites."""
        if keys := self.keys():
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or (caller := keys.get(digest(key.encode("latin-1")))) is None:
                raise RefusalError(401, "invalid_api_key", "Send the server's API key, as: Authorization: Bearer KEY")
        else:
            self._refuse_other_sites(method, headers)
            caller = Caller("anyone")
        return Grant(caller, self._names_of(caller, keys), is_shared=len(keys) > 1)

    def open_libraries(self) -> None:
        with suppress(RefusalError):  # The keys file may have been broken while the model loaded.
            for caller in (keys := self.keys()).values():
                self._names_of(caller, keys)

    def libraries(self) -> list[Library]:
        """The whole library, and the one of each key that is open. Any thread may call this."""
        return [*dict.fromkeys(each.library for each in (self._whole, *self._names.copy().values()))]

    def _names_of(self, caller: Caller, keys: Keys) -> Names:
        """Each set of folders has its own library, so that not even a score depends on a pack outside them."""
        if caller.folders not in self._names:
            in_use = {each.folders for each in keys.values()}
            self._names = {folders: names for folders, names in self._names.items() if folders in in_use}
            self._names[caller.folders] = self._whole if caller.reads_everything else self._whole.only(caller.folders)
        return self._names[caller.folders]

    def _refuse_other_sites(self, method: str, headers: Mapping[str, str]) -> None:
        """Any web page can make a browser send a request. It cannot read the reply, but can tell how long it took."""
        host = headers.get("host", "").lower()
        # A web page can point a name of its own at loopback, and would then read the packs as its own origin.
        if self._hosts is not None and re.sub(r":\d+$", "", host).strip("[]") not in self._hosts:
            raise RefusalError(403, "unknown_host", "Without --api-key, this server answers only as localhost.")
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:  # A GET for an image or a script has no Origin, but does have Sec-Fetch-Site.
            is_welcome = site in (None, "none")
        else:
            is_welcome = "*" in self.origins or origin in self.origins or origin.partition("://")[2] == host
        if not (is_welcome or site == "same-origin"):
            message = "Without --api-key, this server answers no other site's pages. Name the site with --cors."
            raise RefusalError(403, "unknown_origin", message)
        # A browser asks a server's leave before it posts JSON from another site, but not before a form or plain text.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and kind != "application/json":
            raise RefusalError(415, "not_json", "Send the body as JSON, with: Content-Type: application/json")
