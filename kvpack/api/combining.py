"""Answer from every part in turn, and then from those answers."""

from collections.abc import Sequence
from dataclasses import replace

from kvpack.api.drafts import text_of
from kvpack.api.planning import Planner, Request
from kvpack.building.layout import room_for
from kvpack.runtime.architecture import architecture_of
from kvpack.runtime.context import Context
from kvpack.runtime.decoding import decode
from kvpack.runtime.inputs import stop_ids
from kvpack.runtime.sampling import Sampling

NOTE_TOKENS = 128
# More notes than this are combined in groups first. Small models lose track of a longer list.
GROUP_TOKENS = 2048
_OPENING = "Notes on each part of the document, in order:"


def plan_combined(planner: Planner, requests: Sequence[Request]) -> list[tuple[Context, list[int]]]:
    """For each request, a context of its notes, and its turn. Only one part is in use at a time."""
    model, choices, progress = planner.model, requests[0].choices, planner.options.progress
    first = planner.open(choices[:1])[0]
    prompt, stop = planner.prompt(first), stop_ids(model, planner.tokenizer)
    opening = prompt.document(_OPENING)[0]
    room = min(GROUP_TOKENS, room_for(architecture_of(model.config), first._header.prefix.tokens, 0)) - len(opening)
    longest = max(2, min(NOTE_TOKENS, room // 4))

    def write_notes(context: Context, turns: list[list[int]]) -> list[list[int]]:
        answers = decode(model, context, turns, Sampling(stop, longest))
        texts = (text_of(planner.tokenizer, token_ids, stop).strip() for token_ids in answers)
        return [prompt.text(f"\n\n{text}")[:longest] for text in texts]

    def read(notes: Sequence[list[int]]) -> Context:
        return planner.read_text(first, opening + [token for note in notes for token in note])

    by_part = []
    for done, choice in enumerate(choices):
        progress("Asking each part", done, len(choices))
        by_part.append(write_notes(*planner.plan([replace(request, choices=[choice]) for request in requests])))
    progress("Asking each part", len(choices), len(choices))
    plans = []
    for request, notes in zip(requests, map(list, zip(*by_part, strict=True)), strict=True):
        turn, size = prompt.turn(request.conversation), max(2, room // longest)
        while len(notes) > 1 and sum(map(len, notes)) > room:
            notes = [write_notes(read(notes[at : at + size]), [turn])[0] for at in range(0, len(notes), size)]
        plans.append((read(notes), turn))
    return plans
