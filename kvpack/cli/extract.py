"""kvpack extract"""

import sys
from typing import Annotated

import msgspec
from typer import Argument

import kvpack
from kvpack.cli import options
from kvpack.cli.terminal import print_json, printable, warn
from kvpack.readers.reading import is_pack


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
    else:  # Whatever the locale. A pipe may end at a terminal, so only a file gets a pack's control codes.
        text = printable(document.text) if is_pack(file) and not sys.stdout.seekable() else document.text
        sys.stdout.buffer.write(text.encode())
        warn(["Control codes were replaced. For the exact text, redirect to a file."] if text != document.text else [])
