"""kvpack's attention for one forward pass of a transformers model. Nothing is read back from the device."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from kvpack.attention import fused, native
from kvpack.attention.arrays import NEVER, Partial
from kvpack.attention.attention import attend, merge, rotate
from kvpack.attention.fused import FusedAttention, Turns
from kvpack.attention.native import NativeAttention
from kvpack.attention.paged import PagedAttention, Read
from kvpack.engines.context import Context

T = TypeVar("T")

# The most logits or mask entries of one layer that are held at once. A longer turn is attended to in tiles.
TILE_ELEMENTS = 1 << 25


class Queries(NamedTuple):
    """One layer's scaled queries, with batch, group and token folded into one axis."""

    q: Tensor  # [H, Q, D]
    weights: Tensor  # [Q], how much each counts in the fit
    fitted: Tensor  # The indices of those with a weight above 0.
    checking: Tensor  # The indices of the queries that judge the fit.
    softcap: float | None
    module: torch.nn.Module


class Recorder(Protocol):
    def attend(self, queries: Queries, rest: Partial) -> Partial:
        """Take note of the queries, attend to the tokens being compacted, and merge that with rest [H, Q, ...]."""


class Recording(NamedTuple):
    """During a build: the recorder of each layer that can shrink, and what a probe behind this context is for."""

    recorders: Mapping[int, Recorder]
    weight: float = 0.0
    is_check: bool = False


@dataclass(frozen=True, eq=False)
class Rotation:
    """One layer's rotary positions. Dimensions rotate in pairs, and the first of a pair has the negative frequency."""

    frequencies: Tensor  # [D], in float64 on the CPU; 0 where a dimension does not rotate
    partners: Tensor  # [D]

    @classmethod
    def of(cls, frequencies: Tensor, head_size: int, *, is_interleaved: bool = False) -> "Rotation":
        """frequencies [F], with 2F <= D."""
        pairs = torch.arange(2 * len(frequencies))
        first, second = (pairs[0::2], pairs[1::2]) if is_interleaved else pairs.view(2, len(frequencies))
        signed, partners = torch.zeros(head_size, dtype=torch.float64), torch.arange(head_size)
        signed[first], signed[second] = -frequencies.double(), frequencies.double()
        partners[first], partners[second] = second, first
        return cls(signed, partners)

    def move(self, x: Tensor, num_positions: Tensor | int) -> Tensor:
        """x [..., T, D] as it would be so many positions later, which may be given for each token [T].

        Unlike the model's own rotation, this never scales.
        """
        angles = torch.as_tensor(num_positions)[..., None] * self.frequencies
        cos, sin = (each.float().to(x.device) for each in (angles.cos(), angles.sin()))
        return rotate(x, cos, sin, self.partners.to(x.device))


