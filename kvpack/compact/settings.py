"""What a user can choose for a build, and how much work each effort stands for.

This imports neither torch nor NumPy, so a mistake in the options is reported at once.
"""

import hashlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import msgspec

from kvpack.checks import check_count, check_question, check_seed, check_text, given
from kvpack.documents.questions import Question
from kvpack.engines.models import Architecture
from kvpack.errors import DocumentError, OptionError
from kvpack.format.document import Document, check_length
from kvpack.format.header import (
    MAX_DEPTH,
    MAX_FIELDS_BYTES,
    MAX_HEADING_LEVEL,
    RESERVED_TEMPLATE_ARGS,
    Settings,
    is_too_deep,
)

DEFAULT_RATIO = 0.2
MAX_EXPECTED = 1000
FEWEST_PART_TOKENS, DEFAULT_PART_TOKENS, MAX_PART_TOKENS = 64, 1024, 32_768
SPARE_POSITIONS = 384  # Positions that a part leaves free for a question and its answer.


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


def make_settings(**options: Unpack[BuildOptions]) -> Settings:
    """Check the options, and fill in the defaults."""
    if others := options.keys() - BuildOptions.__annotations__.keys():
        raise TypeError(f"A build got an unexpected keyword argument {min(others)!r}")
    defaults = {"effort": "standard", "bits": default_bits(options.get("ratio")), "seed": 0, "keep_recent": 0}
    chosen: dict[str, Any] = dict.fromkeys(BuildOptions.__annotations__) | defaults | given(**options)
    size = _checked_size(chosen["ratio"], chosen["max_size"], chosen["min_fidelity"])
    if not isinstance(bits := chosen["bits"], int) or bits not in (2, 3, 4, 8, 16, 32):
        raise OptionError(f"bits must be 2, 3, 4, 8, 16 or 32; got {bits!r}.")
    if not isinstance(effort := chosen["effort"], str) or effort not in EFFORTS:
        raise OptionError(f"effort must be fast, standard or best; got {effort!r}.")
    check_count(chosen["keep_recent"], "keep_recent", "tokens", 0)
    if chosen["part_tokens"] is not None:
        check_count(chosen["part_tokens"], "part_tokens", "tokens", FEWEST_PART_TOKENS)
    if (count := len(expected_questions(chosen["questions"]))) > MAX_EXPECTED:
        raise OptionError(f"A build takes up to {MAX_EXPECTED:,} questions; got {count:,}. Keep the likeliest.")
    check_seed(chosen["seed"])
    if chosen["system"] is not None:
        check_text(chosen["system"], "The system prompt")
    if reserved := RESERVED_TEMPLATE_ARGS & set(chosen["template_args"] or ()):
        raise OptionError(f"{min(reserved)} is not a variable of the chat template. Leave it out.")
    return Settings(
        **size,
        **{name: chosen[name] for name in ("bits", "effort", "keep_recent", "part_tokens", "seed", "system")},
        template_args=_as_json(chosen["template_args"], "template_args"),
        portable=bool(chosen["portable"]),
        questions_sha256=questions_digest(chosen["questions"]),
    )


def _checked_size(ratio: Any, max_size: Any, min_fidelity: Any) -> dict[str, Any]:
    """The three settings that decide a pack's size. With either goal the ratio starts at 1, and the build lowers it."""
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
    return given(
        ratio=float(ratio), max_size=max_size and int(max_size), min_fidelity=min_fidelity and float(min_fidelity)
    )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def default_bits(ratio: object) -> int:
    """Users choose ratio 1 in order to lose nothing, so it is stored more precisely."""
    return 16 if ratio == 1 else 8


def make_sweep_settings(ratios: Sequence[float], **settings: Any) -> list[Settings]:
    """The settings for each distinct ratio, the largest first."""
    by_ratio = {checked.ratio: checked for checked in (make_settings(ratio=ratio, **settings) for ratio in ratios)}
    if not by_ratio:
        raise OptionError("Give at least one ratio, such as 0.2.")
    return [by_ratio[ratio] for ratio in sorted(by_ratio, reverse=True)]


def room_for(architecture: Architecture, num_prefix: int, num_tokens: int) -> int:
    """The most tokens that a part may have. With LongRoPE the limit depends on how long the part is, num_tokens."""
    return min(MAX_PART_TOKENS, architecture.position_limit(num_prefix + num_tokens) - SPARE_POSITIONS - num_prefix)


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
    """The questions' texts. A pack does not depend on their order, their repeats or their gold answers."""
    return sorted({entry.question for entry in check_questions(questions) or ()})


def questions_digest(questions: Sequence[str | Question] | None) -> str | None:
    return None if questions is None else hashlib.sha256(msgspec.json.encode(expected_questions(questions))).hexdigest()


def _as_json(mapping: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    """The mapping as it will come back from a pack's header."""
    try:
        values = msgspec.json.decode(encoded := msgspec.json.encode(dict(mapping or {}), order="sorted"))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} must be a mapping of plain JSON values: {error}.") from error
    if len(encoded) > MAX_FIELDS_BYTES or is_too_deep(values):
        raise OptionError(f"{name} may have {MAX_FIELDS_BYTES:,} bytes of JSON, {MAX_DEPTH} levels deep. Give less.")
    return values


