"""Hold the fast attention to the reference, on random slots of a model's shape."""

import math

import torch

from kvpack.attention import reference
from kvpack.attention.attention import Partial, attend, merge
from kvpack.attention.native import NativeAttention, is_available
from kvpack.attention.paged import PagedAttention, Read
from kvpack.attention.pages import PAGE_SLOTS, paginate
from kvpack.attention.slots import Slots
from kvpack.engines.architecture import Architecture

# For each row of the batch: the packs that it joins, with their weights.
_ROWS = ({0: 1.0}, {1: 1.0}, {0: 0.7, 1: 0.2, 2: 0.1})
_LIVE_TOKENS = 20
# Real logits are this large, and that is what 16 bits cannot hold.
_LOGIT_SPREAD = 8.0


def kernel_error(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> float:
    """The largest error of any query's output, as a share of its length."""
    heads, size, generator = architecture.num_heads, architecture.head_size, torch.Generator().manual_seed(0)

    def random(*shape: int, spread: float = 1.0) -> torch.Tensor:
        return (spread * torch.randn(shape, generator=generator)).to(device, dtype)

    def random_slots() -> Slots:
        counts = torch.randint(1, 5 * PAGE_SLOTS, (heads,), generator=generator)
        total, offsets = int(counts.sum()), torch.nn.functional.pad(counts.cumsum(dim=0), (1, 0))
        return Slots(random(total, size), random(total, size), random(total).float(), torch.arange(total), offsets)

    packs, num_queries = [random_slots() for _ in range(3)], 3 * architecture.num_query_heads // heads
    q = random(len(_ROWS), heads, num_queries, size, spread=_LOGIT_SPREAD / math.sqrt(size))
    k, v = random(2, len(_ROWS), heads, _LIVE_TOKENS, size)
    pages = [paginate(slots, PAGE_SLOTS, dtype) for slots in packs]
    rows = [[Read(pages[pack], math.log(weight)) for pack, weight in row.items()] for row in _ROWS]
    live = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    paged = PagedAttention(rows, heads, device, has_own_queries=False)
    actual = [paged.attend(q.flatten(0, 1), live)[0]]
    if is_available(device, dtype, size):
        native, mask = (
            NativeAttention(paged, num_queries, size, dtype),
            torch.zeros(len(_ROWS) * heads, 1, _LIVE_TOKENS),
        )
        actual.append(native.attend(q.view(len(_ROWS), -1, 1, size), None, k, v, mask, 1.0).view_as(actual[0]))

    expected: list[Partial] = []
    for row, own, keys, values in zip(_ROWS, q, k, v, strict=True):
        joined = reference.blend([reference.attend_slots(own, packs[pack]) for pack in row], list(row.values()))
        expected.append(merge(reference.attend_slots(own, Slots.exact(keys, values)), joined))
    outputs = reference.stack(expected).output.flatten(0, 1)
    return float(((torch.stack(actual).cpu() - outputs).norm(dim=-1) / outputs.norm(dim=-1)).max())
