"""Step 2: how much each token of the document matters to one head."""

import math

from torch import Tensor

from kvpack.matching.attention import logits_of, tile_rows

# exp(-30) is nothing beside 1, and its square is still a normal float32. Denormal numbers slow many CPUs tenfold.
LOWEST_LOGIT = -30.0
# Every query that puts this share of its attention on the document is scored.
SURE_SHARE = 0.3
FEWEST_QUERIES = 16
_LOG2_E = math.log2(math.e)


def token_energy(
    q: Tensor, k: Tensor, lse: Tensor, shares: Tensor, counts: Tensor, softcap: float | None = None
) -> Tensor:
    """Each token's energy [T]: the sum over the queries of count × P², a tile at a time.

    q [Q, D] and k [T, D]. lse [Q] is of the whole softmax, so that a head that ignores the document scores low, and
    shares [Q] is how much of it falls on the document.
    """
    # A query adds at most its share squared, so those with a small share are thinned out and weighted up to match.
    chances = (shares / SURE_SHARE).square().clamp(max=1) * (counts > 0)
    chances = (chances * (FEWEST_QUERIES / chances.sum().clamp(min=1e-20)).clamp(min=1)).clamp(max=1)
    drawn = (chances.cumsum(dim=0) + 0.5).floor().diff(prepend=chances.new_zeros(1)).nonzero()[:, 0]
    # Doubled for the square, and in base 2, where the exponential is a third faster.
    q, shift, counts = q[drawn] * (2 * _LOG2_E), lse[drawn, None] * (2 * _LOG2_E), counts[drawn] / chances[drawn]
    energy, rows = lse.new_zeros(len(k)), tile_rows(len(k), q.device)
    buffer = k.new_empty((min(rows, len(q)), len(k)))
    for start in range(0, len(q), rows):
        tile = slice(start, start + rows)
        logits = logits_of(q[tile], k, softcap and 2 * softcap * _LOG2_E, buffer=buffer[: len(q[tile])])
        energy += counts[tile] @ logits.sub_(shift[tile]).clamp_(2 * LOWEST_LOGIT * _LOG2_E, 0).exp2_()
    return energy


def token_scores(energy: Tensor, v: Tensor, projection: Tensor | None, prior: float = 0.0) -> Tensor:
    """One layer's energy [H, T], values [H, T, D] and output projection [H × G × D, width] -> scores [H, T].

    A head that looked up the tokens that were asked about would look up the others too. So each token gets the share
    `prior` of its head's mean energy, in which the few tokens that every query looks at are capped.
    """
    energy = energy + prior * energy.clamp(max=energy.quantile(0.98, dim=-1, keepdim=True)).mean(dim=-1, keepdim=True)
    v = v.float()
    if projection is None:
        norms = v.norm(dim=-1)
    else:
        by_head = projection.float().view(len(v), -1, v.shape[-1], projection.shape[-1])
        norms = ((v @ (by_head @ by_head.mT).sum(dim=1)) * v).sum(dim=-1).clamp(min=0).sqrt()
    # Later layers write larger vectors into a larger residual stream, so only a norm's share of its layer compares.
    return energy.sqrt() * norms / norms.mean().clamp(min=1e-20)
