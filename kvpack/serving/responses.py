"""OpenAI's Responses protocol. A request is read as the chat that it stands for, and the reply is written anew."""

import itertools
import uuid
from typing import Any

import msgspec

from kvpack.ask.answers import Answer
from kvpack.ask.reasoning import Piece
from kvpack.serving.limits import RefusalError
from kvpack.serving.protocol import Json, Reply, error_object, finish_reason_of, stream_event


class _Item(msgspec.Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[Json] | None = None


class _Fields(msgspec.Struct):
    """The fields that a chat names otherwise. Those that it shares are passed on."""

    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Any = None
    text: Json | None = None
    include: Any = None
    reasoning: Json | None = None


def as_chat(fields: Json) -> Json:
    own, messages = msgspec.convert(fields, _Fields), list[Json]()
    if own.instructions:
        messages.append({"role": "system", "content": own.instructions})
    for item in [_Item(content=own.input)] if isinstance(own.input, str) else own.input:
        if item.type not in ("message", "reasoning"):
            raise RefusalError(400, "unsupported_value", "kvpack reads messages alone. Send them all again.", "input")
        if isinstance(content := item.content, list):  # A chat's "text" is "input_text" or "output_text" here.
            content = [each | {"type": str(each.get("type")).rpartition("_")[2]} for each in content]
        messages += [{"role": item.role, "content": content}] if item.type == "message" else []
    wanted = (own.text or {}).get("format")
    return {name: value for name, value in fields.items() if name not in _Fields.__struct_fields__} | {
        "messages": messages,
        "max_tokens": own.max_output_tokens,
        "response_format": wanted | {"json_schema": wanted} if isinstance(wanted, dict) else wanted,
        "reasoning_effort": (own.reasoning or {}).get("effort"),
    }


class ResponsesReply(Reply):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers, own = itertools.count(), uuid.uuid4().hex
        self._id, self._place = f"resp_{own}", {"item_id": f"msg_{own}", "output_index": 0, "content_index": 0}

    def whole(self, answer: Answer) -> Json:
        is_cut, counts = finish_reason_of(answer) == "length", self.usage(answer)
        status = "incomplete" if is_cut else "completed"
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts["total_tokens"],
        }
        links = [{"type": "url_citation", **each} for each in self._links(answer)]
        response = self._response(status, [self._message(status, [_text(answer.text, links)])])
        response |= {"incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {}
        return response | {"usage": usage, **self._evidence(answer)}

    def opening(self) -> bytes:
        response = self._response("in_progress", [])
        return (
            self._event("created", response=response)
            + self._event("in_progress", response=response)
            + self._event("output_item.added", output_index=0, item=self._message("in_progress", []))
            + self._event("content_part.added", part=_text("", []), **self._place)
        )

    def piece(self, piece: Piece) -> bytes:
        return self._event("output_text.delta", delta=piece.text, logprobs=[], **self._place) if piece.text else b""

    def closing(self, answer: Answer) -> bytes:
        (message,) = (response := self.whole(answer))["output"]
        (part,), events = message["content"], b""
        for index, link in enumerate(part["annotations"]):
            events += self._event(
                "output_text.annotation.added", annotation_index=index, annotation=link, **self._place
            )
        return (
            events
            + self._event("output_text.done", text=answer.text, logprobs=[], **self._place)
            + self._event("content_part.done", part=part, **self._place)
            + self._event("output_item.done", output_index=0, item=message)
            + self._event(response["status"], response=response)
        )

    def failure(self, refusal: RefusalError) -> bytes:
        error = {"code": "server_error", "message": error_object(refusal)["error"]["message"]}
        return self._event("failed", response=self._response("failed", []) | {"error": error})

    def _response(self, status: str, output: list[Json]) -> Json:
        created = self._labels["created"]
        labels = {"id": self._id, "object": "response", "created_at": created, "model": self._completion.model}
        idle = {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "error": None}
        return labels | idle | {"status": status, "output": output, "sources": self._sources}

    def _message(self, status: str, content: list[Json]) -> Json:
        labels = {"id": self._place["item_id"], "type": "message", "role": "assistant"}
        return labels | {"status": status, "content": content}

    def _event(self, name: str, **fields: Any) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n".encode() + stream_event(event)


def _text(text: str, links: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": links}
