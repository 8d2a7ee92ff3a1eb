"""Where a model came from, so that a pack can load it again."""

import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import PreTrainedModel


class Origin(NamedTuple):
    name: str
    revision: str | None
    adapter: str | None
    quantize: int | None = None
    """The bits that kvpack quantised its weights to as it loaded them."""


def origin_of(model: PreTrainedModel) -> Origin:
    """transformers 5.27 forgets the revision that it loaded. Unless kvpack did the loading, main is the best guess."""
    if (known := getattr(model, "_kvpack_origin", None)) is not None:
        return known
    name = model.config.name_or_path
    revision = getattr(model.config, "_commit_hash", None) or cached_commit(name, None)
    return Origin(portable_name(name), revision, None)


def portable_name(name: str) -> str:
    """A folder is made absolute, so that the pack finds it from anywhere."""
    return str(Path(name).resolve()) if name and os.path.isdir(name) else name


def cached_file(name: str, filename: str, revision: str | None) -> Path | None:
    try:
        found = None if os.path.isdir(name) else try_to_load_from_cache(name, filename, revision=revision)
    except (HFValidationError, OSError):
        return None
    return Path(found) if isinstance(found, str) else None


def local_file(name: str, filename: str, revision: str | None) -> Path | None:
    """A model's file, in its folder or in the hub's cache."""
    return Path(name, filename) if os.path.isfile(Path(name, filename)) else cached_file(name, filename, revision)


def cached_commit(name: str, revision: str | None) -> str | None:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    config = cached_file(name, "config.json", revision)
    return None if config is None else config.parent.name
