"""Question files: JSON Lines, or plain text with a question a line."""

import msgspec

from kvpack.errors import DocumentError
from kvpack.format.container import StrPath
from kvpack.library.reading import display_name, read_text


class Question(msgspec.Struct, frozen=True):
    question: str
    answers: tuple[str, ...] = ()
    """Gold answers, of which a right answer contains one."""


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
