"""Start the server. All that can be checked is checked before the weights are loaded."""

import ipaddress
import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from kvpack.ask.library import Library
from kvpack.checks import check_count
from kvpack.engines.models import Loading, ModelSpec
from kvpack.errors import KvpackError, OptionError, some_of
from kvpack.extras import require_extra
from kvpack.format.files import StrPath, read_header
from kvpack.format.header import ModelIdentity, check_identity, model_difference
from kvpack.machine import state_folder
from kvpack.progress import Progress, silent
from kvpack.search import models
from kvpack.search.options import HYBRID, Retriever, chosen_retriever
from kvpack.serving.access import Access, Caller, KeysFile, Names, digest
from kvpack.serving.limits import DEFAULT_HOST, DEFAULT_PORT, Limits
from kvpack.sync.shelf import Shelf, label_of

if TYPE_CHECKING:
    from kvpack.engines.engine import Engine
    from kvpack.serving.scheduler import Scheduler

_FIRST_READING_SECONDS = 20  # Documents that have not been read by then are read while the server runs.
_LOCAL_NAMES = {"localhost", "127.0.0.1", "::1", "host.docker.internal"}


def serve(
    packs: StrPath,
    *,
    output: StrPath | None = None,
    max_disk: int | None = None,
    feedback: StrPath | None = None,
    stdio: bool = False,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    api_key: str | None = None,
    keys: StrPath | None = None,
    no_auth: bool = False,
    cors: Sequence[str] = (),
    max_memory: int | None = None,
    conversation_memory: int | None = None,
    max_batch: int = Limits.max_batch,
    max_queue: int = Limits.max_queue,
    max_prompt_tokens: int = Limits.max_prompt_tokens,
    max_new_tokens: int = Limits.max_new_tokens,
    retriever: str | Retriever | None = None,
    model: str | None = None,
    engine: str = "auto",
    on_ready: Callable[[str], None] = lambda url: None,
    on_note: Callable[[str], None] = lambda note: None,
    on_warning: Callable[[str], None] = lambda message: None,
    on_request: Callable[[dict[str, Any]], None] = lambda record: None,
    log_questions: bool = False,
    progress: Progress = silent,
    **loading: Unpack[Loading],
) -> None:
    """Serve a folder of documents or of packs, or one pack, until SIGTERM or Ctrl-C. Requests are then finished.

    Documents are watched, and packed into output in idle time. With stdio, this offers MCP's tools on standard input
    and output until that input ends, and opens no port.

    Port 0 takes any free one. retriever is for the requests that name none. keys is a file of keys with their folders,
    which may change while the server runs.

    on_ready is given the base URL for clients, and on_note says where files are kept. on_warning hears of what will not
    answer, and of mistakes in the keys file. on_request is given a record of each request. Any thread calls those two.
    """
    require_extra("serve", "Serving")
    spec, root, retriever = ModelSpec(model, **loading), Path(packs), chosen_retriever(retriever)
    limits = Limits(max_batch, max_queue, max_prompt_tokens, max_new_tokens, retriever)
    if api_key is not None and (no_auth or not api_key.strip()):
        raise OptionError("Give an API key that is not empty, or --no-auth, and not both.")
    if keys is not None and (api_key is not None or no_auth or not root.is_dir()):
        raise OptionError("--keys is for a folder, and takes the place of --api-key, KVPACK_API_KEY and --no-auth.")
    fixed = {digest(api_key.encode()): Caller("api-key")} if api_key else {}
    current_keys = (lambda: fixed) if keys is None else KeysFile(keys, root, on_warning).current
    is_guarded = bool(api_key or keys) or no_auth
    origins = [_origin(each, is_guarded) for each in ([cors] if isinstance(cors, str) else cors)]
    if conversation_memory is not None:
        check_count(conversation_memory, "conversation_memory", "bytes", 0)

    shelf = Shelf.of(root, output, model=model, progress=progress, **loading)
    if max_disk is not None:
        check_count(max_disk, "max_disk", "bytes")
        if shelf is None:
            raise OptionError(f"--max-disk is for a folder of documents, and {packs} has packs. Name the documents.")
    feedback = Path(feedback or state_folder() / "wrong" / f"{label_of(root)}.jsonl")

    with ExitStack() as stack:
        listener = None if stdio else stack.enter_context(_bind(host, port, is_guarded=is_guarded))
        if shelf is not None:
            shelf.update(_FIRST_READING_SECONDS)
            shelf.make_folder()
            on_note(f"The packs of {packs} are in {shelf.packs}")
            for cause in shelf.failures.values():
                on_warning(cause)
        elif not root.is_dir():
            read_header(packs)  # A library would only leave a bad pack out.
        home = shelf.packs if shelf else root
        library = Library(home, max_memory=max_memory, embeds_later=shelf is not None, progress=progress)
        running = _start_engine(engine, library, shelf, spec, progress)
        _check_packs(library, running.identity, on_warning)
        address, port = listener.getsockname()[:2] if listener else (host, port)
        hosts = None if is_guarded else {*_LOCAL_NAMES, host.lower(), address}
        access = Access(current_keys, Names(library, home, root if shelf else None), hosts, origins)
        access.open_libraries()
        if not isinstance(retriever, Retriever):
            for each in access.libraries():
                each.search("A first search loads the search models and embeds the passages.", retriever=retriever)
        if retriever == HYBRID:
            models.load_reader(progress)

        from kvpack.serving.app import make_app
        from kvpack.serving.keeper import Keeper
        from kvpack.serving.scheduler import Scheduler

        cache, free = library._cache, running.free_bytes()
        cache.max_bytes = max_memory or free // 2
        scheduler = Scheduler(running, limits, cache, free // 8 if conversation_memory is None else conversation_memory)
        keeper = Keeper(shelf, access.libraries, max_disk, on_warning, embeds=retriever == HYBRID) if shelf else None
        app = make_app(scheduler, access, keeper, feedback, on_request, logs_questions=log_questions)
        if keeper is not None:
            stack.enter_context(keeper.running())
        if listener is None:
            on_ready("")
            _run_on_stdio(app, scheduler)
            return
        on_note(f"Answers that are marked as wrong go to {feedback}")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        _run(app, scheduler, listener, lambda: on_ready(url))


def _start_engine(engine: str, library: Library, shelf: Shelf | None, spec: ModelSpec, progress: Progress) -> "Engine":
    from kvpack.engines.starting import start_engine

    awaits_packs = spec.name is not None and not library.paths  # Given its model, a server can start with no packs.
    own = shelf.model if shelf else None if awaits_packs else library._model_identity()
    return start_engine(engine, own, spec, progress, _start_stock)


def _start_stock(own: ModelIdentity | None, spec: ModelSpec, progress: Progress) -> "Engine":
    from kvpack.engines.starting import start_stock
    from kvpack.engines.transformers.devices import choose_device
    from kvpack.serving.linear import favour_batches

    if spec.dtype == "auto" and spec.device != "spread" and choose_device(spec.device).type == "cpu":
        # In 16 bits, rounding makes an answer depend on the requests that run beside it.
        spec = replace(spec, dtype="float32")
    running = start_stock(own, spec, progress)
    favour_batches(running.model)
    return running


def _origin(text: str, is_guarded: bool) -> str:
    if text == "*" and not is_guarded:
        raise OptionError("With --cors '*', any web page that you open could read the documents. Give --api-key.")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin := text.lower().rstrip("/")):
        raise OptionError(f"--cors takes an origin, such as https://chat.example.org; got {text!r}.")
    return origin


