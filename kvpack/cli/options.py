"""The options that several verbs share, each declared once."""

import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from fractions import Fraction
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from kvpack.ask.options import DEFAULT_MAX_NEW_TOKENS, Options
from kvpack.checks import given
from kvpack.errors import OptionError
from kvpack.format.files import SUFFIX
from kvpack.readers.reading import is_pack

Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="NAME",
        help="A hub name, a folder, a GGUF file, an Ollama name or owner/repo:Q4_K_M. "
        "The default is the packs' own model, then $KVPACK_MODEL, then the SmolLM2 that suits this machine.",
    ),
]
Engine = Annotated[
    str,
    Option(metavar="NAME", help="native, transformers, llama.cpp, mlx or vllm. Default: native on a CPU."),
]
Revision = Annotated[str | None, Option(metavar="REF", help="The model's branch, tag or commit on the hub.")]
Dtype = Annotated[str, Option(metavar="NAME", help="auto, float32, bfloat16 or float16.")]
Quantize = Annotated[
    str | None,
    Option(metavar="BITS", help="8 or 4: quantise the weights on loading. none: do not. Default: as for the pack."),
]
Effort = Annotated[
    str | None, Option(metavar="NAME", help="fast, standard (the default) or best. More takes longer and loses less.")
]
Where = Annotated[
    list[str] | None,
    Option(metavar="FIELD=VALUE", help="Only documents with this field, or path=PATTERN. Repeatable."),
]
Retriever = Annotated[
    str | None, Option(metavar="NAME", help="hybrid (words and meaning, the default), or words, which loads no model.")
]
Output = Annotated[
    str | None,
    Option("--output", "-o", metavar="DIR", help="Where a folder of documents keeps its packs. Default: the cache."),
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text files, such as cp1252. Default: detected.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


@dataclass
class Flags:
    """A group of options that go to the library together. Each field is named after the library's keyword."""

    @property
    def keywords(self) -> dict[str, Any]:
        """An option that is None is left out, so that the library's default holds."""
        return given(**vars(self))


@dataclass
class LoadFlags(Flags):
    revision: Revision = None
    adapter: Annotated[
        str | None, Option(metavar="NAME", help="A LoRA adapter: a hub name or a folder. Needs peft.")
    ] = None
    device: Annotated[
        str,
        Option(metavar="NAME", help="auto, cpu, cuda, cuda:N, mps, or spread to share the layers over all devices."),
    ] = "auto"
    dtype: Dtype = "auto"
    quantize: Quantize = None


@dataclass
class FitFlags(Flags):
    """The settings of a build that hold at any ratio."""

    effort: Effort = None
    portable: Annotated[
        bool | None,
        Option("--portable/--no-portable", help="Fit for export to llama.cpp. It costs fidelity, so keep more."),
    ] = None
    keep_recent: Annotated[
        int | None, Option(metavar="N", help="Keep the document's last N tokens exact, within the budget.")
    ] = None
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt. It becomes part of the pack.")] = None
    template_args: Annotated[
        list[str] | None,
        Option(
            "--template-arg",
            metavar="NAME=VALUE",
            help="A variable for the chat template, such as enable_thinking=true. Repeatable.",
        ),
    ] = None
    bits: Annotated[
        int | None,
        Option(metavar="N", help="Bits a number: 2, 3, 4, 8 (the default), 16 or 32. Under 8 saves only disk."),
    ] = None
    seed: Annotated[int | None, Option(metavar="N", help="Seeds the probes. The same seed gives the same pack.")] = None

    @property
    def keywords(self) -> dict[str, Any]:
        return given(**vars(self) | {"template_args": parse_template_args(self.template_args)})


@dataclass
class AskFlags(Flags):
    top_k: Annotated[
        int | None, Option(metavar="N", help="Read the N best parts. Default: up to 3, of those close to the best.")
    ] = None
    all_parts: Annotated[bool, Option("--all", help="Answer from each part, and combine the answers.")] = False
    quote: Annotated[bool, Option("--quote", help="Put the best passages, exact, beside the question.")] = False
    exact: Annotated[bool, Option("--exact", help="Read the stored text in place of the slots. Slower.")] = False
    focus: Annotated[
        bool, Option("--focus/--no-focus", help="Give the sentences that match the question more attention.")
    ] = True
    where: Where = None
    retriever: Retriever = None
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = DEFAULT_MAX_NEW_TOKENS
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token; more is more random.")] = 0.0
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None
    stop_loops: Annotated[
        bool, Option("--stop-loops/--no-stop-loops", help="End an answer that keeps repeating itself.")
    ] = True
    split_reasoning: Annotated[
        bool,
        Option("--split-reasoning/--no-split-reasoning", help="Keep a thinking model's reasoning out of the answer."),
    ] = True

    def __post_init__(self) -> None:
        Options(**self.keywords)  # This reports a mistake before a folder is indexed or the model is loaded.

    @property
    def keywords(self) -> dict[str, Any]:
        return given(**vars(self) | {"where": parse_where(self.where)})

    def only(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in names}


def as_command(verb: Callable[..., None]) -> Callable[..., None]:
    """The verb as typer needs it: each parameter that is a group of Flags is replaced by the group's options."""
    groups, parameters = {}, list[Parameter]()
    for name, parameter in signature(verb).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            parameters += signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(verb)
    def command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        verb(**values)

    command.__signature__ = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def split_question(arguments: list[str], example: str) -> tuple[list[str], str]:
    """The paths, and the question that follows them."""
    *paths, question = arguments
    # The words of a question without quotes would be taken for packs, and a last pack for the question.
    if not paths or is_pack(question) or any(not os.path.exists(path) and SUFFIX not in path for path in paths[1:]):
        raise OptionError(f"Give packs or folders, then one question in quotes: {example}")
    return paths, question


def parse_ratio(text: str) -> Any:
    """Text that is no number, such as 20%, is passed on, for the library to refuse with the same advice as 20."""
    try:
        return float(text)
    except ValueError:
        return text


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([KMG])(I?))?B?", text.upper())
    if match is None:
        raise OptionError(f"A size is a number with a unit, such as 20MB, 512KiB or 1.5GB; got {text!r}.")
    number, unit, is_binary = match.groups()
    return int(Fraction(number) * (1024 if is_binary else 1000) ** " KMG".index(unit or " "))


def parse_where(texts: list[str] | None) -> dict[str, list[str]] | None:
    """A field that is given twice may have either value."""
    where: dict[str, list[str]] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise OptionError(f"--where takes FIELD=VALUE, such as team=hr or path=policies/; got {text!r}.")
        where.setdefault(name, []).append(value)
    return where or None


def parse_template_args(texts: list[str] | None) -> dict[str, Any] | None:
    arguments = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            raise OptionError(f"--template-arg takes NAME=VALUE, such as enable_thinking=true; got {text!r}.")
        try:
            # Python's False would otherwise be a string, and so true.
            arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            arguments[name] = value
    return arguments or None
