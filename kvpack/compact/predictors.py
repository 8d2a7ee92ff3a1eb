"""Where each model's predictor is stored, and how a build finds it."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open

from kvpack.errors import KvpackError
from kvpack.format.files import SUFFIX, Stamp, stamp_of
from kvpack.format.header import ModelIdentity, model_difference
from kvpack.machine import cache_folder, write_whole
from kvpack.matching.predictor import Predictor

_MODEL_KEY = "kvpack predictor 1"  # Other features or tensors need another number. Such a file is then passed over.
_CHECKSUM_KEY = "sha256"


def find_predictor(model: ModelIdentity) -> list[Predictor] | None:
    """One for each layer that can shrink. None if the model has not been calibrated."""
    path = next(_files_of(model), None)
    return None if path is None else _load(path, stamp_of(str(path)))


def save_predictor(model: ModelIdentity, layers: Sequence[Predictor]) -> Path:
    """It replaces the model's earlier one."""
    identity = msgspec.json.encode(model)
    path = next(_files_of(model), predictor_folder() / (hashlib.sha256(identity).hexdigest()[:16] + SUFFIX))
    tensors = {f"{at}.{name}": each for at, layer in enumerate(layers) for name, each in layer._asdict().items()}
    metadata = {_MODEL_KEY: identity.decode(), _CHECKSUM_KEY: _checksum(layers)}
    try:
        write_whole(path, safetensors.torch.save(tensors, metadata), 0o600)
    except OSError as error:
        raise _unwritable(error) from error
    return path


def predictor_folder() -> Path:
    """It exists when this returns."""
    try:
        (folder := _folder()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error) from error
    return folder


def _folder() -> Path:
    return cache_folder() / "predictors"


def _unwritable(error: OSError) -> KvpackError:
    return KvpackError(f"Cannot write to {_folder()}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room.")


def _files_of(model: ModelIdentity) -> Iterator[Path]:
    """The same model has slightly other weights in each dtype, so no file name could identify it."""
    for path in sorted(_folder().glob(f"*{SUFFIX}")):
        with suppress(OSError, SafetensorError, KeyError, msgspec.DecodeError), safe_open(path, "pt") as file:
            own = msgspec.json.decode((file.metadata() or {})[_MODEL_KEY], type=ModelIdentity)
            if model_difference(own, model) is None:
                yield path


@functools.lru_cache(1)
def _load(path: Path, stamp: Stamp | None) -> list[Predictor]:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        numbers = range(len(file.keys()) // len(Predictor._fields))
        layers = [Predictor(*(file.get_tensor(f"{at}.{name}") for name in Predictor._fields)) for at in numbers]
        if _checksum(layers) == file.metadata().get(_CHECKSUM_KEY):
            return layers
    raise KvpackError(f"The predictor {path} is damaged. Delete it, or run kvpack calibrate again.")


def _checksum(layers: Sequence[Predictor]) -> str:
    digest = hashlib.sha256()
    for layer in layers:
        for tensor in layer:
            digest.update(tensor.numpy().data)
    return digest.hexdigest()
