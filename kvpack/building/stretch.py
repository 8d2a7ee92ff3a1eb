"""The slots that stand for a run of tokens, in a form that can grow."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpack.format.tensors import PartTensors, stored_integers, stored_slots
from kvpack.matching.fit import Slots, join
from kvpack.runtime.architecture import Architecture
from kvpack.runtime.context import Context, SlotLayer, exact_layer
from kvpack.runtime.prefill import FullCache


@dataclass(frozen=True)
class Stretch:
    architecture: Architecture
    heads: list[Slots]
    """Layer by layer. Those of a sliding layer hold the last tokens, exact."""
    origins: list[Tensor]
    """For each head, the token that each slot came from [S], ascending and on the CPU."""
    num_tokens: int

    @classmethod
    def exact(cls, full: FullCache) -> "Stretch":
        heads, origins = [], []
        for layer, states in enumerate(zip(full.keys, full.values, strict=True)):
            first = full.first_visible(layer)
            for k, v in zip(*states, strict=True):
                heads.append(Slots(k[first:], v[first:], torch.zeros(len(k) - first, device=k.device)))
                origins.append(torch.arange(first, len(k)))
        return cls(full.architecture, heads, origins, full.num_tokens)

    @classmethod
    def stored(cls, part: PartTensors, architecture: Architecture, num_tokens: int, dtype: torch.dtype) -> "Stretch":
        heads = [Slots(k.to(dtype), v.to(dtype), bias) for k, v, bias in part.heads()]
        return cls(architecture, heads, list(part.origins.long().split(part.slots_per_head())), num_tokens)

    @property
    def num_slots(self) -> int:
        return sum(map(len, self.origins))

    def then(self, later: "Stretch", *, like: "Stretch | None" = None) -> "Stretch":
        """Both in one, on the devices and in the dtype of `like`, which by default is the later one."""
        heads, origins, total = [], [], self.num_tokens + later.num_tokens
        for index, (model, *runs) in enumerate(zip((like or later).heads, self.heads, later.heads, strict=True)):
            slots = join(*(Slots(*(own.to(other) for own, other in zip(run, model, strict=True))) for run in runs))
            tokens = torch.cat([self.origins[index], self.num_tokens + later.origins[index]])
            window = self.architecture.windows[index // self.architecture.num_heads]
            seen = slice(0 if window is None else int((tokens <= total - window).sum()), None)
            heads.append(Slots(*(tensor[seen] for tensor in slots)))
            origins.append(tokens[seen])
        return Stretch(self.architecture, heads, origins, total)

    def cut(self, start: int, end: int) -> "Stretch":
        """The slots that came from these tokens."""
        spans = [slice(*torch.searchsorted(tokens, torch.tensor([start, end])).tolist()) for tokens in self.origins]
        heads = [Slots(*(tensor[span] for tensor in slots)) for slots, span in zip(self.heads, spans, strict=True)]
        origins = [tokens[span] - start for tokens, span in zip(self.origins, spans, strict=True)]
        return replace(self, heads=heads, origins=origins, num_tokens=end - start)

    def behind(self, earlier: Context) -> Context:
        end, layers = earlier.num_tokens + self.num_tokens, []
        for window, heads in zip(self.architecture.windows, self._layers(), strict=True):
            if window is None:
                layers.append(SlotLayer([(k.to(earlier.dtype), v.to(earlier.dtype), bias) for k, v, bias in heads]))
            else:
                keys, values, _ = (torch.stack(states).to(earlier.dtype) for states in zip(*heads, strict=True))
                layers.append(exact_layer(keys, values, window, end))
        return earlier.then(layers, self.num_tokens)

    def as_cache(self, earlier: Context) -> FullCache:
        """For a stretch that is exact. What a sliding layer has lost comes back as zeros, which nothing can see."""

        def whole(states: list[Tensor]) -> Tensor:
            return pad(torch.stack(states), (0, 0, self.num_tokens - len(states[0]), 0))

        keys = [whole([head.keys for head in heads]) for heads in self._layers()]
        values = [whole([head.values for head in heads]) for heads in self._layers()]
        return FullCache(self.architecture, keys, values, earlier.dtype, earlier)

    def tensors(self, bits: int) -> PartTensors:
        """Without its text."""
        keys, values, bias = ([tensor.cpu().float() for tensor in each] for each in zip(*self.heads, strict=True))
        return PartTensors(
            **stored_slots(keys, values, bits),
            bias=torch.cat(bias),
            origins=stored_integers(torch.cat(self.origins)),
            offsets=stored_integers([0, *accumulate(map(len, self.origins))]),
        )

    def _layers(self) -> list[list[Slots]]:
        size = self.architecture.num_heads
        return [self.heads[start : start + size] for start in range(0, len(self.heads), size)]
