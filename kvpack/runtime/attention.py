"""The attention function that kvpack registers with transformers."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvpack.matching.attention import Partial, attend, merge
from kvpack.runtime.cache import Handle
from kvpack.runtime.context import Queries


def attention(
    own: str, module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """query [B, H × G, N, D] -> [B, N, H × G, D]. Without a pack, the model's own implementation runs."""
    if not isinstance(key, Handle):
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return ALL_ATTENTION_FUNCTIONS.get_interface(own, eager)(module, query, key, value, attention_mask, **kwargs)

    context, step = key.cache.context, key.cache.step
    assert step is not None
    batch_size, _, num_new, head_size = query.shape
    num_heads = key.states.shape[1]
    scaling = kwargs.get("scaling") or head_size**-0.5
    # transformers 5.17 lets Gemma 2 run under sdpa, which ignores the cap. A pack follows the model as it runs.
    softcap = None if own == "sdpa" else kwargs.get("softcap")

    q = (query * scaling).reshape(batch_size, num_heads, -1, head_size)
    group = q.shape[2] // num_new
    mask = step.masks[context.architecture.windows[key.layer]].to(q.device)
    live = attend(q, key.states, value.states, mask, softcap)
    if (sinks := kwargs.get("s_aux")) is not None:
        sink_lse = sinks.float().view(1, num_heads, group).repeat_interleave(num_new, dim=2)
        live = merge(live, Partial(torch.zeros_like(live.output), sink_lse))

    queries = Queries(_fold(q), step.positions.to(q.device), step.rows.to(q.device), softcap, module)
    output = step.attend(key.layer, queries, Partial(_fold(live.output), _fold(live.lse)))
    output = output.view(num_heads, batch_size, group, num_new, head_size).permute(1, 3, 0, 2, 4)
    return output.reshape(batch_size, num_new, -1, head_size).to(query.dtype), None


def _fold(tensor: Tensor) -> Tensor:
    """[B, H, G × N, ...] -> [H, B × G × N, ...]."""
    return tensor.transpose(0, 1).flatten(1, 2)
