"""kvpack build"""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import kvpack
from kvpack.checks import given
from kvpack.cli import folders, options, summary
from kvpack.cli.terminal import ask_yes, progress_bars, tell, warn
from kvpack.readers.reading import is_pack

Patterns = list[str] | None


def build(
    document: Annotated[
        str,
        Argument(
            metavar="DOCUMENT | DIR | PACK",
            help="Text, HTML, PDF, an Office file or e-mail; a folder; a pack to rebuild; - for standard input.",
        ),
    ],
    ratio: Annotated[
        str | None, Option(metavar="SHARE", help="The share of the cache to keep. The default, 0.2, keeps 20%.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="In place of a ratio: keep as much as fits in this, such as 20MB.")
    ] = None,
    min_fidelity: Annotated[
        float | None,
        Option(metavar="SHARE", help="In place of a ratio: the smallest pack that reaches this, such as 0.98."),
    ] = None,
    effort: options.Effort = None,
    portable: options.Portable = None,
    questions_file: Annotated[
        str | None,
        Option("--questions", metavar="FILE", help="Questions that you expect, a line each or as JSON Lines."),
    ] = None,
    keep_recent: options.KeepRecent = None,
    part_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Cut into parts of at most N tokens. Default: 1,024, if it passes the window."),
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file or folder for the pack. Default: DOCUMENT.safetensors."),
    ] = None,
    encoding: options.Encoding = None,
    records: Annotated[
        bool, Option("--records", help='Read JSON Lines of "id", "text" and your own fields: a pack for each.')
    ] = False,
    include: Annotated[Patterns, Option(metavar="GLOB", help="In a folder: only these files. Repeatable.")] = None,
    exclude: Annotated[Patterns, Option(metavar="GLOB", help="In a folder: never these. Repeatable.")] = None,
    also: Annotated[
        Patterns, Option(metavar="GLOB", help="In a folder: these too, whatever their type. Repeatable.")
    ] = None,
    reset: Annotated[
        bool, Option("--reset", help="Take the default settings and patterns, not those that the folder has.")
    ] = False,
    early: Annotated[
        bool,
        Option("--early/--no-early", help="Save new packs with their text first, so that they can be asked at once."),
    ] = True,
    prune: Annotated[bool, Option("--prune", help="Remove the packs whose source is gone or left out.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the tokens, disk and time it would take.")] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the documents over a Ray cluster; local starts one here.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="With --ray: how many. Default: one a GPU.")] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    system: options.System = None,
    template_arg: options.TemplateArgs = None,
    bits: options.Bits = None,
    seed: options.Seed = None,
    keep_text: Annotated[
        bool | None, Option("--text/--no-text", help="Whether to store the text. Without it a pack is still secret.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Fit again what has not changed.")] = False,
    discard: Annotated[bool, Option("--discard", help="Let go of text that may have no other copy.")] = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Read a document, or a folder of them, and save each as a pack.

    \b
    kvpack build doc.txt --ratio 0.2
    kvpack build docs/ -o packs/ --dry-run
    """
    if document == questions_file == "-":
        raise kvpack.OptionError("Standard input can hold the document or the questions. Put one of them in a file.")
    arguments = given(
        model=model,
        revision=revision,
        adapter=adapter,
        device=device,
        dtype=dtype,
        quantize=quantize,
        encoding=encoding,
        keep_text=keep_text,
        reset=reset,
        early=early,
        confirm=partial(_confirm, is_asked=not (force or dry_run or document == "-")),
        force=force,
        discard=discard,
        ratio=None if ratio is None else options.parse_ratio(ratio),
        max_size=None if max_size is None else options.parse_size(max_size),
        min_fidelity=min_fidelity,
        effort=effort,
        portable=portable,
        questions=None if questions_file is None else kvpack.read_questions(questions_file),
        keep_recent=keep_recent,
        part_tokens=part_tokens,
        bits=bits,
        seed=seed,
        system=system,
        template_args=options.parse_template_args(template_arg),
    )
    many = given(include=include or None, exclude=exclude or None, also=also or None, ray=ray, workers=workers)
    if not (many or records or prune or dry_run or os.path.isdir(document)):
        _build_one(document, output, arguments, as_json)
        return
    if is_pack(document):
        raise kvpack.OptionError(f"{document} is a pack, which is rebuilt on its own. Leave out the folder options.")
    many |= {"records": records, "prune": prune, "dry_run": dry_run}
    with progress_bars() as progress:
        results = kvpack.build_folder(
            document,
            output,
            progress=progress,
            on_result=folders.print_result,
            on_note=lambda note: warn([note]),
            **many,
            **arguments,
        )
    built = [result.path.parent for result in results if result.path and result.status in ("built", "reused")]
    folder = output or (str(built[0]) if built and not Path(document).is_dir() else document)
    folders.print_results(results, is_dry=dry_run, as_json=as_json, folder=folder)
    if any(result.status == "failed" for result in results):
        raise Exit(1)


def _confirm(change: str, *, is_asked: bool) -> bool:
    tell(change, "yellow")
    return not is_asked or ask_yes("Go on?")


def _build_one(document: str, output: str | None, arguments: dict[str, Any], as_json: bool) -> None:
    with progress_bars() as progress:
        result = kvpack.build_file(document, output, progress=progress, **arguments)
    summary.print_result(
        result, f"Wrote {result.path}" + (", replacing the earlier file" if result.replaced else ""), as_json
    )
