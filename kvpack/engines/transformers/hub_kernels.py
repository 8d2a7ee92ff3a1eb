"""Keep transformers from downloading and running kernels from the hub, which a model's configuration can lead it to."""

import copy
from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig

from kvpack.engines.transformers.architecture import unsupported
from kvpack.engines.transformers.quantised import method_of

_SETTINGS = ("_attn_implementation_internal", "_experts_implementation_internal")
# Any other implementation can come from the hub. So does flash attention, where its package is not installed.
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "auto", "batched_mm", "grouped_mm")
# Only hub kernels multiply by weights in these formats. transformers can unpack the first kind on loading.
_UNPACKED = ("mxfp4", "mxfp8", "fp8", "metal")
_REFUSED = ("eetq", "nvfp4")


def refuse_hub_kernels(config: PreTrainedConfig) -> None:
    """Refuse a model that names a kernel on the hub, or whose weights cannot be read without one."""
    for own in _with_nested(config):
        if any("/" in str(getattr(own, setting, None)) for setting in _SETTINGS):
            raise unsupported(config, "it asks for code from the hub")
        if (method := method_of(own)) in _REFUSED or (method == "fbgemm_fp8" and torch.xpu.is_available()):
            raise unsupported(config, f"its {method} weights need code from the hub")


def without_hub_kernels(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy that asks only for what transformers has built in. from_pretrained also needs use_kernels=False."""
    config = copy.deepcopy(config)
    for own in _with_nested(config):
        for setting in _SETTINGS:
            if getattr(own, setting, None) not in _BUILT_IN:
                setattr(own, setting, None)
        if method_of(own) in _UNPACKED and isinstance(own.quantization_config, dict):
            own.quantization_config["dequantize"] = True
    return config


def _with_nested(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _with_nested(value)
