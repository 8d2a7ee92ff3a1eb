"""Compare the models that packs were built with. This needs no torch."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from kvpack.errors import ModelMismatchError, some_of
from kvpack.format.header import ModelIdentity

T = TypeVar("T")


def check_identity(expected: ModelIdentity, actual: ModelIdentity, name: object = None) -> None:
    """Raise unless the model is the one that the pack was built with. name is the pack's, for the message."""
    if mismatch := difference(expected, actual):
        raise ModelMismatchError(
            f"{name or 'This pack'} was built with {mismatch}. Use the pack's own model, or rebuild the pack with this "
            f"one: kvpack build {name or 'PACK'} -m {actual.name or 'MODEL'}"
        )


def difference(first: ModelIdentity, second: ModelIdentity) -> str | None:
    """The end of a sentence that names both, or None if they are the same model."""
    has_same_samples = first.weight_samples == second.weight_samples or _are_close(_samples(first), _samples(second))
    if first.weight_layout != second.weight_layout or not has_same_samples:
        is_quantised = {first.quantization, second.quantization} - {None, "8", "4"}
        cause = "has other weights or another adapter" + (", or is quantised otherwise" if is_quantised else "")
    elif _design(first) != _design(second) or not _are_close(_frequencies(first), _frequencies(second)):
        cause = "has other attention or position settings"
    elif first.tokenizer != second.tokenizer:
        cause = "has a tokenizer with another vocabulary or chat template"
    else:
        return None
    return f"{first.label_with_revision}, and {second.label_with_revision} {cause}"


def group_by_model(items: Iterable[tuple[ModelIdentity, T]]) -> list[tuple[ModelIdentity, list[T]]]:
    """Each distinct model with its items, in the order of their first."""
    groups: list[tuple[ModelIdentity, list[T]]] = []
    for model, item in items:
        members = next((members for known, members in groups if difference(known, model) is None), None)
        if members is None:
            groups.append((model, [item]))
        else:
            members.append(item)
    return groups


def describe_mix(groups: Sequence[tuple[ModelIdentity, Sequence[object]]]) -> str:
    kinds = "; ".join(f"{model.label_with_revision}: {some_of(names, 3)}" for model, names in groups)
    return f"The packs were built with {len(groups)} different models ({kinds})."


def _design(identity: ModelIdentity) -> tuple[Any, ...]:
    tables = [len(table) for _, table in sorted(identity.frequencies.items())]
    return (
        identity.family,
        identity.heads,
        identity.head_size,
        identity.windows,
        identity.attention,
        tables,
        identity.state_size,
    )


def _samples(identity: ModelIdentity) -> list[float]:
    """A bfloat16 is the upper half of a float32."""
    return [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in struct.iter_unpack("2s", identity.weight_samples)]


def _frequencies(identity: ModelIdentity) -> list[float]:
    return [value for _, values in sorted(identity.frequencies.items()) for value in values]


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    """Within one step of bfloat16, the coarsest precision, or of float16 near zero, where that is the coarser."""
    return len(first) == len(second) and all(
        a == b or abs(a - b) <= 2**-24 + 2**-7 * 1.01 * abs(b) < math.inf or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )
