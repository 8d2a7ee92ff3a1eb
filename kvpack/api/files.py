"""From a document's file to a pack's file."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.api.options import make_settings
from kvpack.errors import PackError
from kvpack.format.container import SUFFIX, StrPath
from kvpack.format.destination import check_destination
from kvpack.library.reading import STDIN, read_text
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.api.pack import Pack


@dataclass(frozen=True)
class BuildResult:
    pack: "Pack"
    path: Path
    replaced: bool
    seconds: float
    """Building and saving, without loading the model."""


def build_file(
    document: StrPath,
    output: StrPath | None = None,
    *,
    model: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    keep_text: bool = True,
    force: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> BuildResult:
    """Read a text file ("-" is standard input), load the model, build the pack and save it.

    The pack goes beside the document, unless output names a file or a folder. The settings are those of build, such as
    ratio, bits and system. All that can be checked is checked before the weights are loaded.
    """
    checked = make_settings(**settings)
    text = read_text(document)
    source = Path("stdin" if document == STDIN else document)
    path = _destination(source, output)
    if document != STDIN and path.resolve() == source.resolve():
        raise PackError(f"{path} is the document itself. Choose another name for the pack.")
    replaced = check_destination(path, force=force)

    from kvpack.api.build import build
    from kvpack.api.models import load_model_for

    loaded, tokenizer = load_model_for(
        text, checked, model, revision=revision, adapter=adapter, device=device, dtype=dtype, progress=progress
    )
    start = time.perf_counter()
    source_name = os.fsencode(source.name).decode(errors="replace")
    pack = build(loaded, tokenizer, text, name=source_name, keep_text=keep_text, progress=progress, **settings)
    pack.save(path, force=force)
    return BuildResult(pack, path, replaced, time.perf_counter() - start)


def _destination(source: Path, output: StrPath | None) -> Path:
    if output is None:
        return source.with_name(source.name + SUFFIX)
    is_folder = os.path.isdir(output) or str(output).endswith(("/", os.sep))  # noqa: PTH112 (Path's can raise)
    return Path(output, source.name + SUFFIX) if is_folder else Path(output)
