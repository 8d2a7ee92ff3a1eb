"""kvpack with its default settings, against ordinary RAG in llama.cpp, on the same folder of documents.

Both have the same search, instruction and threads, and take turns at each question. llama.cpp keeps the cache of the
system prompt, and is driven through its C interface with a greedy choice of tokens. Compile llama-cpp-python for this
CPU, as make install does, and convert the model with llama.cpp's convert_hf_to_gguf.py --outtype q8_0.
For one core, run it under `taskset -c 0`: with OMP_NUM_THREADS alone, kvpack's server would search on another core.
Packs are built into the given folder, and kept there for the next run.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from typing import NamedTuple
from unittest import mock

import httpx
import llama_cpp
import numpy as np
from documents import make_parser, read_documents
from library import build
from report import print_table

import kvpack
from kvpack.ask.options import Options, checked
from kvpack.ask.routing import Router
from kvpack.documents.questions import Question
from kvpack.engines import array_engine
from kvpack.evaluation.rag import find_passages, prompt_of, rag_prompt
from kvpack.machine import num_threads
from kvpack.search import models

ANSWER_TOKENS, CLIENTS, POSITIONS = 40, 16, 2048
PACKS, UNDRAFTED = "kvpack", "kvpack without drafts"


class Lap(NamedTuple):
    first: float
    whole: float
    num_tokens: int


class Rival:
    """llama.cpp, which batches several requests as llama-server does."""

    def __init__(self, gguf: Path, prefix: list[int], stop_ids: set[int], has_flash_attention: bool) -> None:
        self._quiet = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._quiet, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(gguf), llama_cpp.llama_model_default_params())
        self._size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(CLIENTS * POSITIONS, 0, 1)
        self._prefix, self._stop_ids, self._has_flash_attention = prefix, stop_ids, has_flash_attention

    def seat(self, count: int, positions: int) -> None:
        """Make room for so many requests at once."""
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = num_threads()
        options.n_ctx, options.n_seq_max, options.n_batch = count * positions, count, count * positions
        options.flash_attn_type = int(self._has_flash_attention)
        self._context, self._seats = llama_cpp.llama_init_from_model(self._model, options), count
        self._decode(dict.fromkeys(range(count), (0, self._prefix)))

    def write(self, prompts: Iterable[list[int]]) -> Iterator[int]:
        """Yield the tokens of all the answers as they come."""
        waiting, start = list(prompts), len(self._prefix)
        unread: dict[int, tuple[int, list[int]]] = {}  # For each seat, a position and the tokens from there.
        left: dict[int, int] = {}
        while waiting or unread:
            for seat in [each for each in range(self._seats) if each not in unread][: len(waiting)]:
                llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), seat, start, -1)
                unread[seat], left[seat] = (start, waiting.pop(0)[start:]), ANSWER_TOKENS
            for seat, token in self._decode(dict(sorted(unread.items()))).items():
                yield token
                (position, read), left[seat] = unread.pop(seat), left[seat] - 1
                if left[seat] and token not in self._stop_ids:
                    unread[seat] = position + len(read), [token]

    def _decode(self, unread: dict[int, tuple[int, list[int]]]) -> dict[int, int]:
        batch, at, lasts = self._batch, 0, {}
        for seat, (start, tokens) in unread.items():
            for position, token in enumerate(tokens, start):
                batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, position, 1, seat
                batch.logits[at], lasts[seat], at = position == start + len(tokens) - 1, at, at + 1
        batch.n_tokens = at
        if llama_cpp.llama_decode(self._context, batch):
            sys.exit("llama.cpp has no room for these prompts.")
        logits = {seat: llama_cpp.llama_get_logits_ith(self._context, at) for seat, at in lasts.items()}
        return {seat: int(np.ctypeslib.as_array(own, (self._size,)).argmax()) for seat, own in logits.items()}


def lap_of_packs(session: kvpack.Session, question: str) -> Lap:
    models.forget_queries()
    start = time.perf_counter()
    stream = session.stream(question, max_new_tokens=ANSWER_TOKENS)
    times = [time.perf_counter() - start for _ in stream]
    return Lap(times[0], time.perf_counter() - start, len(stream.answer.token_ids))


def lap_of_rag(session: kvpack.Session, rival: Rival, question: str, prompt: list[int]) -> Lap:
    models.forget_queries()
    start = time.perf_counter()
    Router(session.documents, Options()).route(checked(None, question))
    times = [time.perf_counter() - start for _ in rival.write([prompt])]
    return Lap(times[0], times[-1], len(times))


def rag_prompts(session: kvpack.Session, questions: Sequence[Question], count: int) -> list[list[int]]:
    found = (find_passages(session.documents, Options(), each, count) for each in questions)
    prompt = prompt_of(session.engine, session.documents)
    return [rag_prompt(prompt, each, "\n\n".join(reversed(own))) for each, own in zip(questions, found, strict=True)]


def race(session: kvpack.Session, rival: Rival, questions: Sequence[Question], passages: Sequence[int]) -> None:
    """A first round, which is not counted, loads the packs and the search models."""
    prompts = {f"llama.cpp, passages: {count}": rag_prompts(session, questions, count) for count in passages}
    session.ask_many([each.question for each in questions], max_new_tokens=1)
    rival.seat(1, POSITIONS)
    laps: dict[str, list[Lap]] = {way: [] for way in (PACKS, UNDRAFTED, *prompts)}
    for row, each in enumerate(questions):
        if not (lap := lap_of_packs(session, each.question)).num_tokens:
            print(f"Left out, since kvpack declined it at once: {each.question}")
            continue
        laps[PACKS].append(lap)
        with mock.patch.object(array_engine, "DRAFTED_TOKENS", 0):
            laps[UNDRAFTED].append(lap_of_packs(session, each.question))
        for way, own in prompts.items():
            laps[way].append(lap_of_rag(session, rival, each.question, own[row]))
    means = {way: Lap(*map(mean, zip(*own, strict=True))) for way, own in laps.items()}
    rows = []
    for way, (first, whole, num_tokens) in means.items():
        times = (f"{own:.2f} s ({own / ours:.1f}×)" for own, ours in zip((first, whole), means[PACKS], strict=False))
        rows.append([way, *times, f"{num_tokens:.1f}", f"{(num_tokens - 1) / (whole - first):.1f}"])
    print_table([f"Means of {len(laps[PACKS])}", "First token", "Whole answer", "Tokens", "Tokens/s"], rows)


def served_rate(packs: Path, questions: Sequence[str], first_questions: Sequence[str]) -> float:
    def ask(question: str) -> int:
        body = {"model": "library", "messages": [{"role": "user", "content": question}], "temperature": 0}
        reply = http.post("/v1/chat/completions", json=body | {"max_tokens": ANSWER_TOKENS})
        return reply.raise_for_status().json()["usage"]["completion_tokens"]

    command = [sys.executable, "-m", "kvpack", "serve", packs, "--port", "0", "--log", os.devnull]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as clients:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            http = httpx.Client(base_url=url, timeout=600, trust_env=False)
            list(clients.map(ask, first_questions))
            start = time.perf_counter()
            return sum(clients.map(ask, questions)) / (time.perf_counter() - start)
        finally:
            server.terminate()


def race_servers(session: kvpack.Session, rival: Rival, packs: Path, asked: Sequence[Question], warming: int) -> None:
    """The first questions only load the packs. llama.cpp is not charged for its search."""
    texts, prompts = [each.question for each in asked], rag_prompts(session, asked[warming:], 1)
    ours = served_rate(packs, texts[warming:], texts[:warming])
    rival.seat(CLIENTS, max(map(len, prompts)) + ANSWER_TOKENS)
    start = time.perf_counter()
    theirs = len(list(rival.write(prompts))) / (time.perf_counter() - start)
    print(f"\n{len(prompts)} requests of {CLIENTS} clients: kvpack serve {ours:.1f} tokens/s, llama.cpp {theirs:.1f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--packs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--gguf", type=Path, required=True, metavar="FILE", help="The same model, for llama.cpp.")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--questions", type=int, default=18, help="They are taken from each document in turn.")
    parser.add_argument("--passages", nargs="+", type=int, default=[1, 3])
    parser.add_argument("--requests", type=int, default=32, help=f"For {CLIENTS} clients at once. 0 leaves that out.")
    parser.add_argument("--no-flash-attention", action="store_true", help="On some CPUs llama.cpp is quicker so.")
    arguments = parser.parse_args()
    documents = read_documents(arguments)
    build({each.id: each.text for each in documents}, arguments.packs, arguments)
    session = kvpack.Session(kvpack.Library(arguments.packs))
    prefix = prompt_of(session.engine, session.documents).prefix_ids()
    rival = Rival(arguments.gguf, prefix, session.engine.stop_ids, not arguments.no_flash_attention)
    print(f"{arguments.model} in the {session.engine.name} engine, with {num_threads()} threads")
    print(f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}", flush=True)
    questions = [each for own in zip_longest(*(each.questions for each in documents)) for each in own if each]
    if arguments.questions:
        race(session, rival, questions[: arguments.questions], arguments.passages)
    if arguments.requests:
        race_servers(session, rival, arguments.packs, questions[: len(documents) + arguments.requests], len(documents))


if __name__ == "__main__":
    main()
