"""Find the packs whose source is gone. A pack may hold the last copy of its text, so any doubt spares it."""

from collections.abc import Iterator
from pathlib import Path

from kvpack.errors import DocumentError, PackError
from kvpack.format.container import SUFFIX, find_packs, read_header
from kvpack.library.reading import storable
from kvpack.library.sources import Job, collection_of, record_file


def orphans(source: Path, root: Path, jobs: list[Job], records: bool) -> Iterator[tuple[str, Path]]:
    """Each one's name and path. It was made by a build of this source, and stands where that build put it."""
    wanted, read = {job.pack for job in jobs}, {job.pack.parent for job in jobs}
    # A record that cannot be read may be any of those that seem to be gone.
    unsure = {job.pack for job in jobs if isinstance(job.origin, DocumentError)}
    for path in find_packs(root):
        try:
            if path in wanted or (found := read_header(path).source).collection != collection_of(source):
                continue
        except PackError:
            continue
        relative, name = path.relative_to(root), found.name or ""
        if not records:
            is_gone = storable(relative.as_posix()) == name + SUFFIX and _is_gone(source / relative.with_suffix(""))
        elif path.name != record_file(name) or path.parent in unsure:
            is_gone = False
        else:
            holder = relative.parent
            is_gone = path.parent in read or (holder.suffix == ".packs" and _is_gone(source / holder.with_suffix("")))
        if is_gone:
            yield name, path


def _is_gone(path: Path) -> bool:
    """Not where it only cannot be seen."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
