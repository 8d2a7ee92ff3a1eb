"""The settings of a build. Checking them needs no torch, so a mistake is reported at once."""

import hashlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack, cast

import msgspec

from kvpack.checks import check_count, check_question, check_seed, check_text, given
from kvpack.compact.effort import EFFORTS
from kvpack.compact.limits import FEWEST_PART_TOKENS
from kvpack.documents.questions import Question
from kvpack.errors import DocumentError, OptionError
from kvpack.format.document import Document, check_length
from kvpack.format.header import Settings
from kvpack.format.limits import MAX_DEPTH, MAX_FIELDS_BYTES, MAX_HEADING_LEVEL, RESERVED_TEMPLATE_ARGS, is_too_deep

DEFAULT_RATIO = 0.2
MAX_EXPECTED = 1000


class BuildOptions(TypedDict, total=False):
    """What a user can choose for a pack. docs/cli.md explains each. None stands for the default."""

    ratio: float | None
    max_size: int | None
    min_fidelity: float | None
    effort: str | None
    portable: bool | None
    questions: Sequence[str | Question] | None
    keep_recent: int | None
    part_tokens: int | None
    bits: int | None
    seed: int | None
    system: str | None
    template_args: Mapping[str, Any] | None
    keep_text: bool | None


@dataclass(frozen=True)
class Recipe:
    """The options of a build, after they have been checked."""

    settings: Settings
    questions: Sequence[str] = ()
    keep_text: bool = True


def make_recipe(**options: Unpack[BuildOptions]) -> Recipe:
    keep_text = options.get("keep_text")
    return Recipe(
        make_settings(**options), expected_questions(options.get("questions")), keep_text is None or bool(keep_text)
    )


def make_settings(**options: Unpack[BuildOptions]) -> Settings:
    """With max_size or min_fidelity the ratio starts at 1, for the build to lower."""
    if others := options.keys() - BuildOptions.__annotations__.keys():
        raise TypeError(f"A build got an unexpected keyword argument {min(others)!r}")
    chosen = given(**options)
    ratio, max_size, min_fidelity = (chosen.get(name) for name in ("ratio", "max_size", "min_fidelity"))
    effort, bits, seed = (
        chosen.get("effort", "standard"),
        chosen.get("bits", default_bits(ratio)),
        chosen.get("seed", 0),
    )
    keep_recent, part_tokens = chosen.get("keep_recent", 0), chosen.get("part_tokens")
    questions, system, template_args = (chosen.get(name) for name in ("questions", "system", "template_args"))
    has_goal = max_size is not None or min_fidelity is not None
    if ratio is None:
        ratio = 1 if has_goal else DEFAULT_RATIO
    elif has_goal:
        raise OptionError("A size or a fidelity chooses the ratio for you. Leave out one or the other.")
    if not _is_number(ratio) or not 0 < ratio <= 1:
        shown = f"{ratio:g}" if isinstance(ratio, float) else repr(ratio)
        raise OptionError(
            f"ratio is the share kept, above 0 and at most 1; got {shown}. To keep 20% (5 times smaller), use 0.2."
        )
    if max_size is not None and not (_is_number(max_size) and 0 < max_size < 2**63):
        raise OptionError(f"max_size is a number of bytes, above 0; got {max_size!r}.")
    if min_fidelity is not None and not (_is_number(min_fidelity) and 0 < min_fidelity < 1):
        raise OptionError(f"min_fidelity is above 0 and below 1; got {min_fidelity!r}. For 98%, use 0.98.")
    if not isinstance(bits, int) or bits not in (2, 3, 4, 8, 16, 32):
        raise OptionError(f"bits must be 2, 3, 4, 8, 16 or 32; got {bits!r}.")
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise OptionError(f"effort must be fast, standard or best; got {effort!r}.")
    check_count(keep_recent, "keep_recent", "tokens", 0)
    if part_tokens is not None:
        check_count(part_tokens, "part_tokens", "tokens", FEWEST_PART_TOKENS)
    if len(expected := expected_questions(questions)) > MAX_EXPECTED:
        raise OptionError(f"A build takes up to {MAX_EXPECTED:,} questions; got {len(expected):,}. Keep the likeliest.")
    check_seed(seed)
    if system is not None:
        check_text(system, "The system prompt")
    if reserved := RESERVED_TEMPLATE_ARGS & set(template_args or ()):
        raise OptionError(f"{min(reserved)} is not a variable of the chat template. Leave it out.")
    return Settings(
        ratio=float(ratio),
        bits=cast(Literal[2, 3, 4, 8, 16, 32], bits),
        seed=seed,
        system=system,
        template_args=as_json(template_args, "template_args"),
        effort=cast(Literal["fast", "standard", "best"], effort),
        portable=bool(chosen.get("portable")),
        keep_recent=keep_recent,
        part_tokens=part_tokens,
        questions_sha256=questions_digest(questions),
        max_size=None if max_size is None else int(max_size),
        min_fidelity=None if min_fidelity is None else float(min_fidelity),
    )


