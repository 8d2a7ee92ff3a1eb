"""Which model to load, where its files are, and what kvpack knows of its design. This needs no torch or NumPy."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypedDict

from kvpack.engines.gguf.names import is_gguf as is_gguf
from kvpack.errors import GenerationError, ModelError, OptionError
from kvpack.format.header import ModelIdentity
from kvpack.machine import hub_snapshots

SMALL_DEFAULT, LARGE_DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_LARGE_MEMORY = 11e9  # A build holds 6.8 GB of weights in float32, and 1.8 GB more for the native engine.
_LARGE_CORES = 4  # The large model needs this many cores on a CPU without AVX2.

GGUF = "gguf"  # The `quantization` in the header of a pack that was built from a GGUF.

Quantize = int | str | None  # 8, 4 or "none".


class Loading(TypedDict, total=False):
    """The keywords that public functions take beside a model's name. ModelSpec has their defaults."""

    revision: str | None
    adapter: str | None
    device: str
    dtype: str
    quantize: Quantize


@dataclass(frozen=True)
class ModelSpec:
    """Which model to load, and how. Without a name it is the packs' own model, or else the default one."""

    name: str | None = None
    revision: str | None = None
    adapter: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantize: Quantize = None

    def __post_init__(self) -> None:
        check_quantize(self.quantize)

    @property
    def names_a_model(self) -> bool:
        return any((self.name, self.revision, self.adapter))

    @property
    def chosen(self) -> list[str]:
        """The names of the options, beside the model, that are not at their default."""
        return [name for name in Loading.__annotations__ if getattr(self, name) != getattr(ModelSpec, name)]

    def for_pack(self, own: ModelIdentity) -> "ModelSpec":
        """The model to load for a pack: the one that it was built with, except where this names another."""
        if self.name is None and has_moved(own.name):
            raise ModelError(
                f"The model was in {own.name}, and there is no such folder or file now. Name its new place with -m. "
                "Given once to kvpack build, that is stored in the packs, and nothing is fitted again."
            )
        if not (name := self.name or own.name):
            raise ModelError("This pack's model was never saved under a name. Name its folder with -m, or pass it in.")
        check_revision(name, self.revision)
        revision = self.revision or (own.revision if name == own.name else None)
        quantize = self.quantize if is_gguf(name) else quantize_for(own, self.quantize)
        return replace(self, name=name, revision=revision, adapter=self.adapter or own.adapter, quantize=quantize)


def default_model(beside: Iterable[str | None] = ()) -> str:
    """The model for a new pack. beside has the models of the packs that are already there.

    The choice depends on nothing that changes from run to run, so that all the packs can be asked together.
    """
    from kvpack.machine import cpu_features, num_cores, total_memory

    known = (each for each in beside if each in (SMALL_DEFAULT, LARGE_DEFAULT))
    if name := os.environ.get("KVPACK_MODEL") or next(known, None):
        return name
    is_quick = "avx2" in cpu_features() or num_cores() >= _LARGE_CORES
    return LARGE_DEFAULT if is_quick and total_memory() >= _LARGE_MEMORY else SMALL_DEFAULT


def has_moved(name: str | None) -> bool:
    """Whether a model's or an adapter's name is a folder or a file that is no longer there."""
    return name is not None and Path(name).is_absolute() and not os.path.exists(name)


def check_revision(name: str, revision: str | None) -> None:
    if revision is not None and os.path.isdir(name):
        raise OptionError(f"The model in {name} is a folder, which has no revisions. Leave out --revision.")


def check_quantize(quantize: Quantize) -> int | None:
    """The bits, or None for the weights as they are."""
    if str(quantize) not in ("8", "4", "none", "None"):
        raise OptionError(f"quantize is 8, 4 or none; got {quantize!r}.")
    return int(str(quantize)) if str(quantize).isdigit() else None


def quantize_for(own: ModelIdentity, quantize: Quantize) -> Quantize:
    """A pack's model is quantised as it was for the build, unless the user says otherwise."""
    return own.quantization if quantize is None and own.quantization in ("8", "4") else quantize


