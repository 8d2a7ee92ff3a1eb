"""Put a pack in its place without ever leaving half a file, or replacing what is not a pack."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kvpack.errors import PackError
from kvpack.format.container import StrPath, has_signature
from kvpack.progress import Progress


def check_destination(path: StrPath, *, force: bool = False) -> bool:
    """Raise unless a pack may be written there, and say whether it would replace a file. Cheap: call it early."""
    path = Path(path)
    try:
        exists = path.exists()
        if exists and not path.is_file():
            raise PackError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if exists and not force and not has_signature(path):
            raise PackError(f"{path} exists and is not a pack. Choose another name, or overwrite it with --force.")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise _cannot_write(path, error) from error
    return exists


def write_whole(path: StrPath, write: Callable[[BinaryIO], object], *, force: bool = False) -> None:
    exists = check_destination(path, force=force)
    target = Path(path).resolve()  # Write through a symbolic link, not over it.
    draft = target.with_name(f".kvpack-{uuid.uuid4().hex}.tmp")
    try:
        # Unlike tempfile and safetensors, which both write mode 0600, a plain open follows the umask.
        with draft.open("xb") as file:
            if exists:
                shutil.copymode(target, draft)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def updating(path: Path, progress: Progress) -> Iterator[Callable[[], None]]:
    """Updates of one pack take turns. Yields a check that nothing else, such as a build, has replaced it since."""
    import fcntl

    def is_current(file: BinaryIO) -> bool:
        return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())

    def check_unchanged() -> None:
        if not is_current(file):
            raise PackError(f"{path} was replaced or removed meanwhile, and is left as it is. Run the command again.")

    while True:  # The lock is on the pack itself, which the update before this one replaces.
        with ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("rb+"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    progress("Waiting for another append", 0, 0)
                    fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                raise _cannot_write(path, error) from error
            if is_current(file):
                yield check_unchanged
                return


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(folder, error) from error


def remove_old_drafts(folder: Path) -> None:
    """Those that a killed build left. One that was written to lately may belong to a build that still runs."""
    for draft in folder.glob(".kvpack-*.tmp"):
        with suppress(OSError):
            if draft.stat().st_mtime < time.time() - 600:
                draft.unlink()


def _cannot_write(path: StrPath, error: OSError) -> PackError:
    return PackError(f"Cannot write {path}: {error.strerror}. Choose a place that exists, is writable and has room.")
