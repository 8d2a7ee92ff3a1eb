"""Quantised weights: making them on loading, and sampling them for a model's identity."""

import functools
import importlib.util
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedConfig, TorchAoConfig

from kvpack.engines.fingerprints import SAMPLE_STRIDE, SAMPLES_PER_TENSOR

_KNOWN = "_kvpack_samples"  # On a quantised weight. Whatever changes one, such as merging an adapter, makes a new one.


def import_bitsandbytes() -> None:
    """On some CPUs, version 0.51 fetches a kernel from the hub as it is imported. Without `kernels` it uses its own."""
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    modules: dict[str, Any] = sys.modules
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), modules.get("kernels")
    log.disabled, modules["kernels"] = True, None
    try:
        importlib.import_module("bitsandbytes.backends.cpu.ops")
    finally:
        log.disabled, modules["kernels"] = False, kernels
        if kernels is None:
            del modules["kernels"]


def quantization_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig | TorchAoConfig:
    """Only the weights are rounded. bitsandbytes' 8 bits also round the activations, whose noise no pack can follow."""
    if bits == 8:
        from torchao.quantization import Int8WeightOnlyConfig

        return TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def method_of(config: PreTrainedConfig) -> str | None:
    """The library that a model's weights are quantised with, such as "gptq"."""
    own = getattr(config, "quantization_config", None)
    method = own.get("quant_method", "bitsandbytes") if isinstance(own, dict) else getattr(own, "quant_method", None)
    return getattr(method, "value", method)


def bits_of(config: PreTrainedConfig) -> int | None:
    """The bits of a checkpoint's quantised weights. Where it does not say, 4, so that no model is refused wrongly."""
    if not (own := getattr(config, "quantization_config", None)):
        return None
    own = own if isinstance(own, dict) else own.to_dict()
    if own.get("dequantize"):  # They are unpacked on loading.
        return None
    groups = [
        group.get("weights") or {} for group in (own.get("config_groups") or {}).values() if isinstance(group, dict)
    ]
    is_8 = own.get("load_in_8bit") or "fp8" in str(own.get("quant_method"))
    return own.get("bits") or min((group.get("num_bits", 4) for group in groups), default=8 if is_8 else 4)


@functools.cache
def sample_indices(size: int, device: torch.device) -> Tensor:
    return torch.arange(1, SAMPLES_PER_TENSOR + 1, device=device) * SAMPLE_STRIDE % size


def is_quantised_linear(module: Any) -> bool:
    if not isinstance(getattr(module, "in_features", None), int) or not hasattr(module, "out_features"):
        return False
    weight = module._parameters.get("weight")
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.element_size() > 1
    return not is_plain or hasattr(module, "quantization_scheme")


def sample_linear(module: Any, dtype: torch.dtype) -> Tensor:
    """Samples of a quantised layer's matrix. Each library packs it otherwise, but all can multiply by it."""
    tensors = [*module._parameters.values(), *module._buffers.values()]
    stored = max((each for each in tensors if each is not None), key=lambda each: each.numel())
    if (known := getattr(stored, _KNOWN, None)) is None:
        places = sample_indices(module.in_features * module.out_features, stored.device)
        inputs = torch.zeros(len(places) + 1, module.in_features, dtype=dtype, device=stored.device)
        inputs[torch.arange(len(places)), places % module.in_features] = 1
        bias, module.bias = getattr(module, "bias", None), None
        try:
            known = module(inputs)[torch.arange(len(places)), places // module.in_features].to("cpu", torch.bfloat16)
        finally:
            module.bias = bias
        setattr(stored, _KNOWN, known)
    return known


def remember_originals(model: torch.nn.Module, find_file: Callable[[str], Path | None]) -> None:
    """Give each layer that was just quantised the samples of its weights in the checkpoint.

    The model then has the identity of the unquantised one. Samples of the rounded weights could not show that: the
    rounding is larger than what a fine-tune changes.
    """
    index = find_file("model.safetensors.index.json")
    names = set(json.loads(index.read_text())["weight_map"].values()) if index else ["model.safetensors"]
    files = [safe_open(path, "pt") for path in map(find_file, names) if path is not None]
    keys = {key: file for file in files for key in file.keys()}  # noqa: SIM118 (It is no dict.)
    for path, module in model.named_modules():
        if is_quantised_linear(module) and (key := _key_of(f"{path}.weight", keys)):
            stored, size = keys[key].get_slice(key), module.in_features * module.out_features
            places = sample_indices(size, torch.device("cpu")).tolist()
            # GPT-2's layers hold their matrices transposed.
            is_turned = getattr(module, "source_cls", None) not in (None, torch.nn.Linear)
            if stored.get_shape() == [module.out_features, module.in_features] and not is_turned:
                samples = [
                    stored[row : row + 1][0, column]
                    for row, column in (divmod(at, module.in_features) for at in places)
                ]
                setattr(module.weight, _KNOWN, torch.stack(samples).bfloat16())


def _key_of(name: str, keys: dict[str, Any]) -> str | None:
    """A multimodal checkpoint may have its wrappers in another order than the loaded model."""
    if name in keys:
        return name
    words = set(name.split(".")) - {"model", "language_model"}
    ending = name[name.find("layers.") :]
    found = [key for key in keys if key.endswith(ending) and set(key.split(".")) - {"model", "language_model"} == words]
    return found[0] if len(found) == 1 else None
