"""Make a pack's contents from its parts' studies, and measure each part's fidelity as it will be stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate

import torch

from kvpack.building.compaction import compact
from kvpack.building.fidelity import fidelity_of, mean_kl
from kvpack.building.study import Study, evaluating
from kvpack.errors import ModelError
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import Estimate, Header, ModelIdentity, PartInfo, PrefixInfo, Settings, SourceInfo
from kvpack.format.tensors import (
    PartTensors,
    PrefixTensors,
    checksum,
    named,
    stored_floats,
    stored_integers,
    stored_slots,
)
from kvpack.format.text import digest
from kvpack.progress import Progress, silent
from kvpack.runtime.placement import place


@dataclass(frozen=True)
class FittedPart:
    ratio: float
    info: PartInfo
    text: str
    read: Callable[[], PartTensors]


def source_of(document: Document, *, keep_text: bool = True, collection: str | None = None) -> SourceInfo:
    """Without its text, a pack has no title or headings either."""
    return SourceInfo(
        name=document.name,
        sha256=digest(document.text),
        has_text=keep_text,
        collection=collection,
        title=document.title if keep_text else None,
        pages=document.pages,
        headings=document.headings if keep_text else (),
    )


def assemble(
    model: ModelIdentity,
    settings: Settings,
    document: Document,
    source: SourceInfo,
    prefix: PrefixTensors,
    parts: Iterable[FittedPart],
) -> Contents:
    infos, texts, readers = zip(*((part.info, part.text, part.read) for part in parts), strict=True)
    header = Header(
        model=model,
        settings=settings,
        source=source,
        prefix=PrefixInfo(tokens=len(prefix.token_ids), checksum=checksum(named(prefix))),
        parts=infos,
        fields=document.fields,
    )
    return Contents(header, prefix, readers, lambda: texts)


def assemble_one(study: Study, settings: Settings) -> Contents:
    """A pack of this one part, for measuring."""
    document, prefix = Document(study.layout.text), stored_prefix(study, settings.bits)
    return assemble(study.identity, settings, document, source_of(document), prefix, [fit_part(study, settings)])


def fit_part(study: Study, settings: Settings, *, keep_text: bool = True, progress: Progress = silent) -> FittedPart:
    with evaluating(study.model):
        part = _part(study, settings, keep_text, progress)
        progress("Measuring fidelity", 0, 1)
        estimate = _estimate(study, stored_prefix(study, settings.bits), part)
        progress("Measuring fidelity", 1, 1)
    info = PartInfo(
        kind="document",
        tokens=len(study.layout.token_ids),
        slots=len(part.bias),
        estimate=estimate,
        checksum=checksum(named(part)),
        span=study.layout.span,
    )
    return FittedPart(settings.ratio, info, study.layout.text, lambda: part)


def stored_prefix(study: Study, bits: int) -> PrefixTensors:
    ids = study.layout.prefix_ids
    keys, values = (
        stored_floats(torch.stack([layer[:, : len(ids)].cpu() for layer in states]), bits)
        for states in (study.full.keys, study.full.values)
    )
    return PrefixTensors(keys, values, stored_integers(ids))


def _part(study: Study, settings: Settings, keep_text: bool, progress: Progress) -> PartTensors:
    layout = study.layout
    heads, origins = zip(*compact(study, settings, progress), strict=True)
    keys, values, bias = zip(*heads, strict=True)
    if not all(tensor.isfinite().all() for tensor in (*keys, *values, *bias)):
        raise ModelError(f"The model overflowed in {study.model.dtype} on the probes. Use bfloat16 or float32.")
    return PartTensors(
        **stored_slots(keys, values, settings.bits),
        bias=torch.cat(bias),
        origins=stored_integers(torch.cat(origins)),
        offsets=stored_integers([0, *accumulate(map(len, origins))]),
        text=torch.frombuffer(bytearray(layout.text.encode()), dtype=torch.uint8) if keep_text else None,
        token_ids=stored_integers(layout.token_ids) if keep_text else None,
        token_lengths=stored_integers(layout.token_lengths) if keep_text else None,
    )


def _estimate(study: Study, prefix: PrefixTensors, part: PartTensors) -> Estimate:
    context = place(
        prefix,
        part,
        architecture=study.full.architecture,
        num_document_tokens=len(study.layout.token_ids),
        frequencies=study.identity.frequencies,
        dtype=study.model.dtype,
    )
    kl = mean_kl(study.model, context, study.answers.held_back)
    return Estimate(
        fidelity=fidelity_of(kl, study.kl_without_document),
        kl=kl,
        kl_without_document=study.kl_without_document,
        probes=len(study.answers.held_back),
    )
