"""Tell whether packs still hold what their sources say, and cut a pack loose from its source."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from kvpack.documents.following import Follower, Freshness
from kvpack.documents.ledger import edit_ledger
from kvpack.errors import KvpackError
from kvpack.format.container import StrPath, read_header
from kvpack.format.guard import Guard
from kvpack.format.header import require_document
from kvpack.format.provenance import is_gone, real, source_path
from kvpack.format.readers import EVERYONE


def check_sources(packs: Iterable[StrPath]) -> dict[Path, Freshness]:
    """Read each pack's source again, and compare. Text that was appended to a pack does not count as a change.

    A source that is empty or cannot be read has "changed". It is "unchecked" where no build by this user has noted the
    source, which is then not opened, and "unknown" where the pack has no source or cannot be read.
    """
    follower = Follower()

    def check(pack: Path) -> Freshness:
        header = read_header(pack)
        freshness = follower.standing(follower.link(str(pack)), header, rereads=True).freshness
        if freshness != "unknown" or header.source.file is None or (file := source_path(pack, header)) is None:
            return freshness
        return "gone" if is_gone(file) else "unchecked"

    states: dict[Path, Freshness] = {}
    for pack in map(Path, packs):
        try:
            states[pack] = check(pack)
        except KvpackError:
            states[pack] = "unknown"
    return states


def keep(pack: StrPath) -> None:
    """Let a pack stand on its own. It stays in its library whatever becomes of its source, and is never pruned."""
    from kvpack.format.file import open_contents
    from kvpack.format.writing import write_contents

    guard, contents = Guard.begin(pack), open_contents(Path(pack))
    require_document(contents.header, pack)
    source = msgspec.structs.replace(contents.header.source, file=None, collection=None)
    if source != contents.header.source:
        header = msgspec.structs.replace(contents.header, source=source)
        guard.write(partial(write_contents, replace(contents, header=header)), EVERYONE)
    edit_ledger(real(guard.path.parent), {guard.path.name: None})
