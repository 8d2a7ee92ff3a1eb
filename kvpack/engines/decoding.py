"""The decoding loop and the sampler of all engines. This needs no torch.

A `Batch` decides what each turn reads next, has a `Runner` put that through the model, and samples from the logits.
"""

import copy
import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvpack.attention.arrays import Array
from kvpack.engines.context import Context
from kvpack.errors import KvpackError, ModelError, OptionError
from kvpack.extras import require_extra

# A longer prompt is read this many tokens a step, so that it neither stalls other turns nor pads them to its length.
CHUNK_TOKENS = 256

# With free white space in JSON, a small model can write it up to the token limit.
_COMPACT_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_grammar_tokenizers: weakref.WeakKeyDictionary[Any, dict[frozenset[int], Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Sampling:
    stop: Collection[int]
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    generator: Any = None
    """From `Engine.generator`."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: "Grammar | None" = None
    lean: Callable[[Sequence[int]], Mapping[int, float]] | None = None
    """Given the answer so far, what to add to some tokens' logits."""

    def gains(self, answer: Sequence[int]) -> dict[int, float]:
        """What lean and penalties add to tokens' logits. As in OpenAI's API, penalties count only the answer."""
        gains = dict(self.lean(answer)) if self.lean else {}
        if self.presence_penalty or self.frequency_penalty:
            for token, count in Counter(answer).items():
                gains[token] = gains.get(token, 0) - self.presence_penalty - self.frequency_penalty * count
        return gains


@dataclass(eq=False)
class Turn:
    """One sequence of a batch: the tokens of a prompt, which follow a context, and the answer so far."""

    context: Context
    token_ids: Sequence[int]
    sampling: Sampling
    answer: list[int] = field(default_factory=list)
    is_done: bool = False
    """True after a stop token, max_new_tokens, or the model's last position. Set it to end the turn early."""
    is_focused: bool = True
    """Clear it to write the rest of the answer without the context's focus."""
    log_weights: tuple[float, ...] | None = None
    """Set them to write on with other shares for the context's joined parts."""
    failure: KvpackError | None = None
    read: Any = None
    """The engine's cache of the first of token_ids, if those have been read already."""
    on_leave: Callable[[Any], None] | None = None
    """Called when the turn leaves its batch, with the cache of its prompt and of all but its answer's last token."""

    def __post_init__(self) -> None:
        self.context.check_room(len(self.token_ids))

    @property
    def num_left(self) -> int:
        """How many more tokens its answer may have."""
        return min(self.sampling.max_new_tokens, self.context.room - len(self.token_ids) + 1) - len(self.answer)

    def seen(self, context: Context) -> Context:
        """The turn's context, as its next token attends to it."""
        return (context if self.is_focused else context.unfocused()).reweighed(self.log_weights)

    def write(self, token: int) -> None:
        self.answer.append(token)
        if token in self.sampling.stop or self.num_left <= 0:
            self.is_done = True
        if (grammar := self.sampling.grammar) is not None:
            try:
                grammar.take(token)
            except KvpackError as error:
                self.failure = error
            self.is_done |= grammar.is_complete or self.failure is not None


class Chunk(NamedTuple):
    """The tokens that one turn reads in a step: some of its prompt, or the last token of its answer."""

    turn: Turn
    token_ids: Sequence[int]
    wants_logits: bool


class Runner(Protocol):
    """One library's side of a batch: the forward passes, and the caches of the live tokens."""

    overflow_message: str

    def forward(self, chunks: Sequence[Chunk]) -> list[tuple[list[Turn], Array]]:
        """Read the chunks. Returns, for each pass, the turns that wanted logits and those logits [turns, vocabulary].

        It may leave some chunks to a later step. After a chunk that wants none, its turn's `read` must hold all of
        the prompt that has been read. To end one turn, it sets that turn's failure and gives it logits of NaN.
        """

    def cache_of(self, turn: Turn) -> Any:
        """The keys and values of all the live tokens that a turn with an answer has read."""

    def drop(self, turns: Collection[Turn]) -> None: ...


class Batch:
    """Turns that are decoded together. They can join and leave at any step. Only one thread may use it."""

    def __init__(self, runner: Runner, lock: AbstractContextManager[object] | None = None) -> None:
        # The lock is held for a step at a time, so that a stream that nobody is reading holds up no other thread.
        self._runner, self._lock = runner, lock or nullcontext()
        self._turns: list[Turn] = []

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)

    def step(self) -> list[tuple[Turn, Array]]:
        """Give turns that have read their prompts their next token, and return those turns with their logits."""
        with self._lock:
            self.drop_done()
            advanced: list[tuple[Turn, Array]] = []
            for turns, logits in self._runner.forward(self._next_chunks()):
                self._advance(turns, logits)
                advanced += zip(turns, logits, strict=True)
            self.drop_done()
        return advanced

    def drop_done(self) -> None:
        """Let go of the turns that are done, and of their contexts. Each step does this too."""
        if not (done := [turn for turn in self._turns if turn.is_done]):
            return
        with self._lock:
            for turn in done:
                if turn.on_leave and turn.answer and turn.failure is None:
                    turn.on_leave(self._runner.cache_of(turn))
                turn.read = None
            self._runner.drop(done)
        self._turns = [turn for turn in self._turns if turn not in done]

    def _next_chunks(self) -> list[Chunk]:
        """The last token of each answer, the rest of each prompt that fits a chunk, and a chunk of one long prompt."""
        answers, short, long = [], [], []
        for turn in self._turns:
            start = turn.read.num_tokens if turn.read else 0
            if turn.answer:
                answers.append(Chunk(turn, turn.answer[-1:], True))
            elif len(turn.token_ids) - start <= CHUNK_TOKENS:
                short.append(Chunk(turn, turn.token_ids[start:], True))
            else:
                long.append(Chunk(turn, turn.token_ids[start : start + CHUNK_TOKENS], False))
        return answers + short + long[:1]

    def _advance(self, turns: list[Turn], logits: Array) -> None:
        tokens = choose_tokens(constrained(logits, turns), [turn.sampling for turn in turns])
        for turn, token in zip(turns, tokens, strict=True):
            if token >= 0:
                turn.write(token)
            else:
                turn.is_done, turn.failure = True, turn.failure or ModelError(self._runner.overflow_message)


def run(batch: Batch, turns: Sequence[Turn]) -> Iterator[dict[int, Any]]:
    """Yield, step by step, the index of each turn that got a token, with its logits."""
    indices = {turn: index for index, turn in enumerate(turns)}
    for turn in turns:
        batch.add(turn)
    while not all(turn.is_done for turn in turns):
        advanced = batch.step()
        for turn, _ in advanced:
            if turn.failure is not None:
                raise turn.failure
        if advanced:
            yield {indices[turn]: logits for turn, logits in advanced}


def answers_of(batch: Batch, turns: Sequence[Turn]) -> list[list[int]]:
    for _ in run(batch, turns):
        pass
    return [turn.answer for turn in turns]


def turns_behind(
    contexts: Context | Sequence[Context], turns: Sequence[Sequence[int]], sampling: Sampling
) -> list[Turn]:
    """A `Turn` for each list of tokens. There is one context for them all, or one for each."""
    contexts = contexts if isinstance(contexts, Sequence) else [contexts] * len(turns)
    return [Turn(context, token_ids, sampling) for context, token_ids in zip(contexts, turns, strict=True)]


def constrained(logits: Array, turns: Sequence[Turn]) -> Array:
    """Logits [turns, vocabulary] after each turn's penalties, lean and grammar. The given ones are not changed."""
    xp = _library_of(logits)
    gains = [(row, *each) for row, turn in enumerate(turns) for each in turn.sampling.gains(turn.answer).items()]
    grammars = [(row, turn.sampling.grammar) for row, turn in enumerate(turns) if turn.sampling.grammar]
    if gains or grammars:
        logits = xp.asarray(logits, copy=True)
    if gains:
        rows, tokens, amounts = map(list, zip(*gains, strict=True))
        logits[rows, tokens] += xp.asarray(amounts, dtype=logits.dtype, device=logits.device)
    for row, grammar in grammars:
        allowed = xp.asarray(grammar.allowed(logits.shape[1]), device=logits.device)
        logits[row] = xp.where(allowed, logits[row], -math.inf)
    return logits


@np.errstate(invalid="ignore", over="ignore")  # NumPy would warn of a row that is not finite, which is reported.
def choose_tokens(logits: Array, samplings: Sequence[Sampling]) -> list[int]:
    """Each row's next token, or -1 where its logits [B, vocabulary] are not finite. Only these leave the device."""
    xp = _library_of(logits)
    peaks, tokens = xp.amax(logits, axis=1), logits.argmax(axis=1)
    if rows := [row for row, sampling in enumerate(samplings) if sampling.temperature]:
        tokens[rows] = _draw(xp, (peaks[:, None] - logits)[rows], [samplings[row] for row in rows])
    return xp.where(abs(peaks) < math.inf, tokens, -1).tolist()


def _draw(xp: Any, gaps: Array, samplings: Sequence[Sampling]) -> Array:
    """gaps [B, vocabulary] says how far each logit is below the largest of its row."""

    def column(values: list[float]) -> Array:
        return xp.asarray(values, dtype=gaps.dtype, device=gaps.device)[:, None]

    weights = xp.exp(gaps / column([-max(each.temperature, 1e-6) for each in samplings]))
    if any(each.top_p < 1 for each in samplings):
        top_p = column([each.top_p if each.top_p < 1 else math.inf for each in samplings])
        order = gaps.argsort(axis=1)
        ranked = np.take_along_axis(weights, order, 1) if xp is np else weights.gather(1, order)
        totals, after_first = ranked.cumsum(axis=1), ranked[:, 1:]
        after_first *= totals[:, :-1] < top_p * totals[:, -1:]
        if xp is np:
            np.put_along_axis(weights, order, ranked, 1)
        else:
            weights.scatter_(1, order, ranked)
    # The token whose weight over an exponential draw is largest has just the chance that its weight gives it. The
    # draws are made on the CPU, so that one generator serves every device.
    noise = xp.empty(gaps.shape, dtype=xp.float32)
    for row, each in zip(noise, samplings, strict=True):
        if xp is np:
            (each.generator or np.random.default_rng()).standard_exponential(dtype=np.float32, out=row)
        else:
            row.exponential_(generator=each.generator)
    return (weights / xp.asarray(noise.clip(min=1e-30), device=gaps.device)).argmax(axis=1)


def _library_of(logits: Array) -> Any:
    """NumPy or torch. The sampler works in the library that made the logits, so they stay on their device."""
    if isinstance(logits, np.ndarray):
        return np
    import torch

    return torch


class Grammar:
    """Holds one answer to a JSON schema, through llguidance."""

    def __init__(self, schema: Mapping[str, Any], tokenizer: Any, stop: Collection[int]) -> None:
        require_extra("json", "A JSON schema")
        import llguidance

        known = _grammar_tokenizers.setdefault(tokenizer, {})
        if (key := frozenset(stop)) not in known:  # This takes about a second.
            backend = copy.copy(tokenizer.backend_tokenizer)
            backend.no_padding()
            backend.no_truncation()
            known[key] = llguidance.LLTokenizer(backend.to_str(), eos_token=sorted(stop) or None)
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), overrides=_COMPACT_JSON)
        except (ValueError, TypeError, RecursionError) as error:
            raise OptionError(f"The JSON schema is not valid: {error}") from error
        self._matcher, self._stop = llguidance.LLMatcher(known[key], grammar, log_level=0), stop
        if self._matcher.is_error():
            raise OptionError(f"The JSON schema cannot be used: {self._matcher.get_error()[:300]}")

    @property
    def is_complete(self) -> bool:
        """Whether nothing but the end may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """A mask [size] over the model's tokens, which may be more than the tokenizer's."""
        own = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:size] > 0
        return np.pad(own, (0, size - len(own)))

    def take(self, token: int) -> None:
        if self._matcher.is_error() or not (token in self._stop or self._matcher.consume_token(token)):
            raise OptionError("The JSON schema is too complex to follow. Give a simpler one.")
