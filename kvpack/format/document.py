"""A document as the model will read it, with the places that an answer can cite."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from kvpack.errors import DocumentError

MAX_CHARACTERS = 10_000_000
LONGEST_HEADING = 200  # The most characters of a heading that a reader keeps.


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


def title_among(headings: Sequence[Heading]) -> str | None:
    """The first heading, if it is the only one of the top level."""
    top = [heading for heading in headings if heading.level == 1]
    return top[0].text if len(top) == 1 and top[0] == headings[0] else None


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


class Outline:
    """Headings, each with the one that it stands under."""

    def __init__(self, headings: Sequence[Heading]) -> None:
        self._headings, self._parents = headings, list[int]()
        for index, heading in enumerate(headings):
            parent = index - 1
            while parent >= 0 and headings[parent].level >= heading.level:
                parent = self._parents[parent]
            self._parents.append(parent if heading.level > 1 else -1)

    def at(self, offset: int) -> list[Heading]:
        """The headings of the sections that hold this character, the outermost first."""
        trail, index = list[Heading](), self._count_until(offset) - 1
        while index >= 0:
            trail.insert(0, self._headings[index])
            index = self._parents[index]
        return trail

    def starts_at(self, offset: int) -> bool:
        return self._count_until(offset) > self._count_until(offset - 1)

    def _count_until(self, offset: int) -> int:
        return bisect_right(self._headings, offset, key=lambda heading: heading.start)
