"""KL of a saved pack at ratio 1 from a stock model that kvpack never touched, reading the whole prompt."""

import tempfile
from pathlib import Path
from statistics import mean

import torch
from documents import make_parser, print_conditions, read_documents

import kvpack
from kvpack.compact.fidelity import ANSWER_TOKENS, divergence


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--questions", type=int, default=3, help="For each document. Each costs a whole prefill.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    stock, _ = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)

    means = []
    for document in read_documents(arguments):
        with tempfile.TemporaryDirectory() as folder:
            kvpack.build(model, tokenizer, document.text, ratio=1).save(Path(folder, "pack"))
            pack = kvpack.load(Path(folder, "pack"))
        kls = []
        for entry in document.questions[: arguments.questions]:
            inputs = kvpack.Session(pack, model, tokenizer).prepare(entry.question)
            ids = [pack.prefix_ids + pack.parts[0].token_ids + inputs["input_ids"][0].tolist()]
            prompt = torch.tensor(ids, device=stock.device)
            result = stock.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=ANSWER_TOKENS,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
            full = torch.cat(result.logits).log_softmax(dim=-1)
            fed = torch.cat([inputs["input_ids"], result.sequences[:, prompt.shape[1] : -1]], dim=1)
            logits = model(**{**inputs, "input_ids": fed, "attention_mask": torch.ones_like(fed)}).logits
            kls.append(divergence(full, logits[0, -len(full) :].float().log_softmax(dim=-1)))
        means.append(torch.cat(kls).mean().item())
        print(f"{document.id}: KL {means[-1]:.1e}", flush=True)
    print(f"KL at ratio 1: {mean(means):.1e}")


if __name__ == "__main__":
    main()
