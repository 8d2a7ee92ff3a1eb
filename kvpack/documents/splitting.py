"""Cut a long document into balanced parts, at its most natural breaks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from operator import attrgetter
from pathlib import PurePath
from typing import Protocol

from kvpack.documents.tables import Tables
from kvpack.format.document import Document, Outline

# Parts aim at this share of their room, which leaves a choice of breaks on either side.
FILL = 0.85
MOST_OVERLAP_TOKENS = 64
_SMALLEST_SHARE = 1 / 8  # New text of less than this share of a part is cut together with its neighbour.

# What a cut costs at each kind of break. Missing the balanced length by a tenth costs 0.1.
_HEADING_COST = 0.02  # A cut costs this much more for each level that its heading lies deeper.
_BREAKS = (
    (0.3, re.compile(r"\n[^\S\n]*\n\s*")),
    (0.55, re.compile(r"""[.!?؟।]["'”’)]?\s+|[。！？]\s*""")),
    (0.6, re.compile(r"\n\s*")),
    (1.2, re.compile(r"\s+|[，；、]")),
)
_ANYWHERE_COST = 3.0
_WORD_COST = _BREAKS[-1][0]
_SPACE = re.compile(r"\s*")

Span = tuple[int, int]
Piece = tuple[str, Span]
"""A part's text, and the span of the document that it ends with."""


class Tokenising(Protocol):
    """What splitting needs of a prompt: how many tokens a text has, alone and as a document."""

    def text(self, text: str, /) -> Sized: ...

    def document(self, text: str, /) -> tuple[Sized, Sequence[int]]: ...


