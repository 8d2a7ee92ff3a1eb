"""Find the passages that an answer rests on, by the words that they share with it and with its question."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvpack.documents.passages import Citation, Passage, Source, locate, passages_of
from kvpack.format.header import Header
from kvpack.retrieval.sentences import rank_sentences, split_sentences
from kvpack.retrieval.words import words_of

MAX_CITATIONS = 3
_MAX_CLAIMS = 12  # Of an answer's sentences, this many are looked up.
# A sentence of the answer rests on one of the document if that has this share of its words.
_LEAST_SUPPORT = 0.5


class ReadPart(NamedTuple):
    """What citing needs of a part that the model read. It holds no slots and no open file."""

    source: Source
    header: Header
    text: str


class _Place(NamedTuple):
    score: float
    part: ReadPart
    start: int
    end: int


def cite(parts: Sequence[ReadPart], question: str, answer: str) -> tuple[Citation, ...]:
    """First the passage that fits the question and the whole answer best, then those for the answer's sentences."""
    asked = set(words_of(question))
    citations: dict[Passage, Citation] = {}
    for place in _places(parts, asked, answer):
        if (citation := _citation(place)) is not None:
            citations.setdefault(citation.passage, citation)
        if len(citations) == MAX_CITATIONS:
            break
    return tuple(citations.values())


def _places(parts: Sequence[ReadPart], asked: set[str], answer: str) -> Iterator[_Place]:
    said = set(words_of(answer))
    # An answer that only repeats the question's words, or says yes or no, rests on what the question matches.
    new = said - asked - {"yes", "no", "not"}
    for place in _ranked(parts, asked | said)[:MAX_CITATIONS]:
        if not new or not new.isdisjoint(_words_at(place)):
            yield place
            break
    for claim in split_sentences(answer)[:_MAX_CLAIMS]:
        own = set(words_of(claim))
        for place in _ranked(parts, own)[:1]:
            shared = own & _words_at(place)
            if shared - asked and len(shared) > 1 and len(shared) >= _LEAST_SUPPORT * len(own):
                yield place


def _ranked(parts: Sequence[ReadPart], words: set[str]) -> list[_Place]:
    places = [
        _Place(score, part, start, end)
        for part in parts
        for start, end, score in rank_sentences(part.text, words)[:MAX_CITATIONS]
    ]
    return sorted(places, key=lambda place: -place.score)


def _words_at(place: _Place) -> set[str]:
    return set(words_of(place.part.text[place.start : place.end]))


def _citation(place: _Place) -> Citation | None:
    """None for a sentence that is in no passage, such as the title that a later part opens with."""
    source, header, text = place.part
    span = header.parts[source.part].span
    end, overlaps = 0 if span is None else len(text) - (span[1] - span[0]), {}
    for passage, _ in passages_of(text, span, header.source):
        start, end = locate(passage, text, end) or (end, end)
        overlaps[passage] = min(end, place.end) - max(start, place.start)
        if end >= place.end:
            break
    if max(overlaps.values(), default=0) <= 0:
        return None
    passage = max(overlaps, key=overlaps.__getitem__)
    return Citation(source.name, source.part, text[place.start : place.end].strip(), passage, source.path)
