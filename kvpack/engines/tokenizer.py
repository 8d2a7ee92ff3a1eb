"""A tokenizer that behaves as transformers' does, without the seconds that it takes to import that."""

import functools
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Arguments that transformers does more with than to pass them to the template.
_NOT_FOR_THE_TEMPLATE = {"tools", "documents", "chat_template", "continue_final_message"}


class Tokenizer:
    """It has what kvpack needs for asking. All else is passed on to the same tokenizer in transformers."""

    is_fast = True

    def __init__(self, backend: tokenizers.Tokenizer, chat_template: Any, special_tokens: dict[str, str]) -> None:
        """special_tokens has what a template knows as bos_token and the like."""
        backend.no_padding()
        backend.no_truncation()
        self.backend_tokenizer, self.chat_template, self.special_tokens_map = backend, chat_template, special_tokens
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.bos_token_id, self.eos_token_id = (
            backend.token_to_id(special_tokens[name]) if name in special_tokens else None
            for name in ("bos_token", "eos_token")
        )

    @classmethod
    def from_text(cls, text: str) -> "Tokenizer":
        settings, _, backend = text.partition("\n")
        return cls(tokenizers.Tokenizer.from_str(backend), *json.loads(settings))

    @staticmethod
    def text_of(tokenizer: Any) -> str:
        """One of these, or a fast tokenizer of transformers, for from_text."""
        named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        return f"{json.dumps([tokenizer.chat_template, named])}\n{tokenizer.backend_tokenizer.to_str()}"

    @functools.cached_property
    def in_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        usual = {f"{name}_token" for name in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")}
        named = {name: token for name, token in self.special_tokens_map.items() if name in usual}
        others = {name: token for name, token in self.special_tokens_map.items() if name not in usual}
        return PreTrainedTokenizerFast(
            tokenizer_object=self.backend_tokenizer,
            chat_template=self.chat_template,
            **named | ({"extra_special_tokens": others} if others else {}),
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "in_transformers":
            raise AttributeError(name)
        return getattr(self.in_transformers, name)

    def __len__(self) -> int:
        return self._size

    @functools.cached_property
    def _size(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(self, text: Any, *, add_special_tokens: bool = True, **options: Any) -> Any:
        if not (isinstance(text, str) and options == {"return_offsets_mapping": True, "verbose": False}):
            return self.in_transformers(text, add_special_tokens=add_special_tokens, **options)
        encoding = self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return {"input_ids": encoding.ids, "offset_mapping": encoding.offsets}

    def encode(self, text: str, *, add_special_tokens: bool = True, **options: Any) -> list[int]:
        if options:
            return self.in_transformers.encode(text, add_special_tokens=add_special_tokens, **options)
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def convert_ids_to_tokens(self, token_ids: int | Sequence[int]) -> Any:
        token_of = self.backend_tokenizer.id_to_token
        return token_of(token_ids) if isinstance(token_ids, int) else list(map(token_of, token_ids))

    def apply_chat_template(self, conversation: Any, *, tokenize: bool = True, **arguments: Any) -> Any:
        if tokenize or not isinstance(self.chat_template, str) or arguments.keys() & _NOT_FOR_THE_TEMPLATE:
            return self.in_transformers.apply_chat_template(conversation, tokenize=tokenize, **arguments)
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **self.special_tokens_map}
        return _compiled(self.chat_template).render(messages=conversation, **defaults | arguments)


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(jinja2.utils.Namespace):
    """A template is a stranger's code, so it may not plant the special methods that Python and Jinja look for."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A template may not set {name}.")
        super().__setitem__(name, value)


@functools.lru_cache(16)
def _compiled(template: str) -> jinja2.Template:
    """The environment is that of transformers' utils/chat_template_utils.py."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {
        "raise_exception": refuse,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "namespace": _Namespace,
    }
    return environment.from_string(template)
