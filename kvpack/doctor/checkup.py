"""Check the kernels, build and ask a small pack, and time it beside the stock model."""

import math
import platform
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from statistics import median
from typing import Any, Unpack

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvpack.ask.pack import build
from kvpack.ask.session import Session
from kvpack.attention import reference
from kvpack.attention.arrays import PAGE_SLOTS, Partial
from kvpack.attention.attention import attend, merge, takes_cpu_path
from kvpack.attention.native import NativeAttention, is_available
from kvpack.attention.paged import PagedAttention, Read, paginate
from kvpack.attention.slots import Slots
from kvpack.engines.models import Architecture, Loading, ModelSpec, check_quantize
from kvpack.engines.transformers.architecture import empty_model, unwrap
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.devices import (
    check_dtype,
    choose_device,
    choose_dtype,
    evaluating,
    input_device,
    require_memory,
)
from kvpack.engines.transformers.loading import load_model
from kvpack.errors import OptionError
from kvpack.progress import Progress, silent

QUESTION = "Who is the captain of the Orrin ferry?"
_FACT = "The captain of the Orrin ferry is Idra Vell."
_GOODS = ("timber", "salt", "wool", "apples", "coal", "flour", "rope", "slate", "cheese", "glass")
_PLACES = ("Brack", "Tolmouth", "Eskby", "Harrow Quay", "Linnet Sound", "Vane")
_CPU_TOKENS, _GPU_TOKENS, _STEPS = 500, 2000, 12
# The most error that rounding explains. In 16 bits, that is far more for a whole model than for one attention.
_KERNEL_LIMITS = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 1e-4}
_LOGIT_LIMITS = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3}

# The kernels are checked on this batch. Each row has the packs that it joins, with their weights.
_ROWS = ({0: 1.0}, {1: 1.0}, {0: 0.7, 1: 0.2, 2: 0.1})
_LIVE_TOKENS = 20
_LOGIT_SPREAD = 8.0  # Real attention logits are this large, which a kernel in 16 bits would round badly.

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


@dataclass(frozen=True)
class Checkup:
    versions: dict[str, str]
    model: str
    device: str
    dtype: str
    kernels: str
    """Which attention kernels run: "native" or "torch" on a CPU, or "gpu"."""
    kernel_error: float
    """The fast attention's difference from the reference, as a share of the output."""
    logit_error: float
    """A lossless pack's difference from the stock model, as a share of the logits' spread."""
    tokens: int
    fidelity: float | None
    build_seconds: float
    answer: str | None
    """The pack's answer to QUESTION, or None with random weights."""
    first_token_seconds: dict[str, float]
    """For "pack", and for "stock", the plain model, which has to read the document first."""
    tokens_per_second: dict[str, float]
    problems: tuple[str, ...]
    """Empty if all is well."""


def check_up(
    model: str | None = None, *, shape: str | None = None, progress: Progress = silent, **loading: Unpack[Loading]
) -> Checkup:
    """With shape, such as "qwen3-4b", the model has random weights and nothing is downloaded."""
    spec = ModelSpec(model, **loading)
    if shape is None:
        loaded, tokenizer = load_model(model, progress=progress, **loading)
    elif spec.names_a_model:
        raise OptionError("Random weights stand in for a model. Leave out one or the other.")
    elif check_quantize(spec.quantize):
        raise OptionError("Random weights are not quantised. Leave out --quantize, or check a real model.")
    else:
        progress(f"Making random weights for {shape}", 0, 0)
        loaded, tokenizer = _random_model(shape, spec)
    loaded = unwrap(loaded)
    device = input_device(loaded)
    text = _document(tokenizer, _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS, loaded.config)

    progress("Building a pack", 0, 0)
    start = time.perf_counter()
    pack = build(loaded, tokenizer, text)
    build_seconds, session = time.perf_counter() - start, Session(pack, loaded, tokenizer)
    progress("Checking the kernels", 0, 0)
    kernel = _kernel_error(session.engine.architecture, device, loaded.dtype)
    lossless = session.with_documents(build(loaded, tokenizer, text, ratio=1, bits=32, effort="fast"))
    progress("Timing", 0, 0)
    with evaluating(loaded):
        inputs = lossless.prepare(QUESTION)
        token_ids = pack.prefix_ids + pack.parts[0].token_ids + inputs["input_ids"][0].tolist()
        stock_inputs = {"input_ids": torch.tensor([token_ids], device=device)}
        expected, actual = (loaded(**each, logits_to_keep=1).logits.float() for each in (stock_inputs, inputs))
        logit = float((actual - expected).norm() / (expected - expected.mean()).norm())
        times = {"pack": _time(loaded, lambda: session.prepare(QUESTION)), "stock": _time(loaded, lambda: stock_inputs)}

    problems = []
    if not kernel <= _KERNEL_LIMITS[loaded.dtype]:
        problems.append("The fast attention differs from the reference. Use --device cpu, and report this output.")
    if not logit <= _LOGIT_LIMITS[loaded.dtype]:
        problems.append("A pack that keeps everything differs from the stock model. Try --dtype float32.")
    versions = {name: version(name) for name in ("kvpack", "torch", "transformers")}
    gpu_name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return Checkup(
        versions=versions | {"python": platform.python_version()},
        model=pack.header.model.label if shape is None else f"random weights in the shape of {shape}",
        device=gpu_name or f"{device}, {torch.get_num_threads()} threads",
        dtype=pack.header.model.dtype,
        kernels=_kernels(device, loaded.dtype, session.engine.architecture.head_size),
        kernel_error=kernel,
        logit_error=logit,
        tokens=pack.header.num_tokens,
        fidelity=pack.fidelity,
        build_seconds=build_seconds,
        answer=session.ask(QUESTION, max_new_tokens=24).text if shape is None else None,
        first_token_seconds={name: first for name, (first, _) in times.items()},
        tokens_per_second={name: 1 / step for name, (_, step) in times.items()},
        problems=tuple(problems),
    )


