"""Steer a question's attention to the sentences and the passage that match it. docs/method.md has the reasons."""

import math

from kvpack.asking.choosing import Choice
from kvpack.documents.passages import locate
from kvpack.engines.plan import Focus
from kvpack.retrieval.search import LEAST_RELEVANCE
from kvpack.retrieval.sentences import highest_score, rank_sentences
from kvpack.retrieval.words import words_of

NUM_SENTENCES = 3
GAIN = 2.0  # What is added to the logits of the best sentence's slots.
# A runner-up gets that gain times its share of the best score, to this power.
_SHARPNESS = 3
# The gain shrinks where the best sentence has less than this share of the question's words, as a stray match does,
_SURE_COVERAGE = 0.3
# and where it leads the first sentence that gets no gain by less than this share of its score, as in a tie among many.
_SURE_LEAD = 0.25
_PASSAGE_GAIN = 1.5  # For a passage that was found by its meaning, with few of the question's words.
# These say nothing of a subject, yet can be rare in a short text. In "How much holiday do I get?", "get" would draw the
# focus away from a sentence about leave.
_LIGHT_VERBS = frozenset(words_of("get gets got go know may might must need please shall want"))


def focus_on(text: str, choice: Choice) -> tuple[Focus, ...]:
    """The spans of a part's text whose slots get more attention."""
    spans, most_coverage = [], 0.0
    for query in choice.queries:
        words = set(words_of(query)) - _LIGHT_VERBS
        if not (ranked := rank_sentences(text, words)):
            continue
        best, share = ranked[0].score, ranked[0].score / highest_score(text, words)
        lead = 1 - max((each.score for each in ranked[NUM_SENTENCES:]), default=0) / best
        gain = GAIN * min(1, share / _SURE_COVERAGE) * min(1, lead / _SURE_LEAD)
        spans += [
            Focus(start, end, gain * (score / best) ** _SHARPNESS) for start, end, score in ranked[:NUM_SENTENCES]
        ]
        most_coverage = max(most_coverage, share)
    is_judged = choice.queries and LEAST_RELEVANCE <= choice.relevance < math.inf
    if is_judged and (place := locate(choice.passages[0][1], text)):
        spans.append(Focus(*place, _PASSAGE_GAIN * (1 - most_coverage / _SURE_COVERAGE)))
    return tuple(span for span in spans if span.gain > 0)
