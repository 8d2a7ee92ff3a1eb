"""A model's settings and weights as its files hold them, under transformers' names. This needs no torch."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes  # noqa: F401 (It gives NumPy the bfloat16 that safetensors asks for.)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvpack.engines.gguf.names import Located, download, locate
from kvpack.engines.identity import Weight, check_checkpoint, mismatch
from kvpack.engines.models import ModelSpec, is_gguf, local_file, safetensors_of, stop_ids_in
from kvpack.engines.rotary import frequencies_for, rope_of
from kvpack.errors import ModelError
from kvpack.format.files import stamp_of
from kvpack.format.header import ModelIdentity, model_difference
from kvpack.format.slots import Floats, Integers
from kvpack.native.program import Blocks
from kvpack.progress import Progress, silent

if TYPE_CHECKING:
    from kvpack.engines.gguf.files import Tensor


class Stored(NamedTuple):
    """One tensor, with its rows in transformers' order. Threads may read it side by side."""

    shape: tuple[int, ...]
    bits: int
    """About how many bits a number has."""
    read: Callable[[int, int], NDArray[Any]]
    """The rows from a start to a stop, in any type of float."""
    read_blocks: Callable[[int, int], Blocks] | None = None
    """The same rows, where the file has them in blocks of 4 bits or 8 that need not be rounded again."""
    read_places: Callable[[Integers], Floats] | None = None
    """The numbers at places of the flattened tensor, where that is quicker than reading their rows."""

    def sample(self, places: Integers) -> Floats:
        if self.read_places is not None:
            return self.read_places(places)
        if len(self.shape) == 1:
            return self.read(0, self.shape[0])[places].astype(np.float32)
        pairs = (divmod(place, math.prod(self.shape[1:])) for place in places.tolist())
        return np.array([self.read(row, row + 1).flat[column] for row, column in pairs], np.float32)

    def weight(self) -> Weight:
        return Weight(self.shape, self.bits, self.sample)


@dataclass(frozen=True)
class Checkpoint:
    label: str
    folder: Path
    """For a GGUF, its first file."""
    config: dict[str, Any]
    """What config.json has, or would have."""
    stop_ids: set[int]
    tensors: dict[str, Stored]
    stamps: list[tuple[object, ...]]
    """These change whenever a file of weights does."""

    def weights(self) -> dict[str, Weight]:
        return {name: each.weight() for name, each in self.tensors.items()}

    def check(self, own: ModelIdentity) -> None:
        """Raise unless these are the weights and the settings of a pack's model, whose layers all rotate alike."""
        check_checkpoint(own, self.weights(), self.label)
        stated = {name: value for name, value in (self.config | rope_of(self.config)).items() if value is not None}
        size = int(own.head_size * stated.get("partial_rotary_factor", 1))
        # YaRN leaves the fastest frequencies as they are, so two of them check its base. Its factor is compared below.
        known = frequencies_for(stated, size)[: 2 if stated["rope_type"] == "yarn" else None].tolist()
        frequencies = {name: known + table[len(known) :] for name, table in own.frequencies.items()}
        attention = {name: stated.get(name, value) for name, value in own.attention.items()}
        attention |= {} if stated["rope_type"] == "default" else {"rope_type": stated["rope_type"]}
        if model_difference(own, msgspec.structs.replace(own, frequencies=frequencies, attention=attention)):
            raise mismatch(own, self.label, "other position or attention settings")


def open_checkpoint(spec: ModelSpec, progress: Progress = silent) -> Checkpoint | None:
    """This reads no weights yet. A GGUF is downloaded if need be. Any other model gives None, unless all of its files
    are on this machine, as safetensors."""
    if is_gguf(name := str(spec.name)):
        return gguf_checkpoint(download(locate(name, spec.revision), progress))
    config_path, paths = local_file(name, "config.json", spec.revision), safetensors_of(name, spec.revision)
    if config_path is None or None in paths:
        return None
    try:
        config = json.loads(config_path.read_bytes())
        generation = local_file(name, "generation_config.json", spec.revision)
        ends = (json.loads(generation.read_bytes()) if generation else config).get("eos_token_id")
        stamps = _stamps_of(path for path in paths if path)  # A file may be replaced once it is open.
        tensors = stored_in(path for path in paths if path)
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load {name}: {error}. Check that it is a whole model in transformers' format."
        ) from error
    return Checkpoint(name, config_path.parent, config, stop_ids_in(ends), tensors, stamps)


def _stamps_of(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    return [(path.resolve(), stamp_of(path)) for path in paths]


def stored_in(paths: Iterable[Path]) -> dict[str, Stored]:
    """The tensors of safetensors files. None is read yet."""
    files = (safe_open(str(path), "np") for path in paths)
    return {key: _stored(file.get_slice(key)) for file in files for key in file.keys()}  # noqa: SIM118 (It is no dict.)


def _stored(tensor: Any) -> Stored:
    return Stored(tuple(tensor.get_shape()), 16, lambda start, stop: tensor[start:stop])


def gguf_checkpoint(located: Located) -> Checkpoint:
    """The files must have been downloaded."""
    from kvpack.engines.gguf.design import config_of, weights_of
    from kvpack.engines.gguf.files import read_table
    from kvpack.engines.gguf.vocabulary import stop_ids_of

    table = read_table(located)
    config, stop_ids = config_of(table), stop_ids_of(table)
    tensors = {name: _stored_in_gguf(tensor) for name, tensor in weights_of(table, config).items()}
    for gate in [name for name in tensors if name.endswith("experts.gate_proj")]:
        if (up := gate.replace("gate_proj", "up_proj")) in tensors:
            tensors[gate.replace("gate_proj", "gate_up_proj")] = _fused(tensors.pop(gate), tensors.pop(up))
    config["eos_token_id"] = sorted(stop_ids) or None
    return Checkpoint(located.name, located.paths[0], config, stop_ids, tensors, _stamps_of(located.paths))


def _stored_in_gguf(tensor: "Tensor") -> Stored:
    read_blocks = (lambda start, stop: Blocks(*tensor.read_blocks(start, stop))) if tensor.has_blocks else None
    return Stored(tensor.shape, tensor.bits, tensor.read, read_blocks, tensor.sample)


def _fused(gate: Stored, up: Stored) -> Stored:
    """transformers holds each expert's two matrices as one [E, 2 × N, K]."""

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.concatenate([gate.read(start, stop), up.read(start, stop)], axis=1)

    return Stored((gate.shape[0], 2 * gate.shape[1], gate.shape[2]), min(gate.bits, up.bits), read)
