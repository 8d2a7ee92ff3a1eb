"""What retrieving works with: a source of parts, and the parts that are chosen from it. This needs no torch."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from kvpack.ask.answers import NO_MATCH, Answer
from kvpack.ask.part_cache import PartCache
from kvpack.documents.passages import Passage, Source
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress
from kvpack.search.filters import Listed

if TYPE_CHECKING:
    from kvpack.ask.parts import Part


class Choice(NamedTuple):
    """A part to read for one question."""

    key: Hashable
    """The name under which the part source can open the part."""
    document: Hashable
    """The key of its document."""
    source: Source
    relevance: float = math.inf
    """How well it answers the question, as a search's Found has it."""
    passages: tuple[tuple[float, Passage], ...] = ()
    """Its passages that the search found, with their scores, the best first."""
    weight: float = 1.0
    """How much it counts beside the other parts that are read."""
    queries: tuple[str, ...] = ()
    """The questions that it was chosen for, on whose sentences the model can focus."""


class Route(NamedTuple):
    """The parts that a question reads, the best first. It has none if the documents do not hold the answer."""

    choices: list[Choice]
    way: Literal["joined", "in turn", "unread"] = "joined"
    """Small talk leaves its one part unread, and takes only the template's prefix from it."""
    nearest: tuple[Source, ...] = ()
    """Where the question is declined, the parts that came closest, with their passages."""
    steps: tuple[str, ...] = ()
    """What was searched and found, and why these parts were chosen, a sentence each."""
    is_small_talk: bool = False
    """Whether the turn is only a greeting, thanks or the like."""
    is_summary: bool = False
    """Whether the turn asks for a summary, of whole documents or of one subject in them."""
    is_by_meaning: bool = False
    """Whether the search models chose its passages."""

    @property
    def declined(self) -> Answer:
        return replace(NO_MATCH, nearest=self.nearest, explanation=self.steps)


class PartSource(Protocol):
    """The parts that questions can read: those of some packs, or of a folder."""

    @property
    def num_parts(self) -> int: ...

    @property
    def cache(self) -> PartCache: ...

    @property
    def groups(self) -> Sequence[Sequence[Choice]] | None:
        """The parts of each pack that the user chose. None for a library, where the search chooses."""

    @property
    def has_text(self) -> bool:
        """Whether its parts can be searched."""

    def model(self) -> ModelIdentity:
        """The model that the first pack was built with."""

    def documents(self) -> list[Listed]: ...

    def parts_of(self, document: Hashable) -> list[Choice]: ...

    def search(
        self, query: str, count: int, *, by_meaning: bool, within: Collection[Hashable] | None, progress: Progress
    ) -> list[Choice]:
        """The best parts, of all documents or of those with these keys."""

    def open(self, choice: Choice) -> "Part": ...


class Documents(Protocol):
    """A pack, a composition or a library."""

    @property
    def part_source(self) -> PartSource: ...

    @property
    def load_model(self) -> Callable[..., tuple[Any, Any]]: ...
