"""Step 1: run the probes against the full cache, while its layers record them."""

from itertools import count
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from kvpack.compact.effort import Effort
from kvpack.compact.fidelity import ANSWER_TOKENS, Exchange, Lesson, write_answers
from kvpack.compact.probe_texts import Probes
from kvpack.compact.recording import recorded_as
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.inputs import inputs_for
from kvpack.progress import Progress

BATCH_TOKENS = 512  # Of quoted probes. Larger batches hold more padding.
BATCH_ANSWERED = 48
TEMPERATURE = 0.7
EXPECTED_WEIGHT = 4.0  # How many made-up questions one of the user's own counts for.


class Answers(NamedTuple):
    """The full cache's answers to the probes."""

    lessons: list[Lesson]
    """To the probes that were recorded. Empty unless the effort distils."""
    checks: list[Exchange]
    held_back: list[Exchange]


def quote(model: PreTrainedModel, context: Context, turns: list[list[int]], progress: Progress) -> None:
    total, done = sum(map(len, turns)), 0
    for batch in _batches(turns, max(1, BATCH_TOKENS * len(turns) // max(total, 1))):
        progress("Probing the passages", done, total)
        model.base_model(**inputs_for(model, recorded_as(context, weight=1), batch), use_cache=True)
        done += sum(map(len, batch))
        progress("Probing the passages", done, total)


def answer(
    model: PreTrainedModel,
    context: Context,
    probes: Probes,
    effort: Effort,
    stop: set[int],
    generator: torch.Generator,
    progress: Progress,
) -> Answers:
    sampled, expected = _batches(probes.sampled, BATCH_ANSWERED), _batches(probes.expected, BATCH_ANSWERED)
    total, steps = effort.answer_tokens * (1 + len(sampled)) + ANSWER_TOKENS * len(expected), count()
    lessons: list[Lesson] = []

    def report() -> None:
        progress("Answering probes", next(steps), total + 1)

    def run(fitted: list[list[int]], weight: float, *, with_others: bool = False, **options: Any) -> list[Exchange]:
        """Returns the answers to the others: the checks, and then the held-back probes."""
        turns, contexts = list(fitted), [recorded_as(context, weight=weight)] * len(fitted)
        if with_others:
            turns += probes.checks + probes.held_back
            contexts += [recorded_as(context, is_check=True)] * len(probes.checks)
            contexts += [recorded_as(context)] * len(probes.held_back)
        first = 0 if effort.distil_steps else len(fitted)
        exchanges = write_answers(model, contexts, turns, stop, first_kept=first, on_step=report, **options)
        lessons.extend(map(Lesson.of, exchanges[: len(fitted) - first]))
        return exchanges[len(fitted) - first :]

    report()
    # Questions that are not fitted on ride in the first batch, since a step costs little more for them.
    unseen = run(probes.answered, 1, with_others=True, max_new_tokens=effort.answer_tokens)
    for batch in sampled:
        run(batch, 1, max_new_tokens=effort.answer_tokens, temperature=TEMPERATURE, generator=generator)
    for batch in expected:
        run(batch, EXPECTED_WEIGHT)
    progress("Answering probes", total + 1, total + 1)
    return Answers(lessons, unseen[: len(probes.checks)], unseen[len(probes.checks) :])


def _batches(turns: list[list[int]], size: int) -> list[list[list[int]]]:
    return [turns[start : start + size] for start in range(0, len(turns), size)]
