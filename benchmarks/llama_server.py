"""Exported packs in a running llama-server, beside its own reading of the whole text. Its counters are checked too.

Start it first: llama-server -m MODEL.gguf --slot-save-path FOLDER
"""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from documents import Document, make_parser, print_conditions, read_documents

import kvpack
from kvpack.engines.llama_server import LlamaServer

ANSWER_TOKENS = 32
GREEDY = {"temperature": 0, "n_predict": ANSWER_TOKENS}


class Engine:
    def __init__(self, url: str, folder: Path, model: Any, tokenizer: Any) -> None:
        self.server, self.folder, self.model, self.tokenizer = LlamaServer(url), folder, model, tokenizer

    def export(self, text: str, ratio: float) -> tuple[kvpack.Pack, kvpack.LlamaState]:
        pack = kvpack.build(self.model, self.tokenizer, text, ratio=ratio, portable=True)
        pack.save(path := self.folder / f"{ratio}.safetensors")
        return pack, kvpack.LlamaState(
            kvpack.export_file(path, to="llama.cpp", server=self.server.url).path, self.server.url
        )

    def from_text(self, prompt: list[int], **options: Any) -> Any:
        return self.server.post("/completion", prompt=prompt, id_slot=0, return_tokens=True, **GREEDY | options)


def from_pack(state: kvpack.LlamaState, turn: list[int], **options: Any) -> Any:
    reply = state._complete(replace(state._plan("?"), turn=tuple(turn)), **GREEDY | options)
    assert reply["timings"]["prompt_n"] == len(turn), "The server evaluated more than the question."
    return reply


@torch.no_grad()
def compare(engine: Engine, document: Document, count: int) -> tuple[list[float | None], list[bool]]:
    """By answer at ratio 1: None, or the likeliest token's lead where it differs. By token at 0.5: a match."""
    (whole, exact), (pack, state) = engine.export(document.text, 1), engine.export(document.text, 0.5)
    questions, gaps, agreements = [entry.question for entry in document.questions[:count]], [], []
    turns = [list(exact._plan(question).turn) for question in questions]
    engine.server.post("/slots/0?action=erase")
    own = [engine.from_text(whole.prefix_ids + whole.parts[0].token_ids + turn, n_probs=2) for turn in turns]
    for question, turn, reply in zip(questions, turns, own, strict=True):
        pairs = zip(from_pack(exact, turn)["tokens"], reply["completion_probabilities"], strict=False)
        top = next((entry["top_logprobs"] for token, entry in pairs if token != entry["id"]), None)
        gaps.append(top and top[0]["logprob"] - top[1]["logprob"])

        answer, inputs = (
            from_pack(state, turn)["tokens"],
            kvpack.Session(pack, engine.model, engine.tokenizer).prepare(question),
        )
        inputs["input_ids"] = torch.cat([inputs["input_ids"], inputs["input_ids"].new_tensor([answer[:-1]])], dim=1)
        logits = engine.model(**inputs | {"attention_mask": None}).logits[0, -len(answer) :]
        agreements += [ours == theirs for ours, theirs in zip(logits.argmax(dim=1).tolist(), answer, strict=True)]
    return gaps, agreements


def time_all(engine: Engine, document: Document, count: int) -> None:
    states = {ratio: engine.export(document.text, ratio) for ratio in (0.5, 0.2)}
    pack, state = states[0.5]
    text = pack.prefix_ids + pack.parts[0].token_ids
    turns = [list(state._plan(entry.question).turn) for entry in document.questions[:count]]
    start = time.perf_counter()
    engine.from_text(text, n_predict=1, cache_prompt=False)
    print(f"{document.id}, {len(text):,} tokens. Reading the text again: {time.perf_counter() - start:.2f} s")
    engine.server.post("/slots/0?action=save", filename="full.bin")

    def from_saved(turn: list[int], **options: Any) -> Any:
        engine.server.post("/slots/0?action=restore", filename="full.bin")
        reply = engine.from_text(text + turn, **options)
        assert reply["timings"]["prompt_n"] == len(turn)
        return reply

    ways = {"full.bin": from_saved}
    ways |= {
        each._path.name: lambda *args, own=each, **options: from_pack(own, *args, **options)
        for _, each in states.values()
    }
    for name, ask in ways.items():
        firsts, rates = [], []
        for turn in turns:
            start = time.perf_counter()
            ask(turn, n_predict=1)
            firsts.append(time.perf_counter() - start)
            rates.append(ask(turn, ignore_eos=True)["timings"]["predicted_per_second"])
        size = (engine.folder / name).stat().st_size / 1e6
        print(f"{name}: {size:.1f} MB, first token {median(firsts):.3f} s, {median(rates):.1f} tokens/s")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--server", required=True)
    parser.add_argument("--slots", type=Path, required=True, help="The server's --slot-save-path.")
    parser.add_argument("--questions", type=int, default=15, help="For each document.")
    parser.add_argument("--time", action="store_true", help="Measure speed in place of agreement.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    engine, gaps, agreements = Engine(arguments.server, arguments.slots, model, tokenizer), [], []
    for document in read_documents(arguments):
        if arguments.time:
            time_all(engine, document, arguments.questions)
        else:
            more = compare(engine, document, arguments.questions)
            gaps, agreements = gaps + more[0], agreements + more[1]
    if gaps:
        leads = [f"{gap:.3f}" for gap in gaps if gap is not None]
        print(f"Ratio 1: {gaps.count(None)} of {len(gaps)} answers are equal. The others part at leads of {leads}")
        same, total = sum(agreements), len(agreements)
        print(f"Ratio 0.5: {same:,} of {total:,} tokens agree ({same / total:.1%})")


if __name__ == "__main__":
    main()
