"""The layers of an mlx-lm model. They are handed a cache that leads their attention to kvpack."""

import functools
import sys
import threading
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.utils import load_config, load_model

from kvpack.attention.arrays import Array
from kvpack.engines.array_engine import attend
from kvpack.engines.identity import Weight
from kvpack.engines.models import ModelSpec, model_folder, stop_ids_in
from kvpack.errors import ModelError, cause_of
from kvpack.format.slots import Floats, Integers
from kvpack.native.program import Pass

_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


class MlxLayers:
    """Threads may share it, and run one after another."""

    takes_rotations = False

    def __init__(self, spec: ModelSpec) -> None:
        self.label = name = str(spec.name)
        self._lock, self._device = threading.Lock(), mx.cpu if spec.device == "cpu" else mx.default_device()
        try:
            self.folder = model_folder(name, spec.revision, _FILES)
            self.model, config = load_model(self.folder, model_config=_rope_settings(load_config(self.folder)))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            cause = cause_of(error)
            raise ModelError(f"mlx-lm cannot load {name}: {cause}. Check the name, and the connection.") from error
        mx.eval(self.model.state)
        self.max_positions = config.get("max_position_embeddings", 0)
        self.stop_ids = stop_ids_in(config.get("eos_token_id"))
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

    def run(self, own: Pass) -> Floats:
        """The model gets each token as a sequence of its own. Only attention links tokens, and kvpack does that."""
        with self._lock, mx.stream(self._device):
            offset = mx.array([row.position + at for row in own.rows for at in range(len(row.token_ids))])
            caches = [_Cache(offset, layer, own) for layer in range(len(self.model.layers))]
            states = self.model.model(mx.array(own.token_ids)[:, None], caches)[mx.array(own.picked), 0]
            head = self.model.get("lm_head", self.model.model.embed_tokens.as_linear)
            return _floats(head(states)) if len(own.picked) else np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class _Cache:
    """One layer's cache for one pass. It holds nothing: it gives the tokens their positions, and carries the pass."""

    offset: Any
    layer: int
    own: Pass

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
    q, k, v = (_floats(each[:, :, 0]) for each in (queries, keys, values))
    return mx.array(attend(cache.own, cache.layer, q, k, v, scale))[:, :, None].astype(queries.dtype)


def _floats(array: Array) -> Floats:
    return np.array(array.astype(mx.float32))


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm 0.32 does not look where transformers 5 saves the rotary settings, and would take its defaults."""
    if not (own := config.get("rope_parameters")):
        return {}
    return {"rope_theta": own["rope_theta"], "rope_scaling": None if own.get("rope_type") == "default" else own}


def _sample(array: Array, places: Integers) -> Floats:
    return _floats(array.reshape(-1)[mx.array(places)])


def _sample_quantised(module: Any, width: int, places: Integers) -> Floats:
    rows, columns = np.divmod(places, width)
    index = mx.array(rows)
    biases = None if module.get("biases") is None else module.biases[index]
    whole = mx.dequantize(
        module.weight[index], module.scales[index], biases, module.group_size, module.bits, module.mode
    )
    return _floats(whole)[np.arange(len(rows)), columns]
