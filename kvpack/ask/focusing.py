"""Find where the answer stands in the parts that are read, to steer attention there. docs/method.md has the reasons."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvpack.ask.choosing import Choice
from kvpack.ask.instruction import Form
from kvpack.documents.passages import locate
from kvpack.documents.splitting import Span
from kvpack.engines.plan import Focus
from kvpack.search import models
from kvpack.search.cells import find_cell
from kvpack.search.search import LEAST_RELEVANCE
from kvpack.search.sentences import highest_score, rank_sentences, sentence_at, split_sentences
from kvpack.search.words import is_english, words_of

NUM_SENTENCES = 3
GAIN = 2.0  # What is added to the logits of the best sentence's slots.
# A runner-up gets that gain times its share of the best score, to this power.
_SHARPNESS = 3
# The gain shrinks where the best sentence has less than this share of the question's words, as a stray match does,
_SURE_COVERAGE = 0.3
# and where it leads the first sentence that gets no gain by less than this share of its score, as in a tie among many.
_SURE_LEAD = 0.25
_PASSAGE_GAIN = 1.5  # For a whole list, or a passage that was found by its meaning in another language.
# These say nothing of a subject, yet can be rare in a short text. In "How much holiday do I get?", "get" would draw the
# focus away from a sentence about leave.
_LIGHT_VERBS = frozenset(words_of("get gets got go know may might must need please shall want"))

_LEAST_WEIGHT, _MOST_PASSAGES = 0.3, 2  # The reader gets the best passage of this many parts that weigh as much.
_READ_COVERAGE = 0.45
_LEAST_SHARE = 0.05  # Of the reader's belief, for a sentence to get any gain.
# These are the reader's margins: its logit for the best span, less that for "no answer".
_SURE_MARGIN = 5.0  # With this, its span counts for more than a list or a table's cell.
OPEN_MARGIN = -13.0  # Below this, the question is open. Right answers in other words than the question's reach -10.
_OPEN_YES_OR_NO_MARGIN = -5.0  # The same for a yes-or-no question, of whose words the evidence has less than half.
_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n|\Z")
_LIST = re.compile(r"(?m)(?:^[ \t]*(?:\d{1,2}[.)]|[-*•]) .*(?:\n[ \t]+\S.*)*\n{0,2}){2,}")


@dataclass
class Aim:
    """Where an answer is expected to come from."""

    focus: list[list[Focus]]
    """The spans that get more attention, for each part that is read."""
    evidence: str = ""
    """The sentence, row or list that seems to hold the answer."""
    answer: str = ""
    """The words of the evidence that seem to be the answer."""
    sureness: float = 0.0
    """From 0 to 1, that those words are the best ones."""
    is_list: bool = False
    """Whether the evidence has several steps or items."""
    margin: float | None = None
    """The reader's margin for there being an answer at all. None where it has not read."""
    is_open: bool = False
    """Whether the reader finds that the passages leave the question open."""
    steps: list[str] = field(default_factory=list)


def aim_at(texts: Sequence[str], choices: Sequence[Choice], form: Form, said: str, *, by_meaning: bool) -> Aim:
    """texts are those of the chosen parts, and said is the answer before this one.

    With by_meaning, a model reads the passages that the search found.
    """
    aim, queries = Aim([[] for _ in choices]), dict.fromkeys(query for each in choices for query in each.queries)
    for query in queries:
        own = [at for at, each in enumerate(choices) if query in each.queries and texts[at]]
        can_read = by_meaning and form != "free" and is_english(query)
        read = _by_reader(aim, query, texts, {at: choices[at] for at in own}) if can_read else []
        if "\n" in query and aim.answer and aim.answer in said:  # It has answered the earlier question once more.
            aim, read = Aim([[] for _ in choices]), []
        for at in (at for at in own if at not in read):
            aim.focus[at] += (spans := _by_words(texts[at], query, choices[at]))
            if spans and not aim.evidence:
                aim.evidence = texts[at][spans[0].start : spans[0].end]
    if len(queries) > 1:
        aim.evidence = aim.answer = ""
    elif choices and choices[0].queries and (aim.margin or 0) < _SURE_MARGIN and form == "fact":
        _at_cell(aim, texts[0], choices[0])
    if form == "steps" and len(queries) == 1:
        _at_steps(aim, texts[0], choices[0])
    if aim.margin is not None:
        asked = set(words_of(" ".join(queries))) - _LIGHT_VERBS
        is_beside = form == "yes or no" and 2 * len(asked.intersection(words_of(aim.evidence))) < len(asked)
        aim.is_open = aim.margin < (_OPEN_YES_OR_NO_MARGIN if is_beside else OPEN_MARGIN)
    if form != "fact" or aim.is_open:
        aim.answer = ""
    for text, spans in zip(texts, aim.focus, strict=True):
        aim.steps += [f'The focus adds {gain:.1f} to "{_shown(text[start:end])}".' for start, end, gain in spans]
    if aim.answer:
        aim.steps.append(f'The answer leans toward "{aim.answer}".')
    return aim


