"""How often a session's answers are usable, beside ordinary RAG and no model on the same questions."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from msgspec.structs import replace

from kvpack.ask.answers import Answer
from kvpack.ask.messages import checked
from kvpack.ask.options import Options
from kvpack.ask.session import MAX_BATCH, Session
from kvpack.checks import check_count
from kvpack.documents.questions import Question, check_gold
from kvpack.evaluation.exam import Marks, Reply, mark, room_for
from kvpack.evaluation.rag import answer_from_texts, best_sentence, find_passages, prompt_of
from kvpack.progress import Progress, silent
from kvpack.search import models

RAG_PASSAGES = (1, 3, 5)
SENTENCE_PASSAGES = 3  # With no model, the sentence is chosen from this many passages.
TIMED_QUESTIONS = 9

Answerer = Callable[[Sequence[Question], int], list[Reply]]  # Takes the questions, and the longest answer.

_UNASKED = Reply("", 0, has_ended=True)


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


def compare_with_rag(
    session: Session,
    questions: Sequence[Question],
    *,
    passages: Sequence[int] = RAG_PASSAGES,
    max_new_tokens: int | None = None,
    timed: bool = True,
    progress: Progress = silent,
    **options: Any,
) -> tuple[Accuracy, ...]:
    """First the packs, asked with these options, then ordinary RAG with each number of passages, and last no model.

    max_new_tokens takes the place of the exam's room. Without timed, the first token is not timed.
    """
    earlier = options.pop("messages", None) or ()
    questions = [replace(each, messages=(*earlier, *each.messages)) for each in check_gold(questions)]
    for each in questions:
        checked(each.messages, each.question)
    for count in passages:
        check_count(count, "passages", "passages")
    if max_new_tokens is not None:
        check_count(max_new_tokens, "max_new_tokens", "tokens")
    engine, source, reading = session.engine, session.documents.part_source, Options(**options)
    prompt, found = prompt_of(engine, source), dict[int, list[str]]()

    def search(question: Question) -> list[str]:
        if id(question) not in found:
            found[id(question)] = find_passages(source, reading, question, max([*passages, SENTENCE_PASSAGES]))
        return found[id(question)]

    def from_packs(asked: Sequence[Question], longest: int) -> list[Reply]:
        replies: dict[int, Reply] = {}
        for rows in _alike(repr(each.messages) for each in asked):
            texts, messages = [asked[row].question for row in rows], asked[rows[0]].messages
            answers = session.ask_many(texts, messages=messages, max_new_tokens=longest, **options)
            replies.update(zip(rows, map(_reply, answers), strict=True))
        return [replies[row] for row in range(len(asked))]

    def from_passages(count: int, asked: Sequence[Question], longest: int) -> list[Reply]:
        texts = ["\n\n".join(reversed(search(each)[:count])) for each in asked]  # The best is next to the question.
        return answer_from_texts(engine, prompt, asked, texts, longest)

    def from_sentences(asked: Sequence[Question], longest: int) -> list[Reply]:
        texts = [best_sentence(search(each)[:SENTENCE_PASSAGES], each.question) for each in asked]
        return [Reply(text, length := len(prompt.text(text)), length <= longest, not text) for text in texts]

    def first_token_seconds(answer: Answerer) -> float:
        seconds = []
        for question in questions[:: max(1, len(questions) // TIMED_QUESTIONS)][:TIMED_QUESTIONS]:
            models.forget_queries()
            found.clear()
            start = time.perf_counter()
            answer([question], 1)
            seconds.append(time.perf_counter() - start)
        return median(seconds)

    ways: dict[int | None, Answerer] = {None: from_packs}
    ways |= {count: functools.partial(from_passages, count) for count in passages}
    ways[0] = from_sentences
    marks = {
        count: examine(_label(count), way, questions, max_new_tokens, progress, asks_open=count is None)
        for count, way in ways.items()
    }
    return tuple(
        summarise(_label(count), count, marks[count], first_token_seconds(way) if timed else None)
        for count, way in ways.items()
    )


def examine(
    stage: str,
    answer: Answerer,
    questions: Sequence[Question],
    max_new_tokens: int | None = None,
    progress: Progress = silent,
    *,
    asks_open: bool = False,
) -> list[Marks]:
    """Ask the questions in batches that have the same room, and mark the replies."""
    asked = [row for row, each in enumerate(questions) if asks_open or each.kind != "open"]
    rooms, replies = [max_new_tokens or room_for(questions[row]) for row in asked], dict[int, Reply]()
    for group in _alike(rooms):
        for start in range(0, len(group), MAX_BATCH):
            progress(stage, len(replies), len(asked))
            rows = [asked[at] for at in group[start : start + MAX_BATCH]]
            replies.update(zip(rows, answer([questions[row] for row in rows], rooms[group[0]]), strict=True))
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


def _label(passages: int | None) -> str:
    return {None: "The packs", 0: "No model", 1: "RAG, 1 passage"}.get(passages, f"RAG, {passages} passages")


def _reply(answer: Answer) -> Reply:
    is_declined = answer.finish_reason == "no_match"
    return Reply(
        "" if is_declined else answer.text,
        len(answer.token_ids),
        has_ended=answer.finish_reason == "stop",
        is_declined=is_declined,
        is_marked=answer.is_open or bool(answer.unsupported),
        cited=answer.citations[0].passage.text if answer.citations else "",
        read=() if is_declined else tuple(source.name or "" for source in answer.sources),
    )


def _alike(keys: Iterable[object]) -> list[list[int]]:
    """The positions of the keys, with those of equal keys together."""
    groups: dict[object, list[int]] = {}
    for at, key in enumerate(keys):
        groups.setdefault(key, []).append(at)
    return list(groups.values())


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0])
