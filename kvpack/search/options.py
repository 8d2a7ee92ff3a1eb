"""What a user can choose about a search: the retriever, and a filter on the documents' paths and fields."""

import json
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from kvpack.documents.selection import matches
from kvpack.errors import OptionError, some_of

WORDS, HYBRID = "words", "hybrid"
PATH = "path"
MAX_CONDITIONS = 64
# Each pattern is tried on every document. Compiling one takes time with its length, and up to 3 ms for each range.
MAX_PATTERNS, MAX_PATTERN_CHARACTERS, MAX_RANGES = 16, 1000, 32

Where = Mapping[str, Any]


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


class ListedDocument(NamedTuple):
    """One document of a library or a composition, with all that a filter or a retriever can name it by."""

    key: Hashable
    name: str | None
    title: str | None
    path: Path | None
    """The pack's file."""
    fields: Mapping[str, Any]
    num_parts: int

    def is_called(self, name: str) -> bool:
        return name == self.name or (self.path is not None and os.path.abspath(name) == os.path.abspath(self.path))  # noqa: PTH100


def check_where(where: object) -> None:
    values = [value for each in where.values() for value in _as_list(each)] if isinstance(where, Mapping) else []
    if not (
        isinstance(where, Mapping)
        and all(isinstance(name, str) for name in where)
        and all(isinstance(value, str | int | float) for value in values)
    ):
        raise OptionError(
            f'where has a value, or a list of values, for each field: {{"team": "hr"}}; got {where!r:.80}.'
        )
    if len(values) > MAX_CONDITIONS:
        raise OptionError(f"where has up to {MAX_CONDITIONS} values; got {len(values):,}. Give fewer.")
    patterns = _texts(where.get(PATH, ()))
    if (
        len(patterns) > MAX_PATTERNS
        or sum(map(len, patterns)) > MAX_PATTERN_CHARACTERS
        or sum(pattern.partition("[")[2].count("-") for pattern in patterns) > MAX_RANGES
    ):
        raise OptionError(
            f"where takes up to {MAX_PATTERNS} patterns for the path, with {MAX_PATTERN_CHARACTERS:,} characters and "
            f"{MAX_RANGES} ranges such as [0-9] in all. Give fewer or shorter ones, such as a folder's name."
        )


def select(documents: Sequence[ListedDocument], where: Where) -> list[ListedDocument]:
    """The documents that have, in each of the fields, one of its values."""
    known = {PATH, *(name for document in documents for name in document.fields)}
    if unknown := where.keys() - known:
        raise OptionError(f"No document has the field {min(unknown)[:80]!r}. Choose from: {some_of(sorted(known))}.")
    wanted = {name: _texts(values) for name, values in where.items()}
    return [each for each in documents if all(_has(each, name, texts) for name, texts in wanted.items())]


def _has(document: ListedDocument, name: str, texts: set[str]) -> bool:
    if name == PATH:
        return matches(document.name or "", list(texts))
    return name in document.fields and not texts.isdisjoint(_texts(document.fields[name]))


def _as_list(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple | set | frozenset) else [value]


def _texts(value: Any) -> set[str]:
    """Values compare as text, since a command line and front matter cannot tell 2024 from "2024"."""
    return {each if isinstance(each, str) else json.dumps(each) for each in _as_list(value)}
