"""The routes."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvpack.asking.answers import Answer
from kvpack.asking.reasoning import Piece
from kvpack.errors import KvpackError
from kvpack.serving.limits import BODY_SECONDS, MAX_BODY_BYTES, Limits
from kvpack.serving.names import Names
from kvpack.serving.replies import Reply, error_object, event, model_object, refusal_for
from kvpack.serving.requests import RefusalError, read_request
from kvpack.serving.scheduler import Event, Job, Scheduler, Start

_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}


def make_app(
    scheduler: Scheduler, names: Names, limits: Limits, api_key: str | None, hosts: set[str] | None
) -> FastAPI:
    """hosts are the only names that a request may be addressed to, where that is all that guards the server."""

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            hmac.compare_digest(key.encode("latin-1"), api_key.encode()) and scheme.lower() == "bearer"
        ):
            raise RefusalError(401, "invalid_api_key", "Send the server's API key, as: Authorization: Bearer KEY")
        # A web page can point a name of its own at loopback, and would then read the packs as its own origin.
        if hosts is not None and re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower() not in hosts:
            raise RefusalError(403, "unknown_host", "Without --api-key, this server answers only as localhost.")

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RefusalError(
                error.status_code, "unknown_route", "kvpack serves POST /v1/chat/completions and GET /v1/models."
            )
        refusal = refusal_for(error, names)
        return _json(error_object(refusal), refusal.status)

    app = FastAPI(
        openapi_url=None, exception_handlers=dict.fromkeys((RefusalError, KvpackError, HTTPException), refuse)
    )
    guarded = APIRouter(dependencies=[Depends(authorise)])

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/v1/models")
    def models() -> Response:
        return _json({"object": "list", "data": [model_object(*entry) for entry in names.all().items()]})

    @guarded.get("/v1/models/{name:path}")
    def model(name: str) -> Response:
        return _json(model_object(name, names.path_of(name)))

    @guarded.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        exchange = _Exchange(request, scheduler, names)
        try:
            return await exchange.respond(limits)
        except (RefusalError, KvpackError) as error:
            return _json(*exchange.fail(error))

    app.include_router(guarded)
    return app


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS.get(status), "application/json")


class _Exchange:
    """One request for a completion. It is counted once, with the way that it ends."""

    def __init__(self, request: Request, scheduler: Scheduler, names: Names) -> None:
        self._request, self._scheduler, self._names = request, scheduler, names
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._is_counted = False

    async def respond(self, limits: Limits) -> Response:
        completion, loop = read_request(await self._body(), limits), asyncio.get_running_loop()

        def post(happened: Event) -> None:
            with suppress(RuntimeError):  # After a second Ctrl-C, the loop closes before the last step ends.
                loop.call_soon_threadsafe(self._events.put_nowait, happened)

        job = Job(completion, post)
        self._scheduler.submit(job)
        self._watcher = asyncio.create_task(self._watch(job))  # The loop holds a task only weakly.
        # The status is sent only once the request runs, so that a stream fails with a real one too.
        start = await self._next()
        assert isinstance(start, Start)
        reply = Reply(completion, start, self._names)
        if completion.is_streamed:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(reply), headers=headers, media_type="text/event-stream")
        while not isinstance(answer := await self._next(), Answer):
            pass
        self._count(200)
        return _json(reply.whole(answer))

    def fail(self, error: Exception) -> tuple[dict[str, Any], int]:
        refusal = refusal_for(error, self._names)
        self._count(refusal.status)
        return error_object(refusal), refusal.status

    async def _stream(self, reply: Reply) -> AsyncIterator[bytes]:
        yield reply.opening()
        try:
            while isinstance(happened := await self._next(), Piece):
                yield reply.piece(happened)
        except RefusalError as error:
            yield event(self.fail(error)[0])
            return
        assert isinstance(happened, Answer)
        self._count(200)
        yield reply.closing(happened)

    async def _body(self) -> bytes:
        too_large = RefusalError(413, "body_too_large", f"The body may have up to {MAX_BODY_BYTES:,} bytes. Send less.")
        if int(self._request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in self._request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
        except TimeoutError as error:
            raise RefusalError(408, "body_too_slow", f"The body must arrive within {BODY_SECONDS} seconds.") from error
        except ClientDisconnect as error:
            raise _abandoned() from error
        return bytes(body)

    async def _next(self) -> Event:
        if isinstance(happened := await self._events.get(), Exception):
            raise refusal_for(happened, self._names)
        return happened

    async def _watch(self, job: Job) -> None:
        """A disconnect comes when the client leaves, and otherwise after the response."""
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(job)
        self._count(499)
        self._events.put_nowait(_abandoned())

    def _count(self, status: int) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._scheduler.metrics.requests.labels(status).inc()


def _abandoned() -> RefusalError:
    return RefusalError(499, "abandoned", "The client left.")