def as_document(text: str | Document, name: str | None = None, fields: Mapping[str, Any] | None = None) -> Document:
    """The text as a checked document. A name or fields that are given replace the document's own."""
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
        document, name=name, pages=pages, headings=headings, fields=_as_json(fields, "fields")
    )


@dataclass(frozen=True)
class Effort:
    """How much work goes into each step. probes.Probes explains the kinds of probe that are counted here."""

    passage_tokens: int
    """The fewest tokens in a passage. Each passage costs a probe, so longer passages make a build cheaper."""
    quoted_share: float
    """The share of the passages that are quoted, those with the most names and numbers first."""
    quotes_every_fact: bool
    """Whether a passage with a name or number of its own is quoted even beyond that share."""
    num_sampled: int
    num_held_back: int
    predicted_share: float
    """How many queries a predictor makes up for each head, as a share of the tokens. With 0 it is not used."""
    prior: float
    """The share of a head's typical energy that every token is given, for the questions that no probe foresaw."""
    references: int
    """The reference queries kept for each head, unless the text has more tokens than that."""
    refine_steps: int
    key_step: float = 1
    """The share of their usual step that keys take. With few probes, larger steps would overfit to them."""
    num_checks: int = 0
    distil_steps: int = 0

    def refine_steps_at(self, ratio: float) -> int:
        """The fewer the slots, the more each gains from a step, and the less a step costs."""
        return round(self.refine_steps * min(max(0.1 / ratio, 1), 5))


_FAST = Effort(
    passage_tokens=32,
    quoted_share=1 / 6,
    quotes_every_fact=False,
    num_sampled=0,
    num_held_back=8,
    predicted_share=1,
    prior=0.2,
    references=3072,
    refine_steps=24,
    key_step=0.3,
)
_STANDARD = replace(
    _FAST,
    passage_tokens=56,
    quoted_share=0.7,
    quotes_every_fact=True,
    predicted_share=1.5,
    prior=0.1,
    refine_steps=36,
    key_step=0.4,
)
# The standard effort where each slot has more to carry: at a small ratio, in a portable pack, or in a search for the
# smallest one.
_CAREFUL = Effort(
    passage_tokens=40,
    quoted_share=1,
    quotes_every_fact=True,
    num_sampled=36,
    num_held_back=24,
    predicted_share=2,
    prior=0.01,
    references=6144,
    refine_steps=80,
)
_BEST = replace(
    _CAREFUL,
    passage_tokens=24,
    num_sampled=80,
    predicted_share=0,
    references=8192,
    refine_steps=200,
    num_checks=12,
    distil_steps=24,
)
EFFORTS = {"fast": _FAST, "standard": _STANDARD, "best": _BEST}
SMALL_RATIO, TINY_RATIO = 0.08, 0.04
SHORT_TOKENS = 256
SAMPLED_TOKENS, HELD_BACK_TOKENS = 28, 14  # The longest answers to these probes.
BATCH_ANSWERED = 48
# Without a predictor, this many tokens are quoted whatever the share. Nothing else shows where they are looked up.
_QUOTED_TOKENS = {"fast": 512, "standard": 2048}
# Up to these lengths the probes cover a text, and made-up queries beside them lose more than they gain.
_PREDICTED_ABOVE = {"fast": SHORT_TOKENS, "standard": 1536}
_TOKENS_PER_HELD_BACK, _FEWEST_HELD_BACK = 128, 3


def effort_for(settings: Settings, num_tokens: int, has_predictor: bool = False) -> Effort:
    name, effort, is_tiny = settings.effort, EFFORTS[settings.effort], settings.ratio < TINY_RATIO
    if name == "best":
        return replace(effort, num_sampled=256, distil_steps=176) if is_tiny else effort
    predicts = has_predictor and num_tokens > _PREDICTED_ABOVE[name]
    # The more a pack loses, the more that varies between questions. A search for a ratio would follow this noise too.
    is_lossy = settings.ratio < SMALL_RATIO or settings.min_fidelity is not None or settings.portable
    if name == "standard" and is_lossy:
        if predicts:
            return replace(_CAREFUL, quoted_share=0.4)
        return replace(_BEST, num_sampled=64, refine_steps=80) if is_tiny else replace(_CAREFUL, predicted_share=0)
    count = min(max(num_tokens // _TOKENS_PER_HELD_BACK, _FEWEST_HELD_BACK), effort.num_held_back)
    effort = replace(effort, num_held_back=_CAREFUL.num_held_back if is_lossy else count)
    if predicts:
        return replace(effort, quoted_share=0)
    if num_tokens <= SHORT_TOKENS:  # One probe quotes all of it.
        return replace(effort, passage_tokens=SHORT_TOKENS, quoted_share=1, predicted_share=0, prior=0.01)
    share = min(max(effort.quoted_share, _QUOTED_TOKENS[name] / num_tokens), 1)
    return replace(effort, quoted_share=share, predicted_share=0)
