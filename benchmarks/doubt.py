"""Does a spike in an answer's perplexity mark the answers that a pack got wrong and the full cache got right?"""

from statistics import mean

import torch
from documents import make_parser, print_conditions, read_documents
from report import print_table

import kvpack
from kvpack.compact.fidelity import write_answers
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from kvpack.engines.transformers.hooks import stop_ids

FLAGGED = 0.25  # The share of the answers that a fallback would give again.


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ratio", type=float, default=0.05)
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    prompt, stop, rows = Prompt(tokenizer), stop_ids(model, tokenizer), []
    for document in read_documents(arguments):
        pack = kvpack.build(model, tokenizer, document.text, ratio=arguments.ratio)
        turns = [prompt.question(entry.question) for entry in document.questions]
        contexts = (
            kvpack.Session(pack, model, tokenizer).prepare("?", exact=exact)[CACHE_ARGUMENT].contexts[0]
            for exact in (False, True)
        )
        answers = (write_answers(model, context, turns, stop) for context in contexts)
        for entry, own, full in zip(document.questions, *answers, strict=True):
            surprises = -own.log_probs.amax(dim=1)
            marks = [bool(entry.is_answered_by(tokenizer.decode(each.answer))) for each in (own, full)]
            rows.append({"Mean": surprises.mean().item(), "Highest": surprises.max().item(), "marks": marks})
    lost = [row for row in rows if row["marks"] == [False, True]]
    others = [row for row in rows if row not in lost]
    pack_right, full_right = (mean(row["marks"][side] for row in rows) for side in (0, 1))
    print(f"{len(rows)} questions. Right: {pack_right:.1%} from packs, {full_right:.1%} from text. Lost: {len(lost)}.")
    if not (lost and others):
        return
    lines = []
    for measure in ("Mean", "Highest"):
        area = mean(one[measure] > other[measure] for one in lost for other in others)
        flagged = sorted(rows, key=lambda row, measure=measure: -row[measure])[: int(FLAGGED * len(rows))]
        accuracy = mean(row["marks"][row in flagged] for row in rows)
        lines.append([measure, f"{area:.2f}", str(sum(row in lost for row in flagged)), f"{accuracy:.1%}"])
    print_table(["Surprise", "Area under ROC", "Lost answers in the top quarter", "Accuracy with a fallback"], lines)


if __name__ == "__main__":
    main()
