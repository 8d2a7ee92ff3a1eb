"""The list of verbs, and the one place where their errors become messages and exit statuses."""

import errno
import logging
import os
import sys
from collections.abc import Callable

import typer

import kvpack
from kvpack.cli import ask, build, chat, doctor, evaluate, inspect, serve, warm
from kvpack.cli.options import as_command
from kvpack.cli.terminal import complain, reopen_closed_streams, reset_consoles, silence
from kvpack.errors import OUT_OF_MEMORY, is_out_of_memory

# The library turns failures of its own files into a KvpackError, so these come from the standard streams.
_STREAM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EPIPE, errno.EIO)
_VERBS: dict[str, Callable[..., None]] = {
    "build": build.build,
    "inspect": inspect.inspect,
    "ask": ask.ask,
    "chat": chat.chat,
    "search": ask.search,
    "stop": ask.stop,
    "append": build.append,
    "keep": build.keep,
    "calibrate": build.calibrate,
    "serve": serve.serve,
    "mcp": serve.mcp,
    "eval": evaluate.evaluate,
    "verify": inspect.verify,
    "export": build.export,
    "extract": inspect.extract,
    "models": doctor.models,
    "doctor": doctor.doctor,
}
# These load a model of their own.
_NEED_MEMORY = ("build", "chat", "append", "calibrate", "serve", "mcp", "eval", "doctor")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _verb in _VERBS.items():
    app.command(_name)(as_command(_verb))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvpack {kvpack.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Read a document once, shrink the model's cache of it into a pack, and answer questions from the pack.

    \b
    kvpack build doc.txt
    kvpack ask doc.txt.safetensors "Who signed it?"
    """
    if context.invoked_subcommand in warm.VERBS:
        warm.idle_seconds()  # This reports a mistake in the setting.
    elif context.invoked_subcommand in _NEED_MEMORY and "--help" not in sys.argv:
        warm.stop()


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def run(arguments: list[str]) -> None:
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):  # Read when those libraries are imported.
        os.environ.setdefault(variable, "error")
    for name in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns of unused kernels.
        logging.getLogger(name).addFilter(_is_error)
    reopen_closed_streams()
    reset_consoles()
    try:
        try:
            app(arguments, prog_name="kvpack")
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
