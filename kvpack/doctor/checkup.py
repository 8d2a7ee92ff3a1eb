"""Check the kernels, build and ask a small pack, and time it beside the stock model."""

import math
import platform
import random
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Unpack

import torch

from kvpack.ask.pack import Pack, build
from kvpack.ask.session import Session
from kvpack.attention import fused, native, reference
from kvpack.attention.arrays import PAGE_SLOTS, Partial
from kvpack.attention.attention import attend, merge, takes_cpu_path
from kvpack.attention.paged import PagedAttention, Read, paginate
from kvpack.attention.slots import Slots
from kvpack.checks import check_count
from kvpack.compact.settings import DEFAULT_RATIO, FEWEST_PART_TOKENS, room_for
from kvpack.doctor.shapes import byte_tokenizer, random_model, toy_model
from kvpack.doctor.timing import Decoding, bandwidth_share, first_token_seconds, slot_bytes
from kvpack.engines.models import FAMILIES, Architecture, Loading, ModelSpec, check_quantize
from kvpack.engines.transformers.architecture import architecture_of, unwrap
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.devices import evaluating, free_bytes, input_device
from kvpack.engines.transformers.hooks import inputs_for
from kvpack.engines.transformers.loading import load_model
from kvpack.errors import OptionError
from kvpack.evaluation.fidelity import evaluate
from kvpack.progress import Progress, silent

QUESTION = "Who is the captain of the Orrin ferry?"
_FACT = "The captain of the Orrin ferry is Idra Vell."
_GOODS = ("timber", "salt", "wool", "apples", "coal", "flour", "rope", "slate", "cheese", "glass")
_PLACES = ("Brack", "Tolmouth", "Eskby", "Harrow Quay", "Linnet Sound", "Vane")
_SHORT_TOKENS, _LONG_TOKENS, _LONG_RATIO = 500, 32_000, 0.1  # A GPU is timed on a long document.
_SPARE_TOKENS = 128  # For the template, and for the sentences by which a document runs over.
_CACHES_PER_BUILD = 6  # A default document is shortened until the device has room for its cache this many times.
BATCH_SIZE = 64
_BUILD_LIMIT = 1.8  # Builds sample their probes, so the losses of two right ones differ by up to a quarter.
# The most error that rounding explains. In 16 bits, that is far more for a whole model than for one attention.
_KERNEL_LIMITS = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 1e-4}
_LOGIT_LIMITS = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3}

# The kernels are checked on this batch. Each row has the packs that it joins, with their weights.
_ROWS = ({0: 1.0}, {1: 1.0}, {0: 0.7, 1: 0.2, 2: 0.1})
_LIVE_TOKENS = 20
_LOGIT_SPREAD = 8.0  # Real attention logits are this large, which a kernel in 16 bits would round badly.


@dataclass(frozen=True)
class Checkup:
    versions: dict[str, str]
    model: str
    device: str
    dtype: str
    kernels: str
    """Which attention kernels run: "native" or "torch" on a CPU, and "triton" or torch's "gpu" elsewhere."""
    kernel_error: float
    """The fast attention's difference from the reference, as a share of the output."""
    logit_error: float
    """A lossless pack's difference from the stock model, as a share of the logits' spread."""
    build_error: float
    """The KL of a toy model's pack that is built on this device, over that of one built on the CPU."""
    tokens: int
    ratio: float
    fidelity: float | None
    build_seconds: float
    answer: str | None
    """The pack's answer to QUESTION, or None with random weights."""
    first_token_seconds: dict[str, float]
    """For "pack", and for "stock", the plain model, which has to read the document first."""
    tokens_per_second: dict[str, float]
    """Also for "limit", with no document. With the Triton kernel, "pack graph" and "limit graph" are CUDA graphs."""
    batch_tokens_per_second: dict[str, float]
    batch_sizes: dict[str, int]
    """Stock holds the whole cache for each request, so fewer of them may fit."""
    cache_bytes: dict[str, int]
    bandwidth_share: float
    """How fast attention reads the slots for one request, as a share of the memory's speed in a copy."""
    problems: tuple[str, ...]
    """Empty if all is well."""


