"""Portable packs in a running vLLM server, beside its own reading of the whole text.

Start it first, as docs/engines.md shows, with --max-logprobs 200.
"""

import math
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import httpx
from documents import make_parser, print_conditions, read_documents

import kvpack
from kvpack.engines.prompt import Prompt

ANSWER_TOKENS, TOP = 32, 200


class Server:
    def __init__(self, url: str) -> None:
        self._client = httpx.Client(base_url=url, timeout=3600, trust_env=False)
        self._model = self._client.get("/v1/models").json()["data"][0]["id"]

    def post(self, route: str, pack: str | None, **body: Any) -> list[Any]:
        body |= {"model": self._model, "temperature": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        body |= {"kv_transfer_params": {"kvpack": pack}} if pack else {}
        return self._client.post(f"/v1/{route}", json=body).raise_for_status().json()["choices"]

    def chat(self, content: str, pack: str | None = None, max_tokens: int = ANSWER_TOKENS, **more: Any) -> list[int]:
        messages = [{"role": "user", "content": content}]
        return self.post("chat/completions", pack, messages=messages, max_tokens=max_tokens, **more)[0]["token_ids"]

    def along(self, prompt: list[int], answer: list[int], pack: str | None = None) -> list[dict[str, float]]:
        """The likeliest tokens at each place of the answer."""
        prompts = [prompt + answer[:length] for length in range(len(answer))]
        choices = self.post("completions", pack, prompt=prompts, max_tokens=1, logprobs=TOP)
        return [choice["logprobs"]["top_logprobs"][0] for choice in choices]


def divergence(full: dict[str, float], other: dict[str, float]) -> float:
    """The tokens that are not among the likeliest of both count as one."""
    pairs = [(math.exp(full[token]), math.exp(other[token])) for token in full.keys() & other.keys()]
    pairs.append(tuple(max(1 - sum(pair[side] for pair in pairs), 1e-6) for side in (0, 1)))
    return sum(p * math.log(p / q) for p, q in pairs)


def pace(server: Server, contents: list[str], pack: str | None) -> str:
    """The first question fills vLLM's prefix cache, and is timed apart."""
    seconds = []
    for content, length in [(each, length) for each in contents for length in (1, ANSWER_TOKENS)]:
        start = time.perf_counter()
        server.chat(content, pack, length, ignore_eos=True)
        seconds.append(time.perf_counter() - start)
    rate = ANSWER_TOKENS / median(seconds[1::2])
    return f"first token {seconds[0]:.2f} s at first, then {median(seconds[2::2]):.2f} s, {rate:.1f} tokens/s"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--server", required=True)
    parser.add_argument("--packs", type=Path, required=True, help="The connector's folder.")
    parser.add_argument("--questions", type=int, default=8, help="For each document.")
    parser.add_argument("--time", action="store_true", help="Measure speed in place of fidelity.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    server, prompt, same, kls = Server(arguments.server), Prompt(tokenizer), [], []
    for document in read_documents(arguments):
        for ratio in (0.2,) if arguments.time else (1, 0.2):
            pack = kvpack.build(model, tokenizer, document.text, ratio=ratio, portable=True)
            pack.save(arguments.packs / f"{ratio}.safetensors")
        questions = [each.question.strip() for each in document.questions[: arguments.questions]]
        with_text = [f"{document.text.strip()}\n\n{question}" for question in questions]
        if arguments.time:
            print(f"The pack: {pace(server, questions, '0.2')}\nThe text: {pace(server, with_text, None)}")
            continue
        text, rows = pack.prefix_ids + pack.parts[0].token_ids, []
        for question, content in zip(questions, with_text, strict=True):
            same.append((answer := server.chat(content)) == server.chat(question, "1"))
            alone = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
            full = server.along(text + prompt.question(question), answer)
            packed = server.along(alone["input_ids"], answer, "0.2")
            none = server.along(pack.prefix_ids + prompt.question(question), answer)
            rows += zip(map(divergence, full, packed), map(divergence, full, none), strict=True)
        kls.append([mean(column) for column in zip(*rows, strict=True)])
    if same:
        fidelity = 1 - mean(each[0] for each in kls) / mean(each[1] for each in kls)
        print(f"Fidelity at 0.2: {fidelity:.1%}. At ratio 1, {sum(same)} of {len(same)} answers are its own.")


if __name__ == "__main__":
    main()
