"""A part before and after its fit, and how fitted parts make up a pack's contents. This needs no torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from kvpack.documents.splitting import Span
from kvpack.engines.prompt import Prompt
from kvpack.format.contents import Contents
from kvpack.format.document import Document
from kvpack.format.header import (
    FORMAT_VERSION,
    ConversationInfo,
    Estimate,
    Header,
    ModelIdentity,
    PartInfo,
    Settings,
    SourceInfo,
)
from kvpack.format.tensors import PartTensors, PrefixTensors, checksum, named, prefix_info, text_tensors


@dataclass(frozen=True)
class PartTokens:
    """One part of a document, as the tokens that the model will read."""

    text: str
    token_ids: list[int]
    token_lengths: list[int]
    """Each token's length in characters. They add up to the text, and are 0 for a character's later bytes."""
    prompt: Prompt
    prefix_ids: list[int] = field(default_factory=list)
    """The template's tokens before the part."""
    span: Span | None = None
    """The characters of the document that the text ends with. None where it is the whole document."""
    num_recent: int = 0
    """How many tokens at its end stay exact."""


@dataclass(frozen=True)
class FittedPart:
    """A part as it will be stored."""

    ratio: float
    info: PartInfo
    text: str
    read: Callable[[], PartTensors]
    """Gives its tensors, which may be on disk."""

    @classmethod
    def of(
        cls,
        part: PartTokens,
        tensors: PartTensors,
        estimate: Estimate,
        ratio: float,
        *,
        keep_text: bool = True,
        kind: Literal["document", "conversation"] = "document",
    ) -> "FittedPart":
        """Add the part's text to the tensors of its slots, and make its entry in the header."""
        if keep_text:
            tensors = text_tensors(tensors, part.text, part.token_ids, part.token_lengths)
        info = PartInfo(
            kind=kind,
            tokens=len(part.token_ids),
            slots=0 if tensors.offsets is None else int(tensors.offsets[-1]),
            estimate=estimate,
            checksum=checksum(named(tensors)),
            span=part.span,
            storage="text" if tensors.offsets is None else "plain" if tensors.stream is None else "coded",
        )
        return cls(ratio, info, part.text, lambda: tensors)


def stored_parts(contents: Contents) -> list[FittedPart]:
    """The parts of a pack that holds its text."""
    header = contents.header

    def ratio_of(info: PartInfo) -> float:
        """With min_fidelity each part has a ratio of its own, and the header only their mean."""
        has_own = header.settings.min_fidelity is not None
        return info.slots / header.model.full_slots(info.tokens) if has_own else header.settings.ratio

    parts = zip(header.parts, contents.texts(), contents.parts, strict=True)
    return [FittedPart(ratio_of(info), info, text, read) for info, text, read in parts]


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
