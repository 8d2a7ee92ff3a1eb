"""Step 3: one budget over all layers and heads."""

import math
from fractions import Fraction

import torch
from torch import Tensor

# Every head is sure of this much of an equal share. A head that spreads its attention scores low on every token, yet
# needs a few slots to carry its average. At ratio 0.05 this took a fifth to a half off the KL.
FLOOR = 0.2
LOW_FLOOR = 0.07  # At larger ratios this is as many slots, and more would be missed by the heads that look things up.


def slots_per_head(ratio: float, num_tokens: int) -> int:
    """ceil(ratio × tokens), for the ratio as written: in floats, 0.07 × 100 would round up to 8."""
    return math.ceil(Fraction(str(ratio)) * num_tokens)


def ratio_of(per_head: int, num_tokens: int) -> float:
    """The shortest decimal that gives exactly this budget."""
    ratios = (per_head * 10**digits // num_tokens / 10**digits for digits in range(8))
    return next(ratio for ratio in ratios if slots_per_head(ratio, num_tokens) == per_head)


def keep_best(scores: Tensor, num_slots: int, floor_share: float = FLOOR) -> Tensor:
    """scores [L, H, T] -> a mask of the same shape with exactly num_slots set. Ties go to the earlier token."""
    num_heads = scores.shape[0] * scores.shape[1]
    floor = math.ceil(floor_share * (num_slots // num_heads))
    scores = scores.scatter(-1, scores.argsort(descending=True, stable=True)[..., :floor], math.inf)
    best = scores.flatten().argsort(descending=True, stable=True)[:num_slots]
    kept = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    kept[best] = True
    return kept.view_as(scores)
