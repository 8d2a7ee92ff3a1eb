"""Step 6, a head at a time: move keys, values and bias by gradient on the error of the head's output."""

import torch
from torch import Tensor

from kvpack.matching.attention import logits_of
from kvpack.matching.fit import Slots
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT

STEPS = 30
BATCH_QUERIES = 384
LEARNING_RATE = 0.05
MOMENTUM, SQUARE_MOMENTUM = 0.8, 0.95


def refine_head(
    references: References, slots: Slots, generator: torch.Generator, softcap: float | None = None
) -> Slots:
    """Adam, with a step that decays to zero. The result is kept only if it does better on queries drawn afresh."""
    chances = (references.stake * references.weight).cpu()
    draws = torch.multinomial(chances, (STEPS + 2) * BATCH_QUERIES, replacement=True, generator=generator)
    draws = draws.to(slots.keys.device)
    head_size = slots.keys.shape[1]
    start = torch.cat([slots.keys, slots.values, slots.bias[:, None]], dim=1)
    scales = [tensor.square().mean().sqrt().expand(head_size) for tensor in (slots.keys, slots.values)]
    rates = LEARNING_RATE * torch.cat([*scales, start.new_full((1,), 2.0)])

    joined, mean, square = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
    for step, batch in enumerate(draws[: STEPS * BATCH_QUERIES].split(BATCH_QUERIES), 1):
        _, gradient = loss_and_gradient(references, batch, joined, softcap)
        mean.lerp_(gradient, 1 - MOMENTUM)
        square.lerp_(gradient.square_(), 1 - SQUARE_MOMENTUM)
        size = (1 - (step - 1) / STEPS) * (1 - SQUARE_MOMENTUM**step) ** 0.5 / (1 - MOMENTUM**step)
        joined.addcdiv_(mean * rates, square.sqrt().add_(1e-12), value=-size)

    check = draws[STEPS * BATCH_QUERIES :]
    before, after = (loss_and_gradient(references, check, tensor, softcap)[0] for tensor in (start, joined))
    return Slots(joined[:, :head_size], joined[:, head_size:-1], joined[:, -1]) if after < before else slots


def loss_and_gradient(
    references: References, batch: Tensor, joined: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Half the squared error of the queries in batch, and its gradient for keys, values and bias joined [S, 2D + 1].

    Queries are drawn by their stake, so each error is divided by it. The gradient is written out because that is
    faster than autograd on matrices this small, and works under inference_mode.
    """
    q, target, _, rest_output, rest_lse, stake, _ = (tensor.index_select(0, batch) for tensor in references)
    k, v, bias = joined[:, : q.shape[1]], joined[:, q.shape[1] : -1], joined[:, -1].contiguous()
    logits = logits_of(q, k, softcap)
    slope = None if softcap is None else 1 - (logits / softcap).square()
    peak = torch.maximum(logits.add_(bias).amax(dim=1), rest_lse)[:, None]
    weights, rest = logits.sub_(peak).clamp_(min=LOWEST_LOGIT).exp_(), (rest_lse[:, None] - peak).exp()
    total = weights.sum(dim=1, keepdim=True) + rest
    output = torch.addmm(rest * rest_output, weights, v) / total
    error = output - target
    pull = error / (stake[:, None] * total)
    by_logit = (pull @ v.T).sub_((pull * output).sum(dim=1, keepdim=True)).mul_(weights)
    by_key = (by_logit if slope is None else by_logit * slope).T @ q
    gradient = torch.cat([by_key, weights.T @ pull, by_logit.sum(dim=0)[:, None]], dim=1)
    return (error.square().sum(dim=1) / stake).sum() / 2, gradient
