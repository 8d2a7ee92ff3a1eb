"""Take requests in as they come, and decode them together.

A job goes through four stages:

1. Planning, one job at a time. It searches, opens packs and tokenizes, so a bad request is refused while others run.
2. Admission, when the batch has a place and there is memory for its parts. Each caller's jobs keep their order, and the
   caller with the fewest running goes first.
3. Loading. Whatever has to be read from disk or prefilled is done on a new thread, while the batch goes on.
4. Decoding, on the thread that loaded the model.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

import prometheus_client as prometheus

from kvpack.ask.answering import AnswerWriter
from kvpack.ask.answers import Answer
from kvpack.ask.parts import PartCache
from kvpack.ask.reasoning import Piece
from kvpack.engines.decoding import Turn
from kvpack.engines.engine import Engine
from kvpack.errors import KvpackError, RemoteError
from kvpack.serving.access import Caller
from kvpack.serving.limits import Limits, RefusalError
from kvpack.serving.planning import Conversations, Job, PlannedJob, plan_job
from kvpack.serving.protocol import Start

_log = logging.getLogger(__name__)
_FIRST_TOKEN_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
T = TypeVar("T")


def on_new_thread(work: Callable[[], T]) -> Future[T]:
    """Run work that may use torch on a thread that then ends.

    A thread that has used torch keeps a team of OpenMP threads while it lives. With more of those than cores, they all
    sleep between operations, which slows decoding by a third.
    """
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


class Metrics:
    """What /metrics reports. No label comes from a client, so their number is fixed."""

    def __init__(self, cache: PartCache, num_jobs: Callable[[], int], num_running: Callable[[], int]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"kvpack_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, value: Callable[[], float]) -> None:
            prometheus.Gauge(f"kvpack_{name}", meaning, registry=registry).set_function(value)

        self.requests = counter("requests", "Completions by status; 499 is abandoned.", "status")
        self.completion_tokens = counter("completion_tokens", "Tokens written.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached ones included.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that came from packs.")
        name, meaning = "kvpack_first_token_seconds", "From a request to its first token."
        self.first_token = prometheus.Histogram(name, meaning, buckets=_FIRST_TOKEN_BUCKETS, registry=registry)
        gauge("requests_running", "Requests in the batch.", num_running)
        gauge("requests_waiting", "Requests in the queue.", lambda: max(0, num_jobs() - num_running()))
        gauge("pack_bytes", "Memory that loaded packs take.", lambda: cache.num_bytes)
        gauge("pack_bytes_limit", "The most that they may take.", lambda: cache.max_bytes or 0)
        gauge("part_loads", "Times that a part has been read from disk.", lambda: cache.num_loads)


class Scheduler:
    def __init__(self, engine: Engine, limits: Limits, cache: PartCache, conversation_memory: int) -> None:
        self.engine, self.limits, self._cache = engine, limits, cache
        self._conversations, self._batch = Conversations(conversation_memory), engine.batch()
        self._planning = ThreadPoolExecutor(1, "kvpack-planning")
        self._changed = threading.Condition()  # It guards the queues, and wakes the decoding thread.
        self._has_news = self._is_closed = self._is_shared = False
        self._last_admitted: Caller | None = None
        self._jobs: set[Job] = set()  # A job that is not here has ended, or has been abandoned.
        self._unplanned: list[Job] = []
        self._planned: list[PlannedJob] = []
        self._admitted: set[PlannedJob] = set()  # Each holds a place in the batch and its memory, and loads or runs.
        self._loaded: deque[tuple[PlannedJob, tuple[AnswerWriter, Start] | BaseException]] = deque()
        self._running: dict[Turn, tuple[PlannedJob, AnswerWriter]] = {}
        self.metrics = Metrics(cache, lambda: len(self._jobs), lambda: len(self._admitted))

    def check_open(self) -> None:
        if self._is_closed:
            raise _stopped()

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_open()
            self._is_shared = job.grant.is_shared
            free = self.limits.max_batch + self.limits.max_queue - len(self._jobs)
            if free <= 0:
                raise RefusalError(429, "queue_full", "The server's queue is full. Try again shortly.")
            # No caller gets more places than are still free, so there is always room for another caller.
            if self._is_shared and sum(each.grant.caller == job.grant.caller for each in self._jobs) >= free:
                raise RefusalError(429, "queue_full", "This key has its share of the queue. Try again shortly.")
            self._planning.submit(self._plan_next)
            self._jobs.add(job)
            self._unplanned.append(job)

    def cancel(self, job: Job) -> bool:
        """Free the job's place, and say whether it still had one."""
        with self._changed:
            had_place = job in self._jobs
            self._jobs.discard(job)
            self._planned = [each for each in self._planned if each.job is not job]
            self._wake()
            return had_place

    def close(self) -> None:
        """Take no more jobs, and end those that are left."""
        with self._changed:
            self._is_closed = True
            for job in list(self._jobs):
                self._end(job, _stopped())
            self._wake()
        self._planning.shutdown(cancel_futures=True)

    def run(self) -> None:
        """Decode until another thread calls close. If this fails for good, it closes too, so that no job waits."""
        try:
            while not self._is_closed:
                try:
                    self._advance()
                except (KeyboardInterrupt, SystemExit):  # These come from a signal, and are meant for the process.
                    raise
                except BaseException as error:  # Such as running out of memory. The batch is lost, not the server.
                    for planned, _ in self._running.values():
                        self._end(planned.job, error)
                    self._batch = self.engine.batch()
        finally:
            self.close()

    def _plan_next(self) -> None:
        def stop_if_abandoned(*_: object) -> None:
            if job not in self._jobs or self._is_closed:
                raise CancelledError

        with self._changed:
            ahead = Counter(each.caller for each in (*self._planned, *self._admitted))
            self._unplanned.remove(job := min(self._unplanned, key=lambda each: ahead[each.grant.caller]))
        try:
            stop_if_abandoned()
            planned = on_new_thread(lambda: plan_job(job, self.engine, progress=stop_if_abandoned)).result()
            if isinstance(planned, Answer):
                job.post(Start())
                job.post(Piece(planned.text))
                self._end(job, planned)
                return
            planned.check(self.limits.max_prompt_tokens, self._cache.max_bytes)
            with self._changed:
                if job in self._jobs:
                    self._planned.append(planned)
                    self._wake()
        except BaseException as error:  # No failure in planning may end more than its own job.
            self._end(job, error)

    def _advance(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_news or self._running or self._loaded)
            self._has_news = False
        self._drop_ended()
        while planned := self._admit_next():
            self._begin_loading(planned)
        while self._loaded:
            self._join_batch(*self._loaded.popleft())
        self._step()

    def _drop_ended(self) -> None:
        for turn, (planned, _) in list(self._running.items()):
            if planned.job not in self._jobs:
                turn.is_done = True
                del self._running[turn]
                self._release(planned)
        self._batch.drop_done()

    def _admit_next(self) -> PlannedJob | None:
        """The job that is next in line, if there is a place for it and memory for its parts."""
        with self._changed:
            running, most = Counter(each.caller for each in self._admitted), self.limits.max_batch
            share = max(1, most * 3 // 4) if self._is_shared else most
            allowed = [each for each in self._planned if running[each.caller] < share]
            if not allowed or len(self._admitted) >= most:
                return None
            planned = min(allowed, key=lambda each: (running[each.caller], each.caller == self._last_admitted))
            if not self._cache.reserve(planned.sizes):
                return None
            self._planned.remove(planned)
            self._admitted.add(planned)
            self._last_admitted = planned.caller
            return planned

    def _begin_loading(self, planned: PlannedJob) -> None:
        if all(key in self._cache for key in planned.sizes) and not planned.asks_each_part:
            self._load(planned)
            return
        try:
            threading.Thread(target=self._load, args=(planned,), name="kvpack-loading").start()
        except RuntimeError as error:  # The machine has no more threads to give.
            self._join_batch(planned, error)

    def _load(self, planned: PlannedJob) -> None:
        outcome: tuple[AnswerWriter, Start] | BaseException
        try:
            outcome = planned.load(self._conversations)
        except BaseException as error:
            outcome = error
        with self._changed:
            self._loaded.append((planned, outcome))
            self._wake()

    def _join_batch(self, planned: PlannedJob, outcome: tuple[AnswerWriter, Start] | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self._release(planned)
            self._end(planned.job, outcome)
            return
        writer, start = outcome
        self._running[writer.turn] = planned, writer
        self._batch.add(writer.turn)
        self.metrics.prompt_tokens.inc(start.num_cached + start.num_read)
        self.metrics.cached_tokens.inc(start.num_cached)
        planned.job.post(start)

    def _step(self) -> None:
        for turn, _ in self._batch.step():
            planned, writer = self._running[turn]
            if turn.failure is not None:
                self._end(planned.job, turn.failure)
                continue
            self.metrics.completion_tokens.inc()
            if len(turn.answer) == 1:
                self.metrics.first_token.observe(time.monotonic() - planned.job.arrived)
            if any(piece := writer.advance()):
                planned.job.post(piece)
            if writer.answer is not None:
                self._end(planned.job, writer.answer)

    def _end(self, job: Job, last: Answer | BaseException) -> None:
        if isinstance(last, BaseException) and not isinstance(last, KvpackError | RefusalError | CancelledError):
            _log.error("A request failed", exc_info=last)
        if isinstance(last, RemoteError):
            _log.error("A request failed: %s", last)
        if self.cancel(job):
            job.post(last)

    def _release(self, planned: PlannedJob) -> None:
        self._cache.release(planned.sizes)
        with self._changed:
            self._admitted.remove(planned)

    def _wake(self) -> None:
        """Wake the decoding thread. The lock must be held."""
        self._has_news = True
        self._changed.notify()


def _stopped() -> RefusalError:
    return RefusalError(503, "stopped", "The server has stopped answering. Its log has the cause.")
