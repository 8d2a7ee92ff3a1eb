"""The last step of asking: the engine decodes a plan, and its tokens become an answer."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from kvpack.ask.answers import Answer, FinishReason, cite, unsupported_terms
from kvpack.ask.focusing import Evidence
from kvpack.ask.order import Tour
from kvpack.ask.planning import AnswerPlan
from kvpack.ask.reasoning import Piece, Splitter, text_of
from kvpack.engines.decoding import Grammar, Sampling, Turn, run
from kvpack.engines.engine import Engine
from kvpack.engines.prompt import Prompt
from kvpack.search.wording import Form, is_small_talk
from kvpack.search.words import split_sentences

MAX_CITED_PARTS = 32  # An answer from more parts than this has no citations.

# What a Guide adds to a token's logit.
ANSWER_BIAS = 6.0  # For the next token of the words that seem to be the answer.
DENIAL_BIAS = 4.0  # For "No", if the evidence is negative. A small model says yes to nearly everything.
END_BIAS = 5.0  # For a stop token, once the answer has repeated the last words of the evidence.
_ENDING_WORDS = 3

_LOOP_REPEATS = 3
_SHORTEST_LOOP = 48  # The fewest tokens of all the repeats together.
_LONGEST_LOOP = 200  # The most tokens of one repeat.

_NEGATION = re.compile(
    r"(?i)\b(?:not(?! only)|no(?! (?:more|later|less|longer) than|\. ?\d)|never|nobody|none|neither|cannot|\w+n['’]t"
    r"|forbidden|prohibited|banned|rejected|refused|withdrawn|excluded)\b"
)
_SENTENCE_END = re.compile(r"""(?:[^\W\d_]{2}|\d\d|[)%])[.!?؟।]["'”’)]?\s*\Z|[。！？]\s*\Z""")


class AnswerWriter:
    """The turn that the engine decodes for one plan, and the text of its answer so far."""

    def __init__(self, engine: Engine, plan: AnswerPlan, context: Any) -> None:
        """context is what the engine has loaded for the plan."""
        options, route = plan.options, plan.route
        # Each answer has a generator of its own, so that it does not depend on the others in the batch.
        generator = None if options.seed is None else engine.generator(options.seed)
        schema = options.json_schema
        grammar = None if schema is None else Grammar(schema, engine.tokenizer, engine.stop_ids)
        self._guide = None
        # Reasoning and JSON do not start with the answer's words, so they are not guided toward them.
        if plan.evidence is not None and not plan.prompt.thinks and grammar is None:
            room = min(options.max_new_tokens, context.room - len(plan.turn))
            tour = Tour(len(plan.segments), room) if route.is_retold and plan.is_instructed else None
            self._guide = Guide(plan.evidence, route.form, route.question, plan.prompt, engine.stop_ids, tour)
        sampling = Sampling(
            engine.stop_ids,
            options.max_new_tokens,
            options.temperature,
            options.top_p,
            generator,
            options.frequency_penalty,
            options.presence_penalty,
            grammar,
            self._guide.logit_bias if self._guide else None,
        )
        self.plan, self.turn = plan, Turn(context, plan.turn, sampling)
        self.answer: Answer | None = None
        self._tokenizer, self._stop_texts = engine.tokenizer, options.stop_texts
        self._decoder = DecodeStream(skip_special_tokens=True)  # It holds back the first bytes of a character.
        self._splitter = Splitter(engine.tokenizer, plan.turn) if options.split_reasoning and grammar is None else None
        self._stops_loops, self._has_hidden_mark = options.stop_loops and grammar is None, False
        self._written, self._num_shown, self._num_reasoned = "", 0, 0

    def advance(self) -> Piece:
        """Take the turn's latest token, and return the text that is now certain. A stop text ends the turn."""
        turn = self.turn
        is_looping = self._stops_loops and not turn.is_done and _is_looping(turn.answer)
        turn.is_done |= is_looping
        self._decode()
        text, reasoning = self._written, ""
        if self._splitter:
            text, reasoning = self._splitter.split(text, is_whole=turn.is_done)
        if self._guide is not None:
            self._guide.follow(text)
            turn.is_focused, turn.log_weights = self._guide.is_focused, self._guide.log_weights
        unshown = text[self._num_shown :]
        stops = [unshown.index(own) for own in self._stop_texts if own in unshown]
        if stops or turn.is_done:
            turn.is_done, end = True, min(stops, default=len(unshown))
            text, grammar = text[: self._num_shown + end], turn.sampling.grammar
            has_stopped = stops or turn.answer[-1] in turn.sampling.stop or (grammar and grammar.is_complete)
            reason: FinishReason = "stop" if has_stopped else "loop" if is_looping else "length"
            self.answer = self._finished(text, reasoning, reason)
        else:  # Hold back an ending that may become a stop text.
            ends = range(len(unshown))
            end = next((at for at in ends if any(t.startswith(unshown[at:]) for t in self._stop_texts)), len(unshown))
        piece = Piece(unshown[:end], reasoning[self._num_reasoned :])
        self._num_shown, self._num_reasoned = self._num_shown + end, len(reasoning)
        return piece

    def _decode(self) -> None:
        turn, token = self.turn, self.turn.answer[-1]
        mark = self._splitter.hidden_marks.get(token, "") if self._splitter else ""
        self._has_hidden_mark |= bool(mark)
        if turn.is_done and not self._has_hidden_mark:
            self._written = text_of(self._tokenizer, turn.answer, turn.sampling.stop)
        elif token not in turn.sampling.stop:
            self._written += (self._decoder.step(self._tokenizer.backend_tokenizer, token) or "") + mark

    def _finished(self, text: str, reasoning: str, reason: FinishReason) -> Answer:
        """The answer with its citations and marks."""
        route, evidence, sources = self.plan.route, self.plan.evidence or Evidence([]), self.plan.route.sources
        texts = self.plan.read if 0 < len(sources) <= MAX_CITED_PARTS else ()
        # A term can be called unsupported only if the text of all that was read is known.
        can_check = 0 < len(texts) == len(sources) and not is_small_talk(route.question)
        unsupported = unsupported_terms(texts, text) if can_check else ()
        return Answer(
            text,
            sources,
            reason,
            tuple(self.turn.answer),
            citations=() if unsupported else cite(texts, route.question, text),
            reasoning=reasoning,
            num_prompt_tokens=self.turn.context.num_tokens + len(self.turn.token_ids),
            unsupported=unsupported,
            is_open=evidence.is_open,
            explanation=(*route.steps, *evidence.steps),
        )


