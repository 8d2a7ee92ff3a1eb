"""Choose an engine and start it. Only the chosen one's libraries are imported."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from kvpack.engines.engine import Engine
from kvpack.engines.models import ModelSpec, cached_file, check_quantize, is_gguf, model_folder
from kvpack.errors import ModelError, OptionError
from kvpack.extras import require_extra
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress

NATIVE, TRANSFORMERS, LLAMA_CPP, MLX, VLLM = ENGINES = "native", "transformers", "llama.cpp", "mlx", "vllm"
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # Of NVIDIA's driver, of AMD's, and of WSL.

StartStock = Callable[[ModelIdentity | None, ModelSpec, Progress], Engine]


def check_engine(engine: str, spec: ModelSpec) -> None:
    """Refuse options that the engine does not take."""
    if engine not in ("auto", *ENGINES):
        raise OptionError(f"engine is {', '.join(ENGINES[:-1])} or {ENGINES[-1]}; got {engine!r}.")
    if engine in ("auto", TRANSFORMERS):
        return
    depths = (4, "4", 8, "8") if engine == NATIVE else ("none",)
    if spec.adapter or spec.dtype != "auto" or spec.quantize not in (None, *depths):
        kept = "has weights of 8 or 4 bits" if engine == NATIVE else "runs its weights as they are"
        raise OptionError(f"The {engine} engine {kept}. Leave out --adapter, --quantize and --dtype.")
    if spec.device not in ("auto", "cpu"):
        raise OptionError(f"The {engine} engine takes the device auto or cpu; got {spec.device!r}.")


def start_stock(own: ModelIdentity | None, spec: ModelSpec, progress: Progress) -> Engine:
    model, tokenizer = load_transformers(own, spec, progress)
    from kvpack.engines.transformers.engine import TransformersEngine

    return TransformersEngine(model, tokenizer)


def start_engine(
    engine: str, own: ModelIdentity | None, spec: ModelSpec, progress: Progress, stock: StartStock = start_stock
) -> Engine:
    """own is the model of the packs that the engine will read. stock starts the transformers engine."""
    check_engine(engine, spec)
    if engine == TRANSFORMERS or (engine == "auto" and not prefers_native(own, spec)):
        return stock(own, spec, progress)
    if engine == VLLM:
        require_extra("export", "The vllm engine")
        from kvpack.engines.vllm.engine import VllmEngine

        return VllmEngine(own)
    from kvpack.engines.array_engine import ArrayEngine
    from kvpack.engines.identity import check_checkpoint, check_design, own_tokenizer
    from kvpack.native.program import HEAD_SIZES

    unquantised = replace(spec, quantize=None)
    own = own or stock(None, unquantised, progress).identity
    found, bits = spec.for_pack(own), check_quantize(spec.quantize) or 8
    if engine in ("auto", NATIVE):
        from kvpack.engines.native import NativeLayers, UnsupportedError, supported_checkpoint

        try:
            checkpoint = supported_checkpoint(own, found, functools.partial(_download, found, progress), progress)
        except UnsupportedError:
            if engine == NATIVE:
                raise
            return stock(own, spec, progress)
        progress(f"Loading {found.name}", 0, 0)
        checkpoint.check(own)
        engine, layers = NATIVE, NativeLayers(checkpoint, own, bits)
    else:
        if is_gguf(found.name) != (engine == LLAMA_CPP):
            raise OptionError("llama.cpp runs only a GGUF, and MLX none. Name another model, or leave out --engine.")
        require_extra("llama-cpp" if engine == LLAMA_CPP else "mlx", f"The {engine} engine")
        check_design(own, engine)
        if own.head_size not in HEAD_SIZES:  # Both attend in the native kernel.
            raise ModelError(f"{engine} cannot read a pack with heads of {own.head_size} numbers. Use transformers.")
        progress(f"Loading {found.name}", 0, 0)
        layers = _other_layers(engine, found, progress)
        check_checkpoint(own, layers.weights(), layers.label)
    fewest = min(bits, *(each.bits for each in layers.weights().values()))
    if fewest < 8 and own.quantization in (None, "8"):
        progress(f"These packs were built from finer weights. At {fewest} bits they lose more than they state", 0, 0)
    # transformers cannot load what mlx-lm has quantised, so it then loads the packs' own model.
    stock_spec = ModelSpec(device=spec.device) if engine == MLX else unquantised
    tokenizer = own_tokenizer(own, layers.folder)
    return ArrayEngine(engine, layers, own, tokenizer, lambda: start_stock(own, stock_spec, progress))


def _other_layers(engine: str, spec: ModelSpec, progress: Progress) -> Any:
    if engine == LLAMA_CPP:
        from kvpack.engines.llama_cpp import LlamaLayers

        return LlamaLayers(spec, progress)
    from kvpack.engines.mlx import MlxLayers

    return MlxLayers(spec)


def prefers_native(own: ModelIdentity | None, spec: ModelSpec) -> bool:
    """On a CPU, unless the user has asked for the weights as they are."""
    if spec.adapter or spec.dtype != "auto" or spec.quantize == "none" or spec.device not in ("auto", "cpu"):
        return False
    # A pack that was fitted to NF4 weights follows those more closely than any others.
    if own is not None and own.quantization == "4" and str(spec.quantize) != "8" and not is_gguf(spec.name):
        return False
    return spec.device == "cpu" or not _has_gpu()


def _has_gpu() -> bool:
    """Importing torch takes seconds, so it is asked only where there may be one."""
    if sys.platform == "linux" and not any(map(os.path.exists, _GPU_FILES)) and "xpu" not in version("torch"):
        return False
    from kvpack.engines.transformers.devices import choose_device

    return choose_device("auto").type != "cpu"


def _download(spec: ModelSpec, progress: Progress) -> None:
    """Fetch the safetensors for the native engine. If this fails, transformers tries next, and explains why."""
    name = str(spec.name)
    pickled = (cached_file(name, f"pytorch_model.{each}", spec.revision) for each in ("bin", "bin.index.json"))
    if not (os.path.isdir(name) or any(pickled)):
        progress(f"Downloading {name} from Hugging Face, once", 0, 0)
        with suppress(OSError, ValueError):
            model_folder(name, spec.revision, ["*config.json", "model*.safetensors*"])


def load_transformers(own: ModelIdentity | None, spec: ModelSpec, progress: Progress) -> tuple[Any, Any]:
    """The packs' own model and tokenizer, at its revision, unless the spec names others."""
    spec = spec.for_pack(own) if own else spec
    from kvpack.engines.transformers.loading import load_for_packs

    return load_for_packs(own, spec, progress)
