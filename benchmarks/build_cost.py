"""Time and memory to build the longest document's pack, against one stock prefill of it in the same run."""

import resource
import sys
import time

import torch
from documents import longest_document, make_parser, print_conditions

import kvpack


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ratio", type=float, default=0.2)
    arguments = parser.parse_args()
    document = longest_document(arguments)
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)

    ids = tokenizer(document.text, return_tensors="pt").input_ids.to(model.device)
    with torch.no_grad():
        model(ids[:, :512], logits_to_keep=1)  # Warm up, so that the prefill is not charged for the first use.
        start = time.perf_counter()
        model(ids, logits_to_keep=1).logits.cpu()
        prefill = time.perf_counter() - start

    ends: dict[str, float] = {}
    start = time.perf_counter()
    pack = kvpack.build(
        model,
        tokenizer,
        document.text,
        ratio=arguments.ratio,
        progress=lambda stage, done, total: ends.update({stage: time.perf_counter()}),
    )
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    print(f"{document.id}: {pack.header.num_tokens:,} tokens at ratio {arguments.ratio}, estimate {pack.fidelity}")
    for stage, end in ends.items():
        print(f"  {stage}: {end - start:.1f} s")
        start = end
    print(f"Stock prefill {prefill:.1f} s, build {seconds:.1f} s: {seconds / prefill:.1f} times")
    print(f"Peak memory of the process, model included: {peak / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
