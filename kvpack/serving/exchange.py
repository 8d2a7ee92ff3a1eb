"""One request for a completion, from its body to the end of its reply."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from kvpack.ask.answers import Answer
from kvpack.ask.reasoning import Piece
from kvpack.serving.limits import BODY_SECONDS, MAX_BODY_BYTES
from kvpack.serving.replies import Reply, error_object, event, refusal_for
from kvpack.serving.requests import Completion, RefusalError, check_length, read_request
from kvpack.serving.scheduler import Event, Job, Scheduler, Start

_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}
LOGGED_CHARACTERS = 2000  # Of a question.


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS.get(status), "application/json")


async def read_body(request: Request) -> bytes:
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


class Exchange:
    """It is counted once, with the way that it ends."""

    def __init__(self, request: Request, scheduler: Scheduler, *, is_chat: bool, logs_question: bool) -> None:
        self._request, self._scheduler, self._is_chat, self._logs_question = request, scheduler, is_chat, logs_question
        self._names, self._record = request.state.names, request.state.record
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._is_counted, self._arrived = False, time.monotonic()

    def _read(self, data: bytes) -> Completion:
        limits, engine = self._scheduler.limits, self._scheduler.engine
        completion = read_request(data, limits, is_chat=self._is_chat)
        messages = completion.options.messages or ()
        if self._logs_question:
            asked = next(each["content"] for each in reversed(messages) if each["role"] == "user")
            self._record["question"] = asked[:LOGGED_CHARACTERS]
        check_length(messages, engine.tokenizer, min(limits.max_prompt_tokens, engine.architecture.max_positions))
        return completion

    async def respond(self) -> Response:
        data, loop = await read_body(self._request), asyncio.get_running_loop()
        completion = await asyncio.to_thread(self._read, data)

        def post(happened: Event) -> None:
            with suppress(RuntimeError):  # After a second Ctrl-C, the loop closes before the last step ends.
                loop.call_soon_threadsafe(self._events.put_nowait, happened)

        job = Job(completion, post, self._names, self._request.state.caller)
        self._scheduler.submit(job, is_shared=self._request.state.is_shared)
        self._watcher = asyncio.create_task(self._watch(job))  # The loop holds a task only weakly.
        # The status is sent only once the request runs, so that a stream fails with a real one too.
        start = await self._next()
        assert isinstance(start, Start)
        reply = Reply(completion, start, self._names)
        self._record["sources"] = [
            *dict.fromkeys(self._names.name_of(each.path) for each in start.sources if each.path)
        ]
        if completion.is_streamed:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(reply), headers=headers, media_type="text/event-stream")
        while not isinstance(answer := await self._next(), Answer):
            pass
        self._end(reply, answer)
        return json_response(reply.whole(answer))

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
        self._end(reply, happened)
        yield reply.closing(happened)

    async def _next(self) -> Event:
        if isinstance(happened := await self._events.get(), BaseException):
            raise refusal_for(happened, self._names)
        if not isinstance(happened, Start):
            self._record.setdefault("first_token_seconds", round(time.monotonic() - self._arrived, 3))
        return happened

    async def _watch(self, job: Job) -> None:
        """A disconnect comes when the client leaves, and otherwise after the response."""
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(job)
        self._count(499)
        self._events.put_nowait(_abandoned())

    def _end(self, reply: Reply, answer: Answer) -> None:
        usage = reply.usage(answer)
        self._record |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
        self._record |= usage["prompt_tokens_details"] | {"finish_reason": answer.finish_reason}
        self._count(200)

    def _count(self, status: int) -> None:
        if not self._is_counted:
            self._is_counted, self._record["status"] = True, status
            self._scheduler.metrics.requests.labels(status).inc()


def _abandoned() -> RefusalError:
    return RefusalError(499, "abandoned", "The client left.")
