"""Packs that are asked together."""

from collections.abc import Sequence

from kvpack.ask.given_parts import GivenParts, check_joinable
from kvpack.ask.parts import Part
from kvpack.errors import OptionError
from kvpack.packs.reader import Reader


class Composition(Reader):
    """Get one from kvpack.compose."""

    def __init__(self, part_source: GivenParts) -> None:
        super().__init__(part_source)
        self.parts = part_source.parts

    @property
    def prefix_ids(self) -> list[int]:
        return self.parts[0].pack.prefix_ids


def compose(packs: Sequence[Composition | Part]) -> Composition:
    """Join packs, or single parts of them, behind one prefix. They must share their model and system prompt."""
    if not isinstance(packs, Sequence) or not packs or not all(isinstance(each, Composition | Part) for each in packs):
        raise OptionError("compose takes a list of one or more packs, as kvpack.load gives them, or of their parts.")
    groups = []
    seen: set[object] = set()
    for each in packs:
        parts = {_identity(part): part for part in ([each] if isinstance(each, Part) else each.parts)}
        if group := [part for identity, part in parts.items() if identity not in seen]:
            groups.append(group)
        seen |= parts.keys()
    check_joinable([group[0] for group in groups])
    return Composition(GivenParts(groups))


def _identity(part: Part) -> tuple[object, ...]:
    header = part.pack.header
    return header.prefix.checksum, header.source.name, part.index, header.parts[part.index].checksum
