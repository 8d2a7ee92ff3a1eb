"""Make a pack's contents from its parts' studies, and measure each part's fidelity as it will be stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from kvpack.compact.coding import code
from kvpack.compact.compaction import compact
from kvpack.compact.fidelity import fidelity_of, mean_kl
from kvpack.compact.layout import Layout
from kvpack.compact.study import Study
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.placement import as_arrays, place, state_array
from kvpack.format.document import Document
from kvpack.format.file import Contents
from kvpack.format.header import (
    FORMAT_VERSION,
    UNMEASURED,
    ConversationInfo,
    Estimate,
    Header,
    ModelIdentity,
    PartInfo,
    Settings,
    SourceInfo,
    stores_prefix,
)
from kvpack.format.tensors import (
    PartTensors,
    PrefixTensors,
    checksum,
    named,
    prefix_info,
    stored_floats,
    stored_integers,
    text_tensors,
)
from kvpack.format.text import source_of
from kvpack.progress import Progress, silent

# People's questions lose about this much more than the probes do. docs/benchmarks.md sets the two side by side.
MARGIN = 1.4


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
        format=FORMAT_VERSION,
        model=model,
        settings=settings,
        source=source,
        prefix=prefix_info(prefix),
        parts=infos,
        fields=document.fields,
        conversation=conversation,
    )
    return Contents(header, prefix, readers, lambda: texts)


def assemble_one(study: Study, settings: Settings) -> Contents:
    """A pack of this one part, for measuring."""
    document, prefix = Document(study.layout.text), stored_prefix(study, settings)
    return assemble(study.identity, settings, document, source_of(document), prefix, [fit_part(study, settings)])


def fit_part(study: Study, settings: Settings, *, keep_text: bool = True, progress: Progress = silent) -> FittedPart:
    layout = study.layout
    with evaluating(study.model):
        slots = compact(study, settings, progress)
        if settings.is_coded:
            tensors = code(study, slots, settings, progress)
        else:
            tensors = PartTensors.of(as_arrays(slots), settings.bits, state_array(study.full.state))
        progress("Measuring fidelity", 0, 1)
        prefix = study.full.first(len(layout.prefix_ids))
        context = place(study.model, study.identity, prefix, tensors, len(layout.token_ids), settings.bits)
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
        tensors = text_tensors(tensors, layout.text, layout.token_ids, layout.token_lengths)
    info = PartInfo(
        kind=kind,
        tokens=len(layout.token_ids),
        slots=0 if tensors.offsets is None else int(tensors.offsets[-1]),
        estimate=estimate,
        checksum=checksum(named(tensors)),
        span=layout.span,
        storage="text" if tensors.offsets is None else "plain" if tensors.stream is None else "coded",
    )
    return FittedPart(ratio, info, layout.text, lambda: tensors)


def pending_part(layout: Layout, ratio: float) -> FittedPart:
    """A part that has its text, and waits for its slots."""
    return finish_part(PartTensors(), layout, UNMEASURED, ratio)


def stored_prefix(study: Study, settings: Settings) -> PrefixTensors:
    token_ids = stored_integers(study.layout.prefix_ids)
    if not stores_prefix(study.identity, settings):
        return PrefixTensors(token_ids)
    states = study.full.first(len(token_ids))
    return PrefixTensors(token_ids, *(stored_floats(each.numpy(), settings.bits) for each in states))


def estimate_of(study: Study, context: Context) -> Estimate:
    kl, without = mean_kl(study.model, context, study.answers.held_back), study.kl_without_document
    kl = max(kl, min(MARGIN * kl, without))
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
