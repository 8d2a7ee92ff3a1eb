"""A model's settings and weights as its files hold them, under transformers' names. This needs no torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (It gives NumPy the bfloat16 that safetensors asks for.)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvpack.engines.identity import Weight
from kvpack.engines.models import ModelSpec, local_file, shards_of
from kvpack.errors import ModelError
from kvpack.format.slots import Floats, Integers
from kvpack.native.program import Blocks


class Stored(NamedTuple):
    """One tensor, with its rows in transformers' order. Threads may read it side by side."""

    shape: tuple[int, ...]
    bits: int
    """About how many bits a number has."""
    read: Callable[[int, int], NDArray[Any]]
    """The rows from a start to a stop, in any type of float."""
    read_blocks: Callable[[int, int], Blocks] | None = None
    """The same rows, where the file has them in blocks of 4 bits or 8 that need not be rounded again."""

    def sample(self, places: Integers) -> Floats:
        if len(self.shape) == 1:
            return self.read(0, self.shape[0])[places].astype(np.float32)
        pairs = (divmod(place, self.shape[1]) for place in places.tolist())
        return np.array([self.read(row, row + 1)[0, column] for row, column in pairs], np.float32)


@dataclass(frozen=True)
class Checkpoint:
    label: str
    folder: Path
    config: dict[str, Any]
    """What config.json has, or would have."""
    stop_ids: set[int]
    tensors: dict[str, Stored]

    def weights(self) -> dict[str, Weight]:
        return {name: Weight(each.shape, each.bits, each.sample) for name, each in self.tensors.items()}


def open_checkpoint(spec: ModelSpec) -> Checkpoint | None:
    """None unless all of the model's files are on this machine, as safetensors. This reads no weights yet."""
    name = str(spec.name)
    files = ["config.json", *sorted(shards_of(name, spec.revision) or ["model.safetensors"])]
    config_path, *paths = (local_file(name, each, spec.revision) for each in files)
    if config_path is None or None in paths:
        return None
    try:
        config, tensors = json.loads(config_path.read_bytes()), {}
        generation = local_file(name, "generation_config.json", spec.revision)
        ends = (json.loads(generation.read_bytes()) if generation else config).get("eos_token_id")
        for path in paths:
            file = safe_open(str(path), "np")
            tensors |= {key: _stored(file.get_slice(key)) for key in file.keys()}  # noqa: SIM118 (It is no dict.)
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load {name}: {error}. Check that it is a whole model in transformers' format."
        ) from error
    return Checkpoint(name, config_path.parent, config, set(ends if isinstance(ends, list) else [ends]) - {None}, tensors)


def _stored(tensor: Any) -> Stored:
    return Stored(tuple(tensor.get_shape()), 16, lambda start, stop: tensor[start:stop])
