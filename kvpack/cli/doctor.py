"""kvpack doctor"""

import dataclasses
from typing import Annotated

from typer import Exit, Option

import kvpack
from kvpack.cli import options, summary
from kvpack.cli.terminal import complain, out, print_json, progress_bars

_KERNELS = {
    "native": "the C kernel",
    "torch": "torch's kernels (the faster C kernel needs a compiler with OpenMP)",
    "gpu": "the GPU's kernels",
}


def doctor(
    shape: Annotated[
        str | None,
        Option("--random", metavar="SHAPE", help="Random weights in a real model's shape, such as qwen3-4b."),
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Check that kvpack is right and fast on your device and model.

    \b
    kvpack doctor
    kvpack doctor --random qwen3-4b --device cuda
    """
    with progress_bars() as progress:
        found = kvpack.check_up(
            model,
            shape=shape,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            progress=progress,
        )
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        summary.print_rows(_rows(found))
        if not found.problems:
            out.print("All checks passed.", style="bold")
    for problem in found.problems:
        complain(problem)
    raise Exit(1 if found.problems else 0)


def _rows(found: "kvpack.Checkup") -> dict[str, str]:
    first, rate = found.first_token_seconds, found.tokens_per_second
    rows = {
        "Versions": ", ".join(f"{name} {number}" for name, number in found.versions.items()),
        "Model": f"{found.model}, in {found.dtype}",
        "Device": f"{found.device}, with {_KERNELS[found.kernels]}",
        "Kernels": f"{found.kernel_error:.1e} off the reference",
        "Lossless pack": f"{found.logit_error:.1e} off the stock model's logits",
        "Build": f"{found.tokens:,} tokens in {found.build_seconds:.1f} s, keeping 20%",
    }
    if found.answer is not None:
        rows["Build"] += f", fidelity {summary.fidelity_text(found.fidelity)}"
        rows["Answer"] = f"{found.answer.strip()} (The document says Idra Vell.)"
    rows["First token"] = f"{first['pack']:.2f} s, and {first['stock']:.2f} s for stock, which reads the document first"
    rows["Decoding"] = f"{rate['pack']:.1f} tokens/s, and {rate['stock']:.1f} for stock with the full cache"
    return rows
