"""Score a document's tokens with kvpress. peers.py runs this in kvpress's own environment, which has no kvpack."""

import json
import sys
import time

import kvpress
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DynamicCache


def main() -> None:
    job = json.load(sys.stdin)
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"])).to(job["device"])
    scores: list[torch.Tensor] = []

    # The scores do not depend on the ratio, so they are taken before the press evicts, and serve every ratio.
    class KVzip(kvpress.KVzipPress):
        def compress_post(self, model: torch.nn.Module) -> None:
            scores.extend(self.score_val)

    class ExpectedAttention(kvpress.ExpectedAttentionPress):
        def compress(self, *args: object) -> tuple[object, ...]:
            scores.append(self.score(*args))
            return args[2:4]  # Keys and values, as they were.

    press = {"kvzip": KVzip, "expected-attention": ExpectedAttention}[job["press"]](0.5, **job["settings"])
    input_ids = torch.tensor([job["token_ids"]], device=model.device)
    start = time.perf_counter()
    with torch.no_grad(), press(model):
        model.model(input_ids=input_ids, past_key_values=DynamicCache())
    layers = torch.cat(scores).float().cpu()
    save_file({"scores": layers, "seconds": torch.tensor(time.perf_counter() - start)}, job["output"])


if __name__ == "__main__":
    main()
