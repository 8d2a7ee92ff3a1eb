"""Steps 4 and 5: fit one head's bias and values by damped least squares."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.attention import logits_of
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT

DAMPING = 0.02
SMALLEST_WEIGHT = 0.05
# Neighbouring slots are solved together, and each block takes up what the earlier ones left (one Gauss-Seidel sweep).
# Time and memory then grow with the slots, not with their square.
BLOCK_SLOTS = 128
# The fit passes over the kept columns of P three times. Up to this many elements are held; more are computed anew.
HELD_ELEMENTS = 1 << 26


class Slots(NamedTuple):
    keys: Tensor  # [S, D]
    values: Tensor  # [S, D]
    bias: Tensor  # [S]


def fit_head(references: References, slots: Slots, softcap: float | None = None, damping: float = DAMPING) -> Slots:
    """Leave the keys, and move bias and values from where they are. All in float32."""
    k, v, bias = slots
    root, has_bias = references.weight.sqrt(), bool(bias.any())

    def columns() -> Iterator[tuple[slice, Tensor]]:
        """The kept columns of P a block at a time [Q, block], with each row scaled for weighted least squares."""
        shift = (root.log() - references.lse)[:, None]
        for start in range(0, len(k), BLOCK_SLOTS):
            block = slice(start, start + BLOCK_SLOTS)
            logits = logits_of(references.q, k[block], softcap).add_(shift)
            if has_bias:
                logits += bias[block]
            yield block, logits.clamp_(min=LOWEST_LOGIT).exp_()

    held = list(columns()) if len(root) * len(k) <= HELD_ELEMENTS else None
    rest_share = (references.rest_lse - references.lse).exp() * root
    missing = root - rest_share  # The document's share of attention that the slots do not carry yet.
    grams = []
    for _, p in held or columns():
        missing -= p.sum(dim=1)
        grams.append(p.T @ p)
    diagonal = torch.cat([gram.diagonal() for gram in grams])

    weight = torch.ones_like(diagonal)
    output = rest_share[:, None] * references.rest_output
    for (block, p), gram in zip(held or columns(), grams, strict=True):
        weight[block] = (1 + _solve(gram, p.T @ missing, diagonal.mean(), damping)).clamp(min=SMALLEST_WEIGHT)
        missing -= p @ (weight[block] - 1)
        output.addmm_(p, weight[block, None] * v[block])

    # Mass that is still missing shrinks the softmax's denominator, so the numerator has to shrink with it.
    residual = references.output * (root - missing)[:, None] - output
    values, mean = v.clone(), (diagonal * weight.square()).mean()
    for (block, p), gram in zip(held or columns(), grams, strict=True):
        w = weight[block, None]
        change = _solve(gram * w * w.T, w * (p.T @ residual), mean, damping)
        values[block] += change
        residual.addmm_(p, w * change, alpha=-1)
    return Slots(k, values, bias + weight.log())


def _solve(gram: Tensor, right: Tensor, mean_diagonal: Tensor, damping: float) -> Tensor:
    """The least-squares change, damped toward none. The constant keeps a head that no query looks at as it is."""
    return torch.linalg.solve(gram + torch.diag(damping * (gram.diagonal() + mean_diagonal) + 1e-12), right)
