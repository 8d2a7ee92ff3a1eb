"""The routes."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from kvpack.documents.passages import Source
from kvpack.errors import KvpackError
from kvpack.serving.access import Caller, Keys
from kvpack.serving.exchange import LOGGED_CHARACTERS, Exchange, json_response, read_body
from kvpack.serving.limits import MAX_SEARCHES
from kvpack.serving.names import Names
from kvpack.serving.records import Record, Recording
from kvpack.serving.replies import error_object, labelled, model_object, refusal_for
from kvpack.serving.requests import RefusalError, read_search
from kvpack.serving.scheduler import Scheduler

_ROUTES = "kvpack serves POST /v1/chat/completions, /v1/completions and /v1/search, and GET /v1/models."


@dataclass(frozen=True)
class Door:
    """Who is let in, and what is noted of them."""

    keys: Keys
    names: Mapping[Caller, Names]
    hosts: set[str] | None
    """The only names that a request may be addressed to, where that is all that guards the server."""
    origins: Sequence[str]
    on_request: Callable[[Record], None]
    logs_questions: bool

    async def admit(self, request: Request) -> None:
        if (caller := self.keys.caller_of(request.headers.get("authorization", ""))) is None:
            raise RefusalError(401, "invalid_api_key", "Send the server's API key, as: Authorization: Bearer KEY")
        # A web page can point a name of its own at loopback, and would then read the packs as its own origin.
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if self.hosts is not None and host not in self.hosts:
            raise RefusalError(403, "unknown_host", "Without --api-key, this server answers only as localhost.")
        request.state.names, request.state.record["key"] = self.names[caller], caller.name


def make_app(scheduler: Scheduler, door: Door) -> FastAPI:
    app = FastAPI(
        openapi_url=None, exception_handlers=dict.fromkeys((RefusalError, KvpackError, HTTPException), _refuse)
    )
    guarded, searches = APIRouter(dependencies=[Depends(door.admit)]), Counter[str]()

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/v1/models")
    def models(request: Request) -> Response:
        listed = request.state.names.all().items()
        return json_response({"object": "list", "data": [model_object(*entry) for entry in listed]})

    @guarded.get("/v1/models/{name:path}")
    def model(request: Request, name: str) -> Response:
        return json_response(model_object(name, request.state.names.path_of(name)))

    @guarded.post("/v1/chat/completions")
    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        is_chat = request.scope["route"].path == "/v1/chat/completions"
        exchange = Exchange(request, scheduler, is_chat=is_chat, logs_question=door.logs_questions)
        try:
            return await exchange.respond()
        except (RefusalError, KvpackError) as error:
            return json_response(*exchange.fail(error))

    @guarded.post("/v1/search")
    async def search(request: Request) -> Response:
        wanted, names, record = read_search(await read_body(request)), request.state.names, request.state.record
        record |= {"question": wanted.query[:LOGGED_CHARACTERS]} if door.logs_questions else {}

        def find() -> list[Source]:
            documents, retriever = names.documents(wanted.model, wanted.packs), wanted.retriever or scheduler.retriever
            return documents.search(wanted.query, top_k=wanted.top_k, where=wanted.where, retriever=retriever)

        if searches[record["key"]] >= MAX_SEARCHES * (1 if len(door.names) > 1 else 16):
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
    app.add_middleware(Recording, door.on_request)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RefusalError(error.status_code, "unknown_route", _ROUTES)
    refusal = refusal_for(error, getattr(request.state, "names", None))
    return json_response(error_object(refusal), refusal.status)
