"""The exam: whether a person can use an answer that is read to its end. docs/cli.md has the rules."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvpack.ask.session import MAX_BATCH
from kvpack.documents.questions import Question, contains, figures_in, yes_or_no
from kvpack.progress import Progress, silent

SHORT_TOKENS, LONG_TOKENS = 96, 192
REPEATED_WORDS = 8

_LONG_KINDS = ("list", "steps", "summary")
_END = re.compile(r"""[.!?؟।]+["'”’)*]*(?=\s|\Z)|[。！？]|\n""")
# The text before a full stop that ends no sentence: a title, an initial, an abbreviation, or a list's first marker.
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mrs?|Ms|Dr|Prof|Rev|Gen|Col|Capt|Lt|Sgt|Gov|Sen|St|Mt|vs?|e\.g|i\.e|approx)|(?<![\w°])[A-Z]|(?:\A|[:\n])\s*1)\Z"
)
# These are abbreviations only before a number.
_BEFORE_NUMBER = re.compile(r"\b(?:no|art|sec|fig|vol|pp?|ca?|al|ext|jan|feb|mar|apr|aug|sept?|oct|nov|dec)\Z", re.I)


@dataclass(frozen=True)
class Reply:
    """What one way of answering gave for one question."""

    text: str
    num_tokens: int
    has_ended: bool
    """Whether it ended by itself, before its limit of tokens."""
    is_declined: bool = False
    is_marked: bool = False
    """Whether it is marked as open or as unsupported."""
    cited: str = ""
    """The first passage that it cites."""
    read: tuple[str, ...] = ()
    """The names of the packs that it read."""


@dataclass(frozen=True)
class Marks:
    """How one reply did."""

    reply: Reply
    is_open: bool
    """Whether the documents leave the question open. The reply is then neither right nor usable."""
    is_right: bool
    runs_on: bool
    """Whether the reply was cut off, or repeats itself."""
    is_usable: bool
    f1: float


@dataclass(frozen=True)
class Accuracy:
    """One way of answering the questions. The shares and means are of the questions that have an answer."""

    label: str
    passages: int | None
    """How many passages ordinary RAG was given. None for the packs, and 0 for the best sentence with no model."""
    accuracy: float
    """The share of answers that are usable: right, ended by themselves, and without a repeat."""
    right: float
    run_on: float
    """The share that were cut off or repeat themselves."""
    declined: float
    declined_or_marked: float
    open_passed: float | None
    """The share of the open questions that were declined or marked, if there are any. Only the packs do either."""
    f1: float
    answer_tokens: float
    """The mean length of the answers that were given."""
    first_token_seconds: float | None
    """The median over a few of the questions, each asked alone, with the search. None if it was not timed."""
    answers: tuple[str, ...]
    """They are empty where a question was declined. Only the packs are asked the open questions."""
    are_right: tuple[bool, ...]
    cited: tuple[str, ...]
    """The first passage that each answer cites. It is empty where there is none, and for RAG."""
    marks: tuple[Marks, ...]

    def wins_over(self, other: "Accuracy") -> list[int]:
        """The numbers of the questions for which this way's answer is usable and the other's is not."""
        return [row for row, own in enumerate(self.marks) if own.is_usable and not other.marks[row].is_usable]


Answerer = Callable[[Sequence[Question], int], list[Reply]]
"""One way of answering. It takes the questions, and the most tokens of an answer."""

_UNASKED = Reply("", 0, has_ended=True)


def examine(
    stage: str,
    answer: Answerer,
    questions: Sequence[Question],
    max_new_tokens: int | None = None,
    progress: Progress = silent,
    *,
    asks_open: bool = False,
) -> list[Marks]:
    """Ask the questions in batches that have the same limit of tokens, and mark the replies."""
    asked = [row for row, each in enumerate(questions) if asks_open or each.kind != "open"]
    limits, replies = [max_new_tokens or max_tokens_for(questions[row]) for row in asked], dict[int, Reply]()
    for group in equal_groups(limits):
        for start in range(0, len(group), MAX_BATCH):
            progress(stage, len(replies), len(asked))
            rows = [asked[at] for at in group[start : start + MAX_BATCH]]
            replies.update(zip(rows, answer([questions[row] for row in rows], limits[group[0]]), strict=True))
            progress(stage, len(replies), len(asked))
    return [mark(each, replies.get(row, _UNASKED)) for row, each in enumerate(questions)]


