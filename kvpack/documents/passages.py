"""What a search finds and an answer cites: a part of a document, and the passages and tables in it."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kvpack.format.document import Outline, page_at
from kvpack.format.header import Header, SourceInfo

# In bytes of UTF-8, which follow tokens more closely than characters do, whatever the script.
PASSAGE_BYTES = 600
_LONGEST_ROW = 2000  # A passage ends in the middle of a table's row only at this many bytes.
# Figures and bars take far more tokens than their bytes suggest, and the search models read only 256 tokens.
_TABLE_TOKENS = 215

_TOKEN = re.compile(r"\d{1,2}|[A-Za-z]{1,5}|\S")
# Plain text has no outline. Its clauses start with a dotted number, and its headings are short lines with a number.
_CLAUSE = re.compile(r"""\d{1,3}(?:\.\d{1,3})+\.?[ \t]+["'“(]?[A-Z]""")
_PLAIN_HEADING = re.compile(
    r"(?:\d{1,3}\.?|(?i:chapter|section|article|clause|part|schedule|appendix|annex|§) (?:\d{1,3}|[A-Z]{1,5})\b[.:]?)"
    r"(?:[ \t]+[^\sa-z\d|][^\n|]{0,70})?(?<![.,;:\d])(?=\n\n(?!\d+\. )|\n\d+\.\d|\n[A-Z])"
    r"|(?i:chapter|section|article|clause) \d{1,3}(?=\n)"
)
_STEP = re.compile(r"\d{1,3}\. ")
_SENTENCE = re.compile(r"""(?s).{1,200}?(?:[.!?؟।]["'”’)]?\s+|[。！？]\s*|\n\s*|\Z)|.{1,200}\s+|.{1,200}""")
_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n\s*\Z")
_RULE = re.compile(r"(?m)^(?=[ :-]*+\|)(?=[ :|]*+-)[ :|-]++\n")  # The line under a table's header.
_ROWS = re.compile(r"(?:[^\n|]*+\|[^\n]*+\n?)*+")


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
    """How well the part matches, if there was a search. Scores of different searches cannot be compared."""
    passages: tuple[Passage, ...] = ()
    """The passages that match best, the best first."""
    is_pending: bool = False
    """Whether a build has yet to compact the part. Until then the model reads its text, which is slower."""
    other_versions: tuple[str, ...] = ()
    """The names of the other versions of its document, which the search left out."""


@dataclass(frozen=True)
class Citation:
    """A passage that has the words of an answer. It shows where to check the answer, and does not prove it right."""

    name: str | None
    part: int
    quote: str
    """The sentence that is closest to the answer, exactly as the document has it."""
    passage: Passage
    """The passage around that sentence, with its page and heading."""
    path: Path | None = field(default=None, compare=False)
    """The pack's file."""


def source_of_part(header: Header, index: int, path: Path | None) -> Source:
    source, part = header.source, header.parts[index]
    pages, span = source.pages, part.span
    first, last = (1, len(pages)) if span is None else (page_at(pages, span[0]), page_at(pages, span[1] - 1))
    covered = tuple(range(first or 1, (last or 0) + 1))
    return Source(source.name, index, len(header.parts), covered, header.fields, path, is_pending=part.is_pending)


def passages_of(
    text: str, span: tuple[int, int] | None, source: SourceInfo, outline: Outline | None = None
) -> Iterator[tuple[Passage, tuple[str, ...]]]:
    """Each passage of a part's text, with the headings above it. In plain text, a numbered line counts as a heading.

    A caller that goes through many parts of one document passes its outline, so that it is made only once.
    """
    start, end = span or (0, len(text))
    shift = end - len(text)  # From a place in the part's text to the same place in the document.
    outline, tables = outline or Outline(source.headings), Tables(text)

    def is_border(place: int) -> bool:
        place += shift
        return outline.starts_at(place) or page_at(source.pages, place) != page_at(source.pages, place - 1)

    numbered: list[str] = []
    for first, last in _passage_spans(text, start - shift, tables, is_border):
        words, trail = text[first:last].strip(), [heading.text for heading in outline.at(first + shift)]
        if line := _PLAIN_HEADING.match(text, first):
            numbered = [line[0]]
        elif outline.starts_at(first + shift):
            numbered = []
        # A heading alone makes a poor quote. If there are passages under it, it is found through those.
        is_bare = trail[-1:] == [words.strip("#=- \n")] and last < len(text)
        if not words or (is_bare and any(heading.text == trail[-1] for heading in outline.at(last + shift))):
            continue
        if len(header := tables.header_for(first)) <= _LONGEST_ROW:
            words = header + words
        passage = Passage(words, page_at(source.pages, first + shift), trail[-1] if trail else None)
        yield passage, (*trail, *numbered)


