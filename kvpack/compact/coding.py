"""Step 8 over a whole study: find the finest steps at which a part's coded slots fit in their bytes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvpack.attention.slots import Slots
from kvpack.compact.compaction import fitted_sizes, make_up_for_rounding
from kvpack.compact.study import Study
from kvpack.engines.transformers.placement import state_array
from kvpack.format.coded import MEAN_STEP, STEPS_PER_OCTAVE, Grid, coded_bytes, encode
from kvpack.format.header import Settings
from kvpack.format.tensors import Array, PartTensors, stored_integers
from kvpack.matching.rounding import feedback_of, round_with_feedback, rounding_costs
from kvpack.progress import Progress

# A number's steps lie within this many octaves of its head's, and no step is finer than this share of its head's
# largest number, so that every count of steps fits in 32 bits.
_SCALE_OCTAVES, _FINEST = 4, 2**-16
_TRIES = 3
_SLACK = 0.002  # The share of the bytes that the search leaves unused, so that its last try nearly always fits.


def code(study: Study, slots: Slots, settings: Settings, progress: Progress) -> PartTensors:
    progress("Coding the slots", 0, 2)
    num_heads, head_size = len(slots.counts), slots.keys.shape[1]
    most, coder = coded_bytes(len(slots), num_heads, head_size, settings.bits), _Coder(study, slots, settings)

    def fitting(stream_at: Callable[[float], Array], level: float, numbers: int) -> tuple[float, Array]:
        """Doubling the steps of so many numbers saves about a bit on each, which Newton's method can go by."""
        for done in range(24):
            if len(stream := stream_at(level)) <= most and done >= _TRIES:
                break
            excess = 8 * (len(stream) - (1 - _SLACK) * most) / max(numbers, 1)
            level += min(max(excess * 1.5 ** max(done - _TRIES + 1, 0), -8), 8)
        return level, stream

    def both_at(level: float) -> Array:
        return coder.stream(level, level, *coder.rounded_keys(level), slots.values)

    level, stream = fitting(both_at, coder.first_level, 2 * slots.keys.numel())
    progress("Coding the slots", 1, 2)
    if not study.effort.distil_steps:  # A head's own fit would undo the distilling.
        codes, bias = coder.rounded_keys(level)
        fitted = make_up_for_rounding(study, replace(slots, keys=coder.keys_of(level, codes), bias=bias), settings)
        _, other = fitting(
            lambda own: coder.stream(level, own, codes, fitted.bias, fitted.values), level, codes.numel()
        )
        stream = other if len(other) <= most else stream
    progress("Coding the slots", 2, 2)
    return PartTensors(stored_integers(slots.offsets.numpy()), stream=stream, state=state_array(study.full.state))


class _Coder:
    """A level is the log of the step that a number of unit cost gets. Costs are kept as logs too, all in base 2."""

    def __init__(self, study: Study, slots: Slots, settings: Settings) -> None:
        self._slots, self._heads, self._size = slots, slots.heads, slots.keys.shape[1]
        states, num_heads = torch.cat([slots.keys, slots.values], dim=1), len(slots.counts)
        self._means = self._by_head(states)
        variances = self._by_head((states - self._means[self._heads]).square())
        variances += 1e-3 * variances.mean(dim=1, keepdim=True) + 1e-12
        self._finest = (_FINEST * (self._means.abs() + variances.sqrt()).amax(dim=1, keepdim=True)).log2()

        weights, metric = torch.full((len(slots), 2), torch.nan), torch.eye(self._size).repeat(num_heads, 1, 1)
        self._queries = torch.zeros_like(slots.keys)
        for group in study.groups(slots, fitted_sizes(study, slots)):
            heads = group.slots.read(slots, group.device)
            costs = rounding_costs(study.references_of(group), heads, study.softcap, has_bias=not settings.portable)
            own = torch.stack(costs[:2], dim=2).cpu() * study.output_scales[group.rows, None, None].square()
            places, is_real = group.slots
            weights[places[is_real]], self._queries[places[is_real]] = own[is_real], costs.queries.cpu()[is_real]
            metric[self._heads[places[:, 0]]] = costs.metric.cpu()
        self._feedback, by_channel = feedback_of(metric)

        # Recent tokens have no costs of their own, and get their head's. Nor have sliding layers, whose numbers are
        # kept as precise for their size as the others are on average.
        logs = weights.clamp(min=1e-30).log2()
        typical = self._by_head(logs.nan_to_num(0)) / self._by_head(logs.isfinite().float())
        channels = torch.cat([typical[:, :1] + by_channel.log2(), typical[:, 1:].expand(-1, self._size)], dim=1)
        precision = (channels + variances.log2())[self._heads].nanmean().nan_to_num(0)
        self._channels = torch.where(channels.isnan(), precision - variances.log2(), channels)
        octaves = ((typical[self._heads] - logs) / 2).nan_to_num(0).clamp(-_SCALE_OCTAVES, _SCALE_OCTAVES)
        self._scales = ((2 * octaves).round() * (STEPS_PER_OCTAVE // 2)).int()
        # A normal variable has 2.05 bits more than the log of its spread over its step.
        self.first_level = float(precision) / 2 + 2.05 - settings.bits

    def rounded_keys(self, level: float) -> tuple[Tensor, Tensor]:
        """The keys' codes [S, D], and the bias that makes up for them."""
        centres, steps = (each[:, : self._size] for each in self._spaced(self._grid(level, level)))
        codes = round_with_feedback(self._slots.keys - centres, steps, self._feedback, self._heads)
        error = centres + codes * steps - self._slots.keys
        return codes, self._slots.bias - (error * self._queries).sum(dim=1)

    def keys_of(self, level: float, codes: Tensor) -> Tensor:
        centres, steps = (each[:, : self._size] for each in self._spaced(self._grid(level, level)))
        return centres + codes * steps

    def stream(self, key_level: float, value_level: float, key_codes: Tensor, bias: Tensor, values: Tensor) -> Array:
        grid = self._grid(key_level, value_level)
        centres, steps = (each[:, self._size :] for each in self._spaced(grid))
        codes = torch.cat([key_codes, ((values - centres) / steps).round()], dim=1).int()
        return encode(grid, codes.numpy(), bias.numpy(), self._slots.origins.numpy(), self._slots.offsets.numpy())

    def _grid(self, key_level: float, value_level: float) -> Grid:
        levels = torch.tensor([key_level, value_level]).repeat_interleave(self._size)
        steps = (STEPS_PER_OCTAVE * (levels - self._channels / 2).clamp(min=self._finest).clamp(max=100)).round()
        means = (self._means / (MEAN_STEP * (steps / STEPS_PER_OCTAVE).exp2())).round()
        return Grid(means.numpy().astype(np.int32), steps.numpy().astype(np.int32), self._scales.numpy())

    def _spaced(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """Each number's centre and step [S, 2D]."""
        heads = self._heads.numpy()
        return torch.from_numpy(grid.centres(heads)), torch.from_numpy(grid.spacing(heads))

    def _by_head(self, tensor: Tensor) -> Tensor:
        """[S, N] -> the mean over each head [heads, N]."""
        counts = self._slots.counts
        return (
            tensor.new_zeros(len(counts), tensor.shape[1]).index_add_(0, self._heads, tensor)
            / counts.clamp(min=1)[:, None]
        )
