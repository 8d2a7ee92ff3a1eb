"""A context that notes how the probes attend to the document."""

import dataclasses

import torch
from torch import Tensor

from kvpack.matching.attention import Partial, merge
from kvpack.matching.references import Reservoir
from kvpack.matching.score import token_energy, token_scores
from kvpack.runtime.context import Context, Layer, Queries, exact_layer
from kvpack.runtime.prefill import FullCache


class RecordingLayer:
    """Attends to the full cache exactly, and keeps each token's energy and a sample of the queries."""

    def __init__(self, keys: Tensor, values: Tensor, span: slice, reservoir: Reservoir, earlier: Layer | None) -> None:
        """span has the positions that will be compacted. Those on either side of it stay exact."""
        exact = [torch.cat([states[:, : span.start], states[:, span.stop :]], dim=1) for states in (keys, values)]
        self.exact = exact_layer(exact[0], exact[1], None, keys.shape[1])
        self.keys, self.values = keys[:, span], values[:, span]
        self.document = exact_layer(self.keys, self.values, None, keys.shape[1])
        self.reservoir, self.earlier = reservoir, earlier
        self.energy = torch.zeros(self.keys.shape[:2], device=keys.device)
        self.first_held_back: int | None = None
        """Rows of the batch from this one on are answered but not recorded."""
        self.weight = 1.0
        """How much each query counts."""
        self.softcap: float | None = None
        self._module: torch.nn.Module | None = None

    def attend(self, queries: Queries, live: Partial) -> Partial:
        self.softcap, self._module = queries.softcap, queries.module
        rest = self.exact.attend(queries, live)
        if self.earlier is not None:
            rest = self.earlier.attend(queries, rest)
        is_counted = queries.rows >= 0
        if self.first_held_back is not None:
            is_counted &= queries.rows < self.first_held_back
        counts = self.weight * is_counted
        document = self.document.partial(queries)
        whole = merge(rest, document)
        heads = zip(queries.q, self.keys, whole.lse, (document.lse - whole.lse).exp(), strict=True)
        self.energy += torch.stack([token_energy(*head, counts, queries.softcap) for head in heads])
        if len(counted := is_counted.nonzero()[:, 0]):
            q, *attention = (tensor.index_select(1, counted) for tensor in (queries.q, *document, *rest))
            self.reservoir.add(q, Partial(*attention[:2]), Partial(*attention[2:]), self.weight)
        return whole

    def scores(self, num_query_heads: int, prior: float) -> Tensor:
        """[H, T]."""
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
) -> tuple[Context, dict[int, RecordingLayer]]:
    """The full cache as a context, and its recorders: one for each layer that can shrink."""
    earlier = {} if full.earlier is None else dict(enumerate(full.earlier.layers))
    recorders = {
        layer: RecordingLayer(
            full.keys[layer], full.values[layer], span, Reservoir(capacity, generator), earlier.get(layer)
        )
        for layer in full.architecture.full_layers
    }
    context = full.context()
    layers = [recorders.get(index, layer) for index, layer in enumerate(context.layers)]
    return dataclasses.replace(context, layers=layers), recorders
