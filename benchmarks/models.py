"""One model's fidelity, accuracy beside ordinary RAG, build time and size. Its weights may be quantised."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from documents import Document, make_parser, print_conditions, read_documents
from fidelity import layout_of, timed
from report import print_table

import kvpack
from kvpack.ask.parts import context_of
from kvpack.cli.evaluate import exam_rows
from kvpack.compact.building import assemble_one
from kvpack.compact.fidelity import Exchange, mean_kl, write_answers
from kvpack.compact.probing import probe_part
from kvpack.compact.settings import make_settings
from kvpack.engines.transformers.hooks import stop_ids
from kvpack.engines.transformers.prefill import prefill


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--ratios", nargs="+", type=float, default=[0.2, 0.1], help="The exam is for the first.")
    parser.add_argument("--passages", nargs="*", type=int, default=[1, 3], help="How many RAG is given.")
    parser.add_argument("--quantize", type=int, help="Also compare with the full weights, and with their packs.")
    return parser.parse_args()


class Run:
    """A model with one document: its packs, and its answers from the full cache."""

    def __init__(self, model: Any, tokenizer: Any, document: Document, ratios: list[float]) -> None:
        layout = layout_of(model, tokenizer, document.text)
        study, seconds = timed(probe_part, model, layout, make_settings())
        fits = [timed(assemble_one, study, make_settings(ratio=ratio)) for ratio in ratios]
        self.model, self.packs = model, [kvpack.Pack(contents) for contents, _ in fits]
        self.seconds, self.num_tokens = seconds + fits[0][1], len(layout.token_ids)
        turns = [layout.prompt.question(each.question) for each in document.questions]
        self.answers: list[Exchange] = write_answers(model, study.full.context(), turns, stop_ids(model, tokenizer))
        self.without = mean_kl(model, prefill(model, layout.prefix_ids).context(), self.answers)

    def kl(self, pack: kvpack.Pack, model: Any) -> float:
        """From this run's answers, of that model behind that pack."""
        return mean_kl(model, context_of(pack.parts[0], model), self.answers)


def tokens_a_second(session: kvpack.Session, question: str) -> float:
    stream = session.stream(question, top_k=1, retriever="words", max_new_tokens=24)
    next(stream, None)
    start = time.perf_counter()
    list(stream)
    return (len(stream.answer.token_ids) - 1) / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    loading, documents = {"device": arguments.device, "dtype": arguments.dtype}, read_documents(arguments)
    model, tokenizer = kvpack.load_model(arguments.model, **loading, quantize=arguments.quantize)
    plain = kvpack.load_model(arguments.model, **loading)[0] if arguments.quantize else None
    print_conditions(model)
    memory = sum(getattr(weight, "qdata", weight).nbytes for weight in model.parameters())  # torchao's are in qdata.
    kls: dict[str, list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        seconds = num_tokens = 0
        for number, document in enumerate(documents):
            run = Run(model, tokenizer, document, arguments.ratios)
            run.packs[0].save(Path(folder, f"{number}.safetensors"))
            seconds, num_tokens = seconds + run.seconds, num_tokens + run.num_tokens
            cases = [(f"Keeps {ratio:.0%}", run, pack) for ratio, pack in zip(arguments.ratios, run.packs, strict=True)]
            if plain is not None:
                full = Run(plain, tokenizer, document, arguments.ratios[:1])
                cases.append(("The full weights' pack", run, full.packs[0]))
                cases.append(("Its own pack, against the full weights", full, run.packs[0]))
                cases.append(("The full weights' pack, against the full weights", full, full.packs[0]))
            for label, reference, pack in cases:
                kls.setdefault(label, []).append((reference.kl(pack, model), reference.without))
            print(
                f"{document.id}:", ", ".join(f"{1 - own[-1][0] / own[-1][1]:.1%}" for own in kls.values()), flush=True
            )
        fidelities = [
            [label, f"{1 - mean(kl for kl, _ in own) / mean(no for _, no in own):.1%}"] for label, own in kls.items()
        ]
        print_table(["", "Fidelity"], fidelities)
        size, per = sum(path.stat().st_size for path in Path(folder).iterdir()), 1000 / num_tokens
        print(f"\nWeights: {memory / 1e9:.2f} GB. For 1,000 tokens: {seconds * per:.0f} s, {size * per / 1e6:.1f} MB")
        session = kvpack.Session(kvpack.Library(folder), model, tokenizer)
        questions = [question for document in documents for question in document.questions]
        print(f"{tokens_a_second(session, questions[0].question):.1f} tokens a second", flush=True)
        if arguments.passages:
            ways = kvpack.compare_with_rag(session, questions, passages=arguments.passages)
            lines = [[title, *cells] for title, cells in exam_rows(ways).items()]
            print_table([f"{len(questions)} questions", *(way.label for way in ways)], lines)


if __name__ == "__main__":
    main()
