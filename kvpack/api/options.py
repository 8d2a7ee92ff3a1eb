"""Defaults and checks that need no torch, so that a mistake is reported at once."""

import hashlib
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from kvpack.building.effort import EFFORTS
from kvpack.building.limits import FEWEST_PART_TOKENS
from kvpack.errors import DocumentError, KvpackError, ModelError, OptionError
from kvpack.format.document import Document, check_length
from kvpack.format.header import ModelIdentity, Settings
from kvpack.format.limits import MAX_DEPTH, MAX_FIELDS_BYTES, MAX_HEADING_LEVEL, RESERVED_TEMPLATE_ARGS, is_too_deep
from kvpack.library.questions import Question

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_RATIO = 0.2
DEFAULT_MAX_NEW_TOKENS = 256
DEFAULT_MAX_LIVE_TOKENS = 2048
MAX_EXPECTED = 1000
MAX_TOP_K = 1000


@dataclass(frozen=True)
class Recipe:
    """All that the user chose for a pack, checked."""

    settings: Settings
    questions: Sequence[str] = ()
    keep_text: bool = True


def default_model() -> str:
    return os.environ.get("KVPACK_MODEL") or DEFAULT_MODEL


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def make_recipe(*, keep_text: bool = True, **options: Any) -> Recipe:
    return Recipe(make_settings(**options), expected_questions(options.get("questions")), keep_text)


def has_moved(name: str | None) -> bool:
    """Whether a model's or an adapter's name is a folder that is no longer there."""
    return name is not None and Path(name).is_absolute() and not os.path.isdir(name)


def check_not_moved(model: ModelIdentity) -> None:
    if has_moved(model.name):
        raise ModelError(
            f"The model was in {model.name}, and there is no such folder now. Name its new place with -m. Given once "
            "to kvpack build, that is stored in the packs, and nothing is fitted again."
        )


def make_settings(
    *,
    ratio: float | None = None,
    max_size: int | None = None,
    min_fidelity: float | None = None,
    effort: str = "standard",
    portable: bool = False,
    questions: Sequence[str | Question] | None = None,
    keep_recent: int = 0,
    part_tokens: int | None = None,
    bits: int = 16,
    seed: int = 0,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> Settings:
    """With max_size or min_fidelity the ratio starts at 1, for the build to lower."""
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
    if not isinstance(bits, int) or bits not in (4, 8, 16, 32):
        raise OptionError(f"bits must be 4, 8, 16 or 32; got {bits!r}.")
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
        bits=cast(Literal[4, 8, 16, 32], bits),
        seed=seed,
        system=system,
        template_args=as_json(template_args, "template_args"),
        effort=cast(Literal["fast", "standard", "best"], effort),
        portable=bool(portable),
        keep_recent=keep_recent,
        part_tokens=part_tokens,
        questions_sha256=questions_digest(questions),
        max_size=None if max_size is None else int(max_size),
        min_fidelity=None if min_fidelity is None else float(min_fidelity),
    )


def check_questions(questions: Sequence[str | Question] | None) -> list[Question] | None:
    if questions is None:
        return None
    if isinstance(questions, str) or not isinstance(questions, Sequence) or not questions:
        raise OptionError("questions must be a list of one or more, or be left out.")
    entries = [entry if isinstance(entry, Question) else Question(entry) for entry in questions]
    for entry in entries:
        check_text(entry.question, "A question")
    return entries


def expected_questions(questions: Sequence[str | Question] | None) -> list[str]:
    """All that a build takes from them: not their order, their repeats or their gold answers."""
    return sorted({entry.question for entry in check_questions(questions) or ()})


def questions_digest(questions: Sequence[str | Question] | None) -> str | None:
    return None if questions is None else hashlib.sha256(msgspec.json.encode(expected_questions(questions))).hexdigest()


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def make_sweep_settings(ratios: Sequence[float], **settings: Any) -> list[Settings]:
    """One for each distinct ratio, the largest first."""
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


def check_count(count: object, name: str, unit: str, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or not least <= count < 2**63:
        raise OptionError(f"{name} is a number of {unit}, {least} or more; got {count!r}.")


def check_top_k(top_k: int) -> None:
    if isinstance(top_k, bool) or not isinstance(top_k, int) or not 1 <= top_k <= MAX_TOP_K:
        raise OptionError(f"top_k is a number of parts, from 1 to {MAX_TOP_K:,}; got {top_k!r}.")


def check_seed(seed: int) -> None:
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise OptionError(f"seed must be a whole number from 0 to 2**63 - 1; got {seed!r}.")


def check_sampling(max_new_tokens: int, temperature: float, top_p: float, seed: int | None) -> None:
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise OptionError(f"max_new_tokens must be at least 1; got {max_new_tokens!r}.")
    if not 0 <= temperature < math.inf:
        raise OptionError(f"temperature must be 0 (the likeliest token) or more; got {temperature!r}.")
    if not 0 <= top_p <= 1:
        raise OptionError(f"top_p is the share of probability to draw from, 0 to 1; got {top_p!r}.")
    if seed is not None:
        check_seed(seed)


def check_text(text: object, what: str, error: type[KvpackError] = OptionError) -> None:
    if not isinstance(text, str):
        raise error(f"{what} must be a string; got {type(text).__name__}.")
    if not text.strip():
        raise error(f"{what} is empty. Give some text.")
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise error(f"{what} is not valid Unicode at character {cause.start}. Give it as UTF-8.") from cause
