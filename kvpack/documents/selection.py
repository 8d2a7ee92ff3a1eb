"""Which files of a folder, and which lines of a file of records, are documents."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from kvpack.errors import DocumentError
from kvpack.format.document import Document
from kvpack.format.files import Stamp, StrPath, stamp_of
from kvpack.readers.reading import SUFFIXES, check_contents, display_name, read_text, storable

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MEMORY_FILE = ".kvpack.json"  # In a folder of packs, this file remembers the Selection of each source.

# Why a file is left out, in words that can follow "3 files".
OTHER_TYPE = "of other types"
NOT_MATCHED = "left out by the folder's patterns"
NEVER_READ = "hidden, linked or not a document"
IGNORED = "named by .gitignore or .ignore"
LEADS_OUT = "linked to a file that is outside the folder or left out"
SECRET = "with a private key or a server's keys"

_TEXT = """txt text rst adoc org tex log json jsonl yaml yml toml ini cfg xml sql py pyi js mjs jsx ts tsx
java kt scala c h cc cpp cxx hpp cs go rs rb php swift m lua pl r jl sh bash ps1 css vue proto cu hs ml ex dart zig"""
# Formats that cannot be read count too, so that their files are reported and not silently skipped.
_DOCUMENT_SUFFIXES = SUFFIXES | {f".{suffix}" for suffix in _TEXT.split()}
_RECORD_SUFFIXES = {".jsonl", ".ndjson"}
_BARE_NAMES = {"README", "LICENSE", "NOTICE", "CHANGELOG", "Makefile", "Dockerfile"}
_TOOL_FOLDERS = {"node_modules", "__pycache__"}
_IGNORE_FILES = (".ignore", ".gitignore", ".git/info/exclude")  # As in ripgrep, an earlier kind overrules a later.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----[\s\S]{0,300}?[A-Za-z0-9+/]{40}"
    r"|\nPrivate-Lines: \d+\n[A-Za-z0-9+/]{40}"  # PuTTY
    r"|AGE-SECRET-KEY-1[0-9A-Z]{58}"
)


class SecretError(DocumentError):
    """A folder's file holds a key."""


class Selection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options by which the user chooses among a folder's files."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    also: tuple[str, ...] = ()
    """Patterns of files to take in addition, whatever their type."""
    records: bool = False
    encoding: str | None = None
    exclude_in: dict[str, tuple[str, ...]] = {}
    """What builds of subfolders excluded, by the subfolder's path."""

    def over(self, remembered: "Selection") -> "Selection":
        """Each option that is given here replaces the remembered one, but exclusions add up."""
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        return msgspec.structs.replace(remembered, **given).excluding(remembered)

    def excluding(self, other: "Selection", subfolder: PurePath = PurePath()) -> "Selection":  # noqa: B008
        """This selection, without what the other excludes in that subfolder."""
        patterns = {".": self.exclude, **self.exclude_in}
        for folder, more in {".": other.exclude, **other.exclude_in}.items():
            key = (subfolder / folder).as_posix()
            patterns[key] = tuple(sorted({*more, *patterns.get(key, ())}))
        exclude, scoped = patterns.pop("."), {folder: own for folder, own in patterns.items() if own}
        return msgspec.structs.replace(self, exclude=exclude, exclude_in=scoped)

    def excludes(self, name: str) -> bool:
        scoped = (patterns for folder, patterns in self.exclude_in.items() if name.startswith(f"{folder}/"))
        return any(matches(name, patterns) for patterns in (self.exclude, *scoped) if patterns)

    def leaves_out(self, name: str) -> bool:
        """Whether the include and exclude patterns leave this file out."""
        return self.excludes(name) or bool(self.include and not matches(name, self.include + self.also))

    def takes_type(self, name: str) -> bool:
        path = PurePosixPath(name)
        if matches(name, self.include + self.also):
            return True
        if self.records:
            return path.suffix.lower() in _RECORD_SUFFIXES
        return path.suffix.lower() in _DOCUMENT_SUFFIXES or path.name in _BARE_NAMES


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the path, or any run of folder and file names in it. `**/` may match nothing."""
    names = name.lower().split("/")
    stretches = ["/".join(names[start:end]) for end in range(1, len(names) + 1) for start in range(end)]
    bare = [pattern.lower().removeprefix("./").rstrip("/") for pattern in patterns]
    return any(fnmatchcase(stretch, pattern.replace("**/", "*")) for stretch in stretches for pattern in bare)


class _IgnoreFile(NamedTuple):
    rank: int
    folder: str
    """The folder that its patterns are relative to, with a slash at the end."""
    spec: "GitIgnoreSpec"


class IgnoreRules:
    """What is left out of a folder whatever the user selects: hidden files, ignored files and links that lead out.

    Its methods take names, which are paths within the folder, with slashes.
    """

    def __init__(self, root: Path, look: Callable[[str], Stamp | None] = stamp_of) -> None:
        """look returns a path's stamp. It is called for every folder and ignore file that an answer depends on."""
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
        """Why this folder is skipped, if it is, and the ignore files that apply in it."""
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
        """The folder's own ignore files together with the outer ones, in the order of their precedence."""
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
        valid, is_above = [], len(folder) < len(self._root)
        for line in lines:
            with suppress(ValueError, re.error):  # git skips a broken pattern too.
                # A user who builds an ignored folder wants it read, so a pattern that matches the root does not count.
                if not (GitIgnoreSpec.from_lines([line]).match_file(self._root.removeprefix(folder)) and is_above):
                    valid.append(line)
        return GitIgnoreSpec.from_lines(valid)


