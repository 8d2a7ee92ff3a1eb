"""How well and how soon packs answer, beside ordinary RAG, through the code of kvpack eval.

Packs are built into the given folder, and kept there for the next run. The questions never feed a build.
"""

import argparse
import re
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from documents import Document, make_parser, print_conditions, read_documents, read_pairs
from library import build
from report import print_table

import kvpack
from kvpack.building.fidelity import ANSWER_TOKENS

# For each way of answering, its results in each round.
Results = dict[str, list[kvpack.Accuracy]]


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--passages", nargs="*", type=int, default=[1, 3, 5], help="How many RAG is given.")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Ask every Nth question.")
    parser.add_argument("--unfocused", action="store_true", help="Also ask the packs with focus=False.")
    parser.add_argument("--own", action="store_true", help="Ask each document's own pack, and its full text.")
    parser.add_argument("--pairs", type=Path, metavar="FILE", help="Ask these two questions in each turn.")
    parser.add_argument("--max-new-tokens", type=int, default=ANSWER_TOKENS)
    parser.add_argument("--rouge", action="store_true", help="Also give ROUGE-L, for long answers.")
    return parser.parse_args()


def rouge_l(text: str, golds: tuple[str, ...]) -> float:
    """The F1 of the longest common subsequence of words, with the closest gold answer. Words are not stemmed."""
    said, best = re.findall(r"\w+", text.lower()), 0.0
    for gold in (re.findall(r"\w+", each.lower()) for each in golds):
        lengths = [0] * (len(gold) + 1)
        for word in said:
            earlier = lengths.copy()
            for at, own in enumerate(gold):
                lengths[at + 1] = earlier[at] + 1 if word == own else max(earlier[at + 1], lengths[at])
        best = max(best, 2 * lengths[-1] / (len(said) + len(gold)))
    return best


def ask(session: kvpack.Session, questions: list[kvpack.Question], arguments: argparse.Namespace) -> Results:
    def compare(passages: list[int], **options: bool) -> tuple[kvpack.Accuracy, ...]:
        longest = arguments.max_new_tokens
        return kvpack.compare_with_rag(session, questions, passages=passages, max_new_tokens=longest, **options)

    packs, *others = compare(arguments.passages)
    results = {"The packs": [packs]} | {f"RAG, the best {way.passages}": [way] for way in others}
    if arguments.unfocused:
        results["The packs, without focus"] = list(compare([], focus=False))
    return results


def ask_full_text(session: kvpack.Session, document: Document, longest: int, every: int) -> list[str]:
    asked = [each.question for each in document.questions[::every]]
    return [answer.text for answer in session.ask_many(asked, exact=True, max_new_tokens=longest)]


def print_results(
    results: Results, full: list[str], golds: list[tuple[kvpack.Question, ...]], has_rouge: bool, tokenizer: Any
) -> None:
    """golds has, for each turn, the one or two questions that it asks."""
    texts = {label: [text for way in ways for text in way.answers] for label, ways in results.items()}
    texts |= {"The full text": full} if full else {}
    cases = {
        label: [(gold, text) for own, text in zip(golds, each, strict=True) for gold in own]
        for label, each in texts.items()
    }
    marks = {label: [bool(gold.is_answered_by(text)) for gold, text in each] for label, each in cases.items()}
    lines = []
    for label, own in cases.items():
        outcomes, ways = list(zip(marks["The packs"], marks[label], strict=True)), results.get(label)
        line = [label, f"{mean(marks[label]):.1%}", f"{mean(gold.f1(text) for gold, text in own):.1%}"]
        line.append(f"{mean(rouge_l(text, gold.answers) for gold, text in own):.1%}" if has_rouge else "")
        line.append(f"{mean(len(tokenizer.tokenize(text)) for text in texts[label]):.1f}")
        line.append(f"{median(way.first_token_seconds for way in ways):.2f} s" if ways else "")
        lines.append([*line, f"{outcomes.count((True, False))} won, {outcomes.count((False, True))} lost"])
    print_table([f"{len(golds)} turns", "Accuracy", "F1", "ROUGE-L", "Tokens", "First token", "The packs"], lines)
    cited = [passage for way in results["The packs"] for passage in way.cited]
    turns = zip(golds, texts["The packs"], cited, strict=True)
    held = [bool(own[0].is_answered_by(passage)) for own, text, passage in turns if own[0].is_answered_by(text)]
    if held and len(golds[0]) == 1:
        print(f"\nThe first cited passage holds the gold answer for {mean(held):.1%} of {len(held)} right answers")


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    documents, every = read_documents(arguments), arguments.every
    paths = build({document.id: document.text for document in documents}, arguments.packs, arguments)
    loading = {"device": arguments.device, "dtype": arguments.dtype}
    session = kvpack.Session(kvpack.Library(*paths), arguments.model, **loading)
    print_conditions(session.model)
    results: Results = {}
    full: list[str] = []
    if arguments.pairs:
        pairs = read_pairs(arguments.pairs, documents)[::every]
        golds = [pair.questions for pair in pairs]
        results = ask(session, [kvpack.Question(pair.turn, pair.questions[0].answers) for pair in pairs], arguments)
    elif arguments.own:
        golds = [(entry,) for document in documents for entry in document.questions[::every]]
        for document, path in zip(documents, paths, strict=True):
            own = session.with_documents(kvpack.load(path))
            for label, ways in ask(own, document.questions[::every], arguments).items():
                results.setdefault(label, []).extend(ways)
            full += ask_full_text(own, document, arguments.max_new_tokens, every)
    else:
        golds = [(entry,) for document in documents for entry in document.questions][::every]
        results = ask(session, [entry for (entry,) in golds], arguments)
    print_results(results, full, golds, arguments.rouge, session.tokenizer)


if __name__ == "__main__":
    main()
