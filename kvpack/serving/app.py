"""The HTTP side of the server: its routes, and a record of each request for the log."""

import asyncio
import datetime
import importlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvpack.ask.answers import Answer
from kvpack.ask.reasoning import Piece
from kvpack.errors import KvpackError
from kvpack.serving import page, protocol
from kvpack.serving.access import Access, Grant
from kvpack.serving.keeper import Keeper
from kvpack.serving.limits import RefusalError
from kvpack.serving.planning import Event, Job
from kvpack.serving.protocol import Completion, Json, Reply, Start
from kvpack.serving.responses import ResponsesReply, as_chat
from kvpack.serving.scheduler import Scheduler, on_new_thread

MAX_BODY_BYTES, BODY_SECONDS = 1_000_000, 30
MAX_SEARCHES, MAX_SHARED_SEARCHES = 64, 4  # The searches that a key may have under way: alone, and beside other keys.

_ROUTES = (
    "kvpack serves POST /v1/chat/completions, /v1/responses, /v1/search and /mcp, GET /v1/models, and a page at /."
)
_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}
_UNLOGGED = ("/health", "/metrics", "/v1/documents")  # Monitors and the page ask for these every few seconds.
_LOGGED_CHARACTERS = 2000  # The most of a question that the log holds.


def make_app(
    scheduler: Scheduler,
    access: Access,
    keeper: Keeper | None,
    feedback: Path,
    on_request: Callable[[Json], None],
    *,
    logs_questions: bool,
) -> FastAPI:
    """There is a keeper where a folder of documents is served. feedback is the file for answers that are wrong."""

    async def let_in(request: Request) -> None:
        request.state.grant = grant = access.grant(request.method, request.headers)
        request.state.record["key"] = grant.caller.name

    errors = (RefusalError, KvpackError, HTTPException, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, _refuse))
    guarded, num_searches = APIRouter(dependencies=[Depends(let_in)]), Counter[str]()

    @app.get("/health")
    async def health() -> Response:
        scheduler.check_open()
        access.keys()  # This refuses while the keys file is broken.
        return _json_response({"status": "ok"})

    @guarded.get("/metrics")
    async def metrics(request: Request) -> Response:
        if not request.state.grant.caller.reads_everything:  # The totals tell what other keys ask and read.
            raise RefusalError(403, "scoped_key", 'The metrics are for a key that has folders = ["."].')
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/v1/models")
    def models(request: Request) -> Response:
        with _catching_panics():
            listed = request.state.grant.names.all().items()
        return _json_response({"object": "list", "data": [protocol.model_object(*entry) for entry in listed]})

    @guarded.get("/v1/models/{name:path}")
    def model(request: Request, name: str) -> Response:
        with _catching_panics():
            return _json_response(protocol.model_object(name, request.state.grant.names.path_of(name)))

    @guarded.post("/v1/chat/completions")
    @guarded.post("/v1/completions")
    @guarded.post("/v1/responses")
    async def complete(request: Request) -> Response:
        return await _CompletionHandler(request, scheduler, keeper, logs_question=logs_questions).respond()

    @guarded.post("/mcp")
    async def mcp(request: Request) -> Response:
        return _ToolsResponse(app, request.headers.get("authorization", ""), await _read_body(request))

    def page_file(request: Request) -> Response:
        return page.file_of(request.scope["route"].path)

    for route in page.FILES:
        app.get(route)(page_file)

    @guarded.get("/v1/documents")
    def documents(request: Request) -> Response:
        with _catching_panics():
            return _json_response(page.states(request.state.grant, keeper))

    @guarded.get("/v1/document")
    def document(request: Request, name: str = "") -> Response:
        with _catching_panics():
            text = page.text_of(request.state.grant.names, name, keeper)
        request.state.record["sources"] = [name]
        return _json_response(text)

    @guarded.get("/v1/original")
    def original(request: Request, name: str = "") -> Response:
        with _catching_panics():
            response = page.original_of(request.state.grant.names, name, keeper)
        request.state.record["sources"] = [name]
        return response

    @guarded.post("/v1/feedback")
    async def report(request: Request) -> Response:
        given = protocol.decode(await _read_body(request), page.Feedback)
        await asyncio.to_thread(page.keep_feedback, given, request.state.grant.caller.name, feedback)
        return _json_response({"status": "kept"})

    @guarded.post("/v1/search")
    async def search(request: Request) -> Response:
        wanted, (caller, names, is_shared) = protocol.read_search(await _read_body(request)), request.state.grant
        if logs_questions:
            request.state.record["question"] = wanted.query[:_LOGGED_CHARACTERS]
        retriever = protocol.allowed_retriever(wanted.retriever, scheduler.limits)

        @_catching_panics()
        def find() -> list[Json]:
            documents = names.documents(wanted.model, wanted.packs)
            sources = documents.search(wanted.query, top_k=wanted.top_k, where=wanted.where, retriever=retriever)
            return [protocol.with_model_name(source, names) for source in sources]

        if num_searches[caller.name] >= (MAX_SHARED_SEARCHES if is_shared else MAX_SEARCHES):
            raise RefusalError(429, "queue_full", "Too many searches are under way. Try again shortly.")
        num_searches[caller.name] += 1
        try:
            found = await asyncio.wrap_future(on_new_thread(find))
        finally:
            num_searches[caller.name] -= 1
        request.state.record["sources"] = [*dict.fromkeys(each["model"] for each in found)]
        return _json_response({"object": "list", "data": found})

    app.include_router(guarded)
    if origins := access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(_Recording, on_request, keeper)
    return app


