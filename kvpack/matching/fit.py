"""Steps 4 and 5: fit bias and values by damped least squares, for many heads at once.

The fit starts from the kept tokens, or in heads with very few slots from clusters of tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvpack.attention.arrays import NEVER
from kvpack.attention.attention import logits_of, tile_rows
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
CLUSTER_ROUNDS = 4
MASS_QUERIES = 256  # About this many queries measure each cluster's share of attention, which sets its bias.


def fit_heads(references: References, heads: Heads, softcap: float | None = None, damping: float = DAMPING) -> Heads:
    """Leave the keys, and move bias and values from where they are. All in float32."""
    k, v, bias, is_real = heads
    root, masked_bias = references.weight.sqrt()[..., None], heads.masked_bias()

    def columns() -> Iterator[tuple[slice, Tensor]]:
        """The kept columns of P a block at a time [H, Q, block], with each row scaled for weighted least squares."""
        shift = root.log() - references.lse[..., None]
        for start in range(0, k.shape[1], BLOCK_SLOTS):
            block = slice(start, start + BLOCK_SLOTS)
            logits = logits_of(references.q, k[:, block], softcap).add_(shift).add_(masked_bias[..., block])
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


def cluster_heads(
    references: References,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    seeds: Tensor,
    is_real: Tensor,
    softcap: float | None = None,
) -> Heads:
    """Slots that each stand for a cluster of similar keys, found by k-means weighted by score.

    k and v [H, T, D], and scores [H, T]. seeds [H, S] are the tokens that the clusters start from, where is_real.
    """
    num_heads, num_slots = seeds.shape
    # Two keys are similar if the queries give them similar logits, which is this covariance's distance.
    chances = references.chances()[..., None]
    centred = references.q - (chances * references.q).sum(dim=1, keepdim=True)
    covariance, points = (chances * centred).mT @ centred, k - k.mean(dim=1, keepdim=True)
    weights = scores / scores.amax(dim=1, keepdim=True).clamp(min=1e-30) + 1e-9
    centres, rows = points.take_along_dim(seeds[..., None], dim=1), tile_rows(seeds.numel(), k.device)
    heads, own = is_real.nonzero().T
    first_cluster = num_slots * torch.arange(num_heads, device=k.device)[:, None]

    def sums(tensor: Tensor) -> Tensor:
        """[H, T, ...] -> [H, S, ...], over each cluster."""
        flat, clusters = tensor.flatten(0, 1), (first_cluster + nearest).flatten()
        total = flat.new_zeros(seeds.numel(), *flat.shape[1:])
        # On CUDA, only index_put is repeatable.
        total = total.index_put_((clusters,), flat, True) if k.is_cuda else total.index_add_(0, clusters, flat)
        return total.unflatten(0, seeds.shape)

    for _ in range(CLUSTER_ROUNDS):
        directions = centres @ covariance
        offsets = ((directions * centres).sum(dim=2) / -2).masked_fill(~is_real, NEVER)[:, None]
        tiles = [torch.baddbmm(offsets, tile, directions.mT).argmax(dim=2) for tile in points.split(rows, dim=1)]
        nearest = torch.cat(tiles, dim=1)
        nearest[heads, seeds[heads, own]] = own  # No cluster is ever empty.
        shares = (weights / sums(weights).gather(1, nearest))[..., None]
        centres = sums(shares * points)
    keys, values = sums(shares * k), sums(shares * v)

    some = References(*(tensor[:, :: max(1, tensor.shape[1] // MASS_QUERIES)] for tensor in references))

    def mass(of: Tensor) -> Tensor:
        attention = logits_of(some.q, of, softcap).sub_(some.lse[..., None]).clamp_(LOWEST_LOGIT, 0).exp_()
        return (some.weight[:, None] @ attention)[:, 0]

    return Heads(keys, values, (sums(mass(k)) / mass(keys)).log().masked_fill(~is_real, 0), is_real)
