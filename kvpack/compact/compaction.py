"""Steps 3 to 7 over a whole study: choose the slots and fit them."""

from dataclasses import replace

import torch
from torch import Tensor

from kvpack.attention.slots import Slots, stack_heads
from kvpack.compact.distillation import distil
from kvpack.compact.effort import SMALL_RATIO
from kvpack.compact.study import HeadGroup, Study
from kvpack.errors import ModelError
from kvpack.format.header import Settings
from kvpack.matching.budget import FLOOR, LOW_FLOOR, keep_best, slots_per_head
from kvpack.matching.cluster import MASS_QUERIES, cluster_heads
from kvpack.matching.fit import DAMPING, fit_heads
from kvpack.matching.heads import Heads
from kvpack.matching.references import References
from kvpack.matching.refine import KEY_RATE, refine_heads
from kvpack.progress import Progress

# Shares of a head's tokens. One that keeps very few spreads its attention, and is served best by clusters. One that
# keeps half is close to exact already, and is the slowest to refine.
CLUSTER_BELOW = 0.05
REFINE_BELOW = 0.5
DAMP_MORE_ABOVE_RATIO = 0.05


def compact(study: Study, settings: Settings, progress: Progress) -> Slots:
    """The slots of the layout's tokens, in float32 on the CPU. Their origins count from its first token."""
    slots, num_tokens = kept_slots(study, choose_tokens(study, settings)), study.span.stop - study.span.start
    lossy = {head: size for head, size in fitted_sizes(study, slots).items() if size < num_tokens}
    fitter = _Fitter(study, settings, slots)
    refined, solved = fitter.groups(lossy)
    steps = [(group, True) for group in refined] + [(group, False) for group in solved]
    progress("Fitting the slots", 0, len(steps) + 1)
    fitter.cluster({head: size for head, size in lossy.items() if size < CLUSTER_BELOW * num_tokens})
    for done, (group, is_refined) in enumerate(steps, 1):
        progress("Fitting the slots", done, len(steps) + 1)
        fitter.fit(group, is_refined)
    progress("Fitting the slots", len(steps) + 1, len(steps) + 1)
    if refined and study.effort.distil_steps:
        slots = distil(study, slots, refined, settings, progress)
    if not all(tensor.isfinite().all() for tensor in (slots.keys, slots.values, slots.bias)):
        raise ModelError(f"The model overflowed in {study.model.dtype} on the probes. Use bfloat16 or float32.")
    return slots


def fitted_sizes(study: Study, slots: Slots) -> dict[int, int]:
    """How many slots of each head a fit may change. The recent tokens, which stand last, and sliding layers stay."""
    counts = slots.where(slots.origins < study.span.stop - study.span.start).counts.tolist()
    return {head: counts[head] for head in study.heads if counts[head]}


def make_up_for_rounding(study: Study, slots: Slots, settings: Settings) -> Slots:
    """Fit bias and values again, to keys that have been rounded. A portable pack has no bias to do that with."""
    slots = replace(slots, values=slots.values.clone(), bias=slots.bias.clone())
    if not settings.portable:
        fitter = _Fitter(study, settings, slots)
        for groups, is_refined in zip(fitter.groups(fitted_sizes(study, slots)), (True, False), strict=True):
            for group in groups:
                fitter.refit(group, is_refined)
    return slots


