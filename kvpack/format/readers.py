"""Who may read a file. Whatever holds a document's text gets no more readers than the document has."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Readers:
    """Beside the owner: everyone, one group, or nobody."""

    is_everyone: bool = False
    group: int | None = None

    @classmethod
    def of(cls, path: Path | None, destination: Path) -> "Readers":
        """Those who can reach and read path. A folder that also holds the destination guards both, and is passed over.

        Text that comes from no file is its owner's alone.
        """
        if path is None:
            return OWNER
        path, destination = Path(os.path.realpath(path)), Path(os.path.realpath(destination))
        readers = _granted(path, stat.S_IRGRP, stat.S_IROTH)
        for folder in (path, *path.parents) if os.path.isdir(path) else path.parents:
            if destination.is_relative_to(folder):
                break
            readers &= _granted(folder, stat.S_IXGRP, stat.S_IXOTH)
        return readers

    def __and__(self, other: "Readers") -> "Readers":
        if self.is_everyone or other.is_everyone:
            return other if self.is_everyone else self
        return self if self == other else OWNER

    def grant(self, file: Path, mode: int) -> None:
        """Give the file this mode, less the rights of all who are not among these readers."""
        if not self.is_everyone:
            with suppress(OSError):  # Only a member can give a file to a group.
                os.chown(file, -1, -1 if self.group is None else self.group)
            keeps_group = file.stat().st_gid == self.group and not _has_access_list(file)
            mode &= ~(stat.S_IRWXO if keeps_group else stat.S_IRWXO | stat.S_IRWXG)
        with suppress(PermissionError):  # FAT and some network drives have one mode for all their files.
            file.chmod(mode)

    def restrict(self, file: Path) -> None:
        """Take an existing file away from all who are not among these readers."""
        own = Readers.of(file, file)
        if own & self != own:
            (own & self).grant(file, stat.S_IMODE(file.stat().st_mode))


OWNER, EVERYONE = Readers(), Readers(is_everyone=True)


def _granted(path: Path, to_group: int, to_others: int) -> Readers:
    try:
        status = path.stat()
    except OSError:
        return OWNER
    if not status.st_mode & to_group or _has_access_list(path):
        return OWNER
    return EVERYONE if status.st_mode & to_others else Readers(group=status.st_gid)


def _has_access_list(path: Path) -> bool:
    """With a POSIX access list, the mode no longer says who may read."""
    with suppress(OSError, AttributeError):  # Only Linux has listxattr.
        return "system.posix_acl_access" in os.listxattr(path)
    return False
