"""Choose an engine and start it. Only the chosen one's libraries are imported."""

from typing import Any

from kvpack.checks import given
from kvpack.engines.engine import Engine
from kvpack.engines.models import ModelSpec, is_gguf
from kvpack.errors import OptionError
from kvpack.extras import has_extra, require_extra
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress

TRANSFORMERS, LLAMA_CPP, MLX = "transformers", "llama.cpp", "mlx"


def chosen_engine(engine: str, spec: ModelSpec) -> str:
    """The engine that "auto" stands for. Refuses options that the engine does not take."""
    if engine not in ("auto", TRANSFORMERS, LLAMA_CPP, MLX):
        raise OptionError(f"engine is {TRANSFORMERS}, {LLAMA_CPP} or {MLX}; got {engine!r}.")
    if engine == "auto":
        engine = LLAMA_CPP if is_gguf(spec.name) and has_extra("llama-cpp") else TRANSFORMERS
    if engine != TRANSFORMERS and (spec.adapter or spec.quantize not in (None, "none") or spec.dtype != "auto"):
        raise OptionError(f"{engine} runs its weights as they are. Leave out --adapter, --quantize and --dtype.")
    if engine != TRANSFORMERS and spec.device not in ("auto", "cpu"):
        raise OptionError(f"{engine} takes the device auto or cpu; got {spec.device!r}.")
    return engine


def check_compacting(engine: str, **options: Any) -> None:
    """Only transformers compacts a chat's older turns, so no other engine takes the options for that."""
    if engine != TRANSFORMERS and (names := given(**options)):
        raise OptionError(f"{engine} keeps all turns exact. Leave out {', '.join(names)}, or chat with transformers.")


def start_engine(engine: str, own: ModelIdentity | None, spec: ModelSpec, progress: Progress) -> Engine:
    """own is the model of the packs that the engine will read. Only transformers can start without one."""
    if (engine := chosen_engine(engine, spec)) == TRANSFORMERS:
        model, tokenizer = load_transformers(own, spec, progress)
        from kvpack.engines.transformers.engine import TransformersEngine

        return TransformersEngine(model, tokenizer)
    assert own is not None
    require_extra("llama-cpp" if engine == LLAMA_CPP else "mlx", f"The {engine} engine")
    from kvpack.engines.array_engine import ArrayEngine
    from kvpack.engines.identity import check_design

    check_design(own, engine)
    spec = spec.for_pack(own)
    if is_gguf(spec.name) != (engine == LLAMA_CPP):
        raise OptionError("llama.cpp runs only a GGUF, and MLX none. Give another -m, or leave out --engine.")
    progress(f"Loading {spec.name}", 0, 0)
    if engine == LLAMA_CPP:
        from kvpack.engines.llama_cpp import LlamaLayers

        return ArrayEngine(engine, LlamaLayers(spec, progress), own)
    from kvpack.engines.mlx import MlxLayers

    return ArrayEngine(engine, MlxLayers(spec), own)


def load_transformers(own: ModelIdentity | None, spec: ModelSpec, progress: Progress) -> tuple[Any, Any]:
    """The packs' own model and tokenizer, at its revision, unless the spec names others."""
    spec = spec.for_pack(own) if own else spec
    from kvpack.engines.transformers.loading import load_for_packs

    return load_for_packs(own, spec, progress)
