"""Features whose libraries are installed only on request."""

import importlib.util

from kvpack.errors import KvpackError

_MODULES = {
    "export": ("httpx",),
    "json": ("llguidance",),
    "langchain": ("langchain_core",),
    "llama-cpp": ("llama_cpp",),
    "llama-index": ("llama_index",),
    "lora": ("peft",),
    "mlx": ("mlx", "mlx_lm"),
    "ocr": ("rapidocr", "onnxruntime"),
    "old-office": ("xlrd", "oxmsg"),
    "plot": ("matplotlib",),
    "quantize": ("bitsandbytes", "torchao"),
    "ray": ("ray",),
    "serve": ("fastapi", "uvicorn", "prometheus_client", "llguidance", "watchfiles", "mcp", "httpx"),
}


def has_extra(extra: str) -> bool:
    return all(map(importlib.util.find_spec, _MODULES[extra]))


def require_extra(extra: str, what: str) -> None:
    if not has_extra(extra):
        raise KvpackError(f"{what} needs the {extra} extra. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    return f'In kvpack\'s folder, run: pip install ".[{extra}]"'
