"""OpenAI's protocol: reading a request's body, and writing replies, chunks and errors."""

import dataclasses
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Meta, Struct

from kvpack.ask.answers import Answer
from kvpack.ask.options import Messages, Options, checked
from kvpack.ask.reasoning import Piece
from kvpack.checks import TooLongError, check_question
from kvpack.documents.passages import Citation, Source
from kvpack.errors import GenerationError, KvpackError, ModelError, OptionError, RemoteError
from kvpack.search.options import HYBRID, Retriever
from kvpack.serving.access import LIBRARY, Names
from kvpack.serving.limits import Limits, RefusalError

USUAL_NEW_TOKENS = 1024  # The longest answer to a request that names no length.
MAX_QUERY_CHARACTERS = 16_000  # Fewer than in Python, since other keys' searches wait for this one.
MAX_SCHEMA_BYTES = 100_000  # Other requests wait while a JSON schema is compiled.
MAX_PARTS = 32  # The most parts that one request can join.
MAX_STOP_TEXTS = 16

# Fields that are accepted and ignored, since none of them changes an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("tools", "functions"),  # The model may always answer without them, unless tool_choice forces one.
}
# Fields that are not supported, with the values at which they ask for nothing. Clients often send those.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    "background": (False,),
}
# How LlamaIndex writes a conversation as a prompt.
_TRANSCRIPT = re.compile(r"(?s)(system|user): .*\nassistant: ")
_ROLE = re.compile(r"(?:\A|\n)(system|user|assistant): ")
_CHUNK_CHARACTERS = 2000
_LINKED_CHARACTERS = 300  # The most of a quote that a link holds.

Json = dict[str, Any]
_Packs = Annotated[list[str], Meta(min_length=1, max_length=MAX_PARTS)]
T = TypeVar("T", bound=Struct)


class _Text(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Text] | None = None
    audio: Any = None


class _Schema(Struct):
    schema: dict[str, Any] = {}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Search(Struct, kw_only=True):
    query: str
    model: str = LIBRARY
    packs: _Packs | None = None
    top_k: Annotated[int, Meta(ge=1, le=MAX_PARTS)] = 5
    where: dict[str, Any] | None = None
    retriever: Literal["hybrid", "words"] | None = None


class _Asking(Struct, kw_only=True):
    """The fields that mean what they do in Session.ask, and are passed on as they are."""

    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    top_k: Annotated[int, Meta(ge=1, le=MAX_PARTS)] | None = None
    parts: Annotated[list[int], Meta(max_length=MAX_PARTS)] | None = None
    quote: bool = False
    exact: bool = False
    all_parts: bool = False
    focus: bool = True
    stop_loops: bool = True
    split_reasoning: bool = True
    where: dict[str, Any] | None = None


class _Body(_Asking, kw_only=True):
    model: str
    packs: _Packs | None = None
    retriever: Literal["hybrid", "words"] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOP_TEXTS)] = ""
    seed: int | None = None
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None


class _Chat(_Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]


class _Prompt(_Body, kw_only=True):
    prompt: str | tuple[str]


class Completion(NamedTuple):
    """A request for a completion, after it has been checked."""

    model: str
    options: Options
    packs: list[str] | None = None
    is_chat: bool = True
    is_streamed: bool = False
    streams_usage: bool = False


def read_completion(
    data: bytes, limits: Limits, *, is_chat: bool, renamed: Callable[[Json], Json] = dict
) -> Completion:
    """renamed gives the fields of another protocol the names of this one."""
    body: _Chat | _Prompt = decode(data, _Chat, renamed) if is_chat else decode(data, _Prompt)
    messages = _turns(body.messages) if isinstance(body, _Chat) else _turns_in_prompt("".join(body.prompt))
    length = body.max_completion_tokens or body.max_tokens or min(USUAL_NEW_TOKENS, limits.max_new_tokens)
    if length > limits.max_new_tokens:
        param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        message = f"{param} is {length:,}, and this server writes up to {limits.max_new_tokens:,}. Ask for fewer."
        raise RefusalError(400, "invalid_value", message, param)
    # Answers from documents should vary only on request. A top_p below 1 is one, and needs a temperature above 0.
    usual_temperature = 1.0 if body.top_p < 1 else 0.0
    options = Options(
        messages=checked(messages, None),
        retriever=allowed_retriever(body.retriever, limits),
        max_new_tokens=length,
        json_schema=_schema_of(body.response_format),
        temperature=usual_temperature if body.temperature is None else body.temperature,
        stop=[text for text in ([body.stop] if isinstance(body.stop, str) else body.stop) if text],
        seed=None if body.seed is None else body.seed % 2**63,
        **{name: getattr(body, name) for name in _Asking.__struct_fields__},
    )
    streams_usage = bool(body.stream_options and body.stream_options.include_usage)
    return Completion(body.model, options, body.packs, is_chat, body.stream, streams_usage)


