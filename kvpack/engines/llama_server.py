"""A client for llama-server. This needs neither torch nor NumPy."""

import os
from typing import Any

import msgspec

from kvpack.errors import ExportError, OptionError
from kvpack.extras import require_extra

DEFAULT_SERVERS = ("http://127.0.0.1:8080", "http://127.0.0.1:9931")  # The ports of older and of current builds.
_TIMEOUT_SECONDS = 3600  # A large model on a CPU can take this long over one answer.
_REMEDIES = {
    "save": "Start it with --slot-save-path.",
    "restore": "Its --slot-save-path must be this file's folder, and its context large enough. If so, its layout "
    "differs: export again with --server.",
}


class LlamaServer:
    """A llama-server. Its API key is taken from LLAMA_API_KEY, as the server itself does."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise OptionError(f"A server is a URL such as {DEFAULT_SERVERS[-1]}; got {url!r}.")
        require_extra("export", "Talking to llama-server")
        self.url = url.rstrip("/").removesuffix("/v1")

    def get(self, route: str) -> Any:
        return self._call("GET", route)

    def post(self, route: str, **body: Any) -> Any:
        return self._call("POST", route, body)

    def model_path(self) -> str:
        if not isinstance(path := self.get("/props").get("model_path"), str):
            raise self._unreachable("it is not a llama-server")
        return path

    def _call(self, method: str, route: str, body: object = None) -> Any:
        import httpx  # Not at the top, where every command would wait for it.

        key = os.environ.get("LLAMA_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            # trust_env is off because a proxy from the environment could not reach this machine's loopback.
            reply = httpx.request(
                method, self.url + route, json=body, headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False
            )
            if reply.is_success:
                return msgspec.json.decode(reply.content, type=dict)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise self._unreachable(str(error)) from error
        is_locked = reply.status_code == httpx.codes.UNAUTHORIZED
        remedy = "Set LLAMA_API_KEY to its key." if is_locked else _REMEDIES.get(route.rpartition("=")[2], "")
        raise ExportError(f"{self.url} refused {route}: {reply.text[:400]}. {remedy}".rstrip())

    def _unreachable(self, cause: str) -> ExportError:
        return ExportError(
            f"No answer from {self.url}: {cause}. Start it with: llama-server -m MODEL.gguf --slot-save-path FOLDER"
        )


def default_server() -> LlamaServer:
    """The first of the usual addresses at which a llama-server answers."""
    failures = []
    for server in map(LlamaServer, DEFAULT_SERVERS):
        try:
            server.model_path()
            return server
        except ExportError as error:
            failures.append(str(error))
    raise ExportError("\n".join(["Found no llama-server to ask. Name one with --server.", *failures]))
