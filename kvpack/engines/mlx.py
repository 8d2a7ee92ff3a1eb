"""The layers of an mlx-lm model. They are handed a cache that leads their attention to kvpack."""

import functools
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.utils import load_config, load_model

from kvpack.attention.arrays import Array
from kvpack.engines.array_engine import Attend, Row
from kvpack.engines.identity import Weight
from kvpack.engines.models import ModelSpec, model_folder
from kvpack.errors import ModelError
from kvpack.format.slots import Floats, Integers

_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


class MlxLayers:
    """Threads may share it, and run one after another."""

    xp: Any = mx

    def __init__(self, spec: ModelSpec) -> None:
        self.label = name = str(spec.name)
        self._lock, self._device = threading.Lock(), mx.cpu if spec.device == "cpu" else mx.default_device()
        try:
            self.folder = model_folder(name, spec.revision, _FILES)
            self.model, config = load_model(self.folder, model_config=_rope_settings(load_config(self.folder)))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise ModelError(f"mlx-lm cannot load {name}: {cause}. Check the name, and the connection.") from error
        mx.eval(self.model.state)
        ends = config.get("eos_token_id")
        self.max_positions = config.get("max_position_embeddings", 0)
        self.stop_ids = set(ends) if isinstance(ends, list) else {ends} - {None}
        sys.modules[type(self.model).__module__].scaled_dot_product_attention = _attention  # type: ignore[attr-defined]

    def weights(self) -> dict[str, Weight]:
        modules, weights = dict(self.model.named_modules()), {}
        for name, array in tree_flatten(self.model.parameters()):
            owner, _, kind = name.rpartition(".")
            module = modules[owner]
            if kind == "weight" and "scales" in module:
                shape = (len(array), array.shape[1] * 32 // module.bits)
                weights[name] = Weight(shape, module.bits, functools.partial(_sample_quantised, module, shape[1]))
            elif kind in ("weight", "bias"):
                weights[name] = Weight(array.shape, 16, functools.partial(_sample, array))
        return weights

    def run(self, rows: Sequence[Row], attend: Attend) -> list[Floats | None]:
        """Rows of the same length share a pass, so all the rows that are writing an answer take one."""
        logits: list[Floats | None] = [None] * len(rows)
        with self._lock, mx.stream(self._device):
            for length in {len(row.token_ids) for row in rows}:
                alike = [number for number, row in enumerate(rows) if len(row.token_ids) == length]
                offset = mx.array([rows[number].position for number in alike])
                caches = [_Cache(offset, layer, alike, attend) for layer in range(len(self.model.layers))]
                states = self.model.model(mx.array([list(rows[number].token_ids) for number in alike]), caches)
                if any(rows[number].wants_logits for number in alike):
                    head = self.model.get("lm_head", self.model.model.embed_tokens.as_linear)
                    for number, own in zip(alike, np.array(head(states[:, -1]).astype(mx.float32)), strict=True):
                        logits[number] = own if rows[number].wants_logits else None
        return logits

    def compute(self, arrays: Sequence[Array]) -> None:
        """Only the thread that made an array can compute it."""
        with self._lock:
            mx.eval(arrays)


@dataclass(frozen=True)
class _Cache:
    """One layer's cache for one pass. It holds nothing: it gives the rows their positions, and carries `attend`."""

    offset: Any
    layer: int
    rows: list[int]
    attend: Attend

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Array, Array]:
        return keys, values

    def make_mask(self, *args: Any, **kwargs: Any) -> None:
        return None


def _attention(
    queries: Array, keys: Array, values: Array, cache: Any, scale: float, *args: Any, **kwargs: Any
) -> Array:
    """With any other cache, the model runs as it always does."""
    if not isinstance(cache, _Cache):
        return scaled_dot_product_attention(queries, keys, values, cache, scale, *args, **kwargs)
    q, k, v = (each.astype(mx.float32) for each in (queries, keys, values))
    outputs = [cache.attend(cache.layer, row, q[at] * scale, k[at], v[at]) for at, row in enumerate(cache.rows)]
    return mx.stack(outputs).astype(queries.dtype)


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm 0.32 does not look where transformers 5 saves the rotary settings, and would take its defaults."""
    if not (own := config.get("rope_parameters")):
        return {}
    return {"rope_theta": own["rope_theta"], "rope_scaling": None if own.get("rope_type") == "default" else own}


def _sample(array: Array, places: Integers) -> Floats:
    return np.array(array.reshape(-1)[mx.array(places)].astype(mx.float32))


def _sample_quantised(module: Any, width: int, places: Integers) -> Floats:
    rows, columns = np.divmod(places, width)
    index = mx.array(rows)
    biases = None if module.get("biases") is None else module.biases[index]
    whole = mx.dequantize(
        module.weight[index], module.scales[index], biases, module.group_size, module.bits, module.mode
    )
    return np.array(whole.astype(mx.float32))[np.arange(len(rows)), columns]
