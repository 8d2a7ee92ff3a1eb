"""Choose the next token."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    stop: Collection[int]
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    generator: torch.Generator | None = None

    def draw(self, logits: Tensor) -> int:
        """logits [vocabulary], at a temperature above 0. On the CPU, so that one generator serves every device."""
        weights = ((logits - logits.max()) / max(self.temperature, 1e-6)).softmax(dim=-1).cpu()
        if self.top_p < 1:
            ranked, order = weights.sort(descending=True)
            weights[order[1:][ranked.cumsum(dim=0)[:-1] >= self.top_p]] = 0
        return int(torch.multinomial(weights, 1, generator=self.generator))
