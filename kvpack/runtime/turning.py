"""Find out how a model rotates its keys and queries, so that a query can be turned to another position."""

import dataclasses
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.errors import ModelError
from kvpack.runtime.cache import CACHE_ARGUMENT
from kvpack.runtime.context import Context
from kvpack.runtime.inputs import inputs_for
from kvpack.runtime.prefill import prefill
from kvpack.runtime.rotary import rotary_modules

_STEP = 37  # Positions between the two runs of one token.
_TOLERANCE = 0.03  # Of a key's length. bfloat16 alone takes a fifth of that.


@dataclass(frozen=True)
class Rotation:
    """One layer's. It has no frequencies where the layer does not rotate."""

    frequencies: Tensor  # [F], with 2F <= D, in float64 on the CPU
    is_interleaved: bool

    def turn(self, x: Tensor, angles: Tensor) -> Tensor:
        """x [..., Q, D], angles [Q, F]. Unlike the model's own rotation, this never scales."""
        count = len(self.frequencies)
        pairs = (slice(0, 2 * count, 2), slice(1, 2 * count, 2))
        first, second = pairs if self.is_interleaved else (slice(count), slice(count, 2 * count))
        cos, sin = (part.float().to(x.device) for part in (angles.cos(), angles.sin()))
        turned = x.clone()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        return turned


_NONE = Rotation(torch.zeros(0, dtype=torch.float64), False)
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
    if not context.frequencies:  # Learned positions are added to the input, and no rotation moves them.
        return [_NONE] * context.architecture.num_layers
    empty = dataclasses.replace(context, layers=prefill(model, []).context().layers)
    runs = []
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
    candidates = [_NONE, *(Rotation(each, is_interleaved) for each in frequencies for is_interleaved in (False, True))]
    rotations = []
    for before, after in zip(*runs, strict=True):
        errors = [float((each.turn(before, _STEP * each.frequencies[None]) - after).norm()) for each in candidates]
        if not min(errors) <= _TOLERANCE * float(after.norm()):
            raise ModelError("This model's rotation is unknown to kvpack, so parts cannot be joined. Use --top-k 1.")
        rotations.append(candidates[errors.index(min(errors))])
    return rotations
