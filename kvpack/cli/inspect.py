"""kvpack inspect"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.cli import options, sources, summary
from kvpack.cli.terminal import complain, out, print_json, print_table, printable, tell


def inspect(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PACK | DIR]...", help="Default: the packs in the current folder.")
    ] = None,
    heads: Annotated[bool, Option("--heads", help="Draw a heat map of the slots by layer and head.")] = False,
    text: Annotated[bool, Option("--text", help="Shade the document by how much of each token was kept.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what a pack holds, or list the packs in a folder.

    \b
    kvpack inspect doc.txt.safetensors --heads
    """
    paths, is_named = paths or ["."], bool(paths)
    found, unreadable = sources.packs_in(paths, recursive=is_named)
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
    record = summary.as_json(path, header)
    for entry, part in zip(record["parts"], kvpack.load(path).parts if heads or text else (), strict=False):
        if heads:
            entry["slots_per_head"] = part.slots_per_head()
        if text:
            entry["kept_by_token"] = part.kept_by_token()
    return record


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
            summary.percent(header.settings.ratio),
            summary.size_of(path.stat().st_size),
            "unfinished" if header.num_pending else summary.fidelity_text(header.fidelity),
            printable(header.model.name.rpartition("/")[2]),
        )
    print_table(table, folds_in_pipes=False)


def _print_pack(path: Path, header: "kvpack.Header", heads: bool, text: bool) -> None:
    model, settings = header.model, header.settings
    rows = summary.main_rows(path, header)
    if header.conversation is None:
        rows["Document"] += ", text included" if header.source.has_text else ", text left out"
    rows["Model"] += f"\n{len(model.windows)} layers of {model.heads} KV heads, built in {model.dtype}"
    rows["Model"] += f", revision {model.revision[:7]}" if model.revision else ""
    words = [f"ratio {settings.ratio:g}", f"{settings.effort} effort", f"{settings.bits} bits", f"seed {settings.seed}"]
    if settings.keep_recent:
        words.append(f"last {settings.keep_recent:,} tokens exact")
    if settings.part_tokens:
        words.append(f"parts of up to {settings.part_tokens} tokens")
    if settings.questions_sha256:
        words.append("fitted to expected questions")
    rows["Settings"] = ", ".join([*words, f"format {header.format}"])
    extras = {"System": settings.system, "Template": settings.template_args, "Fields": header.fields}
    rows |= {label: json.dumps(value, ensure_ascii=False) for label, value in extras.items() if value}
    out.print(printable(path), style="bold", soft_wrap=True)
    summary.print_rows(rows)
    summary.warn_if_low(header)
    if heads or text:
        from kvpack.cli.shading import print_heads, print_text

        for part in kvpack.load(path).parts:
            if heads:
                print_heads(part.slots_per_head(), part.num_tokens)
            if text:
                print_text(part.kept_by_token())
