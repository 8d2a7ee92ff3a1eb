"""The attention function that kvpack registers with transformers."""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvpack.engines.transformers.cache import Handle


def attention(
    own: str, module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """query [B, H × G, N, D] -> [B, N, H × G, D]. Without a pack, the model's own implementation runs."""
    if not isinstance(key, Handle):
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        module = _AsLoaded(module, own) if "flash" in own else module
        return ALL_ATTENTION_FUNCTIONS.get_interface(own, eager)(module, query, key, value, attention_mask, **kwargs)

    assert key.cache.step is not None
    options = {
        "scale": kwargs.get("scaling") or query.shape[-1] ** -0.5,
        # transformers 5.17 lets Gemma 2 run under sdpa, which ignores the cap. A pack follows the model as it runs.
        "softcap": None if own == "sdpa" else kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
        "module": module,
    }
    # Autocast would take the logits in 16 bits.
    device_type = query.device.type
    with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
        output = key.cache.step.attend(key.layer, key.cache.widened(query), key.states, value.states, **options)
    return output[..., : query.shape[-1]].contiguous(), None


class _AsLoaded:
    """A module whose configuration names its own attention again. transformers finds the flash kernel by that name."""

    def __init__(self, module: torch.nn.Module, own: str) -> None:
        self._module, self.config = module, object.__new__(type(module.config))
        vars(self.config).update(vars(module.config), _attn_implementation_internal=own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
