"""The verbs that look into files and change nothing: inspect, verify and extract."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.cli import summary
from kvpack.cli.options import Encoding, Json, LoadFlags
from kvpack.cli.summary import count_of, fidelity_text, percent, size_of
from kvpack.cli.terminal import (
    complain,
    print_json,
    print_rows,
    print_table,
    printable,
    progress_bars,
    show,
    tell,
    warn,
)
from kvpack.engines.models import ModelSpec
from kvpack.format.files import SUFFIX, is_foreign, list_tensor_files, may_be_pack
from kvpack.readers.reading import is_pack

_SOURCE_FAULTS = {
    "changed": "is out of date: its source has changed. Build it again",
    "gone": "is out of date: its source is gone",
    "excluded": "is out of date: its source is left out of its folder",
    "unchecked": "cannot be checked: no build of yours has noted its source. Build its folder once",
}


def inspect(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PACK | DIR]...", help="Default: the packs in the current folder.")
    ] = None,
    heads: Annotated[bool, Option("--heads", help="Draw a heat map of the slots by layer and head.")] = False,
    text: Annotated[bool, Option("--text", help="Shade the document by how much of each token was kept.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a pack holds, or list the packs in a folder.

    \b
    kvpack inspect doc.txt.safetensors --heads
    """
    paths, is_named = paths or ["."], bool(paths)
    found, unreadable = _packs_in(paths, may_be_pack, recursive=is_named)
    for problem in unreadable.values():
        complain(problem)
    is_listing = found != [Path(paths[0])] or len(paths) > 1
    headers = {}
    for path in found:
        try:
            headers[path] = kvpack.read_header(path)
        except kvpack.PackError as error:
            if not is_listing:
                raise
            complain(error)

    if as_json:
        records = [_record(path, header, heads, text) for path, header in headers.items()]
        print_json(records if is_listing else records[0])
    elif not found:
        tell(f"No packs in {', '.join(paths)}. Make one with: kvpack build DOCUMENT")
    elif is_listing and not (heads or text):
        _print_list(headers)
    else:
        for path, header in headers.items():
            _print_pack(path, header, heads, text)
    if unreadable or len(headers) < len(set(found)):
        raise Exit(1)


def _record(path: Path, header: "kvpack.Header", heads: bool, text: bool) -> dict[str, Any]:
    record = summary.pack_record(path, header)
    for entry, part in zip(record["parts"], kvpack.load(path).parts if heads or text else (), strict=False):
        if heads:
            entry["slots_per_head"] = part.slots_per_head()
        if text:
            entry["kept_by_token"] = part.kept_by_token()
    return record


def _print_pack(path: Path, header: "kvpack.Header", heads: bool, text: bool) -> None:
    show(path, "bold")
    print_rows(summary.all_rows(path, header))
    summary.warn_if_low(header)
    for part in kvpack.load(path).parts if heads or text else ():
        if heads:
            summary.draw_heads(part.slots_per_head(), part.num_tokens)
        if text:
            summary.draw_tokens(part.kept_by_token())


