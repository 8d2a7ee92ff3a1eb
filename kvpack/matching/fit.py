"""Steps 4 and 5: fit bias and values by damped least squares, for many heads at once."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvpack.attention.attention import NEVER, logits_of
from kvpack.matching.heads import Heads, solve
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT

DAMPING = 0.02
SMALLEST_WEIGHT = 0.05
# Neighbouring slots are solved together, and each block takes up what the earlier ones left (one Gauss-Seidel sweep).
# Time and memory then grow with the slots, not with their square.
BLOCK_SLOTS = 128
# The fit passes over the kept columns of P three times. Up to this many elements are held; more are computed anew.
HELD_ELEMENTS = 1 << 26


def fit_heads(references: References, heads: Heads, softcap: float | None = None, damping: float = DAMPING) -> Heads:
    """Leave the keys, and move bias and values from where they are. All in float32."""
    k, v, bias, is_real = heads
    root, padded_bias = references.weight.sqrt()[..., None], bias.masked_fill(~is_real, NEVER)[:, None]

    def columns() -> Iterator[tuple[slice, Tensor]]:
        """The kept columns of P a block at a time [H, Q, block], with each row scaled for weighted least squares."""
        shift = root.log() - references.lse[..., None]
        for start in range(0, k.shape[1], BLOCK_SLOTS):
            block = slice(start, start + BLOCK_SLOTS)
            logits = logits_of(references.q, k[:, block], softcap).add_(shift).add_(padded_bias[..., block])
            yield block, logits.clamp_(min=LOWEST_LOGIT).exp_()

    held = list(columns()) if root.numel() * k.shape[1] <= HELD_ELEMENTS else None
    rest_share = (references.rest_lse - references.lse).exp()[..., None] * root
    missing = root - rest_share  # The document's share of attention that the slots do not carry yet.
    grams = []
    for _, p in held or columns():
        missing -= p.sum(dim=2, keepdim=True)
        grams.append(p.mT @ p)
    diagonal = torch.cat([gram.diagonal(dim1=1, dim2=2) for gram in grams], dim=1)

    weight, mean = torch.ones_like(diagonal)[..., None], heads.mean(diagonal)
    output = rest_share * references.rest_output
    for (block, p), gram in zip(held or columns(), grams, strict=True):
        weight[:, block] = (1 + _solve(gram, (missing.mT @ p).mT, mean, damping)).clamp(min=SMALLEST_WEIGHT)
        missing.baddbmm_(p, weight[:, block] - 1, alpha=-1)
        output.baddbmm_(p, weight[:, block] * v[:, block])

    # Mass that is still missing shrinks the softmax's denominator, so the numerator has to shrink with it.
    residual = references.output * (root - missing) - output
    values, mean = v.clone(), heads.mean(diagonal * weight[..., 0].square())
    for (block, p), gram in zip(held or columns(), grams, strict=True):
        w = weight[:, block]
        change = _solve(gram * w * w.mT, w * (p.mT @ residual), mean, damping)
        values[:, block] += change
        residual.baddbmm_(p, w * change, alpha=-1)
    return Heads(k, values, bias + weight[..., 0].log(), is_real)


def _solve(gram: Tensor, right: Tensor, mean_diagonal: Tensor, damping: float) -> Tensor:
    """The least-squares change, damped toward none. The constant keeps a head that no query looks at as it is."""
    ridge = damping * (gram.diagonal(dim1=1, dim2=2) + mean_diagonal[:, None]) + 1e-12
    return solve(gram + ridge.diag_embed(), right)
