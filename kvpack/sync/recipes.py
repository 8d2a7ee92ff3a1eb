"""The model and the settings of a build: those that were given, and otherwise those that the packs have."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import msgspec

from kvpack.compact.settings import Recipe, default_bits, make_recipe
from kvpack.engines.models import ModelSpec, check_not_moved, default_model, has_moved, quantize_for
from kvpack.errors import ModelMismatchError
from kvpack.format.document import Document
from kvpack.format.header import Header
from kvpack.format.identity import describe_mix, group_by_model
from kvpack.sync.stored import StoredPack

_GOALS = ("ratio", "max_size", "min_fidelity")


def completed(loading: ModelSpec, packs: Sequence[StoredPack]) -> ModelSpec:
    """The arguments with the packs' own model filled in, unless another is named."""
    groups = group_by_model((pack.header.model, pack) for pack in packs)
    if loading.name is not None:
        # A model that has moved keeps its adapter.
        adapters = [own.adapter for own, _ in groups if len(groups) == 1 and has_moved(own.name)]
        same = [own for own, _ in groups if own.name == loading.name or has_moved(own.name)]
        quantize = quantize_for(same[0], loading.quantize) if same else loading.quantize
        return replace(loading, adapter=loading.adapter or next(iter(adapters), None), quantize=quantize)
    if len(groups) > 1:
        mix = describe_mix([(own, [pack.path for pack in members]) for own, members in groups])
        raise ModelMismatchError(f"{mix} Choose one with -m.")
    named = [pack.header.model for pack in packs if pack.header.model.name]
    if not named:
        return replace(loading, name=default_model())
    own = min(named, key=lambda model: has_moved(model.name))
    check_not_moved(own)
    revision, adapter = loading.revision or own.revision, loading.adapter or own.adapter
    return replace(
        loading, name=own.name, revision=revision, adapter=adapter, quantize=quantize_for(own, loading.quantize)
    )


def options_of(header: Header) -> dict[str, Any]:
    """What a build would be given to make this pack, but for the expected questions, which are not stored."""
    options = msgspec.structs.asdict(header.settings) | {"keep_text": header.source.has_text}
    del options["questions_sha256"]
    if header.settings.max_size is not None or header.settings.min_fidelity is not None:
        options["ratio"] = None
    return options


def commonest(packs: Sequence[StoredPack]) -> Header | None:
    """The header of one of the packs whose settings most have."""
    keys = [msgspec.json.encode(options_of(pack.header), order="sorted") for pack in packs]
    return packs[keys.index(Counter(keys).most_common(1)[0][0])].header if packs else None


def recipe_like(header: Header | None, given: Mapping[str, Any]) -> Recipe:
    """A ratio, a size or a fidelity that is given replaces all three."""
    inherited = {} if header is None else options_of(header)
    if given.keys() & _GOALS:
        if header is not None and header.format > 2 and inherited["bits"] == default_bits(inherited["ratio"]):
            inherited["bits"] = None  # The default follows the ratio.
        inherited |= dict.fromkeys(_GOALS)
    return make_recipe(**inherited | dict(given))


def follows(header: Header, recipe: Recipe, *, keeps_questions: bool) -> bool:
    """Whether the pack was built that way. With keeps_questions, expected questions need not be given again."""
    own = make_recipe(**options_of(header))
    questions = None if keeps_questions and not recipe.questions else header.settings.questions_sha256
    settings = msgspec.structs.replace(own.settings, questions_sha256=questions)
    return (settings, own.keep_text) == (recipe.settings, recipe.keep_text)


def reads_alike(header: Header, document: Document) -> bool:
    """Whether the model would read the pack's tokens in this document, given that their texts are the same.

    Only a document of several parts shows the model more than its text: each part opens with the title and headings.
    """
    old, names = header.source, (PurePath(header.source.name or ""), PurePath(document.name or ""))
    if len(header.parts) == 1:
        return True
    if not old.has_text:  # It has no title or headings to compare, so compare what they come from.
        return names[0].name == names[1].name and header.fields.get("title") == document.fields.get("title")
    return (old.title or names[0].stem, old.headings) == (document.title or names[1].stem, document.headings)
