"""Time to the first token, decoding speed and memory for the longest document: packs beside stock transformers."""

import gc
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import safetensors.torch
import torch
from documents import longest_document, make_parser, print_conditions
from fidelity import layout_of
from transformers import DynamicCache

import kvpack
from kvpack.compact.building import assemble_one
from kvpack.compact.probing import probe_part
from kvpack.compact.settings import make_settings
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.cache import CACHE_ARGUMENT

RATIOS = (1, 0.2, 0.05)
BATCH = 16
STEPS = 8
LIMIT = "No document (the limit)"


@dataclass(frozen=True)
class Way:
    """A way of answering: inputs goes from the questions, and a file if there is one, to generate's arguments."""

    model: Any
    inputs: Callable[[list[str]], dict[str, Any]]


class Clock:
    """A streamer that notes when each token is ready."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # That was the prompt.


def run(way: Way, questions: list[str], num_tokens: int) -> tuple[float, list[float]]:
    """The seconds to the first token, and those of each later step."""
    clock, start = Clock(), time.perf_counter()
    inputs = way.inputs(questions)
    way.model.generate(**inputs, max_new_tokens=num_tokens, min_new_tokens=num_tokens, do_sample=False, streamer=clock)
    return clock.times[0] - start, [later - earlier for earlier, later in pairwise(clock.times)]


def stock_inputs(
    model: Any, prompt: Prompt, start: list[int], saved: Path | None, questions: list[str]
) -> dict[str, Any]:
    turns = [prompt.question(question) for question in questions]
    width = max(map(len, turns))
    ids = torch.tensor([start + [-1] * (width - len(turn)) + turn for turn in turns], device=model.device)
    inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    if saved is None:
        return inputs
    tensors, cache = safetensors.torch.load_file(saved, device=str(model.device)), DynamicCache()
    for layer in range(len(tensors) // 2):
        cache.update(*(tensors[f"{name}.{layer}"].expand(len(turns), -1, -1, -1) for name in "kv"), layer)
    return {**inputs, CACHE_ARGUMENT: cache}


def tensor_bytes() -> int:
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def print_memory(path: Path, model: Any, tokenizer: Any, questions: list[str]) -> None:
    """Every tensor that loading and using a pack leaves alive, apart from the questions' own tokens."""
    before, held = tensor_bytes(), []
    pack = kvpack.load(path)
    for batch in (questions[:1], questions):
        inputs = kvpack.Session(pack, model, tokenizer).prepare(batch)
        model.generate(**inputs, max_new_tokens=2, do_sample=False)
        live = sum(layer.keys.nbytes + layer.values.nbytes for layer in inputs[CACHE_ARGUMENT].layers)
        held.append(tensor_bytes() - before - live)
    slots = pack.header.num_slots * pack.header.model.head_size * 2 * model.dtype.itemsize
    print(
        f"Pack at {pack.header.settings.ratio}: {held[0] / 1e6:.1f} MB for one question and {held[1] / 1e6:.1f} MB for "
        f"{len(questions)}, {held[1] / slots:.1%} of its slots' {slots / 1e6:.1f} MB"
    )


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=Path, help="A folder to keep the packs in, so that the next run reuses them.")
    parser.add_argument("--rounds", type=int, default=3, help="Every way is timed in each round; medians are shown.")
    parser.add_argument("--effort", default="standard", help="Of the build. It does not change the number of slots.")
    arguments = parser.parse_args()
    document = longest_document(arguments)
    questions = list(islice(cycle(entry.question for entry in document.questions), BATCH))
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    stock, _ = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)

    with tempfile.TemporaryDirectory() as scratch:
        paths = {ratio: Path(arguments.packs or scratch, f"{document.id}-{ratio}.safetensors") for ratio in RATIOS}
        if not all(path.exists() for path in paths.values()):
            study = probe_part(
                model, layout_of(model, tokenizer, document.text), make_settings(effort=arguments.effort)
            )
            for ratio, path in paths.items():
                kvpack.Pack(assemble_one(study, make_settings(ratio=ratio, effort=arguments.effort))).save(path)
            del study

        prompt = Prompt(tokenizer)
        prefix = prompt.prefix_ids()
        whole, saved = prefix + prompt.document(document.text)[0], Path(scratch, "full.safetensors")
        cache, start = DynamicCache(), time.perf_counter()
        stock(torch.tensor([whole], device=stock.device), logits_to_keep=1, **{CACHE_ARGUMENT: cache}).logits.cpu()
        again = time.perf_counter() - start
        states = {f"k.{index}": layer.keys for index, layer in enumerate(cache.layers)}
        states |= {f"v.{index}": layer.values for index, layer in enumerate(cache.layers)}
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in states.items()}, saved)
        del cache, states

        def from_pack(path: Path, batch: list[str]) -> dict[str, Any]:
            return kvpack.Session(kvpack.load(path), model, tokenizer).prepare(batch)

        ways = {
            "Stock, full cache saved and reloaded": Way(stock, partial(stock_inputs, stock, prompt, whole, saved)),
            **{f"Pack at {ratio}": Way(model, partial(from_pack, path)) for ratio, path in paths.items()},
            LIMIT: Way(stock, partial(stock_inputs, stock, prompt, prefix, None)),
        }
        firsts, alone, together = ({name: [] for name in ways} for _ in range(3))
        # The ways take turns in short runs, so that a slow minute of the machine slows them all.
        for round_number in range(2 * arguments.rounds):
            for name, way in ways.items():
                first, steps = run(way, [questions[round_number % BATCH]], STEPS + 1)
                firsts[name].append(first)
                alone[name] += steps
        for round_number in range(arguments.rounds):
            for name, way in ways.items():
                # Stock copies its cache for every question, which makes one round of a few steps slow enough.
                if not name.startswith("Stock") or round_number == 0:
                    together[name] += run(way, questions, 4 if name.startswith("Stock") else STEPS + 1)[1]

        print(f"\n{document.id}: {len(whole) - len(prefix):,} tokens")
        print(f"| | First token | Faster than prefilling | Tokens/s, 1 question | Tokens/s, {BATCH} questions |")
        print(f"|---|---|---|---|---|\n| Stock, prefilling again | {again:.1f} s | 1× | | |")
        for name in ways:
            first, one, many = median(firsts[name]), 1 / median(alone[name]), BATCH / median(together[name])
            shares = one * median(alone[LIMIT]), many * median(together[LIMIT]) / BATCH
            rates = f"{one:.1f} ({shares[0]:.0%}) | {many:.1f} ({shares[1]:.0%})"
            print(f"| {name} | {first:.3f} s | {again / first:.0f}× | {rates} |")
        print(flush=True)
        for path in paths.values():
            print_memory(path, model, tokenizer, questions)


if __name__ == "__main__":
    main()
