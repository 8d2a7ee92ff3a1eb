"""Load a model and its tokenizer, refusing early what will not work."""

import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig, PreTrainedConfig, TorchAoConfig

from kvpack.engines.checkpoint import gguf_checkpoint
from kvpack.engines.gguf.design import config_of
from kvpack.engines.gguf.files import read_table
from kvpack.engines.gguf.names import download, locate
from kvpack.engines.gguf.vocabulary import tokenizer_of
from kvpack.engines.identity import keep_tokenizer, own_tokenizer, tokenizer_file
from kvpack.engines.models import (
    GGUF,
    LARGE_DEFAULT,
    SMALL_DEFAULT,
    Loading,
    ModelSpec,
    cached_commit,
    cached_file,
    check_quantize,
    check_revision,
    default_model,
    is_gguf,
    local_file,
    portable_name,
    shards_of,
)
from kvpack.engines.prompt import fast_tokenizer
from kvpack.engines.transformers.architecture import (
    check_config,
    empty_model,
    loader_for,
    method_of,
    unwrap,
    weight_bytes,
    without_hub_kernels,
)
from kvpack.engines.transformers.devices import check_dtype, choose_device, choose_dtype, lock_of, require_memory
from kvpack.engines.transformers.identity import remember_originals
from kvpack.engines.transformers.widening import config_from, stand_in_for, widened_model
from kvpack.errors import OUT_OF_MEMORY, ModelError, OptionError, cause_of, is_out_of_memory
from kvpack.extras import require_extra
from kvpack.format.header import ModelIdentity
from kvpack.progress import Progress, silent

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja")


def load_model(name: str | None = None, *, progress: Progress = silent, **loading: Unpack[Loading]) -> tuple[Any, Any]:
    """A stock transformers model and its tokenizer, from the hub, a folder or a GGUF. No code from the hub runs."""
    spec = ModelSpec(name := str(name or default_model()), **loading)
    with lock_of(_first_device(spec)):
        config, tokenizer = load_tokenizer(name, spec.revision)
        return load_weights(spec, config, progress), tokenizer


def load_for_packs(own: ModelIdentity | None, spec: ModelSpec, progress: Progress) -> tuple[Any, Any]:
    """As load_model. But a GGUF of the model that built the packs gets that model's tokenizer and identity."""
    if own is None or own.quantization == GGUF or not is_gguf(spec.name):
        return load_model(**asdict(spec), progress=progress)
    with lock_of(_first_device(spec)):
        check_config(config := load_config(str(spec.name), spec.revision))
        checkpoint = gguf_checkpoint(download(locate(str(spec.name), spec.revision), progress))
        tokenizer = own_tokenizer(own, checkpoint.folder).in_transformers
        stand_in_for(own, model := load_weights(spec, config, progress), tokenizer, checkpoint)
        return model, tokenizer


def load_config(name: str, revision: str | None) -> PreTrainedConfig:
    if is_gguf(name):
        located = locate(name, revision)
        return config_from(config_of(read_table(located)), located.name)
    check_revision(name, revision)
    lacks_config = os.path.isdir(name) and not local_file(name, "config.json", None)
    if lacks_config and (files := sorted(Path(name).glob("*.gguf"))):
        raise ModelError(f"{name} is a folder of GGUF files. Name one of them, as in: -m {files[0]}")
    with _explained(name, revision):
        return _fetch(AutoConfig, name, revision)


