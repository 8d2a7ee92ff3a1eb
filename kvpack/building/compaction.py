"""Steps 3 to 7 over a whole study: choose the slots and fit them."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from kvpack.building.distillation import distil
from kvpack.building.stretch import Stretch
from kvpack.building.study import Head, Study
from kvpack.errors import ModelError
from kvpack.format.header import Settings
from kvpack.format.quantised import decode_keys, encode_keys
from kvpack.matching.budget import FLOOR, keep_best, slots_per_head
from kvpack.matching.cluster import cluster_head
from kvpack.matching.fit import DAMPING, Slots, fit_head, join
from kvpack.matching.refine import refine_head
from kvpack.progress import Progress

# Shares of a head's tokens. One that keeps very few spreads its attention, and is served best by clusters. One that
# keeps half is close to exact already, and is the slowest to refine.
CLUSTER_BELOW = 0.05
REFINE_BELOW = 0.5
DAMP_MORE_ABOVE = 0.05  # A ratio.
# What a head costs whatever its size, in slots. It only paces the progress bar.
_HEAD_OVERHEAD = 200


def compact(study: Study, settings: Settings, progress: Progress) -> Stretch:
    """The slots of the layout's tokens, on the CPU."""
    kept, span = choose_tokens(study, settings), study.span
    heads = list(product(range(kept.shape[0]), range(kept.shape[1])))
    origins = {head: kept[head].nonzero()[:, 0] for head in heads}
    total, done = int(kept.sum()) + _HEAD_OVERHEAD * len(heads), 0
    progress("Fitting the slots", done, total)
    fitted, refined = {}, []
    for head in heads:
        positions = span.start + origins[head]
        fitted[head] = study.slots_at(head, positions[positions < span.stop])
        if head[0] in study.layers and (count := len(fitted[head].keys)):
            fitted[head] = _fit(study, head, positions[:count], settings)
            if _is_refined(count / (span.stop - span.start), settings):
                refined.append(head)
        done += len(positions) + _HEAD_OVERHEAD
        progress("Fitting the slots", done, total)
    if refined and study.effort.distil_steps:
        fitted |= distil(study, fitted, refined, settings, progress)
    recent = {head: study.slots_at(head, span.start + origins[head][len(fitted[head].keys) :]) for head in heads}
    slots = [Slots(*(tensor.cpu() for tensor in join(fitted[head], recent[head]))) for head in heads]
    if not all(tensor.isfinite().all() for head in slots for tensor in head):
        raise ModelError(f"The model overflowed in {study.model.dtype} on the probes. Use bfloat16 or float32.")
    return Stretch(study.full.architecture, slots, list(origins.values()), len(study.layout.token_ids))


def _fit(study: Study, head: Head, positions: Tensor, settings: Settings) -> Slots:
    layer, slots, span = study.layers[head[0]], study.slots_at(head, positions), study.span
    share = len(positions) / (span.stop - span.start)
    if share == 1 and not settings.fits_rounding:
        return slots
    references = layer.references.head(head[1], slots.keys.device)
    num_steps, generator = study.effort.refine_steps, torch.Generator().manual_seed(settings.seed)
    damping = DAMPING * min(max(settings.ratio / DAMP_MORE_ABOVE, 1), study.effort.most_damping)
    if share < CLUSTER_BELOW:
        k, v, _ = study.slots_at(head, span)
        seeds = (positions - span.start).to(k.device)
        slots = cluster_head(references, k, v, layer.scores[head[1]], seeds, layer.softcap)
    if share < 1:
        slots = fit_head(references, slots, layer.softcap, damping)
    refine = partial(
        refine_head, references, generator=generator, softcap=layer.softcap, has_bias=not settings.portable
    )
    if _is_refined(share, settings):
        slots = refine(slots, num_steps)
    if settings.fits_rounding:
        # Round the keys first, so that bias and values can make up for it. The recent keys share their range.
        keys = join(slots, study.slots_at(head, slice(span.stop, None))).keys
        rounded = decode_keys(*encode_keys(keys, settings.bits), settings.bits)[: len(positions)]
        slots = slots._replace(keys=rounded)
        if share < REFINE_BELOW:  # Least squares would undo the refinement.
            return refine(slots, num_steps // 2, moves_keys=False)
        return fit_head(references, slots, layer.softcap, damping)
    return slots


def _is_refined(share: float, settings: Settings) -> bool:
    return share < (1 if settings.portable else REFINE_BELOW)


def choose_tokens(study: Study, settings: Settings) -> Tensor:
    """A mask [L, H, T]. Sliding layers keep their window, outside the budget."""
    architecture = study.full.architecture
    num_prefix, num_tokens = study.span.start, len(study.layout.token_ids)
    kept = torch.zeros(architecture.num_layers, architecture.num_heads, num_tokens, dtype=torch.bool)
    for layer in range(architecture.num_layers):
        kept[layer, :, max(0, study.full.first_visible(layer) - num_prefix) :] = True
    if (per_head := slots_per_head(settings.ratio, num_tokens)) < num_tokens:
        scores = torch.stack([study.layers[layer].scores.cpu() for layer in architecture.full_layers])
        num_slots = (per_head - study.layout.num_recent) * len(scores) * architecture.num_heads
        kept[architecture.full_layers, :, : scores.shape[-1]] = keep_best(
            scores, num_slots, 1 if settings.portable else FLOOR
        )
    return kept
