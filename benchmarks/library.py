"""What searching, joining and cutting into parts cost in accuracy, without focus and with a search by words.

Packs are built into the given folder, and kept there for the next run. The questions never feed a build.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import msgspec
import torch
from documents import Document, make_parser, print_conditions, read_documents
from report import print_table

import kvpack
from kvpack.compact.fidelity import ANSWER_TOKENS
from kvpack.engines.decoding import Sampling
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.engine import decode
from kvpack.engines.transformers.hooks import stop_ids
from kvpack.engines.transformers.prefill import prefill

WAYS = ("alone", "library", "long", "joined")

Answerer = Callable[[Sequence[str], int], list[str]]  # From questions and the longest answer to the answers.


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--part-tokens", nargs="+", type=int, default=[None], help='For "long".')
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Ask every Nth question.")
    return parser.parse_args()


def build(documents: dict[str, str], folder: Path, arguments: argparse.Namespace, **settings: Any) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    records = [{"id": name, "text": text} for name, text in documents.items()]
    (source := folder / "records.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    return build_from(source, folder, arguments, records=True, **settings)[: len(documents)]


def build_from(source: Path, folder: Path, arguments: argparse.Namespace, **settings: Any) -> list[Path]:
    """The packs, in their documents' order. Kept packs of another model are refused, and not built again."""
    loading = {"model": arguments.model, "device": arguments.device, "dtype": arguments.dtype}
    results = kvpack.build_folder(source, folder, ratio=arguments.ratio, confirm=lambda _: False, **loading, **settings)
    if errors := [result.error for result in results if result.status == "failed"]:
        raise SystemExit("\n".join(map(str, errors)))
    return [result.path for result in results if result.path]


def asking(reader: Any, model: Any, tokenizer: Any) -> Answerer:
    def answer(questions: Sequence[str], longest: int) -> list[str]:
        answers = kvpack.Session(reader, model, tokenizer).ask_many(
            questions, max_new_tokens=longest, focus=False, retriever="words"
        )
        return [each.text if each.sources else "" for each in answers]

    return answer


def reading(text: str, model: Any, tokenizer: Any) -> Answerer:
    """The full cache of a text."""
    prompt = Prompt(tokenizer)
    context = prefill(model, prompt.prefix_ids() + prompt.document(text)[0]).context()

    def answer(questions: Sequence[str], longest: int) -> list[str]:
        turns = [prompt.question(question) for question in questions]
        answers = decode(model, context, turns, Sampling(stop_ids(model, tokenizer), longest))
        return tokenizer.batch_decode(answers, skip_special_tokens=True)

    return answer


def measure(label: str, cases: list[tuple[Answerer, list[kvpack.Question]]]) -> list[str]:
    marks = [
        bool(entry.is_answered_by(text))
        for answer, entries in cases
        if entries
        for entry, text in zip(entries, answer([each.question for each in entries], ANSWER_TOKENS), strict=True)
    ]
    print(*(line := [label, str(len(marks)), f"{mean(marks):.1%}"]), flush=True)
    return line


def joined(
    documents: list[Document], packs: list[kvpack.Pack], model: Any, tokenizer: Any, every: int
) -> list[list[str]]:
    """Documents in threes. Each is asked about, so the right one stands in each place a third of the time."""
    trios = [range(start, start + 3) for start in range(0, len(documents) - 2, 3)]
    questions = [[entry for index in trio for entry in documents[index].questions][::every] for trio in trios]

    def full(trio: range) -> Answerer:
        text = "\n\n".join(documents[index].text for index in trio)
        return lambda *arguments: reading(text, model, tokenizer)(*arguments)

    ways = {
        "Three packs joined": [asking(kvpack.compose([packs[i] for i in trio]), model, tokenizer) for trio in trios],
        "The three texts prefilled": [full(trio) for trio in trios],
    }
    return [measure(label, list(zip(ways[label], questions, strict=True))) for label in ways]


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    documents, ways = read_documents(arguments), arguments.ways
    questions = [document.questions[:: arguments.every] for document in documents]
    everything = [entry for entries in questions for entry in entries]
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    lines = []
    if set(ways) != {"long"}:
        paths = build({document.id: document.text for document in documents}, arguments.packs / "each", arguments)
        library, packs = kvpack.Library(arguments.packs / "each"), [kvpack.load(path) for path in paths]
        if "alone" in ways:
            cases = list(zip((asking(pack, model, tokenizer) for pack in packs), questions, strict=True))
            lines.append(measure("The right pack alone", cases))
        if "library" in ways:
            lines.append(measure("The library", [(asking(library, model, tokenizer), everything)]))
        if "joined" in ways:
            lines += joined(documents, packs, model, tokenizer, arguments.every)
    for part_tokens in arguments.part_tokens if "long" in ways else ():
        folder = arguments.packs / f"long-{arguments.ratio:g}-{part_tokens or 'default'}"
        whole = {"all": "\n\n".join(document.text for document in documents)}
        pack = kvpack.load(build(whole, folder, arguments, part_tokens=part_tokens)[0])
        label = f"One long document, in {len(pack.parts)} parts"
        lines.append(measure(label, [(asking(pack, model, tokenizer), everything)]))
    print_table(["Asked of", "Questions", "Gold in 32 tokens"], lines)


if __name__ == "__main__":
    main()
