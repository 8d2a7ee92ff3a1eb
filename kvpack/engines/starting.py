"""Choose an engine and start it. Only the chosen one's libraries are imported."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvpack.checks import given
from kvpack.engines.engine import Engine
from kvpack.engines.models import GGUF_SUFFIX, ModelSpec, locate_model
from kvpack.errors import OptionError
from kvpack.extras import require_extra
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress

TRANSFORMERS, LLAMA_CPP, MLX = "transformers", "llama.cpp", "mlx"


def chosen_engine(engine: str, loading: ModelSpec) -> str:
    if engine not in ("auto", TRANSFORMERS, LLAMA_CPP, MLX):
        raise OptionError(f"engine is {TRANSFORMERS}, {LLAMA_CPP} or {MLX}; got {engine!r}.")
    is_gguf = (loading.name or "").lower().endswith(GGUF_SUFFIX)
    engine = engine if engine != "auto" else LLAMA_CPP if is_gguf else TRANSFORMERS
    if is_gguf != (engine == LLAMA_CPP):
        raise OptionError(
            f"llama.cpp, and no other engine, runs a GGUF file: give both or neither, as -m FILE{GGUF_SUFFIX}."
        )
    if engine != TRANSFORMERS and (
        loading.adapter or loading.quantize not in (None, "none") or loading.dtype != "auto"
    ):
        raise OptionError(f"{engine} runs its weights as they are. Leave out --adapter, --quantize and --dtype.")
    if engine == LLAMA_CPP and loading.revision is not None:
        raise OptionError("A GGUF file has no revisions. Leave out --revision.")
    if engine != TRANSFORMERS and loading.device not in ("auto", "cpu"):
        raise OptionError(f"{engine} takes the device auto or cpu; got {loading.device!r}.")
    return engine


def check_compacting(engine: str, **options: Any) -> None:
    """Only transformers compacts a chat's older turns, so no other engine takes the options for that."""
    if engine != TRANSFORMERS and (names := given(**options)):
        raise OptionError(f"{engine} keeps all turns exact. Leave out {', '.join(names)}, or chat with transformers.")


def start_engine(engine: str, own: ModelIdentity | None, loading: ModelSpec, progress: Progress) -> Engine:
    """own is the model of the packs that it will read. transformers can do without, if the loading names a model."""
    if (engine := chosen_engine(engine, loading)) == TRANSFORMERS:
        return transformers_engine(*load_transformers(own, loading, progress))
    assert own is not None
    require_extra("llama-cpp" if engine == LLAMA_CPP else "mlx", f"The {engine} engine")
    from kvpack.engines.guests.engine import GuestEngine
    from kvpack.engines.guests.identity import check_design, own_tokenizer

    check_design(own, engine)
    if engine == LLAMA_CPP:
        from kvpack.engines.llama_cpp.layers import LlamaLayers

        progress(f"Loading {loading.name}", 0, 0)
        layers = LlamaLayers(Path(str(loading.name)))
        return GuestEngine(engine, layers, own_tokenizer(own, layers.path.parent), own)
    from kvpack.engines.mlx.layers import MlxLayers

    name, revision, _ = locate_model(own, loading.name, loading.revision, None)
    progress(f"Loading {name}", 0, 0)
    mlx = MlxLayers(name, revision, on_cpu=loading.device == "cpu")
    return GuestEngine(engine, mlx, own_tokenizer(own, mlx.path), own)


def load_transformers(own: ModelIdentity | None, loading: ModelSpec, progress: Progress) -> tuple[Any, Any]:
    """The packs' own model and tokenizer, at its revision, unless the loading names others."""
    spec = loading.for_pack(own) if own else loading
    from kvpack.engines.transformers.devices import choose_device, lock_of
    from kvpack.engines.transformers.loading import load_model

    with lock_of(choose_device("auto" if spec.device == "spread" else spec.device)):
        return load_model(**asdict(spec), progress=progress)


def transformers_engine(model: Any, tokenizer: Any) -> Engine:
    from kvpack.engines.transformers.engine import TransformersEngine

    return TransformersEngine(model, tokenizer)
