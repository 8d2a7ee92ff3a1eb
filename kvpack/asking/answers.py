"""A finished answer."""

from dataclasses import dataclass
from typing import Literal

from kvpack.documents.passages import Source


@dataclass(frozen=True)
class Answer:
    text: str
    sources: tuple[Source, ...]
    """The parts that the model read, the best match first."""
    finish_reason: Literal["stop", "length", "no_match"]
    """"length" means that the answer was cut off, by max_new_tokens or at the model's last position."""
    token_ids: tuple[int, ...]


NO_MATCH = Answer("Nothing in the documents matched the question.", (), "no_match", ())
