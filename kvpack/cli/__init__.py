"""The command line. Each verb is a short call into the library. Only this package uses typer and rich."""

import errno
import logging
import os
import sys
from collections.abc import Callable

import typer

import kvpack
from kvpack.cli.options import as_command
from kvpack.cli.terminal import complain, reopen_closed_streams, silence
from kvpack.errors import OUT_OF_MEMORY, is_out_of_memory

from . import ask, build, chat, doctor, evaluate, inspect, serve

# The library turns failures of its own files into a KvpackError, so these come from the standard streams.
_STREAM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EPIPE, errno.EIO)
_VERBS: dict[str, Callable[..., None]] = {
    "build": build.build,
    "inspect": inspect.inspect,
    "ask": ask.ask,
    "chat": chat.chat,
    "search": ask.search,
    "append": build.append,
    "keep": build.keep,
    "serve": serve.serve,
    "eval": evaluate.evaluate,
    "verify": inspect.verify,
    "export": build.export,
    "extract": inspect.extract,
    "models": doctor.models,
    "doctor": doctor.doctor,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _verb in _VERBS.items():
    app.command(_name)(as_command(_verb))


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