def read_search(data: bytes) -> Search:
    search = decode(data, Search)
    check_question(search.query, "The query", MAX_QUERY_CHARACTERS)
    return search


def allowed_retriever(asked: str | None, limits: Limits) -> str | Retriever | None:
    """A request cannot make the server download the search models and embed its library while others wait."""
    if asked == HYBRID and limits.retriever != HYBRID:
        message = "This server has not loaded the search models. Leave out retriever, or serve with hybrid."
        raise RefusalError(400, "unsupported_value", message, "retriever")
    return asked or limits.retriever


def check_length(messages: Messages, tokenizer: Any, most: int) -> None:
    """Refuse what is plainly too long, at the cost of tokenizing no more than the limit."""
    count = 2 * len(messages) - 2  # A chat template puts at least two tokens between messages.
    texts = [message["content"] for message in messages]
    if count + sum(len(text.encode()) for text in texts) <= most:  # No token is shorter than a byte.
        return
    for chunk in (text[at : at + _CHUNK_CHARACTERS] for text in texts for at in range(0, len(text), _CHUNK_CHARACTERS)):
        if count <= most:  # Two are taken off, since cutting a chunk out of a text can add that many.
            count += len(tokenizer.backend_tokenizer.encode_batch_fast([chunk], add_special_tokens=False)[0]) - 2
    if count > most:
        message = f"The messages have more than {most:,} tokens, which is all that this server reads. Send fewer turns."
        raise RefusalError(400, "context_length_exceeded", message, "messages")


def _schema_of(wanted: _Format | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise RefusalError(400, "invalid_value", "Give the schema, as json_schema.schema.", "response_format")
    schema = (wanted.json_schema and wanted.json_schema.schema) or {"type": "object"}
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        message = f"A JSON schema has up to {MAX_SCHEMA_BYTES:,} bytes. Give a simpler one."
        raise RefusalError(400, "invalid_value", message, "response_format")
    return schema


def decode(data: bytes, kind: type[T], renamed: Callable[[Json], Json] = dict) -> T:
    try:
        fields = renamed(msgspec.json.decode(data, type=dict[str, Any]))
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(fields.keys() - _IGNORED - set(kind.__struct_fields__)):
            if fields[name] not in _IDLE_VALUES.get(name, ()):
                message = f"kvpack does not support {name[:80]}, which could change the answer. Leave it out."
                raise RefusalError(400, "unsupported_parameter", message, name[:80])
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        param = str(error).partition(" - at `$.")[2].rstrip("`") or None
        raise RefusalError(400, "invalid_value", f"{str(error)[:300]}.", param) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusalError(400, "invalid_json", f"The body is not valid JSON in UTF-8: {error}.") from error


def _turns(messages: list[_Message]) -> list[dict[str, str]]:
    """An assistant's turn without text, such as a call of a tool, is left out. A tool's result is read as a note."""
    turns = []
    for message in messages:
        pieces = [_Text("text", message.content)] if isinstance(message.content, str) else message.content or []
        if message.audio or any(piece.type != "text" or piece.text is None for piece in pieces):
            raise RefusalError(400, "unsupported_value", "kvpack reads text alone: no images or files.", "messages")
        if pieces or message.role != "assistant":
            role = message.role if message.role in ("user", "assistant") else "system"
            turns.append({"role": role, "content": "\n".join(piece.text or "" for piece in pieces)})
    return turns


def _turns_in_prompt(prompt: str) -> list[dict[str, str]]:
    """A prompt is the user's question, unless it is a transcript that ends where the assistant would speak."""
    if not _TRANSCRIPT.fullmatch(prompt):
        return [{"role": "user", "content": prompt}]
    pieces = _ROLE.split(prompt)[1:-2]
    return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]


class Start(NamedTuple):
    """What is known when an answer starts: its sources, and how many tokens of its prompt are cached and read anew."""

    sources: tuple[Source, ...] = ()
    num_cached: int = 0
    num_read: int = 0


