"""Read text from a file or from standard input."""

import sys
from pathlib import Path

from kvpack.errors import DocumentError
from kvpack.format.container import StrPath

STDIN = "-"
MAX_CHARACTERS = 2_000_000


def display_name(path: StrPath) -> str:
    return "standard input" if path == STDIN else str(path)


def read_text(path: StrPath) -> str:
    """UTF-8, with or without a BOM. Every kind of line end becomes a line feed."""
    name, is_stdin = display_name(path), path == STDIN
    try:
        with open(sys.stdin.fileno() if is_stdin else Path(path), encoding="utf-8-sig", closefd=not is_stdin) as file:
            text = file.read(MAX_CHARACTERS + 1)
    except IsADirectoryError as error:
        raise DocumentError(f"{name} is a folder. Name one text file.") from error
    except OSError as error:
        raise DocumentError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise _not_text(name) from error
    if "\0" in text or text.startswith("%PDF-"):
        raise _not_text(name)
    if len(text) > MAX_CHARACTERS:
        raise DocumentError(f"{name} has more than {MAX_CHARACTERS:,} characters. Split it into smaller files.")
    if not text.strip():
        raise DocumentError(f"{name} is empty. Give a file with some text in it.")
    return text


def _not_text(name: str) -> DocumentError:
    return DocumentError(
        f"{name} is not UTF-8 text: it is binary (such as PDF or Word), or in another encoding. Save it as UTF-8 text."
    )
