"""A finished answer."""

from dataclasses import dataclass, field
from typing import Literal

from kvpack.documents.passages import Citation, Source

FinishReason = Literal["stop", "length", "no_match", "loop"]


@dataclass(frozen=True)
class Answer:
    text: str
    sources: tuple[Source, ...]
    """The parts that the model read, the best match first."""
    finish_reason: FinishReason
    """"length" means that the answer was cut off, by max_new_tokens or at the model's last position.

    "loop" means that it kept repeating itself, and was stopped.
    """
    token_ids: tuple[int, ...]
    citations: tuple[Citation, ...] = field(default=(), compare=False)
    """The passages that have the answer's words, the closest first."""
    reasoning: str = ""
    """What a thinking model wrote before its answer."""
    num_prompt_tokens: int = field(default=0, compare=False)
    """The positions before the answer: those of the longest part that was read, and of the conversation."""
    unsupported: tuple[str, ...] = field(default=(), compare=False)
    """Its figures, codes and names that are not in what was read. Such an answer has no citations."""
    is_open: bool = field(default=False, compare=False)
    """Whether the passages that were found seem to leave the question open."""
    nearest: tuple[Source, ...] = field(default=(), compare=False)
    """For a question that was declined, the parts that came closest, with their passages."""
    explanation: tuple[str, ...] = field(default=(), compare=False)
    """What was searched, found, read and focused on, a sentence each."""


NO_MATCH = Answer("Nothing in the documents matched the question.", (), "no_match", ())
