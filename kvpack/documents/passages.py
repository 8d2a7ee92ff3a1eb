"""What a search finds and an answer cites: a part of a document, and passages in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvpack.documents.tables import Tables
from kvpack.format.document import LONGEST_HEADING, Outline, page_at
from kvpack.format.header import Header, SourceInfo

# In bytes of UTF-8, which follow tokens more closely than characters do, whatever the script.
PASSAGE_BYTES = 600
_LONGEST_ROW = 2000  # A passage ends in the middle of a table's row only at this many bytes.

_SENTENCE = re.compile(r"""(?s).{1,200}?(?:[.!?؟।]["'”’)]?\s+|[。！？]\s*|\n\s*|\Z)|.{1,200}\s+|.{1,200}""")
_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n\s*\Z")


@dataclass(frozen=True)
class Passage:
    """A few sentences or rows, exactly as the document has them. Rows come below their table's header."""

    text: str
    page: int | None
    heading: str | None


@dataclass(frozen=True)
class Source:
    """A part that a search found, or that the model read for an answer."""

    name: str | None
    part: int
    num_parts: int = 1
    """How many parts its pack has."""
    pages: tuple[int, ...] = ()
    """The pages that the part covers, counted from 1, where the document has pages."""
    fields: dict[str, Any] = field(default_factory=dict, hash=False)
    path: Path | None = field(default=None, compare=False)
    """The pack's file."""
    score: float | None = None
    """How well it matches, where there was a search. Scores of different searches do not compare."""
    passages: tuple[Passage, ...] = ()
    """The passages that match best, the best first."""
    is_pending: bool = False
    """Whether a build has yet to fit it. Until then it is read from its text, which is slower."""


@dataclass(frozen=True)
class Citation:
    """A passage that has the words of an answer. It is where to check the answer, and no proof that it is right."""

    name: str | None
    part: int
    quote: str
    """The sentence that is closest to the answer, exactly as the document has it."""
    passage: Passage
    """The passage around that sentence, with its page and heading."""
    path: Path | None = field(default=None, compare=False)
    """The pack's file."""


def source_of_part(header: Header, index: int, path: Path | None) -> Source:
    pages, span = header.source.pages, header.parts[index].span
    first, last = (1, len(pages)) if span is None else (page_at(pages, span[0]), page_at(pages, span[1] - 1))
    covered = tuple(range(first or 1, (last or 0) + 1))
    return Source(
        header.source.name,
        index,
        len(header.parts),
        covered,
        header.fields,
        path,
        is_pending=header.parts[index].is_pending,
    )


def passages_of(
    text: str, span: tuple[int, int] | None, source: SourceInfo, outline: Outline | None = None
) -> Iterator[tuple[Passage, str]]:
    """Each passage of a part, with the title and headings that it stands under. A new page or heading ends one.

    A caller that goes through many parts gives the source's outline.
    """
    start, end = span or (0, len(text))
    first, size, shift = len(text) - (end - start), 0, end - len(text)  # shift leads from the text to the document.
    title = (source.title or Path(source.name or "").stem)[:LONGEST_HEADING]
    outline, tables = outline or Outline(source.headings), Tables(text)
    for match in _SENTENCE.finditer(text, first):
        size, place = size + len(match[0].encode()), match.end() + shift
        is_full = size >= (PASSAGE_BYTES / 2 if _PARAGRAPH_END.search(match[0]) else PASSAGE_BYTES)
        is_border = outline.starts_at(place) or page_at(source.pages, place) != page_at(source.pages, place - 1)
        if place == end or is_border or (is_full and (size >= _LONGEST_ROW or tables.is_clean_cut(match.end()))):
            trail = [heading.text for heading in outline.at(first + shift)]
            words = text[first : match.end()].strip()
            # A heading alone makes a poor quote, and is found through the passages under it.
            is_bare = trail[-1:] == [words.strip("#=- \n")] and place < end
            following = outline.at(place) if is_bare else []
            if words and not any(heading.text == trail[-1] for heading in following):
                header = header if len(header := tables.header_for(first)) <= _LONGEST_ROW else ""
                passage = Passage(header + words, page_at(source.pages, first + shift), trail[-1] if trail else None)
                yield passage, " ".join(dict.fromkeys([title, *trail]))
            first, size = match.end(), 0


def locate(passage: Passage, text: str, start: int = 0) -> tuple[int, int] | None:
    """Where a passage stands in its part's text, without a table's header."""
    own = Tables(passage.text).without_header()
    return (found, found + len(own)) if (found := text.find(own, start)) >= 0 else None
