"""Step 8: round slots to few bits, with each number's step chosen by what an error in it would cost.

The squared error of a head's output is, to second order, a sum over its slots: `weight × δᵀ metric δ` for an error δ in
a key, and `weight × ‖δ‖²` for one in a value. A number's entropy falls by a bit each time that its step doubles. So at
any total of bits, the error is least where every step is inverse to the root of its number's cost.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.attention import logits_of
from kvpack.matching.heads import Heads
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT

# The share of its head's mean weight that every slot gets, for the questions that no probe foresaw.
PRIOR = 0.3
METRIC_DAMPING = 0.02


class Costs(NamedTuple):
    key_weights: Tensor  # [H, S]
    value_weights: Tensor  # [H, S]
    queries: Tensor  # [H, S, D]
    """Each slot's typical query. The bias takes up what an error in the key does to that one's logit."""
    metric: Tensor  # [H, D, D]


def rounding_costs(references: References, heads: Heads, softcap: float | None, *, has_bias: bool = True) -> Costs:
    q, output = references.q, references.output
    logits = logits_of(q, heads.keys, softcap) + heads.masked_bias()
    lse = torch.logaddexp(logits.logsumexp(dim=2), references.rest_lse)[..., None]
    energy = logits.sub_(lse).clamp_(min=LOWEST_LOGIT / 2).mul_(2).exp_().mul_(references.weight[..., None])
    # A change in a slot's logit moves the output along the line to that slot's value.
    by_logit = energy * torch.cdist(output, heads.values).square()
    key_weights, by_query = by_logit.sum(dim=1), by_logit.sum(dim=2, keepdim=True) + 1e-30
    chances = by_query / by_query.sum(dim=1, keepdim=True)
    mean = chances.mT @ q if has_bias else torch.zeros_like(q[:, :1])
    metric = (chances * (q - mean)).mT @ (q - mean)
    ridge = METRIC_DAMPING * metric.diagonal(dim1=1, dim2=2).mean(dim=1) + 1e-12
    metric += ridge[:, None, None] * torch.eye(q.shape[2], device=q.device)

    def with_prior(weights: Tensor) -> Tensor:
        capped = weights.clamp(max=4 * heads.mean(weights)[:, None])
        return weights + PRIOR * heads.mean(capped)[:, None] + 1e-30

    padded = with_prior(key_weights)
    queries = mean + (by_logit.mT @ (q - mean)) / padded[..., None] if has_bias else torch.zeros_like(heads.keys)
    return Costs(padded, with_prior(energy.sum(dim=1)), queries, metric)


def feedback_of(metric: Tensor) -> tuple[Tensor, Tensor]:
    """How later channels make up for an error in an earlier one [H, D, D], and what is then left of its cost [H, D].

    This is the rounding of GPTQ (Frantar et al., arXiv 2210.17323), with a key in the place of a row of weights.
    """
    upper = torch.linalg.cholesky(torch.linalg.inv(metric.double()), upper=True)
    diagonal = upper.diagonal(dim1=1, dim2=2)
    return (upper / diagonal[..., None]).float(), diagonal.pow(-2).float()


def round_with_feedback(x: Tensor, steps: Tensor, feedback: Tensor, heads: Tensor) -> Tensor:
    """x and steps [S, D], with each slot's head [S] -> whole numbers of steps [S, D]."""
    x, steps, codes = x.T.clone(), steps.T, []
    for channel, (row, step) in enumerate(zip(x, steps, strict=True)):
        codes.append((row / step).round())
        # A slot that hardly matters has steps far larger than itself, and passing on such errors would cost bits.
        error = (row - codes[-1] * step) * ((codes[-1] != 0) | (row.abs() > step / 4))
        x[channel + 1 :].addcmul_(feedback[:, channel, channel + 1 :].T[:, heads], error, value=-1)
    return torch.stack(codes, dim=1)
