"""The exam: whether a person can use an answer that is read to its end. docs/cli.md has the rules."""

import re
from dataclasses import dataclass

from kvpack.documents.questions import Question, contains, figures_in, yes_or_no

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
    """Whether it ended by itself, within its room."""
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
    """Whether the documents leave the question open. Its reply is then neither right nor usable."""
    is_right: bool
    runs_on: bool
    """Whether it was cut off, or repeats itself."""
    is_usable: bool
    f1: float


def room_for(question: Question) -> int:
    """The most tokens that its answer may take."""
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
