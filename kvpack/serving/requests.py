"""Read the body of a request for a chat completion."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvpack.asking.messages import checked
from kvpack.asking.options import Options
from kvpack.serving.limits import MAX_PARTS, MAX_STOP_TEXTS, USUAL_NEW_TOKENS, Limits

# These label a request, or tune what kvpack does not have. None changes an answer.
_LABELS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# These are not supported, but clients send them with a value that asks for nothing.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}


class RefusalError(Exception):
    """What the client is told, with the protocol's status, code and name of the parameter at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class _Text(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text]
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: str
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOP_TEXTS)] = ""
    seed: int | None = None
    # kvpack's own, as in Session.ask.
    top_k: Annotated[int, Meta(ge=1, le=MAX_PARTS)] | None = None
    parts: Annotated[list[int], Meta(max_length=MAX_PARTS)] | None = None
    quote: bool = False
    exact: bool = False
    all_parts: bool = False
    focus: bool = True
    split_reasoning: bool = True
    where: dict[str, Any] | None = None
    retriever: Literal["hybrid", "words"] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class Completion:
    """A request for a chat completion, after it has been checked."""

    model: str
    options: Options
    is_streamed: bool
    streams_usage: bool


def read_request(data: bytes, limits: Limits) -> Completion:
    body = _decode(data)
    length = body.max_completion_tokens or body.max_tokens or min(USUAL_NEW_TOKENS, limits.max_new_tokens)
    if length > limits.max_new_tokens:
        param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        message = f"{param} is {length:,}, and this server writes up to {limits.max_new_tokens:,}. Ask for fewer."
        raise RefusalError(400, "invalid_value", message, param)
    # Answers from documents should not vary unasked. But top_p is such a request, and would do nothing at 0.
    usual_temperature = 1.0 if body.top_p < 1 else 0.0
    options = Options(
        messages=checked([_plain(message) for message in body.messages], None),
        **{name: getattr(body, name) for name in ("top_k", "parts", "quote", "exact", "all_parts", "focus", "where")},
        retriever=body.retriever,
        split_reasoning=body.split_reasoning,
        max_new_tokens=length,
        temperature=usual_temperature if body.temperature is None else body.temperature,
        top_p=body.top_p,
        stop=[text for text in ([body.stop] if isinstance(body.stop, str) else body.stop) if text],
        seed=None if body.seed is None else body.seed % 2**63,
    )
    return Completion(body.model, options, body.stream, bool(body.stream_options and body.stream_options.include_usage))


def _decode(data: bytes) -> _Body:
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(fields.keys() - _LABELS - set(_Body.__struct_fields__)):
            if fields[name] not in _IDLE_VALUES.get(name, ()):
                message = f"kvpack does not support {name[:80]}, which could change the answer. Leave it out."
                raise RefusalError(400, "unsupported_parameter", message, name[:80])
        return msgspec.convert(fields, _Body)
    except msgspec.ValidationError as error:
        param = str(error).partition(" - at `$.")[2].rstrip("`") or None
        raise RefusalError(400, "invalid_value", f"{str(error)[:300]}.", param) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusalError(400, "invalid_json", f"The body is not valid JSON in UTF-8: {error}.") from error


def _plain(message: _Message) -> dict[str, str]:
    parts = [_Text("text", message.content)] if isinstance(message.content, str) else message.content
    has_other = message.tool_calls or message.function_call or message.audio
    if has_other or any(part.type != "text" or part.text is None for part in parts):
        raise RefusalError(400, "unsupported_value", "kvpack reads text alone: no images, files or tools.", "messages")
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": "\n".join(part.text or "" for part in parts)}
