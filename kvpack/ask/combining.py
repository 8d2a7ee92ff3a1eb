"""Answer from every part in turn, and then from those answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvpack.ask.choosing import Choice
from kvpack.ask.streams import answer_text
from kvpack.compact.limits import room_for
from kvpack.engines.engine import Engine
from kvpack.engines.plan import Plan, Segment
from kvpack.engines.prompt import Prompt
from kvpack.engines.turns import Sampling, answers_of, turns_behind
from kvpack.progress import Progress

NOTE_TOKENS = 128
# More notes than this are combined in groups first. Small models lose track of a longer list.
GROUP_TOKENS = 2048
_OPENING = "Notes on each part of the document, in order:"


def combine(
    engine: Engine,
    prompt: Prompt,
    choices: Sequence[Choice],
    plans_for: Callable[[Choice], list[Plan]],
    progress: Progress,
) -> list[Plan]:
    """For each question, a plan that reads its notes. plans_for gives their plans for one part, the only one in use."""
    firsts, opening = plans_for(choices[0]), prompt.document(_OPENING)[0]
    room = min(GROUP_TOKENS, room_for(engine.architecture, len(firsts[0].prefix_ids), 0)) - len(opening)
    longest = max(2, min(NOTE_TOKENS, room // 4))

    def write_notes(plans: list[Plan]) -> list[list[int]]:
        turns, sampling = [plan.turn for plan in plans], Sampling(engine.stop_ids, longest)
        answers = answers_of(engine.batch(), turns_behind(engine.contexts(plans), turns, sampling))
        texts = (answer_text(engine, turn, token_ids).strip() for turn, token_ids in zip(turns, answers, strict=True))
        return [prompt.text(f"\n\n{text}")[:longest] for text in texts]

    def reading(plan: Plan, notes: Sequence[list[int]]) -> Plan:
        return replace(plan, segments=(Segment((*opening, *(token for note in notes for token in note))),))

    by_part = []
    for done, choice in enumerate(choices):
        progress("Asking each part", done, len(choices))
        by_part.append(write_notes(plans_for(choice)))
    progress("Asking each part", len(choices), len(choices))
    plans, size = [], max(2, room // longest)
    for plan, notes in zip(firsts, map(list, zip(*by_part, strict=True)), strict=True):
        while len(notes) > 1 and sum(map(len, notes)) > room:
            notes = [write_notes([reading(plan, notes[at : at + size])])[0] for at in range(0, len(notes), size)]
        plans.append(reading(plan, notes))
    return plans
