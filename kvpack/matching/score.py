"""Step 2: how much each token of the document matters to one head."""

import math

import torch
from torch import Tensor

from kvpack.matching.attention import Partial, logits_of, tile_rows

# exp(-30) is nothing beside 1, and its square is still a normal float32. Denormal numbers slow many CPUs tenfold.
LOWEST_LOGIT = -30.0
_LOG2_E = math.log2(math.e)


def scan(
    q: Tensor, k: Tensor, v: Tensor, rest_lse: Tensor, counts: Tensor, softcap: float | None = None
) -> tuple[Partial, Tensor]:
    """Attend to the document and score its tokens in one pass, a tile of queries at a time.

    q [Q, D], k and v [T, D], rest_lse and counts [Q] -> the attention, and each token's energy [T]: the sum of
    count × P², where P is under the whole softmax, so that a head that ignores the document scores low.
    """
    output = torch.empty_like(q, dtype=torch.float32)
    lse = torch.empty_like(rest_lse)
    energy = rest_lse.new_zeros(len(k))
    rows = tile_rows(len(k), q.device)
    buffer = k.new_empty((min(rows, len(q)), len(k)))
    for start in range(0, len(q), rows):
        tile = slice(start, start + rows)
        # In base 2, where the exponential is a third faster.
        weights = logits_of(q[tile] * _LOG2_E, k, softcap and softcap * _LOG2_E, buffer=buffer[: len(q[tile])])
        peak = weights.amax(dim=-1, keepdim=True)
        total = weights.sub_(peak).clamp_(min=LOWEST_LOGIT * _LOG2_E).exp2_().sum(dim=-1, keepdim=True)
        output[tile] = (weights.to(v.dtype) @ v) / total
        lse[tile] = (peak / _LOG2_E + total.log())[:, 0]
        scale = (lse[tile] - rest_lse[tile]).sigmoid() / total[:, 0]
        energy += (counts[tile] * scale.square()) @ weights.square_()
    return Partial(output, lse), energy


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
