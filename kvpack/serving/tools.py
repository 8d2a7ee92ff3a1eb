"""Search and ask as tools of the Model Context Protocol.

A tool calls the server's own routes, within the process and with the caller's key. So it has their folders and limits.
"""

from importlib.metadata import version
from typing import Any

import httpx
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from starlette.types import ASGIApp, Receive, Scope, Send

from kvpack.serving.access import LIBRARY


def tools_of(app: ASGIApp, authorization: str = "") -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer("kvpack", version=version("kvpack"), log_level=None)
    tool = server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))

    async def post(route: str, body: dict[str, Any]) -> Any:
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False) as client:
            reply = await client.post(route, json=body, headers={b"authorization": authorization.encode("latin-1")})
        if reply.is_error:
            raise ToolError(reply.json()["error"]["message"])
        return reply.json()

    @tool
    async def search(query: str, folder: str = "", count: int = 5) -> dict[str, Any]:
        """Find the passages of the user's documents that match a query best, by its words and its meaning.

        folder limits the search to one folder or document, such as "hr/". count is how many places to return.
        """
        found = await post("/v1/search", {"query": query, "model": folder or LIBRARY, "top_k": count})
        return {"results": [{"document": each["model"], "passages": each["passages"]} for each in found["data"]]}

    @tool
    async def ask(question: str, folder: str = "") -> dict[str, Any]:
        """Have a small local model answer a question from the user's documents. Check it against its citations.

        folder limits it to one folder or document, such as "hr/". In the result, declined means that no document
        matched, unsupported lists terms that the documents lack, and is_open that they seem to leave the question open.
        """
        body = {"model": folder or LIBRARY, "messages": [{"role": "user", "content": question}]}
        (choice,) = (reply := await post("/v1/chat/completions", body))["choices"]
        return {
            "answer": choice["message"]["content"],
            "citations": [{"document": each["model"], **each["passage"]} for each in reply["citations"]],
            "declined": reply["no_match"],
            "unsupported": reply["unsupported"],
            "is_open": reply["is_open"],
            "is_cut_off": choice["finish_reason"] == "length",
        }

    return server


async def respond(server: MCPServer[Any], scope: Scope, receive: Receive, send: Send) -> None:
    """Handle one request over HTTP, whose key, host and origin have been checked. No state outlasts it."""
    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    server.streamable_http_app(json_response=True, stateless_http=True, transport_security=unchecked)
    async with server.session_manager.run():
        await server.session_manager.handle_request(scope, receive, send)
