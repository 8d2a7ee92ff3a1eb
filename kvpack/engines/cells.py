"""A portable part as the cells of another engine's cache: a key and a value for every head, and no bias."""

import numpy as np

from kvpack.engines.guests.attention import turned
from kvpack.errors import ExportError
from kvpack.format.file import Contents
from kvpack.format.header import Header
from kvpack.format.slots import Floats


def num_cells(header: Header, index: int) -> int:
    return header.prefix.tokens + header.parts[index].slots // (len(header.model.windows) * header.model.heads)


def cells_of(contents: Contents, index: int, prefix: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
    """Keys and values [L, H, cells, D], given those of the prefix.

    The engine puts the question right behind the cells, so all keys turn back by the tokens that were dropped.
    """
    header = contents.header
    slots, (frequencies,) = contents.parts[index]().slots(header.model.head_size), header.model.frequencies.values()
    if len(set(slots.counts)) > 1 or slots.bias.any():
        raise ExportError("This pack's heads differ in length or have a bias. Rebuild it with --portable.")
    keys, values = (
        np.concatenate([first.astype(np.float32), own.reshape(*first.shape[:2], -1, first.shape[3])], axis=2)
        for first, own in zip(prefix, (slots.keys, slots.values), strict=True)
    )
    return turned(np, keys, frequencies, int(slots.counts[0]) - header.parts[index].tokens), values
