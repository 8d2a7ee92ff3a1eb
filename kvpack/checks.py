"""Checks of arguments that many packages take."""

from typing import Any

from kvpack.errors import KvpackError, OptionError

MAX_QUESTION_CHARACTERS = 200_000


def given(**options: Any) -> dict[str, Any]:
    """The options whose value is not None."""
    return {name: value for name, value in options.items() if value is not None}


def check_count(count: object, name: str, unit: str, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or not least <= count < 2**63:
        raise OptionError(f"{name} is a number of {unit}, {least} or more; got {count!r}.")


def check_seed(seed: int) -> None:
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise OptionError(f"seed must be a whole number from 0 to 2**63 - 1; got {seed!r}.")


def check_text(text: object, what: str, error: type[KvpackError] = OptionError) -> None:
    if not isinstance(text, str):
        raise error(f"{what} must be a string; got {type(text).__name__}.")
    if not text.strip():
        raise error(f"{what} is empty. Give some text.")
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise error(f"{what} is not valid Unicode at character {cause.start}. Give it as UTF-8.") from cause


class TooLongError(OptionError):
    """A question or a conversation is past its limit."""


def check_question(text: str, what: str = "The question", most: int = MAX_QUESTION_CHARACTERS) -> None:
    """Searching and tokenizing take time in step with a text's length, so this comes before both."""
    if isinstance(text, str) and len(text) > most:
        raise TooLongError(
            f"{what} has {len(text):,} characters, and the limit is {most:,}. Shorten it. To ask about a long text, "
            "build a pack of it."
        )
    check_text(text, what)
