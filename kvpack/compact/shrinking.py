"""Halve a part's slots on disk, by coding them at 4 bits. This needs neither the model nor the document.

A build chooses each number's step by the queries that it has recorded. Those are gone, so only spreads decide here.
"""

from dataclasses import replace

import numpy as np

from kvpack.format.slots import MEAN_STEP, STEPS_PER_OCTAVE, Grid, encode_stream
from kvpack.format.tensors import PartTensors

SHRUNK_BITS = 4
_KEY_BITS = 0.5  # Keys get this much more, and values this much less.


def shrunk(part: PartTensors, head_size: int) -> PartTensors:
    slots = part.slots(head_size)
    heads, states = slots.heads, np.concatenate([slots.keys, slots.values], axis=1)

    def by_head(numbers: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(slots.counts), numbers.shape[1]), np.float32)
        totals[slots.counts > 0] = np.add.reduceat(numbers, slots.offsets[:-1][slots.counts > 0])
        return totals / np.maximum(slots.counts, 1)[:, None]

    means = by_head(states)
    variances = by_head(np.square(states - means[heads])) + 1e-6 * np.square(means).mean(axis=1, keepdims=True)
    # The channels of a head's keys share one step, and so do those of its values. A normal variable has 2.05 bits more
    # than the log of its spread over its step.
    spreads = np.log2(variances + 1e-20).reshape(len(means), 2, head_size).mean(axis=2) / 2
    octaves = spreads + 2.05 - SHRUNK_BITS + np.array([-_KEY_BITS, _KEY_BITS])
    steps = (STEPS_PER_OCTAVE * octaves).round().repeat(head_size, axis=1)
    centres = (means / (MEAN_STEP * np.exp2(steps / STEPS_PER_OCTAVE))).round()
    grid = Grid(centres.astype(np.int32), steps.astype(np.int32), np.zeros((len(heads), 2), np.int32))
    codes = ((states - grid.centres(heads)) / grid.spacing(heads)).round().astype(np.int32)
    stream = encode_stream(grid, codes, slots.bias, slots.origins, slots.offsets)
    return replace(without_slots(part), offsets=part.offsets, stream=stream, state=part.state)


def without_slots(part: PartTensors) -> PartTensors:
    return PartTensors(text=part.text, token_ids=part.token_ids, token_lengths=part.token_lengths)
