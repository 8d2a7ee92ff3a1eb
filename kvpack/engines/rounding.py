"""A checkpoint's matrices, rounded and laid out for the native engine. They are kept on disk for the next start."""

import hashlib
import itertools
import os
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpack.engines.checkpoint import Checkpoint, Stored
from kvpack.engines.identity import EMBEDDING
from kvpack.errors import ModelError
from kvpack.machine import cache_folder, free_memory, write_whole
from kvpack.native.program import PANEL, Blocks, Matrix, layout_digest, threads

HEAD = "lm_head.weight"
KEPT_MODELS = 3
SMALLEST_KEPT = 50_000_000  # Fewer bytes than this are rounded again in a moment.
_PIECE_WEIGHTS = 2**17  # So many weights are rounded at a time, which keeps them in a core's own cache.


def matrices_of(checkpoint: Checkpoint, bits: int) -> dict[str, Matrix]:
    stored = {name: each for name, each in checkpoint.tensors.items() if len(each.shape) == 2}
    stored.setdefault(HEAD, stored.pop(EMBEDDING))
    # The logits suffer most from rounding, so the head keeps 8 bits.
    depths = {name: _bits_of(each, 8 if name == HEAD else bits) for name, each in stored.items()}
    ends = [0, *itertools.accumulate(Matrix.num_bytes(stored[name].shape, depths[name]) for name in stored)]

    def matrices_in(memory: NDArray[np.uint8]) -> dict[str, Matrix]:
        spans = zip(stored, itertools.pairwise(ends), strict=True)
        return {name: Matrix(stored[name].shape, depths[name], memory[start:end]) for name, (start, end) in spans}

    if ends[-1] > (free := free_memory()):
        raise ModelError(
            f"{checkpoint.label} needs about {ends[-1] / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. Choose a "
            "smaller model, or --quantize 4."
        )
    key = repr((checkpoint.stamps, depths, layout_digest()))
    path = cache_folder() / "weights" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):  # It may be missing, or cut short.
        kept = matrices_in(np.asarray(np.memmap(path, np.uint8, "r", shape=ends[-1])))
        with suppress(OSError):
            os.utime(path)
        return kept
    matrices = matrices_in(memory := np.zeros(ends[-1], np.uint8))
    _fill(matrices, stored)
    if len(memory) >= SMALLEST_KEPT:
        threading.Thread(target=_keep, args=(memory, path), name="kvpack-keeping-weights").start()
    return matrices


def _bits_of(stored: Stored, bits: int) -> int:
    """Weights that are stored in blocks of 4 bits stay so."""
    return min(bits, stored.read_blocks(0, 1).bits) if stored.read_blocks else bits


def _fill(matrices: Mapping[str, Matrix], stored: Mapping[str, Stored]) -> None:
    def fill(name: str) -> None:
        own, matrix = stored[name], matrices[name]
        read_blocks = own.read_blocks if _bits_of(own, 8) == matrix.bits else None
        step = PANEL * -(-_PIECE_WEIGHTS // (PANEL * matrix.width))
        for start in range(0, own.shape[0], step):
            rows = start, min(start + step, own.shape[0])
            matrix.fill(start, read_blocks(*rows) if read_blocks else Blocks.of(own.read(*rows), matrix.bits))

    list(threads()[1].map(fill, sorted(stored, key=lambda name: -stored[name].shape[0])))


def _keep(memory: NDArray[np.uint8], path: Path) -> None:
    """Only the latest few models are kept, and none where the disk is getting full. A failure here costs only time."""
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        for old in sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime)[KEPT_MODELS - 1 :]:
            old.unlink()
        if shutil.disk_usage(path.parent).free > 3 * len(memory):
            write_whole(path, memory.data, 0o600)
