"""A start for a head with very few slots: each stands for a cluster of similar keys, not for one token."""

import torch
from torch import Tensor

from kvpack.attention.attention import logits_of, tile_rows
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT
from tests.matching.per_head.fit import Slots

ROUNDS = 4
MASS_QUERIES = 256


def cluster_head(
    references: References, k: Tensor, v: Tensor, scores: Tensor, seeds: Tensor, softcap: float | None = None
) -> Slots:
    """k and v [T, D], scores [T], and the tokens that the clusters start from [S]. k-means, weighted by score."""
    # Two keys are similar if the queries give them similar logits, which is this covariance's distance.
    covariance = references.q.T.cov(correction=0, aweights=references.stake * references.weight)
    variances, axes = torch.linalg.eigh(covariance.cpu())
    points = (k - k.mean(dim=0)) @ (axes * variances.clamp(min=0).sqrt()).to(k.device)
    weights = scores / scores.max().clamp(min=1e-30) + 1e-9
    centres, rows = points[seeds], tile_rows(len(seeds), k.device)
    for _ in range(ROUNDS):
        offsets = -centres.square().sum(dim=1) / 2
        nearest = torch.cat([torch.addmm(offsets, tile, centres.T).argmax(dim=1) for tile in points.split(rows)])
        nearest[seeds] = torch.arange(len(seeds), device=k.device)  # No cluster is ever empty.
        shares = weights / _sums(weights, nearest)[nearest]
        centres = _sums(shares[:, None] * points, nearest)
    keys, values = (_sums(shares[:, None] * states, nearest) for states in (k, v))

    some = References(*(tensor[:: max(1, len(tensor) // MASS_QUERIES)] for tensor in references))

    def mass(of: Tensor) -> Tensor:
        return some.weight @ logits_of(some.q, of, softcap).sub_(some.lse[:, None]).clamp_(LOWEST_LOGIT, 0).exp_()

    return Slots(keys, values, (_sums(mass(k), nearest) / mass(keys)).log())


def _sums(tensor: Tensor, clusters: Tensor) -> Tensor:
    """tensor [T, ...] and each token's cluster [T] -> [S, ...]. Unlike index_add, this is repeatable on CUDA."""
    sums = tensor.new_zeros(int(clusters.max()) + 1, *tensor.shape[1:])
    return (
        sums.index_put_((clusters,), tensor, accumulate=True)
        if tensor.is_cuda
        else sums.index_add_(0, clusters, tensor)
    )
