"""Attention over one set of keys at a time, in a form that can be merged with attention over another."""

from typing import NamedTuple

import torch
from torch import Tensor

# Stands for the log of zero. Unlike -inf it survives subtraction, so a query that sees no key yields no NaN.
NEVER = -1e30


class Partial(NamedTuple):
    """Attention over some of the keys: output [..., Q, D] and the log-sum-exp of the logits [..., Q], in float32."""

    output: Tensor
    lse: Tensor


def logits_of(q: Tensor, k: Tensor, softcap: float | None = None) -> Tensor:
    """q [..., Q, D], k [..., S, D] -> [..., Q, S] in float32."""
    logits = (q @ k.mT).float()
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, softcap: float | None = None) -> Partial:
    """q [..., Q, D], k and v [..., S, D], bias broadcast to [..., Q, S]."""
    if k.shape[-2] == 0:
        return Partial(torch.zeros_like(q, dtype=torch.float32), q.new_full(q.shape[:-1], NEVER, dtype=torch.float32))
    logits = logits_of(q, k, softcap)
    if bias is not None:
        # A bias of log(n) lets one slot carry the mass of n similar tokens.
        logits += bias
    weights = logits.softmax(dim=-1)
    # The largest weight is exp(largest logit - lse), which saves a second pass of exponentials.
    return Partial((weights.to(v.dtype) @ v).float(), logits.amax(dim=-1) - weights.amax(dim=-1).log())


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both."""
    share_of_b = (b.lse - a.lse).sigmoid()
    return Partial(torch.lerp(a.output, b.output, share_of_b[..., None]), torch.logaddexp(a.lse, b.lse))


def stack(partials: list[Partial]) -> Partial:
    """One result a head -> [H, Q, D] and [H, Q]."""
    return Partial(torch.stack([p.output for p in partials]), torch.stack([p.lse for p in partials]))


def tile_rows(num_keys: int, device: torch.device) -> int:
    """How many queries to take at once: a tile stays in a CPU's cache, and is large enough to keep a GPU busy."""
    elements = 1 << 21 if device.type == "cpu" else 1 << 26
    return max(64, elements // max(num_keys, 1))
