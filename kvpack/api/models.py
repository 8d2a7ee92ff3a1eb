"""Load a model the way that the command line does."""

from collections.abc import Callable
from typing import Any

from kvpack.api.options import default_model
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
    return load_checked(
        lambda config, tokenizer: None,
        name,
        revision=revision,
        adapter=adapter,
        device=device,
        dtype=dtype,
        progress=progress,
    )


def load_checked(
    check: Callable[[Any, Any], object], name: str | None, *, revision: str | None, progress: Progress, **options: Any
) -> tuple[Any, Any]:
    """check sees the configuration and the tokenizer, and can raise before the weights are loaded."""
    name = str(name or default_model())
    config, tokenizer = load_tokenizer(name, revision, progress)
    check(config, tokenizer)
    return load_weights(name, config, revision=revision, progress=progress, **options), tokenizer
