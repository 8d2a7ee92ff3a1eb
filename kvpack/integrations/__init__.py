"""Sessions for other frameworks. Each module needs its extra, and this one has what they share."""

from typing import Any

from kvpack.ask.answers import Answer
from kvpack.checks import given
from kvpack.documents.passages import Passage, Source
from kvpack.errors import OptionError


class KnownKeywords:
    """A mixin for a pydantic model, which refuses an unknown keyword. Both frameworks would drop it in silence."""

    def __init__(self, **keywords: Any) -> None:
        model: Any = type(self)
        if unknown := keywords.keys() - model.model_fields.keys():
            raise OptionError(
                f"{model.__name__} does not take {min(unknown)}. Leave it out, or if it is an option of kvpack's, "
                'give it as in options={"retriever": "words"}.'
            )
        super().__init__(**keywords)


def marks(answer: Answer) -> dict[str, Any]:
    return {"finish_reason": answer.finish_reason, "unsupported": list(answer.unsupported), "is_open": answer.is_open}


def cited(answer: Answer) -> list[tuple[str, dict[str, Any]]]:
    """The text and the metadata of each passage that the answer cites."""
    sources = {(each.name, each.path, each.part): each for each in answer.sources}
    return [
        (each.passage.text, metadata_of(sources[each.name, each.path, each.part], each.passage) | {"quote": each.quote})
        for each in answer.citations
    ]


def metadata_of(source: Source, passage: Passage) -> dict[str, Any]:
    """The frameworks want metadata that is flat and has no None."""
    own = {"source": source.name, "part": source.part, "page": passage.page, "heading": passage.heading}
    return source.fields | given(**own, score=source.score)
