"""kvpack verify"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.cli import options, sources, summary
from kvpack.cli.terminal import out, print_json, printable, progress_bars
from kvpack.engines.models import ModelSpec
from kvpack.format.container import SUFFIX, is_foreign, may_be_pack

_SOURCE_FAULTS = {
    "changed": "is out of date: its source has changed. Build it again",
    "gone": "is out of date: its source is gone",
    "excluded": "is out of date: its source is left out of its folder",
    "unchecked": "cannot be checked: no build of yours has noted its source. Build its folder once",
}


def verify(
    paths: Annotated[list[str], Argument(metavar="(PACK | DIR)...", help="A folder counts with those below it.")],
    model: Annotated[
        str | None, Option("--model", "-m", metavar="NAME", help="Also check that this is each pack's model.")
    ] = None,
    checks_sources: Annotated[
        bool, Option("--sources", help="Also fail each pack whose source has changed or is gone.")
    ] = False,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Check packs' structure, checksums and numbers. It reads every byte.

    \b
    kvpack verify packs/
    """
    if model is None and (chosen := ModelSpec(model, revision, adapter, device, dtype, quantize).chosen):
        raise kvpack.OptionError(f"--{chosen[0]} belongs to a model. Name that too, with -m.")
    # Damage to a pack's first bytes makes it look like any other file.
    found, unreadable = sources.packs_in(paths, is_wanted=lambda path: may_be_pack(path) or not is_foreign(path))
    if not (found or unreadable):
        raise kvpack.PackError(f"No packs in {', '.join(paths)}. Their names end in {SUFFIX}.")
    loaded: tuple[Any, ...] = ()
    if model is not None:
        with progress_bars() as progress:
            loaded = kvpack.load_model(
                model,
                revision=revision,
                adapter=adapter,
                device=device,
                dtype=dtype,
                quantize=quantize,
                progress=progress,
            )
    records, states = [], kvpack.check_sources(sorted(found)) if checks_sources else {}
    for path in sorted({*found, *map(Path, unreadable)}):
        folder_problems = (problem for folder, problem in unreadable.items() if Path(folder) == path)
        problem = next(folder_problems, None) or _problem_of(path, loaded)
        record: dict[str, Any] = {"path": str(path), "ok": problem is None, "error": problem}
        if problem is None and (header := kvpack.read_header(path)).num_pending:
            record["unfinished"] = summary.unfinished(header)
        if checks_sources and problem is None:
            record["source"] = state = states[path]
            if state in _SOURCE_FAULTS:
                record |= {"ok": False, "error": f"{path} {_SOURCE_FAULTS[state]}."}
        records.append(record)
        if not as_json:
            _print_record(record)
    num_failed = sum(not record["ok"] for record in records)
    if as_json:
        print_json(records)
    elif len(records) > 1:
        out.print(f"{summary.count_of(len(set(found)), 'pack')}, {num_failed:,} failed", style="bold")
    raise Exit(1 if num_failed else 0)


def _print_record(record: dict[str, Any]) -> None:
    path, problem = record["path"], record["error"]
    if problem is not None:
        line = f"FAILED  {problem if path in problem else f'{path}: {problem}'}"
    elif "unfinished" in record:
        line = f"ok      {path} (unfinished: {record['unfinished']})"
    elif record.get("source") == "unknown":
        line = f"ok      {path} (it has no source)"
    else:
        line = f"ok      {path}"
    out.print(printable(line), style="" if problem is None else "red", soft_wrap=True)


def _problem_of(path: Path, loaded: tuple[Any, ...]) -> str | None:
    try:
        kvpack.read_header(path)  # This reports a bad file before torch is imported.
        kvpack.load(path).verify(*loaded)
    except kvpack.KvpackError as error:
        return " ".join(str(error).splitlines())
    return None
