"""Make a pack's contents from its parts' studies, and measure each part's fidelity as it will be stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from kvpack.building.compaction import compact
from kvpack.building.fidelity import fidelity_of, mean_kl
from kvpack.building.layout import Layout
from kvpack.building.study import Study
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.placement import place
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import (
    ConversationInfo,
    Estimate,
    Header,
    ModelIdentity,
    PartInfo,
    PrefixInfo,
    Settings,
    SourceInfo,
)
from kvpack.format.tensors import (
    PartTensors,
    PrefixTensors,
    checksum,
    named,
    stored_floats,
    stored_integers,
)
from kvpack.format.text import source_of
from kvpack.progress import Progress, silent


@dataclass(frozen=True)
class FittedPart:
    ratio: float
    info: PartInfo
    text: str
    read: Callable[[], PartTensors]


def assemble(
    model: ModelIdentity,
    settings: Settings,
    document: Document,
    source: SourceInfo,
    prefix: PrefixTensors,
    parts: Iterable[FittedPart],
    conversation: ConversationInfo | None = None,
) -> Contents:
    infos, texts, readers = zip(*((part.info, part.text, part.read) for part in parts), strict=True)
    header = Header(
        format=2 if model.state_size else 1,
        model=model,
        settings=settings,
        source=source,
        prefix=PrefixInfo(tokens=len(prefix.token_ids), checksum=checksum(named(prefix))),
        parts=infos,
        fields=document.fields,
        conversation=conversation,
    )
    return Contents(header, prefix, readers, lambda: texts)


def assemble_one(study: Study, settings: Settings) -> Contents:
    """A pack of this one part, for measuring."""
    document, prefix = Document(study.layout.text), stored_prefix(study, settings.bits)
    return assemble(study.identity, settings, document, source_of(document), prefix, [fit_part(study, settings)])


def fit_part(study: Study, settings: Settings, *, keep_text: bool = True, progress: Progress = silent) -> FittedPart:
    layout = study.layout
    with evaluating(study.model):
        tensors = PartTensors.of(compact(study, settings, progress), settings.bits, study.full.state)
        progress("Measuring fidelity", 0, 1)
        context = place(
            stored_prefix(study, settings.bits),
            tensors,
            architecture=study.full.architecture,
            num_document_tokens=len(layout.token_ids),
            frequencies=study.identity.frequencies,
            dtype=study.model.dtype,
            device=study.full.keys[0].device,
        )
        estimate = estimate_of(study, context)
        progress("Measuring fidelity", 1, 1)
    return finish_part(tensors, layout, estimate, settings.ratio, keep_text=keep_text)


def finish_part(
    tensors: PartTensors,
    layout: Layout,
    estimate: Estimate,
    ratio: float,
    *,
    keep_text: bool = True,
    kind: Literal["document", "conversation"] = "document",
) -> FittedPart:
    """Give the slots their text and their entry in the header."""
    if keep_text:
        tensors = replace(
            tensors,
            text=torch.frombuffer(bytearray(layout.text.encode()), dtype=torch.uint8),
            token_ids=stored_integers(layout.token_ids),
            token_lengths=stored_integers(layout.token_lengths),
        )
    info = PartInfo(
        kind=kind,
        tokens=len(layout.token_ids),
        slots=len(tensors.bias),
        estimate=estimate,
        checksum=checksum(named(tensors)),
        span=layout.span,
    )
    return FittedPart(ratio, info, layout.text, lambda: tensors)


def stored_prefix(study: Study, bits: int) -> PrefixTensors:
    ids = study.layout.prefix_ids
    keys, values = (
        stored_floats(torch.stack([layer[:, : len(ids)].cpu() for layer in states]), bits)
        for states in (study.full.keys, study.full.values)
    )
    return PrefixTensors(keys, values, stored_integers(ids))


def estimate_of(study: Study, context: Context) -> Estimate:
    kl, without = mean_kl(study.model, context, study.answers.held_back), study.kl_without_document
    return Estimate(
        fidelity=fidelity_of(kl, without), kl=kl, kl_without_document=without, probes=len(study.answers.held_back)
    )


def mean_estimate(*weighted: tuple[Estimate, int]) -> Estimate:
    """One estimate for several parts, each weighted by its number of tokens."""
    total = sum(count for _, count in weighted)
    kl = sum(estimate.kl * count for estimate, count in weighted) / total
    without = sum(estimate.kl_without_document * count for estimate, count in weighted) / total
    probes = sum(estimate.probes for estimate, _ in weighted)
    return Estimate(fidelity=fidelity_of(kl, without), kl=kl, kl_without_document=without, probes=probes)
