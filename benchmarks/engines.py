"""One pack in each engine that asks in process, beside that engine's own reading of the whole text.

Each engine is named with its weights, as in llama.cpp=model.gguf or mlx=HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from documents import Document, make_parser, print_conditions, read_documents

import kvpack
from kvpack.ask.parts import CachedSlots
from kvpack.engines.decoding import Sampling, Turn, run
from kvpack.engines.engine import Engine, Plan, Segment

ANSWER_TOKENS = 32
Stock = Callable[[list[int]], Iterator[int]]
"""Greedy tokens after a turn. The text before it is in the engine's own prompt cache."""


def stock_llama_cpp(name: str, text: list[int]) -> Stock:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    own = Llama(name, n_ctx=len(text) + 256, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
    own.eval(text)
    return lambda turn: own.generate(text + turn, temp=0)  # It keeps the tokens that it has read before.


def stock_mlx(name: str, text: list[int]) -> Stock:
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

    own = load(name)[0]
    own(mx.array([text]), cache=(cache := make_prompt_cache(own)))
    mx.eval([layer.state for layer in cache])

    def write(turn: list[int]) -> Iterator[int]:
        trim_prompt_cache(cache, cache[0].offset - len(text))
        return (token for token, _ in generate_step(mx.array(turn), own, prompt_cache=cache))

    return write


STOCK = {"llama.cpp": stock_llama_cpp, "mlx": stock_mlx}


def written(engine: Engine, context: Any, turn: list[int]) -> Iterator[int]:
    own = Turn(context, turn, Sampling((), ANSWER_TOKENS))
    return (own.answer[-1] for _ in run(engine.batch(), [own]))


def until_stop(tokens: Iterator[int], stop: set[int]) -> list[int]:
    answer = []
    for token in islice(tokens, ANSWER_TOKENS):
        if answer.append(token) or token in stop:
            break
    return answer


def log_probs(engine: Engine, context: Any, turns: list[list[int]], answers: list[list[int]] | None = None) -> Any:
    """Along the given answers or else its own, which it returns too."""
    lengths = [ANSWER_TOKENS] * len(turns) if answers is None else map(len, answers)
    stop = engine.stop_ids if answers is None else ()
    seated = [Turn(context, turn, Sampling(stop, length)) for turn, length in zip(turns, lengths, strict=True)]
    rows: list[list[torch.Tensor]] = [[] for _ in turns]
    for step in run(engine.batch(), seated):
        for row, logits in step.items():
            rows[row].append(torch.as_tensor(logits).log_softmax(dim=0))
            if answers is not None:
                seated[row].answer[-1] = answers[row][len(rows[row]) - 1]
    return torch.stack([each for row in rows for each in row]), [turn.answer for turn in seated]


def pace(write: Callable[[list[int]], Iterator[int]], turns: list[list[int]]) -> str:
    firsts, rates = [], []
    for turn in turns:
        times = [time.perf_counter(), *(time.perf_counter() for _ in islice(write(turn), ANSWER_TOKENS))]
        firsts.append(times[1] - times[0])
        rates.append((len(times) - 2) / (times[-1] - times[1]))
    return f"first token {median(firsts):.3f} s, {median(rates):.1f} tokens/s"


def measure(session: kvpack.Session, name: str, whole: kvpack.Pack, document: Document, arguments: Any) -> Any:
    """Returns the KL of the pack and of no document, and whether each answer at ratio 1 is the engine's own."""
    engine, pack = session.engine, session.documents
    prompt, prefix, token_ids = engine.prompt(pack.header.settings), tuple(pack.prefix_ids), pack.parts[0].token_ids
    turns = [prompt.question(each.question) for each in document.questions[: arguments.questions]]
    contents = CachedSlots(pack.parts[0]), CachedSlots(whole.parts[0]), tuple(token_ids), ()
    packed, exact, full, none = (engine.contexts([Plan(prefix, (Segment(each),))])[0] for each in contents)
    stock = STOCK[engine.name](name, [*prefix, *token_ids]) if engine.name in STOCK else None
    if arguments.time:
        print(f"{engine.name}, {Path(name).name}: the pack:", pace(lambda turn: written(engine, packed, turn), turns))
        if stock is not None:
            print("  its own prompt cache:", pace(stock, turns), flush=True)
        return None
    expected, answers = log_probs(engine, full, turns)
    others = (log_probs(engine, each, turns, answers)[0] for each in (packed, none))
    kls = [float((expected.exp() * (expected - other)).sum(dim=1).mean()) for other in others]
    own = answers if stock is None else [until_stop(stock(turn), engine.stop_ids) for turn in turns]
    return *kls, [ours == theirs for ours, theirs in zip(log_probs(engine, exact, turns)[1], own, strict=True)]


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--engines", nargs="+", required=True, metavar="ENGINE[=WEIGHTS]")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--questions", type=int, default=8, help="For each document.")
    parser.add_argument("--time", action="store_true", help="Measure speed in place of fidelity.")
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    results: dict[str, list[Any]] = {each: [] for each in arguments.engines}
    for document in read_documents(arguments):
        pack, whole = (kvpack.build(model, tokenizer, document.text, ratio=each) for each in (arguments.ratio, 1))
        for label, own in results.items():
            engine, _, name = label.partition("=")
            loading = (model, tokenizer) if engine == "transformers" else (name or arguments.model,)
            own.append(
                measure(
                    kvpack.Session(pack, *loading, engine=engine), name or arguments.model, whole, document, arguments
                )
            )
    for label, own in () if arguments.time else results.items():
        kls, without, are_equal = zip(*own, strict=True)
        same = np.concatenate(are_equal)
        fidelity = 1 - mean(kls) / mean(without)
        print(f"{label}: fidelity {fidelity:.1%}. At ratio 1, {same.sum()} of {len(same)} answers are its own.")


if __name__ == "__main__":
    main()
