"""Add text to a part: read it behind the part's slots, which stay as they are, and compact it alone."""

from dataclasses import replace

import msgspec
import torch
from transformers import PreTrainedModel

from kvpack.building.assembly import FittedPart, estimate_of, finish_part, mean_estimate
from kvpack.building.compaction import compact
from kvpack.building.effort import effort_for
from kvpack.building.layout import Layout, token_lengths
from kvpack.building.stretch import Stretch
from kvpack.building.study import evaluating, study_part
from kvpack.format.header import Settings
from kvpack.matching.budget import ratio_of, slots_per_head
from kvpack.progress import Progress
from kvpack.runtime.context import Context
from kvpack.runtime.prefill import prefill, read_on
from kvpack.runtime.prompt import Prompt


def continuation(part: FittedPart, text: str, prompt: Prompt, prefix_ids: list[int]) -> Layout:
    """The new text, after the white space at the part's end, which no token stands for yet."""
    text = part.text[len(part.text.rstrip()) :] + text
    token_ids, ends = prompt.continuation(text)
    return Layout(text, None, prompt, prefix_ids, token_ids, token_lengths(ends, text), 0)


def extend_part(
    model: PreTrainedModel, part: FittedPart, context: Context, new: Layout, settings: Settings, progress: Progress
) -> FittedPart:
    """context holds the part, and new is its continuation."""
    num_old, num_new = part.info.tokens, len(new.token_ids)
    # What the longer part may have more, but never nothing.
    per_head = max(1, slots_per_head(settings.ratio, num_old + num_new) - slots_per_head(settings.ratio, num_old))
    fitting = msgspec.structs.replace(settings, ratio=ratio_of(per_head, num_new), bits=max(settings.bits, 16))
    new = replace(new, num_recent=min(settings.keep_recent, per_head))
    with evaluating(model):
        progress("Reading the document", 0, 1)
        full = read_on(model, prefill(model, []).behind(context), new.token_ids)
        study = study_part(
            model, new, fitting, progress=progress, full=full, effort=effort_for(settings.effort, num_old + num_new)
        )
        slots = compact(study, fitting, progress)
        progress("Measuring fidelity", 0, 1)
        estimate = mean_estimate((part.info.estimate, num_old), (estimate_of(study, slots.behind(context)), num_new))
        progress("Measuring fidelity", 1, 1)

    old, text = part.read(), part.text.rstrip()
    assert old.token_ids is not None and old.token_lengths is not None
    lengths, num_spaces = old.token_lengths.tolist(), len(part.text) - len(text)
    lengths[-1] -= num_spaces
    span = part.info.span and (part.info.span[0], part.info.span[1] - num_spaces + len(new.text))
    ids = old.token_ids.tolist() + new.token_ids
    whole = replace(new, text=text + new.text, span=span, token_ids=ids, token_lengths=lengths + new.token_lengths)
    slots = Stretch.stored(old, slots.architecture, num_old, torch.float32).then(slots)
    return finish_part(slots.tensors(settings.bits), whole, estimate, settings.ratio)
