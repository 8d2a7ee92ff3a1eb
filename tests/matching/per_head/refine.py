"""Step 6, a head at a time: move keys, values and bias by gradient on the error of the head's output."""

import torch
from torch import Tensor

from kvpack.attention.attention import logits_of
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT
from tests.matching.per_head.fit import Slots

BATCH_QUERIES = 384
# A step's size for keys (in logits of a typical query), values (as a share of their size) and bias.
KEY_RATE, VALUE_RATE, BIAS_RATE = 0.025, 0.07, 0.14
MOMENTUM, SQUARE_MOMENTUM = 0.8, 0.95
CARRIER_DAMPING = 0.1


class Descent:
    """Adam on one head's keys, values and bias, joined [S, 2D + 1], with a step that decays to zero.

    It departs from Adam twice. A key and a value each have one second moment, so a step keeps its gradient's
    direction. And a key's step leaves the mean query's logit as it was, since queries share a large mean, and moving
    along it would only disturb the bias.

    Slots that may have no bias still descend on one, which their keys carry.
    """

    def __init__(
        self, references: References, slots: Slots, num_steps: int, *, key_rate: float = KEY_RATE, has_bias: bool = True
    ) -> None:
        self._carrier = None if has_bias else bias_carrier(references)
        self.joined = self._carried(joined(slots))
        chances = references.stake * references.weight
        chances /= chances.sum()
        self._mean_query = chances @ references.q
        variance = (chances @ (references.q - self._mean_query).square()).mean()
        spread = (variance + 1e-4 * self._mean_query.square().mean() + 1e-12).sqrt()
        rates = (key_rate / spread, VALUE_RATE * slots.values.square().mean().sqrt(), BIAS_RATE)
        self._rates = self.joined.new_tensor([float(rate) for rate in rates])
        self._mean, self._square = torch.zeros_like(self.joined), self.joined.new_zeros(len(self.joined), 3)
        size = slots.keys.shape[1]
        groups = torch.tensor([0] * size + [1] * size + [2], device=self.joined.device)
        self._groups = torch.nn.functional.one_hot(groups).float()  # [2D + 1, 3]
        self._averages = self._groups / self._groups.sum(dim=0)
        self._num_steps, self._steps_taken = num_steps, 0

    def step(self, gradient: Tensor, scale: float = 1.0) -> None:
        size, left = len(self._mean_query), 1 - self._steps_taken / self._num_steps
        self._steps_taken += 1
        if self._carrier is not None:
            gradient[:, -1] = gradient[:, :size] @ self._carrier
        gradient[:, :size].addr_(gradient[:, -1], self._mean_query, alpha=-1)
        self._mean.lerp_(gradient, 1 - MOMENTUM)
        self._square.lerp_(gradient.square_() @ self._averages, 1 - SQUARE_MOMENTUM)
        change = self._mean * ((self._rates / self._square.sqrt().add_(1e-14)) @ self._groups.T)
        change[:, -1] -= change[:, :size] @ self._mean_query
        unbiased = (1 - SQUARE_MOMENTUM**self._steps_taken) ** 0.5 / (1 - MOMENTUM**self._steps_taken)
        self.joined.sub_(self._carried(change), alpha=scale * left * unbiased)

    def _carried(self, joined: Tensor) -> Tensor:
        if self._carrier is not None:
            joined[:, : len(self._carrier)].addr_(joined[:, -1], self._carrier)
            joined[:, -1] = 0
        return joined


def bias_carrier(references: References) -> Tensor:
    """The direction w [D] with q · w ≈ 1 for every query, so that the key k + b w acts as k does with the bias b."""
    chances = references.stake * references.weight
    weighted = references.q * (chances / chances.sum())[:, None]
    moment = weighted.T @ references.q
    ridge = CARRIER_DAMPING * moment.diagonal().mean() + 1e-12
    return torch.linalg.solve(moment + ridge * torch.eye(len(moment), device=moment.device), weighted.sum(dim=0))


def joined(slots: Slots) -> Tensor:
    return torch.cat([slots.keys, slots.values, slots.bias[:, None]], dim=1)


def split(joined: Tensor) -> Slots:
    size = joined.shape[1] // 2
    return Slots(joined[:, :size], joined[:, size:-1], joined[:, -1].contiguous())


def loss_and_gradient(
    references: References, batch: Tensor, joined: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Half the squared error of the queries in batch, and its gradient for keys, values and bias joined [S, 2D + 1].

    Queries are drawn by their stake, so each error is divided by it. The gradient is written out because that is
    faster than autograd on matrices this small, and works under inference_mode.
    """
    needed = (references.q, references.output, references.rest_output, references.rest_lse, references.stake)
    q, target, rest_output, rest_lse, stake = (tensor.index_select(0, batch) for tensor in needed)
    k, v, bias = split(joined)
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
