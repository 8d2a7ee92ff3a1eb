"""Check the kernels, build and ask a small pack, and time it beside the stock model."""

import platform
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kvpack.ask.session import Session
from kvpack.attention.device import takes_cpu_path
from kvpack.attention.native import is_available
from kvpack.doctor.kernel_check import kernel_error
from kvpack.doctor.shapes import random_model
from kvpack.engines.models import Quantize
from kvpack.engines.transformers.architecture import unwrap
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.evaluating import evaluating
from kvpack.engines.transformers.inputs import input_device
from kvpack.engines.transformers.loading import load_model
from kvpack.errors import OptionError
from kvpack.packs.pack import build
from kvpack.progress import Progress, silent

QUESTION = "Who is the captain of the Orrin ferry?"
_FACT = "The captain of the Orrin ferry is Idra Vell."
_GOODS = ("timber", "salt", "wool", "apples", "coal", "flour", "rope", "slate", "cheese", "glass")
_PLACES = ("Brack", "Tolmouth", "Eskby", "Harrow Quay", "Linnet Sound", "Vane")
_CPU_TOKENS, _GPU_TOKENS, _STEPS = 500, 2000, 12
# The most error that rounding explains. The model's own error in 16 bits is far above that of one attention.
_KERNEL_LIMITS = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 1e-4}
_LOGIT_LIMITS = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3}


@dataclass(frozen=True)
class Checkup:
    versions: dict[str, str]
    model: str
    device: str
    dtype: str
    kernels: str
    """The path that they take: "native" or "torch" on a CPU, or "gpu"."""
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
    """The speed of "pack", and of "stock", which reads the document first."""
    tokens_per_second: dict[str, float]
    problems: tuple[str, ...]
    """Empty if all is well."""


def check_up(
    model: str | None = None,
    *,
    shape: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    quantize: Quantize = None,
    progress: Progress = silent,
) -> Checkup:
    """With shape, such as "qwen3-4b", the model has random weights and nothing is downloaded."""
    if shape is None:
        loaded, tokenizer = load_model(
            model, revision=revision, adapter=adapter, device=device, dtype=dtype, quantize=quantize, progress=progress
        )
    elif model or revision or adapter:
        raise OptionError("Random weights stand in for a model. Leave out one or the other.")
    else:
        progress(f"Making random weights for {shape}", 0, 0)
        loaded, tokenizer = random_model(shape, device, dtype)
    loaded = unwrap(loaded)
    place = input_device(loaded)
    text = _document(tokenizer, _CPU_TOKENS if place.type == "cpu" else _GPU_TOKENS, loaded.config)

    progress("Building a pack", 0, 0)
    start = time.perf_counter()
    pack = build(loaded, tokenizer, text)
    build_seconds, session = time.perf_counter() - start, Session(pack, loaded, tokenizer)
    progress("Checking the kernels", 0, 0)
    kernel = kernel_error(session.engine.architecture, place, loaded.dtype)
    lossless = session.with_documents(build(loaded, tokenizer, text, ratio=1, bits=32, effort="fast"))
    progress("Timing", 0, 0)
    with evaluating(loaded):
        inputs = lossless.prepare(QUESTION)
        whole = torch.tensor(
            [pack.prefix_ids + pack.parts[0].token_ids + inputs["input_ids"][0].tolist()], device=place
        )
        expected, actual = (loaded(**each, logits_to_keep=1).logits.float() for each in ({"input_ids": whole}, inputs))
        logit = float((actual - expected).norm() / (expected - expected.mean()).norm())
        times = {
            "pack": _time(loaded, lambda: session.prepare(QUESTION)),
            "stock": _time(loaded, lambda: {"input_ids": whole}),
        }

    problems = []
    if not kernel <= _KERNEL_LIMITS[loaded.dtype]:
        problems.append("The fast attention differs from the reference. Use --device cpu, and report this output.")
    if not logit <= _LOGIT_LIMITS[loaded.dtype]:
        problems.append("A pack that keeps everything differs from the stock model. Try --dtype float32.")
    versions = {name: version(name) for name in ("kvpack", "torch", "transformers")}
    return Checkup(
        versions=versions | {"python": platform.python_version()},
        model=pack.header.model.label if shape is None else f"random weights in the shape of {shape}",
        device=torch.cuda.get_device_name(place)
        if place.type == "cuda"
        else f"{place}, {torch.get_num_threads()} threads",
        dtype=pack.header.model.dtype,
        kernels=_kernels(place, loaded.dtype, session.engine.architecture.head_size),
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
            token: Tensor = output.logits.argmax(dim=-1)
            token.item()  # Wait for the device.
            times.append(time.perf_counter())
            inputs = {"input_ids": token, CACHE_ARGUMENT: output[CACHE_ARGUMENT]}
    return times[1] - times[0], median(later - earlier for earlier, later in pairwise(times[1:]))
