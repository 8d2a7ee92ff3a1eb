"""What is no document of a folder, whatever its type: hidden and ignored files, links that lead out, and keys."""

import os
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvpack.errors import DocumentError
from kvpack.format.container import Stamp, stamp_of

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

NEVER_READ = "hidden, linked or not a document"
IGNORED = "named by .gitignore or .ignore"
LEADS_OUT = "linked to a file that is outside the folder or left out"
SECRET = "with a private key or a server's keys"

_TOOL_FOLDERS = {"node_modules", "__pycache__"}
_IGNORE_FILES = (".ignore", ".gitignore", ".git/info/exclude")  # As in ripgrep, an earlier kind overrules a later.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----[\s\S]{0,300}?[A-Za-z0-9+/]{40}"
    r"|\nPrivate-Lines: \d+\n[A-Za-z0-9+/]{40}"  # PuTTY
    r"|AGE-SECRET-KEY-1[0-9A-Z]{58}"
)


class SecretError(DocumentError):
    """A folder's file holds a key."""


class _IgnoreFile(NamedTuple):
    rank: int
    folder: str
    """Its patterns start here. This ends with a slash."""
    spec: "GitIgnoreSpec"


class Rules:
    """The rules of one folder of documents. Names are paths within it, with slashes."""

    def __init__(self, root: Path, look: Callable[[str], Stamp | None] = stamp_of) -> None:
        """look gives a path's stamp. It hears of every folder and ignore file that a verdict rests on."""
        self._root, self._look = str(root).rstrip("/") + "/", look
        self._folders: dict[str, tuple[str | None, list[_IgnoreFile]]] = {}
        self._folders[""] = None, self._with_files_in(root, self._above(root))

    def why_skipped(self, name: str) -> str | None:
        """Why this file is never read, by its name. A folder's name ends with a slash."""
        folder, _, own = name.rstrip("/").rpartition("/")
        reason, ignore_files = self._folder(folder)
        # Word keeps a lock file, named ~$..., beside an open document.
        if reason or own.startswith((".", "~$")):
            return reason or NEVER_READ
        if name.endswith("/") and (own in _TOOL_FOLDERS or Path(self._root, name).is_symlink()):
            return NEVER_READ
        for _, start, spec in ignore_files:
            if (is_ignored := spec.check_file((self._root + name).removeprefix(start)).include) is not None:
                return IGNORED if is_ignored else None
        return None

    def target_of(self, name: str) -> str | None:
        """The name of the file that this one is, or links to. None if that is outside the folder, or is skipped."""
        if not os.path.islink(self._root + name):  # noqa: PTH114
            return name
        target = os.path.realpath(self._root + name)
        own = target.removeprefix(self._root)
        return own if own != target and not self.why_skipped(own) else None

    def _folder(self, name: str) -> tuple[str | None, list[_IgnoreFile]]:
        if name not in self._folders:
            self._look(self._root + name)
            reason, outer = self.why_skipped(f"{name}/"), self._folder(name.rpartition("/")[0])[1]
            self._folders[name] = reason, [] if reason else self._with_files_in(Path(self._root, name), outer)
        return self._folders[name]

    def _above(self, root: Path) -> list[_IgnoreFile]:
        """The ignore files from the repository's top down to the root, if it lies in a repository."""
        top = next((each for each in (root, *root.parents) if os.path.lexists(each / ".git")), root)
        found: list[_IgnoreFile] = []
        for folder in reversed(root.parents):
            if folder.is_relative_to(top):
                found = self._with_files_in(folder, found)
        return found

    def _with_files_in(self, folder: Path, outer: list[_IgnoreFile]) -> list[_IgnoreFile]:
        """In the order of their precedence."""
        start = str(folder).rstrip("/") + "/"
        names = (name for name in _IGNORE_FILES if "/" not in name or os.path.isdir(start + ".git"))
        own = [
            _IgnoreFile(rank, start, self._read(start, name))
            for rank, name in enumerate(names)
            if self._look(start + name) and os.path.isfile(start + name)
        ]
        return sorted([*own, *outer], key=lambda each: each.rank)

    def _read(self, folder: str, name: str) -> "GitIgnoreSpec":
        from pathspec import GitIgnoreSpec

        try:
            lines = os.fsdecode(Path(folder, name).read_bytes()).removeprefix("\ufeff").splitlines()
        except OSError as error:
            raise DocumentError(f"Cannot read {folder}{name}: {error.strerror}. Check its permissions.") from error
        valid = []
        for line in lines:
            with suppress(ValueError, re.error):  # git passes over a broken pattern too.
                # Whoever names an ignored folder wants it read, so a pattern that matches the root does not count.
                is_above = len(folder) < len(self._root)
                if not (GitIgnoreSpec.from_lines([line]).match_file(self._root.removeprefix(folder)) and is_above):
                    valid.append(line)
        return GitIgnoreSpec.from_lines(valid)


def check_not_secret(text: str, name: str) -> None:
    if _PRIVATE_KEY.search(text) or _is_keys_file(text):
        raise SecretError(f"{name} holds a private key or a server's keys. Take them out of it.")


def _is_keys_file(text: str) -> bool:
    """Whether it is what `kvpack serve --keys` reads, even with a mistake in one entry."""
    if "folders" in text:
        with suppress(tomllib.TOMLDecodeError, RecursionError, ValueError):
            return any(
                isinstance(each, dict) and {"key", "folders"} <= each.keys() for each in tomllib.loads(text).values()
            )
    return False
