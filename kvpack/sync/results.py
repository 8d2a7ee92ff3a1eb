"""What became of each document and pack of a build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kvpack.format.container import stamp_of
from kvpack.format.header import Header

Status = Literal["built", "reused", "unchanged", "failed", "ignored", "orphaned", "pruned", "planned"]


@dataclass(frozen=True)
class FileResult:
    name: str
    path: Path | None
    """The pack's file."""
    status: Status
    """A dry run has "planned" for "built", with bytes and seconds estimated, and reuses and prunes nothing.

    The seconds are 0 where the weights are not on this machine, or do not fit.
    """
    tokens: int = 0
    parts: int = 0
    bytes: int = 0
    seconds: float = 0.0
    fidelity: float | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()
    memory: int = 0
    """In a dry run, the fewest bytes of memory that the build needs, the weights included."""
    kept_parts: int = 0
    """How many of its parts needed no fit, after an edit or a build that was cut off."""


def result_of(name: str, path: Path, status: Status, header: Header, **more: Any) -> FileResult:
    size = 0 if (stamp := stamp_of(path)) is None else stamp[2]
    return FileResult(name, path, status, header.num_tokens, len(header.parts), size, fidelity=header.fidelity, **more)
