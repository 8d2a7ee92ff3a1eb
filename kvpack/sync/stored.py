"""The packs that a build finds on disk: which it may replace, and which model and settings it takes from them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from kvpack.compact.settings import default_bits
from kvpack.engines.models import ModelSpec, default_model, has_moved, quantize_for
from kvpack.errors import ModelMismatchError, PackError
from kvpack.format.document import Document, digest, is_held_by
from kvpack.format.files import find_packs, is_gone, located, read_header, source_path
from kvpack.format.guard import EVERYONE, Guard, Permissions, check_destination
from kvpack.format.header import Header, NewerFormatError, describe_mix, group_by_model
from kvpack.sync.jobs import Job

if TYPE_CHECKING:
    from kvpack.format.contents import Contents

_SIZE_OPTIONS = ("ratio", "max_size", "min_fidelity")


@dataclass(frozen=True)
class StoredPack:
    guard: Guard
    header: Header
    source: Path | None
    """Where its source file is or was, if the pack records that."""
    readers: Permissions
    """Who may read the pack's file, by its mode."""

    @classmethod
    def at(cls, path: Path) -> "StoredPack":
        guard, header = Guard.begin(path), read_header(path)
        return cls(guard, header, source_path(path, header), Permissions.of(path, path))

    @property
    def path(self) -> Path:
        return self.guard.path

    @property
    def model_has_moved(self) -> bool:
        return has_moved(self.header.model.name) or has_moved(self.header.model.adapter)

    def belongs_to_another(self, job: Job) -> bool:
        """Whether it is known to come from another file than the job's, which is still there."""
        return self.source not in (None, job.file) and os.path.lexists(str(self.source))

    def open(self) -> "Contents":
        from kvpack.format.contents import open_contents

        contents = open_contents(self.path)
        if contents.header != self.header:
            raise PackError(f"{self.path} was changed meanwhile, and is left as it is. Run the command again.")
        return contents

    def edit_header(self, **changes: Any) -> None:
        """Write the pack again with these fields of its header changed."""
        from kvpack.format.contents import write_contents

        contents = replace(self.open(), header=msgspec.structs.replace(self.header, **changes))
        self.guard.write(partial(write_contents, contents), EVERYONE)


def survey(paths: Iterable[Path]) -> dict[Path, StoredPack]:
    """The packs whose header can be read, by their located paths."""
    found = {}
    for path in paths:
        with suppress(PackError):
            found[located(path)] = StoredPack.at(path)
    return found


def check_replaceable(job: Job, old: StoredPack | None, document: Document, *, force: bool) -> None:
    """Raise if a pack of this document would take the place of something that may have no other copy."""
    if old is not None:
        if reason := loss(job, old, document):
            raise PackError(f"{job.pack} {reason} To lose it, delete the pack or use --discard.")
    elif os.path.lexists(job.pack):
        check_destination(job.pack, force=force and job.is_pack_named, option="--discard")
        try:
            read_header(job.pack)
        except NewerFormatError:
            raise
        except PackError:
            pass  # The pack is damaged, and building it again is the remedy.


def loss(job: Job, old: StoredPack, document: Document) -> str | None:
    """What replacing the old pack with one of this document would lose."""
    source, is_held = old.header.source, is_held_by(old.path, document.text)
    if not is_held and (source.is_appended or old.header.conversation is not None):
        return "holds a conversation or appended text, which this would lose."
    if old.belongs_to_another(job) and not job.is_pack_named:
        is_copy = (source.sha256, old.header.fields) == (digest(document.text), document.fields)
        return None if is_copy else f"is the pack of {old.source}. Give this source a folder of its own, with -o."
    if is_held or (old.source is not None and old.source == job.file):
        return None
    if old.source is None and not job.is_pack_named:
        return "holds other text, and does not record which file that came from. It may be the only copy."
    if old.source is not None and is_gone(old.source):
        return f"holds the text of {old.source}, which is gone. It may be the only copy."
    return None


def inherited_model(spec: ModelSpec, packs: Sequence[StoredPack], outputs: Sequence[Path]) -> ModelSpec:
    """The model to build with: the one that spec names, else that of the packs, else the default one."""
    groups = group_by_model((pack.header.model, pack) for pack in packs)
    if spec.name is not None:
        # A model that has moved keeps its adapter.
        adapters = [own.adapter for own, _ in groups if len(groups) == 1 and has_moved(own.name)]
        same = [own for own, _ in groups if own.name == spec.name or has_moved(own.name)]
        quantize = quantize_for(same[0], spec.quantize) if same else spec.quantize
        return replace(spec, adapter=spec.adapter or next(iter(adapters), None), quantize=quantize)
    if len(groups) > 1:
        mix = describe_mix([(own, [pack.path for pack in members]) for own, members in groups])
        raise ModelMismatchError(f"{mix} Choose one with -m.")
    named = [pack.header.model for pack in packs if pack.header.model.name]
    if not named:
        beside = [*outputs, *(each for path in outputs[:1] for each in find_packs(path.parent, recursive=False))]
        return replace(spec, name=default_model(pack.header.model.name for pack in survey(beside).values()))
    return spec.for_pack(min(named, key=lambda model: has_moved(model.name)))


def options_of(header: Header) -> dict[str, Any]:
    """The options that would build this pack, but for the expected questions, which are not stored."""
    options = msgspec.structs.asdict(header.settings) | {"keep_text": header.source.has_text}
    del options["questions_sha256"]
    if header.settings.max_size is not None or header.settings.min_fidelity is not None:
        options["ratio"] = None
    return options


def inherited_options(header: Header | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, and the pack's for the rest. A ratio, a size or a fidelity replaces all three."""
    inherited = {} if header is None else options_of(header)
    if header is not None and given.keys() & _SIZE_OPTIONS:
        if header.format > 2 and inherited["bits"] == default_bits(inherited["ratio"]):
            inherited["bits"] = None  # The pack has the default bits, and the default follows the ratio.
        inherited |= dict.fromkeys(_SIZE_OPTIONS)
    return inherited | dict(given)


def commonest(packs: Sequence[StoredPack]) -> Header | None:
    """The header of a pack with the settings that most packs have."""
    keys = [msgspec.json.encode(options_of(pack.header), order="sorted") for pack in packs]
    return packs[keys.index(Counter(keys).most_common(1)[0][0])].header if packs else None