def _is_looping(token_ids: list[int]) -> bool:
    """Whether the tokens end with the same run of tokens three times over, or more often if it is short."""
    for period in range(1, min(len(token_ids) // _LOOP_REPEATS, _LONGEST_LOOP) + 1):
        length = max(_LOOP_REPEATS * period, _SHORTEST_LOOP)
        if (
            token_ids[-1] == token_ids[-1 - period]
            and len(token_ids) >= length
            and token_ids[period - length :] == token_ids[-length:-period]
        ):
            return True
    return False


class Guide:
    """Biases one answer toward the evidence's words and toward its end, and says when the focus should stop."""

    def __init__(
        self,
        evidence: Evidence,
        form: Form,
        question: str,
        prompt: Prompt,
        stop_ids: Collection[int],
        tour: Tour | None = None,
    ) -> None:
        self._evidence, self._form, self._stop_ids, self._tour = evidence, form, stop_ids, tour
        self._wordings = [prompt.text(space + evidence.answer) for space in (" ", "") if evidence.answer]
        self._ending = _words(evidence.text)[-_ENDING_WORDS:]
        is_denied = form == "yes or no" and _NEGATION.search(evidence.text) and not _NEGATION.search(question)
        self._denials = [prompt.text(word)[0] for word in ("No", " No")] if is_denied else []
        self._text, self._has_answered = "", False

    @property
    def is_focused(self) -> bool:
        """Focus that outlasts the answer makes the model say it again."""
        return not self._has_answered

    @property
    def log_weights(self) -> tuple[float, ...] | None:
        return None if self._tour is None else self._tour.log_weights

    def follow(self, text: str) -> None:
        """Take the answer's text so far."""
        if self._tour and _SENTENCE_END.search(text) and not _SENTENCE_END.search(self._text):
            self._tour.end_sentence()
        self._text = text
        if self._form == "steps" and self._ending:
            self._has_answered |= self._is_at_ending()
        elif _SENTENCE_END.search(text):
            # "Yes." is not all of an answer yet.
            sentences = [each for each in split_sentences(text) if self._form != "yes or no" or len(each.split()) > 1]
            self._has_answered |= len(sentences) >= (2 if self._form == "several" else 1)

    def logit_bias(self, token_ids: Sequence[int]) -> dict[int, float]:
        """What to add to the logits of the token that follows these."""
        if not token_ids and self._denials:
            return dict.fromkeys(self._denials, DENIAL_BIAS)
        if self._tour and self._tour.has_stops:
            return dict.fromkeys(self._stop_ids, -END_BIAS if self._tour.is_under_way else END_BIAS)
        if self._form != "free" and self._is_at_ending():
            return dict.fromkeys(self._stop_ids, END_BIAS)
        if self._has_answered or self._evidence.answer.casefold() in self._text.casefold():
            return {}
        biases = {}
        for own, has_space in zip(self._wordings, (True, False), strict=False):
            done = max(count for count in range(len(own)) if not count or list(token_ids[-count:]) == own[:count])
            # Without a space before them, the words can only open the answer. Elsewhere 45 would turn 7:40 into 7:45.
            if has_space or done == len(token_ids):
                biases[own[done]] = ANSWER_BIAS * self._evidence.confidence
        return biases

    def _is_at_ending(self) -> bool:
        is_whole = self._text.rstrip().endswith(self._evidence.text.rstrip()[-1:])
        return bool(self._ending) and is_whole and _words(self._text[-200:])[-_ENDING_WORDS:] == self._ending


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def write(engine: Engine, writers: Sequence[AnswerWriter]) -> Iterator[Piece]:
    """Decode the writers' turns in one batch, and yield their text as it comes."""
    for step in run(engine.batch(), [writer.turn for writer in writers]):
        yield from [writers[index].advance() for index in step]


class AnswerStream(Iterator[str]):
    """Yields an answer's text piece by piece. The model runs only as far as it is read."""

    def __init__(
        self, engine: Engine, writer: AnswerWriter | Answer, on_end: Callable[[Answer], None] = lambda answer: None
    ) -> None:
        """For a question that was declined, the answer that says so takes the writer's place."""
        self._on_end, self._writer = on_end, None
        self.answer: Answer | None = None
        """The whole answer, once the stream has ended. If nothing matched, it is there at once."""
        if isinstance(writer, Answer):
            self.sources, self.answer, self._pieces = writer.sources, writer, iter([Piece(writer.text)])
        else:
            self.sources, self._writer, self._pieces = writer.plan.route.sources, writer, write(engine, [writer])

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if piece.text)

    def pieces(self) -> Iterator[Piece]:
        """The rest of the stream, with the reasoning too."""
        yield from filter(any, self._pieces)
        if self.answer is None and self._writer is not None:
            self.answer = self._writer.answer
            if self.answer is not None:
                self._on_end(self.answer)
