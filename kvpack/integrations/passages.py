"""Passages as a text with flat metadata, which is how frameworks want them."""

from typing import Any, NamedTuple

from kvpack.ask.answers import Answer
from kvpack.documents.passages import Passage, Source


class Labelled(NamedTuple):
    text: str
    metadata: dict[str, Any]


def found(source: Source) -> Labelled:
    """A part that a search found, as its best passage."""
    return _labelled(source, source.passages[0] if source.passages else Passage("", None, None))


def marks(answer: Answer) -> dict[str, Any]:
    return {"finish_reason": answer.finish_reason, "unsupported": list(answer.unsupported), "is_open": answer.is_open}


def cited(answer: Answer) -> list[Labelled]:
    sources = {(each.name, each.path, each.part): each for each in answer.sources}
    return [
        _labelled(sources[each.name, each.path, each.part], each.passage, quote=each.quote) for each in answer.citations
    ]


def _labelled(source: Source, passage: Passage, **more: str) -> Labelled:
    own: dict[str, Any] = {"source": source.name, "part": source.part, "page": passage.page, "heading": passage.heading}
    own |= {"score": source.score, **more}
    return Labelled(passage.text, source.fields | {name: value for name, value in own.items() if value is not None})
