"""Keep queries turning at the frequencies that the stored keys were made with.

`model.to(torch.bfloat16)` rounds the rotary frequencies along with the weights. The model alone hardly notices, since
its keys and queries turn alike. Against stored keys, an error of 0.4% is several radians after a thousand tokens.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch

_ORIGINAL = "original_inv_freq"


def rotary_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, module in model.named_modules():
        if any(buffer.endswith(_ORIGINAL) for buffer in module._buffers):
            yield name, module


def frequencies_of(model: torch.nn.Module) -> dict[str, list[float]]:
    """The unscaled buffers: dynamic and LongRoPE models overwrite their working copy as they run."""
    return {
        f"{path}.{name}": buffer.tolist()
        for path, module in rotary_modules(model)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if name.endswith(_ORIGINAL)
    }


def twin_with(frequencies: dict[str, list[float]], path: str, module: Any) -> Any:
    """A copy of a rotary module that has these frequencies, or None if they are its own."""
    wanted = {name: frequencies[f"{path}.{name}"] for name in module._buffers if f"{path}.{name}" in frequencies}
    if all(module._buffers[name].tolist() == values for name, values in wanted.items()):
        return None
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    for name, values in wanted.items():
        for buffer in (name, name.replace(_ORIGINAL, "inv_freq")):
            twin._buffers[buffer] = torch.tensor(values, device=module._buffers[name].device)
    return twin
