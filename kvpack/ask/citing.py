"""Find the passages that an answer rests on, and mark an answer that rests on none."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvpack.ask.answers import Answer
from kvpack.ask.choosing import Route
from kvpack.ask.focusing import Aim
from kvpack.ask.support import hard_terms, missing_from
from kvpack.documents.passages import Citation, Passage, Source, locate, passages_of
from kvpack.format.header import Header
from kvpack.search.sentences import rank_sentences, split_sentences
from kvpack.search.words import words_of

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


def ground(parts: Sequence[ReadPart], question: str, route: Route, aim: Aim, is_whole: bool, answer: Answer) -> Answer:
    """The answer with its citations and marks. is_whole says whether parts has the text of all that was read."""
    texts = [text for part in parts for text in (part.text, f"{part.source.name} {part.header.source.title}")]
    texts += [part.header.settings.system or "" for part in parts[:1]]
    unsupported = missing_from(texts, hard_terms(answer.text)) if parts and is_whole else []
    return replace(
        answer,
        citations=() if unsupported else cite(parts, question, answer.text),
        unsupported=tuple(unsupported),
        is_open=aim.is_open,
        explanation=(*route.steps, *aim.steps),
    )


def cite(parts: Sequence[ReadPart], question: str, answer: str) -> tuple[Citation, ...]:
    """First the passage that fits the question and the whole answer best, then those for the answer's sentences.

    Where the answer adds figures, codes or names to the question's, each passage has one of those.
    """
    asked, new = set(words_of(question)), missing_from([question], hard_terms(answer))
    citations: dict[Passage, Citation] = {}
    for place in _places(parts, asked, answer):
        citation = _citation(place)
        if citation is not None and not (new and missing_from([citation.passage.text], new) == new):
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
