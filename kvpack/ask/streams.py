"""Answers as they are written."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from tokenizers.decoders import DecodeStream

from kvpack.ask.answers import Answer, FinishReason
from kvpack.ask.guiding import Guide
from kvpack.ask.options import Options
from kvpack.ask.reasoning import Piece, Splitter
from kvpack.documents.passages import Source
from kvpack.engines.engine import Engine
from kvpack.engines.grammar import Grammar
from kvpack.engines.turns import Sampling, Turn, run

_LOOP_REPEATS = 3
_SHORTEST_LOOP, _LONGEST_LOOP = 48, 200  # In tokens: of all the repeats together, and of one.


def text_of(tokenizer: Any, token_ids: list[int], stop: Collection[int]) -> str:
    written = token_ids[:-1] if token_ids[-1] in stop else token_ids
    return tokenizer.backend_tokenizer.decode(written, skip_special_tokens=True)


class AnswerWriter:
    """One turn for the engine to decode, and the text of its answer so far."""

    def __init__(
        self,
        engine: Engine,
        context: Any,
        turn: Sequence[int],
        options: Options,
        sources: tuple[Source, ...],
        guide: Guide | None,
        ground: Callable[[Answer], Answer],
    ) -> None:
        """ground adds to the finished answer what it rests on."""
        # Each has a generator of its own, so that its answer does not depend on the others in the batch.
        generator = None if options.seed is None else engine.generator(options.seed)
        schema = options.json_schema
        grammar = None if schema is None else Grammar(schema, engine.tokenizer, engine.stop_ids)
        sampling = Sampling(
            engine.stop_ids,
            options.max_new_tokens,
            options.temperature,
            options.top_p,
            generator,
            options.frequency_penalty,
            options.presence_penalty,
            grammar,
            guide.lean if guide else None,
        )
        self.turn, self.sources, self._guide, self._ground = Turn(context, turn, sampling), sources, guide, ground
        self.answer: Answer | None = None
        self._tokenizer, self._stop_texts = engine.tokenizer, options.stop_texts
        self._decoder = DecodeStream(skip_special_tokens=True)  # It holds back the first bytes of a character.
        self._splitter = Splitter(engine.tokenizer, turn) if options.split_reasoning and grammar is None else None
        self._stops_loops, self._has_hidden_mark = options.stop_loops and grammar is None, False
        self._written, self._num_shown, self._num_reasoned = "", 0, 0

    def advance(self) -> Piece:
        """Take the turn's latest token, and return the text that is now certain. A stop text ends the turn."""
        turn = self.turn
        is_looping = self._stops_loops and not turn.is_done and _is_looping(turn.answer)
        turn.is_done |= is_looping
        self._decode()
        text, reasoning = (
            self._splitter.split(self._written, is_whole=turn.is_done) if self._splitter else Piece(self._written)
        )
        if self._guide is not None:
            self._guide.follow(text)
            turn.is_focused = self._guide.is_focused
        unshown = text[self._num_shown :]
        stops = [unshown.index(own) for own in self._stop_texts if own in unshown]
        if stops or turn.is_done:
            turn.is_done, end = True, min(stops, default=len(unshown))
            text, grammar = text[: self._num_shown + end], turn.sampling.grammar
            has_stopped = stops or turn.answer[-1] in turn.sampling.stop or (grammar and grammar.is_complete)
            reason: FinishReason = "stop" if has_stopped else "loop" if is_looping else "length"
            num_read = turn.context.num_tokens + len(turn.token_ids)
            self.answer = self._ground(Answer(text, self.sources, reason, tuple(turn.answer), (), reasoning, num_read))
        else:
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


def _is_looping(token_ids: list[int]) -> bool:
    """Whether they end with the same run of tokens three times over, or more often if it is short."""
    for period in range(1, min(len(token_ids) // _LOOP_REPEATS, _LONGEST_LOOP) + 1):
        length = max(_LOOP_REPEATS * period, _SHORTEST_LOOP)
        if (
            token_ids[-1] == token_ids[-1 - period]
            and len(token_ids) >= length
            and token_ids[period - length :] == token_ids[-length:-period]
        ):
            return True
    return False


def answer_text(engine: Engine, turn: Sequence[int], token_ids: list[int]) -> str:
    """A finished answer without its reasoning."""
    splitter, backend, written = Splitter(engine.tokenizer, turn), engine.tokenizer.backend_tokenizer, ""
    for mark, group in groupby(token_ids, splitter.hidden_marks.get):
        written += mark or backend.decode([token for token in group if token not in engine.stop_ids])
    return splitter.split(written, is_whole=True).text


def write(engine: Engine, writers: Sequence[AnswerWriter]) -> Iterator[Piece]:
    """Decode them side by side, and yield their text as it comes."""
    for step in run(engine.batch(), [writer.turn for writer in writers]):
        yield from [writers[index].advance() for index in step]


class AnswerStream(Iterator[str]):
    """Yields an answer's text piece by piece. The model runs only as far as it is read."""

    def __init__(
        self, engine: Engine, writer: AnswerWriter | Answer, on_end: Callable[[Answer], None] = lambda answer: None
    ) -> None:
        """Where the question was declined, there is no writer, but the answer that says so."""
        self.sources, self._on_end = writer.sources, on_end
        self.answer = writer if isinstance(writer, Answer) else None
        """The whole answer, once the stream has ended. Where nothing matched, it is there at once."""
        self._writer = None if isinstance(writer, Answer) else writer
        self._pieces = iter([Piece(writer.text)]) if isinstance(writer, Answer) else write(engine, [writer])

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if piece.text)

    def pieces(self) -> Iterator[Piece]:
        """The rest of the stream, with the reasoning too."""
        yield from filter(any, self._pieces)
        if self.answer is None and self._writer is not None:
            self.answer = self._writer.answer
            if self.answer is not None:
                self._on_end(self.answer)