class _ToolsResponse(Response):
    """Hands a request whose body has been read to the MCP SDK. That is imported only once a client uses it."""

    def __init__(self, app: ASGIApp, authorization: str, body: bytes) -> None:
        super().__init__()
        self._app, self._authorization, self._unread = app, authorization, [{"type": "http.request", "body": body}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return self._unread.pop() if self._unread else await receive()

        tools = await asyncio.to_thread(importlib.import_module, "kvpack.serving.tools")
        await tools.respond(tools.tools_of(self._app, self._authorization), scope, replay, send)


class _CompletionHandler:
    """Hands one request for a completion to the scheduler, and turns the job's events into the response."""

    def __init__(self, request: Request, scheduler: Scheduler, keeper: Keeper | None, *, logs_question: bool) -> None:
        self._request, self._scheduler, self._keeper, self._logs_question = request, scheduler, keeper, logs_question
        self._route: str = request.scope["route"].path
        self._grant: Grant = request.state.grant
        self._record: Json = request.state.record
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._has_outcome, self._arrived = False, time.monotonic()

    async def respond(self) -> Response:
        try:
            completion = await asyncio.to_thread(self._read, await _read_body(self._request))
            # The status is sent only once the job runs, so that a stream can still be refused with an error status.
            start, names = await self._submit(completion), self._grant.names
            self._record["sources"] = [*dict.fromkeys(names.name_of(each.path) for each in start.sources if each.path)]
            if self._keeper is not None:
                self._keeper.packer.note(start.sources)
            kind = ResponsesReply if self._route == "/v1/responses" else Reply
            reply = kind(completion, start, names, str(self._request.base_url))
            if completion.is_streamed:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                return StreamingResponse(self._stream(reply), headers=headers, media_type="text/event-stream")
            while not isinstance(answer := await self._next_event(), Answer):
                pass
            self._note_answer(reply, answer)
            return _json_response(reply.whole(answer))
        except (RefusalError, KvpackError) as error:
            refusal = protocol.refusal_for(error, self._grant.names)
            self._note_outcome(refusal.status)
            return _json_response(protocol.error_object(refusal), refusal.status)

    def _read(self, body: bytes) -> Completion:
        limits, engine = self._scheduler.limits, self._scheduler.engine
        renamed = as_chat if self._route == "/v1/responses" else dict
        completion = protocol.read_completion(body, limits, is_chat=self._route != "/v1/completions", renamed=renamed)
        messages = completion.options.messages or ()
        if self._logs_question:
            asked = next(each["content"] for each in reversed(messages) if each["role"] == "user")
            self._record["question"] = asked[:_LOGGED_CHARACTERS]
        most = min(limits.max_prompt_tokens, engine.architecture.max_positions)
        protocol.check_length(messages, engine.tokenizer, most)
        return completion

    async def _submit(self, completion: Completion) -> Start:
        def post(event: Event) -> None:
            with suppress(RuntimeError):  # After a second Ctrl-C, the loop closes before the last step ends.
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        loop, job = asyncio.get_running_loop(), Job(completion, self._grant, post)
        self._scheduler.submit(job)
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(job))  # The loop holds a task only weakly.
        start = await self._next_event()
        assert isinstance(start, Start)
        return start

    async def _stream(self, reply: Reply) -> AsyncIterator[bytes]:
        yield reply.opening()
        try:
            while isinstance(event := await self._next_event(), Piece):
                yield reply.piece(event)
        except RefusalError as refusal:
            self._note_outcome(refusal.status)
            yield reply.failure(refusal)
            return
        assert isinstance(event, Answer)
        self._note_answer(reply, event)
        yield reply.closing(event)

    async def _next_event(self) -> Event:
        if isinstance(event := await self._events.get(), BaseException):
            raise protocol.refusal_for(event, self._grant.names)
        if not isinstance(event, Start):
            self._record.setdefault("first_token_seconds", round(time.monotonic() - self._arrived, 3))
        return event

    async def _cancel_on_disconnect(self, job: Job) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(job)
        self._note_outcome(499)
        self._events.put_nowait(_abandoned())

    def _note_answer(self, reply: Reply, answer: Answer) -> None:
        usage = reply.usage(answer)
        self._record |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
        self._record |= usage["prompt_tokens_details"] | {"finish_reason": answer.finish_reason}
        self._note_outcome(200)

    def _note_outcome(self, status: int) -> None:
        """The log and the metrics take only the first outcome, since a disconnect follows every response."""
        if not self._has_outcome:
            self._has_outcome, self._record["status"] = True, status
            self._scheduler.metrics.requests.labels(status).inc()


