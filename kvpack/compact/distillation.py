"""Step 7: move the slots of all heads together, by gradient on the model's KL from its full-cache answers.

A head's own fit sees neither which of its errors matter, nor the errors that earlier layers pass on.
"""

import random
from dataclasses import replace

import torch
from torch import Tensor

from kvpack.attention.slots import Slots
from kvpack.compact.fidelity import Lesson, follow, mean_kl
from kvpack.compact.study import HeadGroup, Study
from kvpack.format.header import Settings
from kvpack.matching.refine import Descent
from kvpack.progress import Progress

BATCH_LESSONS = 4
# A step's size, as a share of a step of refining. A few answers give a far noisier gradient.
STEP_SCALE, PORTABLE_STEP_SCALE = 0.2, 0.06
WARM_UP_STEPS = 3
# Above this fidelity there is less left to gain than the steps' own noise.
ENOUGH = 0.99


def distil(study: Study, slots: Slots, groups: list[HeadGroup], settings: Settings, progress: Progress) -> Slots:
    """The slots with these groups' moved, if that does better on questions that were not learnt from."""
    num_steps, answers, device = study.effort.distil_steps, study.answers, groups[0].device

    def kl_of(tried: Slots) -> float:
        return mean_kl(study.model, study.context_with(tried), answers.checks)

    if not answers.checks or (before := kl_of(slots)) < (1 - ENOUGH) * study.kl_without_document:
        return slots
    has_bias = not settings.portable
    descents = [
        Descent(study.references_of(group), group.slots.read(slots, group.device), num_steps, has_bias=has_bias)
        for group in groups
    ]
    fixed = slots.to(device)

    def with_states(states: list[Tensor]) -> Slots:
        moved = replace(fixed, keys=fixed.keys.clone(), values=fixed.values.clone(), bias=fixed.bias.clone())
        for group, descent, state in zip(groups, descents, states, strict=True):
            group.slots.write(moved, descent.heads(state))
        return moved

    rng, scale = random.Random(settings.seed), PORTABLE_STEP_SCALE if settings.portable else STEP_SCALE
    order: list[Lesson] = []
    for step in range(num_steps):
        progress("Distilling", step, num_steps)
        if len(order) < BATCH_LESSONS:
            order += rng.sample(answers.lessons, len(answers.lessons))
        batch, order = order[:BATCH_LESSONS], order[BATCH_LESSONS:]
        with torch.enable_grad():
            leaves = [descent.state.detach().requires_grad_() for descent in descents]
            pairs = zip(batch, follow(study.model, study.context_with(with_states(leaves)), batch), strict=True)
            loss = torch.cat([lesson.divergence(log_probs) for lesson, log_probs in pairs]).sum()
            # Unlike backward, this leaves no gradient on the user's weights.
            gradients = torch.autograd.grad(loss, leaves)
        for descent, gradient in zip(descents, gradients, strict=True):
            descent.step(gradient, scale * min(1, (step + 1) / WARM_UP_STEPS))
    result = with_states([descent.state for descent in descents])
    is_better = all(descent.state.isfinite().all() for descent in descents) and kl_of(result) < before
    progress("Distilling", num_steps, num_steps)
    return result.to("cpu") if is_better else slots
