"""One pack to write: fitted by a worker, or made from the slots of another pack."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from kvpack.compact.settings import Recipe
from kvpack.errors import PackError
from kvpack.format.document import Document
from kvpack.format.guard import Guard
from kvpack.format.header import ModelIdentity, SourceInfo
from kvpack.format.readers import EVERYONE, Readers
from kvpack.format.text import is_held_by
from kvpack.sync.stored import StoredPack

if TYPE_CHECKING:
    from kvpack.format.file import Contents


@dataclass(frozen=True)
class Task:
    name: str
    guard: Guard
    document: Document
    source: SourceInfo
    recipe: Recipe
    readers: Readers
    notes: tuple[str, ...] = ()
    force: bool = False
    """Whether every part is fitted, also those that the pack has already."""
    is_early: bool = False
    """Whether a new pack is saved with its text before it has all its slots."""
    is_new: bool = False
    """Whether there was no pack in its place when the build began."""

    def save(self, write: Callable[[BinaryIO], object]) -> None:
        self.guard.write(write, self.readers, self._loses_nothing)

    def _loses_nothing(self) -> bool:
        """Another writer may have removed the pack, or built it from the same text."""
        path = self.guard.path
        return not os.path.lexists(path) or is_held_by(path, self.document.text)


def open_stored(pack: StoredPack) -> "Contents":
    from kvpack.format.file import open_contents

    contents = open_contents(pack.path)
    if contents.header != pack.header:
        raise PackError(f"{pack.path} was changed meanwhile, and is left as it is. Run the command again.")
    return contents


def relabel(contents: "Contents", task: Task, model: ModelIdentity) -> None:
    """Save these slots as the task's pack. Each part is checked against its checksum on the way."""
    from kvpack.format.writing import file_size, write_contents

    labels = {"source": task.source, "fields": task.document.fields, "model": _at(contents.header.model, model)}
    contents = dataclasses.replace(contents, header=msgspec.structs.replace(contents.header, **labels))
    if (most := task.recipe.settings.max_size) is not None and file_size(contents) > most:
        raise PackError(f"With its new name and fields, {task.guard.path} would pass its size.")
    task.save(partial(write_contents, contents))


def point_to(pack: StoredPack, model: ModelIdentity) -> None:
    """Store the place that the pack's model has moved to."""
    from kvpack.format.writing import write_contents

    contents = open_stored(pack)
    header = msgspec.structs.replace(contents.header, model=_at(contents.header.model, model))
    pack.guard.write(partial(write_contents, dataclasses.replace(contents, header=header)), EVERYONE)


def _at(own: ModelIdentity, loaded: ModelIdentity) -> ModelIdentity:
    return msgspec.structs.replace(own, name=loaded.name, revision=loaded.revision, adapter=loaded.adapter)
