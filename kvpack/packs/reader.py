"""What a pack, a composition and a library have in common. Each way of asking is a Session that lasts for one call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from kvpack.asking.choosing import PartSource
from kvpack.asking.finding import search_parts
from kvpack.asking.messages import checked
from kvpack.asking.options import Answering, Options, Reading
from kvpack.asking.routing import Router
from kvpack.documents.passages import Source
from kvpack.engines.models import Loading, Quantize
from kvpack.progress import Progress, silent
from kvpack.retrieval.filters import Where
from kvpack.retrieval.retriever import Retriever

if TYPE_CHECKING:
    from kvpack.asking.answers import Answer
    from kvpack.asking.chat import Chat
    from kvpack.asking.session import Session
    from kvpack.asking.streams import AnswerStream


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

        loading = Loading(name, revision, adapter, device, dtype, quantize)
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

    def ask(self, model: Any, tokenizer: Any, question: str | None = None, **options: Unpack[Answering]) -> "Answer":
        """See Session.ask."""
        return self._session(model, tokenizer).ask(question, **options)

    def ask_many(
        self, model: Any, tokenizer: Any, questions: Sequence[str | None], **options: Unpack[Answering]
    ) -> "list[Answer]":
        """See Session.ask_many."""
        return self._session(model, tokenizer).ask_many(questions, **options)

    def stream(
        self, model: Any, tokenizer: Any, question: str | None = None, **options: Unpack[Answering]
    ) -> "AnswerStream":
        """See Session.stream."""
        return self._session(model, tokenizer).stream(question, **options)

    def prepare(
        self, model: Any, tokenizer: Any, question: str | Sequence[str] | None = None, **options: Unpack[Reading]
    ) -> dict[str, Any]:
        """See Session.prepare."""
        return self._session(model, tokenizer).prepare(question, **options)

    def chat(self, model: Any, tokenizer: Any, **options: Any) -> "Chat":
        """See Session.chat."""
        return self._session(model, tokenizer).chat(**options)

    def _session(self, model: Any, tokenizer: Any) -> "Session":
        from kvpack.asking.session import Session
        from kvpack.engines.transformers.architecture import unwrap

        return Session(self, unwrap(model), tokenizer)
