"""Turn a document and questions into tokens, through the model's chat template."""

import re
import tempfile
import uuid
import weakref
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from kvpack.errors import ModelError, OptionError

Message = Mapping[str, str]

# Markers that no text contains. They never reach the tokenizer, so their being random changes no result.
_DOCUMENT = f"document{uuid.uuid4().hex}"
_BREAK = f"break{uuid.uuid4().hex}"
# SentencePiece puts a space before whatever it encodes. Behind a digit, which merges with nothing, it does not.
_ANCHOR = "0"
_SAMPLE_TURNS = (("user", "Who?"), ("assistant", "Nobody."), ("user", "And then?"))
_MERGING_TOKENS = 2  # A question's first characters can merge with this many of the template's tokens before it.

THOUGHT_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# gpt-oss writes messages on channels, of which this one is the answer. Its template leaves the choice to the model.
FINAL_CHANNEL = "<|channel|>final<|message|>"
# The template arguments by which a user asks for thinking. The first that is given decides.
_THINKING_ARGS = ("enable_thinking", "thinking", "reasoning_effort")

_converted: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Prompt:
    """The prompt is prefix + document + turn, tokenized apart so that no question changes the document's tokens."""

    def __init__(self, tokenizer: Any, system: str | None = None, template_args: Mapping[str, Any] | None = None):
        tokenizer = fast_tokenizer(tokenizer)
        if not getattr(tokenizer, "is_fast", False):
            raise ModelError(f"kvpack needs a fast tokenizer, as AutoTokenizer gives; got {type(tokenizer).__name__}.")
        self.tokenizer = tokenizer
        self.system = system
        given = template_args or {}
        self.template_args = {"enable_thinking": False, **given}
        self.thinks = next((bool(given[name]) for name in _THINKING_ARGS if name in given), False)
        template = str(tokenizer.chat_template or "")
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        self._special = _starts_of([token.content for token in added if token.special])
        self._control = _starts_of([token.content for token in added if token.special or token.content in template])
        self._has_channels = {"<|channel|>", "<|message|>"} <= {token.content for token in added}
        self._anchor = self._tokenize(_ANCHOR)["input_ids"]
        self._system_is_a_turn = system is not None and self._has_system_role()
        before, _ = self._render([{"role": "user", "content": "?"}])
        # A space before the document belongs to its first token.
        self._prefix = before.rstrip(" ")
        self._lead = before[len(self._prefix) :]

    def prefix_ids(self) -> list[int]:
        ids = self._encode(self._prefix, is_start=True)[0]
        bos = self.tokenizer.bos_token_id
        # A template writes its own BOS, if it wants one. Without a template that is up to the tokenizer.
        if not self.tokenizer.chat_template and self.tokenizer.encode(_ANCHOR)[0] == bos:
            return [bos, *ids]
        return ids

    def document(self, text: str) -> tuple[list[int], list[int]]:
        """The token ids, and where each token ends in text. White space around the document is left out."""
        body = text.strip()
        if not body:
            return [], []
        ids, ends = self._encode(self._lead + self._escape(body), is_start=not self._prefix)
        shift = len(text) - len(text.lstrip()) - len(self._lead)
        return ids, [max(end + shift, 0) for end in ends]

    def turn(self, messages: Sequence[Message], answer: str = "") -> list[int]:
        """All that follows the document, up to where the model starts to write. answer is the start of its answer.

        The model gets to think only if thinking is on and its answer has not been started for it.
        """
        text = self._render(messages)[1]
        if answer or not self.thinks:
            text += self._skip_to_answer(text)
        return self._encode(text)[0] + self.text(answer)

    def question(self, question: str, answer: str = "") -> list[int]:
        return self.turn([{"role": "user", "content": question}], answer)

    def text(self, text: str) -> list[int]:
        """Plain text in the middle of a prompt."""
        return self._encode(self._escape(text))[0]

    def continuation(self, text: str) -> tuple[list[int], list[int]]:
        """The token ids of more of the document, and where each ends in text. White space at its end is left out."""
        return self._encode(self._escape(text.rstrip()))

    def settled(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that follow the document in these messages, up to the first that a later turn could change."""
        first, answer, second = ({"role": role, "content": text} for role, text in _SAMPLE_TURNS)
        ids, longer = self.turn([*messages, second]), self.turn([*messages, first, answer, second])
        common = next((index for index, pair in enumerate(zip(ids, longer, strict=False)) if pair[0] != pair[1]), 0)
        return ids[: max(common - _MERGING_TOKENS, 0)]

    def _skip_to_answer(self, turn: str) -> str:
        """Some templates ignore enable_thinking, and end before or inside a thought, or before a channel is chosen."""
        if self._has_channels and turn.endswith("<|start|>assistant"):
            return FINAL_CHANNEL
        # Under DeepSeek's templates for R1-0528 and for the first R1, the model opens its thought itself.
        if turn.endswith("<｜Assistant｜>") and "</think>" in str(self.tokenizer.chat_template):
            return "<think>\n\n</think>\n\n"
        for opening, closing in THOUGHT_MARKS.items():
            if turn.rstrip().endswith(opening):
                # DeepSeek R1 and Qwen write an empty thought as <think>, a blank line, </think> and a blank line.
                return f"\n{closing}\n\n" if turn.endswith("<think>\n") else closing
        return ""

    def _render(self, messages: Sequence[Message]) -> tuple[str, str]:
        """The text before the document, and the text after it."""
        turns = [{**message, "content": self._escape(message["content"], message["role"])} for message in messages]
        turns[0]["content"] = f"{_DOCUMENT}\n\n{turns[0]['content']}"
        if self._system_is_a_turn:
            turns.insert(0, {"role": "system", "content": self._escape(self.system or "")})
        elif self.system is not None:
            turns[0]["content"] = f"{self._escape(self.system)}\n\n{turns[0]['content']}"
        try:
            try:
                pieces = self._apply_template(turns).split(_DOCUMENT)
            except TemplateError:  # Gemma's and Mistral's templates demand that the roles alternate.
                runs = groupby(turns, lambda turn: turn["role"])
                turns = [{"role": role, "content": "\n\n".join(turn["content"] for turn in run)} for role, run in runs]
                pieces = self._apply_template(turns).split(_DOCUMENT)
        except (TemplateError, TypeError, ValueError) as error:
            raise OptionError(f"The chat template refused the messages or its arguments: {error}") from error
        if len(pieces) != 2:
            raise ModelError("The chat template does not write the first user turn exactly once. Use another template.")
        return pieces[0], pieces[1]

    def _apply_template(self, turns: list[dict[str, str]]) -> str:
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **self.template_args
            )
        forms = {"user": "Question: {}\nAnswer:", "assistant": " {}\n\n"}
        opening, first = turns[0]["content"].split(f"{_DOCUMENT}\n\n")
        turns = [{**turns[0], "content": first}, *turns[1:]]
        return f"{opening}{_DOCUMENT}\n\n" + "".join(forms[turn["role"]].format(turn["content"]) for turn in turns)

    def _has_system_role(self) -> bool:
        if not self.tokenizer.chat_template:
            return False
        try:
            turns = [{"role": "system", "content": _DOCUMENT}, {"role": "user", "content": "?"}]
            return _DOCUMENT in self._apply_template(turns)
        except (TemplateError, TypeError, ValueError):
            return False

    def _escape(self, text: str, role: str = "user") -> str:
        """Mark a break inside whatever looks like a control token, so that the tokenizer never sees it whole."""
        # Templates look for tags such as </think> in the assistant's earlier turns, so those stay whole.
        return (self._special if role == "assistant" else self._control).sub(rf"\g<0>{_BREAK}", text)

    def _encode(self, text: str, *, is_start: bool = False) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        ends: list[int] = []
        offset = 0
        for index, piece in enumerate(text.split(_BREAK)):
            encoding, skip, shift = self._tokenize(_ANCHOR + piece), len(self._anchor), offset - len(_ANCHOR)
            if (is_start and index == 0) or encoding["input_ids"][:skip] != self._anchor:
                encoding, skip, shift = self._tokenize(piece), 0, offset
            ids += encoding["input_ids"][skip:]
            ends += [end + shift for _, end in encoding["offset_mapping"][skip:]]
            offset += len(piece)
        return ids, ends

    def _tokenize(self, text: str) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)


class FollowUp(Prompt):
    """A prompt whose questions come later in a conversation. Their tokens follow those that `settled` returns."""

    def __init__(self, prompt: Prompt) -> None:
        vars(self).update(vars(prompt))
        self._earlier = [{"role": role, "content": text} for role, text in _SAMPLE_TURNS[:2]]
        self._num_settled = len(self.settled(self._earlier))

    def question(self, question: str, answer: str = "") -> list[int]:
        return self.turn([*self._earlier, {"role": "user", "content": question}], answer)[self._num_settled :]


def _starts_of(tokens: list[str]) -> re.Pattern[str]:
    """Matches the first character of each of the tokens, even where they overlap."""
    return re.compile(f"(?={'|'.join(re.escape(token.strip()) for token in tokens) or '(?!)'}).")


def fast_tokenizer(tokenizer: Any) -> Any:
    """Tokenizers from mistral-common give no offsets and have no template to render, so those are converted."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    if tokenizer not in _converted:
        from transformers import PreTrainedTokenizerFast

        try:
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save_pretrained(folder, save_format="hf")
                converted = PreTrainedTokenizerFast.from_pretrained(folder)
            if not converted.chat_template:
                raise ValueError("The template was not converted.")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ModelError(
                "transformers cannot convert this tokenizer from mistral-common, with its template. Upgrade both, or "
                "pass the model's tokenizer.json: PreTrainedTokenizerFast.from_pretrained(NAME)."
            ) from error
        _converted[tokenizer] = converted
    return _converted[tokenizer]
