"""Fidelity and file size at several ratios, on each document's own questions. The questions never feed a build."""

import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from documents import make_parser, print_conditions, read_documents

import kvpack
from kvpack.api.options import make_settings
from kvpack.building.assembly import assemble
from kvpack.building.fidelity import answer_greedily, mean_kl
from kvpack.building.study import study_document
from kvpack.runtime.cache import CACHE_ARGUMENT
from kvpack.runtime.decoding import stop_ids


class Result(NamedTuple):
    kl: float
    kl_without_document: float
    estimate: float | None
    share_of_size_limit: float
    times_smaller: float


def size_limit(header: kvpack.Header) -> float:
    """1.1 × ratio × the document's full 16-bit cache, plus the prefix and 64 KiB."""
    document = header.full_slots * header.model.head_size * 2 * 2
    return 1.1 * header.settings.ratio * document + (header.full_cache_bytes - document) + 64 * 1024


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ratios", nargs="+", type=float, default=[0.2, 0.1])
    parser.add_argument("--mixes", nargs="+", metavar="RATIO:BITS", help="In place of --ratios, which are at 16 bits.")
    arguments = parser.parse_args()
    mixes = [(float(ratio), int(bits)) for ratio, bits in (mix.split(":") for mix in arguments.mixes or ())]
    mixes = mixes or [(ratio, 16) for ratio in arguments.ratios]
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)

    results = defaultdict(list)
    documents = read_documents(arguments)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pack.safetensors")
        for document in documents:
            # These are the two steps of kvpack.build. The first does not depend on the ratio, so it is done once.
            study = study_document(model, tokenizer, document.text, make_settings())
            turns = [study.document.prompt.question(entry.question) for entry in document.questions]
            exchanges = answer_greedily(model, study.full.context(), turns, stop_ids(model, tokenizer))
            baseline = mean_kl(model, study.no_document, exchanges)
            for ratio, bits in mixes:
                kvpack.Pack(assemble(study, make_settings(ratio=ratio, bits=bits))).save(path)
                pack, size = kvpack.load(path), path.stat().st_size
                kl = mean_kl(model, pack.prepare(model, tokenizer, "?")[CACHE_ARGUMENT].context, exchanges)
                sizes = size / size_limit(pack.header), pack.header.full_cache_bytes / size
                results[ratio, bits].append(Result(kl, baseline, pack.fidelity, *sizes))
            kls = ", ".join(f"{rows[-1].kl:.4f}" for rows in results.values())
            print(f"{document.id}: {pack.header.num_tokens} tokens, KL {kls}; {baseline:.3f} with none", flush=True)

    print(f"\n{len(documents)} documents, {sum(len(document.questions) for document in documents)} questions")
    print("| Ratio | Bits | KL | Fidelity | Worst document | Own estimate | Largest file, of its limit | Smaller by |")
    print("|---" * 8 + "|")
    for (ratio, bits), rows in results.items():
        kl, baseline = mean(row.kl for row in rows), mean(row.kl_without_document for row in rows)
        worst = min(1 - row.kl / row.kl_without_document for row in rows)
        estimates = [row.estimate for row in rows if row.estimate is not None]
        estimate = f"{mean(estimates):.1%}" if estimates else "not measurable"
        sizes = f"{max(row.share_of_size_limit for row in rows):.0%} | {mean(row.times_smaller for row in rows):.1f}×"
        print(f"| {ratio} | {bits} | {kl:.4f} | {1 - kl / baseline:.1%} | {worst:.1%} | {estimate} | {sizes} |")


if __name__ == "__main__":
    main()
