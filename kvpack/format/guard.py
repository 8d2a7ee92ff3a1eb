"""Write and remove files without losing another writer's work, and without showing a document to more people.

Every writer goes through a Guard. It notes the file's version when the work begins, which may be hours before it ends.
At the end, under a lock, it checks that the version is still the same, or that replacing the newer one loses nothing.
"""

import fcntl
import hashlib
import os
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kvpack.errors import PackError
from kvpack.format.files import Stamp, StrPath, has_signature, real_path, stamp_of
from kvpack.progress import Progress


class ConflictError(PackError):
    """Writing there would lose what another writer has put there."""


@dataclass(frozen=True)
class Permissions:
    """Who may read a file beside its owner: everyone, one group, or nobody.

    A file that holds a document's text is never readable by more people than the document is.
    """

    is_everyone: bool = False
    group: int | None = None

    @classmethod
    def of(cls, path: Path | None, destination: Path) -> "Permissions":
        """Who can reach and read path, for text that goes from there to destination. Without a path, only the owner.

        A folder that holds both protects both, so its mode is not counted.
        """
        if path is None:
            return OWNER
        path, destination = real_path(path), real_path(destination)
        allowed = _granted(path, stat.S_IRGRP, stat.S_IROTH)
        for folder in (path, *path.parents) if os.path.isdir(path) else path.parents:
            if destination.is_relative_to(folder):
                break
            allowed &= _granted(folder, stat.S_IXGRP, stat.S_IXOTH)
        return allowed

    def __and__(self, other: "Permissions") -> "Permissions":
        if self.is_everyone or other.is_everyone:
            return other if self.is_everyone else self
        return self if self == other else OWNER

    def grant(self, file: Path, mode: int) -> None:
        """Give the file this mode, without the rights of anyone whom these permissions leave out."""
        if not self.is_everyone:
            with suppress(OSError):  # Only a member can give a file to a group.
                os.chown(file, -1, -1 if self.group is None else self.group)
            keeps_group = file.stat().st_gid == self.group and not _has_access_list(file)
            mode &= ~(stat.S_IRWXO if keeps_group else stat.S_IRWXO | stat.S_IRWXG)
        with suppress(PermissionError):  # FAT and some network drives have one mode for all their files.
            file.chmod(mode)

    def restrict(self, file: Path) -> None:
        """Take away the rights to an existing file from anyone whom these permissions leave out."""
        own = Permissions.of(file, file)
        if own & self != own:
            (own & self).grant(file, stat.S_IMODE(file.stat().st_mode))


OWNER, EVERYONE = Permissions(), Permissions(is_everyone=True)


def _granted(path: Path, to_group: int, to_others: int) -> Permissions:
    try:
        status = path.stat()
    except OSError:
        return OWNER
    if not status.st_mode & to_group or _has_access_list(path):
        return OWNER
    return EVERYONE if status.st_mode & to_others else Permissions(group=status.st_gid)


def _has_access_list(path: Path) -> bool:
    """With a POSIX access list, the mode no longer says who may read."""
    with suppress(OSError, AttributeError):  # Only Linux has listxattr.
        return "system.posix_acl_access" in os.listxattr(path)
    return False


