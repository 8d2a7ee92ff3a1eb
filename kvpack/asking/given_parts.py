"""Parts that are at hand: those of one pack, or of several that the user chose."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import cached_property

from kvpack.asking.choosing import USUAL_PARTS, Choice, closest
from kvpack.asking.options import Options
from kvpack.asking.parts import Part
from kvpack.errors import ModelMismatchError, OptionError, PackError
from kvpack.format.header import ModelIdentity
from kvpack.format.identity import difference
from kvpack.retrieval.index import Index


class GivenParts:
    def __init__(self, groups: Sequence[Sequence[Part]]) -> None:
        """A question reads at least one part of each group, unless it asks for the best few of all."""
        self.parts = tuple(part for group in groups for part in group)
        self.num_groups, self.cache = len(groups), self.parts[0].pack.cache
        self._group_of = [number for number, group in enumerate(groups) for _ in group]

    @property
    def num_parts(self) -> int:
        return len(self.parts)

    def model(self) -> ModelIdentity:
        return self.parts[0].pack.header.model

    def choose(self, query: str, options: Options) -> list[Choice]:
        if options.parts is not None:
            return self._ranked(query, self._checked(options.parts), options)
        if options.all_parts:
            return self._everything()
        if self.num_groups == len(self.parts) <= (options.top_k or len(self.parts)):
            return self._ranked(query, range(len(self.parts)), options)
        found = self.search(query, len(self.parts) if self.num_groups > 1 else options.top_k or USUAL_PARTS)
        chosen = closest(found, options)
        if options.top_k is None and self.num_groups > 1:
            for choice in found + [each for each in self._everything() if self._is_alone(each)]:
                if self._group(choice) not in map(self._group, chosen):
                    chosen.append(choice)
        return chosen

    def _group(self, choice: Choice) -> int:
        return self._group_of[_number(choice)]

    def _is_alone(self, choice: Choice) -> bool:
        return self._group_of.count(self._group(choice)) == 1

    def _ranked(self, query: str, numbers: Collection[int], options: Options) -> list[Choice]:
        """All of these. The search only weighs them, and finds passages to quote and pages to cite."""
        has_pages = len(self.parts) == 1 and self.parts[0].pack.header.source.pages
        is_useful = (len(numbers) > 1 or has_pages) and all(part.pack.header.source.has_text for part in self.parts)
        found = self.search(query, len(self.parts)) if options.quote or is_useful else []
        chosen = {_number(choice): choice for choice in found if choice.key in numbers}
        rest = [Choice(number, self.parts[number].source) for number in numbers if number not in chosen]
        return [*chosen.values(), *rest]

    def _checked(self, numbers: Sequence[int]) -> list[int]:
        is_list = isinstance(numbers, Sequence) and len(numbers) > 0
        if not (is_list and all(isinstance(number, int) and 0 <= number < len(self.parts) for number in numbers)):
            raise OptionError(f"parts is a list of numbers from 0 to {len(self.parts) - 1}; got {numbers!r}.")
        return [*dict.fromkeys(numbers)]

    def search(self, query: str, count: int) -> list[Choice]:
        return [
            Choice(int(key), dataclasses.replace(source, path=self.parts[int(key)].source.path))
            for key, source in self._index.search(query, count)
        ]

    @cached_property
    def _index(self) -> Index:
        index = Index()
        with index.writing() as writer:
            for number, part in enumerate(self.parts):
                writer.add(str(number), part.pack.header, part.index, part.text)
        return index

    def _everything(self) -> list[Choice]:
        return [Choice(number, part.source) for number, part in enumerate(self.parts)]

    def open(self, choice: Choice) -> Part:
        return self.parts[_number(choice)]


def _number(choice: Choice) -> int:
    assert isinstance(choice.key, int)
    return choice.key


def check_joinable(parts: Sequence[Part]) -> None:
    first = parts[0].pack.header
    for part in parts[1:]:
        ours, theirs = (str(each.source.path or each.source.name or "another pack") for each in (parts[0], part))
        if mismatch := difference(first.model, part.pack.header.model):
            raise ModelMismatchError(
                f"{ours} cannot be joined with {theirs}: it was built with {mismatch}. Rebuild them with one model."
            )
        settings = part.pack.header.settings
        if (first.settings.system, first.settings.template_args) != (settings.system, settings.template_args):
            raise PackError(
                f"{ours} cannot be joined with {theirs}: they have different system prompts or template arguments. "
                "Rebuild them with the same."
            )
