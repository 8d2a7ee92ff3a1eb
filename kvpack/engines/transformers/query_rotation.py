"""Find out how a model rotates its keys and queries, so that a query can be turned to another position."""

import dataclasses
import weakref
from collections.abc import Hashable

import torch
from transformers import PreTrainedModel

from kvpack.attention.rotation import Rotation
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.context import Context
from kvpack.engines.transformers.frequencies import rotary_modules
from kvpack.engines.transformers.inputs import inputs_for
from kvpack.errors import ModelError

_STEP = 37  # Positions between the two runs of one token.
_TOLERANCE = 0.03  # Of a key's length. bfloat16 alone takes a fifth of that.


_found: weakref.WeakKeyDictionary[PreTrainedModel, dict[Hashable, list[Rotation]]] = weakref.WeakKeyDictionary()


def rotations_for(model: PreTrainedModel, context: Context) -> list[Rotation]:
    """Each layer's rotation of the tokens that follow this context."""
    key, known = context.rotation_key, _found.setdefault(model, {})
    if key not in known:
        known[key] = _discover(model, context, is_past_switch=key[0])
    return known[key]


@torch.no_grad()
def _discover(model: PreTrainedModel, context: Context, is_past_switch: bool) -> list[Rotation]:
    """A token that sees only itself has the same keys wherever it stands, but for their rotation."""
    head_size = context.architecture.head_size
    none = Rotation.of(torch.zeros(0), head_size)
    if not context.frequencies:  # Learned positions are added to the input, and no rotation moves them.
        return [none] * context.architecture.num_layers
    empty, runs = dataclasses.replace(context.without_slots(), rotations=None), []
    for position in (context.num_tokens, context.num_tokens + _STEP):
        token = model.get_input_embeddings().num_embeddings // 3
        inputs = inputs_for(model, dataclasses.replace(empty, num_tokens=position), [[token]])
        model.base_model(**inputs, use_cache=True)
        runs.append([layer.keys[0].float() for layer in inputs[CACHE_ARGUMENT].layers])
    # LongRoPE has now put its second set of frequencies in place.
    tables = (
        [module.inv_freq for _, module in rotary_modules(model)] if is_past_switch else context.frequencies.values()
    )
    frequencies = [torch.as_tensor(table).cpu().double() for table in tables]
    candidates = [none]
    for each in frequencies:
        candidates += [Rotation.of(each, head_size), Rotation.of(each, head_size, is_interleaved=True)]
    rotations = []
    for before, after in zip(*runs, strict=True):
        errors = [float((each.move(before, _STEP) - after).norm()) for each in candidates]
        if not min(errors) <= _TOLERANCE * float(after.norm()):
            raise ModelError("This model's rotation is unknown to kvpack, so parts cannot be joined. Use --top-k 1.")
        rotations.append(candidates[errors.index(min(errors))])
    return rotations
