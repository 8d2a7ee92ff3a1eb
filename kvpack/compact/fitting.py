"""Steps 3 to 8: choose a probed part's slots, fit them to the recorded attention, and round them for storage."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvpack.attention.attention import tile_elements
from kvpack.attention.slots import Slots, stack_heads
from kvpack.compact.fidelity import Lesson, follow, mean_kl
from kvpack.compact.probing import ProbedPart
from kvpack.compact.settings import SMALL_RATIO
from kvpack.engines.transformers.placement import as_arrays, state_array
from kvpack.errors import ModelError
from kvpack.format.header import Settings
from kvpack.format.slots import MEAN_STEP, STEPS_PER_OCTAVE, Array, Grid, coded_bytes, encode_stream
from kvpack.format.tensors import PartTensors, stored_integers
from kvpack.matching.fit import DAMPING, MASS_QUERIES, cluster_heads, fit_heads
from kvpack.matching.heads import Group, Heads, group_by_size
from kvpack.matching.references import References
from kvpack.matching.refine import KEY_RATE, Descent, refine_heads
from kvpack.matching.rounding import feedback_of, round_with_feedback, rounding_costs
from kvpack.matching.score import FLOOR, LOW_FLOOR, keep_best, slots_per_head
from kvpack.progress import Progress

# Shares of its tokens that a head keeps. A head that keeps very few spreads its attention, and is served best by
# clusters. A head that keeps half is close to exact already, and would be the slowest to refine.
CLUSTER_BELOW = 0.05
REFINE_BELOW = 0.5
# With few probes, many slots would learn their noise. So above this ratio the damping grows, up to this many times.
DAMP_MORE_ABOVE_RATIO, MOST_DAMPING = 0.05, 4

BATCH_LESSONS = 4
# The size of a distilling step, as a share of a refining step. A few answers give a far noisier gradient.
STEP_SCALE, PORTABLE_STEP_SCALE = 0.2, 0.06
WARM_UP_STEPS = 3
DISTIL_BELOW_FIDELITY = 0.99  # Above this there is less left to gain than the steps' own noise.

# In coding, a number's step lies within this many octaves of its head's, and no step is finer than this share of its
# head's largest number, so that every count of steps fits in 32 bits.
_SCALE_OCTAVES, _FINEST = 4, 2**-16
# The search for steps takes at least this many tries, and leaves this share of the bytes unused, so that its last try
# nearly always fits.
_TRIES, _SLACK = 3, 0.002


def fit_slots(probed: ProbedPart, settings: Settings, progress: Progress) -> Slots:
    """The part's slots, in float32 on the CPU. Their origins count from the part's first token."""
    slots = kept_slots(probed, choose_tokens(probed, settings))
    fitter, num_tokens = _Fitter(probed, settings, slots), probed.num_compacted
    lossy = [head for head, size in fitter.sizes.items() if size < num_tokens]
    refined, solved = fitter.refined_and_solved(lossy)
    total = 1 + len(refined) + len(solved)
    progress("Fitting the slots", 0, total)
    fitter.cluster([head for head in lossy if fitter.sizes[head] < CLUSTER_BELOW * num_tokens])
    for done, group in enumerate(refined + solved):
        progress("Fitting the slots", 1 + done, total)
        references = fitter.references(group)
        heads = fitter.solve(references, group.read(slots))
        group.write(slots, fitter.refine(group, references, heads, moves_keys=True) if done < len(refined) else heads)
    progress("Fitting the slots", total, total)
    if refined and probed.effort.distil_steps:
        slots = distil(probed, slots, refined, settings, progress)
    if not all(tensor.isfinite().all() for tensor in (slots.keys, slots.values, slots.bias)):
        raise ModelError(f"The model overflowed in {probed.model.dtype} on the probes. Use bfloat16 or float32.")
    return slots


def choose_tokens(probed: ProbedPart, settings: Settings) -> Tensor:
    """The tokens that get a slot, as a mask [L, H, T]. Sliding layers keep their window, outside the budget."""
    architecture, num_tokens = probed.full.architecture, len(probed.part.token_ids)
    kept = torch.zeros(architecture.num_layers, architecture.num_heads, num_tokens, dtype=torch.bool)
    for layer in range(architecture.num_layers):
        kept[layer, :, max(0, probed.full.first_visible(layer) - probed.span.start) :] = True
    if (per_head := slots_per_head(settings.ratio, num_tokens)) < num_tokens:
        num_slots = (per_head - probed.part.num_recent) * len(architecture.full_layers) * architecture.num_heads
        floor = 1 if settings.portable else FLOOR if settings.ratio < SMALL_RATIO else LOW_FLOOR
        kept[architecture.full_layers, :, : probed.num_compacted] = keep_best(probed.scores, num_slots, floor)
    return kept


def kept_slots(probed: ProbedPart, kept: Tensor) -> Slots:
    """The tokens of a mask [L, H, T] with their own keys and values, in float32 on the CPU."""
    own = slice(probed.span.start, probed.span.start + kept.shape[2])
    layers = [
        Slots.exact(keys[:, own], values[:, own]).where(mask.flatten()).to("cpu", torch.float32)
        for keys, values, mask in zip(probed.full.keys, probed.full.values, kept, strict=True)
    ]
    return stack_heads(layers)


class _Fitter:
    """Runs the maths of kvpack.matching on a part's slots, a group of heads at a time. Heads count across layers."""

    def __init__(self, probed: ProbedPart, settings: Settings, slots: Slots) -> None:
        self._probed, self._settings, self._slots = probed, settings, slots
        self._generator = torch.Generator().manual_seed(settings.seed)
        self._num_heads = size = probed.full.architecture.num_heads
        recorded = (layer * size + head for layer in probed.full.architecture.full_layers for head in range(size))
        self._rows = {head: row for row, head in enumerate(recorded)}
        counts = slots.where(slots.origins < probed.num_compacted).counts.tolist()
        self.sizes = {head: counts[head] for head in self._rows if counts[head]}
        """How many slots of each head a fit may change. Recent tokens, which stand last, and sliding layers stay."""

    def groups(self, heads: list[int]) -> list[Group]:
        """Heads of like size on one device are fitted together."""
        by_device: dict[torch.device, dict[int, int]] = {}
        for head in heads:
            by_device.setdefault(self._device_of(head), {})[head] = self.sizes[head]
        num_queries = 0 if self._probed.references is None else self._probed.references.q.shape[1]
        return [
            self._group(some) for device, own in by_device.items() for some in group_by_size(own, num_queries, device)
        ]

    def refined_and_solved(self, heads: list[int]) -> tuple[list[Group], list[Group]]:
        """The groups that are refined after least squares, and those for which least squares is enough."""
        most = self._probed.num_compacted * (1 if self._settings.portable else REFINE_BELOW)
        refined = [head for head in heads if self.sizes[head] < most]
        return self.groups(refined), self.groups([head for head in heads if self.sizes[head] >= most])

    def references(self, group: Group) -> References:
        assert self._probed.references is not None
        return self._probed.references.of_heads(group.rows, group.device)

    def cluster(self, heads: list[int]) -> None:
        """Replace these heads' slots by clusters. That reads all their tokens, so it goes a layer at a time."""
        probed, full = self._probed, self._probed.full
        for layer in sorted({head // self._num_heads for head in heads}):
            own = [head for head in heads if head // self._num_heads == layer]
            step = max(1, tile_elements(full.keys[layer].device) // (MASS_QUERIES * probed.num_compacted))
            for some in (own[start : start + step] for start in range(0, len(own), step)):
                group, in_layer = self._group(some), torch.tensor(some) % self._num_heads
                k, v = (states[layer][in_layer, probed.span].float() for states in (full.keys, full.values))
                seeds, is_real = self._slots.origins[group.places].to(k.device), group.is_real.to(k.device)
                scores = probed.scores.flatten(0, 1)[group.rows].to(k.device)
                clusters = cluster_heads(self.references(group), k, v, scores, seeds, is_real, probed.softcap)
                group.write(self._slots, clusters)

    def solve(self, references: References, heads: Heads) -> Heads:
        most = 1 if self._probed.effort.num_sampled else MOST_DAMPING
        factor = min(max(self._settings.ratio / DAMP_MORE_ABOVE_RATIO, 1), most)
        return fit_heads(references, heads, self._probed.softcap, DAMPING * factor)

    def refine(self, group: Group, references: References, heads: Heads, *, moves_keys: bool) -> Heads:
        checks, effort = self._probed.checks, self._probed.effort
        num_steps = effort.refine_steps_at(self._settings.ratio)
        return refine_heads(
            references,
            None if checks is None else checks.of_heads(group.rows, group.device),
            heads,
            num_steps if moves_keys else num_steps // 2,
            self._generator,
            self._probed.softcap,
            key_rate=KEY_RATE * effort.key_step if moves_keys else 0,
            has_bias=not self._settings.portable,
        )

    def _group(self, heads: list[int]) -> Group:
        rows, counts = torch.tensor([(self._rows[head], self.sizes[head]) for head in heads]).T
        return Group.of(rows, self._slots.offsets[heads], counts, self._device_of(heads[0]))

    def _device_of(self, head: int) -> torch.device:
        return self._probed.full.keys[head // self._num_heads].device


def distil(probed: ProbedPart, slots: Slots, groups: list[Group], settings: Settings, progress: Progress) -> Slots:
    """Step 7: move these groups' slots together, by gradient on the model's KL from its full-cache answers.

    A head's own fit sees neither which of its errors matter, nor the errors that earlier layers pass on. The moved
    slots are returned only if they do better on questions that were not learnt from.
    """
    num_steps, answers, references = probed.effort.distil_steps, probed.answers, probed.references
    assert references is not None

    def kl_of(tried: Slots) -> float:
        return mean_kl(probed.model, probed.context_with(tried), answers.checks)

    if not answers.checks or (before := kl_of(slots)) < (1 - DISTIL_BELOW_FIDELITY) * probed.kl_without_document:
        return slots
    fixed, has_bias = slots.to(groups[0].device), not settings.portable
    descents = [
        Descent(references.of_heads(group.rows, group.device), group.read(slots), num_steps, has_bias=has_bias)
        for group in groups
    ]

    def with_states(states: list[Tensor]) -> Slots:
        moved = replace(fixed, keys=fixed.keys.clone(), values=fixed.values.clone(), bias=fixed.bias.clone())
        for group, descent, state in zip(groups, descents, states, strict=True):
            group.write(moved, descent.heads(state))
        return moved

    rng, scale = random.Random(settings.seed), PORTABLE_STEP_SCALE if settings.portable else STEP_SCALE
    order: list[Lesson] = []
    for step in range(num_steps):
        progress("Distilling", step, num_steps)
        if len(order) < BATCH_LESSONS:
            order += rng.sample(answers.lessons, len(answers.lessons))
        batch, order = order[:BATCH_LESSONS], order[BATCH_LESSONS:]
        with torch.enable_grad():
            leaves = [descent.state.detach().requires_grad_() for descent in descents]
            pairs = zip(batch, follow(probed.model, probed.context_with(with_states(leaves)), batch), strict=True)
            loss = torch.cat([lesson.divergence(log_probs) for lesson, log_probs in pairs]).sum()
            # Unlike backward, this leaves no gradient on the user's weights.
            gradients = torch.autograd.grad(loss, leaves)
        for descent, gradient in zip(descents, gradients, strict=True):
            descent.step(gradient, scale * min(1, (step + 1) / WARM_UP_STEPS))
    result = with_states([descent.state for descent in descents])
    is_better = all(descent.state.isfinite().all() for descent in descents) and kl_of(result) < before
    progress("Distilling", num_steps, num_steps)
    return result.to("cpu") if is_better else slots


def round_slots(probed: ProbedPart, slots: Slots, settings: Settings, progress: Progress) -> PartTensors:
    """Step 8: the slots as they are stored. At 4 bits or fewer they are coded, with the finest steps that fit."""
    state = state_array(probed.full.state)
    if not settings.is_coded:
        return PartTensors.of(as_arrays(slots), settings.bits, state)
    progress("Coding the slots", 0, 2)
    most = coded_bytes(len(slots), len(slots.counts), slots.keys.shape[1], settings.bits)
    coder = _Coder(probed, slots, settings)

    def stream_of_both(level: float) -> Array:
        return coder.stream(level, level, *coder.round_keys(level))

    key_level, stream = _finest_level(stream_of_both, coder.first_level, 2 * slots.keys.numel(), most)
    progress("Coding the slots", 1, 2)
    if not probed.effort.distil_steps:  # Fitting each head again would undo the distilling.
        codes, fitted = coder.round_keys(key_level)
        if not settings.portable:  # A portable pack has no bias with which to make up for rounded keys.
            _refit_to_keys(probed, fitted, settings)

        def stream_of_values(level: float) -> Array:
            return coder.stream(key_level, level, codes, fitted)

        _, better = _finest_level(stream_of_values, key_level, codes.numel(), most)
        stream = better if len(better) <= most else stream
    progress("Coding the slots", 2, 2)
    return PartTensors(stored_integers(slots.offsets.numpy()), stream=stream, state=state)


def _finest_level(stream_at: Callable[[float], Array], level: float, count: int, most: int) -> tuple[float, Array]:
    """The lowest level whose stream fits in `most` bytes, and that stream.

    One level more doubles the steps of `count` numbers, which saves about a bit on each. That is Newton's slope.
    """
    for done in range(24):
        if len(stream := stream_at(level)) <= most and done >= _TRIES:
            break
        excess = 8 * (len(stream) - (1 - _SLACK) * most) / max(count, 1)
        level += min(max(excess * 1.5 ** max(done - _TRIES + 1, 0), -8), 8)
    return level, stream


def _refit_to_keys(probed: ProbedPart, slots: Slots, settings: Settings) -> None:
    """Fit bias and values again, in place, to keys that have been rounded."""
    fitter = _Fitter(probed, settings, slots)
    refined, solved = fitter.refined_and_solved(list(fitter.sizes))
    for group in refined:  # Least squares would undo their refinement.
        group.write(slots, fitter.refine(group, fitter.references(group), group.read(slots), moves_keys=False))
    for group in solved:
        group.write(slots, fitter.solve(fitter.references(group), group.read(slots)))


class _Coder:
    """Rounds each number with a step that suits what an error in it costs, and entropy-codes the result.

    One number, the level, sets all the steps: it is log2 of the step at a cost of 1. Costs are held as log2 too.
    """

    def __init__(self, probed: ProbedPart, slots: Slots, settings: Settings) -> None:
        self._slots, self._heads, self._size = slots, slots.heads, slots.keys.shape[1]
        states, num_heads = torch.cat([slots.keys, slots.values], dim=1), len(slots.counts)
        self._means = self._by_head(states)
        variances = self._by_head((states - self._means[self._heads]).square())
        variances += 1e-3 * variances.mean(dim=1, keepdim=True) + 1e-12
        self._finest = (_FINEST * (self._means.abs() + variances.sqrt()).amax(dim=1, keepdim=True)).log2()

        weights, metric = torch.full((len(slots), 2), torch.nan), torch.eye(self._size).repeat(num_heads, 1, 1)
        self._queries = torch.zeros_like(slots.keys)
        fitter, has_bias = _Fitter(probed, settings, slots), not settings.portable
        for group in fitter.groups(list(fitter.sizes)):
            costs = rounding_costs(fitter.references(group), group.read(slots), probed.softcap, has_bias=has_bias)
            own = torch.stack(costs[:2], dim=2).cpu() * probed.output_scales[group.rows, None, None].square()
            places, is_real = group.places, group.is_real
            weights[places[is_real]], self._queries[places[is_real]] = own[is_real], costs.queries.cpu()[is_real]
            metric[self._heads[places[:, 0]]] = costs.metric.cpu()
        self._feedback, by_channel = feedback_of(metric)

        # Recent tokens have no costs of their own, and get their head's. Sliding layers have none at all: their numbers
        # are kept as precise for their size as the others are on average.
        logs = weights.clamp(min=1e-30).log2()
        typical = self._by_head(logs.nan_to_num(0)) / self._by_head(logs.isfinite().float())
        channels = torch.cat([typical[:, :1] + by_channel.log2(), typical[:, 1:].expand(-1, self._size)], dim=1)
        precision = (channels + variances.log2())[self._heads].nanmean().nan_to_num(0)
        self._channels = torch.where(channels.isnan(), precision - variances.log2(), channels)
        octaves = ((typical[self._heads] - logs) / 2).nan_to_num(0).clamp(-_SCALE_OCTAVES, _SCALE_OCTAVES)
        self._scales = ((2 * octaves).round() * (STEPS_PER_OCTAVE // 2)).int()
        # A normal variable has 2.05 bits more than the log of its spread over its step.
        self.first_level = float(precision) / 2 + 2.05 - settings.bits

    def round_keys(self, level: float) -> tuple[Tensor, Slots]:
        """The keys' codes [S, D], and a copy of the slots with those keys and a bias that makes up for the rounding."""
        centres, steps = (each[:, : self._size] for each in self._spaced(self._grid(level, level)))
        codes = round_with_feedback(self._slots.keys - centres, steps, self._feedback, self._heads)
        keys = centres + codes * steps
        bias = self._slots.bias - ((keys - self._slots.keys) * self._queries).sum(dim=1)
        return codes, replace(self._slots, keys=keys, values=self._slots.values.clone(), bias=bias)

    def stream(self, key_level: float, value_level: float, key_codes: Tensor, slots: Slots) -> Array:
        grid = self._grid(key_level, value_level)
        centres, steps = (each[:, self._size :] for each in self._spaced(grid))
        codes = torch.cat([key_codes, ((slots.values - centres) / steps).round()], dim=1).int()
        return encode_stream(grid, codes.numpy(), slots.bias.numpy(), slots.origins.numpy(), slots.offsets.numpy())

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
        sums = tensor.new_zeros(len(counts), tensor.shape[1]).index_add_(0, self._heads, tensor)
        return sums / counts.clamp(min=1)[:, None]