def check_up(
    model: str | None = None,
    *,
    shape: str | None = None,
    tokens: int | None = None,
    progress: Progress = silent,
    **loading: Unpack[Loading],
) -> Checkup:
    """With shape, such as "qwen3-4b", the model has random weights and nothing is downloaded."""
    spec = ModelSpec(model, **loading)
    if tokens is not None:
        check_count(tokens, "tokens", "tokens", FEWEST_PART_TOKENS)
    if shape is None:
        loaded, tokenizer = load_model(model, progress=progress, **loading)
    elif spec.names_a_model:
        raise OptionError("Random weights stand in for a model. Leave out one or the other.")
    elif check_quantize(spec.quantize):
        raise OptionError("Random weights are not quantised. Leave out --quantize, or check a real model.")
    else:
        progress(f"Making random weights for {shape}", 0, 0)
        loaded, tokenizer = random_model(shape, spec), byte_tokenizer()
    loaded = unwrap(loaded)
    device, dtype, architecture = input_device(loaded), loaded.dtype, architecture_of(loaded.config)
    num_tokens, kernels = _document_tokens(architecture, device, dtype, tokens), _kernels(architecture, device, dtype)

    progress("Checking the kernels", 0, 0)
    kernel_error = _kernel_error(architecture, device, dtype, kernels)
    logit_error = _logit_error(loaded, tokenizer, _document(tokenizer, min(num_tokens, _SHORT_TOKENS)))
    progress("Checking a build", 0, 0)
    build_error = _build_error(device)
    progress("Building a pack", 0, 0)
    text, ratio = _document(tokenizer, num_tokens), _LONG_RATIO if device.type == "cuda" else DEFAULT_RATIO
    start = time.perf_counter()
    pack = build(loaded, tokenizer, text, ratio=ratio, part_tokens=num_tokens + _SPARE_TOKENS // 2)
    build_seconds, session = time.perf_counter() - start, Session(pack, loaded, tokenizer)
    progress("Timing", 0, 0)
    with evaluating(loaded):
        # A graph can follow neither experts, nor a recurrent state, nor frequencies that depend on the length.
        is_fixed = architecture.family in FAMILIES and pack.header.model.attention.get("rope_type") != "dynamic"
        timings, is_replayed_alike = _timings(session, pack, has_graph=kernels == "triton" and is_fixed)

    checks = {
        "The fast attention differs from the reference. Set KVPACK_KERNELS=torch, and report this output.": (
            kernel_error <= _KERNEL_LIMITS[dtype]
        ),
        "A pack that keeps everything differs from the stock model. Try --dtype float32.": (
            logit_error <= _LOGIT_LIMITS[dtype]
        ),
        "A build on this device is worse than on the CPU. Build with --device cpu, and report this output.": (
            build_error <= _BUILD_LIMIT
        ),
        "A CUDA graph writes other tokens than its step does. Report this output.": is_replayed_alike,
    }
    names = ("kvpack", "torch", "transformers", *["triton"] * (kernels == "triton"))
    gpu_name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return Checkup(
        versions={name: version(name) for name in names} | {"python": platform.python_version()},
        model=pack.header.model.label if shape is None else f"random weights in the shape of {shape}",
        device=gpu_name or f"{device}, {torch.get_num_threads()} threads",
        dtype=pack.header.model.dtype,
        kernels=kernels,
        kernel_error=kernel_error,
        logit_error=logit_error,
        build_error=build_error,
        tokens=pack.header.num_tokens,
        ratio=ratio,
        fidelity=pack.fidelity,
        build_seconds=build_seconds,
        answer=session.ask(QUESTION, max_new_tokens=24).text if shape is None else None,
        **timings,
        problems=tuple(problem for problem, has_passed in checks.items() if not has_passed),
    )


def _kernels(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> str:
    group, size = architecture.group, architecture.head_size
    if fused.is_available(device, dtype, group, size):
        return "triton"
    return "native" if native.is_available(device, dtype, size) else "torch" if takes_cpu_path(device) else "gpu"


def _token_bytes(architecture: Architecture, dtype: torch.dtype) -> int:
    return 2 * architecture.num_layers * architecture.num_heads * architecture.head_size * dtype.itemsize


def _document_tokens(architecture: Architecture, device: torch.device, dtype: torch.dtype, chosen: int | None) -> int:
    room = room_for(architecture, _SPARE_TOKENS, 0)
    if chosen is not None and chosen > room:
        raise OptionError(f"This model has room for a document of {room:,} tokens; got {chosen:,}. Choose fewer.")
    fitting = free_bytes(device) // (_CACHES_PER_BUILD * _token_bytes(architecture, dtype))
    return chosen or min(room, max(_SHORT_TOKENS, min(_LONG_TOKENS, fitting) * (device.type == "cuda")))


def _document(tokenizer: Any, num_tokens: int) -> str:
    """A harbour's log, with one fact to ask for in its middle."""
    rng, lines, count = random.Random(0), list[str](), len(tokenizer.encode(_FACT))
    while count < num_tokens:
        goods, place, crates = rng.choice(_GOODS), rng.choice(_PLACES), rng.randint(2, 99)
        lines.append(f"On day {len(lines) + 1}, {crates} crates of {goods} arrived from {place}.")
        count += len(tokenizer.encode(f" {lines[-1]}", add_special_tokens=False))
    lines.insert(len(lines) // 2, _FACT)
    return " ".join(lines)


def _whole_prompt(pack: Pack, inputs: dict[str, Any]) -> dict[str, Any]:
    """What the stock model reads in place of a pack's prepared inputs."""
    turn = inputs["input_ids"]
    return {"input_ids": torch.cat([turn.new_tensor([pack.prefix_ids + pack.parts[0].token_ids]), turn], dim=1)}


def _timings(session: Session, pack: Pack, has_graph: bool) -> tuple[dict[str, Any], bool]:
    """The checkup's fields of speed and memory, and whether every graph wrote the right tokens."""
    model, inputs = session.model, session.prepare(QUESTION)
    (context,), turn, device = inputs[CACHE_ARGUMENT].contexts, inputs["input_ids"].tolist(), input_device(model)
    ways = {"pack": lambda: session.prepare(QUESTION), "stock": lambda: _whole_prompt(pack, inputs)}
    first = {name: first_token_seconds(model, prepare, device) for name, prepare in ways.items()}
    sizes = {"pack": slot_bytes(context), "stock": context.num_tokens * _token_bytes(context.architecture, model.dtype)}
    rows = {"pack": BATCH_SIZE, "stock": min(max(int(0.5 * free_bytes(device) / sizes["stock"]), 1), BATCH_SIZE)}
    rates, batch_rates, is_alike = {}, {}, True
    empty = replace(context.without_slots(), state=context.state)
    for name, prepare in ({"limit": lambda: inputs_for(model, empty, turn)} | ways).items():
        decoding = Decoding(model, prepare)
        rates[name] = decoding.rate()
        if has_graph and name != "stock":
            rates[f"{name} graph"], is_same = decoding.graph_rate()
            is_alike &= is_same
        if name in rows:
            batch_rates[name] = decoding.rate(rows[name])
        del decoding  # Stock's batch fills the device.
    fields = {"first_token_seconds": first, "tokens_per_second": rates, "batch_tokens_per_second": batch_rates}
    more = {"batch_sizes": rows, "cache_bytes": sizes, "bandwidth_share": bandwidth_share(context, device)}
    return fields | more, is_alike


def _logit_error(model: Any, tokenizer: Any, text: str) -> float:
    pack = build(model, tokenizer, text, ratio=1, bits=32, effort="fast")
    with evaluating(model):
        inputs = Session(pack, model, tokenizer).prepare(QUESTION)
        expected, actual = (
            model(**each, logits_to_keep=1).logits.float() for each in (_whole_prompt(pack, inputs), inputs)
        )
    return float((actual - expected).norm() / (expected - expected.mean()).norm())


def _build_error(device: torch.device) -> float:
    tokenizer, questions = byte_tokenizer(), [QUESTION, *(f"What came from {place}?" for place in _PLACES)]
    text, model = _document(tokenizer, _SHORT_TOKENS // 5), toy_model()
    packs = [build(own, tokenizer, text, ratio=0.3) for own in (model, toy_model().to(device))]
    expected, actual = (evaluate(model, tokenizer, each, questions, focus=False).packs[0].kl for each in packs)
    return actual / expected


def _kernel_error(architecture: Architecture, device: torch.device, dtype: torch.dtype, kernels: str) -> float:
    """How far the fast attention is from the reference, on random slots: the largest relative error of any query."""
    heads, size, generator = architecture.num_heads, architecture.head_size, torch.Generator().manual_seed(0)

    def noise(*shape: int, spread: float = 1.0) -> torch.Tensor:
        return (spread * torch.randn(shape, generator=generator)).to(device, dtype)

    def random_slots() -> Slots:
        counts = torch.randint(1, 5 * PAGE_SLOTS, (heads,), generator=generator)
        total, offsets = int(counts.sum()), torch.nn.functional.pad(counts.cumsum(dim=0), (1, 0))
        return Slots(noise(total, size), noise(total, size), noise(total).float(), torch.arange(total), offsets)

    packs, num_queries = [random_slots() for _ in range(3)], 3 * architecture.group
    q = noise(len(_ROWS), heads, num_queries, size, spread=_LOGIT_SPREAD / math.sqrt(size))
    k, v = noise(2, len(_ROWS), heads, _LIVE_TOKENS, size)
    pages = [paginate(slots, PAGE_SLOTS, dtype) for slots in packs]
    rows = [[Read(pages[pack], math.log(weight)) for pack, weight in row.items()] for row in _ROWS]
    live = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    paged = PagedAttention(rows, heads, device, has_own_queries=False)
    actual = [paged.attend(q.flatten(0, 1), live)[0]]
    query = q.view(len(_ROWS), -1, 1, size)  # To the kernels, a head's queries are one token of a larger group.
    if kernels == "native":
        mask = torch.zeros(len(_ROWS) * heads, 1, _LIVE_TOKENS)
        actual.append(native.NativeAttention(paged, num_queries, size, dtype).attend(query, None, k, v, mask, 1.0))
    if kernels == "triton":
        runs = [[fused.PlainRun([each.pages], each.log_weight) for each in row] for row in rows]
        cells = torch.arange(len(_ROWS) * _LIVE_TOKENS, device=device).view(len(_ROWS), -1)
        actual.append(fused.FusedAttention(runs, device).attend(0, query, k, v, cells, 1.0, None).output)

    expected: list[Partial] = []
    for row, own, keys, values in zip(_ROWS, q, k, v, strict=True):
        joined = reference.blend([reference.attend_slots(own, packs[pack]) for pack in row], list(row.values()))
        expected.append(merge(reference.attend_slots(own, Slots.exact(keys, values)), joined))
    outputs = reference.stack(expected).output.flatten(0, 1)
    errors = torch.stack([each.cpu().view_as(outputs) - outputs for each in actual]).norm(dim=-1)
    return float((errors / outputs.norm(dim=-1)).max())
