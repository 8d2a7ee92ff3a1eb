"""Answers, whole or as they are written."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers.decoders import DecodeStream

from kvpack.library.passages import Source


@dataclass(frozen=True)
class Answer:
    text: str
    sources: tuple[Source, ...]
    """The parts that the model read, the best match first."""
    finish_reason: Literal["stop", "length", "no_match"]
    """"length" means that the answer was cut off, by max_new_tokens or at the model's last position."""
    token_ids: tuple[int, ...]


NO_MATCH = Answer("Nothing in the documents matched the question.", (), "no_match", ())


def make_answer(tokenizer: Any, token_ids: list[int], stop: set[int], sources: tuple[Source, ...]) -> Answer:
    has_stopped = token_ids[-1] in stop
    text = tokenizer.backend_tokenizer.decode(token_ids[:-1] if has_stopped else token_ids, skip_special_tokens=True)
    return Answer(text, sources, "stop" if has_stopped else "length", tuple(token_ids))


class AnswerStream(Iterator[str]):
    """Yields an answer's text piece by piece. The model runs only as far as it is read."""

    def __init__(self, tokenizer: Any, tokens: Iterator[int], stop: set[int], sources: tuple[Source, ...]) -> None:
        self.sources = sources
        self.answer: Answer | None = None
        """The whole answer, once the stream has ended."""
        self._pieces = self._decode(tokenizer, tokens, stop, sources)

    def __next__(self) -> str:
        return next(self._pieces)

    def _decode(
        self, tokenizer: Any, tokens: Iterator[int], stop: set[int], sources: tuple[Source, ...]
    ) -> Iterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)  # It holds back the first bytes of an unfinished character.
        token_ids, length = [], 0
        for token in tokens:
            token_ids.append(token)
            if token not in stop and (piece := decoder.step(tokenizer.backend_tokenizer, token)):
                length += len(piece)
                yield piece
        self.answer = make_answer(tokenizer, token_ids, stop, sources) if sources else NO_MATCH
        if rest := self.answer.text[length:]:
            yield rest
