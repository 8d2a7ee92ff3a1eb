"""Load a model and its tokenizer, refusing early what will not work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from kvpack.engines.models import default_model
from kvpack.engines.transformers.architecture import architecture_of, unsupported, unwrap
from kvpack.engines.transformers.devices import check_dtype, choose_device, choose_dtype, require_memory
from kvpack.engines.transformers.origin import Origin, cached_commit, cached_file, portable_name
from kvpack.errors import OUT_OF_MEMORY, ModelError, is_out_of_memory
from kvpack.extras import require_extra
from kvpack.progress import Progress, silent

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_KERNEL_SETTINGS = ("_attn_implementation", "_experts_implementation")


def load_model(
    name: str | None = None,
    *,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: Progress = silent,
) -> tuple[Any, Any]:
    """A stock transformers model and its tokenizer, from the hub or a folder. It never runs a repository's code."""
    name = str(name or default_model())
    config, tokenizer = load_tokenizer(name, revision, progress)
    options: dict[str, Any] = {"revision": revision, "adapter": adapter, "device": device, "dtype": dtype}
    return load_weights(name, config, **options, progress=progress), tokenizer


def load_tokenizer(name: str, revision: str | None, progress: Progress = silent) -> tuple[PreTrainedConfig, Any]:
    """The small files of a model: enough to tell whether it is supported and whether a document fits."""
    with _explained(name, revision):
        config = _fetch(AutoConfig, name, revision)
        architecture_of(config)
        # A configuration can name a kernel on the hub, which transformers would download and run.
        if any("/" in str(getattr(config, setting, None)) for setting in _KERNEL_SETTINGS):
            raise unsupported(config, "it asks for code from the hub")
        if not os.path.isdir(name) and not _is_downloaded(name, revision):
            progress(
                f"Downloading {name} ({count_weights(config) / 1e6:,.0f} million weights) from Hugging Face, once",
                0,
                0,
            )
        return config, _fetch(AutoTokenizer, name, revision)


def load_weights(
    name: str,
    config: PreTrainedConfig,
    *,
    revision: str | None,
    adapter: str | None,
    device: str,
    dtype: str,
    progress: Progress = silent,
) -> Any:
    check_dtype(dtype)
    is_spread = device == "spread"
    target = choose_device("auto" if is_spread else device)
    if adapter is not None:
        _check_adapter(adapter, progress)
    with _explained(name, revision):
        num_weights = count_weights(config)
        chosen = choose_dtype(dtype, target, num_weights)
        if not is_spread:
            remedy = "Choose a smaller model, --dtype bfloat16, or --device spread to use several GPUs."
            require_memory(target, num_weights * chosen.itemsize, name, remedy)
        progress(f"Loading {name}", 0, 0)
        model, report = _fetch(
            AutoModelForCausalLM,
            name,
            revision,
            dtype=chosen,
            device_map="auto" if is_spread else target,
            output_loading_info=True,
        )
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ModelError(f"{name} lacks weights such as {min(report['missing_keys'])}. Choose a causal language model.")
    if adapter is not None:
        from peft import PeftModel

        with _explained(adapter, None):
            model = PeftModel.from_pretrained(model, adapter)
    origin = Origin(portable_name(name), cached_commit(name, revision), adapter and portable_name(adapter))
    unwrap(model)._kvpack_origin = origin
    return model.eval()


def _fetch(loader: Any, name: str, revision: str | None, **options: Any) -> Any:
    """A model that has been downloaded is used as it is. Without a network, asking the hub would take minutes."""
    options |= {"revision": revision, "trust_remote_code": False}
    if _is_downloaded(name, revision):
        with suppress(OSError):  # The download may have been cut short.
            return loader.from_pretrained(name, local_files_only=True, **options)
    return loader.from_pretrained(name, **options)


def _is_downloaded(name: str, revision: str | None) -> bool:
    return any(cached_file(name, file, revision) for file in _WEIGHT_FILES)


def count_weights(config: PreTrainedConfig) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()


def _check_adapter(adapter: str, progress: Progress) -> None:
    require_extra("lora", "An adapter")
    from peft import PeftConfig

    if not os.path.isdir(adapter) and not cached_file(adapter, "adapter_config.json", None):
        progress(f"Downloading the adapter {adapter}", 0, 0)
    with _explained(adapter, None):
        PeftConfig.from_pretrained(adapter)


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """transformers explains a failed load in a page of text, with the hub's own error as its cause."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            message = OUT_OF_MEMORY
        elif isinstance(error.__cause__, GatedRepoError):
            message = f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run: hf auth login"
        elif isinstance(error.__cause__, RevisionNotFoundError):
            message = f"{name} has no revision {revision}. Name one of its branches, tags or commits."
        elif isinstance(error, OSError) and not os.path.isdir(name):
            wanted = name if revision is None else f"{name} at revision {revision}"
            message = (
                f"Cannot get the model {wanted}: there is no such folder, and the Hugging Face hub did not give it. "
                "Check the name and your connection; for a private or gated model, run: hf auth login"
            )
        else:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
            message = f"Cannot load {name}: {cause}. Check that it is a whole model in transformers' format."
        raise ModelError(message) from error
