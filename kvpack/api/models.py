"""Load a model the way that the command line does."""

from typing import Any

from kvpack.api.options import default_model
from kvpack.building.document import lay_out
from kvpack.format.header import Settings
from kvpack.progress import Progress, silent
from kvpack.runtime.loading import load_tokenizer, load_weights


def load_model(
    name: str | None = None,
    *,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: Progress = silent,
) -> tuple[Any, Any]:
    """A stock transformers model and its tokenizer, from the hub or a folder. It never runs a repository's code."""
    name = str(name or default_model())
    config, tokenizer = load_tokenizer(name, revision, progress)
    model = load_weights(
        name, config, revision=revision, adapter=adapter, device=device, dtype=dtype, progress=progress
    )
    return model, tokenizer


def load_model_for(
    text: str, settings: Settings, name: str | None, *, revision: str | None, progress: Progress, **options: Any
) -> tuple[Any, Any]:
    """As load_model, but a document that is too long for the model is refused before its weights are loaded."""
    name = str(name or default_model())
    config, tokenizer = load_tokenizer(name, revision, progress)
    lay_out(config, tokenizer, text, settings)
    return load_weights(name, config, revision=revision, progress=progress, **options), tokenizer