def why_left_out(name: str, rules: IgnoreRules, selection: Selection) -> str | None:
    """Why a file of a folder may not be read, whatever its type. name is its path within that folder."""
    if reason := rules.why_skipped(name):
        return reason
    if selection.excludes(storable(name)):
        return NOT_MATCHED
    target = rules.target_of(name)
    return LEADS_OUT if target is None or selection.excludes(storable(target)) else None


def check_not_secret(text: str, name: str) -> None:
    if _PRIVATE_KEY.search(text) or _is_keys_file(text):
        raise SecretError(f"{name} holds a private key or a server's keys. Take them out of it.")


def _is_keys_file(text: str) -> bool:
    """Whether this is a file for `kvpack serve --keys`, even one with a mistake in an entry."""
    if "folders" in text:
        with suppress(tomllib.TOMLDecodeError, RecursionError, ValueError):
            return any(
                isinstance(each, dict) and {"key", "folders"} <= each.keys() for each in tomllib.loads(text).values()
            )
    return False


class _Record(msgspec.Struct):
    id: str | int
    text: str


def read_records(path: StrPath, encoding: str | None) -> Iterator[tuple[str, Document | DocumentError]]:
    """Read JSON Lines of id, text and any other fields. Yields each id and document, or a bad line and its error."""
    try:
        lines = read_text(path, encoding).split("\n")
    except DocumentError as error:
        yield storable(Path(path).name), error
        return
    seen: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        label = storable(f"{display_name(path)}, line {number}")
        try:
            document = _read_record(line, label)
            name = str(document.name)
            if seen.setdefault(name, number) != number:
                raise DocumentError(f"{label} repeats the id {name!r} of line {seen[name]}. Give each record its own.")
            yield name, document
        except DocumentError as error:
            yield label, error


def _read_record(line: str, label: str) -> Document:
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
        record = msgspec.convert(fields, _Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DocumentError(f'{label}: {error}. Write one {{"id": ..., "text": "..."}} a line.') from error
    check_contents(record.text, f"The text of {label}")
    if not str(record.id).strip():
        raise DocumentError(f"{label} has an empty id. Give each record its own.")
    title, own = fields.get("title"), {key: fields[key] for key in sorted(fields) if key not in ("id", "text")}
    return Document(record.text, str(record.id), title if isinstance(title, str) else None, fields=own)
