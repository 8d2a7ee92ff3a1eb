"""The protocol's objects: completions, their chunks, models and errors."""

import dataclasses
import time
import uuid
from pathlib import Path
from typing import Any

import msgspec

from kvpack.asking.answers import Answer
from kvpack.asking.reasoning import Piece
from kvpack.documents.passages import Citation, Source
from kvpack.errors import GenerationError, KvpackError, ModelError, OptionError
from kvpack.serving.names import Names
from kvpack.serving.requests import Completion, RefusalError
from kvpack.serving.scheduler import Start

Json = dict[str, Any]


class Reply:
    def __init__(self, completion: Completion, start: Start, names: Names) -> None:
        self._completion, self._start = completion, start
        self._labels = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": completion.model}
        self._names, self._sources = names, [_labelled(source, names) for source in start.sources]

    def whole(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
        extras = {"usage": self._usage(answer), "sources": self._sources, **self._grounds(answer)}
        return {**self._labels, "object": "chat.completion", "choices": [choice], **extras}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""}, sources=self._sources)

    def piece(self, piece: Piece) -> bytes:
        return self._chunk(
            {name: text for name, text in zip(("content", "reasoning_content"), piece, strict=True) if text}
        )

    def closing(self, answer: Answer) -> bytes:
        usage = self._chunk(None, usage=self._usage(answer)) if self._completion.streams_usage else b""
        return self._chunk({}, _finish_reason(answer), **self._grounds(answer)) + usage + b"data: [DONE]\n\n"

    def _chunk(self, delta: Json | None, finish_reason: str | None = None, **extras: Any) -> bytes:
        choices = (
            [] if delta is None else [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]
        )
        usage = {"usage": None} if self._completion.streams_usage else {}
        return event({**self._labels, "object": "chat.completion.chunk", "choices": choices, **usage, **extras})

    def _grounds(self, answer: Answer) -> Json:
        """The protocol's finish_reason cannot be "no_match": typed clients refuse a value that they don't know."""
        citations = [_labelled(citation, self._names) for citation in answer.citations]
        return {"citations": citations, "no_match": answer.finish_reason == "no_match"}

    def _usage(self, answer: Answer) -> Json:
        prompt, written = self._start.num_cached + self._start.num_read, len(answer.token_ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": self._start.num_cached},
        }


def _labelled(found: Source | Citation, names: Names) -> Json:
    fields = dataclasses.asdict(found)
    return {"model": names.name_of(fields.pop("path")), **fields}


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.finish_reason == "length" else "stop"


def event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def model_object(name: str, path: Path) -> Json:
    created = int(path.stat().st_mtime) if path.exists() else 0
    return {"id": name, "object": "model", "created": created, "owned_by": "kvpack"}


def refusal_for(error: Exception, names: Names) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if not isinstance(error, KvpackError):
        return RefusalError(500, "server_error", "The server failed on this request. Its log has the cause.")
    message = names.without_folder(str(error))
    if isinstance(error, GenerationError):
        return RefusalError(400, "context_length_exceeded", message, "messages")
    if isinstance(error, OptionError):
        return RefusalError(400, "invalid_value", message, "messages")
    # No retry can help, and clients retry a 5xx.
    return RefusalError(422, "wrong_model" if isinstance(error, ModelError) else "pack_unusable", message, "model")


def error_object(refusal: RefusalError) -> Json:
    kind = {429: "rate_limit_error", 500: "server_error"}.get(refusal.status, "invalid_request_error")
    message = str(refusal).encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}
