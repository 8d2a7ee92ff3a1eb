"""Step 6: move keys, values and bias by gradient on the error of each head's output, for many heads at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.attention import logits_of
from kvpack.matching.heads import Heads, solve
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT

# A step's size for keys (in logits of a typical query), values (as a share of their size) and bias.
KEY_RATE, VALUE_RATE, BIAS_RATE = 0.025, 0.07, 0.14
# A step takes this many queries for each slot of a head, within these bounds.
QUERIES_PER_SLOT, FEWEST_BATCH_QUERIES, BATCH_QUERIES = 4, 128, 384
MOMENTUM, SQUARE_MOMENTUM = 0.8, 0.95
CARRIER_DAMPING = 0.1


class Descent:
    """Adam on keys, values and bias, side by side in `state` [H, S, 2D + 1], with a step that decays to zero.

    It departs from Adam twice. A key and a value each have one second moment, so a step keeps its gradient's
    direction. And a key's step leaves the mean query's logit as it was, since queries share a large mean, and moving
    along it would only disturb the bias.

    A portable pack cannot store a bias. Without has_bias, each step in the bias is added to the key instead, along
    the direction that bias_carrier finds.
    """

    def __init__(
        self, references: References, heads: Heads, num_steps: int, *, key_rate: float = KEY_RATE, has_bias: bool = True
    ) -> None:
        self._size = size = heads.keys.shape[2]
        self._is_real, self._carrier = heads.is_real, None if has_bias else bias_carrier(references)
        self.state = self._carried(torch.cat([heads.keys, heads.values, heads.bias[..., None]], dim=2))
        chances = references.chances()[:, None]
        self._mean_query = chances @ references.q  # [H, 1, D]
        variance = (chances @ (references.q - self._mean_query).square()).mean(dim=(1, 2))
        spread = (variance + 1e-4 * self._mean_query.square().mean(dim=(1, 2)) + 1e-12).sqrt()
        value_rate = VALUE_RATE * heads.mean(heads.values.square().mean(dim=2)).sqrt()
        self._rates = torch.stack([key_rate / spread, value_rate, torch.full_like(spread, BIAS_RATE)], dim=1)[:, None]
        self._mean, self._square = torch.zeros_like(self.state), self.state.new_zeros(*heads.bias.shape, 3)
        kinds = torch.tensor([0] * size + [1] * size + [2], device=self.state.device)
        self._kinds = torch.eye(3, device=kinds.device)[kinds]  # [2D + 1, 3]: key, value or bias
        self._averages = self._kinds / self._kinds.sum(dim=0)
        self._num_steps, self._steps_taken = num_steps, 0

    def heads(self, state: Tensor | None = None) -> Heads:
        """Views of the state, or of a tensor like it."""
        state = self.state if state is None else state
        return Heads(state[..., : self._size], state[..., self._size : -1], state[..., -1], self._is_real)

    def step(self, gradient: Tensor, scale: float = 1.0) -> None:
        keys, bias, left = slice(self._size), slice(-1, None), 1 - self._steps_taken / self._num_steps
        self._steps_taken += 1
        if self._carrier is not None:
            gradient[..., bias] = gradient[..., keys] @ self._carrier.mT
        gradient[..., keys].addcmul_(gradient[..., bias], self._mean_query, value=-1)
        self._mean.lerp_(gradient, 1 - MOMENTUM)
        self._square.lerp_(gradient.square_() @ self._averages, 1 - SQUARE_MOMENTUM)
        change = self._mean * ((self._rates / self._square.sqrt().add_(1e-14)) @ self._kinds.T)
        change[..., bias] -= (change[..., keys] * self._mean_query).sum(dim=2, keepdim=True)
        unbiased = (1 - SQUARE_MOMENTUM**self._steps_taken) ** 0.5 / (1 - MOMENTUM**self._steps_taken)
        self.state.sub_(self._carried(change), alpha=scale * left * unbiased)

    def _carried(self, state: Tensor) -> Tensor:
        if self._carrier is not None:
            state[..., : self._size].addcmul_(state[..., -1:], self._carrier)
            state[..., -1] = 0
        return state


def bias_carrier(references: References) -> Tensor:
    """The direction w [H, 1, D] with q · w ≈ 1 for every query, so that the key k + b w acts as k with the bias b."""
    weighted = references.q * references.chances()[..., None]
    moment = weighted.mT @ references.q
    ridge = CARRIER_DAMPING * moment.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None] + 1e-12
    return solve(moment + ridge * torch.eye(moment.shape[1], device=moment.device), weighted.sum(dim=1)[..., None]).mT


def refine_heads(
    references: References,
    checks: References | None,
    heads: Heads,
    num_steps: int,
    generator: torch.Generator,
    softcap: float | None = None,
    *,
    key_rate: float = KEY_RATE,
    has_bias: bool = True,
) -> Heads:
    """A head's result is kept only if it does better on checks, the queries of probes that nothing was fitted on."""
    chances = references.chances().cpu()
    size = min(max(QUERIES_PER_SLOT * heads.keys.shape[1], FEWEST_BATCH_QUERIES), BATCH_QUERIES)
    draws = torch.multinomial(chances, num_steps * size, replacement=True, generator=generator)
    draws = (draws + chances.shape[1] * torch.arange(len(draws))[:, None]).to(heads.keys.device)
    descent = Descent(references, heads, num_steps, key_rate=key_rate, has_bias=has_bias)
    start = descent.state.clone()
    # Queries are drawn by their stake, so each one's error is divided by it.
    flat = [each.flatten(0, 1) for each in Targets.of(references, 1 / references.stake)]
    for batch in draws.split(size, dim=1):
        rows = batch.flatten()
        targets = Targets(*(each.index_select(0, rows).unflatten(0, batch.shape) for each in flat))
        descent.step(loss_and_gradient(targets, descent.heads(), softcap)[1])
    if checks is None:
        return descent.heads()
    targets = Targets.of(checks, checks.weight)
    before, after = (loss_and_gradient(targets, descent.heads(each), softcap)[0] for each in (start, descent.state))
    return descent.heads(torch.where((after < before)[:, None, None], descent.state, start))


