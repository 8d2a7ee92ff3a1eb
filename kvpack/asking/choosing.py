"""Retrieving, the first step of asking: which parts a question reads. This needs no torch."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kvpack.asking.options import Options
from kvpack.asking.part_cache import PartCache
from kvpack.documents.passages import Source
from kvpack.format.header import ModelIdentity

if TYPE_CHECKING:
    from kvpack.asking.parts import Part

# Unless told how many, read up to this many parts, of those that score at least this share of the best.
USUAL_PARTS = 3
CLOSE_SCORE = 0.85


class Choice(NamedTuple):
    """A part to read for one question."""

    key: Hashable
    """The name under which the part source can open the part."""
    source: Source


class PartSource(Protocol):
    """The parts that questions can read: those of some packs, or of a folder."""

    @property
    def num_parts(self) -> int: ...

    @property
    def cache(self) -> PartCache: ...

    def model(self) -> ModelIdentity:
        """The model that the first pack was built with."""

    def search(self, query: str, count: int) -> list[Choice]: ...

    def choose(self, query: str, options: Options) -> list[Choice]:
        """The parts to read, the best first."""

    def open(self, choice: Choice) -> "Part": ...


class Documents(Protocol):
    """A pack, a composition or a library."""

    @property
    def part_source(self) -> PartSource: ...


def closest(found: list[Choice], options: Options) -> list[Choice]:
    if options.top_k is not None:
        return found[: options.top_k]
    least = CLOSE_SCORE * (found[0].source.score or 0) if found else 0
    return [each for each in found[:USUAL_PARTS] if (each.source.score or 0) >= least]
