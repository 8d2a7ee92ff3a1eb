"""A LlamaIndex query engine."""

import asyncio
from typing import Any

from kvpack.extras import require_extra
from kvpack.integrations import KnownKeywords, cited, marks

require_extra("llama-index", "LlamaIndex")

from llama_index.core.base.response.schema import Response  # noqa: E402
from llama_index.core.query_engine import CustomQueryEngine  # noqa: E402
from llama_index.core.schema import NodeWithScore, TextNode  # noqa: E402


class KvpackQueryEngine(KnownKeywords, CustomQueryEngine):  # type: ignore[misc]
    """Answers from a session's documents, with the cited passages as source nodes. options are those of Session.ask."""

    session: Any
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it.)

    def custom_query(self, query_str: str) -> Response:
        answer = self.session.ask(query_str, **self.options)
        nodes = [
            NodeWithScore(node=TextNode(text=text, metadata=own), score=own.get("score")) for text, own in cited(answer)
        ]
        return Response(answer.text, nodes, marks(answer))

    async def acustom_query(self, query_str: str) -> Response:
        return await asyncio.to_thread(self.custom_query, query_str)
