"""One record for each request, for the log. It never holds a key, and holds a question only if that was asked for."""

import datetime
import time
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

Record = dict[str, Any]
_UNLOGGED = ("/health", "/metrics")  # Monitors ask for these every few seconds.


class Recording:
    """Middleware. A route adds to the record in request.state."""

    def __init__(self, app: ASGIApp, on_request: Callable[[Record], None]) -> None:
        self._app, self._on_request = app, on_request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: Record = {"time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), "key": None}
        scope.setdefault("state", {})["record"], start = record, time.monotonic()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.setdefault("status", message["status"])
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            # The route's own path, since a client's could hold anything, even its key.
            route, seconds = getattr(scope.get("route"), "path", None), round(time.monotonic() - start, 3)
            if route not in _UNLOGGED or record.get("status") != 200:
                self._on_request(record | {"route": route, "status": record.get("status", 500), "seconds": seconds})
