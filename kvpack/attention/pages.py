"""One layer's slots, cut into pages of equal size so that all heads can be read in one product.

Heads hold very different numbers of slots, so padding them all to the longest would waste most of the work.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvpack.attention.attention import NEVER
from kvpack.attention.device import takes_cpu_path
from kvpack.attention.slots import Slots

PAGE_SLOTS = 128
# A CPU reads each pack on its own, so there a small pack can have smaller pages, which hold less padding.
SMALL_PAGE_SLOTS = 64
_SMALL_HEAD_SLOTS = 512


@dataclass(eq=False)
class Pages:
    """Each page belongs to one head, and a head's pages stand together. W is the slots in a page."""

    keys: Tensor  # [pages, W, D]
    values: Tensor  # [pages, W, D]
    bias: Tensor  # [pages, 1, W], NEVER for padding
    origins: Tensor  # [pages, 1, W]
    pages_per_head: NDArray[np.int64]  # [H]
    ranges: Tensor | None = None
    """[pages, 4, D], where keys and values are 8-bit codes: the keys' lows and steps, and then the values'."""

    @property
    def dtype(self) -> torch.dtype:
        return self.keys.dtype if self.ranges is None else self.ranges.dtype

    def move_to(self, device: torch.device) -> None:
        # The keys move last, so a thread that finds them in place finds everything in place.
        if self.keys.device != device:
            self.values, self.bias, self.origins = (each.to(device) for each in (self.values, self.bias, self.origins))
            self.ranges = None if self.ranges is None else self.ranges.to(device)
            self.keys = self.keys.to(device)


def page_size(slots_per_head: float, device: torch.device) -> int:
    return SMALL_PAGE_SLOTS if slots_per_head < _SMALL_HEAD_SLOTS and takes_cpu_path(device) else PAGE_SLOTS


def paginate(slots: Slots, size: int, dtype: torch.dtype) -> Pages:
    """Cut one layer's slots into pages of this size. Gradients flow back to the slots."""
    offsets = slots.offsets.numpy()
    pages_per_head = -(-np.diff(offsets) // size)
    heads = np.repeat(np.arange(len(pages_per_head)), pages_per_head)
    numbers = np.arange(len(heads)) - (pages_per_head.cumsum() - pages_per_head)[heads]
    places, last = (offsets[heads] + size * numbers)[:, None] + np.arange(size), offsets[heads + 1, None] - 1
    index = torch.from_numpy(np.minimum(places, last)).flatten()  # Padding repeats the head's last slot.
    device, shape = slots.keys.device, (len(heads), size, slots.keys.shape[1])
    there, is_padding = index.to(device), torch.from_numpy(places > last).to(device)
    keys, values = (states.index_select(0, there).to(dtype).view(shape) for states in (slots.keys, slots.values))
    bias = slots.bias.index_select(0, there).view(shape[:2]).masked_fill(is_padding, NEVER)
    origins = slots.origins.index_select(0, index).to(device, torch.int32).view(shape[:2])
    return Pages(keys, values, bias[:, None], origins[:, None], pages_per_head)


def in_8_bits(pages: Pages, dtype: torch.dtype) -> Pages:
    """Each page has its own range for each channel. The ranges are in this dtype, which the codes decode to."""
    codes, ranges = [], []
    for states in (pages.keys, pages.values):
        low = states.amin(dim=1, keepdim=True).to(dtype)
        step = ((states.amax(dim=1, keepdim=True) - low) / 255).to(dtype)
        codes.append((states - low).div_(step.float().clamp(min=1e-30)).round_().clamp_(0, 255).to(torch.uint8))
        ranges += [low, step]
    return replace(pages, keys=codes[0], values=codes[1], ranges=torch.cat(ranges, dim=1))
