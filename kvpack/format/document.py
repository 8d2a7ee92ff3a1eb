"""A document with the pages and headings that an answer can cite, and how its text is read back from a pack."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs
from safetensors import SafetensorError

from kvpack.errors import DocumentError, PackError
from kvpack.format.files import PackFile, open_pack, read_header
from kvpack.format.header import Header, Heading, SourceInfo, damaged

MAX_CHARACTERS = 10_000_000
LONGEST_HEADING = 200  # The most characters of a heading that a reader keeps.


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
    """The document with the addition at its end, after a blank line unless there is white space between them."""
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
    """A document's headings as a tree, which tells the sections that a character is in."""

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


def source_of(document: Document, *, keep_text: bool = True) -> SourceInfo:
    """What a pack records of its document. A pack without text has no title or headings either."""
    return SourceInfo(
        name=document.name,
        sha256=digest(document.text),
        has_text=keep_text,
        title=document.title if keep_text else None,
        pages=document.pages,
        headings=document.headings if keep_text else (),
    )


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def read_texts(path: Path) -> tuple[Header, list[str]]:
    """A pack's header and each part's text. This reads no slots."""
    file = open_pack(path)
    return file.header, texts_in(file)


def texts_in(file: PackFile) -> list[str]:
    """Each part's text, checked against the header."""
    path, header, tensors, root = file
    if not header.source.has_text:
        raise PackError(f"{path} holds no text. To have it, rebuild it from its document without --no-text.")
    try:
        texts = [tensors.get_tensor(f"{root}parts.{at}.text").tobytes().decode() for at in range(len(header.parts))]
    except (SafetensorError, OSError, TypeError, UnicodeDecodeError) as error:
        raise damaged(path, f"its text cannot be read ({error})") from error
    whole = document_of(header, texts).text
    if digest(whole) != header.source.sha256:
        raise damaged(path, "its text does not match its checksum")
    spans = [part.span or (0, len(whole)) for part in header.parts]
    starts = (0, *header.source.pages, *(heading.start for heading in header.source.headings))
    has_spans = all(text.endswith(whole[slice(*span)]) for text, span in zip(texts, spans, strict=True))
    if not (has_spans and max(starts) <= spans[-1][1] == len(whole)):
        raise damaged(path, "its parts, pages or headings do not match its text")
    return texts


def document_of(header: Header, texts: Sequence[str]) -> Document:
    """Put the parts together again, without the headings and the overlap that each starts with."""
    bodies, done = [], 0
    for info, text in zip(header.parts, texts, strict=True):
        end = len(text) if info.span is None else info.span[1]
        bodies.append(text[len(text) - (end - done) :])
        done = end
    source = header.source
    return Document("".join(bodies), source.name, source.title, source.pages, source.headings, header.fields)


def is_held_by(path: Path, text: str) -> bool:
    """Whether text starts with the whole text of the pack at path, so that replacing that pack loses nothing."""
    try:
        header = read_header(path)
        if header.conversation is not None:
            return False
        return header.source.sha256 == digest(text) or text.startswith(document_of(*read_texts(path)).text)
    except PackError:
        return False
