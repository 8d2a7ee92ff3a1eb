"""The one step by which every writer replaces or removes a pack.

A writer notes the file's version when it begins, and decides whether that version may go. Its work can then take hours.
So at the end, under a lock, the guard checks that the version is still the same, or that the newer one loses nothing.
"""

import fcntl
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kvpack.errors import PackError
from kvpack.format.container import Stamp, StrPath, stamp_of
from kvpack.format.destination import cannot_write
from kvpack.format.readers import Readers
from kvpack.progress import Progress


class ConflictError(PackError):
    """Writing there would lose what another writer has put there."""


@dataclass(frozen=True)
class Guard:
    path: Path
    seen: Stamp | None
    """The version that the writer may replace. None if there was no file."""

    @classmethod
    def begin(cls, path: StrPath) -> "Guard":
        return cls(Path(path), stamp_of(path))

    def write(
        self, write: Callable[[BinaryIO], object], readers: Readers, loses_nothing: Callable[[], bool] = lambda: False
    ) -> "Guard":
        """Replace the file whole or not at all, and return the guard of the new version.

        It gets the mode of the file that it replaces, or else the umask's, less the rights of all but these readers.
        loses_nothing is asked only if the file has changed meanwhile.
        """
        target = Path(os.path.realpath(self.path))  # Write through a symbolic link, not over it.
        draft = target.with_name(f".kvpack-{uuid.uuid4().hex}.tmp")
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
                    mode, readers = stat.S_IMODE(target.stat().st_mode), readers & Readers.of(target, target)
                readers.grant(draft, mode)
                draft.replace(target)
                # A move removes the old pack next, so the new name must reach the disk first. Not every file system
                # can sync a folder.
                with suppress(OSError):
                    os.fsync(folder)
                return Guard.begin(self.path)
        except OSError as error:
            raise cannot_write(self.path, error) from error
        finally:
            draft.unlink(missing_ok=True)

    def remove(self) -> None:
        try:
            with locked(Path(os.path.realpath(self.path)).parent):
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
def taking_turns(path: Path, progress: Progress) -> Iterator[Guard]:
    """Let appends to one pack wait for each other, where the guard alone would refuse all but the first."""
    while True:  # The lock is on the pack itself, which the append before this one replaces.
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
                raise cannot_write(path, error) from error
            if is_current:
                yield guard
                return
