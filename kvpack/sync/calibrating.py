"""Calibrate a model on the files that a build would read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from kvpack.compact.calibration import Calibration, calibrate_on, calibration_parts
from kvpack.documents.selection import Selection, check_not_secret
from kvpack.engines.models import Loading, ModelSpec, default_model
from kvpack.engines.transformers.loading import load_model, load_tokenizer
from kvpack.errors import DocumentError
from kvpack.format.document import Document
from kvpack.format.files import StrPath, real_path
from kvpack.progress import Progress, silent
from kvpack.readers.reading import read_document
from kvpack.sync.jobs import folder_jobs


def calibrate_on_files(
    sources: Sequence[StrPath], *, model: str | None = None, progress: Progress = silent, **loading: Unpack[Loading]
) -> Calibration:
    """As kvpack.calibrate, for files and folders. Too little text is refused before the weights are loaded."""
    name = str(model or default_model())
    parts = calibration_parts(*load_tokenizer(name, ModelSpec(name, **loading).revision), _documents(sources))
    return calibrate_on(load_model(name, progress=progress, **loading)[0], parts, progress)


def _documents(sources: Sequence[StrPath]) -> Iterator[Document]:
    """Any text will do, so a folder's files that cannot be read are passed over."""
    for source in sources:
        if not (folder := Path(source)).is_dir():
            yield read_document(source)
            continue
        for job in folder_jobs(folder, real_path(folder), folder, Selection(), Selection())[0]:
            with suppress(DocumentError):
                check_not_secret((document := job.read(None)).text, job.name)
                yield document
