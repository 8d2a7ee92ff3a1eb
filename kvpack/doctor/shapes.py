"""Models with random weights in the shape of real ones, which are as fast and need no download."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvpack.engines.models import ModelSpec
from kvpack.engines.transformers.architecture import empty_model
from kvpack.engines.transformers.devices import check_dtype, choose_device, choose_dtype, require_memory
from kvpack.errors import OptionError

# Each shape is a family of models, followed by these fields of its configuration.
_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "tie_word_embeddings"),
)
SHAPES: dict[str, tuple[Any, ...]] = {
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "smollm2-360m": ("llama", 32, 960, 2560, 15, 5, 64, 49152, True),
    "smollm2-1.7b": ("llama", 24, 2048, 8192, 32, 32, 64, 49152, True),
    "qwen3-0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, True),
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
}
_POSITIONS = 40_960


def random_model(shape: str, spec: ModelSpec) -> Any:
    if shape.lower() not in SHAPES:
        raise OptionError(f"A shape is one of {', '.join(SHAPES)}; got {shape!r}.")
    check_dtype(spec.dtype)
    config, target = _config(*SHAPES[shape.lower()]), choose_device("auto" if spec.device == "spread" else spec.device)
    num_weights = empty_model(config).num_parameters()
    chosen = choose_dtype(spec.dtype, target, 4 * num_weights)
    require_memory(target, num_weights * chosen.itemsize, shape, "Choose a smaller shape, or --dtype bfloat16.")
    return _made(config, target, chosen)


def toy_model() -> Any:
    """A model on the CPU that builds in a second. Its weights are large enough for a document to matter."""
    config = _config("qwen3", 2, 32, 48, 4, 2, 16, 256, False, initializer_range=0.25)
    return _made(config, torch.device("cpu"), torch.float32)


def _config(family: str, *sizes: Any, **more: Any) -> Any:
    fields = dict(zip(_SIZES, sizes, strict=True)) | {"bos_token_id": None, "eos_token_id": None}
    return AutoConfig.for_model(family, **fields, **more, max_position_embeddings=_POSITIONS)


def _made(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with device, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def byte_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)
