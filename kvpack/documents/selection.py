"""Which of a folder's files are documents."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath, PurePosixPath

import msgspec

from kvpack.readers.choosing import SUFFIXES

MEMORY_FILE = ".kvpack.json"  # In a folder of packs. It holds the selection of each source.

_TEXT = """txt text rst adoc org tex log json jsonl yaml yml toml ini cfg xml sql py pyi js mjs jsx ts tsx
java kt scala c h cc cpp cxx hpp cs go rs rb php swift m lua pl r jl sh bash ps1 css vue proto cu hs ml ex dart zig"""
# Formats that cannot be read count too, so that their files are reported and not passed over.
DOCUMENT_SUFFIXES = SUFFIXES | {f".{suffix}" for suffix in _TEXT.split()}
RECORD_SUFFIXES = {".jsonl", ".ndjson"}
_BARE_NAMES = {"README", "LICENSE", "NOTICE", "CHANGELOG", "Makefile", "Dockerfile"}

OTHER_TYPE = "of other types"
NOT_MATCHED = "left out by the folder's patterns"


class Selection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    also: tuple[str, ...] = ()
    """Files to take beside those of the known types, or those that include names."""
    records: bool = False
    encoding: str | None = None
    exclude_in: dict[str, tuple[str, ...]] = {}
    """What builds of subfolders excluded, by the subfolder's path."""

    def over(self, remembered: "Selection") -> "Selection":
        """Each option that is given here replaces the remembered one, except that exclusions add up."""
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
            return path.suffix.lower() in RECORD_SUFFIXES
        return path.suffix.lower() in DOCUMENT_SUFFIXES or path.name in _BARE_NAMES


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern may match the whole path, or a file's or a folder's name in it. As in a shell, ** can be no folder."""
    parts = name.lower().split("/")
    stretches = ["/".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)]
    bare = [pattern.lower().removeprefix("./").rstrip("/") for pattern in patterns]
    return any(fnmatchcase(stretch, pattern.replace("**/", "*")) for stretch in stretches for pattern in bare)