class _Recording:
    """Middleware that makes a record of each request. A route adds to it in request.state. It never holds a key.

    It also holds the keeper's work back for as long as a question lasts.
    """

    def __init__(self, app: ASGIApp, on_request: Callable[[Json], None], keeper: Keeper | None) -> None:
        self._app, self._on_request, self._keeper = app, on_request, keeper

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: Json = {"time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), "key": None}
        scope.setdefault("state", {})["record"], start = record, time.monotonic()

        async def send_and_note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.setdefault("status", message["status"])
            await send(message)

        try:
            with self._keeper.yielding() if self._keeper and scope["method"] == "POST" else nullcontext():
                await self._app(scope, receive, send_and_note_status)
        finally:
            # The log has the route's pattern, since the path that a client sent could hold anything, even its key.
            route, seconds = getattr(scope.get("route"), "path", None), round(time.monotonic() - start, 3)
            if route not in _UNLOGGED or record.get("status") != 200:
                self._on_request(record | {"route": route, "status": record.get("status", 500), "seconds": seconds})


async def _read_body(request: Request) -> bytes:
    too_large = RefusalError(413, "body_too_large", f"The body may have up to {MAX_BODY_BYTES:,} bytes. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise RefusalError(408, "body_too_slow", f"The body must arrive within {BODY_SECONDS} seconds.") from error
    except ClientDisconnect as error:
        raise _abandoned() from error
    return bytes(body)


@contextmanager
def _catching_panics() -> Iterator[None]:
    """A panic in a library that is written in Rust, such as tantivy, is no Exception and would pass every handler."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception):
            raise
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RefusalError(error.status_code, "unknown_route", _ROUTES)
    grant = getattr(request.state, "grant", None)
    refusal = protocol.refusal_for(error, grant.names if grant else None)
    return _json_response(protocol.error_object(refusal), refusal.status)


def _json_response(value: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS.get(status), "application/json")


def _abandoned() -> RefusalError:
    return RefusalError(499, "abandoned", "The client left.")
