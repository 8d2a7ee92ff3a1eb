"""Compile the GPU's kernel without a GPU, and print what each of its programs takes of a core."""

import argparse
import re
import subprocess
import tempfile
from typing import Any
from unittest.mock import patch

import torch
import triton
from report import print_table
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kvpack.attention import fused, kernel
from kvpack.attention.arrays import PAGE_SLOTS
from kvpack.attention.paged import paginate
from kvpack.attention.slots import Slots


def launches(dtype: torch.dtype, size: int, num_new: int) -> list[tuple[Any, ...]]:
    """The name, arguments and constants of each launch for one layer, whose groups have four heads."""
    keys, seen = torch.zeros(2, 64, size, dtype=dtype), []
    run = fused.PlainRun([paginate(Slots.exact(keys, keys), PAGE_SLOTS, dtype)])
    query, cells = keys.new_zeros(1, 8, num_new, size), torch.arange(64)[None]
    with patch.object(fused, "launch", lambda name, _, *given, **constants: seen.append((name, given, constants))):
        fused.FusedAttention([[run]], keys.device).attend(0, query, keys[None], keys[None], cells, 0.1, None)
    return seen


def compiled(name: str, arguments: tuple[Any, ...], constants: dict[str, int], capability: int) -> Any:
    function = getattr(kernel, name)
    signature = {own: mangle_type(value) for own, value in zip(function.arg_names, arguments, strict=False)}
    signature |= {own: "constexpr" for own in function.arg_names if own in constants}
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, own in enumerate(function.arg_names[: len(arguments)])
        if signature[own].startswith("*") or own.endswith("_stride")
    }
    source = ASTSource(function, signature, {own: constants[own] for own in signature.keys() & constants}, aligned)
    options = {own: constants[own] for own in constants.keys() - signature}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def usage(program: Any) -> list[str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(program.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", text).groups()
    return [registers, spilled, str(program.metadata.shared)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--sm", nargs="+", type=int, default=[80, 90])
    arguments = parser.parse_args()
    few, many = (launches(getattr(torch, arguments.dtype), arguments.head_size, count) for count in (1, 32))
    programs = {"attend, few queries": few[0], "attend, many queries": many[0], "merge": few[1]}
    print_table(
        [f"Triton {triton.__version__}", "GPU", "Registers", "Bytes spilled", "Bytes of shared memory"],
        ([name, f"sm_{sm}", *usage(compiled(*own, sm))] for name, own in programs.items() for sm in arguments.sm),
    )


if __name__ == "__main__":
    main()
