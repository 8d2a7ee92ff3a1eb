"""The command line: one module a verb, each a thin call into the library. Only this package uses typer and rich."""

import os
import sys

import typer

import kvpack
from kvpack.cli.append import append
from kvpack.cli.ask import ask
from kvpack.cli.build import build
from kvpack.cli.chat import chat
from kvpack.cli.evaluate import evaluate
from kvpack.cli.export import export
from kvpack.cli.extract import extract
from kvpack.cli.inspect import inspect
from kvpack.cli.search import search
from kvpack.cli.serve import serve
from kvpack.cli.terminal import complain
from kvpack.cli.verify import verify
from kvpack.errors import OUT_OF_MEMORY, is_out_of_memory

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(build)
app.command()(inspect)
app.command()(ask)
app.command()(chat)
app.command()(search)
app.command()(append)
app.command()(serve)
app.command("eval")(evaluate)
app.command()(verify)
app.command()(export)
app.command()(extract)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvpack {kvpack.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Read a document once, shrink the model's cache of it into a pack, and answer questions from the pack.

    \b
    kvpack build doc.txt
    kvpack ask doc.txt.safetensors "Who signed it?"
    """


def main() -> None:
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):  # Read when those libraries are imported.
        os.environ.setdefault(variable, "error")
    try:
        app(prog_name="kvpack")
    except kvpack.KvpackError as error:
        complain(error)
        sys.exit(2 if isinstance(error, kvpack.OptionError) else 1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        complain(OUT_OF_MEMORY)
        sys.exit(1)