def default_bits(ratio: object) -> int:
    """Users choose ratio 1 in order to lose nothing."""
    return 16 if ratio == 1 else 8


def check_questions(questions: Sequence[str | Question] | None) -> list[Question] | None:
    if questions is None:
        return None
    if isinstance(questions, str) or not isinstance(questions, Sequence) or not questions:
        raise OptionError("questions must be a list of one or more, or be left out.")
    entries = [entry if isinstance(entry, Question) else Question(entry) for entry in questions]
    for entry in entries:
        check_question(entry.question, "A question")
    return entries


def expected_questions(questions: Sequence[str | Question] | None) -> list[str]:
    """All that a build takes from them: not their order, their repeats or their gold answers."""
    return sorted({entry.question for entry in check_questions(questions) or ()})


def questions_digest(questions: Sequence[str | Question] | None) -> str | None:
    return None if questions is None else hashlib.sha256(msgspec.json.encode(expected_questions(questions))).hexdigest()


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def make_sweep_settings(ratios: Sequence[float], **settings: Any) -> list[Settings]:
    """The settings for each distinct ratio, the largest first."""
    by_ratio = {checked.ratio: checked for checked in (make_settings(ratio=ratio, **settings) for ratio in ratios)}
    if not by_ratio:
        raise OptionError("Give at least one ratio, such as 0.2.")
    return [by_ratio[ratio] for ratio in sorted(by_ratio, reverse=True)]


def as_json(mapping: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    """The mapping as it will come back from a pack's header."""
    try:
        values = msgspec.json.decode(encoded := msgspec.json.encode(dict(mapping or {}), order="sorted"))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} must be a mapping of plain JSON values: {error}.") from error
    if len(encoded) > MAX_FIELDS_BYTES or is_too_deep(values):
        raise OptionError(f"{name} may have {MAX_FIELDS_BYTES:,} bytes of JSON, {MAX_DEPTH} levels deep. Give less.")
    return values


def as_document(text: str | Document, name: str | None = None, fields: Mapping[str, Any] | None = None) -> Document:
    """Checked. A name or fields that are given replace the document's own."""
    document = text if isinstance(text, Document) else Document(text)
    check_text(document.text, "The document", DocumentError)
    check_length(len(document.text), "The document")
    name, fields = document.name if name is None else name, document.fields if fields is None else fields
    if name is not None:
        check_text(name, "The name")
    for starts in (document.pages, [heading.start for heading in document.headings]):
        if list(starts) != sorted(starts) or not all(0 <= start <= len(document.text) for start in starts):
            raise OptionError("A document's pages and headings start at characters of its text, in ascending order.")
    if not all(0 <= heading.level <= MAX_HEADING_LEVEL for heading in document.headings):
        raise OptionError(f"A heading's level is at most {MAX_HEADING_LEVEL}, with 1 for the outermost.")
    pages, headings = tuple(document.pages), tuple(document.headings)
    return msgspec.structs.replace(
        document, name=name, pages=pages, headings=headings, fields=as_json(fields, "fields")
    )