def _print_list(headers: "dict[Path, kvpack.Header]") -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("Pack", overflow="fold")
    for title in ("Tokens", "Keeps", "Size", "Fidelity"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("Model", overflow="fold")
    for path, header in headers.items():
        table.add_row(
            printable(path),
            f"{header.num_tokens:,}",
            percent(header.settings.ratio),
            size_of(path.stat().st_size),
            "unfinished" if header.num_pending else fidelity_text(header.fidelity),
            printable(header.model.name.rpartition("/")[2]),
        )
    print_table(table, folds_in_pipes=False)


def verify(
    paths: Annotated[list[str], Argument(metavar="(PACK | DIR)...", help="A folder counts with those below it.")],
    *,
    sources: Annotated[
        bool, Option("--sources", help="Also fail each pack whose source has changed or is gone.")
    ] = False,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="NAME", help="Also check that this is each pack's model.")
    ] = None,
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Check packs' structure, checksums and numbers. It reads every byte.

    \b
    kvpack verify packs/
    """
    if model is None and (chosen := ModelSpec(**loading.keywords).chosen):
        raise kvpack.OptionError(f"--{chosen[0]} belongs to a model. Name that too, with -m.")
    # Damage to a pack's first bytes makes it look like any other file, so only a whole foreign file is passed over.
    found, unreadable = _packs_in(paths, lambda path: may_be_pack(path) or not is_foreign(path))
    if not (found or unreadable):
        raise kvpack.PackError(f"No packs in {', '.join(paths)}. Their names end in {SUFFIX}.")
    loaded: tuple[Any, ...] = ()
    if model is not None:
        with progress_bars() as progress:
            loaded = kvpack.load_model(model, progress=progress, **loading.keywords)
    records, states = [], kvpack.check_sources(sorted(found)) if sources else {}
    for path in sorted({*found, *unreadable}):
        record = _failure(path, unreadable[path]) if path in unreadable else _verified(path, loaded, states.get(path))
        records.append(record)
        if not as_json:
            _print_verdict(record)
    num_failed = sum(not record["ok"] for record in records)
    if as_json:
        print_json(records)
    elif len(records) > 1:
        show(f"{count_of(len(set(found)), 'pack')}, {num_failed:,} failed", "bold")
    raise Exit(1 if num_failed else 0)


def _verified(path: Path, loaded: tuple[Any, ...], source_state: str | None) -> dict[str, Any]:
    try:
        pack = kvpack.load(path)
        pack.verify(*loaded)
    except kvpack.KvpackError as error:
        return _failure(path, " ".join(str(error).splitlines()))
    record: dict[str, Any] = {"path": str(path), "ok": True, "error": None}
    if pack.header.num_pending:
        record["unfinished"] = summary.describe_unfinished(pack.header)
    if source_state is not None:
        record["source"] = source_state
    if source_state in _SOURCE_FAULTS:
        record |= _failure(path, f"{path} {_SOURCE_FAULTS[source_state]}.")
    return record


def _failure(path: Path, problem: str) -> dict[str, Any]:
    return {"path": str(path), "ok": False, "error": problem}


def _print_verdict(record: dict[str, Any]) -> None:
    path, problem = record["path"], record["error"]
    if problem is not None:
        show(f"FAILED  {problem if path in problem else f'{path}: {problem}'}", "red")
    elif "unfinished" in record:
        show(f"ok      {path} (unfinished: {record['unfinished']})")
    else:
        show(f"ok      {path}{' (it has no source)' if record.get('source') == 'unknown' else ''}")


def _packs_in(
    names: list[str], is_wanted: Callable[[Path], bool], *, recursive: bool = True
) -> tuple[list[Path], dict[Path, str]]:
    """The packs that are named or lie in the named folders, and the folders that cannot be read, with the cause."""
    packs: list[Path] = []
    unreadable: dict[Path, str] = {}
    for name in names:
        if os.path.isdir(name):
            listing = list_tensor_files(name, recursive=recursive)
            packs += filter(is_wanted, map(Path, listing.files))
            unreadable |= {Path(folder): cause for folder, cause in listing.unreadable.items()}
        else:
            packs.append(Path(name))
    return packs, unreadable


def extract(
    file: Annotated[str, Argument(metavar="FILE", help="A document, a pack, or - for standard input.")],
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Print the text that the model will read from a file.

    \b
    kvpack extract manual.pdf
    """
    document = kvpack.read_document(file, encoding=encoding)
    warn(*document.notes)
    if as_json:
        print_json(document)
    elif sys.stdout.isatty():
        print(printable(document.text.rstrip("\n")))
    else:
        # A pipe may end at a terminal, so only a file gets a pack's control codes.
        text = printable(document.text) if is_pack(file) and not sys.stdout.seekable() else document.text
        sys.stdout.buffer.write(text.encode())  # In UTF-8, whatever the locale.
        if text != document.text:
            warn("Control codes were replaced. For the exact text, redirect to a file.")
