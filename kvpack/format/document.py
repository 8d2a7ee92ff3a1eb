"""A document as the model will read it, with the places that an answer can cite."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from kvpack.errors import DocumentError

MAX_CHARACTERS = 10_000_000


class Heading(Struct, frozen=True, array_like=True):
    start: int
    """Where the heading starts, in characters of the text."""
    level: int
    text: str


class Document(Struct, frozen=True):
    text: str
    name: str | None = None
    title: str | None = None
    pages: tuple[int, ...] = ()
    """Where each page starts, in characters of the text."""
    headings: tuple[Heading, ...] = ()
    fields: dict[str, Any] = {}
    """The user's own JSON values."""
    notes: tuple[str, ...] = ()
    """What the user should know about how it was read. These are not stored."""


def check_length(num_characters: int, label: str) -> None:
    if num_characters > MAX_CHARACTERS:
        raise DocumentError(f"{label} has more than {MAX_CHARACTERS:,} characters. Split it into smaller files.")


def joined(document: Document, addition: Document) -> Document:
    """A blank line goes between them, unless there is white space already. Where there are pages, they count on."""
    start = len(document.text)
    gap = "" if document.text[-1].isspace() or addition.text[0].isspace() else "\n\n"
    shift = start + len(gap)
    pages = (*document.pages, start, *(shift + page for page in addition.pages[1:])) if document.pages else ()
    headings = (*document.headings, *(structs.replace(each, start=shift + each.start) for each in addition.headings))
    return structs.replace(document, text=document.text + gap + addition.text, pages=pages, headings=headings)


def page_at(pages: Sequence[int], offset: int) -> int | None:
    """The page that this character is on, counted from 1."""
    return bisect_right(pages, offset) or None


def headings_at(headings: Sequence[Heading], offset: int) -> list[Heading]:
    """The headings of the sections that hold this character, the outermost first."""
    trail: list[Heading] = []
    for index in reversed(range(bisect_right(headings, offset, key=lambda heading: heading.start))):
        if not trail or headings[index].level < trail[0].level:
            trail.insert(0, headings[index])
        if trail[0].level <= 1:
            break
    return trail
