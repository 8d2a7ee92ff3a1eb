"""The operations that a GPU would launch, on a random Qwen3 of 36 layers and almost no width. It needs no GPU.

Each launch of the Triton kernel counts as one operation. It is not run, so the answers are noise.
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import kvpack
from kvpack.attention import fused
from kvpack.doctor.shapes import byte_tokenizer

TEXT = " ".join(f"Crate {number} of salt came from pier {number % 7}." for number in range(20))
QUESTION = "Which crate?"


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not function.is_view and function is not torch.ops.aten._unsafe_view.default:
            self.calls[str(function)] += 1
        return function(*args, **(kwargs or {}))


def launch(name: str, grid: Any, *arguments: Any, **constants: int) -> None:
    """One operation in the kernel's place, which leaves finite numbers in what it would have written."""
    arguments[4 if name == "merge" else 19].zero_()


def operations(work: Callable[[], object]) -> int:
    with Counting() as counting:
        work()
    return counting.calls.total()


def per_token(answer: Callable[[int], object]) -> float:
    """What eight more tokens add to an answer."""
    answer(2)
    return (operations(lambda: answer(10)) - operations(lambda: answer(2))) / 8


def deep_model(num_layers: int, num_heads: int, dtype: str) -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_attention_heads": 32}
    config = AutoConfig.for_model(
        "qwen3", num_hidden_layers=num_layers, num_key_value_heads=num_heads, initializer_range=0.25, **sizes
    )
    return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


@patch.object(fused, "launch", launch)
@patch.object(fused, "_passes_check", lambda *_: True)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--kernels", choices=["triton", "gpu"], default="triton", help="gpu is torch's fall-back.")
    arguments = parser.parse_args()
    os.environ["KVPACK_KERNELS"] = arguments.kernels
    tokenizer = byte_tokenizer()
    model, stock, narrow = (deep_model(arguments.layers, heads, arguments.dtype) for heads in (8, 8, 2))
    packs = [kvpack.build(model, tokenizer, TEXT[start:], effort="fast") for start in (0, 50, 100)]
    one, three = (kvpack.Session(each, model, tokenizer) for each in (packs[0], kvpack.compose(packs)))

    def generate(inputs: Callable[[], dict[str, Any]], by: Any = model) -> float:
        return per_token(lambda count: by.generate(**inputs(), max_new_tokens=count, do_sample=False))

    whole = tokenizer(TEXT + QUESTION, return_tensors="pt")
    limit = generate(lambda: whole, stock)
    ways = {
        "One pack, generate": generate(lambda: one.prepare(QUESTION)),
        "One pack, ask": per_token(lambda count: one.ask(QUESTION, max_new_tokens=count, focus=False)),
        "Three packs joined, generate": generate(lambda: three.prepare(QUESTION)),
        "Three packs joined, ask": per_token(lambda count: three.ask(QUESTION, max_new_tokens=count, focus=False)),
        "16 questions, each with its own weights for the three": per_token(
            lambda count: three.ask_many(
                [f"Crate {number}?" for number in range(16)], max_new_tokens=count, focus=False
            )
        ),
    }
    print(f"| A decoded token | Operations | Against stock |\n|---|---|---|\n| Stock | {limit:,.0f} | |")
    for name, count in ways.items():
        print(f"| {name} | {count:,.0f} | {count / limit:.2f}× |", flush=True)
    wide, few = (operations(lambda each=each: kvpack.build(each, tokenizer, TEXT)) for each in (model, narrow))
    print(f"A build: {wide:,} operations with 8 KV heads and {few:,} with 2, or {wide / few:.2f}×")


if __name__ == "__main__":
    main()
