"""Defaults and checks that need no torch, so that a mistake is reported at once."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from kvpack.errors import KvpackError, OptionError
from kvpack.format.header import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_RATIO = 0.2
DEFAULT_MAX_NEW_TOKENS = 256

# Arguments of apply_chat_template itself, which would not reach the template.
_RESERVED_TEMPLATE_ARGS = {
    *("conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message", "chat_template"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def default_model() -> str:
    return os.environ.get("KVPACK_MODEL") or DEFAULT_MODEL


def make_settings(
    *,
    ratio: float = DEFAULT_RATIO,
    bits: int = 16,
    seed: int = 0,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> Settings:
    if isinstance(ratio, bool) or not isinstance(ratio, int | float) or not 0 < ratio <= 1:
        shown = f"{ratio:g}" if isinstance(ratio, float) else repr(ratio)
        raise OptionError(
            f"ratio is the share kept, above 0 and at most 1; got {shown}. To keep 20% (5 times smaller), use 0.2."
        )
    if bits not in (16, 32):
        raise OptionError(f"bits must be 16 or 32; got {bits!r}.")
    check_seed(seed)
    if system is not None:
        check_text(system, "The system prompt")
    if reserved := _RESERVED_TEMPLATE_ARGS & set(template_args or ()):
        raise OptionError(f"{min(reserved)} is not a variable of the chat template. Leave it out.")
    arguments = as_json(template_args, "template_args")
    return Settings(
        ratio=float(ratio), bits=32 if bits == 32 else 16, seed=seed, system=system, template_args=arguments
    )


def make_sweep_settings(ratios: Sequence[float], **settings: Any) -> list[Settings]:
    """One for each distinct ratio, the largest first."""
    by_ratio = {checked.ratio: checked for checked in (make_settings(ratio=ratio, **settings) for ratio in ratios)}
    if not by_ratio:
        raise OptionError("Give at least one ratio, such as 0.2.")
    return [by_ratio[ratio] for ratio in sorted(by_ratio, reverse=True)]


def as_json(mapping: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    """The mapping as it will come back from a pack's header."""
    try:
        return msgspec.json.decode(msgspec.json.encode(dict(mapping or {}), order="sorted"))
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} must be a mapping of plain JSON values: {error}.") from error


def check_seed(seed: int) -> None:
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise OptionError(f"seed must be a whole number from 0 to 2**63 - 1; got {seed!r}.")


def check_sampling(max_new_tokens: int, temperature: float, seed: int | None) -> None:
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise OptionError(f"max_new_tokens must be at least 1; got {max_new_tokens!r}.")
    if not 0 <= temperature < math.inf:
        raise OptionError(f"temperature must be 0 (the likeliest token) or more; got {temperature!r}.")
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
