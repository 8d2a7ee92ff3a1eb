"""The paper's test: QuALITY's multiple-choice questions, from a pack, the full cache, ordinary RAG and no document.

The model is shown the lettered choices, and its answer is the likeliest letter. Small models favour some letters, so
"No document" shows how much agreement with the full cache comes for nothing.
"""

from collections import defaultdict
from statistics import mean
from string import ascii_uppercase

import msgspec
import torch
from documents import make_parser, print_conditions, spread
from fidelity import layout_of
from report import print_table

import kvpack
from kvpack.ask.parts import context_of
from kvpack.compact.building import assemble_one
from kvpack.compact.fidelity import Exchange, follow
from kvpack.compact.predictors import find_predictor
from kvpack.compact.probing import probe_part
from kvpack.compact.settings import make_settings
from kvpack.engines.context import Context
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.prefill import prefill

FULL = "Full cache"


class Question(msgspec.Struct):
    question: str
    choices: list[str]
    answers: list[str]


class Article(msgspec.Struct):
    id: str
    text: str
    questions: list[Question]


def choose(model, prompt: Prompt, context: Context, questions: list[Question]) -> list[int]:
    def unanswered(each: Question) -> Exchange:
        lines = (f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, each.choices, strict=False))
        text = "\n".join([each.question, *lines, "Answer with the letter of the right choice."])
        return Exchange(prompt.question(text, "The answer is"), [0], torch.empty(0))

    letters = [prompt.text(f" {letter}")[-1] for letter in ascii_uppercase]
    pairs = zip(questions, follow(model, context, [*map(unanswered, questions)]), strict=True)
    return [int(log_probs[0, letters[: len(each.choices)]].argmax()) for each, log_probs in pairs]


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ratio", type=float, default=0.1)
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--passages", nargs="*", type=int, default=[1, 3, 5], help="How many ordinary RAG reads.")
    parser.add_argument("--questions", type=int, help="At most this many for each article, evenly spread.")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error('Give JSON Lines whose questions have "choices", such as quality.jsonl.')
    articles = msgspec.json.Decoder(Article).decode_lines(arguments.data.read_bytes())
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    settings, chosen, right = make_settings(ratio=arguments.ratio, effort=arguments.effort), defaultdict(list), []
    for article in [articles[line - (line > 0)] for line in arguments.lines] if arguments.lines else articles:
        part, questions = layout_of(model, tokenizer, article.text), spread(article.questions, arguments.questions)
        probed = probe_part(model, part, settings, predictor=find_predictor(identify(model, tokenizer)))
        pack = kvpack.Pack(assemble_one(probed, settings))
        contexts = {FULL: probed.full.context(), f"Pack at {arguments.ratio:g}": context_of(pack.parts[0], model)}
        for way, context in (contexts | {"No document": prefill(model, part.prefix_ids).context()}).items():
            chosen[way] += choose(model, part.prompt, context, questions)
        for count, each in ((count, each) for count in arguments.passages for each in questions):
            found = [own.text for source in pack.search(each.question) for own in source.passages][:count]
            context = prefill(model, part.prefix_ids + part.prompt.document("\n\n".join(found))[0]).context()
            chosen[f"RAG with {count} of the passages"] += choose(model, part.prompt, context, [each])
        right += [each.choices.index(each.answers[0]) for each in questions]

        def same(ours: list[int], theirs: list[int]) -> str:
            return f"{mean(a == b for a, b in zip(ours, theirs, strict=True)):.1%}"

        header = [f"Up to {article.id}, {len(right)} questions", "Right", "The full cache's choice"]
        print_table(header, ([way, same(own, right), same(own, chosen[FULL])] for way, own in chosen.items()))


if __name__ == "__main__":
    main()
