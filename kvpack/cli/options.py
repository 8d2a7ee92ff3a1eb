"""Options that mean the same in every verb."""

import json
import os
import re
from fractions import Fraction
from typing import Annotated, Any

from typer import Option

from kvpack.errors import OptionError
from kvpack.format.container import SUFFIX
from kvpack.readers.reading import is_pack

Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="NAME",
        help="A hub name or a folder. For a document the default is $KVPACK_MODEL, else "
        "HuggingFaceTB/SmolLM2-360M-Instruct; for a pack, its own model.",
    ),
]
Revision = Annotated[str | None, Option(metavar="REF", help="The model's branch, tag or commit on the hub.")]
Adapter = Annotated[str | None, Option(metavar="NAME", help="A LoRA adapter: a hub name or a folder. Needs peft.")]
Device = Annotated[
    str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N, mps, or spread to share the layers over all devices.")
]
Dtype = Annotated[str, Option(metavar="NAME", help="auto, float32, bfloat16 or float16.")]
Quantize = Annotated[
    str | None,
    Option(metavar="BITS", help="8 or 4: quantise the weights on loading. none: do not. Default: as for the pack."),
]
StopLoops = Annotated[bool, Option("--stop-loops/--no-stop-loops", help="End an answer that keeps repeating itself.")]
SplitReasoning = Annotated[
    bool, Option("--split-reasoning/--no-split-reasoning", help="Keep a thinking model's reasoning out of the answer.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt. It becomes part of the pack.")]
TemplateArgs = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="A variable for the chat template, such as enable_thinking=true. Repeatable."),
]
Bits = Annotated[
    int | None, Option(metavar="N", help="Bits a number: 2, 3, 4, 8 (the default), 16 or 32. Under 8 saves only disk.")
]
Effort = Annotated[
    str | None, Option(metavar="NAME", help="fast, standard (the default) or best. More takes longer and loses less.")
]
Portable = Annotated[
    bool | None,
    Option("--portable/--no-portable", help="Fit for export to llama.cpp. It costs fidelity, so keep more."),
]
KeepRecent = Annotated[
    int | None, Option(metavar="N", help="Keep the document's last N tokens exact, within the budget.")
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text files, such as cp1252. Default: detected.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds the probes. The same seed gives the same pack.")]
Engine = Annotated[
    str,
    Option(
        metavar="NAME", help="transformers, llama.cpp or mlx. Default: llama.cpp for -m FILE.gguf, else transformers."
    ),
]
MaxNewTokens = Annotated[int, Option(metavar="N", help="The longest answer.")]
Temperature = Annotated[float, Option(metavar="T", help="0 takes the likeliest token; more is more random.")]
SamplingSeed = Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")]
AllParts = Annotated[bool, Option("--all", help="Answer from each part, and combine the answers.")]
Quote = Annotated[bool, Option("--quote", help="Put the best passages, exact, beside the question.")]
Exact = Annotated[bool, Option("--exact", help="Read the stored text in place of the slots. Slower.")]
TopK = Annotated[
    int | None, Option(metavar="N", help="Read the N best parts. Default: up to 3, of those close to the best.")
]
Focus = Annotated[bool, Option("--focus/--no-focus", help="Give the sentences that match the question more attention.")]
Where = Annotated[
    list[str] | None,
    Option(metavar="FIELD=VALUE", help="Only documents with this field, or path=PATTERN. Repeatable."),
]
Retriever = Annotated[
    str | None, Option(metavar="NAME", help="hybrid (words and meaning, the default), or words, which loads no model.")
]


def parse_where(texts: list[str] | None) -> dict[str, list[str]] | None:
    """A field that is given twice may have either value."""
    where: dict[str, list[str]] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise OptionError(f"--where takes FIELD=VALUE, such as team=hr or path=policies/; got {text!r}.")
        where.setdefault(name, []).append(value)
    return where or None


def split_question(arguments: list[str], example: str) -> tuple[list[str], str]:
    """The paths, and the question that follows them."""
    *paths, question = arguments
    # The words of a question without quotes would be taken for packs, and a last pack for the question.
    if not paths or is_pack(question) or any(not os.path.exists(path) and SUFFIX not in path for path in paths[1:]):
        raise OptionError(f"Give packs or folders, then one question in quotes: {example}")
    return paths, question


def parse_ratio(text: str) -> Any:
    """What is not a number, such as 20%, goes on as it is, to be refused with the same advice as 20."""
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
