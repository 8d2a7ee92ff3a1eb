"""Whole commands on packs that have been built: from cold, and repeated, beside a running server."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

KVPACK = Path(sys.executable).with_name("kvpack")
# Each is asked once of each process, since a search remembers the questions that it has seen. The first warms it up.
QUESTIONS = [
    "How long are new hires on probation?",
    "Who started the company?",
    "How many hours is a full working week?",
    "What are the core hours?",
    "How many days a week may office staff work from home?",
    "Who is the people manager?",
]


def seconds(work: Callable[..., object], *arguments: str) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def run(*arguments: str) -> None:
    subprocess.run([KVPACK, *arguments], check=True, capture_output=True)


def first_token(packs: str, question: str) -> float:
    """The seconds until the answer's first byte, with no warm process there yet."""
    run("stop")
    start = time.perf_counter()
    command = [KVPACK, "ask", packs, question, "--max-new-tokens", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        taken = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"This failed: kvpack ask {packs} {question!r}")
    return taken


@contextmanager
def server(packs: str, max_new_tokens: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that asks a running `kvpack serve`."""

    def ask(question: str) -> None:
        body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": max_new_tokens}
        data, headers = json.dumps(body | {"temperature": 0}).encode(), {"Content-Type": "application/json"}
        direct.open(urllib.request.Request(f"{url}/chat/completions", data, headers)).read()

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [KVPACK, "serve", packs, "--port", "0", "--log", os.devnull]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\S+/v1", line)))
            names = {each["id"] for each in json.load(direct.open(f"{url}/models"))["data"]}
            model = "library" if os.path.isdir(packs) else (names - {"library"}).pop()
            yield ask
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packs", nargs="?", default="samples/handbook.txt.safetensors", help="Default: `make demo`'s.")
    parser.add_argument("--questions", nargs="+", default=QUESTIONS, help="Two or more. Default: on the handbook.")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--runs", type=int, default=3, help="Of each command from cold.")
    options = parser.parse_args()
    packs, questions, runs = options.packs, options.questions, range(options.runs)
    if not os.path.exists(packs):
        parser.error(f"There is no {packs}. Name a pack or a folder of them, or run: make demo")
    if len(questions) < 2:
        parser.error("Give two or more questions. The first is not timed when it is repeated.")

    def show(name: str, times: list[float]) -> None:
        print(f"{name}: {median(times):.2f} s (median of {len(times)})", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_RUNTIME_DIR": folder, "KVPACK_KEEP_WARM": "5"}  # Your own warm process is left alone.
        try:
            show("kvpack --help", [seconds(run, "--help") for _ in runs])
            show("kvpack inspect", [seconds(run, "inspect", packs) for _ in runs])
            show("kvpack ask from cold, to the first token", [first_token(packs, questions[0]) for _ in runs])
            ask_warm = partial(run, "ask", packs, "--max-new-tokens", str(options.max_new_tokens))
            with server(packs, options.max_new_tokens) as ask_server:
                pairs = [(seconds(ask_warm, each), seconds(ask_server, each)) for each in questions][1:]
        finally:
            run("stop")
    show("kvpack ask repeated, the whole answer", [warm for warm, _ in pairs])
    show("kvpack serve, the same questions", [served for _, served in pairs])
    show("A repeated ask adds", [warm - served for warm, served in pairs])


if __name__ == "__main__":
    main()