def _check_packs(library: Library, running: ModelIdentity, on_warning: Callable[[str], None]) -> None:
    """Warn of the packs that will not answer. If all of them are for other models, refuse to start."""
    for problem in library.problems.values():
        on_warning(f"left out of the search: {problem}")
    groups = library.models
    others = [(own, paths) for own, paths in groups if model_difference(own, running)]
    if others and len(others) == len(groups):
        check_identity(others[0][0], running, others[0][1][0])
    for own, paths in others:
        on_warning(
            f"This server runs {running.label_with_revision}, and cannot answer from the packs that were built with "
            f"{own.label_with_revision}: {some_of(paths)}. Rebuild them with -m {running.name}, or move them away."
        )


def _bind(host: str, port: int, *, is_guarded: bool) -> socket.socket:
    """Take the port without listening yet, so that clients are turned away at once while the model loads."""
    if not 0 <= port < 2**16:
        raise OptionError(f"port is a number from 0 to 65535; got {port}.")
    try:
        # Where a name has both kinds of address, as localhost does, IPv4 sorts first.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise OptionError(f"{host!r} is not an address of this machine. Use one such as 127.0.0.1.") from error
    if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
        raise OptionError(
            f"On {address[0]}, anyone who can reach this machine could read every document. Give --api-key, or "
            "--no-auth if something else guards it."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise KvpackError(f"Cannot serve on {host}, port {port}: {error.strerror}. Choose another --port.") from error
    return listener


def _run(app: Any, scheduler: "Scheduler", listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve HTTP on a thread of its own, and decode on this one, until either stops."""
    import asyncio

    import uvicorn

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn 0.58 closes only the connections that are set up. One that was accepted a moment ago would stay
            # open, and keep the server running for as long as its client likes.
            for listening in self.servers:
                listening.close()
            await asyncio.sleep(0.1)
            await super().shutdown(sockets)

    server = Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))

    def is_worth_logging(record: logging.LogRecord) -> bool:
        """After a second Ctrl-C, uvicorn reports each request that it cuts off as a failure."""
        return not server.force_exit

    with ExitStack() as stack:
        (log := logging.getLogger("uvicorn.error")).addFilter(is_worth_logging)
        stack.callback(log.removeFilter, is_worth_logging)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        try:
            listener.listen()
        except OSError as error:  # Another server bound the port while this one loaded its model.
            raise KvpackError(f"Cannot serve on this port: {error.strerror}. Choose another --port.") from error
        on_ready()
        serving = stack.enter_context(ThreadPoolExecutor(1, "kvpack-http")).submit(server.run, [listener])
        serving.add_done_callback(lambda _: scheduler.close())
        try:
            scheduler.run()
        finally:
            server.should_exit = server.force_exit = True
        serving.result()


def _run_on_stdio(app: Any, scheduler: "Scheduler") -> None:
    from kvpack.serving.tools import tools_of

    def talk() -> None:
        try:
            tools_of(app).run("stdio")
        finally:
            scheduler.close()

    threading.Thread(target=talk, name="kvpack-mcp", daemon=True).start()  # After Ctrl-C it still waits for input.
    scheduler.run()