def load_tokenizer(name: str, revision: str | None) -> tuple[PreTrainedConfig, Any]:
    """The small files of a model: enough to tell whether it is supported and whether a document fits."""
    check_config(config := load_config(name, revision))
    if is_gguf(name):
        tokenizer = tokenizer_of(read_table(located := locate(name, revision))).in_transformers
        keep_tokenizer(tokenizer, next(iter(located.paths), None))
        return config, tokenizer
    with _explained(name, revision):
        tokenizer = fast_tokenizer(_fetch(AutoTokenizer, name, revision))
        # Without its files, transformers makes a tokenizer of nothing but special tokens, or one without its template.
        if not (os.path.isdir(name) or _is_whole(tokenizer, name, revision)):
            with suppress(OSError):
                downloaded = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
                tokenizer = fast_tokenizer(downloaded)
    if not _has_words(tokenizer):
        remedy = (
            "Copy its tokenizer's files there." if os.path.isdir(name) else "Connect, so that its download can finish."
        )
        raise ModelError(f"{name} is incomplete: it has no tokenizer. {remedy}")
    if getattr(tokenizer, "is_fast", False):
        keep_tokenizer(tokenizer, tokenizer_file(name, revision))
    return config, tokenizer


def _has_words(tokenizer: Any) -> bool:
    return len(tokenizer) - len(tokenizer.added_tokens_decoder) > 20


def _is_whole(tokenizer: Any, name: str, revision: str | None) -> bool:
    """A tokenizer may lack a template only if the hub's cache knows about every file that could hold one."""
    are_known = (try_to_load_from_cache(name, file, revision=revision) is not None for file in _TEMPLATE_FILES)
    return _has_words(tokenizer) and bool(tokenizer.chat_template or all(are_known))


def load_weights(spec: ModelSpec, config: PreTrainedConfig, progress: Progress = silent) -> Any:
    name, revision, adapter, bits = str(spec.name), spec.revision, spec.adapter, check_quantize(spec.quantize)
    check_dtype(spec.dtype)
    is_spread, device = spec.device == "spread", _first_device(spec)
    device_map = "auto" if is_spread else device
    if device.type == "mps":  # transformers would copy the weights there from several threads, which MPS cannot take.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    if bits or adapter is not None or method_of(config):
        _import_bitsandbytes()  # Before transformers or peft do.
    if is_gguf(name) and (bits or adapter is not None):
        raise OptionError(f"{name} is a GGUF, whose weights are used as they are. Leave out --quantize and --adapter.")
    if adapter is not None:
        _check_adapter(adapter, progress)
    if bits:
        if method_of(config):
            raise OptionError(f"{name} is quantised already. Leave out --quantize.")
        require_extra("quantize", "Quantising")
    with _explained(name, revision):
        empty = empty_model(config)
        dtype = choose_dtype(spec.dtype, device, weight_bytes(empty, torch.float32, bits))
        if is_gguf(name):  # Its weights pass through the host's memory.
            remedy = (
                "Here a GGUF's weights are widened to 16 bits. Choose a smaller model, or build on a larger machine."
            )
            for each in {torch.device("cpu"), *([] if is_spread else [device])}:
                require_memory(each, weight_bytes(empty, dtype), name, remedy)
            located = download(locate(name, revision), progress)
            progress(f"Loading {name}", 0, 0)
            model, report = widened_model(gguf_checkpoint(located), dtype, device_map)
            found = located.name, located.revision
        else:
            if not is_spread:
                remedy = "Choose a smaller model, --quantize 4, or --device spread to use several GPUs."
                require_memory(device, weight_bytes(empty, dtype, bits), name, remedy)
            if not has_weights(name, revision):
                progress(f"Downloading {describe_download(name, empty)}", 0, 0)
            progress(f"Loading {name}", 0, 0)
            options = {"quantization_config": _quantization_config(bits, dtype)} if bits else {}
            model, report = _fetch(
                loader_for(config),
                name,
                revision,
                config=without_hub_kernels(config),
                use_kernels=False,  # transformers 5.27 would replace layers with kernels from the hub.
                dtype=dtype,
                device_map=device_map,
                output_loading_info=True,
                **options,
            )
            found = portable_name(name), cached_commit(name, revision)
        if bits:
            remember_originals(model, name, revision)
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ModelError(f"{name} lacks weights such as {min(report['missing_keys'])}. Choose a causal language model.")
    if adapter is not None:
        from peft import PeftModel

        with _explained(adapter, None):
            model = PeftModel.from_pretrained(model, adapter)
    # A pack records this, to load the same model again.
    unwrap(model)._kvpack_spec = ModelSpec(*found, adapter and portable_name(adapter), quantize=bits)
    return model.eval()


