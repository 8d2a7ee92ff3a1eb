"""Build each document from its first piece and append the others. Fidelity is against the whole text, read at once."""

import re
import time
from itertools import pairwise

from documents import make_parser, print_conditions, read_documents

import kvpack


def cut(text: str, count: int) -> list[str]:
    """Into pieces of about equal length, after sentences."""
    breaks = [match.end() for match in re.finditer(r"""[.!?]["']?\s+""", text)]
    cuts = [min(breaks, key=lambda place: abs(place - len(text) * index / count)) for index in range(1, count)]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--pieces", type=int, default=5)
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--time", action="store_true", help="Also time a rebuild, beside the last append.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    for document in read_documents(arguments):
        first, *others = cut(document.text, arguments.pieces)
        pack = kvpack.build(model, tokenizer, first, ratio=arguments.ratio)
        for piece in others:
            start = time.perf_counter()
            pack = pack.append(model, tokenizer, piece)
            seconds = time.perf_counter() - start
        line = f"{document.id}: {pack.header.num_tokens:,} tokens in {len(pack.parts)} part"
        if arguments.time:
            start = time.perf_counter()
            kvpack.build(model, tokenizer, document.text, ratio=arguments.ratio)
            rebuild = time.perf_counter() - start
            line += f"; last append {seconds:.1f} s, rebuild {rebuild:.1f} s ({seconds / rebuild:.0%})"
        (score,) = kvpack.evaluate(model, tokenizer, pack, document.questions).packs
        print(f"{line}; KL {score.kl:.4f}, fidelity {score.fidelity:.1%} (estimated {pack.fidelity:.1%})", flush=True)


if __name__ == "__main__":
    main()
