"""Cut a long document into parts of similar length, at its most natural breaks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from operator import attrgetter
from pathlib import PurePath
from typing import Protocol

from kvpack.documents.passages import Tables
from kvpack.format.document import Document, Outline

DEFAULT_PART_TOKENS = 1024  # With 135M, 512 doubles the parts for no better answers, and 2,048 is worse.
# Parts aim at this share of their room, which leaves a choice of breaks on either side.
_FILL = 0.85
_MOST_OVERLAP_TOKENS = 64
_SMALLEST_SHARE = 1 / 8  # New text of less than this share of a part is cut together with its neighbour.

# What a cut costs at each kind of break. Missing the balanced length by a tenth costs 0.1.
_HEADING_COST = 0.02  # A cut costs this much more for each level that its heading lies deeper.
_BREAKS = (
    (0.3, re.compile(r"\n[^\S\n]*\n\s*")),  # A paragraph
    (0.55, re.compile(r"""[.!?؟।]["'”’)]?\s+|[。！？]\s*""")),  # A sentence
    (0.6, re.compile(r"\n\s*")),  # A line
    (1.2, re.compile(r"\s+|[，；、]")),  # A word
)
_ANYWHERE_COST = 3.0
_WORD_COST = _BREAKS[-1][0]
_SPACE = re.compile(r"\s*")

Span = tuple[int, int]
PartText = tuple[str, Span]
"""A part's text, and the span of the document that this text ends with."""


class TokenCounter(Protocol):
    """What splitting needs of a Prompt: a text's tokens, and a document's tokens with the place where each ends."""

    def text(self, text: str, /) -> Sized: ...

    def document(self, text: str, /) -> tuple[Sized, Sequence[int]]: ...


