"""What the model reads of a part that has no slots: the places that matter to the question, and not all of its text."""

from collections.abc import Sequence

from kvpack.ask.hits import Hit
from kvpack.documents.passages import Tables, locate
from kvpack.documents.splitting import Span
from kvpack.engines.context import Focus
from kvpack.engines.engine import Segment
from kvpack.engines.prompt import Prompt
from kvpack.format.tensors import token_lengths

_MOST_PASSAGES, _CLOSE_SCORE = 2, 0.5  # The second passage is read if it has this share of the first one's score.
_LEAST_GAIN = 0.5  # A sentence outside the passages is read if its focus has this gain.
_LONGEST_TITLE = 120
_MOST_SHARE = 0.7  # A longer excerpt saves little, and unlike the whole part it is not kept for the next question.


def excerpt_of(text: str, hit: Hit, focus: Sequence[Focus], prompt: Prompt) -> Segment | None:
    """The best passages and the sentences in focus, under their titles. None where the whole part should be read."""
    passages = [each for score, each in hit.passages[:_MOST_PASSAGES] if score >= _CLOSE_SCORE * hit.passages[0][0]]
    located = [(each, place) for each in passages if (place := locate(each, text))]
    if not located:
        return None
    spans = [place for _, place in located] + [(each.start, each.end) for each in focus if each.gain >= _LEAST_GAIN]
    tables = Tables(text)
    spans += [(table.start, table.first_row) for start, _ in spans if (table := tables.at(start + 1))]
    for passage, (start, _) in located:
        if passage.heading and (at := text.rfind(f"{passage.heading}\n", 0, start)) >= 0:
            spans.append((text.rfind("\n", 0, at) + 1, at + len(passage.heading)))
    if 0 < (end := text.find("\n")) <= _LONGEST_TITLE:
        spans.append((0, end))

    excerpt, moved = "", list[Focus]()
    for start, end in _merged(spans, text):
        if excerpt:
            excerpt = excerpt.rstrip() + ("\n" if tables.at(start) else "\n\n")
        shift, excerpt = len(excerpt) - start, excerpt + text[start:end]
        inside = (each for each in focus if start <= each.start and each.end <= end)
        moved += [Focus(each.start + shift, each.end + shift, each.gain) for each in inside]
    if len(excerpt) > _MOST_SHARE * len(text):
        return None
    token_ids, ends = prompt.document(excerpt)
    return Segment(tuple(token_ids), hit.weight, tuple(moved), tuple(token_lengths(ends, excerpt)))


def _merged(spans: list[Span], text: str) -> list[Span]:
    """In their order. Those with only white space between them become one."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and not text[merged[-1][1] : start].strip():
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
