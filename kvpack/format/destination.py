"""Check and prepare the place where a pack will be written."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kvpack.errors import PackError
from kvpack.format.container import StrPath, has_signature
from kvpack.format.readers import Readers


def check_destination(path: StrPath, *, force: bool = False, option: str = "--force") -> bool:
    """Raise unless a pack may be written there, and say whether it would replace a file. Cheap: call it early."""
    path = Path(path)
    try:
        exists = path.exists()
        if exists and not path.is_file():
            raise PackError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if exists and not force and not has_signature(path):
            raise PackError(f"{path} exists and is not a pack. Choose another name, or overwrite it with {option}.")
        with suppress(FileNotFoundError):
            path.stat()  # This raises on a looped link.
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise cannot_write(path, error) from error
    return exists


def make_folder(folder: Path, like: Path | None = None) -> None:
    """like is the folder of documents that it mirrors. A new folder gets no more readers than its counterpart has."""
    try:
        if like is not None and not os.path.lexists(folder):
            make_folder(folder.parent, like.parent)
            folder.mkdir(exist_ok=True)
            Readers.of(like, folder).restrict(folder)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from error


def unfinished_path(pack: Path) -> Path:
    """Where a build keeps its work while the pack that it will replace stays whole."""
    return pack.with_name(f".kvpack-{hashlib.sha256(os.fsencode(pack.name)).hexdigest()[:16]}.unfinished")


def remove_old_drafts(folder: Path) -> None:
    """Remove what a killed build left. A recent draft may be of a build that still runs, and work may be taken up."""
    for pattern, seconds in ((".kvpack-*.tmp", 600), (".kvpack-*.unfinished", 30 * 86_400)):
        for draft in folder.glob(pattern):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - seconds:
                    draft.unlink()


def cannot_write(path: StrPath, error: OSError) -> PackError:
    return PackError(f"Cannot write {path}: {error.strerror}. Choose a place that exists, is writable and has room.")
