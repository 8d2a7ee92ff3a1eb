"""A context that notes how the probes attend to the document."""

import dataclasses

import torch
from torch import Tensor

from kvpack.engines.transformers.context import Context, Queries, Recording
from kvpack.engines.transformers.prefill import FullCache
from kvpack.kernels.attention import Partial, attend_in_tiles, merge
from kvpack.matching.references import Reservoir
from kvpack.matching.score import token_energy, token_scores

CHECK_QUERIES = 768  # The most queries that each head keeps for judging its fit.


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

    def attend(self, queries: Queries, rest: Partial) -> Partial:
        self.softcap, self._module = queries.softcap, queries.module
        document = attend_in_tiles(queries.q, self.keys, self.values, queries.softcap)
        whole = merge(rest, document)
        if len(queries.fitted):
            shares = (document.lse - whole.lse).exp()
            self.energy += token_energy(queries.q, self.keys, whole.lse, shares, queries.weights, queries.softcap)
        for reservoir, index in ((self.fitted, queries.fitted), (self.checks, queries.checking)):
            if len(index):
                q, *attention = (tensor.index_select(1, index) for tensor in (queries.q, *document, *rest))
                weights = queries.weights[index] if reservoir is self.fitted else 1.0
                reservoir.add(q, Partial(*attention[:2]), Partial(*attention[2:]), weights)
        return whole

    def scores(self, num_query_heads: int, prior: float) -> Tensor:
        """The score of each token in each head [H, T]."""
        projection = self._output_projection(num_query_heads * self.keys.shape[-1])
        return token_scores(self.energy, self.values, projection, prior)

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
