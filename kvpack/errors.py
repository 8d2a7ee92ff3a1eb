"""Everything a user can cause. Each message names the value at fault and the remedy."""

import errno
from collections.abc import Iterable

OUT_OF_MEMORY = (
    "Memory ran out. Close other programs, choose a smaller model or --dtype bfloat16, or give it less at once: "
    "--part-tokens 1024 for a build, fewer questions, or a smaller file."
)
# How torch, the loader of its libraries and Python's threads say so.
_NO_MEMORY = ("out of memory", "t allocate memory", "bad_alloc", "failed to map segment", "can't start new thread")


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None or isinstance(error, KvpackError):
        return False
    is_plain = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return is_plain or any(words in str(error).lower() for words in _NO_MEMORY) or is_out_of_memory(error.__cause__)


def as_failure(error: BaseException) -> "KvpackError | None":
    """The error to report, if this one fails only one document. Any other, such as Ctrl-C, ends the work."""
    if isinstance(error, KvpackError):
        return error
    return ModelError(OUT_OF_MEMORY) if isinstance(error, Exception) and is_out_of_memory(error) else None


def cause_of(error: BaseException) -> str:
    """For a message: the first line of another library's error, without its full stop."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


class KvpackError(Exception):
    """The base of all of kvpack's errors."""


class OptionError(KvpackError):
    """An argument is out of range or contradicts another."""


class DocumentError(KvpackError):
    """A document or a question file cannot be read, or does not fit the model."""


class PackError(KvpackError):
    """A file is not a whole, readable pack, or a pack cannot be written."""


class ModelError(KvpackError):
    """A model cannot be loaded, or kvpack cannot run it correctly."""


class ModelMismatchError(ModelError):
    """A pack was given other weights or another tokenizer than it was built with."""


class RemoteError(ModelError):
    """The server that runs the model cannot be reached, or has refused or failed."""


class NoMatchError(KvpackError):
    """No part has any word of the question, so there is none to prepare."""


class GenerationError(KvpackError):
    """A call to the model would have given a wrong answer from the pack."""


class ExportError(KvpackError):
    """Another engine cannot hold a pack correctly, or did not answer from it."""


def some_of(names: Iterable[object], most: int = 5) -> str:
    """For a message: the first few names, and how many more there are."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"
