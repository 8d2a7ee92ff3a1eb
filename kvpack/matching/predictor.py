"""What is the same for all documents of one model: which tokens get asked for, and what the queries for them look like.

Both are linear in a token's own key and value, so they are learnt by least squares, a layer at a time. C is the number
of kinds of query that a head has, and F the number of features.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.arrays import Partial
from kvpack.attention.attention import attend_in_tiles, logits_of, tile_rows
from kvpack.matching.references import References
from kvpack.matching.score import LOWEST_LOGIT, capped, token_energy, with_prior

KINDS = 4
RANKS = 1024
PRIOR = 0.01  # It is small, since with a predictor every token has had its chance of a query.
_DAMPING = 0.05
_KIND_ROUNDS = 8
_LARGEST_ODDS = 8.0  # The limit of the log-odds with which a query looks at the document.

Move = Callable[[Tensor, Tensor | int], Tensor]
"""Rotates queries or keys [..., T, D] by so many positions: one number for all, or one each [T] on the CPU."""


class Tokens(NamedTuple):
    """One layer's keys and values [H, T, D] of the tokens to compact."""

    keys: Tensor
    values: Tensor
    start: int
    """The position of the first."""
    end: int
    """The position at which a question starts."""
    move: Move
    softcap: float | None

    def energy_features(self) -> Tensor:
        """[H, T, F]: the token's key without its position, its value, those of the next token, and where it stands."""
        places = torch.arange(self.keys.shape[1])
        own = torch.cat([self.move(self.keys.float(), -(self.start + places)), self.values.float()], dim=2)
        distances = torch.stack([places + 1, self.end - self.start - places], dim=1).to(own).expand(len(own), -1, -1)
        parts = [own, own.roll(-1, dims=1), distances.log(), 1 / distances, torch.ones_like(own[..., :1])]
        return torch.cat(parts, dim=2)

    def query_features(self, chosen: Tensor) -> Tensor:
        """Tokens [H, Q] -> [H, Q, F]: the key as a question sees it, the value, and the value of the token before."""
        heads = torch.arange(len(chosen), device=chosen.device)[:, None]
        keys = self.move(self.keys[heads, chosen].float(), -self.end)
        values = [self.values[heads, each].float() for each in (chosen, (chosen - 1).clamp(min=0))]
        return torch.cat([keys, *values, torch.ones_like(keys[..., :1])], dim=2)


class Predictor(NamedTuple):
    """The predictor of one layer."""

    energy_weights: Tensor  # [H, F, 1], from a token's features to the log of its energy
    ranked_energies: Tensor  # [H, RANKS], the head's typical log energy at each rank. These set the heads' budgets.
    kind_shares: Tensor  # [H, C]
    query_weights: Tensor  # [H, C, F, D + 1], from a token to a query for it, and its log-odds for the document
    query_spreads: Tensor  # [H, C, D + 1, D + 1], which turn unit noise into what the weights leave unexplained
    rest_outputs: Tensor  # [H, C, D], a query's mean output over all that is not the document

    def log_energy(self, tokens: Tokens) -> Tensor:
        """[H, T]."""
        return (tokens.energy_features() @ self.energy_weights)[..., 0]

    def typical_energy(self, order: Tensor) -> Tensor:
        """Energies [H, T] that rank the tokens as `order` does, and are spread as this head's usually are."""
        ranks = order.argsort(dim=1, stable=True).argsort(dim=1)
        return self.ranked_energies.gather(1, ((ranks + 0.5) * (RANKS / order.shape[1])).long()).exp()

    def queries(
        self, tokens: Tokens, energy: Tensor, count: int, generator: torch.Generator
    ) -> tuple[Tensor, Partial, Partial]:
        """Made-up queries [H, count, D], with their attention over the tokens and over the rest.

        Each is drawn for one token. A token's chance follows the root of its energy [H, T].
        """
        (num_heads, _, size), device = tokens.keys.shape, tokens.keys.device
        strata = (torch.arange(count) + torch.rand(num_heads, count, generator=generator)) / count
        features = tokens.query_features(_draw(capped(energy).sqrt(), strata.to(device)))
        kinds = _draw(self.kind_shares, torch.rand(num_heads, count, generator=generator).to(device))
        noise = torch.randn(num_heads, 1, count, size + 1, generator=generator).to(device)
        of_each_kind = features[:, None] @ self.query_weights + noise @ self.query_spreads
        drawn = of_each_kind.take_along_dim(kinds[:, None, :, None], dim=1)[:, 0]
        q = tokens.move(drawn[..., :size], tokens.end).to(tokens.keys.dtype)
        document = attend_in_tiles(q, tokens.keys, tokens.values, tokens.softcap)
        rest_output = self.rest_outputs.take_along_dim(kinds[..., None], dim=1)
        return q, document, Partial(rest_output, document.lse - drawn[..., size])


def _draw(chances: Tensor, uniform: Tensor) -> Tensor:
    """chances [..., T], and numbers from 0 to 1 [..., N] -> indices [..., N]."""
    bounds = chances.cumsum(dim=-1)
    return torch.searchsorted(bounds, uniform * bounds[..., -1:]).clamp(max=chances.shape[-1] - 1)


