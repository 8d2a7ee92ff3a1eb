"""Calls to a llama-server."""

import os
from typing import Any

import msgspec

from kvpack.errors import ExportError, OptionError

DEFAULT_SERVER = "http://127.0.0.1:8080"
_SECONDS = 3600  # A long answer from a large model on a CPU.


class LlamaServer:
    """Its key, if it has one, is taken from LLAMA_API_KEY, as the server itself does."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise OptionError(f"A server is a URL such as {DEFAULT_SERVER}; got {url!r}.")
        self.url = url.rstrip("/").removesuffix("/v1")

    def get(self, route: str) -> Any:
        return self._call(route, None)

    def post(self, route: str, **body: Any) -> Any:
        return self._call(route, msgspec.json.encode(body))

    def model_path(self) -> str:
        if not isinstance(path := self.get("/props").get("model_path"), str):
            raise self._unreachable("it is not a llama-server")
        return path

    def _call(self, route: str, data: bytes | None) -> Any:
        import http.client  # Not at the top, where every command would wait for them.
        import urllib.error
        import urllib.request

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy has no way to loopback.
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        if key := os.environ.get("LLAMA_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with opener.open(request, timeout=_SECONDS) as response:
                return msgspec.json.decode(response.read(), type=dict)
        except urllib.error.HTTPError as error:
            remedy = (
                "Set LLAMA_API_KEY to its key." if error.code == 401 else _REMEDIES.get(route.rpartition("=")[2], "")
            )
            reason = error.read(400).decode(errors="replace")
            raise ExportError(f"{self.url} refused {route}: {reason}. {remedy}".rstrip()) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._unreachable(str(getattr(error, "reason", error))) from error

    def _unreachable(self, cause: str) -> ExportError:
        return ExportError(
            f"No answer from {self.url}: {cause}. Start it with: llama-server -m MODEL.gguf --slot-save-path FOLDER"
        )


_REMEDIES = {
    "save": "Start it with --slot-save-path.",
    "restore": "Its --slot-save-path must be this file's folder, and its context large enough. If so, its layout "
    "differs: export again with --server.",
}
