"""The ledger beside a folder's packs, in which a build notes the file that each pack comes from.

Anyone can write a pack's header, so the path in it never leads kvpack to read a file. An entry of the ledger does, and
only if it is sealed with this user's own key, which shows that this user's build wrote it.
"""

import functools
import hmac
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Literal

import msgspec

from kvpack.errors import PackError
from kvpack.format.container import Stamp
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.header import Header
from kvpack.format.provenance import escape, unescape
from kvpack.format.readers import EVERYONE, OWNER

LEDGER_FILE = ".kvpack-sources"


class Root(msgspec.Struct, frozen=True, array_like=True):
    """A folder of documents, as a folder of packs knows it. The inodes tell which of the two has been moved."""

    relative: str
    absolute: str
    inode: int
    packs_inode: int


class Entry(msgspec.Struct, frozen=True, array_like=True):
    name: str
    """The source's name in the pack's header. A pack of another name is not the one that was built."""
    root: Root
    file: str
    """The source's path within the root."""
    kind: Literal["found", "named", "excluded"]
    """A file that the user named is read whatever the folder's rules say."""
    stamp: Stamp | None = None
    """The file's stamp when the pack was last brought up to date."""
    proof: str = ""
    """Ties the stamp to what the pack then held. A plain hash would let others test their guesses at the text."""
    seal: str = ""


class Key:
    """This user's key. Where none can be stored, nothing is sealed."""

    def __init__(self, *, create: bool = False) -> None:
        self._create = create

    @functools.cached_property
    def _secret(self) -> bytes:
        path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "kvpack", "key")  # noqa: PTH111
        if self._create and not os.path.lexists(path):
            with suppress(OSError, PackError):  # Another build may have been first.
                path.parent.mkdir(parents=True, exist_ok=True)
                Guard(path, None).write(methodcaller("write", secrets.token_bytes(32)), OWNER)
        try:
            return path.read_bytes()
        except OSError:
            return b""

    def sealed(self, entry: Entry) -> Entry:
        return msgspec.structs.replace(entry, seal=self._sign(msgspec.structs.astuple(entry)[:-1]))

    def has_sealed(self, entry: Entry) -> bool:
        return bool(entry.seal) and entry.seal == self._sign(msgspec.structs.astuple(entry)[:-1])

    def proof_of(self, header: Header) -> str:
        return self._sign([header.source.file and header.source.file.sha256, header.fields])

    def _sign(self, value: object) -> str:
        return hmac.digest(self._secret, msgspec.json.encode(value), "sha256")[:16].hex() if self._secret else ""


def read_ledger(folder: Path | str) -> dict[str, Entry]:
    """The entries by the names of their packs' files."""
    path = Path(folder, LEDGER_FILE)
    try:
        entries = msgspec.json.decode(path.read_bytes(), type=dict[str, Entry]) if os.path.isfile(path) else {}
    except (OSError, ValueError, RecursionError) as error:
        raise PackError(f"Cannot read {path}, which names the packs' sources. Build the folder again.") from error
    return {unescape(name): entry for name, entry in entries.items()}


def readable_entries(folder: Path) -> dict[str, Entry]:
    """For a build, which writes a damaged ledger anew."""
    try:
        return read_ledger(folder)
    except PackError:
        return {}


def edit_ledger(folder: Path, changes: Mapping[str, Entry | None]) -> None:
    """None removes an entry."""
    path = folder / LEDGER_FILE
    if path.is_symlink():  # A guard would write through it, to wherever the folder's sender pointed it.
        Guard.begin(path).remove()
    while True:
        guard, old = Guard.begin(path), readable_entries(folder)
        new = {name: entry for name, entry in sorted({**old, **changes}.items()) if entry is not None}
        with suppress(ConflictError):  # Another build has just made its own changes.
            if new and new != old:
                data = msgspec.json.encode({escape(name): entry for name, entry in new.items()})
                guard.write(methodcaller("write", data), EVERYONE)
            elif not new and guard.seen is not None:
                guard.remove()
            return
