"""Choose the ratio from what the user needs: a size in bytes, or a fidelity."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from kvpack.compact.assembly import FittedPart
from kvpack.compact.layout import Layout
from kvpack.errors import OptionError
from kvpack.format.coded import coded_bytes
from kvpack.format.header import ModelIdentity, Settings, stores_prefix
from kvpack.format.tensors import stored_integers
from kvpack.matching.budget import ratio_of, slots_per_head

# More than the safetensors table and the header's counts, checksums and estimates can take.
_PACK_BYTES, _PART_BYTES = 700, 1500
# The search ends when it knows the number of slots to within this factor.
_SEARCH_PRECISION = 1.1


def size_by_ratio(
    layouts: Sequence[Layout], model: ModelIdentity, settings: Settings, *, keep_text: bool, labels: Any
) -> Callable[[float], int]:
    """A close upper bound on the file's bytes at each ratio. labels is all else that the header will hold."""
    num_heads, num_prefix = len(model.windows) * model.heads, len(layouts[0].prefix_ids)
    pooled, size = model.windows.count(None) * model.heads, model.head_size

    # The header is JSON inside a JSON string.
    header = msgspec.json.encode([model, msgspec.structs.replace(settings, max_size=None), labels]).decode()
    fixed = _PACK_BYTES + len(msgspec.json.encode(header))
    fixed += 4 * num_prefix
    if stores_prefix(model, settings):
        fixed += model.cache_bytes(num_prefix, 0) * (2 if settings.bits == 32 else 1)
    parts = []
    for layout in layouts:
        count = len(layout.token_ids)
        slot = 2 * size * settings.bits // 8 + 4 + stored_integers([count - 1]).nbytes
        fixed += _PART_BYTES + 4 * (num_heads + 1) + model.state_bytes
        if settings.is_coded:
            fixed += coded_bytes(0, num_heads, size, settings.bits)
            slot = coded_bytes(1, 0, size, settings.bits) - coded_bytes(0, 0, size, settings.bits)
        elif settings.bits == 8:  # The scales of values and keys.
            slot += 2
            fixed += 4 * num_heads * size
        fixed += slot * (model.full_slots(count) - pooled * count)  # Sliding layers do not shrink with the ratio.
        if keep_text:
            fixed += len(layout.text.encode())
            fixed += stored_integers(layout.token_ids).nbytes + stored_integers(layout.token_lengths).nbytes
        parts.append((count, pooled * slot))
    return lambda ratio: fixed + sum(slots_per_head(ratio, count) * size for count, size in parts)


def ratio_for_size(layouts: Sequence[Layout], size_at: Callable[[float], int], max_size: int) -> float:
    """The largest ratio whose file fits."""
    longest, last = max(len(layout.token_ids) for layout in layouts), layouts[-1]
    fewest = max(1, math.ceil(last.num_recent * longest / len(last.token_ids)))
    per_head = bisect_right(range(1, longest + 1), max_size, key=lambda count: size_at(ratio_of(count, longest)))
    if per_head < fewest:
        raise OptionError(
            f"No pack of this document fits in {max_size:,} bytes. The smallest takes "
            f"{size_at(ratio_of(fewest, longest)):,}, and keeps next to nothing"
            f"{' but the recent tokens' if last.num_recent else ''}. Allow more."
        )
    return ratio_of(per_head, longest)


def smallest_reaching(fidelity: float, most: float, layout: Layout, make: Callable[[float], FittedPart]) -> FittedPart:
    """Bisect on the logarithm of the slots, up to the ratio `most`."""
    num_tokens = len(layout.token_ids)
    too_few, enough = max(layout.num_recent - 1, 0), slots_per_head(most, num_tokens)
    best = None
    while enough > max(too_few + 1, too_few * _SEARCH_PRECISION):
        # Until one has failed, step down by thirds: the smallest packs are almost never the answer.
        middle = max(too_few + 1, int(math.sqrt(too_few * enough) if too_few else enough / 3))
        if _fidelity(part := make(ratio_of(middle, num_tokens))) >= fidelity:
            enough, best = middle, part
        else:
            too_few = middle
    best = best or make(most)
    if (reached := _fidelity(best)) < fidelity:
        raise OptionError(
            f"No pack reaches a fidelity of {fidelity:g}. The best was {math.floor(reached * 1e4) / 1e4:g}, at ratio "
            f"{most:g}. Ask for that, or allow a larger size or more bits."
        )
    return best


def _fidelity(part: FittedPart) -> float:
    if part.info.estimate.fidelity is None:
        raise OptionError("This document makes almost no difference to the model, so it has no fidelity. Give a ratio.")
    return part.info.estimate.fidelity
