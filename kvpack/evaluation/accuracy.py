"""How often a session answers rightly, beside ordinary RAG on the same questions."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, NamedTuple

from kvpack.asking.answers import Answer
from kvpack.asking.finding import Finder
from kvpack.asking.options import Options
from kvpack.asking.session import MAX_BATCH, Session
from kvpack.asking.streams import answer_text
from kvpack.building.fidelity import ANSWER_TOKENS
from kvpack.checks import check_count
from kvpack.documents.questions import Question, check_gold
from kvpack.evaluation.rag import answer_prompts, prompt_of, rag_prompt
from kvpack.progress import Progress, silent
from kvpack.retrieval import models

RAG_PASSAGES = (1, 3, 5)
TIMED_QUESTIONS = 9


class _Written(NamedTuple):
    text: str
    num_tokens: int
    cited: str = ""
    """The first passage that it cites."""


_Answerer = Callable[[Sequence[str], int], list[_Written]]  # Takes the questions, and the longest answer.


@dataclass(frozen=True)
class Accuracy:
    """One way of answering the questions."""

    passages: int | None
    """How many passages ordinary RAG was given. None for the packs."""
    accuracy: float
    """The share of answers that contain a gold answer. A question that is declined counts as wrong."""
    f1: float
    answer_tokens: float
    """The mean length. Longer answers contain a gold answer more easily."""
    first_token_seconds: float
    """The median over a few of the questions, each asked alone, with the search."""
    answers: tuple[str, ...]
    are_right: tuple[bool, ...]
    cited: tuple[str, ...]
    """The first passage that each answer cites. It is empty where there is none, and for RAG."""

    def wins_over(self, other: "Accuracy") -> list[int]:
        """The numbers of the questions that this way got right and the other did not."""
        return [row for row, is_right in enumerate(self.are_right) if is_right and not other.are_right[row]]


def compare_with_rag(
    session: Session,
    questions: Sequence[Question],
    *,
    passages: Sequence[int] = RAG_PASSAGES,
    max_new_tokens: int = ANSWER_TOKENS,
    progress: Progress = silent,
    **options: Any,
) -> tuple[Accuracy, ...]:
    """First the packs, asked with these options, then ordinary RAG with each number of passages."""
    check_gold(questions)
    for count in passages:
        check_count(count, "passages", "passages")
    engine, source = session.engine, session.documents.part_source
    prompt, finder = prompt_of(engine, source), Finder(source, Options(**options))

    def from_packs(asked: Sequence[str], longest: int) -> list[_Written]:
        answers = session.ask_many(asked, max_new_tokens=longest, **options)
        return list(map(_written, answers))

    def from_passages(count: int) -> _Answerer:
        def answer(asked: Sequence[str], longest: int) -> list[_Written]:
            prompts = [rag_prompt(prompt, finder, question, count) for question in asked]
            written = answer_prompts(engine, prompts, longest)
            return [_Written(answer_text(engine, *pair), len(pair[1])) for pair in zip(prompts, written, strict=True)]

        return answer

    ways = {None: from_packs} | {count: from_passages(count) for count in passages}
    asked = [each.question for each in questions]
    written = {count: _answer_all(count, way, asked, max_new_tokens, progress) for count, way in ways.items()}
    return tuple(
        _scored(count, questions, written[count], _first_token_seconds(way, asked)) for count, way in ways.items()
    )


def _written(answer: Answer) -> _Written:
    text = "" if answer.finish_reason == "no_match" else answer.text
    return _Written(text, len(answer.token_ids), answer.citations[0].passage.text if answer.citations else "")


def _answer_all(
    passages: int | None, answer: _Answerer, asked: list[str], longest: int, progress: Progress
) -> list[_Written]:
    stage, written = "Asking the packs" if passages is None else f"RAG, the best {passages}", []
    for start in range(0, len(asked), MAX_BATCH):
        progress(stage, start, len(asked))
        written += answer(asked[start : start + MAX_BATCH], longest)
    progress(stage, len(asked), len(asked))
    return written


def _first_token_seconds(answer: _Answerer, asked: list[str]) -> float:
    seconds = []
    for question in asked[:: max(1, len(asked) // TIMED_QUESTIONS)][:TIMED_QUESTIONS]:
        models.forget_queries()
        start = time.perf_counter()
        answer([question], 1)
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def _scored(passages: int | None, questions: Sequence[Question], written: list[_Written], seconds: float) -> Accuracy:
    texts, lengths, cited = zip(*written, strict=True)
    are_right = tuple(bool(each.is_answered_by(text)) for each, text in zip(questions, texts, strict=True))
    f1 = mean(map(Question.f1, questions, texts))
    return Accuracy(passages, mean(map(float, are_right)), f1, mean(lengths), seconds, texts, are_right, cited)
