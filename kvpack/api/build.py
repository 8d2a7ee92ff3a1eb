"""Build a pack from text."""

from collections.abc import Mapping
from typing import Any

from kvpack.api.options import DEFAULT_RATIO, as_json, check_text, make_settings
from kvpack.api.pack import Pack
from kvpack.building.assembly import assemble
from kvpack.building.study import study_document
from kvpack.errors import DocumentError
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap


def build(
    model: Any,
    tokenizer: Any,
    text: str,
    *,
    ratio: float = DEFAULT_RATIO,
    bits: int = 16,
    seed: int = 0,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    name: str | None = None,
    keep_text: bool = True,
    fields: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Pack:
    """Read text once with a stock transformers causal language model, and keep the share `ratio` of its cache.

    system replaces the template's own system prompt, and template_args are variables for the template. name is the
    source's name, and fields are any JSON values of your own; both are stored in the header.
    """
    settings = make_settings(ratio=ratio, bits=bits, seed=seed, system=system, template_args=template_args)
    fields = as_json(fields, "fields")
    check_text(text, "The document", DocumentError)
    if name is not None:
        check_text(name, "The name")
    study = study_document(unwrap(model), tokenizer, text, settings, progress)
    return Pack(assemble(study, settings, name=name, keep_text=keep_text, fields=fields, progress=progress))
