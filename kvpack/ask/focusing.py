"""Find the evidence for a question in the parts that it reads, so that attention can be focused there.

The reader is a small extractive model, which marks the span of a passage that answers. Without it, sentences are ranked
by their words. docs/method.md has the reasons.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpack.ask.hits import Hit
from kvpack.ask.order import beside_event
from kvpack.documents.passages import locate
from kvpack.documents.splitting import Span
from kvpack.engines.context import Focus
from kvpack.search import models
from kvpack.search.ranking import LEAST_RELEVANCE
from kvpack.search.wording import Form, event_beside
from kvpack.search.words import (
    GAIN,
    NUM_SENTENCES,
    find_cell,
    highest_score,
    is_english,
    rank_sentences,
    sentence_at,
    sentence_gains,
    split_sentences,
    subject_words,
    words_of,
)

_PASSAGE_GAIN = 1.5  # The gain for a whole list, or for a passage that was found by its meaning in another language.

_LEAST_WEIGHT, _MOST_PASSAGES = 0.3, 2  # The reader gets the best passages of two hits of at least this weight.
_READ_COVERAGE = 0.45  # If a sentence has this share of the question's words, the reader gets only two sentences.
_LEAST_SHARE = 0.05  # A sentence gets a gain only if it has this share of the reader's probability.
# The reader's margin is its logit for the best span, less its logit for "no answer".
_SURE_MARGIN = 5.0  # From this margin on, the reader's span is preferred to a list or a table's cell.
OPEN_MARGIN = -13.0  # Below this, the question is open. Right answers in other words than the question's reach -10.
_OPEN_YES_OR_NO_MARGIN = -5.0  # The limit for a yes-or-no question if the evidence has under half of its words.
_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n|\Z")
_LIST = re.compile(r"(?m)(?:^[ \t]*(?:\d{1,2}[.)]|[-*•]) .*(?:\n[ \t]+\S.*)*\n{0,2}){2,}")


@dataclass
class Evidence:
    """Where an answer is expected to come from."""

    focus: list[list[Focus]]
    """The spans that get more attention, for each part that is read."""
    text: str = ""
    """The sentence, row or list that seems to hold the answer."""
    answer: str = ""
    """The words of that text that seem to be the answer."""
    confidence: float = 0.0
    """How sure it is that those words are the answer, from 0 to 1."""
    is_list: bool = False
    """Whether the text has several steps or items."""
    margin: float | None = None
    """The reader's margin for there being an answer at all. None if the evidence is not the reader's."""
    is_open: bool = False
    """Whether the reader finds that the passages leave the question open."""
    steps: list[str] = field(default_factory=list)
    """How it was found, a sentence each."""


class _Excerpt(NamedTuple):
    """A stretch of a part's text that the reader gets."""

    row: int
    """The number of its part among those that are read."""
    span: Span
    """Its place in the part's text."""
    end: int
    """Where it ends in the reader's input."""


def find_evidence(
    texts: Sequence[str], hits: Sequence[Hit], form: Form, last_answer: str, *, by_meaning: bool
) -> Evidence:
    """texts are those of the hits' parts. With by_meaning, the reader reads the passages that the search found."""
    evidence, queries = Evidence([[] for _ in hits]), dict.fromkeys(query for each in hits for query in each.queries)
    for query in queries:
        own = {row: each for row, each in enumerate(hits) if query in each.queries and texts[row]}
        can_read = by_meaning and form != "free" and is_english(query)
        read = _focus_by_reader(evidence, query, texts, own) if can_read else []
        # A follow-up's query has the earlier question on a line of its own, and the reader may answer that one again.
        if "\n" in query and evidence.answer and evidence.answer in last_answer:
            evidence, read = Evidence([[] for _ in hits]), []
        for row in (row for row in own if row not in read):
            evidence.focus[row] += (spans := _focus_by_words(texts[row], query, hits[row]))
            if spans and not evidence.text:
                evidence.text = texts[row][spans[0].start : spans[0].end]
    if len(queries) > 1:
        evidence.text = evidence.answer = ""
    elif hits and hits[0].queries and (evidence.margin or 0) < _SURE_MARGIN and form == "fact":
        _focus_on_cell(evidence, texts[0], hits[0])
        if beside := event_beside(hits[0].queries[0].rpartition("\n")[2]):
            _focus_beside_event(evidence, texts, *beside)
    if form == "steps" and len(queries) == 1:
        _focus_on_steps(evidence, texts[0], hits[0])
    if evidence.margin is not None:
        asked = subject_words(" ".join(queries))
        is_off_topic = form == "yes or no" and 2 * len(asked.intersection(words_of(evidence.text))) < len(asked)
        evidence.is_open = evidence.margin < (_OPEN_YES_OR_NO_MARGIN if is_off_topic else OPEN_MARGIN)
    if form != "fact" or evidence.is_open:
        evidence.answer = ""
    for text, spans in zip(texts, evidence.focus, strict=True):
        evidence.steps += [f'The focus adds {gain:.1f} to "{_shown(text[start:end])}".' for start, end, gain in spans]
    if evidence.answer:
        evidence.steps.append(f'The answer leans toward "{evidence.answer}".')
    return evidence


