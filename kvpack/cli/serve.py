"""kvpack serve, with its log of requests."""

import json
import os
import queue
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kvpack
from kvpack.cli.options import Engine, Flags, LoadFlags, Model, Output, Retriever, parse_size
from kvpack.cli.terminal import progress_bars, tell, warn
from kvpack.format.guard import OWNER
from kvpack.serving.limits import DEFAULT_HOST, DEFAULT_PORT, Limits

_MAX_WAITING_LINES = 10_000
_Served = Annotated[str, Argument(metavar="DIR | PACK", help="Documents or packs. Later changes are picked up.")]


@dataclass
class _ShelfFlags(Flags):
    output: Output = None
    max_disk: Annotated[
        int | None,
        Option(metavar="SIZE", parser=parse_size, help="For the documents' packs, such as 20GB. Cold parts give way."),
    ] = None
    retriever: Retriever = None
    model: Model = None
    engine: Engine = "auto"


@dataclass
class _ServeFlags(Flags):
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a key or --no-auth.")] = DEFAULT_HOST
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = DEFAULT_PORT
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="KVPACK_API_KEY", help="Clients must send this.")] = (
        None
    )
    keys: Annotated[str | None, Option(metavar="FILE", help="Several keys, each with its folders, in TOML.")] = None
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone in, on any address.")] = False
    cors: Annotated[list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages call. Repeatable.")] = None
    max_memory: Annotated[
        int | None,
        Option(metavar="SIZE", parser=parse_size, help="For loaded packs, such as 4GB. Default: half of what is free."),
    ] = None
    conversation_memory: Annotated[
        int | None,
        Option(
            metavar="SIZE",
            parser=parse_size,
            help="For the cache of earlier turns. Default: an eighth of what is free.",
        ),
    ] = None
    max_batch: Annotated[int, Option(metavar="N", help="Requests that decode together.")] = Limits.max_batch
    max_queue: Annotated[int, Option(metavar="N", help="Requests that may wait for a place.")] = Limits.max_queue
    max_prompt_tokens: Annotated[int, Option(metavar="N", help="The most in a request's messages.")] = (
        Limits.max_prompt_tokens
    )
    max_new_tokens: Annotated[int, Option(metavar="N", help="The most that a request may ask for.")] = (
        Limits.max_new_tokens
    )
    feedback: Annotated[str | None, Option(metavar="FILE", help="Where answers that are marked as wrong go.")] = None


def serve(
    packs: _Served,
    shelving: _ShelfFlags,
    serving: _ServeFlags,
    loading: LoadFlags,
    log: Annotated[str | None, Option(metavar="FILE", help="Append the requests' log here, not to stderr.")] = None,
    log_questions: Annotated[bool, Option("--log-questions", help="Put each question in the log.")] = False,
) -> None:
    """Serve documents or packs: a page, OpenAI's protocols and MCP.

    \b
    kvpack serve docs/
    curl http://127.0.0.1:8000/v1/models
    """

    def announce(url: str) -> None:
        starting.close()  # This ends the progress bars.
        tell(f"Serving {packs} at {url}", "bold")
        tell(f'Open {url.removesuffix("v1")} in a browser, or have a client ask the model "library".')
        tell("Ctrl-C stops it once its requests are done.")

    with closing(RequestLog(log)) as requests, ExitStack() as starting:
        kvpack.serve(
            packs,
            on_ready=announce,
            on_note=tell,
            on_warning=warn,
            on_request=requests.add,
            log_questions=log_questions,
            progress=starting.enter_context(progress_bars()),
            **shelving.keywords,
            **serving.keywords,
            **loading.keywords,
        )


def mcp(packs: _Served, shelving: _ShelfFlags, loading: LoadFlags) -> None:
    """Offer search and ask to an MCP client, on standard input and output.

    \b
    kvpack mcp docs/
    """
    with ExitStack() as starting:
        kvpack.serve(
            packs,
            stdio=True,
            on_ready=lambda _: starting.close(),
            on_note=tell,
            on_warning=warn,
            progress=starting.enter_context(progress_bars()),
            **shelving.keywords,
            **loading.keywords,
        )


class RequestLog:
    """Writes a line of JSON for each request, to a file or else to standard error.

    It has its own thread, so that a full pipe or a slow disk stalls no request. Lines are dropped instead.
    """

    def __init__(self, path: str | None) -> None:
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._file = None if path is None else os.open(path, flags, 0o600)
            if path is not None and os.path.isfile(path) and not Path(path).is_symlink():  # /dev/stdout is a link.
                OWNER.restrict(Path(path))
        except OSError as error:
            raise kvpack.OptionError(f"Cannot write the log {path}: {error.strerror}. Choose another file.") from error
        self._lines: queue.Queue[bytes | None] = queue.Queue(_MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, name="kvpack-log", daemon=True)
        self._writer.start()

    def add(self, record: dict[str, Any]) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{json.dumps(record)}\n".encode())

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(2)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError, ValueError):
                os.write(sys.stderr.fileno() if self._file is None else self._file, line)
        if self._file is not None:
            os.close(self._file)