@dataclass(frozen=True)
class Guard:
    path: Path
    seen: Stamp | None
    """The version that the writer may replace. None if there was no file."""

    @classmethod
    def begin(cls, path: StrPath) -> "Guard":
        return cls(Path(path), stamp_of(path))

    def without_link(self) -> "Guard":
        """For a hidden file of kvpack's own. A link in its place is removed, since a write would follow it."""
        if not self.path.is_symlink():
            return self
        self.remove()
        return Guard(self.path, None)

    def write(
        self,
        write: Callable[[BinaryIO], object],
        allowed: Permissions,
        loses_nothing: Callable[[], bool] = lambda: False,
    ) -> "Guard":
        """Replace the file whole or not at all, and return the guard of the new version.

        The new file gets the mode of the old one, or else the umask's, narrowed to the allowed permissions.
        loses_nothing is called only if the file has changed meanwhile.
        """
        target = real_path(self.path)  # Write through a symbolic link, not over it.
        draft = draft_beside(target)
        try:
            draft.touch(exist_ok=False)  # This shows the mode that the umask gives.
            mode = stat.S_IMODE(draft.stat().st_mode)
            draft.unlink()
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            with locked(target.parent) as folder:
                if stamp_of(self.path) != self.seen and not loses_nothing():
                    raise self._conflict()
                with suppress(FileNotFoundError):
                    mode, allowed = stat.S_IMODE(target.stat().st_mode), allowed & Permissions.of(target, target)
                allowed.grant(draft, mode)
                draft.replace(target)
                # When a pack is moved, its old file is removed next, so the new name must reach the disk first. Not
                # every file system can sync a folder.
                with suppress(OSError):
                    os.fsync(folder)
                return Guard.begin(self.path)
        except OSError as error:
            raise _cannot_write(self.path, error) from error
        finally:
            draft.unlink(missing_ok=True)

    def remove(self) -> None:
        try:
            with locked(real_path(self.path).parent):
                if stamp_of(self.path) not in (self.seen, None):
                    raise self._conflict()
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise PackError(f"Cannot remove {self.path}: {error.strerror}. Check its folder.") from error

    def _conflict(self) -> ConflictError:
        return ConflictError(f"{self.path} was changed meanwhile, and is left as it is. Run the command again.")


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Lock the folder itself, which needs no lock file and also covers packs that do not exist yet."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def append_lock(path: Path, progress: Progress) -> Iterator[Guard]:
    """Make appends to one pack wait for each other. A guard alone would refuse all but the first."""
    while True:  # The lock is on the pack's file. If the append before this one replaces that, lock the new file.
        with ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("rb+"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    progress("Waiting for another append", 0, 0)
                    fcntl.flock(file, fcntl.LOCK_EX)
                guard, is_current = Guard.begin(path), os.path.samestat(os.fstat(file.fileno()), path.stat())
            except OSError as error:
                raise _cannot_write(path, error) from error
            if is_current:
                yield guard
                return


def check_destination(path: StrPath, *, force: bool = False, option: str = "--force") -> bool:
    """Raise unless a pack may be written there, and return whether a file is there. Call it before slow work."""
    path = Path(path)
    try:
        exists = path.exists()
        if exists and not path.is_file():
            raise PackError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if exists and not force and not has_signature(path):
            raise PackError(f"{path} exists and is not a pack. Choose another name, or overwrite it with {option}.")
        with suppress(FileNotFoundError):
            path.stat()  # This raises on a looped link.
        tempfile.TemporaryFile(dir=real_path(path).parent).close()
    except OSError as error:
        raise _cannot_write(path, error) from error
    return exists


def make_folder(folder: Path, like: Path | None = None) -> None:
    """Make a folder for packs. If it is new, only those who may read the folder of documents, like, may read it."""
    try:
        if like is not None and not os.path.lexists(folder):
            make_folder(folder.parent, like.parent)
            folder.mkdir(exist_ok=True)
            Permissions.of(like, folder).restrict(folder)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(folder, error) from error


def draft_beside(path: Path) -> Path:
    """A new hidden name, for a file that is about to take this path."""
    return path.with_name(f".kvpack-{uuid.uuid4().hex}.tmp")


def unfinished_path(pack: Path) -> Path:
    """Where a build keeps its work while the pack that it will replace stays whole."""
    return pack.with_name(f".kvpack-{hashlib.sha256(os.fsencode(pack.name)).hexdigest()[:16]}.unfinished")


def remove_old_drafts(folder: Path) -> None:
    """Remove what killed builds left. Recent files stay, since their build may still run or be resumed."""
    for pattern, seconds in ((".kvpack-*.tmp", 600), (".kvpack-*.unfinished", 30 * 86_400)):
        for draft in folder.glob(pattern):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - seconds:
                    draft.unlink()


def _cannot_write(path: StrPath, error: OSError) -> PackError:
    return PackError(f"Cannot write {path}: {error.strerror}. Choose a place that exists, is writable and has room.")
