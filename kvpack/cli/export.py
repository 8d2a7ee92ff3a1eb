"""kvpack export"""

import shlex
from typing import Annotated

from typer import Argument, Option

import kvpack
from kvpack.cli import options, summary
from kvpack.cli.terminal import out, print_json, printable, progress_bars, warn


def export(
    pack: Annotated[str, Argument(metavar="PACK", help="One that was built with --portable.")],
    to: Annotated[str, Option(metavar="ENGINE", help="llama.cpp.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A folder or a .llama file. Default: beside the pack."),
    ] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="A running llama-server: follow its layout and check its model.")
    ] = None,
    gguf: Annotated[
        str | None, Option(metavar="FILE", help="The model's GGUF file, to check against the pack.")
    ] = None,
    part: Annotated[int | None, Option(metavar="N", help="Of a pack of several, counted from 1.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite a file that is not an export.")] = False,
    model: options.Model = None,
    revision: options.Revision = None,
    dtype: options.Dtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a portable pack as a state for llama-server.

    \b
    kvpack export doc.txt.safetensors --to llama.cpp --gguf model.gguf
    """
    with progress_bars() as progress:
        result = kvpack.export_file(
            pack,
            output,
            to=to,
            gguf=gguf,
            server=server,
            part=None if part is None else part - 1,
            model=model,
            revision=revision,
            dtype=dtype,
            force=force,
            progress=progress,
        )
    path, size = result.path, result.path.stat().st_size
    if as_json:
        print_json({"path": str(path), "cells": result.cells, "file_bytes": size, "notes": result.notes})
    else:
        out.print(
            printable(f"Wrote {path}: {result.cells:,} cells, {summary.size_of(size)}"), style="bold", soft_wrap=True
        )
        commands = (
            [["llama-server", "-m", gguf or "MODEL.gguf", "--slot-save-path", str(path.parent)]]
            if server is None
            else []
        )
        commands.append(
            ["kvpack", "ask", str(path), "What is this document about?", *(["--server", server] if server else [])]
        )
        for label, command in zip(("Try:", "Then:"), commands, strict=False):
            out.print(printable(f"{label} {shlex.join(command)}"), soft_wrap=True)
    warn(result.notes)
    summary.warn_if_low(kvpack.read_header(pack))
