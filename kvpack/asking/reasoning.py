"""Tell a thinking model's reasoning from its answer."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_PAIRS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# gpt-oss writes messages on channels, of which one is the answer.
_CHANNEL_MARKS = ("<|channel|>", "<|message|>", "<|start|>")
_MESSAGE = re.compile(
    r"(?s)<\|channel\|>(\w*)(?:(?!<\|message\|>).)*<\|message\|>(.*?)(?=<\|start\|>|<\|channel\|>|\Z)"
)
_MARK_TOKENS = {*_PAIRS, *_PAIRS.values(), "<|channel>", *_CHANNEL_MARKS}


class Piece(NamedTuple):
    """Some of an answer's text, and some of the reasoning before it. Either may be empty."""

    text: str
    reasoning: str = ""


class Splitter:
    def __init__(self, tokenizer: Any, turn: Sequence[int]) -> None:
        """turn is what the model read last. Some templates open the thought there."""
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
        self._opened = next((mark for mark in _PAIRS if end.endswith(mark)), "")

    def split(self, written: str, *, is_whole: bool) -> Piece:
        """Until it is whole, an end that may become a mark is held back. So each result starts with the last one."""
        if self._has_channels and written.startswith("<|channel|>"):
            messages = _MESSAGE.findall(written)
            text, reasoning = (
                "\n".join(own for name, own in messages if (name == "final") == is_final) for is_final in (True, False)
            )
            return Piece(text, reasoning)
        start = self._opened + written.lstrip()
        for opening, closing in _PAIRS.items():
            if start.startswith(opening):
                thought, is_closed, text = start.removeprefix(opening).partition(closing)
                if not (is_closed or is_whole):
                    held = next((at for at in range(len(closing), 0, -1) if thought.endswith(closing[:at])), 0)
                    thought = thought[: len(thought) - held]
                return Piece(text.lstrip(), thought.strip())
            if opening.startswith(start) and not is_whole:
                return Piece("")
        return Piece(written)
