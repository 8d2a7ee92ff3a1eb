"""Which model to load. This needs no torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from kvpack.errors import ModelError, OptionError
from kvpack.format.header import ModelIdentity

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

GGUF_SUFFIX = ".gguf"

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
        name, revision, adapter = locate_model(own, self.name, self.revision, self.adapter)
        return replace(self, name=name, revision=revision, adapter=adapter, quantize=quantize_for(own, self.quantize))


def default_model() -> str:
    return os.environ.get("KVPACK_MODEL") or DEFAULT_MODEL


def has_moved(name: str | None) -> bool:
    """Whether a model's or an adapter's name is a folder that is no longer there."""
    return name is not None and Path(name).is_absolute() and not os.path.isdir(name)


def check_not_moved(model: ModelIdentity) -> None:
    if has_moved(model.name):
        raise ModelError(
            f"The model was in {model.name}, and there is no such folder now. Name its new place with -m. Given once "
            "to kvpack build, that is stored in the packs, and nothing is fitted again."
        )


def check_revision(name: str, revision: str | None) -> None:
    if revision is not None and os.path.isdir(name):
        raise OptionError(f"The model in {name} is a folder, which has no revisions. Leave out --revision.")


def locate_model(
    own: ModelIdentity, name: str | None, revision: str | None, adapter: str | None
) -> tuple[str, str | None, str | None]:
    """The name, revision and adapter to load for a pack: its own, unless others are given."""
    if name is None:
        check_not_moved(own)
    if not (name or own.name):
        raise ModelError("This pack's model was never saved under a name. Name its folder with -m, or pass it in.")
    check_revision(name or own.name, revision)
    if name is None or name == own.name:
        return own.name, revision or own.revision, adapter or own.adapter
    return name, revision, adapter or own.adapter


def check_quantize(quantize: Quantize) -> int | None:
    """The bits, or None for the weights as they are."""
    if str(quantize) not in ("8", "4", "none", "None"):
        raise OptionError(f"quantize is 8, 4 or none; got {quantize!r}.")
    return int(str(quantize)) if str(quantize).isdigit() else None


def quantize_for(own: ModelIdentity, quantize: Quantize) -> Quantize:
    """A pack's model is quantised as it was for the build, unless the user says otherwise."""
    return own.quantization if quantize is None and own.quantization in ("8", "4") else quantize
