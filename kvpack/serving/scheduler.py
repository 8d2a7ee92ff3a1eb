"""Take requests in as they come, and decode them together.

One thread at a time plans: it searches, opens packs and tokenizes, so that a bad request is refused while others run.
The thread that loaded the model admits planned requests in order, as places and memory allow, and steps the batch.

No other thread that has used torch may stay alive. It would keep a team of OpenMP threads, and with more of those than
cores they all sleep between operations, which slows decoding by a third.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvpack.api.answering import drafts_for
from kvpack.api.answers import NO_MATCH, Answer
from kvpack.api.drafts import Draft
from kvpack.api.library import Library
from kvpack.api.planning import Planner, Request
from kvpack.errors import KvpackError
from kvpack.library.passages import Source
from kvpack.runtime.architecture import architecture_of, unwrap
from kvpack.runtime.decoding import Batch, Turn
from kvpack.runtime.identity import identify
from kvpack.serving.limits import Limits
from kvpack.serving.metrics import Metrics
from kvpack.serving.names import LIBRARY, Names
from kvpack.serving.requests import Completion, RefusalError

_log = logging.getLogger(__name__)


class Start(NamedTuple):
    sources: tuple[Source, ...] = ()
    num_cached: int = 0
    num_read: int = 0


Event = Start | str | Answer | Exception
"""A job gets a start, pieces of text and then its answer. An exception can end that at any point."""


@dataclass(eq=False)
class Job:
    completion: Completion
    post: Callable[[Event], None]
    arrived: float = field(default_factory=time.monotonic)


class _Plan(NamedTuple):
    job: Job
    planner: Planner
    request: Request
    start: Start
    sizes: dict[Hashable, int]
    """The bytes of each part that it reads."""


class Scheduler:
    def __init__(self, library: Library, names: Names, model: Any, tokenizer: Any, limits: Limits) -> None:
        self._library, self._names, self._limits = library, names, limits
        self._model, self._tokenizer = unwrap(model), tokenizer
        self._identity, self._shelf = identify(self._model, tokenizer), library._shelf
        self._changed = threading.Condition()
        self._jobs: set[Job] = set()  # All that hold a place. A job that is not here has ended, or been abandoned.
        self._planned: deque[_Plan] = deque()
        self._running: dict[Turn, tuple[_Plan, Draft]] = {}
        self._batch, self._is_closed = Batch(self._model), False
        self.metrics = Metrics(self._shelf, lambda: len(self._jobs), lambda: len(self._running))
        self._planning = ThreadPoolExecutor(1, "kvpack-planning")

    def submit(self, job: Job) -> None:
        with self._changed:
            if len(self._jobs) >= self._limits.max_batch + self._limits.max_queue:
                raise RefusalError(429, "queue_full", "The server's queue is full. Try again shortly.")
            self._jobs.add(job)
        self._planning.submit(self._plan, job)

    def cancel(self, job: Job) -> bool:
        """Free the job's place, and say whether it still had one."""
        with self._changed:
            had_place = job in self._jobs
            self._jobs.discard(job)
            self._planned = deque(plan for plan in self._planned if plan.job is not job)
            return had_place

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._planning.shutdown(cancel_futures=True)

    def _end(self, job: Job, last: Answer | Exception) -> None:
        if isinstance(last, Exception) and not isinstance(last, KvpackError | RefusalError):
            _log.error("A request failed", exc_info=last)
        if self.cancel(job):
            job.post(last)

    def _plan(self, job: Job) -> None:
        try:
            with ThreadPoolExecutor(1) as passing:
                plan = passing.submit(self._checked_plan, job).result() if job in self._jobs else None
            if plan is not None:
                with self._changed:
                    self._planned.extend([plan] * (job in self._jobs))
                    self._changed.notify()
        except Exception as error:  # Whatever it is, it is this request's alone.
            self._end(job, error)

    def _checked_plan(self, job: Job) -> _Plan | None:
        name = job.completion.model
        reader = self._library if name == LIBRARY else self._library.load(self._names.path_of(name))
        planner = Planner(reader, self._model, self._tokenizer, job.completion.options, self._identity)
        (request,) = planner.requests([None])
        if not request.choices:
            for event in (Start(), NO_MATCH.text):
                job.post(event)
            self._end(job, NO_MATCH)
            return None
        parts = planner.open(request.choices)
        num_read, num_prefix = len(planner.prompt(parts[0]).turn(request.conversation)), len(parts[0]._prefix_ids)
        taken = num_prefix + max(part.num_tokens for part in parts)
        most = min(self._limits.max_prompt_tokens, architecture_of(self._model.config).position_limit(taken) - taken)
        if num_read > most:
            message = f"The messages have {num_read:,} tokens, and {most:,} may follow this document. Send fewer turns."
            raise RefusalError(400, "context_length_exceeded", message, "messages")
        sizes = {part._key: part._memory(self._model) for part in parts}
        if (needed := sum(sizes.values())) > (self._shelf.max_bytes or needed):
            message = (
                f"This needs {needed:,} bytes of packs, and the server's --max-memory is {self._shelf.max_bytes:,}."
            )
            raise RefusalError(422, "pack_too_large", message, "model")
        start = Start(request.sources, num_prefix + sum(part.num_tokens for part in parts), num_read)
        return _Plan(job, planner, request, start, sizes)

    def run(self) -> None:
        """Decode until another thread closes this."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._planned or self._running or self._is_closed)
            if self._is_closed:
                return
            try:
                self._retire()
                while self._admit():
                    pass
                self._step()
            except Exception as error:  # Such as running out of memory. The batch is lost, and the server is not.
                self._batch = Batch(self._model)
                for plan, _ in self._running.values():
                    self._end(plan.job, error)

    def _retire(self) -> None:
        for turn, (plan, _) in list(self._running.items()):
            if plan.job not in self._jobs:
                turn.is_done = True
                del self._running[turn]
                self._shelf.release(plan.sizes)
        self._batch.drop_done()

    def _admit(self) -> bool:
        """The first in line, if there is a place for it and memory for its parts. Says whether the line moved."""
        with self._changed:
            has_place = len(self._running) < self._limits.max_batch
            if not (has_place and self._planned and self._shelf.reserve(self._planned[0].sizes)):
                return False
            plan = self._planned.popleft()
        try:
            (draft,) = drafts_for(plan.planner, [plan.request], *plan.planner.plan([plan.request]))
        except Exception as error:
            self._shelf.release(plan.sizes)
            self._end(plan.job, error)
            return True
        self._running[draft.turn] = plan, draft
        self._batch.add(draft.turn)
        self.metrics.count_prompt(plan.start.num_cached, plan.start.num_read)
        plan.job.post(plan.start)
        return True

    def _step(self) -> None:
        for turn, _ in self._batch.step():
            plan, draft = self._running[turn]
            if turn.failure is not None:
                self._end(plan.job, turn.failure)
                continue
            self.metrics.written.inc()
            if len(turn.answer) == 1:
                self.metrics.first_token.observe(time.monotonic() - plan.job.arrived)
            if piece := draft.advance():
                plan.job.post(piece)
            if draft.answer is not None:
                self._end(plan.job, draft.answer)
