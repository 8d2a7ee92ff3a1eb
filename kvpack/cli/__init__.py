"""The command line: one module a verb, each a thin call into the library. Only this package uses typer and rich."""

import errno
import logging
import os
import sys

import typer

import kvpack
from kvpack.cli.append import append
from kvpack.cli.ask import ask
from kvpack.cli.build import build
from kvpack.cli.chat import chat
from kvpack.cli.doctor import doctor
from kvpack.cli.evaluate import evaluate
from kvpack.cli.export import export
from kvpack.cli.extract import extract
from kvpack.cli.inspect import inspect
from kvpack.cli.keep import keep
from kvpack.cli.models import models
from kvpack.cli.search import search
from kvpack.cli.serve import serve
from kvpack.cli.terminal import complain, reopen_closed_streams, silence
from kvpack.cli.verify import verify
from kvpack.errors import OUT_OF_MEMORY, is_out_of_memory

# The library turns failures of its own files into a KvpackError, so these come from the standard streams.
_STREAM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EPIPE, errno.EIO)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(build)
app.command()(inspect)
app.command()(ask)
app.command()(chat)
app.command()(search)
app.command()(append)
app.command()(keep)
app.command()(serve)
app.command("eval")(evaluate)
app.command()(verify)
app.command()(export)
app.command()(extract)
app.command()(models)
app.command()(doctor)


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
    for name in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns of unused kernels.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    reopen_closed_streams()
    try:
        try:
            app(prog_name="kvpack")
        finally:
            sys.stdout.flush()
    except kvpack.KvpackError as error:
        complain(error)
        sys.exit(2 if isinstance(error, kvpack.OptionError) else 1)
    except Exception as error:
        if is_out_of_memory(error):
            complain(OUT_OF_MEMORY)
        elif isinstance(error, OSError) and error.errno in _STREAM_ERRORS and error.filename is None:
            silence(sys.stdout)
            if error.errno != errno.EPIPE:  # A reader such as head has simply seen enough.
                complain(f"Cannot write the output: {error.strerror}. Send it to a place that is open and has room.")
        else:
            raise
        sys.exit(1)
