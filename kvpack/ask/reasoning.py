"""Turn an answer's tokens into text, and split off the reasoning that a thinking model writes first."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from kvpack.engines.engine import Engine
from kvpack.engines.prompt import FINAL_CHANNEL, THOUGHT_MARKS

_CHANNEL_MARKS = ("<|channel|>", "<|message|>", "<|start|>")
_MESSAGE = re.compile(
    r"(?s)<\|channel\|>(\w*)(?:(?!<\|message\|>).)*<\|message\|>(.*?)(?=<\|start\|>|<\|channel\|>|\Z)"
)
_MARK_TOKENS = {*THOUGHT_MARKS, *THOUGHT_MARKS.values(), "<|channel>", *_CHANNEL_MARKS}


class Piece(NamedTuple):
    """Some of an answer's text, and some of the reasoning before it. Either may be empty."""

    text: str
    reasoning: str = ""


class Splitter:
    """Splits what a model writes into its reasoning and its answer."""

    def __init__(self, tokenizer: Any, turn: Sequence[int]) -> None:
        """turn is what the model read last. It may end by opening a thought, or the channel of the answer."""
        backend = tokenizer.backend_tokenizer
        ids = {mark: own for mark in _MARK_TOKENS if (own := backend.token_to_id(mark)) is not None}
        self._has_channels = all(mark in ids for mark in _CHANNEL_MARKS)
        self.hidden_marks = {
            own: mark
            for mark, own in ids.items()
            if not backend.decode([own]) and (self._has_channels or mark not in _CHANNEL_MARKS)
        }
        """The marks that are special tokens, by their ids. Decoding leaves those out."""
        end = backend.decode(list(turn[-16:]), skip_special_tokens=False).rstrip()
        self._opened = next((mark for mark in (*THOUGHT_MARKS, FINAL_CHANNEL) if end.endswith(mark)), "")

    def split(self, written: str, *, is_whole: bool) -> Piece:
        """Until the text is whole, an ending that may become a mark is held back. So later results only add text."""
        start = self._opened + written.lstrip()
        if self._has_channels and start.startswith("<|channel|>"):
            messages = _MESSAGE.findall(start)
            text, reasoning = (
                "\n".join(own for name, own in messages if (name == "final") == is_final) for is_final in (True, False)
            )
            return Piece(text, reasoning)
        for opening, closing in THOUGHT_MARKS.items():
            if start.startswith(opening):
                thought, is_closed, text = start.removeprefix(opening).partition(closing)
                if not (is_closed or is_whole):
                    held = next((at for at in range(len(closing), 0, -1) if thought.endswith(closing[:at])), 0)
                    thought = thought[: len(thought) - held]
                return Piece(text.lstrip(), thought.strip())
            if opening.startswith(start) and not is_whole:
                return Piece("")
        return Piece(written)


def text_of(tokenizer: Any, token_ids: list[int], stop: Collection[int]) -> str:
    """All that the model wrote, without its stop token."""
    written = token_ids[:-1] if token_ids[-1] in stop else token_ids
    return tokenizer.backend_tokenizer.decode(written, skip_special_tokens=True)


def answer_text(engine: Engine, turn: Sequence[int], token_ids: list[int]) -> str:
    """A finished answer without its reasoning."""
    splitter, backend, written = Splitter(engine.tokenizer, turn), engine.tokenizer.backend_tokenizer, ""
    for mark, group in groupby(token_ids, splitter.hidden_marks.get):
        written += mark or backend.decode([token for token in group if token not in engine.stop_ids])
    return splitter.split(written, is_whole=True).text
