"""Tell whether packs still hold what their sources say."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from kvpack.documents.reading import read_document
from kvpack.documents.sources import record_jobs
from kvpack.errors import DocumentError, KvpackError
from kvpack.format.container import StrPath, read_header
from kvpack.format.document import Document
from kvpack.format.provenance import is_gone, source_path
from kvpack.format.text import digest

Freshness = Literal["current", "changed", "gone", "unknown"]


def check_sources(packs: Iterable[StrPath]) -> dict[Path, Freshness]:
    """Read each pack's source again, and compare. Text that was appended to a pack does not count as a change.

    It is "unknown" where the pack does not record its source, or that cannot be read.
    """

    @functools.lru_cache(1)
    def records_in(file: Path, encoding: str | None) -> dict[str, object]:
        return {job.name: job.content for job in record_jobs(file, Path(), "", encoding)}

    def check(pack: Path) -> Freshness:
        header = read_header(pack)
        own, file = header.source, source_path(pack, header)
        if file is not None and is_gone(file):
            return "gone"
        if file is None or not os.path.isfile(file) or (own.file is None and own.is_appended):
            return "unknown"
        encoding, expected = (own.file.encoding, own.file.sha256) if own.file else (None, own.sha256)
        if own.file is not None and own.file.is_record:
            records = records_in(file, encoding)
            if not isinstance(record := records.get(own.name or ""), Document):
                return "unknown" if any(isinstance(each, DocumentError) for each in records.values()) else "gone"
            return "current" if (digest(record.text), record.fields) == (expected, header.fields) else "changed"
        return "current" if digest(read_document(file, encoding=encoding).text) == expected else "changed"

    states: dict[Path, Freshness] = {}
    for pack in map(Path, packs):
        try:
            states[pack] = check(pack)
        except KvpackError:
            states[pack] = "unknown"
    return states
