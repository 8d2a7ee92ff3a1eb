"""Attention in torch over one set of keys, in a form that can be merged with attention over another.

It takes one path on a CPU and another on a GPU. KVPACK_KERNELS=torch never compiles a kernel, and gpu runs torch's
path for a GPU on a CPU too. With triton, a CPU also runs the GPU's kernel, if TRITON_INTERPRET=1 is set.
"""

import os

import torch
from torch import Tensor

from kvpack.attention.arrays import Partial
from kvpack.errors import OptionError


def takes_cpu_path(device: torch.device) -> bool:
    """A CPU is fastest with few copies and small tiles. A GPU is fastest with few operations, however large."""
    return _chosen_kernels() in ("auto", "torch") and device.type == "cpu"


def takes_native_path(device: torch.device) -> bool:
    return _chosen_kernels() == "auto" and device.type == "cpu"


def takes_fused_path(device: torch.device) -> bool:
    return _chosen_kernels() == "triton" or (_chosen_kernels() == "auto" and device.type == "cuda")


def _chosen_kernels() -> str:
    chosen = os.environ.get("KVPACK_KERNELS") or "auto"
    if chosen not in ("auto", "torch", "gpu", "triton"):
        raise OptionError(f"KVPACK_KERNELS must be auto, torch, gpu or triton; got {chosen!r}.")
    return chosen


def tile_elements(device: torch.device) -> int:
    """How many logits to hold at once: a tile stays in a CPU's cache, and is large enough to keep a GPU busy."""
    return 1 << 21 if takes_cpu_path(device) else 1 << 26


def tile_rows(row_length: int, device: torch.device) -> int:
    return max(64, tile_elements(device) // max(row_length, 1))


def logits_of(q: Tensor, k: Tensor, softcap: float | None = None) -> Tensor:
    """q [..., Q, D], k [..., S, D] -> [..., Q, S].

    The product is taken in float32. bfloat16 would round a logit of 50 by up to 0.125, and so its weight by 13%.
    """
    logits = q.float() @ k.float().mT
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def rotate(x: Tensor, cos: Tensor, sin: Tensor, partners: Tensor) -> Tensor:
    """x [..., D], with cos and sin that broadcast against it."""
    return torch.addcmul(x * cos, x.index_select(-1, partners), sin)


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, softcap: float | None = None, scale: float = 1.0
) -> Partial:
    """q [n, Q, D], k and v [n, S, D] with S above 0, bias [n, 1, S] or [n, Q, S].

    A bias of log(m) lets one slot carry the mass of m similar tokens.
    """
    if _can_fuse(q, k, v, bias, softcap):
        return _attend_fused(q, k, v, bias, scale)
    if bias is not None and softcap is None:
        logits = torch.baddbmm(bias, q.float(), k.float().mT, alpha=scale)
    else:
        logits = logits_of(q if scale == 1 else q.float() * scale, k, softcap)
        logits = logits if bias is None else logits + bias
    return Partial(torch.bmm(logits.softmax(dim=-1), v.float()), logits.logsumexp(dim=-1))


def attend_in_tiles(q: Tensor, k: Tensor, v: Tensor, softcap: float | None = None) -> Partial:
    """As attend does, without ever holding the logits of all the queries."""
    rows = tile_rows(k.shape[:2].numel(), q.device)
    if rows >= q.shape[1] or _can_fuse(q, k, v, None, softcap):
        return attend(q, k, v, softcap=softcap)
    tiles = [attend(tile, k, v, softcap=softcap) for tile in q.split(rows, dim=1)]
    return Partial(*(torch.cat(each, dim=1) for each in zip(*tiles, strict=True)))


def _can_fuse(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, softcap: float | None) -> bool:
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (q, k, v, bias)):
        return False
    return softcap is None and q.dtype == k.dtype == v.dtype != torch.float64 and takes_cpu_path(q.device)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Partial:
    """torch's private CPU kernel, the only one that returns the log-sum-exp. Its logits are float32 in any dtype.

    It gives no gradient for the log-sum-exp, and checks little: zero keys kill the process, strided rows are misread,
    and so is a float32 bias beside float64 keys.
    """
    q, k, v = (each.unsqueeze(1) if each.stride(2) == 1 else each.contiguous().unsqueeze(1) for each in (q, k, v))
    mask = None if bias is None else bias.unsqueeze(1)
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)
    return Partial(output.squeeze(1).float(), lse.squeeze(1))


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both."""
    share_of_b = (b.lse - a.lse).sigmoid()
    return Partial(torch.lerp(a.output, b.output, share_of_b[..., None]), torch.logaddexp(a.lse, b.lse))
