"""Give slots to the parts that are asked most, and take them from the others when the disk's budget is used up."""

import os
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvpack.compact.shrinking import SHRUNK_BITS, shrunk, without_slots
from kvpack.documents.passages import Source
from kvpack.errors import KvpackError, PackError
from kvpack.format.contents import Contents, file_size, open_contents, write_contents
from kvpack.format.files import SUFFIX, Stamp, escape, read_header, stamp_of
from kvpack.format.guard import EVERYONE, OWNER, Guard
from kvpack.format.header import FORMAT_VERSION, UNMEASURED, Header, PartInfo, model_difference, stores_prefix
from kvpack.format.slots import coded_bytes
from kvpack.format.tensors import PartTensors, checksum, named
from kvpack.search.index import CACHE_FOLDER, make_cache_folder
from kvpack.sync.fitter import Fitter
from kvpack.sync.shelf import Shelf

TEXT, SHRUNK, FULL = range(3)  # What a part can have.
SHORT_TOKENS = 64  # Reading this many takes about as long as loading their slots.
UNASKED_BYTES = 2 * 10**9  # Without a budget, parts that nobody has asked are packed only up to this size of folder.
_HALF_LIFE = 4000  # A question counts half after this many others.
_UNASKED_HEAT = 0.01
_FULL_WORTH = 0.05  # What full slots are worth beyond shrunk ones, as a share of those.
_LOYALTY = 1.5  # A part must be this much hotter to take another's place, so that two do not take turns.
_RETRY_SECONDS = 600


class _Part(NamedTuple):
    path: Path
    number: int
    key: str
    level: int
    sizes: tuple[int, int, int]
    """About how many bytes its slots take at each level."""


class Packer:
    """One thread takes the steps, and any may note a question."""

    def __init__(self, shelf: Shelf, max_disk: int | None) -> None:
        """Without max_disk no slots are ever taken away, and packing stops once it has half of the free disk."""
        self.fitter, self._shelf, self._max_disk = Fitter(), shelf, max_disk
        self._parts: dict[Path, tuple[Stamp | None, list[_Part]]] = {}
        self._failed: dict[str, float] = {}  # When each part may be tried again.
        self._num_failures, self._fits_from = 0, 0.0  # Each failure in a row doubles the wait for the next fit.
        self._heat_file, self._lock = shelf.packs / CACHE_FOLDER / "heat.json", threading.Lock()
        self._heat: dict[str, float] = {}
        self._weight = 1.0  # Of the next question. It grows, which is the same as all earlier ones fading.
        with suppress(OSError, ValueError):
            self._heat = msgspec.json.decode(self._heat_file.read_bytes(), type=dict[str, float])

    def note(self, sources: Iterable[Source]) -> None:
        with self._lock:
            self._weight *= 2 ** (1 / _HALF_LIFE)
            for key in (self._key(each.path, each.part) for each in sources if each.path):
                self._heat[key] = self._heat.get(key, 0) + self._weight

    def save_heat(self) -> None:
        with self._lock:
            if self._weight == 1:
                return
            faded = ((key, heat / self._weight) for key, heat in self._heat.items())
            self._heat, self._weight = {key: heat for key, heat in faded if heat > _UNASKED_HEAT}, 1.0
            data = msgspec.json.encode(self._heat)
        with suppress(OSError, PackError):
            make_cache_folder(self._heat_file.parent)
            Guard.begin(self._heat_file).without_link().write(methodcaller("write", data), OWNER, lambda: True)

    def step(self, paths: Iterable[Path], *, may_fit: bool) -> bool:
        """Shrink, drop or fit one part of these packs. Returns whether there was anything to do."""
        self._parts = {path: self._parts_of(path) for path in paths}
        may_fit &= time.monotonic() >= self._fits_from
        parts = [part for _, own in self._parts.values() for part in own]
        with self._lock:
            heat = {part.key: self._heat.get(part.key, 0) / self._weight + _UNASKED_HEAT for part in parts}
        parts.sort(key=lambda part: -heat[part.key])
        used, spare = self.usage()
        limit = self._max_disk or (used + shutil.disk_usage(self._shelf.packs).free) // 2
        free = limit - used - spare - 2 * max((part.sizes[FULL] for part in parts), default=0)
        levels = _plan(parts, heat, free + sum(part.sizes[part.level] for part in parts), self._max_disk is not None)
        ready = [part for part in parts if self._failed.get(part.key, 0) < time.monotonic()]
        wanted = (part for part in ready if may_fit and levels[part.key] > part.level)
        packs_unasked = self._max_disk is not None or used < UNASKED_BYTES
        best = next((part for part in wanted if packs_unasked or heat[part.key] > _UNASKED_HEAT), None)
        if free < (best.sizes[levels[best.key]] - best.sizes[best.level] if best else 0):
            best = next((part for part in reversed(ready) if self._max_disk and levels[part.key] < part.level), None)
        if best is not None:
            try:
                self._change(best, levels[best.key])
                self._num_failures = 0
            except KvpackError:
                if stamp_of(best.path) == self._parts[best.path][0]:  # Otherwise its document has just changed.
                    self._failed[best.key] = time.monotonic() + _RETRY_SECONDS
                    self._num_failures += 1
                    self._fits_from = time.monotonic() + 2 ** min(self._num_failures, 12)
                    raise
        return best is not None

    def usage(self) -> tuple[int, int]:
        """The bytes of the packs and their index, and the room that writing the largest and the index again takes."""
        packs, cached = [0], 0
        for folder, _, names in os.walk(self._shelf.packs):
            is_cache = CACHE_FOLDER in Path(folder).relative_to(self._shelf.packs).parts
            own = (name for name in names if is_cache or name.endswith(SUFFIX) or name.startswith(".kvpack"))
            sizes = [stamp.size for name in own if (stamp := stamp_of(f"{folder}/{name}"))]
            packs, cached = (packs, cached + sum(sizes)) if is_cache else (packs + sizes, cached)
        return sum(packs) + cached, max(packs) + cached

    def _key(self, path: Path, index: int) -> str:
        return f"{escape(str(path.relative_to(self._shelf.packs)))}#{index}"

    def _parts_of(self, path: Path) -> tuple[Stamp | None, list[_Part]]:
        stamp, parts = stamp_of(path), []
        if (known := self._parts.get(path)) and known[0] == stamp:
            return known
        with suppress(PackError):
            header = read_header(path)
            if _can_be_made_again(header) and not model_difference(header.model, self._shelf.model):
                for index, info in enumerate(header.parts):
                    level = TEXT if info.is_pending else FULL if header.is_as_built(info) else SHRUNK
                    if level > TEXT or info.tokens > SHORT_TOKENS:
                        parts.append(_Part(path, index, self._key(path, index), level, _sizes(header, info)))
        return stamp, parts

    def _change(self, part: _Part, level: int) -> None:
        guard, contents = Guard.begin(part.path), open_contents(part.path)
        if guard.seen != self._parts[part.path][0]:
            return
        header = contents.header
        if level > part.level:
            fitted_to, info, tensors = self.fitter.fit(self._shelf.spec, part.path, part.number)
            if fitted_to != header:
                return
        else:
            info, tensors = header.parts[part.number], contents.parts[part.number]()
        contents = with_part_at(level, contents, part.number, info, tensors)
        # Documents may have been added during the fit.
        if level < part.level or self._max_disk is None or self.usage()[0] + file_size(contents) <= self._max_disk:
            guard.write(partial(write_contents, contents), EVERYONE)  # A pack keeps the readers that it has.


