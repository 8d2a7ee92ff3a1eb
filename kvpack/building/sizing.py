"""Choose the ratio from what the user needs: a size in bytes, or a fidelity."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from kvpack.building.document import Document
from kvpack.errors import OptionError
from kvpack.format.file import Contents
from kvpack.format.header import ModelIdentity, Settings
from kvpack.format.tensors import stored_integers
from kvpack.matching.budget import slots_per_head

# More than the safetensors table and the header's counts, checksums and estimate can take.
_BOOKKEEPING_BYTES = 2200
# The search ends when it knows the number of slots to within this factor.
_SEARCH_PRECISION = 1.1


def ratio_for_size(
    document: Document, model: ModelIdentity, settings: Settings, *, keep_text: bool, labels: Any
) -> float:
    """The largest ratio whose file fits in settings.max_size. labels is all else that the header will hold."""
    assert settings.max_size is not None
    num_tokens, num_heads = len(document.token_ids), len(model.windows) * model.heads
    is_quantised = settings.bits < 16
    slot = 2 * model.head_size * settings.bits // 8 + 4 + stored_integers([num_tokens - 1]).nbytes + 2 * is_quantised
    pooled = model.windows.count(None) * model.heads

    # The header is JSON inside a JSON string.
    header = msgspec.json.encode([model, msgspec.structs.replace(settings, max_size=None), labels]).decode()
    fixed = _BOOKKEEPING_BYTES + len(msgspec.json.encode(header))
    fixed += model.cache_bytes(len(document.prefix_ids), 0) * (2 if settings.bits == 32 else 1)
    fixed += 4 * (len(document.prefix_ids) + num_heads + 1) + 8 * num_heads * model.head_size * is_quantised
    fixed += slot * (model.full_slots(num_tokens) - pooled * num_tokens)  # The sliding layers.
    if keep_text:
        fixed += len(document.text.encode())
        fixed += stored_integers(document.token_ids).nbytes + stored_integers(document.token_lengths).nbytes

    per_head = (settings.max_size - fixed) // (pooled * slot)
    if per_head < (fewest := max(1, min(settings.keep_recent, num_tokens))):
        raise OptionError(
            f"No pack of this document fits in {settings.max_size:,} bytes. The smallest takes "
            f"{fixed + fewest * pooled * slot:,}, and keeps next to nothing"
            f"{' but the recent tokens' * bool(settings.keep_recent)}. Allow more."
        )
    return _ratio_of(min(per_head, num_tokens), num_tokens)


def smallest_reaching(
    fidelity: float, most: float, num_tokens: int, make: Callable[[float], Contents], fewest: int = 0
) -> Contents:
    """Bisect on the logarithm of the slots, from `fewest` a head up to the ratio `most`. make builds a pack."""
    too_few, enough = max(fewest - 1, 0), slots_per_head(most, num_tokens)
    best = None
    while enough > max(too_few + 1, too_few * _SEARCH_PRECISION):
        # Until one has failed, step down by thirds: the smallest packs are almost never the answer.
        middle = max(too_few + 1, int(math.sqrt(too_few * enough) if too_few else enough / 3))
        contents = _measurable(make(_ratio_of(middle, num_tokens)))
        if (contents.header.fidelity or 0) >= fidelity:
            enough, best = middle, contents
        else:
            too_few = middle
    best = best or _measurable(make(most))
    if (reached := best.header.fidelity or 0) < fidelity:
        raise OptionError(
            f"No pack reaches a fidelity of {fidelity:g}. The best was {math.floor(reached * 1e4) / 1e4:g}, at ratio "
            f"{most:g}. Ask for that, or allow a larger size or more bits."
        )
    return best


def _measurable(contents: Contents) -> Contents:
    if contents.header.fidelity is None:
        raise OptionError("This document makes almost no difference to the model, so it has no fidelity. Give a ratio.")
    return contents


def _ratio_of(per_head: int, num_tokens: int) -> float:
    """The shortest decimal that gives exactly this budget."""
    ratios = (per_head * 10**digits // num_tokens / 10**digits for digits in range(8))
    return next(ratio for ratio in ratios if slots_per_head(ratio, num_tokens) == per_head)
