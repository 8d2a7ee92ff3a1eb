"""Answers as they are written."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

from tokenizers.decoders import DecodeStream

from kvpack.api.answers import NO_MATCH, Answer
from kvpack.library.passages import Source
from kvpack.runtime.decoding import Turn


def text_of(tokenizer: Any, token_ids: list[int], stop: Collection[int]) -> str:
    written = token_ids[:-1] if token_ids[-1] in stop else token_ids
    return tokenizer.backend_tokenizer.decode(written, skip_special_tokens=True)


class Draft:
    """The text of a turn's answer, while the model writes it."""

    def __init__(self, turn: Turn, tokenizer: Any, stop_texts: Sequence[str], sources: tuple[Source, ...]) -> None:
        self.turn, self.sources = turn, sources
        self.answer: Answer | None = None
        self._tokenizer, self._stop_texts = tokenizer, stop_texts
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
            self.answer = Answer(self._text[: self._num_shown + end], self.sources, reason, tuple(turn.answer))
        else:
            ends = range(len(unshown))
            end = next((at for at in ends if any(t.startswith(unshown[at:]) for t in self._stop_texts)), len(unshown))
        self._num_shown += end
        return unshown[:end]


class AnswerStream(Iterator[str]):
    """Yields an answer's text piece by piece. The model runs only as far as it is read."""

    def __init__(
        self, draft: Draft | None, pieces: Iterator[str], on_end: Callable[[Answer], None] = lambda answer: None
    ) -> None:
        self.sources = () if draft is None else draft.sources
        self.answer: Answer | None = None
        """The whole answer, once the stream has ended."""
        self._draft, self._pieces, self._on_end = draft, pieces, on_end

    def __next__(self) -> str:
        if (piece := next(filter(None, self._pieces), None)) is not None:
            return piece
        if self.answer is None:
            self.answer = NO_MATCH if self._draft is None else self._draft.answer
            if self.answer is not None:
                self._on_end(self.answer)
        raise StopIteration
