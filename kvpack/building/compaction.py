"""Steps 3 to 6 over a whole study: choose the slots and fit them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvpack.building.study import LayerStudy, Study
from kvpack.format.header import Settings
from kvpack.format.quantised import decode_keys, encode_keys
from kvpack.matching.budget import keep_best, slots_per_head
from kvpack.matching.fit import Slots, fit_head
from kvpack.matching.refine import refine_head
from kvpack.progress import Progress

# A head that keeps more of its tokens than this is close to exact already, and is the slowest to refine.
REFINE_BELOW = 0.5
# What a head costs whatever its size, in slots. It only paces the progress bar.
_HEAD_OVERHEAD = 200


def compact(study: Study, settings: Settings, progress: Progress) -> Iterator[tuple[Slots, Tensor]]:
    """Each head's slots and the tokens that they came from [S], layer by layer, on the CPU."""
    num_prefix, num_tokens = len(study.document.prefix_ids), len(study.document.token_ids)
    kept = _choose_tokens(study, settings.ratio)
    generator = torch.Generator().manual_seed(settings.seed)
    total, done = int(kept.sum()) + _HEAD_OVERHEAD * kept.shape[0] * kept.shape[1], 0
    progress("Fitting the slots", done, total)
    for index, (keys, values) in enumerate(zip(study.full.keys, study.full.values, strict=True)):
        for head, mask in enumerate(kept[index]):
            origins = mask.nonzero()[:, 0]
            k, v = (states[head, num_prefix + origins].float() for states in (keys, values))
            slots = Slots(k, v, k.new_zeros(len(k)))
            if index in study.layers and len(k):
                slots = _fit(study.layers[index], head, slots, len(k) / num_tokens, settings.bits, generator)
            done += len(k) + _HEAD_OVERHEAD
            progress("Fitting the slots", done, total)
            yield Slots(*(tensor.cpu() for tensor in slots)), origins


def _fit(layer: LayerStudy, head: int, slots: Slots, share: float, bits: int, generator: torch.Generator) -> Slots:
    """share is the share of its tokens that the head keeps."""
    if share == 1 and bits >= 16:
        return slots
    references = layer.references.head(head, slots.keys.device)
    if share < 1:
        slots = fit_head(references, slots, layer.softcap)
    if share < REFINE_BELOW:
        slots = refine_head(references, slots, generator, layer.softcap)
    if bits < 16:
        # Round the keys first, so that bias and values can make up for it.
        rounded = decode_keys(*encode_keys(slots.keys, bits), bits)
        slots = fit_head(references, slots._replace(keys=rounded), layer.softcap)
    return slots


def _choose_tokens(study: Study, ratio: float) -> Tensor:
    """A mask [L, H, T]. Sliding layers keep their window, outside the budget."""
    architecture = study.full.architecture
    num_prefix, num_tokens = len(study.document.prefix_ids), len(study.document.token_ids)
    kept = torch.zeros(architecture.num_layers, architecture.num_heads, num_tokens, dtype=torch.bool)
    for layer in range(architecture.num_layers):
        kept[layer, :, max(0, study.full.first_visible(layer) - num_prefix) :] = True
    if (per_head := slots_per_head(ratio, num_tokens)) < num_tokens:
        scores = torch.stack([study.layers[layer].scores.cpu() for layer in architecture.full_layers])
        kept[architecture.full_layers] = keep_best(scores, per_head * len(scores) * architecture.num_heads)
    return kept
