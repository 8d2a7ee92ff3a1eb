"""Take requests in as they come, and decode them together.

One thread at a time plans: it searches, opens packs and tokenizes, so that a bad request is refused while others run.
The thread that loaded the model admits planned requests, as places and memory allow, and steps the batch. Each caller's
requests keep their order, and the caller who has the fewest running goes first.
What an admitted request still has to load or prefill, a thread of its own does, while the batch goes on.

No other thread that has used torch may stay alive. It would keep a team of OpenMP threads, and with more of those than
cores they all sleep between operations, which slows decoding by a third.
"""

import dataclasses
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvpack.ask.answers import Answer
from kvpack.ask.part_cache import PartCache
from kvpack.ask.planning import Planner, Request
from kvpack.ask.reasoning import Piece
from kvpack.ask.streams import AnswerWriter
from kvpack.documents.passages import Source
from kvpack.engines.engine import Engine
from kvpack.engines.plan import Plan
from kvpack.engines.turns import Turn
from kvpack.errors import KvpackError
from kvpack.search.retriever import HYBRID, Retriever, chosen_retriever
from kvpack.serving.conversations import Conversations, Earlier, key_of
from kvpack.serving.limits import Limits
from kvpack.serving.metrics import Metrics
from kvpack.serving.names import Names
from kvpack.serving.requests import Completion, RefusalError

_log = logging.getLogger(__name__)


class Start(NamedTuple):
    sources: tuple[Source, ...] = ()
    num_cached: int = 0
    num_read: int = 0


Event = Start | Piece | Answer | BaseException
"""A job gets a start, pieces of text and then its answer. An exception can end that at any point."""


@dataclass(eq=False)
class Job:
    completion: Completion
    post: Callable[[Event], None]
    names: Names
    caller: Hashable = ""
    arrived: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Planned:
    job: Job
    planner: Planner
    request: Request
    plan: Plan
    """Where each part is asked in turn, this is the plan for the first."""
    sizes: dict[Hashable, int]
    """The bytes of each segment that it reads."""
    scope: object
    """What must be the same in a later request, for it to use the cache of this one's turns."""