@dataclass(frozen=True)
class _ByBytes:
    bytes_per_token: int

    def text(self, text: str) -> Sized:
        return range(-(-len(text.encode()) // self.bytes_per_token))

    def document(self, text: str) -> tuple[Sized, Sequence[int]]:
        import numpy as np

        is_first_byte = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
        ends = [*is_first_byte.cumsum()[self.bytes_per_token - 1 : -1 : self.bytes_per_token].tolist(), len(text)]
        return ends, ends


def split_roughly(document: Document, limit: int, bytes_per_token: int) -> list[Piece]:
    """As split does, without a tokenizer."""
    counting = _ByBytes(bytes_per_token)
    ends = counting.document(document.text)[1]
    if len(ends) <= limit:
        return [(document.text, (0, len(document.text)))]
    return list(split(document, counting, ends, limit))


def split(
    document: Document,
    prompt: Tokenising,
    ends: Sequence[int],
    limit: int,
    after: Span = (0, 0),
    until: int | None = None,
) -> Iterator[Piece]:
    """The parts, of at most `limit` tokens each.

    ends says where each token of the whole text ends. A part opens with the title and the headings above it. Unless it
    starts at a heading it then repeats the end of the part before, so that a fact across the cut is whole in one part.
    One that starts among a table's rows repeats their header instead.
    after is the span of the last part that there is already, and until is where the new ones end.
    """
    text, (earlier, done) = document.text, after
    outline, tables = Outline(document.headings), Tables(text)
    until = len(text) if until is None else until
    while done < until:
        start = done if done == 0 or outline.starts_at(done) else _overlap(text, ends, earlier, done, limit)
        if tables.is_clean_cut(done) and (tables.at(start) or tables.at(done)):
            start = done
        context = _opening(document, outline, tables, prompt, limit, start, done)
        room = limit - len(prompt.text(context + text[start:done]))
        # The pieces can take a few more tokens on their own than in the whole.
        while True:
            end = _cut(document, tables, ends, done, until, max(room, 1))
            excess = len(prompt.document(context + text[start:end])[0]) - limit
            if excess <= 0 or (room <= 1 and not context and start == done):
                break
            if room > excess:
                room -= excess
            else:
                context, start, room = "", done, limit // 2 if context or start < done else 1
        yield context + text[start:end], (start, end)
        earlier, done = done, end


def split_around(
    earlier: Sequence[Piece], document: Document, prompt: Tokenising, ends: Sequence[int], limit: int
) -> Iterator[Piece]:
    """As split does, but the earlier parts that the document still has stay, so that an edit moves only nearby cuts."""

    def is_too_little(start: int, end: int) -> bool:
        return start < end and bisect_right(ends, end) - bisect_right(ends, start) < _SMALLEST_SHARE * limit

    kept: list[tuple[int, Piece]] = []
    for own, piece in sorted(_found(earlier, document, prompt, limit), key=lambda found: found[1][1][1]):
        done = kept[-1][1][1][1] if kept else 0
        if own >= done and not is_too_little(done, own):
            kept.append((own, piece))
    if kept and is_too_little(kept[-1][1][1][1], len(document.text)):
        kept.pop()
    last = (0, 0)
    for own, piece in kept:
        if last[1] < own:
            yield from split(document, prompt, ends, limit, last, own)
        yield piece
        last = piece[1]
    yield from split(document, prompt, ends, limit, last)


def _found(earlier: Sequence[Piece], document: Document, prompt: Tokenising, limit: int) -> Iterator[tuple[int, Piece]]:
    """Each part that would read the same in this document, with the place where its overlap ends."""
    text, outline, tables = document.text, Outline(document.headings), Tables(document.text)
    old_done = done = 0
    for own, (old_start, old_end) in earlier:
        opening, body, overlap = own[: old_start - old_end], own[old_start - old_end :], old_done - old_start
        start, old_done = text.find(body, max(done - overlap, 0)), old_end
        start = text.find(body) if start < 0 else start  # It may have moved up.
        if start >= 0 and opening == _opening(document, outline, tables, prompt, limit, start, start + overlap):
            done = start + len(body)
            yield start + overlap, (own, (start, done))


def _opening(
    document: Document, outline: Outline, tables: Tables, prompt: Tokenising, limit: int, start: int, cut: int
) -> str:
    """What stands before a part's own text, which begins at `start` and repeats the part before up to `cut`."""
    context, header = _context(document, outline, cut, prompt, limit // 6), tables.header_for(start)
    return (
        context + header if header and len(header) < 20 * limit and len(prompt.text(header)) <= limit // 2 else context
    )


def _cut(document: Document, tables: Tables, ends: Sequence[int], start: int, until: int, room: int) -> int:
    """Where the part that starts here should end. White space goes with the part before it."""
    text, first = document.text, bisect_right(ends, start)
    if (left := bisect_right(ends, until) - first) <= room:
        return until
    target = min(room, left / max(2, round(left / (FILL * room))))
    low, high = ends[first + int(0.5 * target)], ends[first + room - 1]
    costs = {ends[first + max(int(target) - 1, 0)]: _ANYWHERE_COST} | _breaks(text, low, high)
    costs = {place: cost + _ANYWHERE_COST * (not tables.is_clean_cut(place)) for place, cost in costs.items()}
    headings, where = document.headings, attrgetter("start")
    near = headings[max(bisect_left(headings, low, key=where) - 1, 0) : bisect_right(headings, high, key=where)]
    costs |= {heading.start: _HEADING_COST * heading.level for heading in near if heading.start >= low}
    for heading in near:  # A heading stays with what follows it. Its line also has marks and line ends.
        for place in costs.keys() & range(heading.start + 1, heading.start + len(heading.text) + heading.level + 4):
            costs[place] += _ANYWHERE_COST
    cut = min(costs, key=lambda place: costs[place] + abs(bisect_right(ends, place) - first - target) / target)
    return min(until, _past_space(text, max(cut, _past_space(text, start) + 1)))


def _overlap(text: str, ends: Sequence[int], earlier: int, cut: int, limit: int) -> int:
    """The start of the last few sentences before a cut, or failing that of the last few words."""
    count = min(MOST_OVERLAP_TOKENS, limit // 5)
    low = max(earlier, ends[max(bisect_right(ends, cut) - count, 0)])
    costs = {place: cost for place, cost in _breaks(text, low, cut).items() if place < cut}
    return min(costs, key=lambda place: (costs[place] >= _WORD_COST, place), default=min(low, cut))


def _breaks(text: str, low: int, high: int) -> dict[int, float]:
    """Where a new piece could start, with the least that a cut there costs."""
    return {match.end(): cost for cost, pattern in reversed(_BREAKS) for match in pattern.finditer(text, low, high)}


def _past_space(text: str, place: int) -> int:
    match = _SPACE.match(text, place)
    return place if match is None else match.end()


def _context(document: Document, outline: Outline, place: int, prompt: Tokenising, most_tokens: int) -> str:
    """The title and the headings that the part does not have itself, without the outer ones if they are too long."""
    trail = outline.at(place)
    title = document.title or (document.name and PurePath(document.name).stem)
    own = [heading.text for heading in trail if heading.start == place]
    lines = [line for line in dict.fromkeys([title, *(heading.text for heading in trail)]) if line and line not in own]
    while lines and len(prompt.text(" > ".join(lines))) > most_tokens:
        del lines[min(1, len(lines) - 1)]
    return " > ".join(lines) + "\n\n" if lines else ""
