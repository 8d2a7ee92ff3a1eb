"""What a pack, a composition and a library have in common."""

from typing import TYPE_CHECKING, Any, Unpack

from kvpack.ask.choosing import PartSource
from kvpack.ask.finding import search_parts
from kvpack.ask.messages import checked
from kvpack.ask.options import Options, Reading
from kvpack.ask.routing import Router
from kvpack.documents.passages import Source
from kvpack.engines.models import ModelSpec, Quantize
from kvpack.progress import Progress, silent
from kvpack.search.filters import Where
from kvpack.search.retriever import Retriever

if TYPE_CHECKING:
    from kvpack.ask.answers import Answer


class Reader:
    def __init__(self, part_source: PartSource) -> None:
        self.part_source = part_source

    @property
    def num_parts(self) -> int:
        """How many parts a question can choose from."""
        return self.part_source.num_parts

    def load_model(
        self,
        name: str | None = None,
        *,
        revision: str | None = None,
        adapter: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        quantize: Quantize = None,
        progress: Progress = silent,
    ) -> tuple[Any, Any]:
        """The first pack's own model and tokenizer, at its revision. Give name or adapter if they have moved."""
        from kvpack.engines.starting import load_transformers

        loading = ModelSpec(name, revision, adapter, device, dtype, quantize)
        return load_transformers(self.part_source.model(), loading, progress)

    def search(
        self, query: str, *, top_k: int = 5, where: Where | None = None, retriever: str | Retriever | None = None
    ) -> list[Source]:
        """The parts that match the query best, the best first. This needs no language model."""
        return search_parts(self.part_source, query, Options(top_k=top_k, where=where, retriever=retriever))

    def declines(self, question: str | None = None, **options: Unpack[Reading]) -> bool:
        """Whether asking would end in "no_match". This needs no language model."""
        return self.declined(question, **options) is not None

    def declined(self, question: str | None = None, **options: Unpack[Reading]) -> "Answer | None":
        """The answer that asking would give in that case, with the nearest passages and the reason."""
        checked_options = Options(**options)
        route = Router(self.part_source, checked_options).route(checked(checked_options.messages, question))
        return None if route.choices else route.declined
