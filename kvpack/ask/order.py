"""Keep a document's order in answers: a summary's, that of two events, and what comes after or before one.

Joined parts all stand at the same positions, so the model cannot see their order. docs/method.md has the reasons.
"""

import math
from collections.abc import Sequence

from kvpack.ask.hits import Hit
from kvpack.documents.splitting import Span
from kvpack.engines.context import Focus
from kvpack.search.words import GAIN, rank_sentences, sentence_spans, words_of

_SENTENCE_TOKENS = 40  # A summary gets a sentence for so many of the tokens that it may have.
_MOST_STOPS = 16
_OTHER_LOG_WEIGHT = -12.0  # That of the parts which a summary has passed or not reached.
_NEIGHBOUR_WORDS = 20  # Sentences beside an event get the focus until they have this many words.
_EVENTS_OPENING = "The document has these in this order:"


class Tour:
    """Moves a summary through a document's parts. Its first sentence reads all, and each later one the next few."""

    def __init__(self, num_parts: int, max_tokens: int) -> None:
        self._num_parts, self._num_sentences = num_parts, 0
        self._num_stops = min(num_parts, _MOST_STOPS, max_tokens // _SENTENCE_TOKENS - 1)

    @property
    def has_stops(self) -> bool:
        return self._num_stops > 1

    def end_sentence(self) -> None:
        self._num_sentences += 1

    @property
    def is_under_way(self) -> bool:
        """Whether the summary has yet to tell of the document's end."""
        return self._num_sentences <= self._num_stops

    @property
    def log_weights(self) -> tuple[float, ...] | None:
        """The parts' shares for the sentence that is being written. None where all count alike."""
        if not (self.has_stops and self._num_sentences):
            return None
        stop = min(self._num_sentences, self._num_stops)
        own = range((stop - 1) * self._num_parts // self._num_stops, stop * self._num_parts // self._num_stops)
        return tuple(-math.log(len(own)) if part in own else _OTHER_LOG_WEIGHT for part in range(self._num_parts))


def beside_event(texts: Sequence[str], event: str, direction: int) -> tuple[int, list[Focus]] | None:
    """The row of the text that tells the event, and a focus on what follows it, or with direction -1 precedes it.

    Parts overlap, so an event at the edge of one is taken from its neighbour, where the text goes on.
    """
    words, found = set(words_of(event)), []
    for row, text in enumerate(texts):
        if ranked := rank_sentences(text, words):
            anchor, spans = ranked[0][:2], sentence_spans(text)[::direction]
            beside, num_words = list[Span](), 0
            for start, end in spans[spans.index(anchor) + 1 :]:
                if num_words >= _NEIGHBOUR_WORDS:
                    break
                beside.append((start, end))
                num_words += len(text[start:end].split())
            matched = len(words.intersection(words_of(text[slice(*anchor)])))
            found.append(((matched, min(num_words, _NEIGHBOUR_WORDS), -row), row, anchor, beside))
    if not found:
        return None
    _, row, anchor, beside = max(found)
    # The event's own sentence keeps some of the gain, since it may go on to the answer.
    return row, [*(Focus(*span, GAIN) for span in beside), Focus(*anchor, GAIN / 2)]


def events_in_order(texts: Sequence[str], hits: Sequence[Hit], events: Sequence[str]) -> str | None:
    """The sentence that tells each event, as a list in the document's order. None unless one document has them all."""
    found = set()
    for event in events:
        words = set(words_of(event))
        best = [
            (len(words.intersection(words_of(text[start:end]))), -row, start, " ".join(text[start:end].split()))
            for row, text in enumerate(texts)
            for start, end, _ in rank_sentences(text, words)[:1]
        ]
        if not best or 2 * max(best)[0] < len(words):
            return None
        _, negated_row, start, sentence = max(best)  # Of equal matches, the first row's wins.
        hit = hits[-negated_row]
        found.add((hit.document, hit.source.part, start, sentence))
    if len(found) < len(events) or len({document for document, *_ in found}) > 1:
        return None
    ordered = enumerate(sorted(each[1:] for each in found), 1)
    return "\n".join([_EVENTS_OPENING, *(f"{number}. {sentence}" for number, (*_, sentence) in ordered)])


def in_reading_order(hits: Sequence[Hit]) -> list[int]:
    """The hits' rows, for parts that are read as one text: the best document last, and each one's parts in order."""
    documents = list(dict.fromkeys(hit.document for hit in hits))
    return sorted(range(len(hits)), key=lambda row: (-documents.index(hits[row].document), hits[row].source.part))
