"""Who may read which folders."""

import hashlib
import re
import tomllib
from pathlib import Path, PurePosixPath

import msgspec

from kvpack.documents.reading import read_text
from kvpack.errors import OptionError
from kvpack.format.container import StrPath

EVERYTHING = (".",)
_SHORTEST_KEY = 16
_FORM = '[NAME], then key = "..." and folders = ["hr", "public"]'


class Caller(msgspec.Struct, frozen=True):
    name: str
    folders: tuple[str, ...] = EVERYTHING
    """Within the folder that is served."""


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    folders: list[str]


class Keys:
    """Only their hashes are held. Looking one up then tells nothing of a key by the time that it takes."""

    def __init__(self, callers: dict[str, Caller]) -> None:
        self._callers = {_digest(key.encode()): caller for key, caller in callers.items()}
        self.callers = list(callers.values()) or [Caller("anyone")]

    def caller_of(self, authorization: str) -> Caller | None:
        """Without any keys, everyone is let in."""
        if not self._callers:
            return self.callers[0]
        scheme, _, key = authorization.partition(" ")
        return self._callers.get(_digest(key.encode("latin-1"))) if scheme.lower() == "bearer" else None


def read_keys(path: StrPath) -> Keys:
    """No message quotes the file, since a mistake in it may stand beside a key, or be one."""
    try:
        entries = msgspec.convert(tomllib.loads(read_text(path)), dict[str, _Entry])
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


def missing_folders(keys: Keys, root: Path) -> list[str]:
    return [f"{each.name}: {own}" for each in keys.callers for own in each.folders if not (root / own).exists()]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
