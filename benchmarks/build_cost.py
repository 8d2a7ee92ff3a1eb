"""Time and memory to build each document's pack, against a stock prefill of it in the same run."""

import argparse
import resource
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import peers
import torch
from documents import make_parser, now, print_conditions, read_documents, stock_seconds
from fidelity import head_shares, layout_of

import kvpack
from kvpack.compact.settings import EFFORTS
from kvpack.engines.transformers.prefill import prefill
from kvpack.matching.score import slots_per_head


def seconds_of(function: Callable[[], object]) -> float:
    start = now()
    function()
    return now() - start


def build_pack(model: Any, tokenizer: Any, text: str, ratio: float, effort: str) -> None:
    ends: dict[str, float] = {}
    start = now()

    def note(stage: str, done: int, total: int) -> None:
        ends[stage] = now()

    pack = kvpack.build(model, tokenizer, text, ratio=ratio, effort=effort, progress=note)
    stages = zip(ends, [start, *ends.values()], ends.values(), strict=False)
    print("   ", "; ".join(f"{stage} {end - begin:.1f} s" for stage, begin, end in stages), f"-> {pack.fidelity}")


def build_paper(model: Any, tokenizer: Any, text: str, ratio: float, shares: torch.Tensor | None) -> None:
    document = layout_of(model, tokenizer, text)
    subject = peers.Subject(model, document, prefill(model, document.prefix_ids + document.token_ids), 0)
    shares = torch.ones(len(list(subject.heads()))) if shares is None else shares
    num_tokens = len(document.token_ids)
    peers.prepare_paper(subject)(peers.share_out(shares, slots_per_head(ratio, num_tokens), num_tokens))


def time_folder(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    """Each document's prefill is timed as soon as its pack is saved, since a shared machine's speed drifts."""
    documents = {f"{number}.txt": document.text for number, document in enumerate(read_documents(arguments))}
    loading = {"model": arguments.model, "device": arguments.device, "dtype": arguments.dtype}
    prefills: list[float] = []
    estimates: list[float] = []

    def time_prefill(result: kvpack.FileResult) -> None:
        estimates.extend([] if result.fidelity is None else [result.fidelity])
        prefills.append(stock_seconds(model, tokenizer(documents[result.name]).input_ids))

    stock_seconds(model, tokenizer(documents["0.txt"]).input_ids)
    for effort in arguments.methods:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in documents.items():
                Path(folder, name).write_text(text)
            prefills.clear()
            estimates.clear()
            build = partial(kvpack.build_folder, folder, **loading, ratio=arguments.ratio, effort=effort)
            seconds = seconds_of(partial(build, on_result=time_prefill)) - sum(prefills)
        print(f"{effort}: {len(documents)} documents in {seconds:.1f} s, {seconds / sum(prefills):.1f} prefills each")
        print(f"  Estimated fidelity: {mean(estimates):.2%} on average, and {min(estimates):.2%} at least")


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ratio", type=float, default=0.1)
    parser.add_argument("--methods", nargs="+", choices=[*EFFORTS, "paper", "paper-budgets"], default=["standard"])
    parser.add_argument("--folder", action="store_true", help="Build all the documents as one folder, files and all.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    ratio, builders = arguments.ratio, {effort: partial(build_pack, effort=effort) for effort in EFFORTS}
    builders["paper"] = partial(build_paper, shares=None)
    if "paper-budgets" in arguments.methods:
        builders["paper-budgets"] = partial(build_paper, shares=head_shares(model, tokenizer, [ratio])[ratio])

    if arguments.folder:
        time_folder(model, tokenizer, arguments)
    for document in () if arguments.folder else read_documents(arguments):
        token_ids = tokenizer(document.text).input_ids
        print(f"{document.id}: {len(token_ids):,} tokens at ratio {ratio}", flush=True)
        stock_seconds(model, token_ids[:512])  # Warm up, so that the prefill is not charged for the first use.
        # A shared machine's speed drifts, so a prefill is timed before and after each build.
        prefills, builds = [stock_seconds(model, token_ids)], {}
        for method in arguments.methods:
            builds[method] = seconds_of(partial(builders[method], model, tokenizer, document.text, ratio))
            prefills.append(stock_seconds(model, token_ids))
        print(f"  Stock prefill: {mean(prefills):.1f} s, the mean of", ", ".join(f"{each:.1f}" for each in prefills))
        for method, seconds in builds.items():
            print(f"  {method}: {seconds:.1f} s, {seconds / mean(prefills):.1f} times", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak memory of the process, model included: {peak / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