def _by_reader(aim: Aim, query: str, texts: Sequence[str], choices: dict[int, Choice]) -> list[int]:
    """Focus on the sentences in which the reader finds the answer. Returns the numbers of the parts that it read."""
    joined, pieces = "", list[tuple[int, Span, int]]()  # Each with its part, its place there, and its end in joined.
    best = {at: each.passages[0][1] for at, each in choices.items() if each.passages and each.weight >= _LEAST_WEIGHT}
    for at, passage in list(best.items())[:_MOST_PASSAGES]:
        if is_english(passage.text) and (place := locate(passage, texts[at])):
            matching = _matching(passage.text, query) if len(best) == 1 else []
            for start, end in matching or [(0, len(passage.text))]:
                joined += f"\n\n{passage.text[start:end].rstrip()}"
                last = place[1] - len(passage.text) + start + len(passage.text[start:end].rstrip())
                pieces.append((at, (max(place[0], last - (end - start)), last), len(joined)))
    if not pieces:
        return []
    reading, shares = models.read(query, joined), Counter[tuple[int, Span]]()

    def sentence_of(start: int) -> tuple[int, Span] | None:
        at, (first, last), end = next(piece for piece in pieces if start < piece[2])
        return (at, sentence_at(texts[at], own)) if (own := last - (end - start)) >= first else None

    for start, share in reading.starts:
        if sentence := sentence_of(start):  # The header that a table's rows are given stands elsewhere.
            shares[sentence] += share  # type: ignore[assignment]
    aim.margin = max(reading.margin, -math.inf if aim.margin is None else aim.margin)
    aim.steps.append(
        f'The reader takes "{_shown(joined[slice(*reading.span)])}", with a margin of {reading.margin:.1f}.'
    )
    for (at, span), share in shares.most_common(NUM_SENTENCES):
        if share >= _LEAST_SHARE:
            aim.focus[at].append(Focus(*span, GAIN * math.sqrt(share / max(shares.values()))))
    if own := sentence_of(reading.span[0]):
        aim.evidence, words = texts[own[0]][slice(*own[1])], joined[slice(*reading.span)].strip()
        if words in aim.evidence and "|" not in aim.evidence:  # It was not trained on tables, and mistakes the column.
            aim.answer, aim.sureness = (
                words,
                math.sqrt(reading.share) * (1 if reading.margin >= _SURE_MARGIN else 2 / 3),
            )
    return [at for at, _, _ in pieces if aim.focus[at]]


def _matching(passage: str, query: str) -> list[Span]:
    """The two sentences that have most of the query's words, if they have enough. Those are quicker to read."""
    ranked = rank_sentences(passage, words := set(words_of(query)) - _LIGHT_VERBS)
    is_sure = ranked and "|" not in passage and ranked[0].score >= _READ_COVERAGE * highest_score(passage, words)
    return sorted(each[:2] for each in ranked[:2]) if is_sure else []


def _by_words(text: str, query: str, choice: Choice) -> list[Focus]:
    """The sentences that share most words with the query, and the passage that was found if they share few."""
    words, spans, share = set(words_of(query)) - _LIGHT_VERBS, [], 0.0
    if ranked := rank_sentences(text, words):
        best, share = ranked[0].score, ranked[0].score / highest_score(text, words)
        lead = 1 - max((each.score for each in ranked[NUM_SENTENCES:]), default=0) / best
        gain = GAIN * min(1, share / _SURE_COVERAGE) * min(1, lead / _SURE_LEAD)
        spans = [Focus(start, end, gain * (score / best) ** _SHARPNESS) for start, end, score in ranked[:NUM_SENTENCES]]
    if LEAST_RELEVANCE <= choice.relevance < math.inf and (place := locate(choice.passages[0][1], text)):
        spans.append(Focus(*place, _PASSAGE_GAIN * (1 - share / _SURE_COVERAGE)))
    return [span for span in spans if span.gain > 0]


def _at_cell(aim: Aim, text: str, choice: Choice) -> None:
    """In a follow-up, the last turn has the first say."""
    query = choice.queries[0]
    cells = (find_cell(text, each) for each in dict.fromkeys([query.rpartition("\n")[2], query]))
    if cell := next(filter(None, cells), None):
        aim.focus[0] = [Focus(*cell.row, GAIN / 2), Focus(*cell.span, GAIN / 2)]
        aim.evidence, aim.answer, aim.sureness, aim.margin = text[slice(*cell.row)], text[slice(*cell.span)], 1.0, None


def _at_steps(aim: Aim, text: str, choice: Choice) -> None:
    """A procedure gets an even focus, since one that favours a step makes the model skip the others."""
    passage = locate(choice.passages[0][1], text) if choice.passages else None
    places = [span[:2] for span in aim.focus[0][:1]]
    if (aim.margin or 0) < _SURE_MARGIN:
        # A list follows the heading or sentence that names it.
        places += [(start, end + 1) for start, end in places] + ([passage] if passage else [])
    for start, end in places:
        if found := next((each for each in _LIST.finditer(text) if each.start() < end and start < each.end()), None):
            aim.focus[0], aim.evidence = [Focus(*found.span(), _PASSAGE_GAIN)], found[0]
            aim.is_list, aim.margin = True, None
            return
    for start, end in places[:1]:  # Steps in prose go on to the end of their paragraph.
        last = _PARAGRAPH_END.search(text, len(text[:end].rstrip()))
        assert last is not None
        aim.focus[0], aim.evidence = [Focus(start, last.start(), _PASSAGE_GAIN)], text[start : last.start()]
        aim.is_list = len(split_sentences(aim.evidence)) > 2


def has_list(text: str) -> bool:
    return _LIST.search(text) is not None


def _shown(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 160 else f"{words[:157]}..."
