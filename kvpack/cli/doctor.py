"""The verbs that check a model and a machine: models and doctor."""

from typing import Annotated

from typer import Argument, Exit, Option

import kvpack
from kvpack.cli.options import Json, LoadFlags, Model, Quantize, Revision
from kvpack.cli.summary import fidelity_text, size_of
from kvpack.cli.terminal import complain, print_json, print_rows, progress_bars, show

_VERDICTS = {"run": "has been run", "tested": "its family is tested", "untested": "untested; checked on loading"}
_KERNELS = {
    "native": "the C kernel",
    "torch": "torch's kernels (the faster C kernel needs a compiler with OpenMP)",
    "triton": "the Triton kernel",
    "gpu": "torch's kernels (the faster one needs CUDA and Triton)",
}


def models(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Hub names or folders. No weights are downloaded.")
    ] = None,
    revision: Revision = None,
    quantize: Quantize = None,
    as_json: Json = False,
) -> None:
    """List the tried models, or tell whether others will work.

    \b
    kvpack models
    kvpack models Qwen/Qwen3-8B --quantize 4
    """
    reports = list(kvpack.tried_models())
    if names or quantize:
        names = names or [each.name for each in reports]
        reports = [kvpack.check_model(name, revision=revision, quantize=quantize) for name in names]
    usable = [each for each in reports if each.status != "refused"]
    if as_json:
        print_json(reports)
    elif usable:
        width = max(len(each.name) for each in usable)
        show(f"{'Model':{width}}  {'Weights':>9}  {'Pack':>9}")
        for each in usable:
            weights, pack = size_of(each.weight_bytes), size_of(each.pack_bytes)
            show(f"{each.name:{width}}  {weights:>9}  {pack:>9}  {_VERDICTS[each.status]}")
        show("Weights are at 16 bits unless quantised. A pack is of 1,000 tokens, and keeps 20%.")
    for each in reports:
        if each.reason is not None:
            complain(each.reason)
    raise Exit(1 if len(usable) < len(reports) else 0)


def doctor(
    *,
    shape: Annotated[
        str | None,
        Option("--random", metavar="SHAPE", help="Random weights in a real model's shape, such as qwen3-4b."),
    ] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="The document's length. Default: 500, or up to 32,000 on CUDA.")
    ] = None,
    model: Model = None,
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Check that kvpack is right and fast on your device and model.

    \b
    kvpack doctor
    kvpack doctor --random qwen3-8b --device cuda
    """
    with progress_bars() as progress:
        found = kvpack.check_up(model, shape=shape, tokens=tokens, progress=progress, **loading.keywords)
    if as_json:
        print_json(found)
    else:
        print_rows(_rows(found))
        if not found.problems:
            show("All checks passed.", "bold")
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
        "Toy build": f"{found.build_error:.2f} times the loss of one on the CPU",
        "Build": f"{found.tokens:,} tokens in {found.build_seconds:.1f} s, keeping {found.ratio:.0%}",
    }
    if found.answer is not None:
        rows["Build"] += f", fidelity {fidelity_text(found.fidelity)}"
        rows["Answer"] = f"{found.answer.strip()} (The document says Idra Vell.)"
    rows["First token"] = f"{first['pack']:.2f} s, and {first['stock']:.2f} s for stock, which reads the document first"
    share = rate["pack"] / rate["limit"]
    rows["1 request"] = (
        f"{rate['pack']:.1f} tokens/s, {share:.0%} of the rate with no document, and {rate['stock']:.1f} for stock"
    )
    if "pack graph" in rate:
        share = rate["pack graph"] / rate["limit graph"]
        rows["As a graph"] = f"{rate['pack graph']:.1f} tokens/s, {share:.0%} of a graph's rate with no document"
    batch, sizes = found.batch_tokens_per_second, found.batch_sizes
    rows[f"{sizes['pack']} requests"] = (
        f"{batch['pack']:.1f} tokens/s, and {batch['stock']:.1f} for stock, which has room for {sizes['stock']}"
    )
    own, stock = (size_of(found.cache_bytes[name]) for name in ("pack", "stock"))
    rows["Memory"] = f"{own} of slots for all requests, and {stock} of cache for each of stock's"
    rows["Bandwidth"] = f"attention reads the slots at {found.bandwidth_share:.0%} of the memory's speed"
    return rows
