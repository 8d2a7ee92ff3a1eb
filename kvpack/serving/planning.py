"""From a request to the turn that the engine decodes. The server plans as a Session does, but a step at a time."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache

from kvpack.ask.answering import AnswerWriter
from kvpack.ask.answers import Answer
from kvpack.ask.hits import Route
from kvpack.ask.options import Messages
from kvpack.ask.planning import Planner
from kvpack.ask.reasoning import Piece
from kvpack.engines.engine import Engine
from kvpack.errors import PackError
from kvpack.progress import Progress
from kvpack.serving.access import Grant, digest
from kvpack.serving.limits import RefusalError
from kvpack.serving.protocol import Completion, Start

Event = Start | Piece | Answer | BaseException
"""A job is sent a start, pieces of text and then its answer. An exception can end that at any point."""


@dataclass(eq=False)
class Job:
    """A request for a completion. post sends its events to the thread that serves HTTP."""

    completion: Completion
    grant: Grant
    post: Callable[[Event], None]
    arrived: float = field(default_factory=time.monotonic)


class _EarlierTurns(NamedTuple):
    """All that followed the documents in an earlier request, its answer included."""

    token_ids: Sequence[int]
    cache: Any
    """The engine's cache of those tokens."""
    context: Any
    """The context that they followed, without its slots. It gives their positions."""

    @property
    def num_bytes(self) -> int:
        return sum(states.nbytes for states in (*self.cache.keys, *self.cache.values))

    def cache_for(self, engine: Engine, turn: Sequence[int]) -> Any:
        """The cache of the tokens that this turn starts with too. Its last token is read anew, for the logits."""
        pairs = enumerate(zip(self.token_ids, turn[:-1], strict=False))
        count = next((at for at, (old, new) in pairs if old != new), min(len(self.token_ids), len(turn) - 1))
        return engine.shortened(self.cache, count)


class Conversations:
    """The earlier turns of recent conversations, so that a request reads only what is new. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._lock = max_bytes, threading.Lock()
        self._recent = LRUCache[bytes, _EarlierTurns](max_bytes, getsizeof=lambda turns: turns.num_bytes)

    def get(self, key: bytes) -> _EarlierTurns | None:
        with self._lock:
            return self._recent.get(key)

    def put(self, key: bytes, turns: _EarlierTurns) -> None:
        with self._lock:
            self._recent.pop(key, None)
            if turns.num_bytes <= self.max_bytes:
                self._recent[key] = turns


class PlannedJob:
    """A job whose parts have been chosen and whose prompt has been tokenized. No slots are loaded yet."""

    def __init__(self, job: Job, engine: Engine, planner: Planner, route: Route) -> None:
        self.job, self._engine, self._planner, self._route = job, engine, planner, route
        self.caller, self.asks_each_part = job.grant.caller, planner.asks_in_turn(route)
        # Asking each part in turn runs the model, so that is left to load(). The first part's plan is checked instead.
        self._plan = planner.first_plan(route)
        self.sizes = self._engine.memory(self._plan)  # The bytes of each segment that it reads.

    def check(self, max_prompt_tokens: int, max_bytes: int | None) -> None:
        plan, room = self._plan, min(self._engine.room(self._plan), max_prompt_tokens)
        if len(plan.turn) > room:
            message = f"The messages have {len(plan.turn):,} tokens, and {room:,} may follow this document."
            raise RefusalError(400, "context_length_exceeded", f"{message} Send fewer turns.", "messages")
        if (count := plan.num_read_tokens) > max_prompt_tokens:
            message = f"With the exact text this has {count:,} tokens, and the server reads {max_prompt_tokens:,}."
            raise RefusalError(400, "context_length_exceeded", f"{message} Leave out exact.", "exact")
        if max_bytes is not None and (needed := sum(self.sizes.values())) > max_bytes:
            message = f"This needs {needed:,} bytes of packs, and the server's --max-memory is {max_bytes:,}."
            raise RefusalError(422, "pack_too_large", message, "model")

    def load(self, conversations: Conversations) -> tuple[AnswerWriter, Start]:
        """Load the slots. As in a chat, earlier turns keep their cache and positions, whichever parts are read now."""
        engine, route = self._engine, self._route
        plan = self._planner.plans([route])[0] if self.asks_each_part else self._plan
        with engine.lock:
            earlier = conversations.get(self._key(route.conversation[:-2]))
            (context,) = engine.contexts([plan], like=earlier and earlier.context)
            wanted = min(engine.room(plan), len(plan.turn) + self.job.completion.options.max_new_tokens)
            if earlier and context.room < wanted:  # At their old positions, the turns would leave too little room.
                earlier, (context,) = None, engine.contexts([plan])
            writer = AnswerWriter(engine, plan, context)
            writer.turn.read = earlier and earlier.cache_for(engine, plan.turn)
            answer, key, positions = writer.turn.answer, self._key(route.conversation), context.without_slots()

        def keep(cache: Any) -> None:
            conversations.put(key, _EarlierTurns([*plan.turn, *answer[:-1]], cache, positions))

        # A recurrent state can neither be cut back to the tokens that two requests share, nor follow other documents.
        if conversations.max_bytes > 0 and engine.holds_caches and not engine.architecture.recurrent_layers:
            writer.turn.on_leave = keep
        reused = writer.turn.read.num_tokens if writer.turn.read else 0
        return writer, Start(route.sources, plan.num_cached_tokens + reused, plan.num_read_tokens - reused)

    def _key(self, conversation: Messages) -> bytes:
        """The caller includes its folders, so a key that loses a folder also loses the turns that were read over it."""
        completion = self.job.completion
        scope = self.caller, completion.model, repr(completion.options.where), self._plan.prefix_ids
        return digest(msgspec.json.encode([scope, conversation]))


def plan_job(job: Job, engine: Engine, progress: Progress) -> PlannedJob | Answer:
    """Search and tokenize. If nothing matches the question, the result is the answer that says so."""
    completion = job.completion
    documents = job.grant.names.documents(completion.model, completion.packs)
    options = replace(completion.options, progress=progress)
    planner = Planner(documents, engine, options)
    planner.check_schema()

    def plan() -> PlannedJob | Answer:
        route = documents._route(None, options)
        return PlannedJob(job, engine, planner, route) if route.hits else route.declined

    with suppress(PackError):  # A document may have changed between the search and the opening of its pack.
        return plan()
    return plan()