def _first_device(spec: ModelSpec) -> torch.device:
    return choose_device("auto" if spec.device == "spread" else spec.device)


def _fetch(loader: Any, name: str, revision: str | None, **options: Any) -> Any:
    """A model that has been downloaded is used as it is. Without a network, asking the hub would take minutes."""
    options |= {"revision": revision, "trust_remote_code": False}
    if _is_downloaded(name, revision):
        with suppress(OSError):  # The download may have been cut short.
            return loader.from_pretrained(name, local_files_only=True, **options)
    return loader.from_pretrained(name, **options)


def _is_downloaded(name: str, revision: str | None) -> bool:
    return any(cached_file(name, file, revision) for file in _WEIGHT_FILES)


def has_weights(name: str, revision: str | None) -> bool:
    """Whether a model's weights are on this machine, with every shard."""
    if is_gguf(name):
        return bool(locate(name, revision).paths)
    if shards := shards_of(name, revision):
        return all(local_file(name, file, revision) for file in shards)
    return any(local_file(name, file, revision) for file in _WEIGHT_FILES)


def describe_download(name: str, empty: Any) -> str:
    size = empty.num_parameters() * (empty.config.dtype or torch.float32).itemsize
    smaller = f"; -m {SMALL_DEFAULT} is smaller and quicker" if name == LARGE_DEFAULT else ""
    return f"{name} (about {size / 1e9:.1f} GB{smaller}) from Hugging Face, once"


def _check_adapter(adapter: str, progress: Progress) -> None:
    require_extra("lora", "An adapter")
    from peft import PeftConfig

    if not os.path.isdir(adapter) and not cached_file(adapter, "adapter_config.json", None):
        progress(f"Downloading the adapter {adapter}", 0, 0)
    with _explained(adapter, None):
        PeftConfig.from_pretrained(adapter)


def _import_bitsandbytes() -> None:
    """On some CPUs, bitsandbytes 0.51 fetches a kernel from the hub on import, unless `kernels` is missing."""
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


def _quantization_config(bits: int, dtype: torch.dtype) -> BitsAndBytesConfig | TorchAoConfig:
    """Only the weights are rounded. bitsandbytes' 8 bits also round the activations, whose noise no pack can follow."""
    if bits == 8:
        from torchao.quantization import Int8WeightOnlyConfig

        return TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """transformers explains a failed load in a page of text, with the hub's own error as its cause."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError, ImportError) as error:
        if is_out_of_memory(error):
            message = OUT_OF_MEMORY
        elif isinstance(error.__cause__, GatedRepoError):
            message = f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run: hf auth login"
        elif isinstance(error.__cause__, RevisionNotFoundError):
            message = f"{name} has no revision {revision}. Name one of its branches, tags or commits."
        elif isinstance(error, ImportError):  # A quantised checkpoint needs its library, which the text names.
            message = f"{name} needs another library. {' '.join(str(error).split())}"
        elif isinstance(error, OSError) and not os.path.isdir(name):
            wanted = name if revision is None else f"{name} at revision {revision}"
            message = (
                f"Cannot get the model {wanted}: there is no such folder, and the Hugging Face hub did not give it. "
                "Check the name and your connection; for a private or gated model, run: hf auth login"
            )
            message += "" if "/" in name else f". If it is one of Ollama's, run: ollama pull {name}"
        else:
            cause = cause_of(error)
            message = f"Cannot load {name}: {cause}. Check that it is a whole model in transformers' format."
        raise ModelError(message) from error
