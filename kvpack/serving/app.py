"""The routes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from kvpack.documents.passages import Source
from kvpack.errors import KvpackError
from kvpack.serving.door import Door
from kvpack.serving.exchange import LOGGED_CHARACTERS, Exchange, json_response, read_body
from kvpack.serving.limits import MAX_SEARCHES
from kvpack.serving.records import Record, Recording
from kvpack.serving.replies import error_object, labelled, model_object, refusal_for
from kvpack.serving.requests import RefusalError, read_search
from kvpack.serving.scheduler import Scheduler

_ROUTES = "kvpack serves POST /v1/chat/completions, /v1/completions and /v1/search, and GET /v1/models."


def make_app(
    scheduler: Scheduler, door: Door, on_request: Callable[[Record], None], *, logs_questions: bool
) -> FastAPI:
    errors = (RefusalError, KvpackError, HTTPException, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, _refuse))
    guarded, searches = APIRouter(dependencies=[Depends(door.admit)]), Counter[str]()

    @app.get("/health")
    async def health() -> Response:
        scheduler.check_open()
        door.keys()
        return json_response({"status": "ok"})

    @guarded.get("/metrics")
    async def metrics(request: Request) -> Response:
        if not request.state.caller.reads_everything:  # The totals tell what other keys ask and read.
            raise RefusalError(403, "scoped_key", 'The metrics are for a key that has folders = ["."].')
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/v1/models")
    def models(request: Request) -> Response:
        with _as_exception():
            listed = request.state.names.all().items()
        return json_response({"object": "list", "data": [model_object(*entry) for entry in listed]})

    @guarded.get("/v1/models/{name:path}")
    def model(request: Request, name: str) -> Response:
        with _as_exception():
            return json_response(model_object(name, request.state.names.path_of(name)))

    @guarded.post("/v1/chat/completions")
    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        is_chat = request.scope["route"].path == "/v1/chat/completions"
        exchange = Exchange(request, scheduler, is_chat=is_chat, logs_question=logs_questions)
        try:
            return await exchange.respond()
        except (RefusalError, KvpackError) as error:
            return json_response(*exchange.fail(error))

    @guarded.post("/v1/search")
    async def search(request: Request) -> Response:
        wanted, names, record = read_search(await read_body(request)), request.state.names, request.state.record
        record |= {"question": wanted.query[:LOGGED_CHARACTERS]} if logs_questions else {}

        @_as_exception()
        def find() -> list[Source]:
            retriever = scheduler.retriever_for(wanted.retriever)
            documents = names.documents(wanted.model, wanted.packs)
            return documents.search(wanted.query, top_k=wanted.top_k, where=wanted.where, retriever=retriever)

        if searches[record["key"]] >= MAX_SEARCHES * (1 if request.state.is_shared else 16):
            raise RefusalError(429, "queue_full", "Too many searches are under way. Try again shortly.")
        searches[record["key"]] += 1
        passing = ThreadPoolExecutor(1)  # scheduler.py says why no thread that has used torch may stay.
        try:
            found = [labelled(source, names) for source in await asyncio.wrap_future(passing.submit(find))]
        finally:
            searches[record["key"]] -= 1
            passing.shutdown(wait=False)
        record["sources"] = [*dict.fromkeys(each["model"] for each in found)]
        return json_response({"object": "list", "data": found})

    app.include_router(guarded)
    if door.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=door.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(Recording, on_request)
    return app


@contextmanager
def _as_exception() -> Iterator[None]:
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
    refusal = refusal_for(error, getattr(request.state, "names", None))
    return json_response(error_object(refusal), refusal.status)
