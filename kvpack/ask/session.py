"""The one way to ask: retrieve the parts, make a plan, and hand it to the engine."""

import copy
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Unpack

from kvpack.ask.answers import Answer
from kvpack.ask.chat import Chat
from kvpack.ask.choosing import Documents
from kvpack.ask.finding import search_parts
from kvpack.ask.messages import checked
from kvpack.ask.options import Answering, Options, Reading, check_names
from kvpack.ask.planning import Planner, Request
from kvpack.ask.streams import AnswerStream, AnswerWriter, write
from kvpack.documents.passages import Source
from kvpack.engines.models import ModelSpec, Quantize
from kvpack.engines.plan import Plan
from kvpack.engines.starting import TRANSFORMERS, check_compacting, start_engine, transformers_engine
from kvpack.errors import NoMatchError, OptionError
from kvpack.progress import Progress, silent
from kvpack.search.filters import Where
from kvpack.search.retriever import Retriever

MAX_BATCH = 64


class Session:
    """A model, ready to answer from a pack, a composition or a library. Threads may share it.

    model is a name or a folder, or a loaded model beside its tokenizer. By default it is the documents' own. The
    model's identity is taken once, so start a new session after changing its weights or its adapter.

    engine is "transformers", "llama.cpp" or "mlx". By default a .gguf file is run by llama.cpp, and all else by
    transformers.
    """

    def __init__(
        self,
        documents: Documents,
        model: Any = None,
        tokenizer: Any = None,
        *,
        engine: str = "auto",
        revision: str | None = None,
        adapter: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        quantize: Quantize = None,
        progress: Progress = silent,
    ) -> None:
        self.documents = _checked(documents)
        is_named = model is None or isinstance(model, str | os.PathLike)
        if is_named != (tokenizer is None):
            raise OptionError("Give a loaded model with its tokenizer, or a model's name alone, or neither.")
        loading = ModelSpec(str(model) if is_named and model else None, revision, adapter, device, dtype, quantize)
        if is_named:
            self.engine = start_engine(engine, documents.part_source.model(), loading, progress)
        elif engine not in ("auto", TRANSFORMERS):
            raise OptionError(f"A loaded model is run by transformers; got engine={engine!r}. Give the model's name.")
        elif loading.chosen:
            raise OptionError(
                f"A loaded model is used as it is. Leave out {', '.join(loading.chosen)}, or give the model's name."
            )
        else:
            self.engine = transformers_engine(model, tokenizer)
        self.model = self.engine.model if is_named else model
        self.tokenizer = self.engine.tokenizer if is_named else tokenizer

    def with_documents(self, documents: Documents) -> "Session":
        """A session over other documents, which shares this one's model."""
        other = copy.copy(self)
        other.documents = _checked(documents)
        return other

    def search(
        self, query: str, *, top_k: int = 5, where: Where | None = None, retriever: str | Retriever | None = None
    ) -> list[Source]:
        """The parts that match the query best, the best first."""
        return search_parts(self.documents.part_source, query, Options(top_k=top_k, where=where, retriever=retriever))

    def ask(self, question: str | None = None, **options: Unpack[Answering]) -> Answer:
        """messages are the earlier turns, which the question follows. Without one they must end with the user's."""
        return self.ask_many([question], **options)[0]

    def ask_many(self, questions: Sequence[str | None], **options: Unpack[Answering]) -> list[Answer]:
        """Answer several questions. Up to 64 are decoded side by side, even if they read different parts."""
        planner = self._planner(options)
        requests = _requests(planner, questions)
        answers = [request.route.declined for request in requests]
        for batch in self._batches(planner, requests):
            writers = self._writers(planner, [requests[row] for row in batch], list(batch.values()))
            for _ in write(self.engine, writers):
                pass
            for row, writer in zip(batch, writers, strict=True):
                assert writer.answer is not None
                answers[row] = writer.answer
        return answers

    def stream(self, question: str | None = None, **options: Unpack[Answering]) -> AnswerStream:
        """Answer one question, yielding the text as it is written."""
        planner = self._planner(options)
        request = planner.request(question)
        if not request.choices:
            return AnswerStream(self.engine, request.route.declined)
        return AnswerStream(self.engine, self._writers(planner, [request], planner.plans([request]))[0])

    def prepare(self, question: str | Sequence[str] | None = None, **options: Unpack[Reading]) -> dict[str, Any]:
        """Keyword arguments for model.generate or model(...), with a fresh cache. A list of questions is a batch.

        input_ids holds only what comes after the document. Unless focus=True is given, this imitates the plain prompt.
        """
        check_names(options, Reading, "prepare")
        planner = self._planner({"focus": False, **options})
        requests = _requests(planner, [question] if question is None or isinstance(question, str) else question)
        for request in requests:
            if not request.choices:
                asked = request.conversation[-1]["content"]
                raise NoMatchError(f"No part matches {asked[:60]!r}. Use other words, or choose the parts.")
        return self.engine.inputs(planner.plans(requests))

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
        check_compacting(self.engine.name, max_live_tokens=max_live_tokens, ratio=ratio, effort=effort)
        source = self.documents.part_source
        return Chat(source, self.engine, max_live_tokens, ratio, effort, resume, progress, options)

    def _planner(self, options: Any) -> Planner:
        return Planner(self.documents.part_source, self.engine, Options(**options))

    def _writers(self, planner: Planner, requests: Sequence[Request], plans: Sequence[Plan]) -> list[AnswerWriter]:
        rows = zip(self.engine.contexts(plans), plans, requests, strict=True)
        return [planner.writer(request, context, plan.turn) for context, plan, request in rows]

    def _batches(self, planner: Planner, requests: list[Request]) -> Iterator[dict[int, Plan]]:
        """Plans by their question's number, in batches whose segments fit in memory together."""
        # Questions that read the same parts stand together, so that each part is loaded once.
        rows = [row for row, request in enumerate(requests) if request.choices]
        rows.sort(key=lambda row: [str(choice.key) for choice in requests[row].choices])
        limit = planner.source.cache.max_bytes or self.engine.free_bytes() // 4
        for start in range(0, len(rows), MAX_BATCH):
            some = rows[start : start + MAX_BATCH]
            batch: dict[int, Plan] = {}
            sizes: dict[Hashable, int] = {}
            for row, plan in zip(some, planner.plans([requests[row] for row in some]), strict=True):
                own = self.engine.memory(plan)
                if batch and not own.keys() <= sizes.keys() and sum((sizes | own).values()) > limit:
                    yield batch
                    batch, sizes = {}, {}
                batch[row], sizes = plan, sizes | own
            yield batch


def _checked(documents: Documents) -> Documents:
    if not hasattr(documents, "part_source"):
        raise OptionError(f"A session is over kvpack.load(PACK) or kvpack.Library(FOLDER); got {documents!r}.")
    return documents


def _requests(planner: Planner, questions: Sequence[str | None]) -> list[Request]:
    if isinstance(questions, str) or not isinstance(questions, Sequence) or not questions:
        raise OptionError(f"Expected a list of one or more questions; got {questions!r}.")
    for question in questions:  # A mistake in the last is reported before the first is searched.
        checked(planner.options.messages, question)
    return [planner.request(question) for question in questions]
