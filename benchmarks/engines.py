"""The fidelity of packs in each engine, against the whole text in transformers with float32 weights.

An engine can be named with other weights, as in llama.cpp=model.gguf, or with their bits, as in native=4.
Packs are built into the given folder, and kept there for the next run. The questions never feed a build.
"""

from pathlib import Path
from typing import Any

import torch
from documents import make_parser, print_conditions, read_documents
from library import build
from report import print_table

import kvpack
from kvpack.ask.parts import CachedSlots
from kvpack.compact.fidelity import ANSWER_TOKENS
from kvpack.engines.decoding import Sampling, Turn, run
from kvpack.engines.engine import Engine, Plan, Segment


def log_probs(
    engine: Engine, pack: kvpack.Pack, content: Any, turns: list[list[int]], answers: list[list[int]] | None = None
) -> tuple[torch.Tensor, list[list[int]]]:
    """Behind slots or a text, along the given answers or else along its own, which it returns too."""
    (context,) = engine.contexts([Plan(tuple(pack.prefix_ids), (Segment(content),))])
    lengths = [ANSWER_TOKENS] * len(turns) if answers is None else map(len, answers)
    stop = engine.stop_ids if answers is None else ()
    # vLLM sends the likeliest tokens only for an answer with a lean, and their logits are normalised already.
    samplings = (Sampling(stop, length, lean=lambda answer: {}) for length in lengths)
    seated = [Turn(context, turn, sampling) for turn, sampling in zip(turns, samplings, strict=True)]
    rows: list[list[torch.Tensor]] = [[] for _ in turns]
    for step in run(engine.batch(), seated):
        for row, logits in step.items():
            own = torch.as_tensor(logits).float()
            rows[row].append(own if engine.name == "vllm" else own.log_softmax(dim=0))
            if answers is not None:
                seated[row].answer[-1] = answers[row][len(rows[row]) - 1]
    return torch.stack([each for row in rows for each in row]), [turn.answer for turn in seated]


def start(pack: kvpack.Pack, label: str) -> Engine:
    engine, _, weights = label.partition("=")
    options = {"quantize": weights} if weights.isdigit() else {"model": weights or None}
    return kvpack.Session(pack, engine=engine, **options).engine


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--engines", nargs="+", default=["native"], metavar="ENGINE[=WEIGHTS]")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--questions", type=int, default=8, help="For each document.")
    arguments = parser.parse_args()
    documents = read_documents(arguments)
    packs = list(map(kvpack.load, build({each.id: each.text for each in documents}, arguments.packs, arguments)))
    exact = kvpack.Session(packs[0], dtype="float32").engine
    print_conditions(exact.model)
    engines = {"float32": exact} | {label: start(packs[0], label) for label in arguments.engines}
    kls = dict.fromkeys(["No document", *engines], 0.0)
    for document, pack in zip(documents, packs, strict=True):
        (part,), prompt = pack.parts, exact.prompt(pack.header.settings)
        turns = [prompt.question(each.question) for each in document.questions[: arguments.questions]]
        expected, answers = log_probs(exact, pack, tuple(part.token_ids), turns)
        for label in kls:
            engine, content = (engines[label], CachedSlots(part)) if label in engines else (exact, ())
            own = log_probs(engine, pack, content, turns, answers)[0]
            kls[label] += float((expected.exp() * (expected - own)).sum(dim=1).mean()) / len(packs)
    rows = [[label, f"{kl:.4f}", f"{1 - kl / kls['No document']:.1%}"] for label, kl in kls.items()]
    print_table(["Engine", "KL", "Fidelity"], rows)
    print(f"\nThe packs state {sum(pack.fidelity for pack in packs) / len(packs):.1%}")


if __name__ == "__main__":
    main()