class Targets(NamedTuple):
    """What the loss needs of some references. Vectors are [H, Q, D], and the others [H, Q, 1]."""

    q: Tensor
    output: Tensor
    rest_output: Tensor
    rest_lse: Tensor
    weight: Tensor

    @classmethod
    def of(cls, references: References, weight: Tensor) -> "Targets":
        vectors = references.q, references.output, references.rest_output
        return cls(*vectors, references.rest_lse[..., None], weight[..., None])


def loss_and_gradient(targets: Targets, heads: Heads, softcap: float | None) -> tuple[Tensor, Tensor]:
    """Half the weighted squared error [H], and its gradient for keys, values and bias side by side [H, S, 2D + 1].

    The gradient is written out because that is faster than autograd on matrices this small.
    """
    q, target, rest_output, rest_lse, weight = targets
    logits = logits_of(q, heads.keys, softcap)
    slope = None if softcap is None else 1 - (logits / softcap).square()
    logits += heads.masked_bias()
    peak = torch.maximum(logits.amax(dim=2, keepdim=True), rest_lse)
    attention, rest = logits.sub_(peak).clamp_(min=LOWEST_LOGIT).exp_(), (rest_lse - peak).exp_()
    total = attention.sum(dim=2, keepdim=True).add_(rest)
    output = (rest * rest_output).baddbmm_(attention, heads.values).div_(total)
    error = output - target
    pull = error * (weight / total)
    by_logit = (pull @ heads.values.mT).sub_((pull * output).sum(dim=2, keepdim=True)).mul_(attention)
    by_key = (by_logit if slope is None else by_logit * slope).mT @ q
    gradient = torch.cat([by_key, attention.mT @ pull, by_logit.sum(dim=1)[..., None]], dim=2)
    return (error.square_().sum(dim=2, keepdim=True) * weight).sum(dim=(1, 2)) / 2, gradient
