"""A LangChain chat model and retriever."""

import asyncio
from collections.abc import Iterator
from typing import Any

from kvpack.ask.answers import Answer
from kvpack.checks import given
from kvpack.documents.passages import Passage
from kvpack.extras import require_extra
from kvpack.integrations import KnownKeywords, cited, marks, metadata_of

require_extra("langchain", "LangChain")

from langchain_core.documents import Document  # noqa: E402
from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream  # noqa: E402
from langchain_core.messages import AIMessageChunk, BaseMessage, convert_to_openai_messages  # noqa: E402
from langchain_core.outputs import ChatGenerationChunk, ChatResult  # noqa: E402
from langchain_core.retrievers import BaseRetriever  # noqa: E402


class ChatKvpack(KnownKeywords, BaseChatModel):  # type: ignore[misc]
    """Answers from a session's documents. A call's keywords, and options, are those of Session.ask."""

    session: Any
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it.)
    streaming: bool = False
    """LangChain's own switch, with which invoke reports each token to the callbacks."""

    def __init__(
        self,
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        stop: list[str] | None = None,
        **keywords: Any,
    ) -> None:
        """LangChain's standard parameters are another way to give those options."""
        super().__init__(**keywords)
        self.options = self.options | given(temperature=temperature, max_new_tokens=max_tokens, stop=stop)

    @property
    def _llm_type(self) -> str:
        return "kvpack"

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> Any:
        options = self.options | kwargs
        own = {"ls_provider": "kvpack", "ls_model_name": kwargs.get("model", self.session.engine.identity.label)}
        own |= {"ls_temperature": options.get("temperature", 0.0), "ls_max_tokens": options.get("max_new_tokens")}
        return super()._get_ls_params(stop) | own

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **kwargs))

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        turns = [
            {"role": "system" if each["role"] == "developer" else each["role"], "content": each["content"]}
            for each in convert_to_openai_messages(messages)
        ]
        stream = self.session.stream(messages=turns, **self.options | kwargs | ({"stop": stop} if stop else {}))
        for text, reasoning in stream.pieces():
            more = {"reasoning_content": reasoning} if reasoning else {}
            yield ChatGenerationChunk(message=AIMessageChunk(text, additional_kwargs=more))
        yield ChatGenerationChunk(message=self._closing(stream.answer))

    def _closing(self, answer: Answer) -> AIMessageChunk:
        read, written = answer.num_prompt_tokens, len(answer.token_ids)
        labels = {"model_name": self.session.engine.identity.label, **marks(answer)}
        return AIMessageChunk(
            "",
            response_metadata=labels | {"citations": [{"text": text, **own} for text, own in cited(answer)]},
            usage_metadata={"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
            chunk_position="last",
        )


class KvpackRetriever(KnownKeywords, BaseRetriever):  # type: ignore[misc]
    """The best passage of each of the k best parts. documents is a library, a pack, a composition or a session."""

    documents: Any
    k: int = 4
    options: dict[str, Any] = {}  # noqa: RUF012
    """where and retriever, as in Session.search."""

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, k: int | None = None, **kwargs: Any
    ) -> list[Document]:
        sources = self.documents.search(query, top_k=self.k if k is None else k, **self.options | kwargs)
        best = [(source, source.passages[0] if source.passages else Passage("", None, None)) for source in sources]
        return [Document(passage.text, metadata=metadata_of(source, passage)) for source, passage in best]

    async def _aget_relevant_documents(self, query: str, *, run_manager: Any, **kwargs: Any) -> list[Document]:
        return await asyncio.to_thread(self._get_relevant_documents, query, run_manager=run_manager, **kwargs)
