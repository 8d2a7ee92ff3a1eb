"""kvpack append"""

from typing import Annotated

from typer import Argument

import kvpack
from kvpack.cli import options, summary
from kvpack.cli.terminal import progress_bars


def append(
    pack: Annotated[str, Argument(metavar="PACK", help="It is replaced, whole or not at all.")],
    document: Annotated[str, Argument(metavar="DOCUMENT", help="Any file that build reads; - for standard input.")],
    encoding: options.Encoding = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Add text to a pack. Only the new text is read.

    \b
    kvpack append diary.txt.safetensors today.txt
    """
    with progress_bars() as progress:
        result = kvpack.append_file(
            pack,
            document,
            encoding=encoding,
            model=model,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            progress=progress,
        )
    summary.print_result(result, f"Added to {result.path}", as_json)
