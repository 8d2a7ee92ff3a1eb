"""Faster linear layers for a batch's step on a CPU. This changes the model, so only the server does it."""

import torch
from torch import Tensor

from kvpack.engines.transformers.identity import is_quantised_linear

# When x has 8 to 48 rows, MKL computes W xᵀ faster than x Wᵀ, by a tenth to twice depending on the CPU.
# With fewer or more rows it is slower.
_FEW_ROWS = range(8, 49)


class _WeightsFirst(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[..., in] -> [..., out]."""
        if input.shape[:-1].numel() not in _FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def favour_batches(model: torch.nn.Module) -> None:
    if torch.backends.mkl.is_available():
        for module in model.modules():
            if (
                type(module) is torch.nn.Linear
                and not is_quantised_linear(module)
                and module.weight.is_cpu
                and module.weight.dtype == torch.float32
            ):
                module.__class__ = _WeightsFirst
