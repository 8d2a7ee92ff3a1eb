"""The options and the messages of a question. Checking them needs no model, so a mistake is reported at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from kvpack.checks import TooLongError, check_question, check_seed
from kvpack.errors import OptionError
from kvpack.progress import Progress, silent
from kvpack.search.options import Retriever, Where, check_where, chosen_retriever

DEFAULT_MAX_NEW_TOKENS = 256
DEFAULT_MAX_LIVE_TOKENS = 2048
MAX_TOP_K = 1000
MAX_CONVERSATION_CHARACTERS = 2_000_000
STATE_SUFFIX = ".llama"  # The suffix of a pack that was exported for llama-server.

Messages = Sequence[Mapping[str, str]]

_ROLE_NAMES = {"user": "The question", "assistant": "An earlier answer", "system": "A system message"}


class Reading(TypedDict, total=False):
    """The options that say what the model reads."""

    messages: Messages | None
    parts: Sequence[int] | None
    top_k: int | None
    quote: bool
    exact: bool
    all_parts: bool
    focus: bool
    where: Where | None
    retriever: str | Retriever | None
    progress: Progress


class Answering(Reading, total=False):
    """The options that say what the model reads, and how it writes."""

    max_new_tokens: int
    temperature: float
    top_p: float
    stop: str | Sequence[str]
    seed: int | None
    frequency_penalty: float
    presence_penalty: float
    json_schema: Mapping[str, Any] | None
    stop_loops: bool
    split_reasoning: bool


@dataclass(frozen=True)
class Options:
    """All of a question's options, checked and with their defaults."""

    messages: Messages | None = None
    parts: Sequence[int] | None = None
    top_k: int | None = None
    quote: bool = False
    exact: bool = False
    all_parts: bool = False
    focus: bool = True
    where: Where | None = None
    retriever: str | Retriever | None = None
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    temperature: float = 0.0
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    json_schema: Mapping[str, Any] | None = None
    stop_loops: bool = True
    split_reasoning: bool = True
    progress: Progress = silent

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise OptionError(f"max_new_tokens must be at least 1; got {self.max_new_tokens!r}.")
        if not 0 <= self.temperature < math.inf:
            raise OptionError(f"temperature must be 0 (the likeliest token) or more; got {self.temperature!r}.")
        if not 0 <= self.top_p <= 1:
            raise OptionError(f"top_p is the share of probability to draw from, 0 to 1; got {self.top_p!r}.")
        if self.seed is not None:
            check_seed(self.seed)
        if not all(isinstance(text, str) and text for text in self.stop_texts):
            raise OptionError(f"stop is a text, or a list of texts, and none may be empty; got {self.stop!r}.")
        if not all(-2 <= penalty <= 2 for penalty in (self.frequency_penalty, self.presence_penalty)):
            raise OptionError("frequency_penalty and presence_penalty go from -2 to 2.")
        if not isinstance(self.json_schema, Mapping | None):
            raise OptionError(f'json_schema is a dict, such as {{"type": "object"}}; got {self.json_schema!r:.80}.')
        if self.top_k is not None:
            check_top_k(self.top_k)
            if self.all_parts or self.parts is not None:
                raise OptionError("top_k lets a search choose the parts. Leave it out to read all parts, or your own.")
        chosen_retriever(self.retriever)
        if self.where is not None:
            check_where(self.where)
        if self.where and self.parts is not None:
            raise OptionError("where chooses among the documents, and parts names them itself. Give only one.")
        if self.all_parts and self.quote:
            raise OptionError(
                "Quotes come from a search, and reading all parts makes none. Leave out one or the other."
            )

    @property
    def is_guided(self) -> bool:
        """Whether kvpack focuses the model on the evidence, tells it how to answer, and biases its tokens."""
        return self.focus and not self.exact

    @property
    def stop_texts(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


def check_top_k(top_k: object) -> None:
    if isinstance(top_k, bool) or not isinstance(top_k, int) or not 1 <= top_k <= MAX_TOP_K:
        raise OptionError(f"top_k is a number of parts, from 1 to {MAX_TOP_K:,}; got {top_k!r}.")


def checked(messages: Messages | None, question: str | None) -> Messages:
    """The whole conversation: the messages, followed by the question if there is one."""
    turns = [*(messages or ()), *([] if question is None else [{"role": "user", "content": question}])]
    for turn in turns:
        if not isinstance(turn, Mapping) or not isinstance(turn.get("content"), str):
            raise OptionError("A question is a string, and a message has a role and a string as its content.")
        if turn.get("role") not in _ROLE_NAMES:
            raise OptionError(f"A message's role must be user, assistant or system; got {turn.get('role')!r}.")
        if turn["content"].strip() or turn["role"] == "user":
            check_question(turn["content"], _ROLE_NAMES[turn["role"]])
    if (length := sum(len(turn["content"]) for turn in turns)) > MAX_CONVERSATION_CHARACTERS:
        raise TooLongError(
            f"The messages have {length:,} characters, and the limit is {MAX_CONVERSATION_CHARACTERS:,}. Give fewer."
        )
    if [turn["role"] for turn in turns if turn["role"] != "system"][-1:] != ["user"]:
        raise OptionError("Give a question, or messages that end with the user's turn.")
    return turns


def behind_document(messages: Messages) -> Messages:
    """The messages as turns of the user and the assistant. The first is the user's, since the document is part of it.

    A pack's system prompt is fixed, so a system message goes at the start of the user's next turn, or else of the last.
    """
    turns: list[dict[str, str]] = []
    notes: list[str] = []
    for message in messages:
        if message["role"] == "system":
            if message["content"].strip():
                notes.append(message["content"])
        elif message["role"] == "user":
            turns.append({**message, "content": "\n\n".join([*notes, message["content"]])})
            notes = []
        else:
            if not turns:  # Chat front ends like to open with a greeting.
                turns, notes = [{"role": "user", "content": "\n\n".join(notes)}], []
            turns.append(dict(message))
    turns[-1]["content"] = "\n\n".join([*notes, turns[-1]["content"]])
    return turns
