"""What /metrics reports. No label comes from a client, so their number is fixed."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kvpack.ask.part_cache import PartCache

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, cache: PartCache, num_taken: Callable[[], int], num_running: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "kvpack_requests", "Completions by status; 499 is abandoned.", ["status"], registry=registry
        )
        self.written = Counter("kvpack_completion_tokens", "Tokens written.", registry=registry)
        self._read = Counter("kvpack_prompt_tokens", "Tokens of prompts, cached ones included.", registry=registry)
        self._cached = Counter("kvpack_cached_tokens", "Tokens of prompts that came from packs.", registry=registry)
        self.first_token = Histogram(
            "kvpack_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("requests_running", "Requests in the batch.", num_running),
            ("requests_waiting", "Requests in the queue.", lambda: max(0, num_taken() - num_running())),
            ("pack_bytes", "Memory that loaded packs take.", lambda: cache.num_bytes),
            ("pack_bytes_limit", "The most that they may take.", lambda: cache.max_bytes or 0),
            ("part_loads", "Times that a part has been read from disk.", lambda: cache.num_loads),
        ]
        for name, meaning, value in gauges:
            Gauge(f"kvpack_{name}", meaning, registry=registry).set_function(value)

    def count_prompt(self, num_cached: int, num_read: int) -> None:
        self._read.inc(num_cached + num_read)
        self._cached.inc(num_cached)
