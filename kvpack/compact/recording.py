"""A context that notes how the probes attend to the document."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.attention.attention import Partial, attend_in_tiles, merge
from kvpack.engines.transformers.context import Context, Queries, Recording
from kvpack.engines.transformers.prefill import FullCache
from kvpack.matching.references import Reservoir
from kvpack.matching.score import output_norms, token_energy, token_scores

CHECK_QUERIES = 768  # The most queries that each head keeps for judging its fit.
# A decoding step brings so few queries that the operations would cost more than their arithmetic.
_FEWEST_NOTED_QUERIES = 1024


class _Seen(NamedTuple):
    """Queries with their attention. Each tensor is [H, Q, ...]."""

    q: Tensor
    document_output: Tensor
    document_lse: Tensor
    rest_output: Tensor
    rest_lse: Tensor

    @classmethod
    def join(cls, pieces: Sequence["_Seen"]) -> "_Seen":
        return cls(*(torch.cat(tensors, dim=1) for tensors in zip(*pieces, strict=True)))

    def add_to(self, reservoir: Reservoir, weights: Tensor | float = 1.0) -> None:
        reservoir.add(self.q, Partial(*self[1:3]), Partial(*self[3:]), weights)


class LayerRecorder:
    """Attends to the tokens that will be compacted, and keeps each one's energy and a sample of the queries."""

    def __init__(self, keys: Tensor, values: Tensor, capacity: int, generator: torch.Generator) -> None:
        """keys and values [H, T, D]."""
        self.keys, self.values = keys, values
        self.fitted = Reservoir(capacity, generator)
        self.checks = Reservoir(CHECK_QUERIES, torch.Generator().manual_seed(generator.initial_seed()))
        self.energy = torch.zeros(keys.shape[:2], device=keys.device)
        self.softcap: float | None = None
        self._module: torch.nn.Module | None = None
        self._to_fit: list[_Seen] = []
        self._to_check: list[_Seen] = []
        self._weights: list[Tensor] = []

    def attend(self, queries: Queries, rest: Partial) -> Partial:
        self.softcap, self._module = queries.softcap, queries.module
        document = attend_in_tiles(queries.q, self.keys, self.values, queries.softcap)
        for waiting, index in ((self._to_fit, queries.fitted), (self._to_check, queries.checking)):
            if len(index):
                waiting.append(_Seen(*(tensor.index_select(1, index) for tensor in (queries.q, *document, *rest))))
        self._weights.append(queries.weights[queries.fitted])
        if sum(map(len, self._weights)) >= _FEWEST_NOTED_QUERIES:
            self.take_note()
        return merge(rest, document)

    def take_note(self) -> None:
        """Add the waiting queries to the energy and the samples. Call it once more after the last probe."""
        if self._to_fit:
            seen, weights = _Seen.join(self._to_fit), torch.cat(self._weights)
            lse = torch.logaddexp(seen.document_lse, seen.rest_lse)
            self.energy += token_energy(seen.q, self.keys, lse, (seen.document_lse - lse).exp(), weights, self.softcap)
            seen.add_to(self.fitted, weights)
        if self._to_check:
            _Seen.join(self._to_check).add_to(self.checks)
        self._to_fit, self._to_check, self._weights = [], [], []

    def scores(self, num_query_heads: int, prior: float) -> tuple[Tensor, Tensor]:
        """The score of each token in each head [H, T], and how much a unit of each head's output counts [H]."""
        norms = output_norms(self.values, self._output_projection(num_query_heads * self.keys.shape[-1]))
        scales = norms.mean(dim=1) / self.values.float().norm(dim=2).mean(dim=1).clamp(min=1e-20)
        return token_scores(self.energy, norms, prior).cpu(), scales.cpu()

    def _output_projection(self, size: int) -> Tensor | None:
        """Found by running it, which holds for any layout of its weights, with adapters, and when it is offloaded."""
        for name in ("o_proj", "c_proj", "dense", "out_proj"):
            if (projection := getattr(self._module, name, None)) is not None:
                outputs = projection(torch.eye(size + 1, size, dtype=self.keys.dtype, device=self.keys.device))
                return (outputs[:-1] - outputs[-1]).to(self.keys.device)  # The last row, from zeros, is its bias.
        return None


def recording(
    full: FullCache, span: slice, capacity: int, generator: torch.Generator
) -> tuple[Context, dict[int, LayerRecorder]]:
    """The full cache as a context, and its recorders: one for each layer that can shrink.

    span has the positions that will be compacted. Those on either side of it stay exact.
    """
    recorders = {
        layer: LayerRecorder(full.keys[layer][:, span], full.values[layer][:, span], capacity, generator)
        for layer in full.architecture.full_layers
    }
    return dataclasses.replace(full.context(without=span), recording=Recording(recorders)), recorders


def recorded_as(context: Context, *, weight: float = 0.0, is_check: bool = False) -> Context:
    """The context for probes that count so much in the fit, or that check it. By default they leave no trace."""
    assert context.recording is not None
    return dataclasses.replace(context, recording=Recording(context.recording.recorders, weight, is_check))
