"""How often a search ranks the right document first, and how long it takes over a large library.

Search reads only a pack's text, so the packs here hold the real texts beside the slots of a tiny random model.
"""

import dataclasses
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import torch
from documents import make_parser, read_documents
from msgspec.structs import replace

import kvpack
from kvpack.building.assembly import source_of
from kvpack.format.file import Contents
from kvpack.format.writing import write_contents

sys.path.append(str(Path(__file__).parents[1]))
from tests.tiny import tiny_model, tiny_tokenizer


def write_packs(texts: dict[str, str], folder: Path) -> None:
    model = kvpack.build(tiny_model(), tiny_tokenizer(), "A text.")._contents
    for number, (name, text) in enumerate(texts.items()):
        part = dataclasses.replace(model.parts[0](), text=torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))
        header = replace(model.header, source=source_of(kvpack.Document(text, name)))
        with (folder / f"{number}.safetensors").open("wb") as file:
            write_contents(Contents(header, model.prefix, [lambda part=part: part], list), file)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", type=int, help="Time a library of this many packs, each of five random paragraphs.")
    arguments = parser.parse_args()
    documents = read_documents(arguments)
    asked = [(str(number), entry.question) for number, each in enumerate(documents) for entry in each.questions]
    # Numbers for names, since a title would help the search.
    texts = {str(number): document.text for number, document in enumerate(documents)}
    if arguments.parts:
        rng, paragraphs = random.Random(0), [each for text in texts.values() for each in text.split("\n\n")]
        texts = {str(number): "\n\n".join(rng.choices(paragraphs, k=5)) for number in range(arguments.parts)}
    with tempfile.TemporaryDirectory() as folder:
        write_packs(texts, Path(folder))
        for label in ("Indexing", "Opening the index again"):
            start = time.perf_counter()
            library = kvpack.Library(folder)
            print(f"{label}: {time.perf_counter() - start:.2f} s for {library.num_parts:,} parts")
        times, ranks = [], []
        for name, question in asked:
            start = time.perf_counter()
            names = [source.name for source in library.search(question)]
            times.append(1000 * (time.perf_counter() - start))
            ranks.append(names.index(name) if name in names else len(texts))
    print(f"{len(asked)} searches: median {median(times):.1f} ms, slowest {max(times):.1f} ms")
    if not arguments.parts:
        first, among = (mean(rank < count for rank in ranks) for count in (1, 3))
        print(f"The right document is first for {first:.1%}, and among the first three for {among:.1%}")


if __name__ == "__main__":
    main()
