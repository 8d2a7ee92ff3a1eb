"""What a search finds and an answer cites: a part of a document, and passages in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kvpack.documents.tables import Tables, without_rules
from kvpack.format.document import LONGEST_HEADING, Outline, page_at
from kvpack.format.header import Header, SourceInfo

# In bytes of UTF-8, which follow tokens more closely than characters do, whatever the script.
PASSAGE_BYTES = 600
_LONGEST_ROW = 2000  # A passage ends in the middle of a table's row only at this many bytes.
# Figures and bars take far more tokens than their bytes suggest, and the search models read only 256 tokens.
_TABLE_TOKENS = 215
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905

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
    other_versions: tuple[str, ...] = ()
    """The names of the other versions of its document, which the search passed over."""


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


class Placed(NamedTuple):
    passage: Passage
    context: str
    """The document's name and title, and the headings, in one line."""
    headings: tuple[str, ...]
    """Those that it stands under, and the numbered line that it stands under in plain text."""


def passages_of(
    text: str, span: tuple[int, int] | None, source: SourceInfo, outline: Outline | None = None
) -> Iterator[tuple[Passage, str]]:
    """Each passage of a part, with the name, title and headings that it stands under."""
    return ((each.passage, each.context) for each in placed_passages(text, span, source, outline))


def placed_passages(
    text: str, span: tuple[int, int] | None, source: SourceInfo, outline: Outline | None = None
) -> Iterator[Placed]:
    """A new page, heading or clause ends a passage. A caller that goes through many parts gives the outline."""
    start, end = span or (0, len(text))
    first, size, shift = len(text) - (end - start), 0, end - len(text)  # shift leads from the text to the document.
    title, numbered = _title(source), list[str]()
    outline, tables = outline or Outline(source.headings), Tables(text)
    for match in _SENTENCE.finditer(text, first):
        size, place = size + len(match[0].encode()), match.end() + shift
        is_full = size >= (PASSAGE_BYTES / 2 if _PARAGRAPH_END.search(match[0]) else PASSAGE_BYTES)
        if match[0].endswith("\n") and tables.at(match.end()):
            rows = text[first : text.find("\n", match.end()) + 1 or None][: 2 * _LONGEST_ROW]  # With the next one.
            is_full = is_full or _estimate_tokens(without_rules(rows)) > _TABLE_TOKENS
        is_border = outline.starts_at(place) or page_at(source.pages, place) != page_at(source.pages, place - 1)
        is_border = is_border or _ends_clause(text, first, match.end())
        if place == end or is_border or (is_full and (size >= _LONGEST_ROW or tables.is_clean_cut(match.end()))):
            trail = [heading.text for heading in outline.at(first + shift)]
            words = text[first : match.end()].strip()
            if own := _PLAIN_HEADING.match(text, first):
                numbered = [own[0]]
            elif outline.starts_at(first + shift):
                numbered = []
            # A heading alone makes a poor quote, and is found through the passages under it.
            is_bare = trail[-1:] == [words.strip("#=- \n")] and place < end
            following = outline.at(place) if is_bare else []
            if words and not any(heading.text == trail[-1] for heading in following):
                header = header if len(header := tables.header_for(first)) <= _LONGEST_ROW else ""
                passage = Passage(header + words, page_at(source.pages, first + shift), trail[-1] if trail else None)
                yield Placed(passage, " ".join(dict.fromkeys([title, *trail, *numbered])), (*trail, *numbered))
            first, size = match.end(), 0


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


def _title(source: SourceInfo) -> str:
    """The title, after those of the folders' and the file's names that say more than it does."""
    path, title = PurePosixPath(source.name or ""), (source.title or "")[:LONGEST_HEADING]
    known = set(re.findall(r"[^\W_]+", title.lower()))
    names = [re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name) for name in (*path.parent.parts[-3:], path.stem)]
    names = [name for name in names if not known.issuperset(re.findall(r"[^\W_]+", name.lower()))]
    if date := re.search(r"(?<!\d)(?:19|20)\d\d[-_](0[1-9]|1[0-2])(?!\d)", source.name or ""):
        names += [month for month in [MONTHS[int(date[1]) - 1]] if month.lower() not in known]
    return f"{' '.join(names)[-LONGEST_HEADING:]} {title}".strip()


def locate(passage: Passage, text: str, start: int = 0) -> tuple[int, int] | None:
    """Where a passage stands in its part's text, without a table's header."""
    own = Tables(passage.text).without_header()
    return (found, found + len(own)) if (found := text.find(own, start)) >= 0 else None
