"""How the library reports on long work. It never prints."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the work done in it and its total. A total of 0 means that the length is unknown."""


PARTS_STAGE = "Building the parts"


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""
