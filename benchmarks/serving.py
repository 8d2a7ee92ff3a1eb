"""Load on a real server on loopback: one client against many, then a mix of good, bad and abandoned requests."""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, zip_longest
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from documents import make_parser, print_conditions, read_documents

import kvpack

ROUTE = "/v1/chat/completions"
FAULTS = (
    *({"model": "nothing"}, {"n": 2}, {"max_tokens": 10**6}, {"messages": []}, {"user": "a" * 10**6}),
    *({"messages": [{"role": "user", "content": "word " * 5000}]}, {"model": "damaged"}),
)

Body = dict[str, Any]


def throughput(http: httpx.Client, bodies: list[Body], clients: int) -> tuple[list[str], float]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda body: http.post(ROUTE, json=body).raise_for_status().json(), bodies))
    rate = sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - start)
    return [reply["choices"][0]["message"]["content"] for reply in replies], rate


def send_mixed(http: httpx.Client, body: Body, rng: random.Random) -> str:
    kind = rng.choices(
        ["whole", "streamed", "library", "bad", "left in a stream", "left unanswered"], [4, 4, 3, 5, 2, 2]
    )[0]
    body = body | {"max_tokens": rng.randint(1, 12), "temperature": rng.choice([0, 0.8]), "stream": "stream" in kind}
    body |= {"library": {"model": "library"}, "bad": rng.choice(FAULTS)}.get(kind, {})
    body |= {"max_tokens": 200} if "left" in kind else {}
    try:
        timeout = httpx.Timeout(600, read=0.05 if kind == "left unanswered" else 600)
        with http.stream("POST", ROUTE, json=body, timeout=timeout) as reply:
            for line in reply.iter_lines():
                assert not line.startswith('data: {"error"'), line
                if kind == "left in a stream":
                    break
            return f"{kind} {reply.status_code}"
    except httpx.ReadTimeout:
        return kind


def first_token(http: httpx.Client, body: Body) -> tuple[float, str]:
    """The seconds until the first text comes, and the whole answer."""
    start, seconds, text = time.perf_counter(), 0.0, ""
    with http.stream("POST", ROUTE, json=body | {"stream": True}) as reply:
        for line in (line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")):
            text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
            seconds = seconds or (text and time.perf_counter() - start) or 0.0
    return seconds, text


def measure_turns(http: httpx.Client, by_document: list[list[Body]], count: int) -> None:
    """Each document's conversation asks its questions in turn. Their packs are loaded already."""
    for model in (None, "library"):
        times = []
        for bodies in by_document:
            messages, own = [], []
            for body in islice(cycle(bodies), count):
                messages += body["messages"]
                seconds, text = first_token(
                    http, {"model": model or body["model"], "messages": messages, "max_tokens": 48}
                )
                messages, own = [*messages, {"role": "assistant", "content": text}], [*own, seconds]
            times.append(own)
        first, last = (median(own[at] for own in times) for at in (0, -1))
        print(
            f"{model or 'One pack'}: turn 1 {first:.3f} s, turn {count} {last:.3f} s ({last / first:.2f} times)",
            flush=True,
        )


def measure_refused(http: httpx.Client, bodies: list[Body], text: str) -> None:
    """Five prompts of 900 kB go out just before each normal request."""
    long = json.dumps(
        {"model": "library", "messages": [{"role": "user", "content": (text * (900_000 // len(text) + 1))[:880_000]}]}
    )
    alone, beside = [], []
    with ThreadPoolExecutor(5) as pool:
        for body in bodies[:15]:
            alone.append(first_token(http, body | {"max_tokens": 1})[0])
            refused = [pool.submit(http.post, ROUTE, content=long) for _ in range(5)]
            time.sleep(0.005)
            beside.append(first_token(http, body | {"max_tokens": 1})[0])
            assert [each.result().json()["error"]["code"] for each in refused] == ["context_length_exceeded"] * 5
    print(
        f"Alone {median(alone):.3f} s, beside five refused {median(beside):.3f} s, at worst {max(beside):.3f} s",
        flush=True,
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=Path, required=True, help="A folder for the packs. Those in it are reused.")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=64, help="For the speed.")
    parser.add_argument("--mixed", type=int, default=1000)
    parser.add_argument("--turns", type=int, help="Time conversations of so many turns, and refusals, and no more.")
    parser.set_defaults(dtype="float32")  # The server's own choice on a CPU.
    arguments = parser.parse_args()
    model, tokenizer = kvpack.load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    print_conditions(model)
    documents = read_documents(arguments)
    arguments.packs.mkdir(exist_ok=True)
    for document in documents:
        if not (path := arguments.packs / f"{document.id}.safetensors").exists():
            kvpack.build(model, tokenizer, document.text, name=document.id).save(path)
    (arguments.packs / "damaged.safetensors").write_bytes(path.read_bytes()[:-1])
    by_document = [
        [
            {"model": document.id, "messages": [{"role": "user", "content": entry.question}]}
            for entry in document.questions
        ]
        for document in documents
    ]
    bodies = [body | {"max_tokens": 48} for row in zip_longest(*by_document) for body in row if body][
        : arguments.requests
    ]

    options = ["--port", "0", "--device", arguments.device, "--dtype", arguments.dtype, "--retriever", "words"]
    options += ["--log", os.devnull]
    server = subprocess.Popen(
        [sys.executable, "-m", "kvpack", "serve", arguments.packs, *options], stderr=subprocess.PIPE, text=True
    )
    try:
        url = next(match[0] for line in server.stderr or () if (match := re.search(r"http://[\d.:]+", line)))
        http = httpx.Client(base_url=url, headers={"Content-Type": "application/json"}, timeout=600, trust_env=False)
        if arguments.turns:
            throughput(http, [own[0] | {"max_tokens": 1} for own in by_document], 1)  # Loads the packs.
            measure_turns(http, by_document, arguments.turns)
            measure_refused(http, bodies, documents[0].text)
            return
        if arguments.requests > len(documents):
            throughput(http, bodies[: len(documents)], len(documents))  # Loads the packs.
            (alone, slow), (together, fast) = throughput(http, bodies, 1), throughput(http, bodies, arguments.clients)
            print(f"1 client: {slow:.1f} tokens/s. {arguments.clients} clients: {fast:.1f} ({fast / slow:.1f} times)")
            print(f"{sum(map(str.__eq__, alone, together))} of {len(bodies)} answers are the same", flush=True)
        outcomes: Counter[str] = Counter()
        for start in range(0, arguments.mixed, 100):
            with ThreadPoolExecutor(arguments.clients) as pool:
                numbers = range(start, min(start + 100, arguments.mixed))
                outcomes.update(
                    pool.map(lambda n: send_mixed(http, bodies[n % len(bodies)], random.Random(n)), numbers)
                )
            print(f"After {numbers.stop:,}: {psutil.Process(server.pid).memory_info().rss / 1e6:,.0f} MB", flush=True)
        print(dict(sorted(outcomes.items())))
        print(*re.findall(r"(?m)^kvpack_requests_(?:total|running|waiting).*", http.get("/metrics").text), sep="\n")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