def _passage_spans(
    text: str, first: int, tables: "Tables", is_border: Callable[[int], bool]
) -> Iterator[tuple[int, int]]:
    """Gather the sentences from first on into passages. One ends when it is full, at a border, or before a clause."""
    size = 0
    for sentence in _SENTENCE.finditer(text, first):
        size, place = size + len(sentence[0].encode()), sentence.end()
        is_full = size >= (PASSAGE_BYTES / 2 if _PARAGRAPH_END.search(sentence[0]) else PASSAGE_BYTES)
        if sentence[0].endswith("\n") and tables.at(place):
            with_next_row = text[first : text.find("\n", place) + 1 or None][: 2 * _LONGEST_ROW]
            is_full = is_full or _estimate_tokens(without_rules(with_next_row)) > _TABLE_TOKENS
        must_end = place == len(text) or is_border(place) or _ends_clause(text, first, place)
        if must_end or (is_full and (size >= _LONGEST_ROW or tables.is_clean_cut(place))):
            yield first, place
            first, size = place, 0


def _estimate_tokens(rows: str) -> int:
    """The multilingual models take two tokens for a bar."""
    return len(_TOKEN.findall(rows)) + rows.count("|")


def _ends_clause(text: str, first: int, place: int) -> bool:
    """Whether the passage that starts at first ends here, before a clause. A heading stays with its first clause."""
    if text[place - 1] != "\n" or not (_CLAUSE.match(text, place) or _PLAIN_HEADING.match(text, place)):
        return False
    before = text[first:place].strip()
    if _STEP.match(text, place) and _STEP.match(before.rpartition("\n")[2]):  # A list stays whole.
        return False
    return "\n" in before or not (before.startswith("#") or _PLAIN_HEADING.match(text, first))


def locate(passage: Passage, text: str, start: int = 0) -> tuple[int, int] | None:
    """Where a passage stands in its part's text, without a table's header."""
    tables = Tables(passage.text).all
    own = passage.text[tables[0].first_row :] if tables and tables[0].start == 0 else passage.text
    return (found, found + len(own)) if (found := text.find(own, start)) >= 0 else None


def without_rules(text: str) -> str:
    """The text without the lines under its tables' headers, which cost a model tokens and say nothing."""
    return _RULE.sub("", text) if "|" in text else text


class Table(NamedTuple):
    start: int
    first_row: int
    end: int


class Tables:
    """The Markdown tables in a text. Rows that are cut off from their header can be given it again."""

    def __init__(self, text: str) -> None:
        self._text, self.all = text, list[Table]()
        place = 0
        while (rule := _RULE.search(text, place)) and (rows := _ROWS.match(text, place := rule.end())):
            start = text.rfind("\n", 0, max(0, rule.start() - 1)) + 1
            if "|" in text[start : rule.start()]:
                self.all.append(Table(start, rule.end(), place := rows.end()))

    def at(self, place: int) -> Table | None:
        """The table that a cut here would go through."""
        index = bisect_right(self.all, place - 1, key=lambda table: table.start) - 1
        return self.all[index] if index >= 0 and place < self.all[index].end else None

    def is_clean_cut(self, place: int) -> bool:
        """Whether a cut here leaves every row whole, and a header with its first row."""
        return (table := self.at(place)) is None or (place > table.first_row and self._text[place - 1] == "\n")

    def header_for(self, place: int) -> str:
        """The table's header and the rule under it, if a row of a table starts here."""
        table = self.at(place)
        return self._text[table.start : table.first_row] if table and self.is_clean_cut(place) else ""