class Scheduler:
    def __init__(
        self,
        cache: PartCache,
        conversations: Conversations,
        engine: Engine,
        limits: Limits,
        retriever: str | Retriever | None = None,
    ) -> None:
        self.engine, self.limits, self._retriever, self._is_shared = engine, limits, chosen_retriever(retriever), False
        self._cache, self._conversations, self._changed = cache, conversations, threading.Condition()
        self._unplanned: list[Job] = []
        self._last_caller: Hashable = ""
        self._jobs: set[Job] = set()  # All that hold a place. A job that is not here has ended, or been abandoned.
        self._planned: deque[_Planned] = deque()
        self._admitted: set[_Planned] = set()  # Each has a place in the batch and its memory, and loads or runs.
        self._loaded: deque[tuple[_Planned, AnswerWriter | BaseException]] = deque()
        self._running: dict[Turn, tuple[_Planned, AnswerWriter]] = {}
        self._batch, self._is_closed, self._has_news = engine.batch(), False, False
        self.metrics = Metrics(self._cache, lambda: len(self._jobs), lambda: len(self._admitted))
        self._planning = ThreadPoolExecutor(1, "kvpack-planning")

    def check_open(self) -> None:
        if self._is_closed:
            raise _stopped()

    def retriever_for(self, asked: str | Retriever | None) -> str | Retriever:
        """A request cannot make the server download the search models and embed its library while others wait."""
        if asked == HYBRID != self._retriever:
            message = "This server has not loaded the search models. Leave out retriever, or serve with hybrid."
            raise RefusalError(400, "unsupported_value", message, "retriever")
        return asked or self._retriever

    def submit(self, job: Job, *, is_shared: bool = False) -> None:
        """With is_shared there are now several callers, of whom none may take all the places."""
        with self._changed:
            self.check_open()
            self._is_shared = is_shared
            free = self.limits.max_batch + self.limits.max_queue - len(self._jobs)
            if free <= 0:
                raise RefusalError(429, "queue_full", "The server's queue is full. Try again shortly.")
            # A caller that holds no more than is free always leaves room for another.
            if self._is_shared and sum(each.caller == job.caller for each in self._jobs) >= free:
                raise RefusalError(429, "queue_full", "This key has its share of the queue. Try again shortly.")
            self._planning.submit(self._plan_next)
            self._jobs.add(job)
            self._unplanned.append(job)

    def cancel(self, job: Job) -> bool:
        """Free the job's place, and say whether it still had one."""
        with self._changed:
            had_place = job in self._jobs
            self._jobs.discard(job)
            self._planned = deque(each for each in self._planned if each.job is not job)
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

    def _end(self, job: Job, last: Answer | BaseException) -> None:
        if isinstance(last, BaseException) and not isinstance(last, KvpackError | RefusalError | CancelledError):
            _log.error("A request failed", exc_info=last)
        if self.cancel(job):
            job.post(last)

    def _wake(self) -> None:
        """Wake the decoding thread. The caller holds the lock."""
        self._has_news = True
        self._changed.notify()

    def _plan_next(self) -> None:
        with self._changed:
            ahead = Counter(each.job.caller for each in (*self._planned, *self._admitted))
            self._unplanned.remove(job := min(self._unplanned, key=lambda each: ahead[each.caller]))
        try:
            with ThreadPoolExecutor(1) as passing:
                planned = passing.submit(self._checked_plan, job).result() if job in self._jobs else None
            with self._changed:
                if planned is not None and job in self._jobs:
                    self._planned.append(planned)
                    self._wake()
        except BaseException as error:  # Whatever it is, it is this request's alone.
            self._end(job, error)

    def _checked_plan(self, job: Job) -> _Planned | None:
        def stop_if_abandoned(stage: str, done: int, total: int) -> None:
            if job not in self._jobs or self._is_closed:
                raise CancelledError

        completion, asked = job.completion, job.completion.options
        retriever = self.retriever_for(asked.retriever)
        options = dataclasses.replace(asked, retriever=retriever, progress=stop_if_abandoned)
        documents = job.names.documents(completion.model, completion.packs)
        planner = Planner(documents.part_source, self.engine, options)
        planner.check_schema()
        request = planner.request(None)
        if not request.choices:
            for event in (Start(), Piece(request.route.declined.text)):
                job.post(event)
            self._end(job, request.route.declined)
            return None
        plan = planner.plan(request.of_one(request.choices[0]) if request.combines else request)
        room, most = self.engine.room(plan), self.limits.max_prompt_tokens
        if len(plan.turn) > min(room, most):
            message = f"The messages have {len(plan.turn):,} tokens, and {min(room, most):,} may follow this document."
            raise RefusalError(400, "context_length_exceeded", f"{message} Send fewer turns.", "messages")
        if plan.num_read_tokens > most:
            message = f"With the exact text this has {plan.num_read_tokens:,} tokens, and the server reads {most:,}."
            raise RefusalError(400, "context_length_exceeded", f"{message} Leave out exact.", "exact")
        sizes, limit = self.engine.memory(plan), self._cache.max_bytes
        if limit is not None and (needed := sum(sizes.values())) > limit:
            message = f"This needs {needed:,} bytes of packs, and the server's --max-memory is {limit:,}."
            raise RefusalError(422, "pack_too_large", message, "model")
        # The caller includes its folders, so a key that loses one loses the turns that were read beside it too.
        scope = job.caller, completion.model, repr(options.where), plan.prefix_ids
        return _Planned(job, planner, request, plan, sizes, scope)

    def run(self) -> None:
        """Decode until another thread closes this. If it fails instead, it closes, so that no job waits for it."""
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

    def _advance(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_news or self._running or self._loaded)
            self._has_news = False
        self._retire()
        while self._admit():
            pass
        while self._loaded:
            self._start(*self._loaded.popleft())
        self._step()

    def _retire(self) -> None:
        for turn, (planned, _) in list(self._running.items()):
            if planned.job not in self._jobs:
                turn.is_done = True
                del self._running[turn]
                self._release(planned)
        self._batch.drop_done()

    def _release(self, planned: _Planned) -> None:
        self._cache.release(planned.sizes)
        with self._changed:
            self._admitted.remove(planned)

    def _admit(self) -> bool:
        """The next in line, if there is a place for it and memory for its parts. Says whether the line moved."""
        with self._changed:
            running, most = Counter(each.job.caller for each in self._admitted), self.limits.max_batch
            share = max(1, most * 3 // 4) if self._is_shared else most
            allowed = [each for each in self._planned if running[each.job.caller] < share]
            planned = min(
                allowed, key=lambda each: (running[each.job.caller], each.job.caller == self._last_caller), default=None
            )
            if planned is None or len(self._admitted) >= most or not self._cache.reserve(planned.sizes):
                return False
            self._planned.remove(planned)
            self._admitted.add(planned)
            self._last_caller = planned.job.caller
        if all(key in self._cache for key in planned.sizes) and not planned.request.combines:
            self._load(planned)
        else:
            try:
                threading.Thread(target=self._load, args=(planned,), name="kvpack-loading").start()
            except RuntimeError as error:  # The machine has no more threads to give.
                self._start(planned, error)
        return True

    def _load(self, planned: _Planned) -> None:
        planner, request = planned.planner, planned.request
        outcome: AnswerWriter | BaseException
        try:
            if request.combines:
                (planned.plan,) = planner.plans([request])
            with self.engine.lock:
                outcome = self._writer_for(planned)
        except BaseException as error:
            outcome = error
        with self._changed:
            self._loaded.append((planned, outcome))
            self._wake()

    def _writer_for(self, planned: _Planned) -> AnswerWriter:
        """As in a chat, earlier turns keep their cache and their place, whichever parts this one reads."""
        plan, request = planned.plan, planned.request
        # A recurrent state cannot be cut back to where two requests part, nor put behind other documents.
        can_keep = self._conversations.max_bytes > 0 and not self.engine.architecture.recurrent_layers
        earlier = self._conversations.get(key_of(planned.scope, request.conversation[:-2]))
        (context,) = self.engine.contexts([plan], like=earlier and earlier.start)
        if earlier and context.room < min(
            self.engine.room(plan), len(plan.turn) + planned.planner.options.max_new_tokens
        ):
            earlier, (context,) = None, self.engine.contexts([plan])
        writer = planned.planner.writer(request, context, plan.turn)
        answer, key, start = writer.turn.answer, key_of(planned.scope, request.conversation), context.without_slots()

        def keep(cache: Any) -> None:
            self._conversations.put(key, Earlier([*plan.turn, *answer[:-1]], cache, start))

        writer.turn.read, writer.turn.on_leave = earlier and earlier.shared_with(plan.turn), keep if can_keep else None
        return writer

    def _start(self, planned: _Planned, outcome: AnswerWriter | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self._release(planned)
            self._end(planned.job, outcome)
            return
        self._running[outcome.turn] = planned, outcome
        self._batch.add(outcome.turn)
        plan, reused = planned.plan, outcome.turn.read.num_tokens if outcome.turn.read else 0
        start = Start(planned.request.sources, plan.num_cached_tokens + reused, plan.num_read_tokens - reused)
        self.metrics.count_prompt(start.num_cached, start.num_read)
        planned.job.post(start)

    def _step(self) -> None:
        for turn, _ in self._batch.step():
            planned, writer = self._running[turn]
            if turn.failure is not None:
                self._end(planned.job, turn.failure)
                continue
            self.metrics.written.inc()
            if len(turn.answer) == 1:
                self.metrics.first_token.observe(time.monotonic() - planned.job.arrived)
            if any(piece := writer.advance()):
                planned.job.post(piece)
            if writer.answer is not None:
                self._end(planned.job, writer.answer)


def _stopped() -> RefusalError:
    return RefusalError(503, "stopped", "The server has stopped answering. Its log has the cause.")
