"""Who may read which folders."""

import hashlib
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import msgspec

from kvpack.errors import KvpackError, OptionError, some_of
from kvpack.format.container import StrPath
from kvpack.readers.reading import read_text

_SHORTEST_KEY = 16
_FORM = '[NAME], then key = "..." and folders = ["hr", "public"]'


class Caller(msgspec.Struct, frozen=True):
    name: str
    folders: tuple[str, ...] = (".",)
    """Within the folder that is served."""

    @property
    def reads_everything(self) -> bool:
        return "." in self.folders


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    folders: list[str]


class Keys:
    """Only their hashes are held. Looking one up then tells nothing of a key by the time that it takes."""

    def __init__(self, callers: dict[str, Caller]) -> None:
        self._callers = {_digest(key.encode()): caller for key, caller in callers.items()}
        self.callers = list(callers.values()) or [Caller("anyone")]

    @property
    def are_needed(self) -> bool:
        return bool(self._callers)

    def caller_of(self, authorization: str) -> Caller | None:
        """Without any keys, everyone is let in."""
        if not self.are_needed:
            return self.callers[0]
        scheme, _, key = authorization.partition(" ")
        return self._callers.get(_digest(key.encode("latin-1"))) if scheme.lower() == "bearer" else None


class KeysFile:
    """The keys that a file has now. It is read for each request, since its time of change can miss a quick edit."""

    def __init__(self, path: StrPath, root: Path, on_warning: Callable[[str], None]) -> None:
        self._path, self._root, self._on_warning = path, root, on_warning
        self._seen, self._problem = b"", ""
        self._is_pipe = not os.path.isfile(path)  # A pipe can be read only once, and cannot change.
        self._read()

    def current(self) -> Keys | None:
        """None while the file is missing or has a mistake. Older keys would include any that was just removed."""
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
            return None
        self._problem = ""
        return self._keys

    def _read(self) -> None:
        text = read_text(self._path)
        if (seen := _digest(text.encode())) != self._seen:
            self._keys, self._seen = _keys_in(text, self._path), seen
            named = ((each.name, folder) for each in self._keys.callers for folder in each.folders)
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
    callers: dict[str, Caller] = {}
    for name, entry in entries.items():
        if not re.fullmatch(rf"[!-~]{{{_SHORTEST_KEY},}}", entry.key) or entry.key in callers:
            raise OptionError(
                f"In {path}, {name} needs a key of its own, of {_SHORTEST_KEY} or more ASCII letters or signs. "
                "Make one with: openssl rand -hex 24"
            )
        folders = [PurePosixPath(each) for each in entry.folders]
        if not all(entry.folders) or not folders or any(each.is_absolute() or ".." in each.parts for each in folders):
            raise OptionError(f'In {path}, {name} needs folders within the one that is served. "." is all of it.')
        callers[entry.key] = Caller(name, tuple(sorted(set(map(str, folders)))))
    return Keys(callers)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
