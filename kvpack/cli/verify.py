"""kvpack verify"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.cli import options, sources, summary
from kvpack.cli.terminal import out, print_json, printable, progress_bars
from kvpack.format.container import SUFFIX, is_foreign, list_tensor_files


def verify(
    paths: Annotated[list[str], Argument(metavar="(PACK | DIR)...", help="A folder counts with those below it.")],
    model: Annotated[
        str | None, Option("--model", "-m", metavar="NAME", help="Also check that this is each pack's model.")
    ] = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Check packs' structure, checksums and numbers. It reads every byte.

    \b
    kvpack verify packs/
    """
    if model is None and (revision or adapter):
        raise kvpack.OptionError("A revision or an adapter belongs to a model. Name that too, with -m.")
    found = sources.packs_in(paths)
    # Damage to a pack's first bytes makes it look like any other file.
    others = {Path(path) for name in paths for path in list_tensor_files(name)} - set(found)
    found = sorted({*found, *(path for path in others if not is_foreign(path))})
    if not found:
        raise kvpack.PackError(f"No packs in {', '.join(paths)}. Their names end in {SUFFIX}.")
    loaded: tuple[Any, ...] = ()
    if model is not None:
        with progress_bars() as progress:
            loaded = kvpack.load_model(
                model, revision=revision, adapter=adapter, device=device, dtype=dtype, progress=progress
            )
    problems = {}
    for path in found:
        problems[path] = problem = _problem_of(path, loaded)
        if not as_json:
            line = (
                f"ok      {path}"
                if problem is None
                else f"FAILED  {problem if str(path) in problem else f'{path}: {problem}'}"
            )
            out.print(printable(line), style="" if problem is None else "red", soft_wrap=True)
    num_failed = sum(problem is not None for problem in problems.values())
    if as_json:
        print_json([{"path": str(path), "ok": error is None, "error": error} for path, error in problems.items()])
    elif len(found) > 1:
        out.print(f"{summary.count_of(len(found), 'pack')}, {num_failed:,} failed", style="bold")
    raise Exit(1 if num_failed else 0)


def _problem_of(path: Path, loaded: tuple[Any, ...]) -> str | None:
    try:
        kvpack.read_header(path)  # Its errors need no torch.
        kvpack.load(path).verify(*loaded)
    except kvpack.KvpackError as error:
        return " ".join(str(error).splitlines())
    return None
