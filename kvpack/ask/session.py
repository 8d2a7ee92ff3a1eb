"""The one way to ask: route the question, make a plan, and have the engine write the answer."""

import copy
import os
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack

from kvpack.ask.answering import AnswerStream, AnswerWriter, write
from kvpack.ask.answers import Answer
from kvpack.ask.chat import Chat
from kvpack.ask.hits import Route
from kvpack.ask.options import Answering, Options, Reading, checked
from kvpack.ask.planning import AnswerPlan, Planner
from kvpack.ask.routing import Documents, Router
from kvpack.documents.passages import Source
from kvpack.engines.models import Loading, ModelSpec
from kvpack.engines.starting import TRANSFORMERS, start_engine
from kvpack.errors import NoMatchError, OptionError
from kvpack.progress import Progress, silent
from kvpack.search.options import Retriever, Where

MAX_BATCH = 64


class Session:
    """A model, ready to answer from a pack, a composition or a library. Threads may share it.

    model is a name or a folder, or a loaded model beside its tokenizer. By default it is the documents' own. The
    model's identity is taken once, so start a new session after changing its weights or its adapter.

    engine is "native", "transformers", "llama.cpp", "mlx" or "vllm". By default the native engine runs a named model
    on a CPU, if it can, and transformers runs all others.
    """

    def __init__(
        self,
        documents: Documents,
        model: Any = None,
        tokenizer: Any = None,
        *,
        engine: str = "auto",
        progress: Progress = silent,
        **loading: Unpack[Loading],
    ) -> None:
        self.documents = _checked(documents)
        is_named = model is None or isinstance(model, str | os.PathLike)
        if is_named != (tokenizer is None):
            raise OptionError("Give a loaded model with its tokenizer, or a model's name alone, or neither.")
        spec = ModelSpec(str(model) if is_named and model else None, **loading)
        if is_named:
            self.engine = start_engine(engine, documents._model_identity(), spec, progress)
        elif engine not in ("auto", TRANSFORMERS):
            raise OptionError(f"A loaded model is run by transformers; got engine={engine!r}. Give the model's name.")
        elif spec.chosen:
            raise OptionError(
                f"A loaded model is used as it is. Leave out {', '.join(spec.chosen)}, or give the model's name."
            )
        else:
            from kvpack.engines.transformers.engine import TransformersEngine

            self.engine = TransformersEngine(model, tokenizer)
        self._given_model = None if is_named else model
        self.tokenizer = self.engine.tokenizer if is_named else tokenizer

    @property
    def model(self) -> Any:
        """The transformers model. Where another engine answers, it is loaded when it is first wanted."""
        return self._stock.model if self._given_model is None else self._given_model

    @cached_property
    def _stock(self) -> Any:
        return self.engine.stock()

    def with_documents(self, documents: Documents) -> "Session":
        """A session over other documents, which shares this one's model."""
        other = copy.copy(self)
        other.documents = _checked(documents)
        return other

    def search(
        self, query: str, *, top_k: int = 5, where: Where | None = None, retriever: str | Retriever | None = None
    ) -> list[Source]:
        """The parts that match the query best, the best first."""
        return self.documents.search(query, top_k=top_k, where=where, retriever=retriever)

    def ask(self, question: str | None = None, **options: Unpack[Answering]) -> Answer:
        """Answer a question. messages are the earlier turns. Without a question, they must end with the user's."""
        return self.ask_many([question], **options)[0]

    def ask_many(self, questions: Sequence[str | None], **options: Unpack[Answering]) -> list[Answer]:
        """Answer several questions. Up to 64 are decoded side by side, even if they read different parts."""
        asking = Options(**options)
        routes = self._routes(questions, asking)
        answers = [route.declined for route in routes]
        for batch in self._batches(routes, asking):
            writers = self._writers(list(batch.values()))
            for _ in write(self.engine, writers):
                pass
            for row, writer in zip(batch, writers, strict=True):
                assert writer.answer is not None
                answers[row] = writer.answer
        return answers

    def stream(self, question: str | None = None, **options: Unpack[Answering]) -> AnswerStream:
        """Answer one question, yielding the text as it is written."""
        asking = Options(**options)
        return self._stream(self._routes([question], asking)[0], asking)

    def prepare(self, question: str | Sequence[str] | None = None, **options: Unpack[Reading]) -> dict[str, Any]:
        """Keyword arguments for model.generate or model(...), with a fresh cache. A list of questions is a batch.

        input_ids holds only what comes after the document. Unless focus=True is given, this imitates the plain prompt.
        """
        if others := options.keys() - Reading.__annotations__.keys():
            raise TypeError(f"prepare() got an unexpected keyword argument {min(others)!r}")
        options.setdefault("focus", False)
        reading = Options(**options)
        routes = self._routes([question] if question is None or isinstance(question, str) else question, reading)
        for route in routes:
            if not route.hits:
                raise NoMatchError(f"No part matches {route.question[:60]!r}. Use other words, or choose the parts.")
        return self._stock.inputs(Planner(self.documents, self.engine, reading).plans(routes))

    def chat(
        self,
        *,
        max_live_tokens: int | None = None,
        ratio: float | None = None,
        effort: str | None = None,
        resume: Documents | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> Chat:
        """Hold a conversation. Past max_live_tokens, its older exchanges are compacted at this ratio and effort.

        The pack of a saved conversation goes on with it. Pass that as resume to go on over these documents instead.
        The other options are those of ask, and hold for every question.
        """
        return Chat(self.documents, self.engine, max_live_tokens, ratio, effort, resume, progress, options)

    def _routes(self, questions: Sequence[str | None], options: Options) -> list[Route]:
        if isinstance(questions, str) or not isinstance(questions, Sequence) or not questions:
            raise OptionError(f"Expected a list of one or more questions; got {questions!r}.")
        # A mistake in the last question is reported before the first is searched.
        conversations = [checked(options.messages, question) for question in questions]
        return list(map(Router(self.documents, options).route, conversations))

    def _stream(self, route: Route, options: Options) -> AnswerStream:
        """Answer a question that has been routed. The command line routes it before it loads the model."""
        if not route.hits:
            return AnswerStream(self.engine, route.declined)
        (writer,) = self._writers(Planner(self.documents, self.engine, options).plans([route]))
        return AnswerStream(self.engine, writer)

    def _writers(self, plans: Sequence[AnswerPlan]) -> list[AnswerWriter]:
        contexts = self.engine.contexts(plans)
        return [AnswerWriter(self.engine, plan, context) for plan, context in zip(plans, contexts, strict=True)]

    def _batches(self, routes: Sequence[Route], options: Options) -> Iterator[dict[int, AnswerPlan]]:
        """The plans by their route's number, in batches whose segments fit in memory together."""
        planner = Planner(self.documents, self.engine, options)
        rows = [row for row, route in enumerate(routes) if route.hits]
        # Questions that read the same parts are put together, so that each part is loaded once.
        rows.sort(key=lambda row: [str(hit.key) for hit in routes[row].hits])
        limit = self.documents._cache.max_bytes or self.engine.free_bytes() // 4
        for start in range(0, len(rows), MAX_BATCH):
            some = rows[start : start + MAX_BATCH]
            batch: dict[int, AnswerPlan] = {}
            sizes: dict[Hashable, int] = {}
            for row, plan in zip(some, planner.plans([routes[row] for row in some]), strict=True):
                own = self.engine.memory(plan)
                if batch and not own.keys() <= sizes.keys() and sum((sizes | own).values()) > limit:
                    yield batch
                    batch, sizes = {}, {}
                batch[row], sizes = plan, sizes | own
            yield batch


def _checked(documents: Documents) -> Documents:
    if not isinstance(documents, Documents):
        raise OptionError(f"A session is over kvpack.load(PACK) or kvpack.Library(FOLDER); got {documents!r}.")
    return documents
