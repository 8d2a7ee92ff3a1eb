"""Ordinary packs in a running vLLM server, beside the transformers engine in float32.

Start it first on the folder of packs, as docs/engines.md shows, with --max-logprobs 200. The tokens that are not among
those 200 count as one, for every engine. The packs are built into that folder, and kept there for the next run.
"""

import time
from pathlib import Path

import torch
from documents import make_parser, print_conditions, read_documents, spread
from engines import log_probs
from library import build
from report import print_table

import kvpack
from kvpack.ask.parts import CachedSlots

TOP, NUM_TOGETHER = 200, 16


def divergence(full: torch.Tensor, other: torch.Tensor, is_listed: torch.Tensor) -> float:
    listed = torch.where(is_listed, full.exp() * (full - other), 0).sum(dim=1)
    ours, theirs = ((1 - (each.exp() * is_listed).sum(dim=1)).clamp(min=1e-6) for each in (full, other))
    return float((listed + ours * (ours / theirs).log()).mean())


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--questions", type=int, default=50, help="In all, evenly spread.")
    arguments = parser.parse_args()
    documents = read_documents(arguments)
    packs = list(map(kvpack.load, build({each.id: each.text for each in documents}, arguments.packs, arguments)))
    library = kvpack.Library(arguments.packs)
    exact, served = (
        kvpack.Session(library, dtype="float32"),
        kvpack.Session(kvpack.Library(arguments.packs), engine="vllm"),
    )
    print_conditions(exact.model)
    pairs = [(pack, each.question) for pack, own in zip(packs, documents, strict=True) for each in own.questions]
    pairs, client = spread(pairs, arguments.questions), served.engine.client

    before = client.status()
    together = [question for _, question in spread(pairs, NUM_TOGETHER)]
    read = {source.path for each in served.ask_many(together) for source in each.sources}
    after = client.status()
    loads = f"{after.num_loads - before.num_loads} loads, and {after.num_bytes / 1e6:.1f} MB held"
    print(f"{len(together)} requests at once read {len(read)} packs, with {loads}", flush=True)

    answers, seconds = [], []
    for session in (exact, served):
        start = time.monotonic()
        answers.append(session.ask_many([question for _, question in pairs]))
        seconds.append(time.monotonic() - start)
    same = sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(*answers, strict=True))
    joined, declined = sum(len(each.sources) > 1 for each in answers[1]), sum(not each.sources for each in answers[1])
    print(f"With search and focus, {same} of {len(pairs)} answers are the transformers engine's to the last token")
    print(f"{joined} join several parts, and {declined} are declined. vLLM took {seconds[1] / seconds[0]:.1f}× as long")

    served.engine.server.num_logprobs, kls = TOP, dict.fromkeys(["No document", "transformers", "vLLM"], 0.0)
    for pack in packs:
        (part,), prompt = pack.parts, exact.engine.prompt(pack.header.settings)
        turns = [prompt.question(question) for own, question in pairs if own is pack]
        expected, written = log_probs(exact.engine, pack, tuple(part.token_ids), turns)
        ways = [(exact, ()), (exact, CachedSlots(part)), (served, CachedSlots(part))]
        found = [log_probs(session.engine, pack, content, turns, written)[0] for session, content in ways]
        for label, own in zip(kls, found, strict=True):
            kls[label] += divergence(expected, own, found[-1].isfinite()) / len(packs)
    rows = [[label, f"{kl:.4f}", f"{1 - kl / kls['No document']:.1%}"] for label, kl in kls.items()]
    print_table(["Bare questions", "KL", "Fidelity"], rows)


if __name__ == "__main__":
    main()
