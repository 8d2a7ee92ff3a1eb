"""Run the model on what has been planned."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kvpack.api.answers import NO_MATCH, Answer
from kvpack.api.combining import plan_combined
from kvpack.api.drafts import AnswerStream, Draft
from kvpack.api.planning import Planner, Request
from kvpack.api.reader import Options, Reader
from kvpack.errors import NoMatchError
from kvpack.runtime.cache import Seat
from kvpack.runtime.context import Context
from kvpack.runtime.decoding import Turn, run
from kvpack.runtime.inputs import inputs_for, stop_ids
from kvpack.runtime.sampling import Sampling

MAX_BATCH = 64


def prepare(
    reader: Reader, model: Any, tokenizer: Any, questions: Sequence[str | None], options: Options
) -> dict[str, Any]:
    planner = Planner(reader, model, tokenizer, options)
    requests = planner.requests(questions)
    for request in requests:
        if not request.choices:
            question = request.conversation[-1]["content"]
            raise NoMatchError(f"No part has any word of {question[:60]!r}. Use other words, or choose the parts.")
    return inputs_for(planner.model, *planner.plan(requests))


def answer_many(
    reader: Reader, model: Any, tokenizer: Any, questions: Sequence[str | None], options: Options
) -> list[Answer]:
    planner = Planner(reader, model, tokenizer, options)
    requests = planner.requests(questions)
    answers = [NO_MATCH] * len(requests)
    for rows, drafts in _batches(planner, requests):
        for _ in _write(planner, drafts):
            pass
        for row, draft in zip(rows, drafts, strict=True):
            assert draft.answer is not None
            answers[row] = draft.answer
    return answers


def stream(reader: Reader, model: Any, tokenizer: Any, question: str | None, options: Options) -> AnswerStream:
    planner = Planner(reader, model, tokenizer, options)
    drafts = [draft for _, batch in _batches(planner, planner.requests([question])) for draft in batch]
    return stream_of(planner, drafts[0] if drafts else None)


def stream_of(
    planner: Planner, draft: Draft | None, on_end: Callable[[Answer], None] = lambda answer: None
) -> AnswerStream:
    """There is no draft where nothing matched."""
    return AnswerStream(draft, iter([NO_MATCH.text]) if draft is None else _write(planner, [draft]), on_end)


def drafts_for(planner: Planner, requests: Sequence[Request], context: Context, turns: list[list[int]]) -> list[Draft]:
    options, stop = planner.options, stop_ids(planner.model, planner.tokenizer)
    drafts = []
    for row, (request, token_ids) in enumerate(zip(requests, turns, strict=True)):
        # Each has a generator of its own, so that its answer does not depend on the others in the batch.
        generator = None if options.seed is None else torch.Generator().manual_seed(options.seed)
        sampling = Sampling(stop, options.max_new_tokens, options.temperature, options.top_p, generator)
        turn = Turn(Seat(context, row), token_ids, sampling)
        drafts.append(Draft(turn, planner.tokenizer, options.stop_texts, request.sources))
    return drafts


def _write(planner: Planner, drafts: list[Draft]) -> Iterator[str]:
    for step in run(planner.model, [draft.turn for draft in drafts]):
        yield from [drafts[index].advance() for index in step]


def _batches(planner: Planner, requests: list[Request]) -> Iterator[tuple[list[int], list[Draft]]]:
    """The numbers of questions that read the same parts, with their drafts."""
    options = planner.options
    groups: dict[object, list[int]] = {}
    for row, request in enumerate(requests):
        if keys := tuple(choice.key for choice in request.choices):
            groups.setdefault(keys if options.exact else frozenset(keys), []).append(row)
    for group in groups.values():
        for rows in (group[start : start + MAX_BATCH] for start in range(0, len(group), MAX_BATCH)):
            batch = [requests[row] for row in rows]
            if options.all_parts and len(batch[0].choices) > 1:
                for row, (context, turn) in zip(rows, plan_combined(planner, batch), strict=True):
                    yield [row], drafts_for(planner, [requests[row]], context, [turn])
            else:
                yield rows, drafts_for(planner, batch, *planner.plan(batch))
