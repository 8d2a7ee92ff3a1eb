"""Question files: JSON Lines, or plain text with a question a line."""

import re
import unicodedata

import msgspec

from kvpack.documents.reading import display_name, read_text
from kvpack.errors import DocumentError
from kvpack.format.container import StrPath


class Question(msgspec.Struct, frozen=True):
    question: str
    answers: tuple[str, ...] = ()
    """Gold answers, of which a right answer contains one."""

    def is_answered_by(self, text: str) -> bool | None:
        """Whether text contains a gold answer, ignoring case, punctuation and articles. None if there is none."""
        golds = [gold for gold in map(_normalise, self.answers) if gold]
        # The digit guards keep 4 from being found in 24.
        patterns = (r"(?<!\d)" * gold[0].isdigit() + re.escape(gold) + r"(?!\d)" * gold[-1].isdigit() for gold in golds)
        return any(re.search(pattern, _normalise(text)) for pattern in patterns) if golds else None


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
