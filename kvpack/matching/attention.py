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


def logits_of(q: Tensor, k: Tensor, softcap: float | None = None, *, buffer: Tensor | None = None) -> Tensor:
    """q [..., Q, D], k [..., S, D] -> [..., Q, S] in float32."""
    logits = torch.matmul(q, k.mT, out=buffer).float()
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, softcap: float | None = None) -> Partial:
    """q [Q, D], k and v [S, D], bias [S] or [Q, S]. Or each with [B, H] in front, over which the bias may broadcast."""
    if k.shape[-2] == 0:
        return Partial(torch.zeros_like(q, dtype=torch.float32), q.new_full(q.shape[:-1], NEVER, dtype=torch.float32))
    needs_gradient = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (q, k, v, bias))
    # The fused kernel shares out queries among the cores, so a few queries on many keys would get only one core.
    is_lopsided = q.dim() == 2 and len(q) < 16 and len(k) > 2048
    if (
        q.is_cpu
        and softcap is None
        and q.dtype == k.dtype == v.dtype != torch.float64
        and not (needs_gradient or is_lopsided)
    ):
        return _attend_fused(q, k, v, bias)
    return _attend_portable(q, k, v, bias, softcap)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Partial:
    """torch's private CPU kernel, the only one that returns the log-sum-exp.

    It gives no gradient for that, and checks little: zero keys kill the process, strided rows are misread, and so
    is a float32 bias beside float64 keys.
    """
    q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v))
    if q.dim() == 2:
        output, lse = _attend_fused(
            q[None, None], k[None, None], v[None, None], bias if bias is None else torch.atleast_2d(bias)
        )
        return Partial(output[0, 0], lse[0, 0])
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=1.0)
    return Partial(output.float(), lse)


def _attend_portable(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, softcap: float | None) -> Partial:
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


def blend(partials: Partial, log_weights: Tensor, sharpness: float) -> Partial:
    """Attention over several documents, stacked in front, whose mass is a weighted power mean of theirs.

    Adding the masses up would draw attention from the question with every document. With a sharpness above 1, a query
    also leans to the document in which it finds the most.
    """
    logits = sharpness * partials.lse + log_weights
    output = (logits.softmax(dim=0)[..., None] * partials.output).sum(dim=0)
    return Partial(output, logits.logsumexp(dim=0) / sharpness)


def stack(partials: list[Partial]) -> Partial:
    """Along a new first axis, such as the heads."""
    return Partial(torch.stack([p.output for p in partials]), torch.stack([p.lse for p in partials]))


def tile_rows(num_keys: int, device: torch.device) -> int:
    """How many queries to take at once: a tile stays in a CPU's cache, and is large enough to keep a GPU busy."""
    elements = 1 << 21 if device.type == "cpu" else 1 << 26
    return max(64, elements // max(num_keys, 1))
