"""The limits that a server is started with, and its refusals. The command line reads the defaults, so this is light."""

from dataclasses import dataclass

from kvpack.checks import check_count
from kvpack.search.options import Retriever

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000


@dataclass(frozen=True)
class Limits:
    max_batch: int = 16
    max_queue: int = 64
    max_prompt_tokens: int = 4096
    max_new_tokens: int = 4096
    retriever: str | Retriever | None = None
    """The search that the server has loaded. It is also the one for requests that name none."""

    def __post_init__(self) -> None:
        check_count(self.max_batch, "max_batch", "requests")
        check_count(self.max_queue, "max_queue", "requests", 0)
        check_count(self.max_prompt_tokens, "max_prompt_tokens", "tokens")
        check_count(self.max_new_tokens, "max_new_tokens", "tokens")


class RefusalError(Exception):
    """What the client is told, with the protocol's status, code and name of the parameter at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
