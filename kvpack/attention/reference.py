"""Attention over flat slots in the plainest way: one head at a time, in float64 on the CPU.

The tests and kvpack doctor compare the fast kernels with it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvpack.attention.arrays import NEVER, Partial
from kvpack.attention.slots import Slots
from kvpack.native.program import SHARPNESS


def attend_head(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0.0, softcap: float | None = None) -> Partial:
    """q [Q, D], k and v [S, D], bias [S] or [Q, S]."""
    q, k, v, bias = (torch.as_tensor(each).cpu().double() for each in (q, k, v, bias))
    logits = q @ k.T
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    return Partial((logits + bias).softmax(dim=-1) @ v, (logits + bias).logsumexp(dim=-1).clamp(min=NEVER))


def attend_slots(q: Tensor, slots: Slots, softcap: float | None = None) -> Partial:
    """q [H, Q, D], and one layer's slots."""
    heads = zip(q, slots.split(1), strict=True)
    return stack([attend_head(own, head.keys, head.values, head.bias, softcap) for own, head in heads])


def blend(parts: Sequence[Partial], weights: Sequence[float]) -> Partial:
    """Attention over joined parts, whose mass is a weighted power mean of theirs."""
    outputs, lses = stack(parts)
    logits = SHARPNESS * lses + torch.tensor(weights).log().view(-1, *[1] * (lses.dim() - 1))
    return Partial((logits.softmax(dim=0)[..., None] * outputs).sum(dim=0), logits.logsumexp(dim=0) / SHARPNESS)


def stack(partials: Sequence[Partial]) -> Partial:
    return Partial(torch.stack([each.output for each in partials]), torch.stack([each.lse for each in partials]))
