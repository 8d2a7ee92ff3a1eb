"""Fidelity over a long thought. A build's probes are answered in 32 tokens, and a thought goes on far past that."""

import torch
from documents import make_parser, print_conditions, read_documents
from report import print_table

import kvpack
from kvpack.ask.parts import context_of
from kvpack.compact.fidelity import divergence, follow, write_answers
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.hooks import stop_ids
from kvpack.engines.transformers.prefill import prefill


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--tokens", type=int, default=256, help="The longest thought with its answer.")
    parser.add_argument("--questions", type=int, default=8, help="For each document.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    prompt, kls = Prompt(tokenizer, template_args={"enable_thinking": True}), ([], [])
    for document in read_documents(arguments):
        pack = kvpack.build(model, tokenizer, document.text, ratio=arguments.ratio, template_args=prompt.template_args)
        full = prefill(model, pack.prefix_ids + pack.parts[0].token_ids).context()
        turns = [prompt.question(each.question) for each in document.questions[: arguments.questions]]
        answers = write_answers(model, full, turns, stop_ids(model, tokenizer), max_new_tokens=arguments.tokens)
        print(repr(tokenizer.decode(answers[0].answer)), flush=True)
        for own, context in zip(
            kls, (context_of(pack.parts[0], model), prefill(model, pack.prefix_ids).context()), strict=True
        ):
            own += [divergence(each.log_probs, next(follow(model, context, [each]))) for each in answers]
    lines, step = [], max(1, arguments.tokens // 4)
    for start in range(0, max(map(len, kls[0])), step):
        packed, without = (torch.cat([each[start : start + step] for each in own]) for own in kls)
        lines.append(
            [
                f"{start + 1} to {start + step}",
                str(len(packed)),
                f"{packed.mean():.4f}",
                f"{1 - packed.mean() / without.mean():.1%}",
            ]
        )
    print_table(["Tokens", "Count", "KL", "Fidelity"], lines)


if __name__ == "__main__":
    main()
