"""Run the model on what has been planned."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvpack.api.answers import NO_MATCH, Answer, AnswerStream, make_answer
from kvpack.api.combining import plan_combined
from kvpack.api.planning import Planner, Request
from kvpack.api.reader import Options, Reader
from kvpack.errors import NoMatchError
from kvpack.runtime.context import Context
from kvpack.runtime.decoding import decode, decode_all, inputs_for, stop_ids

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
    requests, sampling = planner.requests(questions), _sampling(planner)
    answers = [NO_MATCH] * len(requests)
    for rows, context, turns in _batches(planner, requests):
        for row, token_ids in zip(rows, decode_all(planner.model, context, turns, **sampling), strict=True):
            answers[row] = make_answer(tokenizer, token_ids, sampling["stop"], requests[row].sources)
    return answers


def stream(reader: Reader, model: Any, tokenizer: Any, question: str | None, options: Options) -> AnswerStream:
    planner = Planner(reader, model, tokenizer, options)
    requests, sampling = planner.requests([question]), _sampling(planner)
    batches = list(_batches(planner, requests))
    tokens = (step[0][0] for _, context, turns in batches for step in decode(planner.model, context, turns, **sampling))
    return AnswerStream(tokenizer, tokens, sampling["stop"], requests[0].sources)


def _batches(planner: Planner, requests: list[Request]) -> Iterator[tuple[list[int], Context, list[list[int]]]]:
    """The numbers of questions that read the same parts, with their context and turns."""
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
                    yield [row], context, [turn]
            else:
                yield rows, *planner.plan(batch)


def _sampling(planner: Planner) -> dict[str, Any]:
    options = planner.options
    return {
        "stop": stop_ids(planner.model, planner.tokenizer),
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "generator": None if options.seed is None else torch.Generator().manual_seed(options.seed),
    }