def _focus_by_reader(evidence: Evidence, query: str, texts: Sequence[str], hits: dict[int, Hit]) -> list[int]:
    """Focus on the sentences in which the reader finds the answer. Returns the rows of the parts that got a focus."""
    joined, excerpts = _reader_input(query, texts, hits)
    if not excerpts:
        return []

    def sentence_of(start: int) -> tuple[int, Span] | None:
        """None within the header that is put before a table's rows, since that stands elsewhere in the part."""
        row, (first, last), end = next(each for each in excerpts if start < each.end)
        return (row, sentence_at(texts[row], own)) if (own := last - (end - start)) >= first else None

    reading, shares = models.read(query, joined), defaultdict[tuple[int, Span], float](float)
    for start, share in reading.starts:
        if sentence := sentence_of(start):
            shares[sentence] += share
    for (row, span), share in sorted(shares.items(), key=lambda pair: -pair[1])[:NUM_SENTENCES]:
        if share >= _LEAST_SHARE:
            evidence.focus[row].append(Focus(*span, GAIN * math.sqrt(share / max(shares.values()))))
    words = joined[slice(*reading.span)].strip()
    evidence.margin = max(reading.margin, -math.inf if evidence.margin is None else evidence.margin)
    evidence.steps.append(f'The reader takes "{_shown(words)}", with a margin of {reading.margin:.1f}.')
    if best := sentence_of(reading.span[0]):
        evidence.text = texts[best[0]][slice(*best[1])]
        if words in evidence.text and "|" not in evidence.text:  # The reader mistakes the columns of a table.
            evidence.answer = words
            evidence.confidence = math.sqrt(reading.share) * (1 if reading.margin >= _SURE_MARGIN else 2 / 3)
    return [each.row for each in excerpts if evidence.focus[each.row]]


def _reader_input(query: str, texts: Sequence[str], hits: dict[int, Hit]) -> tuple[str, list[_Excerpt]]:
    """The best passages as one text, and where its excerpts come from."""
    joined, excerpts = "", []
    best = {row: each.best_passage for row, each in hits.items() if each.passages and each.weight >= _LEAST_WEIGHT}
    for row, passage in list(best.items())[:_MOST_PASSAGES]:
        if is_english(passage.text) and (place := locate(passage, texts[row])):
            matching = _matching(passage.text, query) if len(best) == 1 else []
            for start, end in matching or [(0, len(passage.text))]:
                excerpt = passage.text[start:end].rstrip()
                joined += f"\n\n{excerpt}"
                last = place[1] - len(passage.text) + start + len(excerpt)
                excerpts.append(_Excerpt(row, (max(place[0], last - (end - start)), last), len(joined)))
    return joined, excerpts


def _matching(passage: str, query: str) -> list[Span]:
    """The two sentences that have most of the query's words, if they have enough. Those are quicker to read."""
    ranked = rank_sentences(passage, words := subject_words(query))
    is_sure = ranked and "|" not in passage and ranked[0].score >= _READ_COVERAGE * highest_score(passage, words)
    return sorted(each[:2] for each in ranked[:2]) if is_sure else []


def _focus_by_words(text: str, query: str, hit: Hit) -> list[Focus]:
    """The sentences that share most words with the query, and the passage that was found if they share few."""
    gains, sureness = sentence_gains(text, query)
    spans = [Focus(*each) for each in gains]
    if LEAST_RELEVANCE <= hit.relevance < math.inf and (place := locate(hit.best_passage, text)):
        spans.append(Focus(*place, _PASSAGE_GAIN * (1 - sureness)))
    return [span for span in spans if span.gain > 0]


def _focus_on_cell(evidence: Evidence, text: str, hit: Hit) -> None:
    """Focus on the table's cell that the question names. A follow-up is first tried without the earlier questions."""
    query = hit.queries[0]
    cells = (find_cell(text, each) for each in dict.fromkeys([query.rpartition("\n")[2], query]))
    if cell := next(filter(None, cells), None):
        evidence.focus[0] = [Focus(*cell.row, GAIN / 2), Focus(*cell.span, GAIN / 2)]
        evidence.text, evidence.answer = text[slice(*cell.row)], text[slice(*cell.span)]
        evidence.confidence, evidence.margin = 1.0, None


def _focus_beside_event(evidence: Evidence, texts: Sequence[str], event: str, direction: int) -> None:
    """The question's words lead to the event itself, which the model would only repeat."""
    if found := beside_event(texts, event, direction):
        own, spans = found
        evidence.focus = [spans if row == own else [] for row in range(len(texts))]
        evidence.text, evidence.answer, evidence.margin = "", "", None


def _focus_on_steps(evidence: Evidence, text: str, hit: Hit) -> None:
    """Focus evenly on a whole procedure. A focus that favours one step makes the model skip the others."""
    passage = locate(hit.best_passage, text) if hit.passages else None
    places = [span[:2] for span in evidence.focus[0][:1]]
    if (evidence.margin or 0) < _SURE_MARGIN:
        # A list follows the heading or sentence that names it.
        places += [(start, end + 1) for start, end in places] + ([passage] if passage else [])
    for start, end in places:
        if found := next((each for each in _LIST.finditer(text) if each.start() < end and start < each.end()), None):
            evidence.focus[0], evidence.text = [Focus(*found.span(), _PASSAGE_GAIN)], found[0]
            evidence.is_list, evidence.margin = True, None
            return
    for start, end in places[:1]:  # Steps in prose go on to the end of their paragraph.
        last = _PARAGRAPH_END.search(text, len(text[:end].rstrip()))
        assert last is not None
        evidence.focus[0], evidence.text = [Focus(start, last.start(), _PASSAGE_GAIN)], text[start : last.start()]
        evidence.is_list = len(split_sentences(evidence.text)) > 2


def has_list(text: str) -> bool:
    return _LIST.search(text) is not None


def _shown(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 160 else f"{words[:157]}..."