def summarise(label: str, passages: int | None, marks: Sequence[Marks], seconds: float | None = None) -> Accuracy:
    answerable = [each for each in marks if not each.is_open]
    replies, to_open = [each.reply for each in answerable], [each.reply for each in marks if each.is_open]
    return Accuracy(
        label=label,
        passages=passages,
        accuracy=_mean(each.is_usable for each in answerable),
        right=_mean(each.is_right for each in answerable),
        run_on=_mean(each.runs_on for each in answerable),
        declined=_mean(each.is_declined for each in replies),
        declined_or_marked=_mean(each.is_declined or each.is_marked for each in replies),
        open_passed=_mean(each.is_declined or each.is_marked for each in to_open) if to_open else None,
        f1=_mean(each.f1 for each in answerable),
        answer_tokens=_mean(each.num_tokens for each in replies if not each.is_declined),
        first_token_seconds=seconds,
        answers=tuple(each.reply.text for each in marks),
        are_right=tuple(each.is_right for each in marks),
        cited=tuple(each.reply.cited for each in marks),
        marks=tuple(marks),
    )


def max_tokens_for(question: Question) -> int:
    """The most tokens that the question's answer may take."""
    return LONG_TOKENS if question.kind in _LONG_KINDS else SHORT_TOKENS


def mark(question: Question, reply: Reply) -> Marks:
    is_open, text = question.kind == "open", "" if reply.is_declined else reply.text
    right = not is_open and is_right(question, text)
    runs_on = not reply.is_declined and (not reply.has_ended or repeats(text))
    return Marks(reply, is_open, right, runs_on, right and not runs_on, question.f1(text))


def is_right(question: Question, text: str) -> bool:
    if question.kind == "yes-no":
        return yes_or_no(text) in set(map(yes_or_no, question.answers)) - {None}
    if question.kind == "table":
        asked = [message["content"] for message in question.messages if message["role"] == "user"]
        allowed = figures_in(" ".join([*asked, question.question, *question.answers]))
        if figures_in(text) & (figures_in(" ".join(question.wrong)) - allowed):
            return False
    read = text if question.kind in _LONG_KINDS else first_sentence(text)
    return all(contains(read, wordings) for wordings in question.wordings)


def first_sentence(text: str) -> str:
    """A line that ends with a colon only leads up to the answer, so the sentence goes on in the next."""
    text = text.strip()
    for end in _END.finditer(text):
        before, following = text[: end.start()], text[end.end() :].lstrip(" ")[:1]
        if end[0] == "\n":
            goes_on = before.rstrip().rstrip("*").endswith(":")
        else:
            is_short = _ABBREVIATION.search(before) or (following.isdigit() and _BEFORE_NUMBER.search(before))
            goes_on = following.islower() or (end[0] == "." and bool(is_short))
        if not goes_on:
            return text[: end.end()].rstrip()
    return text


def repeats(text: str) -> bool:
    """Whether any eight words in a row come twice."""
    words = re.sub(r"[^\w\s]", "", text.casefold()).split()
    runs = [tuple(words[start : start + REPEATED_WORDS]) for start in range(len(words) - REPEATED_WORDS + 1)]
    return len(set(runs)) < len(runs)


def equal_groups(keys: Iterable[Hashable]) -> list[list[int]]:
    """The keys' indices, in a group for each distinct key."""
    groups: dict[Hashable, list[int]] = {}
    for at, key in enumerate(keys):
        groups.setdefault(key, []).append(at)
    return list(groups.values())


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0])