class DocumentSplitter:
    """Cuts one document into parts of at most `limit` tokens. ends has the character at which each of its tokens ends.

    A part opens with the title and the headings above it. Unless it starts at a heading, it then repeats the end of the
    part before, so that a fact across the cut is whole in one part. A part that starts among a table's rows repeats the
    table's header instead.
    """

    def __init__(self, document: Document, counter: TokenCounter, ends: Sequence[int], limit: int) -> None:
        self._document, self._counter, self._ends, self._limit = document, counter, ends, limit
        self._text, self._outline, self._tables = document.text, Outline(document.headings), Tables(document.text)

    def split(self, after: Span = (0, 0), until: int | None = None) -> Iterator[PartText]:
        """after is the span of the last part that exists already, and until is where the new parts end."""
        text, limit, (earlier, done) = self._text, self._limit, after
        until = len(text) if until is None else until
        while done < until:
            start = self._start_of_overlap(earlier, done)
            opening = self._opening(start, done)
            room = limit - len(self._counter.text(opening + text[start:done]))
            # A part can take a few more tokens on its own than within the document. Then it is cut shorter, and as a
            # last resort it loses its opening and overlap.
            while True:
                end = self._cut(done, until, max(room, 1))
                excess = len(self._counter.document(opening + text[start:end])[0]) - limit
                if excess <= 0 or (room <= 1 and not opening and start == done):
                    break
                if room > excess:
                    room -= excess
                else:
                    opening, start, room = "", done, limit // 2 if opening or start < done else 1
            yield opening + text[start:end], (start, end)
            earlier, done = done, end

    def split_around(self, earlier: Sequence[PartText]) -> Iterator[PartText]:
        """Split, but keep the earlier parts that the document still has, so that an edit moves only nearby cuts."""
        kept, done = list[tuple[int, Span, str]](), 0
        for cut, (start, end), text in sorted(self._unchanged(earlier), key=lambda found: found[1][1]):
            if cut >= done and not self._is_too_little(done, cut):
                kept.append((cut, (start, end), text))
                done = end
        if kept and self._is_too_little(done, len(self._text)):
            kept.pop()
        last = (0, 0)
        for cut, span, text in kept:
            yield from self.split(last, cut)
            yield text, span
            last = span
        yield from self.split(last)

    def _unchanged(self, earlier: Sequence[PartText]) -> Iterator[tuple[int, Span, str]]:
        """The earlier parts that would read the same here: where each one's overlap ends, its new span and its text."""
        old_done = done = 0
        for text, (old_start, old_end) in earlier:
            opening, body, overlap = text[: old_start - old_end], text[old_start - old_end :], old_done - old_start
            start, old_done = self._text.find(body, max(done - overlap, 0)), old_end
            start = self._text.find(body) if start < 0 else start  # It may have moved up.
            if start >= 0 and opening == self._opening(start, start + overlap):
                done = start + len(body)
                yield start + overlap, (start, done), text

    def _is_too_little(self, start: int, end: int) -> bool:
        num_tokens = bisect_right(self._ends, end) - bisect_right(self._ends, start)
        return start < end and num_tokens < _SMALLEST_SHARE * self._limit

    def _start_of_overlap(self, earlier: int, cut: int) -> int:
        """The start of the last few sentences between two cuts, or failing that of the last few words."""
        if cut == 0 or self._outline.starts_at(cut):
            return cut
        count = min(_MOST_OVERLAP_TOKENS, self._limit // 5)
        low = max(earlier, self._ends[max(bisect_right(self._ends, cut) - count, 0)])
        costs = {place: cost for place, cost in self._breaks(low, cut).items() if place < cut}
        start = min(costs, key=lambda place: (costs[place] >= _WORD_COST, place), default=min(low, cut))
        is_in_table = self._tables.at(start) or self._tables.at(cut)
        return cut if is_in_table and self._tables.is_clean_cut(cut) else start

    def _opening(self, start: int, cut: int) -> str:
        """The title, headings and table header above a part whose text starts at start, with an overlap up to cut."""
        document, limit, trail = self._document, self._limit, self._outline.at(cut)
        title = document.title or (document.name and PurePath(document.name).stem)
        own = [heading.text for heading in trail if heading.start == cut]
        lines = [line for line in dict.fromkeys([title, *(each.text for each in trail)]) if line and line not in own]
        while lines and len(self._counter.text(" > ".join(lines))) > limit // 6:
            del lines[min(1, len(lines) - 1)]  # The outer headings go first, and the title last.
        header = self._tables.header_for(start)
        has_room = header and len(header) < 20 * limit and len(self._counter.text(header)) <= limit // 2
        return (" > ".join(lines) + "\n\n" if lines else "") + (header if has_room else "")

    def _cut(self, start: int, until: int, room: int) -> int:
        """Where the part that starts here should end. White space goes with the part before it."""
        ends, first = self._ends, bisect_right(self._ends, start)
        if (left := bisect_right(ends, until) - first) <= room:
            return until
        target = min(room, left / max(2, round(left / (_FILL * room))))
        low, high = ends[first + int(0.5 * target)], ends[first + room - 1]
        costs = {ends[first + max(int(target) - 1, 0)]: _ANYWHERE_COST} | self._breaks(low, high)
        costs = {place: cost + _ANYWHERE_COST * (not self._tables.is_clean_cut(place)) for place, cost in costs.items()}
        headings, where = self._document.headings, attrgetter("start")
        near = headings[max(bisect_left(headings, low, key=where) - 1, 0) : bisect_right(headings, high, key=where)]
        costs |= {heading.start: _HEADING_COST * heading.level for heading in near if heading.start >= low}
        for heading in near:  # A heading stays with what follows it. Its line also has marks and line ends.
            for place in costs.keys() & range(heading.start + 1, heading.start + len(heading.text) + heading.level + 4):
                costs[place] += _ANYWHERE_COST
        cut = min(costs, key=lambda place: costs[place] + abs(bisect_right(ends, place) - first - target) / target)
        return min(until, self._past_space(max(cut, self._past_space(start) + 1)))

    def _breaks(self, low: int, high: int) -> dict[int, float]:
        """The places where a part could start, each with the least that a cut there costs."""
        breaks = reversed(_BREAKS)
        return {match.end(): cost for cost, pattern in breaks for match in pattern.finditer(self._text, low, high)}

    def _past_space(self, place: int) -> int:
        match = _SPACE.match(self._text, place)
        return place if match is None else match.end()


@dataclass(frozen=True)
class _ByBytes:
    """A TokenCounter that takes every few bytes for a token."""

    bytes_per_token: int

    def text(self, text: str) -> Sized:
        return range(-(-len(text.encode()) // self.bytes_per_token))

    def document(self, text: str) -> tuple[Sized, Sequence[int]]:
        import numpy as np

        is_first_byte = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
        ends = [*is_first_byte.cumsum()[self.bytes_per_token - 1 : -1 : self.bytes_per_token].tolist(), len(text)]
        return ends, ends


def split_roughly(document: Document, limit: int, bytes_per_token: int) -> list[PartText]:
    """Split a document without a tokenizer."""
    counter = _ByBytes(bytes_per_token)
    ends = counter.document(document.text)[1]
    if len(ends) <= limit:
        return [(document.text, (0, len(document.text)))]
    return list(DocumentSplitter(document, counter, ends, limit).split())
