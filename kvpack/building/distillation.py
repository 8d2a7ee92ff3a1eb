"""Step 7: move the slots of all heads together, by gradient on the model's KL from its full-cache answers.

A head's own fit sees neither which of its errors matter, nor the errors that earlier layers pass on.
"""

import random

import torch

from kvpack.building.fidelity import Lesson, follow, mean_kl
from kvpack.building.study import Head, Study
from kvpack.format.header import Settings
from kvpack.matching.fit import Slots, join
from kvpack.matching.references import References
from kvpack.matching.refine import Descent, split
from kvpack.progress import Progress
from kvpack.runtime.context import Context, SlotLayer

BATCH_LESSONS = 4
# A step's size, against that of a head's own refinement. A few answers give a far noisier gradient.
STEP_SCALE, PORTABLE_STEP_SCALE = 0.2, 0.06
WARM_UP_STEPS = 3
# Above this fidelity there is less left to gain than the steps' own noise.
ENOUGH = 0.99


def distil(
    study: Study, slots: dict[Head, Slots], moved: list[Head], settings: Settings, progress: Progress
) -> dict[Head, Slots]:
    """New slots for the heads in `moved`, or none if they do no better on questions that were not learnt from."""
    num_steps, answers = study.effort.distil_steps, study.answers
    if not answers.checks or (before := _kl(study, slots)) < (1 - ENOUGH) * study.kl_without_document:
        return {}
    descents = {
        # Keys that are rounded already stay where they are.
        head: Descent(
            _references(study, head, slots),
            slots[head],
            num_steps,
            moves_keys=not settings.fits_rounding,
            has_bias=not settings.portable,
        )
        for head in moved
    }
    rng, scale = random.Random(settings.seed), PORTABLE_STEP_SCALE if settings.portable else STEP_SCALE
    order: list[Lesson] = []
    for step in range(num_steps):
        progress("Distilling", step, num_steps)
        if len(order) < BATCH_LESSONS:
            order += rng.sample(answers.lessons, len(answers.lessons))
        batch, order = order[:BATCH_LESSONS], order[BATCH_LESSONS:]
        with torch.enable_grad():
            leaves = {head: descent.joined.detach().requires_grad_() for head, descent in descents.items()}
            context = _context(study, slots | {head: split(leaf) for head, leaf in leaves.items()})
            pairs = zip(batch, follow(study.model, context, batch), strict=True)
            loss = torch.cat([lesson.divergence(log_probs) for lesson, log_probs in pairs]).sum()
            # Unlike backward, this leaves no gradient on the user's weights.
            gradients = torch.autograd.grad(loss, list(leaves.values()))
        for descent, gradient in zip(descents.values(), gradients, strict=True):
            descent.step(gradient, scale * min(1, (step + 1) / WARM_UP_STEPS))
    result = {head: split(descent.joined) for head, descent in descents.items()}
    is_better = _kl(study, slots | result) < before
    progress("Distilling", num_steps, num_steps)
    return result if is_better and all(descent.joined.isfinite().all() for descent in descents.values()) else {}


def _references(study: Study, head: Head, slots: dict[Head, Slots]) -> References:
    return study.layers[head[0]].references.head(head[1], slots[head].keys.device)


def _kl(study: Study, slots: dict[Head, Slots]) -> float:
    return mean_kl(study.model, _context(study, slots), study.answers.checks)


def _context(study: Study, slots: dict[Head, Slots]) -> Context:
    """The full cache, with the slots in place of the span in the layers that can shrink."""
    full, before, after = study.full, slice(study.span.start), slice(study.span.stop, None)
    layers = {}
    for layer in study.layers:
        heads = [(layer, index) for index in range(full.architecture.num_heads)]
        whole = [join(study.slots_at(head, before), slots[head], study.slots_at(head, after)) for head in heads]
        layers[layer] = SlotLayer([(k.to(full.dtype), v.to(full.dtype), bias) for k, v, bias in whole])
    return full.context(layers)
