"""The ways to search: kvpack's two, or a user's own."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from kvpack.errors import OptionError

WORDS, HYBRID = "words", "hybrid"


@dataclass(frozen=True)
class Match:
    """What a retriever found."""

    name: str
    """The document's name, as a Source has it, or the path of its pack."""
    text: str | None = None
    """The words that matched, if the retriever knows them. They choose the part, and the passage to focus on."""


@runtime_checkable
class Retriever(Protocol):
    def retrieve(self, query: str, count: int) -> Iterable[Match]:
        """Up to count matches, the best first. None at all if the documents do not hold the answer."""


def chosen_retriever(retriever: str | Retriever | None) -> str | Retriever:
    """The retriever that the call or the environment names, checked."""
    chosen = (os.environ.get("KVPACK_RETRIEVER") or HYBRID) if retriever is None else retriever
    if not (chosen in (WORDS, HYBRID) or isinstance(chosen, Retriever)):
        raise OptionError(
            f'A retriever is "{HYBRID}", "{WORDS}", or in Python an object with a method retrieve(query, count); '
            f"got {chosen!r:.80}."
        )
    return chosen