def _kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    if is_available(device, dtype, head_size):
        return "native"
    return "torch" if takes_cpu_path(device) else "gpu"


def _document(tokenizer: Any, num_tokens: int, config: Any) -> str:
    """A harbour's log, with one fact to ask for in its middle."""
    num_tokens = min(num_tokens, config.get_text_config(decoder=True).max_position_embeddings // 2)
    rng, lines = random.Random(0), list[str]()
    while len(tokenizer.encode(" ".join(lines))) < num_tokens:
        goods, place, count = rng.choice(_GOODS), rng.choice(_PLACES), rng.randint(2, 99)
        lines.append(f"On day {len(lines) + 1}, {count} crates of {goods} arrived from {place}.")
    lines.insert(len(lines) // 2, _FACT)
    return " ".join(lines)


def _time(model: Any, prepare: Callable[[], dict[str, Any]]) -> tuple[float, float]:
    """The seconds to the first token, and the median of the later steps. The first round only warms up."""
    for num_steps in (2, _STEPS):
        times = [time.perf_counter()]
        inputs = prepare()
        for _ in range(num_steps):
            output = model(**inputs, logits_to_keep=1, use_cache=True)
            token = output.logits.argmax(dim=-1)
            token.item()  # Wait for the device.
            times.append(time.perf_counter())
            inputs = {"input_ids": token, CACHE_ARGUMENT: output[CACHE_ARGUMENT]}
    return times[1] - times[0], median(later - earlier for earlier, later in pairwise(times[1:]))


def _kernel_error(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> float:
    """How far the fast attention is from the reference, on random slots: the largest relative error of any query."""
    heads, size, generator = architecture.num_heads, architecture.head_size, torch.Generator().manual_seed(0)

    def noise(*shape: int, spread: float = 1.0) -> torch.Tensor:
        return (spread * torch.randn(shape, generator=generator)).to(device, dtype)

    def random_slots() -> Slots:
        counts = torch.randint(1, 5 * PAGE_SLOTS, (heads,), generator=generator)
        total, offsets = int(counts.sum()), torch.nn.functional.pad(counts.cumsum(dim=0), (1, 0))
        return Slots(noise(total, size), noise(total, size), noise(total).float(), torch.arange(total), offsets)

    packs, num_queries = [random_slots() for _ in range(3)], 3 * architecture.num_query_heads // heads
    q = noise(len(_ROWS), heads, num_queries, size, spread=_LOGIT_SPREAD / math.sqrt(size))
    k, v = noise(2, len(_ROWS), heads, _LIVE_TOKENS, size)
    pages = [paginate(slots, PAGE_SLOTS, dtype) for slots in packs]
    rows = [[Read(pages[pack], math.log(weight)) for pack, weight in row.items()] for row in _ROWS]
    live = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    paged = PagedAttention(rows, heads, device, has_own_queries=False)
    actual = [paged.attend(q.flatten(0, 1), live)[0]]
    if is_available(device, dtype, size):
        native = NativeAttention(paged, num_queries, size, dtype)
        mask = torch.zeros(len(_ROWS) * heads, 1, _LIVE_TOKENS)
        actual.append(native.attend(q.view(len(_ROWS), -1, 1, size), None, k, v, mask, 1.0).view_as(actual[0]))

    expected: list[Partial] = []
    for row, own, keys, values in zip(_ROWS, q, k, v, strict=True):
        joined = reference.blend([reference.attend_slots(own, packs[pack]) for pack in row], list(row.values()))
        expected.append(merge(reference.attend_slots(own, Slots.exact(keys, values)), joined))
    outputs = reference.stack(expected).output.flatten(0, 1)
    return float(((torch.stack(actual).cpu() - outputs).norm(dim=-1) / outputs.norm(dim=-1)).max())


def _random_model(shape: str, spec: ModelSpec) -> tuple[Any, Any]:
    """A model with random weights in the shape of a real one, which is as fast, and a tokenizer for it."""
    if shape.lower() not in SHAPES:
        raise OptionError(f"A shape is one of {', '.join(SHAPES)}; got {shape!r}.")
    check_dtype(spec.dtype)
    family, *sizes = SHAPES[shape.lower()]
    config = AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)), max_position_embeddings=8192)
    target = choose_device("auto" if spec.device == "spread" else spec.device)
    num_weights = empty_model(config).num_parameters()
    chosen = choose_dtype(spec.dtype, target, 4 * num_weights)
    require_memory(target, num_weights * chosen.itemsize, shape, "Choose a smaller shape, or --dtype bfloat16.")
    with target, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=chosen).eval(), byte_tokenizer()


def byte_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)
