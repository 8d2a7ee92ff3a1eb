"""Load a model and its tokenizer, refusing early what will not work."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from typing import Any, Unpack

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
)

from kvpack.engines.mistral import fast_tokenizer
from kvpack.engines.models import GGUF_SUFFIX, Loading, ModelSpec, check_quantize, check_revision, default_model
from kvpack.engines.transformers.architecture import architecture_of, unsupported, unwrap
from kvpack.engines.transformers.devices import check_dtype, choose_device, choose_dtype, require_memory
from kvpack.engines.transformers.hub_kernels import refuse_hub_kernels, without_hub_kernels
from kvpack.engines.transformers.origin import Origin, cached_commit, cached_file, local_file, portable_name
from kvpack.engines.transformers.quantised import (
    import_bitsandbytes,
    method_of,
    quantization_config,
    remember_originals,
)
from kvpack.engines.transformers.sizes import empty_model, loader_for, weight_bytes
from kvpack.errors import OUT_OF_MEMORY, ModelError, OptionError, is_out_of_memory
from kvpack.extras import require_extra
from kvpack.progress import Progress, silent

_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ("model.safetensors", _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja")


def load_model(name: str | None = None, *, progress: Progress = silent, **loading: Unpack[Loading]) -> tuple[Any, Any]:
    """A stock transformers model and its tokenizer, from the hub or a folder. It never runs code from the hub."""
    spec = ModelSpec(name := str(name or default_model()), **loading)
    config, tokenizer = load_tokenizer(name, spec.revision)
    return load_weights(spec, config, progress), tokenizer


def load_config(name: str, revision: str | None) -> PreTrainedConfig:
    if name.lower().endswith(GGUF_SUFFIX):
        raise ModelError(
            f"{name} is a GGUF file, which only ask, chat and serve take. Here, name the model that it was made from."
        )
    check_revision(name, revision)
    with _explained(name, revision):
        return _fetch(AutoConfig, name, revision)


def check_config(config: PreTrainedConfig) -> None:
    """Refuse all that can be refused without the weights."""
    architecture_of(config)
    refuse_hub_kernels(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise unsupported(config, "it is not a causal language model")


def load_tokenizer(name: str, revision: str | None) -> tuple[PreTrainedConfig, Any]:
    """The small files of a model: enough to tell whether it is supported and whether a document fits."""
    check_config(config := load_config(name, revision))
    with _explained(name, revision):
        tokenizer = fast_tokenizer(_fetch(AutoTokenizer, name, revision))
        # Without its files, transformers makes a tokenizer of nothing but special tokens, or one without its template.
        if not os.path.isdir(name) and not (
            _has_words(tokenizer) and (tokenizer.chat_template or _knows_files(name, revision))
        ):
            with suppress(OSError):
                tokenizer = fast_tokenizer(
                    AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
                )
    if not _has_words(tokenizer):
        remedy = (
            "Copy its tokenizer's files there." if os.path.isdir(name) else "Connect, so that its download can finish."
        )
        raise ModelError(f"{name} is incomplete: it has no tokenizer. {remedy}")
    return config, tokenizer


def _has_words(tokenizer: Any) -> bool:
    return len(tokenizer) - len(tokenizer.added_tokens_decoder) > 20


def _knows_files(name: str, revision: str | None) -> bool:
    """Whether the hub's cache has each file that can hold the template, or knows that the model has none."""
    return all(try_to_load_from_cache(name, file, revision=revision) is not None for file in _TEMPLATE_FILES)


def load_weights(spec: ModelSpec, config: PreTrainedConfig, progress: Progress = silent) -> Any:
    name, revision, adapter, device, dtype, quantize = astuple(spec)
    check_dtype(dtype)
    is_spread = device == "spread"
    target = choose_device("auto" if is_spread else device)
    if target.type == "mps":  # transformers would copy the weights there from several threads, which MPS cannot take.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    bits = check_quantize(quantize)
    if bits or adapter is not None or method_of(config):
        import_bitsandbytes()  # Before transformers or peft do.
    if adapter is not None:
        _check_adapter(adapter, progress)
    if bits:
        if method_of(config):
            raise OptionError(f"{name} is quantised already. Leave out --quantize.")
        require_extra("quantize", "Quantising")
    with _explained(name, revision):
        empty = empty_model(config)
        chosen = choose_dtype(dtype, target, weight_bytes(empty, torch.float32, bits))
        if not is_spread:
            remedy = "Choose a smaller model, --quantize 4, or --device spread to use several GPUs."
            require_memory(target, weight_bytes(empty, chosen, bits), name, remedy)
        if not has_weights(name, revision):
            progress(
                f"Downloading {name} ({empty.num_parameters() / 1e6:,.0f} million weights) from Hugging Face, once",
                0,
                0,
            )
        progress(f"Loading {name}", 0, 0)
        options = {"quantization_config": quantization_config(bits, chosen)} if bits else {}
        model, report = _fetch(
            loader_for(config),
            name,
            revision,
            config=without_hub_kernels(config),
            use_kernels=False,  # transformers 5.27 would replace layers with kernels from the hub.
            dtype=chosen,
            device_map="auto" if is_spread else target,
            output_loading_info=True,
            **options,
        )
        if bits:
            remember_originals(model, lambda file: local_file(name, file, revision))
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ModelError(f"{name} lacks weights such as {min(report['missing_keys'])}. Choose a causal language model.")
    if adapter is not None:
        from peft import PeftModel

        with _explained(adapter, None):
            model = PeftModel.from_pretrained(model, adapter)
    origin = Origin(portable_name(name), cached_commit(name, revision), adapter and portable_name(adapter), bits)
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


def has_weights(name: str, revision: str | None) -> bool:
    """Whether they are on this machine, with every shard."""
    if (index := local_file(name, _INDEX, revision)) is not None:
        with suppress(ValueError, KeyError):
            return all(
                local_file(name, file, revision) for file in set(json.loads(index.read_text())["weight_map"].values())
            )
    return any(local_file(name, file, revision) for file in _WEIGHT_FILES)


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
        else:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
            message = f"Cannot load {name}: {cause}. Check that it is a whole model in transformers' format."
        raise ModelError(message) from error
