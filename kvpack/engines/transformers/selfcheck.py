"""Try a model of an untested family against itself before trusting it with a document."""

import dataclasses
import math
import weakref

import torch
from transformers import PreTrainedModel

from kvpack.attention.slots import Slots, concatenate
from kvpack.engines.architecture import Architecture
from kvpack.engines.transformers.architecture import TESTED_FAMILIES, unsupported
from kvpack.engines.transformers.hooks import attach, detach
from kvpack.engines.transformers.inputs import input_device, inputs_for
from kvpack.engines.transformers.prefill import prefill
from kvpack.engines.transformers.quantised import method_of
from kvpack.errors import ModelError

_TURN_TOKENS = 6

_passed: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()


def check_family(model: PreTrainedModel, architecture: Architecture) -> None:
    attach(model)
    if architecture.family in TESTED_FAMILIES or model in _passed:
        return
    try:
        error = _relative_error(model, architecture)
    except Exception as cause:  # Code that was not written with packs in mind can fail in any way.
        detach(model)
        if isinstance(cause, ModelError):
            raise
        raise unsupported(
            model.config, f"it failed a quick check with an exact pack ({type(cause).__name__})"
        ) from cause
    if not error < (1e-3 if model.dtype == torch.float32 and not method_of(model.config) else 0.1):
        detach(model)
        raise unsupported(model.config, "an exact pack does not reproduce its own output")
    _passed.add(model)


@torch.no_grad()
def _relative_error(model: PreTrainedModel, architecture: Architecture) -> float:
    """The error of an exact context, as a share of the difference that another document makes."""
    # Long enough for every sliding window to slide.
    length = min(
        max(window or 0 for window in architecture.windows) + 32, architecture.position_limit(0) - _TURN_TOKENS
    )
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)
    ids = torch.randint(vocabulary // 2, vocabulary, (2, length + _TURN_TOKENS), generator=generator)
    ids[1, length:] = ids[0, length:]
    stock = model.base_model(input_ids=ids.to(input_device(model))).last_hidden_state[:, -_TURN_TOKENS:].float()

    full = prefill(model, ids[0, :length].tolist())
    context = full.before.then(_doubled(full.slots(), architecture), length, full.state)
    inputs = inputs_for(model, context, [ids[0, length:].tolist()])
    packed = model.base_model(**inputs, use_cache=True).last_hidden_state[0].float()
    return float((packed - stock[0]).norm() / (stock[1] - stock[0]).norm())


def _doubled(slots: Slots, architecture: Architecture) -> Slots:
    """Store some keys twice at half the weight, a different number in each head. Only a working bias undoes that."""
    is_doubled = slots.origins % (2 + slots.heads % architecture.num_heads) == 0
    halved = dataclasses.replace(slots, bias=torch.where(is_doubled, -math.log(2), 0.0))
    return concatenate(halved, halved.where(is_doubled))