class Reply:
    """The reply to one completion: whole, or as the opening, pieces and closing of a stream."""

    def __init__(self, completion: Completion, start: Start, names: Names, page: str) -> None:
        """page is the address of the page at /, which opens a citation."""
        self._completion, self._start, self._is_chat, self._page = completion, start, completion.is_chat, page
        own_id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._labels = {"id": own_id, "created": int(time.time()), "model": completion.model}
        self._names, self._sources = names, [with_model_name(source, names) for source in start.sources]

    def whole(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None, **self._annotations(answer)}
        message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        extras = {"usage": self.usage(answer), "sources": self._sources, **self._evidence(answer)}
        choices = [self._choice("message", message, finish_reason_of(answer))]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._labels, "object": kind, "choices": choices, **extras}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""}, sources=self._sources)

    def piece(self, piece: Piece) -> bytes:
        texts = zip(("content", "reasoning_content"), piece, strict=True)
        return self._chunk({name: text for name, text in texts if text})

    def closing(self, answer: Answer) -> bytes:
        last = self._chunk(self._annotations(answer), finish_reason_of(answer), **self._evidence(answer))
        usage = self._chunk(None, usage=self.usage(answer)) if self._completion.streams_usage else b""
        return last + usage + b"data: [DONE]\n\n"

    def failure(self, refusal: RefusalError) -> bytes:
        return stream_event(error_object(refusal))

    def _choice(self, name: str, message: Json, finish_reason: str | None) -> Json:
        content = {name: message} if self._is_chat else {"text": message.get("content", "")}
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def _chunk(self, delta: Json | None, finish_reason: str | None = None, **extras: Any) -> bytes:
        choices = [] if delta is None else [self._choice("delta", delta, finish_reason)]
        usage = {"usage": None} if self._completion.streams_usage else {}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return stream_event({**self._labels, "object": kind, "choices": choices, **usage, **extras})

    def _annotations(self, answer: Answer) -> Json:
        cited = [{"type": "url_citation", "url_citation": each} for each in self._links(answer)]
        return {"annotations": cited} if cited else {}

    def _links(self, answer: Answer) -> list[Json]:
        """The sources in the protocol's own form: the cited ones with their pages, or else all that were read."""
        sources = {(each.path, each.part): each for each in answer.sources}
        places = [(sources[each.path, each.part], each.passage.page, each.quote) for each in answer.citations]
        links: dict[object, tuple[str, str]] = {}
        for source, page, quote in places or [(each, None, "") for each in answer.sources]:
            name, given = self._names.name_of(source.path) if source.path else "", source.fields.get("url")
            is_link = isinstance(given, str) and given.startswith(("https://", "http://"))
            place = {"document": name, "page": page, "quote": quote[:_LINKED_CHARACTERS]}
            url = str(given) if is_link else f"{self._page}#{urlencode({k: v for k, v in place.items() if v})}"
            title = (source.name or name) + (f", page {page}" if page else "")
            links.setdefault(url if is_link else (name, page), (url, title))
        span = {"start_index": 0, "end_index": len(answer.text)}
        # A warning goes into the title, since chat front ends show that, and drop the fields that they do not know.
        doubt = "Does not support the answer: " if answer.unsupported else "May not answer this: " * answer.is_open
        return [{"url": url, "title": doubt + title, **span} for url, title in links.values()]

    def _evidence(self, answer: Answer) -> Json:
        """kvpack's own fields. no_match is one, since typed clients refuse a finish_reason that they do not know."""
        citations = [with_model_name(citation, self._names) for citation in answer.citations]
        marks = {"unsupported": answer.unsupported, "is_open": answer.is_open}
        nearest = [with_model_name(source, self._names) for source in answer.nearest]
        return {"citations": citations, "no_match": answer.finish_reason == "no_match", "nearest": nearest, **marks}

    def usage(self, answer: Answer) -> Json:
        prompt, written = self._start.num_cached + self._start.num_read, len(answer.token_ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": self._start.num_cached},
        }


def with_model_name(found: Source | Citation, names: Names) -> Json:
    """A source or a citation as JSON, with its pack's model name in place of the path."""
    fields = dataclasses.asdict(found)
    return {"model": names.name_of(fields.pop("path")), **fields}


def finish_reason_of(answer: Answer) -> str:
    return "length" if answer.finish_reason in ("length", "loop") else "stop"


def stream_event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def model_object(name: str, path: Path) -> Json:
    created = int(path.stat().st_mtime) if path.exists() else 0
    return {"id": name, "object": "model", "created": created, "owned_by": "kvpack"}


def refusal_for(error: BaseException, names: Names | None) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, RemoteError):  # Its message can name files and addresses, so only the log has it.
        return RefusalError(502, "engine_failed", "vLLM failed on this request. The server's log has the cause.")
    if not isinstance(error, KvpackError):
        return RefusalError(500, "server_error", "The server failed on this request. Its log has the cause.")
    message = names.without_folder(str(error)) if names else str(error)
    if isinstance(error, GenerationError | TooLongError):
        return RefusalError(400, "context_length_exceeded", message, "messages")
    if isinstance(error, OptionError):
        return RefusalError(400, "invalid_value", message, "messages")
    # A bad pack is no fault of the client's, but clients would retry a 5xx, and no retry can help.
    return RefusalError(422, "wrong_model" if isinstance(error, ModelError) else "pack_unusable", message, "model")


def error_object(refusal: RefusalError) -> Json:
    usual = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if refusal.status == 429 else usual
    message = str(refusal).encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}
