"""Read the body of a request for a completion or a search."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvpack.ask.messages import checked
from kvpack.ask.options import Messages, Options
from kvpack.checks import check_question
from kvpack.serving.limits import (
    MAX_PARTS,
    MAX_QUERY_CHARACTERS,
    MAX_SCHEMA_BYTES,
    MAX_STOP_TEXTS,
    USUAL_NEW_TOKENS,
    Limits,
)

# These label a request, or tune what kvpack does not have. None changes an answer.
_LABELS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("tools", "functions"),  # The model may always answer without them, unless tool_choice forces one.
}
# These are not supported, but clients send them with a value that asks for nothing.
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
}
# How LlamaIndex writes a conversation as a prompt.
_TRANSCRIPT = re.compile(r"(?s)(system|user): .*\nassistant: ")
_ROLE = re.compile(r"(?:\A|\n)(system|user|assistant): ")
_CHUNK = 2000  # In characters.

_Packs = Annotated[list[str], Meta(min_length=1, max_length=MAX_PARTS)]
T = TypeVar("T", bound=Struct)


class RefusalError(Exception):
    """What the client is told, with the protocol's status, code and name of the parameter at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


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
    model: str = "library"
    packs: _Packs | None = None
    top_k: Annotated[int, Meta(ge=1, le=MAX_PARTS)] = 5
    where: dict[str, Any] | None = None
    retriever: Literal["hybrid", "words"] | None = None


class _Body(Struct, kw_only=True):
    model: str
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOP_TEXTS)] = ""
    seed: int | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    response_format: _Format | None = None
    packs: _Packs | None = None
    # kvpack's own, as in Session.ask.
    top_k: Annotated[int, Meta(ge=1, le=MAX_PARTS)] | None = None
    parts: Annotated[list[int], Meta(max_length=MAX_PARTS)] | None = None
    quote: bool = False
    exact: bool = False
    all_parts: bool = False
    focus: bool = True
    stop_loops: bool = True
    split_reasoning: bool = True
    where: dict[str, Any] | None = None
    retriever: Literal["hybrid", "words"] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None


class _Chat(_Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]


class _Prompt(_Body, kw_only=True):
    prompt: str | tuple[str]


@dataclass(frozen=True)
class Completion:
    """A request for a chat completion, after it has been checked."""

    model: str
    options: Options
    is_streamed: bool
    streams_usage: bool
    packs: list[str] | None = None
    is_chat: bool = True


def read_request(data: bytes, limits: Limits, *, is_chat: bool = True) -> Completion:
    body: _Chat | _Prompt = _decode(data, _Chat) if is_chat else _decode(data, _Prompt)
    messages = _turns(body.messages) if isinstance(body, _Chat) else _prompted("".join(body.prompt))
    length = body.max_completion_tokens or body.max_tokens or min(USUAL_NEW_TOKENS, limits.max_new_tokens)
    if length > limits.max_new_tokens:
        param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        message = f"{param} is {length:,}, and this server writes up to {limits.max_new_tokens:,}. Ask for fewer."
        raise RefusalError(400, "invalid_value", message, param)
    # Answers from documents should not vary unasked. But top_p is such a request, and would do nothing at 0.
    usual_temperature = 1.0 if body.top_p < 1 else 0.0
    options = Options(
        messages=checked(messages, None),
        **{name: getattr(body, name) for name in ("top_k", "parts", "quote", "exact", "all_parts", "focus", "where")},
        retriever=body.retriever,
        stop_loops=body.stop_loops,
        split_reasoning=body.split_reasoning,
        max_new_tokens=length,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        json_schema=_schema_of(body.response_format),
        temperature=usual_temperature if body.temperature is None else body.temperature,
        top_p=body.top_p,
        stop=[text for text in ([body.stop] if isinstance(body.stop, str) else body.stop) if text],
        seed=None if body.seed is None else body.seed % 2**63,
    )
    streams_usage = bool(body.stream_options and body.stream_options.include_usage)
    return Completion(body.model, options, body.stream, streams_usage, body.packs, is_chat)


def read_search(data: bytes) -> Search:
    search = _decode(data, Search)
    check_question(search.query, "The query", MAX_QUERY_CHARACTERS)
    return search


def check_length(messages: Messages, tokenizer: Any, most: int) -> None:
    """Refuse what is plainly too long, at the cost of tokenizing no more than the limit."""
    count = 2 * len(messages) - 2  # A template has at least so many tokens around them.
    texts = [message["content"] for message in messages]
    if count + sum(len(text.encode()) for text in texts) <= most:
        return
    for chunk in (text[at : at + _CHUNK] for text in texts for at in range(0, len(text), _CHUNK)):
        if count <= most:  # A cut through a word adds a token or two.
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


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(fields.keys() - _LABELS - set(kind.__struct_fields__)):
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
        parts = [_Text("text", message.content)] if isinstance(message.content, str) else message.content or []
        if message.audio or any(part.type != "text" or part.text is None for part in parts):
            raise RefusalError(400, "unsupported_value", "kvpack reads text alone: no images or files.", "messages")
        if parts or message.role != "assistant":
            role = message.role if message.role in ("user", "assistant") else "system"
            turns.append({"role": role, "content": "\n".join(part.text or "" for part in parts)})
    return turns


def _prompted(prompt: str) -> list[dict[str, str]]:
    """A prompt is the user's question, unless it is a transcript that ends where the assistant would speak."""
    if not _TRANSCRIPT.fullmatch(prompt):
        return [{"role": "user", "content": prompt}]
    pieces = _ROLE.split(prompt)[1:-2]
    return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
