"""kvpack extract"""

import sys
from typing import Annotated

import msgspec
from typer import Argument

import kvpack
from kvpack.cli import options
from kvpack.cli.terminal import print_json, printable, warn


def extract(
    file: Annotated[str, Argument(metavar="FILE", help="A document, a pack, or - for standard input.")],
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Print the text that the model will read from a file.

    \b
    kvpack extract manual.pdf
    """
    document = kvpack.read_document(file, encoding=encoding)
    warn(document.notes)
    if as_json:
        headings = [msgspec.structs.asdict(heading) for heading in document.headings]
        print_json(msgspec.structs.asdict(document) | {"headings": headings})
    elif sys.stdout.isatty():
        print(printable(document.text.rstrip("\n")))
    else:  # Exactly, and whatever the locale.
        sys.stdout.buffer.write(document.text.encode())
