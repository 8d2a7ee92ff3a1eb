"""kvpack build"""

import shlex
from typing import Annotated

from typer import Argument, Option

import kvpack
from kvpack.cli import options, summary
from kvpack.cli.terminal import out, print_json, printable, progress_bars


def build(
    document: Annotated[str, Argument(metavar="DOCUMENT", help="A UTF-8 text file, or - for standard input.")],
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
    effort: options.Effort = "standard",
    questions_file: Annotated[
        str | None,
        Option("--questions", metavar="FILE", help="Questions that you expect, a line each or as JSON Lines."),
    ] = None,
    keep_recent: options.KeepRecent = 0,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="A file or folder for the pack. Default: DOCUMENT.safetensors."),
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    system: options.System = None,
    template_arg: options.TemplateArgs = None,
    bits: options.Bits = 16,
    seed: options.Seed = 0,
    no_text: Annotated[bool, Option("--no-text", help="Leave the text out. The pack is still confidential.")] = False,
    force: Annotated[bool, Option("--force", help="Overwrite the output even if it is not a pack.")] = False,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Read a document and save it as a pack.

    \b
    kvpack build doc.txt --ratio 0.2
    """
    if document == questions_file == "-":
        raise kvpack.OptionError("Standard input can hold the document or the questions. Put one of them in a file.")
    with progress_bars() as progress:
        result = kvpack.build_file(
            document,
            output,
            model=model,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            keep_text=not no_text,
            force=force,
            progress=progress,
            ratio=None if ratio is None else options.parse_ratio(ratio),
            max_size=None if max_size is None else options.parse_size(max_size),
            min_fidelity=min_fidelity,
            effort=effort,
            questions=None if questions_file is None else kvpack.read_questions(questions_file),
            keep_recent=keep_recent,
            bits=bits,
            seed=seed,
            system=system,
            template_args=options.parse_template_args(template_arg),
        )
    header = result.pack.header
    if as_json:
        print_json({**summary.as_json(result.path, header), "seconds": result.seconds, "replaced": result.replaced})
    else:
        headline = f"Wrote {result.path}" + (", replacing the earlier file" if result.replaced else "")
        out.print(printable(headline), style="bold", soft_wrap=True)
        summary.print_rows({**summary.main_rows(result.path, header), "Time": f"{result.seconds:.1f} s"})
        command = f'kvpack ask {shlex.quote(str(result.path))} "What is this document about?"'
        out.print(printable(f"Try: {command}"), soft_wrap=True)
    summary.warn_if_low(header)
