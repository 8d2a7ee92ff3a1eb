"""The protocol's objects: completions, their chunks, models and errors."""

import dataclasses
import time
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from kvpack.ask.answers import Answer
from kvpack.ask.reasoning import Piece
from kvpack.checks import TooLongError
from kvpack.documents.passages import Citation, Source
from kvpack.errors import GenerationError, KvpackError, ModelError, OptionError
from kvpack.serving.names import Names
from kvpack.serving.requests import Completion, RefusalError
from kvpack.serving.scheduler import Start

Json = dict[str, Any]


class Reply:
    def __init__(self, completion: Completion, start: Start, names: Names) -> None:
        self._completion, self._start, self._is_chat = completion, start, completion.is_chat
        own_id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._labels = {"id": own_id, "created": int(time.time()), "model": completion.model}
        self._names, self._sources = names, [labelled(source, names) for source in start.sources]

    def whole(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None, **self._annotations(answer)}
        message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        extras = {"usage": self.usage(answer), "sources": self._sources, **self._grounds(answer)}
        choices = [self._choice("message", message, _finish_reason(answer))]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._labels, "object": kind, "choices": choices, **extras}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""}, sources=self._sources)

    def piece(self, piece: Piece) -> bytes:
        texts = zip(("content", "reasoning_content"), piece, strict=True)
        return self._chunk({name: text for name, text in texts if text})

    def closing(self, answer: Answer) -> bytes:
        last = self._chunk(self._annotations(answer), _finish_reason(answer), **self._grounds(answer))
        usage = self._chunk(None, usage=self.usage(answer)) if self._completion.streams_usage else b""
        return last + usage + b"data: [DONE]\n\n"

    def _choice(self, name: str, message: Json, finish_reason: str | None) -> Json:
        content = {name: message} if self._is_chat else {"text": message.get("content", "")}
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def _chunk(self, delta: Json | None, finish_reason: str | None = None, **extras: Any) -> bytes:
        choices = [] if delta is None else [self._choice("delta", delta, finish_reason)]
        usage = {"usage": None} if self._completion.streams_usage else {}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return event({**self._labels, "object": kind, "choices": choices, **usage, **extras})

    def _annotations(self, answer: Answer) -> Json:
        """The sources in the protocol's own form: the cited ones with their pages, or else all that were read."""
        sources = {(each.path, each.part): each for each in answer.sources}
        places = [(sources[each.path, each.part], each.passage.page) for each in answer.citations]
        links = {}
        for source, page in places or [(each, None) for each in answer.sources]:
            name, given = self._names.name_of(source.path) if source.path else "", source.fields.get("url")
            is_link = isinstance(given, str) and given.startswith(("https://", "http://"))
            url = (given if is_link else f"kvpack:///{quote(name)}"), f"#page={page}" if page and not is_link else ""
            links["".join(map(str, url))] = (source.name or name) + (f", page {page}" if page else "")
        span = {"start_index": 0, "end_index": len(answer.text)}
        # Chat front ends show a title, and drop the fields that they do not know.
        doubt = "Does not support the answer: " if answer.unsupported else "May not answer this: " * answer.is_open
        cited = [{"url": url, "title": doubt + title, **span} for url, title in links.items()]
        return {"annotations": [{"type": "url_citation", "url_citation": each} for each in cited]} if cited else {}

    def _grounds(self, answer: Answer) -> Json:
        """The protocol's finish_reason cannot be "no_match": typed clients refuse a value that they don't know."""
        citations = [labelled(citation, self._names) for citation in answer.citations]
        marks = {"unsupported": answer.unsupported, "is_open": answer.is_open}
        nearest = [labelled(source, self._names) for source in answer.nearest]
        return {"citations": citations, "no_match": answer.finish_reason == "no_match", "nearest": nearest, **marks}

    def usage(self, answer: Answer) -> Json:
        prompt, written = self._start.num_cached + self._start.num_read, len(answer.token_ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": self._start.num_cached},
        }


def labelled(found: Source | Citation, names: Names) -> Json:
    fields = dataclasses.asdict(found)
    return {"model": names.name_of(fields.pop("path")), **fields}


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.finish_reason in ("length", "loop") else "stop"


def event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def model_object(name: str, path: Path) -> Json:
    created = int(path.stat().st_mtime) if path.exists() else 0
    return {"id": name, "object": "model", "created": created, "owned_by": "kvpack"}


def refusal_for(error: BaseException, names: Names | None) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if not isinstance(error, KvpackError):
        return RefusalError(500, "server_error", "The server failed on this request. Its log has the cause.")
    message = names.without_folder(str(error)) if names else str(error)
    if isinstance(error, GenerationError | TooLongError):
        return RefusalError(400, "context_length_exceeded", message, "messages")
    if isinstance(error, OptionError):
        return RefusalError(400, "invalid_value", message, "messages")
    # No retry can help, and clients retry a 5xx.
    return RefusalError(422, "wrong_model" if isinstance(error, ModelError) else "pack_unusable", message, "model")


def error_object(refusal: RefusalError) -> Json:
    usual = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if refusal.status == 429 else usual
    message = str(refusal).encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}
