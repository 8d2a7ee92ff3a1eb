"""Answers as they are written."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

import torch
from tokenizers.decoders import DecodeStream

from kvpack.asking.answers import NO_MATCH, Answer
from kvpack.asking.options import Options
from kvpack.documents.passages import Citation, Source
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.decoding import Turn, run
from kvpack.engines.transformers.engine import Engine
from kvpack.engines.transformers.sampling import Sampling


def text_of(tokenizer: Any, token_ids: list[int], stop: Collection[int]) -> str:
    written = token_ids[:-1] if token_ids[-1] in stop else token_ids
    return tokenizer.backend_tokenizer.decode(written, skip_special_tokens=True)


class AnswerWriter:
    """One turn for the engine to decode, and the text of its answer so far."""

    def __init__(
        self,
        engine: Engine,
        context: Context,
        turn: Sequence[int],
        options: Options,
        sources: tuple[Source, ...],
        cite: Callable[[str], tuple[Citation, ...]],
    ) -> None:
        # Each has a generator of its own, so that its answer does not depend on the others in the batch.
        generator = None if options.seed is None else torch.Generator().manual_seed(options.seed)
        sampling = Sampling(engine.stop_ids, options.max_new_tokens, options.temperature, options.top_p, generator)
        self.turn, self.sources, self._cite = Turn(context, turn, sampling), sources, cite
        self.answer: Answer | None = None
        self._tokenizer, self._stop_texts = engine.tokenizer, options.stop_texts
        self._decoder = DecodeStream(skip_special_tokens=True)  # It holds back the first bytes of a character.
        self._text, self._num_shown = "", 0

    def advance(self) -> str:
        """Take the turn's latest token, and return the text that is now certain. A stop text ends the turn."""
        turn, token = self.turn, self.turn.answer[-1]
        if turn.is_done:
            self._text = text_of(self._tokenizer, turn.answer, turn.sampling.stop)
        else:
            self._text += self._decoder.step(self._tokenizer.backend_tokenizer, token) or ""
        unshown = self._text[self._num_shown :]
        stops = [unshown.index(text) for text in self._stop_texts if text in unshown]
        if stops or turn.is_done:
            turn.is_done, end = True, min(stops, default=len(unshown))
            reason: Literal["stop", "length"] = "stop" if stops or token in turn.sampling.stop else "length"
            text = self._text[: self._num_shown + end]
            self.answer = Answer(text, self.sources, reason, tuple(turn.answer), self._cite(text))
        else:
            ends = range(len(unshown))
            end = next((at for at in ends if any(t.startswith(unshown[at:]) for t in self._stop_texts)), len(unshown))
        self._num_shown += end
        return unshown[:end]


def write(engine: Engine, writers: Sequence[AnswerWriter]) -> Iterator[str]:
    """Decode them side by side, and yield their text as it comes."""
    for step in run(engine.model, [writer.turn for writer in writers]):
        yield from [writers[index].advance() for index in step]


class AnswerStream(Iterator[str]):
    """Yields an answer's text piece by piece. The model runs only as far as it is read."""

    def __init__(
        self, engine: Engine, writer: AnswerWriter | None, on_end: Callable[[Answer], None] = lambda answer: None
    ) -> None:
        """writer is None where no part matched the question."""
        self.sources = () if writer is None else writer.sources
        self.answer: Answer | None = NO_MATCH if writer is None else None
        """The whole answer, once the stream has ended. Where nothing matched, it is there at once."""
        self._writer, self._on_end = writer, on_end
        self._pieces = iter([NO_MATCH.text]) if writer is None else write(engine, [writer])

    def __next__(self) -> str:
        if (piece := next(filter(None, self._pieces), None)) is not None:
            return piece
        if self.answer is None and self._writer is not None:
            self.answer = self._writer.answer
            if self.answer is not None:
                self._on_end(self.answer)
        raise StopIteration
