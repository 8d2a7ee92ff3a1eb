"""Add text to a pack."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvpack.api.build import build_parts
from kvpack.api.options import Recipe, as_document
from kvpack.api.pack import Pack
from kvpack.building.assembly import FittedPart, assemble
from kvpack.building.extension import continuation, extend_part
from kvpack.building.layout import check_num_parts, lay_out_more, part_limit, room_for
from kvpack.errors import ModelMismatchError
from kvpack.format.document import Document, check_length, joined
from kvpack.format.header import require_document
from kvpack.format.identity import check_identity
from kvpack.format.text import document_of, source_of
from kvpack.progress import Progress
from kvpack.runtime.architecture import architecture_of, unwrap
from kvpack.runtime.identity import identify
from kvpack.runtime.prompt import Prompt


def append_document(
    pack: Pack,
    model: Any,
    tokenizer: Any,
    text: str | Document,
    *,
    spool_folder: Path | None = None,
    progress: Progress,
) -> Pack:
    header, model, addition = pack.header, unwrap(model), as_document(text)
    require_document(header, pack._store.path or "This pack")
    texts = [part.text for part in pack.parts]
    check_identity(header.model, identity := identify(model, tokenizer))
    # The ratio stays. A size or a fidelity that it was chosen for may no longer hold.
    settings = msgspec.structs.replace(header.settings, max_size=None, min_fidelity=None)
    old = document_of(header, texts)
    document = joined(old, addition)
    check_length(len(document.text), "The document with this text")
    parts = [FittedPart(settings.ratio, *each) for each in zip(header.parts, texts, pack._contents.parts, strict=True)]

    prompt, last = Prompt(tokenizer, settings.system, settings.template_args), parts[-1]
    new = continuation(last, document.text[len(old.text) :], prompt, pack.prefix_ids)
    architecture, num_prefix = architecture_of(model.config), header.prefix.tokens
    limit = room_for(architecture, num_prefix, last.info.tokens)
    if len(parts) > 1 or settings.part_tokens is not None:
        limit = min(limit, settings.part_tokens or part_limit(architecture, num_prefix, None))
    # New keys widen their head's range, and at 4 bits the old ones would not survive being rounded to it again.
    if last.info.tokens + len(new.token_ids) <= limit and settings.bits > 4:
        parts[-1] = extend_part(model, last, pack.parts[-1]._context(model), new, settings, progress)
    else:
        if identity.frequencies != header.model.frequencies:  # A pack has one set of them for all its parts.
            raise ModelMismatchError(
                "This model's rotary frequencies are rounded otherwise than the pack's, since one was cast after "
                "loading. Append with the model as it was at the build, or rebuild the pack."
            )
        span = last.info.span or (0, len(old.text))
        parts[-1] = replace(last, info=msgspec.structs.replace(last.info, span=span))
        layouts = lay_out_more(architecture, prompt, pack.prefix_ids, document, span, settings)
        check_num_parts(len(parts) + len(layouts))
        parts += build_parts(model, layouts, Recipe(settings), spool_folder, progress)[1]
    source = msgspec.structs.replace(
        source_of(document), collection=header.source.collection, file=header.source.file, is_appended=True
    )
    return Pack(assemble(header.model, settings, document, source, pack._contents.prefix, parts))
