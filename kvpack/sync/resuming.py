"""Keep what a build has fitted so far, and take up what an earlier one left.

A pack that is not finished has the text of all its parts, and slots for some. It stands in the pack's place, so that it
can be asked. But a finished pack stays until the new one is whole, and the work is then kept in a hidden file.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvpack.compact.assembly import FittedPart
from kvpack.compact.document import Earlier
from kvpack.errors import PackError
from kvpack.format.container import read_header
from kvpack.format.destination import unfinished_path
from kvpack.format.file import Contents, open_contents
from kvpack.format.guard import ConflictError, Guard
from kvpack.format.header import Header, ModelIdentity, PartInfo
from kvpack.format.identity import difference
from kvpack.format.tensors import PartTensors
from kvpack.format.writing import write_contents
from kvpack.sync.recipes import follows
from kvpack.sync.tasks import Task

# Each save writes the whole pack, so saves are kept this far apart, and to this share of the build's time.
SECONDS_BETWEEN_SAVES, SAVING_SHARE = 20.0, 0.03


def earlier_work(task: Task, identify: Callable[[], ModelIdentity]) -> Earlier | None:
    """The parts of a build of this document that was cut off, or else those of its pack from before an edit."""
    for path in (unfinished_path(task.guard.path), task.guard.path):
        with suppress(PackError):
            contents = open_contents(path)
            header = contents.header
            is_wanted = header.num_pending or not (task.force or header.source.sha256 == task.source.sha256)
            if is_wanted and _is_built_alike(header, task, identify):
                return Earlier(
                    contents.prefix,
                    list(map(partial(_as_fitted, header), header.parts, contents.texts(), contents.parts)),
                )
    return None


def _is_built_alike(header: Header, task: Task, identify: Callable[[], ModelIdentity]) -> bool:
    if len(header.parts) == 1 or not header.source.has_text or not follows(header, task.recipe, keeps_questions=False):
        return False
    own, model = header.model, identify()
    is_loaded_alike = (own.frequencies, own.quantization) == (model.frequencies, model.quantization)
    return is_loaded_alike and difference(own, model) is None


def _as_fitted(header: Header, info: PartInfo, text: str, read: Callable[[], PartTensors]) -> FittedPart:
    has_own_ratio = header.settings.min_fidelity is not None
    ratio = info.slots / header.model.full_slots(info.tokens) if has_own_ratio else header.settings.ratio
    return FittedPart(ratio, info, text, read)


class Saver:
    """Saves one task's pack, along the way and at the end."""

    def __init__(self, task: Task) -> None:
        self.task, self._hidden = task, unfinished_path(task.guard.path)
        self._unsaved: Callable[[], Contents] | None = None
        is_free = not os.path.lexists(task.guard.path)
        self._is_in_place = task.is_early and (is_free or _num_pending(task.guard.path)[0] > 0)
        self._due = 0.0 if self._is_in_place and is_free else time.monotonic() + SECONDS_BETWEEN_SAVES

    def note(self, contents: Callable[[], Contents]) -> None:
        """contents gives the pack as far as it has come."""
        self._unsaved = contents
        if time.monotonic() >= self._due:
            self.save_unfinished()

    def save_unfinished(self) -> None:
        start, contents, self._unsaved = time.monotonic(), self._unsaved, None
        if contents is None:
            return
        own, readers = contents(), self.task.readers
        if self._is_in_place:
            try:
                self.task = replace(self.task, guard=self.task.guard.write(partial(write_contents, own), readers))
            except ConflictError:  # Another build of this document may have finished it.
                self._is_in_place = False
        if not self._is_in_place and own.header.num_pending < len(own.header.parts):
            Guard.begin(self._hidden).write(partial(write_contents, own), readers, lambda: True)
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - start) / SAVING_SHARE)

    def finish(self, contents: Contents) -> None:
        self._unsaved = None
        self.task.save(partial(write_contents, contents))

    def stop(self, *, has_failed: bool) -> None:
        """Keep the parts that are done. A new document that failed without one leaves no pack."""
        with suppress(PackError):
            self.save_unfinished()
            pending, total = _num_pending(self.task.guard.path)
            if has_failed and self.task.is_new and self._is_in_place and pending == total > 0:
                self.task.guard.remove()


def _num_pending(path: Path) -> tuple[int, int]:
    """Of how many parts."""
    try:
        header = read_header(path)
    except PackError:
        return 0, 0
    return header.num_pending, len(header.parts)