def with_part_at(level: int, contents: Contents, number: int, info: PartInfo, tensors: PartTensors) -> Contents:
    """The contents with this part in place of their own, shrunk or without its slots if the level says so."""
    header = contents.header
    if level < FULL:
        tensors = shrunk(tensors, header.model.head_size) if level == SHRUNK else without_slots(tensors)
        info = _described(info, tensors)
    infos, readers = list(header.parts), list(contents.parts)
    infos[number], readers[number] = info, lambda: tensors
    return replace(contents, header=msgspec.structs.replace(header, parts=tuple(infos)), parts=readers)


def _plan(parts: list[_Part], heat: dict[str, float], room: int, shrinks: bool) -> dict[str, int]:
    """Each part's level. The steps up that give the most for their bytes are taken first, as far as there is room."""
    steps = []
    for part in parts:
        ladder = [(TEXT, SHRUNK, 1.0), (SHRUNK, FULL, _FULL_WORTH)]
        for low, high, worth in ladder if shrinks and part.sizes[SHRUNK] < part.sizes[FULL] else [(TEXT, FULL, 1.0)]:
            cost = part.sizes[high] - part.sizes[low]
            steps.append((worth * heat[part.key] * (_LOYALTY if part.level >= high else 1) / cost, part, low, high))
    levels = {part.key: TEXT for part in parts}
    for _, part, low, high in sorted(steps, key=lambda step: -step[0]):
        if levels[part.key] == low and (cost := part.sizes[high] - part.sizes[low]) <= room:
            levels[part.key], room = high, room - cost
    return levels


def _can_be_made_again(header: Header) -> bool:
    """Whether fitting a part alone, from its stored text, gives it the slots that a build would."""
    own = header.settings
    is_special = own.questions_sha256 or own.max_size or own.min_fidelity or own.keep_recent or own.portable
    is_usual = header.format == FORMAT_VERSION and header.source.has_text and header.conversation is None
    return is_usual and not is_special and header.prefix.has_states == stores_prefix(header.model, own)


def _sizes(header: Header, info: PartInfo) -> tuple[int, int, int]:
    """About the bytes of a part's slots at each level, from the header alone. size_by_ratio would need its tokens."""
    model, own = header.model, header.settings
    heads, size = len(model.windows) * model.heads, model.head_size
    slots = info.slots or round(own.ratio * model.full_slots(info.tokens)) + heads
    plain = slots * (2 * size * own.bits // 8 + 8) + 4 * heads * size
    full = coded_bytes(slots, heads, size, own.bits) if own.is_coded else plain
    small = full if own.is_coded else coded_bytes(slots, heads, size, SHRUNK_BITS)
    return 0, small + model.state_bytes, full + model.state_bytes


def _described(info: PartInfo, tensors: PartTensors) -> PartInfo:
    """The header's entry for a part that has been shrunk or dropped. Its estimate of fidelity no longer holds."""
    slots, storage = (0, "text") if tensors.offsets is None else (info.slots, "coded")
    changes = {"slots": slots, "storage": storage, "estimate": UNMEASURED, "checksum": checksum(named(tensors))}
    return msgspec.structs.replace(info, **changes)
