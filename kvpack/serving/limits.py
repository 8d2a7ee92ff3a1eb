"""What a server takes on."""

from dataclasses import dataclass

from kvpack.checks import check_count

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
MAX_BODY_BYTES = 1_000_000
BODY_SECONDS = 30
MAX_QUERY_CHARACTERS = 16_000  # Fewer than in Python, since other keys' searches wait for this one.
MAX_SCHEMA_BYTES = 100_000  # Other requests wait while a JSON schema is compiled.
MAX_SEARCHES = 4  # That one key may have under way.
MAX_STOP_TEXTS = 16
MAX_PARTS = 32  # The most parts that one request can join.
USUAL_NEW_TOKENS = 1024  # The longest answer to a request that names no length.


@dataclass(frozen=True)
class Limits:
    max_batch: int = 16
    max_queue: int = 64
    max_prompt_tokens: int = 4096
    max_new_tokens: int = 4096

    def __post_init__(self) -> None:
        check_count(self.max_batch, "max_batch", "requests")
        check_count(self.max_queue, "max_queue", "requests", 0)
        check_count(self.max_prompt_tokens, "max_prompt_tokens", "tokens")
        check_count(self.max_new_tokens, "max_new_tokens", "tokens")
