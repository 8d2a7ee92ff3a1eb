"""Measure a part in the native engine, which is what answers from it on a CPU.

Its weights have 8 bits. That loses a little of its own, which a pack's estimate has to include.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpack.compact.fidelity import Exchange, kl_along
from kvpack.engines.array_engine import MAX_TOKENS, ArrayEngine, row_behind
from kvpack.engines.context import Context
from kvpack.engines.models import ModelSpec
from kvpack.engines.native import NativeLayers, supported_checkpoint
from kvpack.engines.starting import NATIVE, prefers_native, start_stock
from kvpack.engines.transformers.devices import input_device
from kvpack.errors import KvpackError
from kvpack.format.header import ModelIdentity
from kvpack.native.program import Row
from kvpack.progress import silent

_engines: weakref.WeakKeyDictionary[PreTrainedModel, tuple[ModelIdentity, ArrayEngine | None]]
_engines = weakref.WeakKeyDictionary()


def native_engine(model: PreTrainedModel, identity: ModelIdentity, tokenizer: Any) -> ArrayEngine | None:
    """None where transformers answers: on a GPU, or with a model that the native engine cannot load from its files."""
    if input_device(model).type != "cpu":
        return None
    if _engines.get(model, (None,))[0] != identity:
        _engines[model] = identity, _start(identity, tokenizer)
    return _engines[model][1]


def _start(own: ModelIdentity, tokenizer: Any) -> ArrayEngine | None:
    """Unlike start_engine, this downloads nothing and falls back on nothing."""
    if not prefers_native(own, spec := ModelSpec(device="cpu")):
        return None
    try:
        checkpoint = supported_checkpoint(own, spec.for_pack(own), lambda: None, silent)
        checkpoint.check(own)  # The model may have been changed since it was loaded.
        layers = NativeLayers(checkpoint, own, 8)
    except KvpackError:
        return None
    return ArrayEngine(NATIVE, layers, own, tokenizer, lambda: start_stock(own, spec, silent))


def native_kl(engine: ArrayEngine, context: Context, exchanges: Sequence[Exchange]) -> float:
    """As mean_kl, for a context of this engine."""
    return kl_along(exchanges, _follow(engine, context, exchanges))


def _follow(engine: ArrayEngine, context: Context, exchanges: Sequence[Exchange]) -> Iterator[Tensor]:
    decoder, rows = engine.model, list[Row]()

    def run() -> Sequence[Tensor]:
        logits = torch.from_numpy(decoder.forward(rows))
        return logits.log_softmax(dim=-1).split([row.num_logits for row in rows])

    for exchange in exchanges:
        token_ids, own = exchange.turn + exchange.answer[:-1], context.with_gains(exchange.gains)
        cache, last = decoder.read(own, token_ids[:-MAX_TOKENS]), token_ids[-MAX_TOKENS:]
        if len(last) + sum(len(row.token_ids) for row in rows) > MAX_TOKENS:
            yield from run()
            rows.clear()
        rows.append(row_behind(own, cache, last, len(exchange.answer)))
    yield from run()
