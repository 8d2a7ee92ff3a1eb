"""Add text to a pack. It is read behind the slots that are there, which stay as they are, and compacted alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from transformers import PreTrainedModel

from kvpack.compact.assembly import FittedPart, assemble, estimate_of, finish_part, mean_estimate
from kvpack.compact.compaction import compact
from kvpack.compact.document import build_parts
from kvpack.compact.effort import effort_for
from kvpack.compact.layout import Layout, check_num_parts, lay_out_more, part_limit
from kvpack.compact.limits import room_for
from kvpack.compact.settings import Recipe, as_document
from kvpack.compact.study import followed_by, study_part
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.placement import as_arrays, as_slots, place_part, state_array
from kvpack.engines.transformers.prefill import prefill, read_on
from kvpack.errors import ModelMismatchError
from kvpack.format.document import Document, check_length, joined
from kvpack.format.file import Contents
from kvpack.format.header import Settings
from kvpack.format.identity import check_identity
from kvpack.format.tensors import PartTensors, token_lengths
from kvpack.format.text import document_of, source_of
from kvpack.format.writing import Spool
from kvpack.matching.budget import ratio_of, slots_per_head
from kvpack.progress import Progress


def append_document(
    contents: Contents,
    model: Any,
    tokenizer: Any,
    text: str | Document,
    *,
    spool_folder: Path | None = None,
    progress: Progress,
) -> Contents:
    """Add text to a document's pack, which must hold its own text."""
    header, model, addition = contents.header, unwrap(model), as_document(text)
    texts, prefix_ids = contents.texts(), contents.prefix.token_ids.tolist()
    check_identity(header.model, identity := identify(model, tokenizer))
    # The ratio stays. A size or a fidelity that it was chosen for may no longer hold.
    settings = msgspec.structs.replace(header.settings, max_size=None, min_fidelity=None)
    old = document_of(header, texts)
    document = joined(old, addition)
    check_length(len(document.text), "The document with this text")
    parts = [FittedPart(settings.ratio, *each) for each in zip(header.parts, texts, contents.parts, strict=True)]

    prompt, last = Prompt(tokenizer, settings.system, settings.template_args), parts[-1]
    new = _continuation(last, document.text[len(old.text) :], prompt, prefix_ids)
    architecture, num_prefix = architecture_of(model.config), header.prefix.tokens
    limit = room_for(architecture, num_prefix, last.info.tokens)
    if len(parts) > 1 or settings.part_tokens is not None:
        limit = min(limit, settings.part_tokens or part_limit(architecture, num_prefix, None))
    # Coded slots would not survive being rounded again.
    if last.info.tokens + len(new.token_ids) <= limit and not settings.is_coded and not last.info.is_pending:
        parts[-1] = _extend_part(model, last, place_part(contents, -1, model), new, settings, progress)
    else:
        if identity.frequencies != header.model.frequencies:  # A pack has one set of them for all its parts.
            raise ModelMismatchError(
                "This model's rotary frequencies are rounded otherwise than the pack's, since one was cast after "
                "loading. Append with the model as it was at the build, or rebuild the pack."
            )
        span = last.info.span or (0, len(old.text))
        parts[-1] = replace(last, info=msgspec.structs.replace(last.info, span=span))
        layouts = lay_out_more(architecture, prompt, prefix_ids, document, span, settings)
        check_num_parts(len(parts) + len(layouts))
        spool = Spool(spool_folder) if layouts[1:] else None
        parts += [part for _, _, part in build_parts(model, layouts, Recipe(settings), spool, progress)]
    source = msgspec.structs.replace(
        source_of(document), collection=header.source.collection, file=header.source.file, is_appended=True
    )
    longer = assemble(header.model, settings, document, source, contents.prefix, parts)
    # At 16 bits and more, nothing was added that the pack's own format lacks.
    return (
        longer
        if settings.bits < 16
        else replace(longer, header=msgspec.structs.replace(longer.header, format=header.format))
    )


def _continuation(part: FittedPart, text: str, prompt: Prompt, prefix_ids: list[int]) -> Layout:
    """The new text, after the white space at the part's end, which no token stands for yet."""
    text = part.text[len(part.text.rstrip()) :] + text
    token_ids, ends = prompt.continuation(text)
    return Layout(text, None, prompt, prefix_ids, token_ids, token_lengths(ends, text), 0)


def _extend_part(
    model: PreTrainedModel, part: FittedPart, context: Context, new: Layout, settings: Settings, progress: Progress
) -> FittedPart:
    """context holds the part, and new is its continuation."""
    num_old, num_new = part.info.tokens, len(new.token_ids)
    # What the longer part may have more, but never nothing.
    per_head = max(1, slots_per_head(settings.ratio, num_old + num_new) - slots_per_head(settings.ratio, num_old))
    fitting = msgspec.structs.replace(settings, ratio=ratio_of(per_head, num_new), bits=max(settings.bits, 16))
    new = replace(new, num_recent=min(settings.keep_recent, per_head))
    with evaluating(model):
        progress("Reading the document", 0, 1)
        full = read_on(model, prefill(model, []).behind(context), new.token_ids)
        study = study_part(
            model, new, fitting, progress=progress, full=full, effort=effort_for(settings, num_old + num_new)
        )
        slots = compact(study, fitting, progress)
        progress("Measuring fidelity", 0, 1)
        estimate = mean_estimate(
            (part.info.estimate, num_old), (estimate_of(study, context.then(slots, num_new, full.state)), num_new)
        )
        progress("Measuring fidelity", 1, 1)

    old, text = part.read(), part.text.rstrip()
    assert old.token_ids is not None and old.token_lengths is not None
    lengths, num_spaces = old.token_lengths.tolist(), len(part.text) - len(text)
    lengths[-1] -= num_spaces
    span = part.info.span and (part.info.span[0], part.info.span[1] - num_spaces + len(new.text))
    ids = old.token_ids.tolist() + new.token_ids
    whole = replace(new, text=text + new.text, span=span, token_ids=ids, token_lengths=lengths + new.token_lengths)
    slots = followed_by(
        as_slots(old.slots(context.architecture.head_size)), num_old, slots, num_new, context.architecture
    )
    tensors = PartTensors.of(as_arrays(slots), settings.bits, state_array(full.state))
    return finish_part(tensors, whole, estimate, settings.ratio)