class _Memo:
    """Keeps what all layers share, so that it is worked out once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


class BatchContexts(_Memo):
    """The rows' contexts, and what attention derives from them. It lasts until a row joins or leaves."""

    def __init__(self, contexts: Sequence[Context]) -> None:
        super().__init__()
        self.contexts, self.architecture = list(contexts), contexts[0].architecture
        self.width = max(len(context.runs) for context in contexts)
        self.rotations = next((context.rotations for context in contexts if context.rotations), None)

    def starts(self, device: torch.device) -> Tensor:
        """The position of each row's first live token [B, 1]."""
        return self.once(device, lambda: torch.tensor([[each.num_tokens] for each in self.contexts], device=device))

    def paged(self, layer: int, device: torch.device) -> PagedAttention:
        def make() -> PagedAttention:
            rows = [[Read(run.layers[layer], run.log_weight, run.gains) for run in each.runs] for each in self.contexts]
            return PagedAttention(rows, self.architecture.num_heads, device, self.rotations is not None)

        return self.once((layer, device), make)

    def kernel(self, layer: int, query: Tensor) -> FusedAttention | NativeAttention | None:
        """The GPU's kernel, or the CPU's for one new token, where it can do this layer's work."""
        own, context, device = self.architecture, self.contexts[0], query.device
        group, size = own.group, own.head_size
        if own.windows[layer] is not None or context.recording is not None or query.dtype != context.dtype:
            return None
        if self.once(("has fused", device), lambda: fused.is_available(device, query.dtype, group, size)):
            return self.once(("fused", device), lambda: FusedAttention([each.runs for each in self.contexts], device))
        if query.shape[2] == 1 and self.once(
            ("has native", device), lambda: native.is_available(device, query.dtype, size)
        ):
            return self.once(
                ("native", layer), lambda: NativeAttention(self.paged(layer, device), group, size, query.dtype)
            )
        return None

    def shifts(self, device: torch.device) -> Tensor:
        """How far each row's runs are shifted [B, M, 1, 1]."""

        def make() -> Tensor:
            rows = [[run.shift for run in each.runs] + [0] * (self.width - len(each.runs)) for each in self.contexts]
            return torch.tensor(rows, device=device)[..., None, None]

        return self.once(("shifts", device), make)

    def angles(self, layer: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """A query at position p rotates by start + p × rate [B, M, 1, 1, D] to meet each run. Also the partners [D].

        The rate is 0 unless a part has other frequencies, as one that was built in another dtype can.
        """
        assert self.rotations is not None
        live = self.rotations[layer]

        def make() -> tuple[Tensor, Tensor, Tensor]:
            angles = torch.zeros(2, len(self.contexts), self.width, len(live.frequencies), dtype=torch.float64)
            for row, context in enumerate(self.contexts):
                for number, run in enumerate(context.runs):
                    if run.rotations is not None:
                        own = run.rotations[layer].frequencies
                        angles[:, row, number] = torch.stack([-run.shift * own % math.tau, own - live.frequencies])
            start, rate = angles.float().to(device)[:, :, :, None, None]
            return start, rate, live.partners.to(device)

        return self.once((live, device), make)


class Step(_Memo):
    """The attention of all layers in one forward pass."""

    def __init__(
        self, batch: BatchContexts, positions: Tensor, is_real: Tensor, num_new: int, cells: Tensor | None = None
    ) -> None:
        """positions and is_real [B, live tokens] end with the new tokens.

        With cells [B, live tokens], the live keys and values come in blocks, as `FusedAttention.attend` describes.
        """
        super().__init__()
        self._batch, self._positions, self._is_real, self._num_new = batch, positions, is_real, num_new
        self._cells = cells
        self._num_heads = batch.architecture.num_heads
        self._group = batch.architecture.group
        self.layers_read: list[int] = []

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        """query [B, H × G, N, D], and the live keys and values [B, H, live tokens, D] -> [B, N, H × G, D]."""
        self.layers_read.append(layer)
        if query.shape[2] < self._num_new:  # Gemma 4 runs its last layers only for the tokens whose logits are wanted.
            fewer = Step(self._batch, self._positions, self._is_real, query.shape[2])
            return fewer.attend(layer, query, keys, values, **options)
        is_plain = options["softcap"] is None and options["sinks"] is None and not torch.is_grad_enabled()
        kernel = self._batch.kernel(layer, query) if is_plain and query.dtype == keys.dtype == values.dtype else None
        device, is_rotated = query.device, self._batch.rotations is not None
        # The fused kernel holds a result for each run, which a long turn over many parts would make too large.
        if isinstance(kernel, FusedAttention) and query.numel() * self._batch.width <= TILE_ELEMENTS:
            cells = self.once(("cells", device), lambda: self._own_cells().to(device))
            turns = self._turns(layer, device) if is_rotated else None
            return kernel.attend(layer, query, keys, values, cells, options["scale"], turns).output
        if self._cells is not None:
            keys, values = self._gathered(keys), self._gathered(values)
        if isinstance(kernel, NativeAttention):
            rotated = self._rotated(layer, query.reshape(-1, self._group, query.shape[3])) if is_rotated else None
            mask = self.once(("mask", None, device), lambda: self._mask(None).to(device))
            return kernel.attend(query, rotated, keys, values, mask, options["scale"])
        paged = self._batch.paged(layer, query.device)
        rows = max(1, TILE_ELEMENTS // (self._group * (paged.num_logits + keys.shape[:3].numel())))
        if rows >= self._num_new:
            return self._attend(layer, paged, query, keys, values, **options)
        tiles = []
        for start in range(0, self._num_new, rows):
            tile = query[:, :, start : start + rows]
            seen = slice(keys.shape[2] - self._num_new + start + tile.shape[2])
            step = Step(self._batch, self._positions[:, seen], self._is_real[:, seen], tile.shape[2])
            tiles.append(step.attend(layer, tile, keys[:, :, seen], values[:, :, seen], **options))
        return torch.cat(tiles, dim=1)

    def _attend(
        self,
        layer: int,
        paged: PagedAttention,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        module: torch.nn.Module,
    ) -> Tensor:
        batch_size, num_query_heads, num_new, head_size = query.shape
        window, device = self._batch.architecture.windows[layer], query.device
        q = query.reshape(batch_size * self._num_heads, -1, head_size)
        mask = self.once(("mask", window, device), lambda: self._mask(window).to(device))
        live = attend(q, keys.flatten(0, 1), values.flatten(0, 1), mask, softcap, scale)
        if sinks is not None:
            sink_lse = sinks.float().view(1, -1, 1).expand(batch_size, -1, num_new).reshape_as(live.lse)
            live = merge(live, Partial(torch.zeros_like(live.output), sink_lse))

        first_seen = None if window is None else self.once((window, device), lambda: self._first_seen(window, device))
        rotated = q if self._batch.rotations is None else self._rotated(layer, q)
        output, logits = paged.attend(
            rotated, live, scale=scale, softcap=softcap, first_seen=first_seen, is_decoding=num_new == 1
        )
        recording = self._batch.contexts[0].recording
        if recording is not None and layer in recording.recorders:
            roles = self.once(("roles", device), lambda: self._roles(device))
            queries = Queries(self._by_head(q * scale), *roles, softcap, module)
            rest = Partial(self._by_head(output), self._by_head(logits.logsumexp(dim=-1)))
            output = recording.recorders[layer].attend(queries, rest).output
            output = output.unflatten(1, (batch_size, -1)).transpose(0, 1)
        return output.reshape(batch_size, num_query_heads, num_new, head_size).transpose(1, 2).to(query.dtype)

    def _own_cells(self) -> Tensor:
        """Unless cells were given, each row is one block."""
        if self._cells is not None:
            return self._cells
        numbers = torch.arange(self._is_real.numel(), device=self._is_real.device)
        return torch.where(self._is_real, numbers.view_as(self._is_real), -1)

    def _gathered(self, blocks: Tensor) -> Tensor:
        """[blocks, H, W, D] -> [B, H, live tokens, D]. Padding gets zeros, since a mask does not hide a NaN."""
        size = blocks.shape[2]

        def make() -> tuple[Tensor, Tensor, Tensor]:
            cells = self._own_cells().clamp(min=0)
            return cells // size, cells % size, ~self._is_real[..., None, None]

        numbers, offsets, is_padding = self.once(("places", size), make)
        return blocks[numbers, :, offsets].masked_fill_(is_padding, 0).transpose(1, 2)

    def _by_head(self, tensor: Tensor) -> Tensor:
        """[B × H, G × N, ...] -> [H, B × G × N, ...]."""
        return tensor.unflatten(0, (-1, self._num_heads)).transpose(0, 1).flatten(1, 2)

    def _new_positions(self, device: torch.device) -> Tensor:
        """The position of each new query [B, 1, 1, G × N]."""
        return self._positions[:, None, None, -self._num_new :].repeat(1, 1, 1, self._group).to(device)

    def _mask(self, window: int | None) -> Tensor:
        """To add to the live tokens' logits: [B × H, G × N, live tokens], or for one new token [B × H, 1, ...]."""
        distance = self._positions[:, -self._num_new :, None] - self._positions[:, None]
        is_seen = self._is_real[:, None] & (distance >= 0)
        if window is not None:
            is_seen &= distance < window
        mask = torch.where(is_seen, 0.0, NEVER).float()[:, None]
        return mask.repeat(1, self._num_heads, 1 if self._num_new == 1 else self._group, 1).flatten(0, 1)

    def _first_seen(self, window: int, device: torch.device) -> Tensor:
        """The earliest origin that each query can see in a sliding layer."""
        first = self._new_positions(device) - (window - 1)
        if self._batch.rotations is not None:
            first = first - self._batch.shifts(device)
        return first.expand(-1, -1, self._num_heads, -1).flatten(0, 2)

    def _turns(self, layer: int, device: torch.device) -> Turns:
        start, rate, partners = self._batch.angles(layer, device)

        def make() -> Turns:
            angles = torch.addcmul(start, self._new_positions(device)[..., None], rate)
            return Turns(angles.cos(), angles.sin(), partners)

        return self.once(("turns", id(start)), make)

    def _rotated(self, layer: int, q: Tensor) -> Tensor:
        """[B × H, G × N, D] -> as each run expects them [B × M × H, G × N, D]."""
        by_row = q.view(-1, 1, self._num_heads, *q.shape[1:])
        return rotate(by_row, *self._turns(layer, q.device)).flatten(0, 2).to(q.dtype)

    def _roles(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's weight in the fit [B × G × N], and the indices of those that are fitted and that check."""
        recordings = [context.recording for context in self._batch.contexts]
        roles = torch.tensor([(each.weight, each.is_check) if each else (0, 0) for each in recordings], device=device)
        is_real = self._is_real[:, -self._num_new :].repeat(1, self._group).to(device)
        weights, is_check = torch.where(is_real, roles.T[..., None].float(), 0).flatten(1)
        return weights, weights.nonzero()[:, 0], is_check.nonzero()[:, 0]