class _Fitter:
    """Changes the slots in place, a group of heads at a time."""

    def __init__(self, study: Study, settings: Settings, slots: Slots) -> None:
        self._study, self._settings, self._slots = study, settings, slots
        self._generator = torch.Generator().manual_seed(settings.seed)
        self._damping = DAMPING * min(max(settings.ratio / DAMP_MORE_ABOVE_RATIO, 1), study.effort.max_damping_factor)

    def groups(self, sizes: dict[int, int]) -> tuple[list[HeadGroup], list[HeadGroup]]:
        """The heads that are refined, and those that are only solved."""
        study = self._study
        most = (study.span.stop - study.span.start) * (1 if self._settings.portable else REFINE_BELOW)
        refined = {head: size for head, size in sizes.items() if size < most}
        solved = {head: size for head, size in sizes.items() if size >= most}
        return study.groups(self._slots, refined), study.groups(self._slots, solved)

    def cluster(self, sizes: dict[int, int]) -> None:
        """A layer at a time, since each head's clusters are made from all its tokens."""
        study, num_heads = self._study, self._study.full.architecture.num_heads
        for layer in sorted({head // num_heads for head in sizes}):
            heads = [head for head in sizes if head // num_heads == layer]
            for some in study.in_tiles(heads, MASS_QUERIES * (study.span.stop - study.span.start)):
                group, own = (
                    study.group(self._slots, {head: sizes[head] for head in some}),
                    torch.tensor(some) % num_heads,
                )
                k, v = (states[layer][own, study.span].float() for states in (study.full.keys, study.full.values))
                seeds, is_real = self._slots.origins[group.slots.places].to(k.device), group.slots.is_real.to(k.device)
                scores = study.scores.flatten(0, 1)[group.rows].to(k.device)
                clusters = cluster_heads(study.references_of(group), k, v, scores, seeds, is_real, study.softcap)
                group.slots.write(self._slots, clusters)

    def fit(self, group: HeadGroup, is_refined: bool) -> None:
        references = self._study.references_of(group)
        heads = self._solve(references, group.slots.read(self._slots, group.device))
        group.slots.write(self._slots, self._refine(group, references, heads, moves_keys=True) if is_refined else heads)

    def refit(self, group: HeadGroup, is_refined: bool) -> None:
        """The keys stay. Least squares would undo a refinement."""
        references, heads = self._study.references_of(group), group.slots.read(self._slots, group.device)
        heads = (
            self._refine(group, references, heads, moves_keys=False) if is_refined else self._solve(references, heads)
        )
        group.slots.write(self._slots, heads)

    def _solve(self, references: References, heads: Heads) -> Heads:
        return fit_heads(references, heads, self._study.softcap, self._damping)

    def _refine(self, group: HeadGroup, references: References, heads: Heads, *, moves_keys: bool) -> Heads:
        study, num_steps = self._study, self._study.effort.refine_steps
        return refine_heads(
            references,
            None if study.checks is None else study.checks.of_heads(group.rows, group.device),
            heads,
            num_steps if moves_keys else num_steps // 2,
            self._generator,
            study.softcap,
            key_rate=KEY_RATE * study.effort.key_step if moves_keys else 0,
            batch_share=study.effort.batch_share,
            has_bias=not self._settings.portable,
        )


def kept_slots(study: Study, kept: Tensor) -> Slots:
    """The tokens of a mask [L, H, T] with their own keys and values, in float32 on the CPU."""
    start, layers = study.span.start, []
    for keys, values, mask in zip(study.full.keys, study.full.values, kept, strict=True):
        own = slice(start, start + mask.shape[1])
        layers.append(Slots.exact(keys[:, own], values[:, own]).where(mask.flatten()).to("cpu", torch.float32))
    return stack_heads(layers)


def choose_tokens(study: Study, settings: Settings) -> Tensor:
    """A mask [L, H, T]. Sliding layers keep their window, outside the budget."""
    architecture = study.full.architecture
    num_prefix, num_tokens = study.span.start, len(study.layout.token_ids)
    kept = torch.zeros(architecture.num_layers, architecture.num_heads, num_tokens, dtype=torch.bool)
    for layer in range(architecture.num_layers):
        kept[layer, :, max(0, study.full.first_visible(layer) - num_prefix) :] = True
    if (per_head := slots_per_head(settings.ratio, num_tokens)) < num_tokens:
        num_slots = (per_head - study.layout.num_recent) * len(study.heads)
        best = keep_best(
            study.scores, num_slots, 1 if settings.portable else FLOOR if settings.ratio < SMALL_RATIO else LOW_FLOOR
        )
        kept[architecture.full_layers, :, : best.shape[-1]] = best
    return kept
