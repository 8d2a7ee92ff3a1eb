"""Build a pack from text."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from kvpack.api.options import as_json, check_text, expected_questions, make_settings
from kvpack.api.pack import Pack
from kvpack.building.assembly import assemble
from kvpack.building.document import lay_out
from kvpack.building.sizing import ratio_for_size, smallest_reaching
from kvpack.building.study import study_document
from kvpack.errors import DocumentError
from kvpack.format.file import Contents
from kvpack.library.questions import Question
from kvpack.progress import Progress, silent
from kvpack.runtime.architecture import unwrap
from kvpack.runtime.identity import identify


def build(
    model: Any,
    tokenizer: Any,
    text: str,
    *,
    ratio: float | None = None,
    max_size: int | None = None,
    min_fidelity: float | None = None,
    effort: str = "standard",
    questions: Sequence[str | Question] | None = None,
    keep_recent: int = 0,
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

    The ratio is 0.2 unless it is given, or chosen: max_size fills that many bytes, and min_fidelity finds the smallest
    pack whose own estimate reaches it.

    effort is "fast", "standard" or "best". questions are those that you expect, which the pack is then fitted to as
    well. The last keep_recent tokens stay exact, within the budget.

    system replaces the template's own system prompt, and template_args are variables for the template. name is the
    source's name, and fields are any JSON values of your own; both are stored in the header.
    """
    settings = make_settings(
        ratio=ratio,
        max_size=max_size,
        min_fidelity=min_fidelity,
        effort=effort,
        questions=questions,
        keep_recent=keep_recent,
        bits=bits,
        seed=seed,
        system=system,
        template_args=template_args,
    )
    fields = as_json(fields, "fields")
    check_text(text, "The document", DocumentError)
    if name is not None:
        check_text(name, "The name")
    model = unwrap(model)
    if max_size is not None:
        document, identity = lay_out(model.config, tokenizer, text, settings), identify(model, tokenizer)
        largest = ratio_for_size(document, identity, settings, keep_text=keep_text, labels=[name, fields])
        settings = replace(settings, ratio=largest)
    study = study_document(model, tokenizer, text, settings, expected_questions(questions), progress)
    make = partial(assemble, study, name=name, keep_text=keep_text, fields=fields)
    if min_fidelity is None:
        return Pack(make(settings, progress=progress))

    def attempt(ratio: float) -> Contents:
        def report(stage: str, done: int, total: int) -> None:
            progress(f"{stage} at {ratio:g}", done, total)

        return make(replace(settings, ratio=ratio), progress=report)

    num_tokens, fewest = len(study.document.token_ids), min(keep_recent, len(study.document.token_ids))
    return Pack(smallest_reaching(min_fidelity, settings.ratio, num_tokens, attempt, fewest))
