"""A start for heads with very few slots: each slot stands for a cluster of similar keys, not for one token."""

import torch
from torch import Tensor

from kvpack.attention.attention import NEVER, logits_of
from kvpack.attention.device import tile_rows
from kvpack.matching.heads import Heads
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT

ROUNDS = 4
MASS_QUERIES = 256


def cluster_heads(
    references: References,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    seeds: Tensor,
    is_real: Tensor,
    softcap: float | None = None,
) -> Heads:
    """k-means, weighted by score.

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

    for _ in range(ROUNDS):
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