def portable_name(name: str) -> str:
    """A folder or a file is made absolute, so that the pack finds it from anywhere."""
    if name and os.path.isdir(name):
        return str(Path(name).resolve())
    return str(Path(name).absolute()) if os.path.isfile(name) and is_gguf(name) else name


def cached_file(name: str, filename: str, revision: str | None) -> Path | None:
    folder = None if os.path.isdir(name) else next(hub_snapshots(name, revision or "main"), None)
    return folder / filename if folder and os.path.isfile(folder / filename) else None


def local_file(name: str, filename: str, revision: str | None) -> Path | None:
    """A model's file, in its folder or in the hub's cache."""
    return Path(name, filename) if os.path.isfile(Path(name, filename)) else cached_file(name, filename, revision)


def shards_of(name: str, revision: str | None) -> set[str]:
    """The files that a checkpoint's index lists, if it has an index on this machine."""
    if (index := local_file(name, "model.safetensors.index.json", revision)) is not None:
        with suppress(ValueError, KeyError):
            return set(json.loads(index.read_text())["weight_map"].values())
    return set()


def safetensors_of(name: str, revision: str | None) -> list[Path | None]:
    """The path of each of a checkpoint's safetensors files, or None for one that is not on this machine."""
    return [local_file(name, each, revision) for each in sorted(shards_of(name, revision) or ["model.safetensors"])]


def stop_ids_in(eos_token_id: int | list[int] | None) -> set[int]:
    """A configuration names one stop token, several, or none."""
    listed = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    return {token for token in listed if token is not None}


def cached_commit(name: str, revision: str | None) -> str | None:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    config = cached_file(name, "config.json", revision)
    return None if config is None else config.parent.name


def model_folder(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The model's own folder, or one in the hub's cache, to which the files that match are downloaded."""
    from huggingface_hub import snapshot_download

    return Path(name if os.path.isdir(name) else snapshot_download(name, revision=revision, allow_patterns=patterns))


@dataclass(frozen=True)
class Architecture:
    """What kvpack needs to know of a model's design, whichever engine runs it."""

    family: str
    num_heads: int
    """The heads of keys and values in a layer."""
    num_query_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """For each layer with keys of its own: its sliding window, or None where it sees all and so can shrink."""
    max_positions: int
    rope_switch: int | None
    """LongRoPE rotates all keys anew once a prompt is longer than this, which a stored cache cannot follow."""
    cached_layers: tuple[int, ...]
    """The model's own number for each layer that has keys of its own."""
    reads: tuple[int, ...]
    """For each attention in the order that they run, the layer whose keys it reads. Several may share one's keys."""
    recurrent_layers: tuple[int, ...]
    fold: int = 1
    """How many of a sliding layer's smaller heads are stored as one."""

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def group(self) -> int:
        """How many query heads share one head of keys and values."""
        return self.num_query_heads // self.num_heads

    @property
    def full_layers(self) -> list[int]:
        return [layer for layer, window in enumerate(self.windows) if window is None]

    def position_limit(self, num_cached: int) -> int:
        """How long a prompt and its answer may grow, once their first num_cached tokens have been cached."""
        is_below_switch = self.rope_switch is not None and num_cached <= self.rope_switch
        return min(self.rope_switch or 0, self.max_positions) if is_below_switch else self.max_positions

    def room_behind(self, num_cached: int) -> int:
        return self.position_limit(num_cached) - num_cached

    def check_room(self, num_cached: int, num_live: int) -> None:
        if num_live > (room := self.room_behind(num_cached)):
            raise GenerationError(
                f"The model allows {num_cached + room:,} positions here and the document takes {num_cached:,}, which "
                f"leaves {room:,} for question and answer. Shorten one of them."
            )


class GgufFamily(NamedTuple):
    architecture: str
    """llama.cpp's name for the family."""
    is_interleaved: bool
    """Whether its GGUF puts side by side the two halves of a key that transformers rotates against each other."""


# The families that llama.cpp, MLX and vLLM read packs of. The tests run each of them in the real engines.
FAMILIES = {
    "llama": GgufFamily("llama", True),
    "mistral": GgufFamily("llama", True),
    "qwen2": GgufFamily("qwen2", False),
    "qwen3": GgufFamily("qwen3", False),
}
