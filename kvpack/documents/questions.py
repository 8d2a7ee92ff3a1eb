"""Question files: JSON Lines, or plain text with a question a line."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import msgspec

from kvpack.documents.reading import display_name, read_text
from kvpack.errors import DocumentError, OptionError
from kvpack.format.container import StrPath


class Question(msgspec.Struct, frozen=True):
    question: str
    answers: tuple[str, ...] = ()
    """Gold answers, of which a right answer contains one."""

    def is_answered_by(self, text: str) -> bool | None:
        """Whether text contains a gold answer, ignoring case, punctuation and articles. None if there is none."""
        golds = [gold for gold in map(_normalise, self.answers) if gold]
        return any(re.search(_pattern(gold), _normalise(text)) for gold in golds) if golds else None

    def f1(self, text: str) -> float:
        """The F1 between the words of text and those of the closest gold answer, as SQuAD defines it."""
        said, golds = Counter(_normalise(text).split()), [Counter(_normalise(each).split()) for each in self.answers]
        return max((2 * (said & gold).total() / (said.total() + gold.total()) for gold in golds if gold), default=0.0)


def check_gold(questions: Sequence[Question] | None) -> list[Question]:
    has_gold = (isinstance(each, Question) and each.is_answered_by("") is not None for each in questions or ())
    if not questions or not all(has_gold):
        raise OptionError(
            'Accuracy needs questions that each have a gold answer. Write {"question": "Who?", "answers": ["Idra"]} on '
            "each line of a file, and name it with --questions."
        )
    return list(questions)


def _pattern(gold: str) -> str:
    """The guards keep 4 from being found in 24."""
    before, after = r"(?<!\d)" if gold[0].isdigit() else "", r"(?!\d)" if gold[-1].isdigit() else ""
    return before + re.escape(gold) + after


def _normalise(text: str) -> str:
    words = "".join(c for c in text.casefold() if not unicodedata.category(c).startswith("P")).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))


def read_questions(path: StrPath) -> list[Question]:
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
