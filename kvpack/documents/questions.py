"""Questions with their gold answers: read a file of them, and compare an answer with the gold."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from kvpack.errors import DocumentError, OptionError
from kvpack.format.files import StrPath
from kvpack.readers.reading import display_name, read_text

Kind = Literal["fact", "table", "yes-no", "list", "steps", "summary", "open"]

_FIGURE = re.compile(r"\d+(?:\.\d+)*")


class _NotGiven(tuple[str, ...]):
    """The default for answers. An empty list that the user gave means something else: the question is open."""


class Question(msgspec.Struct, frozen=True):
    question: str
    answers: tuple[str, ...] = _NotGiven()
    """Gold answers, of which a right answer contains one. An empty list says that the documents have none."""
    kind: Kind | None = None
    """By default the kind follows from the other fields. It stays None if they say nothing about the answer."""
    points: tuple[str | tuple[str, ...], ...] = ()
    """For a list or steps: all must be in the answer. A point can be a list of wordings, of which one is enough."""
    wrong: tuple[str, ...] = ()
    """For a table: the figures of other cells, which the answer must not give."""
    messages: tuple[dict[str, str], ...] = ()
    """The earlier turns of the conversation."""
    needs: tuple[str, ...] = ()
    """The names of the documents that hold the answer."""
    reported: str = ""
    """An answer that someone has marked as wrong, on the server's page."""

    def __post_init__(self) -> None:
        if self.kind is None:
            msgspec.structs.force_setattr(self, "kind", self._inferred_kind())

    def _inferred_kind(self) -> Kind | None:
        if self.points:
            return "list"
        if not self.answers:
            return None if isinstance(self.answers, _NotGiven) else "open"
        if all(_normalise(gold) in ("yes", "no") for gold in self.answers):
            return "yes-no"
        return "table" if self.wrong else "fact"

    @property
    def wordings(self) -> list[tuple[str, ...]]:
        """For each thing that a right answer must have, its wordings. The things are the points, or else the answer."""
        return [(point,) if isinstance(point, str) else point for point in self.points] or [self.answers]

    def is_answered_by(self, text: str) -> bool | None:
        """Whether text contains a gold answer, ignoring case, punctuation and articles. None if there is none."""
        return contains(text, self.answers) if any(map(_normalise, self.answers)) else None

    def f1(self, text: str) -> float:
        """The F1 between the words of text and those of the closest gold answer, as SQuAD defines it."""
        texts = [*self.answers, " ".join(own[0] for own in self.wordings if own)]
        said, golds = Counter(_normalise(text).split()), [Counter(_normalise(each).split()) for each in texts]
        return max((2 * (said & gold).total() / (said.total() + gold.total()) for gold in golds if gold), default=0.0)


def check_gold(questions: Sequence[Question] | None) -> list[Question]:
    if not questions or not all(isinstance(each, Question) and has_gold(each) for each in questions):
        raise OptionError(
            'The exam needs questions that each have a gold answer. Write {"question": "Who?", "answers": ["Idra"]} on '
            'each line of a file, and name it with --questions. Where the documents leave it open, "answers" is [].'
        )
    for each in questions:
        if each.kind == "yes-no" and not any(map(yes_or_no, each.answers)):
            raise OptionError(f'{each.question!r:.80} is of the kind "yes-no". Give "yes" or "no" as its gold answer.')
    return list(questions)


def has_gold(question: Question) -> bool:
    return question.kind == "open" or all(any(map(_normalise, own)) for own in question.wordings)


def contains(text: str, golds: Iterable[str]) -> bool:
    """Whether text has one of the golds, ignoring case, punctuation and articles. A dash can also stand for a space."""
    forms = ((_normalise(gold, dash), _normalise(text, dash)) for gold in golds for dash in ("", " "))
    return any(gold and re.search(_pattern(gold), said) for gold, said in forms)


def figures_in(text: str) -> set[str]:
    """The numbers in a text, without their signs, units and separators of thousands."""
    return set(_FIGURE.findall(_normalise(text, " ")))


def yes_or_no(text: str) -> str | None:
    """Whichever of the two words comes first."""
    found = re.search(r"\b(?:yes|no)\b", text.casefold())
    return found[0] if found else None


def _pattern(gold: str) -> str:
    """The lookarounds keep 4 from being found in 24 or 4.5, and "ten" in "often". A word may have an ending."""
    before = r"(?<![\d.])" if gold[0].isdigit() else r"(?<![a-z])" if "a" <= gold[0] <= "z" else ""
    return before + re.escape(gold) + (r"(?![\d.])" if gold[-1].isdigit() else "")


def _normalise(text: str, dash: str = "") -> str:
    """Lower case, without articles, punctuation but a decimal point, or a decimal's last zeros. Dashes become dash."""

    def kept(match: re.Match[str]) -> str:
        category = unicodedata.category(mark := match[0])
        return dash if category == "Pd" or mark == "/" else "" if category.startswith("P") else mark

    text = re.sub(r"(?<![\d.])(\d[\d,]*)(?:\.0+|(\.\d*[1-9])0+)(?!\.?\d)", r"\1\2", text.casefold())
    words = re.sub(r"(?!(?<=\d)\.\d)[\W_]", kept, text).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))


def read_questions(path: StrPath) -> list[Question]:
    """Read JSON Lines of questions, or plain text with one question a line."""
    text = read_text(path)
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not str(path).lower().endswith((".jsonl", ".ndjson", ".json")) and not text.lstrip().startswith("{"):
        return [Question(line) for line in lines.values()]
    questions = []
    for number, line in lines.items():
        try:
            questions.append(msgspec.json.decode(line, type=Question))
            if not questions[-1].question.strip():
                raise msgspec.ValidationError("the question is empty")
        except msgspec.DecodeError as error:
            raise DocumentError(
                f'{display_name(path)}, line {number}: {error}. Write one {{"question": "..."}} a line.'
            ) from error
    return questions
