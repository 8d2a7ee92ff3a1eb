"""Steps 2 and 3: score how much each token matters to each head, and share one budget of slots among all heads."""

import math
from fractions import Fraction

import torch
from torch import Tensor

from kvpack.attention.attention import logits_of, takes_cpu_path, tile_rows

# exp(-30) is nothing beside 1, and its square is still a normal float32. Denormal numbers slow many CPUs tenfold.
LOWEST_LOGIT = -30.0
# Every query that puts this share of its attention on the document is scored.
SURE_SHARE = 0.3
FEWEST_QUERIES = 16
_CERTAIN = 1 << 24  # The whole number that stands for a probability of 1.
_LOG2_E = math.log2(math.e)

# Every head is sure of this much of an equal share. A head that spreads its attention scores low on every token, yet
# needs a few slots to carry its average. At ratio 0.05 this took a fifth to a half off the KL.
FLOOR = 0.2
LOW_FLOOR = 0.07  # For larger ratios, where a higher floor would take slots from the heads that look things up.


def token_energy(
    q: Tensor, k: Tensor, lse: Tensor, shares: Tensor, counts: Tensor, softcap: float | None = None
) -> Tensor:
    """Each token's energy [H, T]: the sum over the queries of count × P², a tile at a time.

    q [H, Q, D], k [H, T, D] and counts [Q] or [H, Q]. lse [H, Q] is of the whole softmax, so that a head that
    ignores the document scores low, and shares [H, Q] is how much of it falls on the document.
    """
    weights = _thinned(shares, counts)
    order = (weights > 0).sort(dim=1, descending=True, stable=True).indices
    num_drawn = (weights > 0).sum(dim=1).tolist()
    order = order[:, : max(num_drawn)]
    # Doubled for the square, and in base 2, where the exponential is a third faster.
    q = q.take_along_dim(order[..., None], dim=1).float() * (2 * _LOG2_E)
    shifts, weights = lse.gather(1, order)[..., None] * (2 * _LOG2_E), weights.gather(1, order)[:, None]
    energy, softcap = lse.new_zeros(len(k), 1, k.shape[1]), softcap and 2 * softcap * _LOG2_E
    # On a CPU it pays to give each head only its own queries, since most heads have very few.
    size = 1 if takes_cpu_path(q.device) else len(k)
    for heads in (slice(start, start + size) for start in range(0, len(k), size)):
        keys, rows, end = k[heads].float(), tile_rows(size * k.shape[1], q.device), max(num_drawn[heads])
        for tile in (slice(start, min(start + rows, end)) for start in range(0, end, rows)):
            logits = logits_of(q[heads, tile], keys, softcap).sub_(shifts[heads, tile])
            energy[heads].baddbmm_(weights[heads, :, tile], logits.clamp_(2 * LOWEST_LOGIT * _LOG2_E, 0).exp2_())
    return energy[:, 0]


def _thinned(shares: Tensor, counts: Tensor) -> Tensor:
    """Each query's weight [H, Q], which is 0 for those that are left out.

    A query adds at most its share squared, so those with a small share are thinned out and weighted up to match.
    """
    chances = torch.where(counts > 0, (shares.nan_to_num(0) / SURE_SHARE).square().clamp(max=1), 0)
    chances = chances * (FEWEST_QUERIES / chances.sum(dim=1, keepdim=True).clamp(min=1e-20)).clamp(min=1)
    # Summed as integers. A GPU's parallel sum of floats can step at a query with no chance, and give it 0 / 0.
    units = (chances.clamp(max=1) * _CERTAIN).long()
    is_drawn = (units.cumsum(dim=1) + _CERTAIN // 2) % _CERTAIN < units
    return torch.where(is_drawn, counts * _CERTAIN / units.clamp(min=1), 0)


def with_prior(energy: Tensor, prior: float) -> Tensor:
    """A head that looked up the tokens that were asked about would look up the others too.

    So each token [H, T] gets the share `prior` of its head's mean energy.
    """
    return energy + prior * capped(energy).mean(dim=-1, keepdim=True) + 1e-30


def capped(energy: Tensor) -> Tensor:
    """Energies [H, T], with a cap on the few tokens that every query looks at."""
    return energy.clamp(max=energy.quantile(0.98, dim=-1, keepdim=True))


def output_norms(v: Tensor, projection: Tensor | None) -> Tensor:
    """One layer's values [H, T, D] and output projection [H × G × D, width] -> the size of what each writes [H, T]."""
    v = v.float()
    if projection is None:
        norms = v.norm(dim=-1)
    else:
        # bfloat16 is precise enough for a norm and quicker, but float16 could overflow.
        projection = projection if projection.dtype == torch.bfloat16 else projection.float()
        by_head = projection.reshape(len(v), -1, v.shape[-1], projection.shape[-1])
        norms = ((v @ (by_head @ by_head.mT).float().sum(dim=1)) * v).sum(dim=-1).clamp(min=0).sqrt()
    # Later layers write larger vectors into a larger residual stream, so only a norm's share of its layer compares.
    return norms / norms.mean().clamp(min=1e-20)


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