class Learner:
    """Learns one layer's predictor from the references of several documents. It keeps only sums."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._energies, self._queries = _Regression(), _Regression()
        self._ranked: list[Tensor] = []
        self._centres: Tensor | None = None

    def add(self, tokens: Tokens, references: References) -> None:
        q, weight, num_tokens = references.q, references.weight, tokens.keys.shape[1]
        share = (-(references.rest_lse - references.lse).expm1()).clamp(1e-6, 1 - 1e-6)
        energy = token_energy(q, tokens.keys, references.lse, share, weight, tokens.softcap)
        energy = energy * num_tokens / weight.sum(dim=1, keepdim=True)
        log_energy = with_prior(energy, PRIOR).log()
        self._energies.add(tokens.energy_features(), log_energy[..., None], torch.ones_like(energy))
        self._ranked.append(log_energy.quantile((torch.arange(RANKS, device=q.device) + 0.5) / RANKS, dim=1).T.cpu())

        # Each query is paired with a token that it attends to. Those that look something up sharply count most.
        chosen, attention = self._attended(tokens, q)
        weight, q = weight * share * (share * attention).sqrt(), tokens.move(q, -tokens.end)
        odds = share.logit().clamp(-_LARGEST_ODDS, _LARGEST_ODDS)[..., None]
        targets = torch.cat([q, odds, references.rest_output], dim=2)
        self._queries.add(tokens.query_features(chosen)[:, None], targets[:, None], self._by_kind(q, weight))

    def predictor(self) -> Predictor:
        weights, residual = self._queries.solve()
        size = (weights.shape[-1] + 1) // 2  # The columns of the query and its odds.
        variances, directions = torch.linalg.eigh(residual[..., :size, :size])
        totals = self._queries.totals()
        tensors = (
            self._energies.solve()[0],
            torch.stack(self._ranked).mean(dim=0),
            totals / totals.sum(dim=1, keepdim=True),
            weights[..., :size],
            variances.clamp(min=0).sqrt()[..., None] * directions.mT,
            self._queries.means()[..., size:],
        )
        return Predictor(*(each.float().contiguous() for each in tensors))

    def _attended(self, tokens: Tokens, q: Tensor) -> tuple[Tensor, Tensor]:
        """For each query, a token that is drawn by its attention over the document, and that attention. Both [H, Q]."""
        chosen, attention = [], []
        for tile in q.split(tile_rows(tokens.keys.shape[:2].numel(), q.device), dim=1):
            chances = logits_of(tile, tokens.keys, tokens.softcap).log_softmax(dim=2).clamp_(min=LOWEST_LOGIT).exp_()
            chosen.append(_draw(chances, torch.rand(*tile.shape[:2], 1, generator=self._generator).to(q.device)))
            attention.append(chances.gather(2, chosen[-1]))
        return torch.cat(chosen, dim=1)[..., 0], torch.cat(attention, dim=1)[..., 0]

    def _by_kind(self, q: Tensor, weight: Tensor) -> Tensor:
        """Each query's weight under its own kind [H, C, Q]. The kinds are k-means clusters of the first document's."""

        def by_nearest(centres: Tensor) -> Tensor:
            nearest = torch.cdist(centres, q).argmin(dim=1, keepdim=True)
            return weight[:, None] * (nearest == torch.arange(KINDS, device=q.device)[:, None])

        if self._centres is None:
            seeds = _draw(weight, torch.rand(len(q), KINDS, generator=self._generator).to(q.device))
            self._centres = q.take_along_dim(seeds[..., None], dim=1)
            for _ in range(_KIND_ROUNDS):
                weights = by_nearest(self._centres)
                self._centres = weights @ q / weights.sum(dim=2, keepdim=True).clamp(min=1e-30)
        return by_nearest(self._centres)


class _Regression:
    """Weighted least squares from running sums, on the CPU. The last feature is 1."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, x: Tensor, y: Tensor, weight: Tensor) -> None:
        """x [..., N, F], y [..., N, M] and weight [..., N]."""
        weighted = x * weight[..., None]
        sums = [each.cpu() for each in (weighted.mT @ x, weighted.mT @ y, (y * weight[..., None]).mT @ y)]
        self._sums = [*map(torch.add, self._sums, sums)] if self._sums else sums

    def totals(self) -> Tensor:
        return self._sums[0][..., -1, -1] + 1e-30

    def means(self) -> Tensor:
        return self._sums[1][..., -1, :] / self.totals()[..., None]

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weights [..., F, M], and the covariance of what they leave unexplained [..., M, M]."""
        xx, xy, yy = (each.double() / self.totals()[..., None, None] for each in self._sums)
        squares = xx.diagonal(dim1=-2, dim2=-1)
        # The second term outweighs the rounding of the sums, for a feature that never varies.
        ridge = _DAMPING * (squares - xx[..., -1].square()).clamp(min=0) + 1e-4 * squares + 1e-12
        weights = torch.linalg.solve(xx + ridge.diag_embed(), xy)
        explained = weights.mT @ xy
        return weights, yy - explained - explained.mT + weights.mT @ xx @ weights
