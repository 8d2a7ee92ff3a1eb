"""A real server on a folder of documents: its first minute, how it warms, how soon a change counts, and a soak.

The documents are cut from the data's texts, and the questions are the data's own. They never feed a build.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any, NamedTuple

import httpx
import psutil

import kvpack


class Asked(NamedTuple):
    seconds: float
    """Until the first token."""
    is_from_slots: bool | None
    """Whether every part that was read has slots. None if the question was declined."""
    reply: str


class Server:
    def __init__(self, folder: Path, *options: object) -> None:
        self._command = [sys.executable, "-m", "kvpack", "serve", str(folder), "--port", "0", "--log", os.devnull]
        self._command += map(str, options)
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True)
        url = next(match[0] for line in self.process.stderr if (match := re.search(r"http://[\d.:]+", line)))
        self._copying = threading.Thread(target=shutil.copyfileobj, args=(self.process.stderr, sys.stderr), daemon=True)
        self._copying.start()
        self.http = httpx.Client(base_url=url, timeout=600, trust_env=False)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self._copying.join(10)

    def ask(self, question: str, longest: int = 1) -> Asked:
        body = {"model": "library", "messages": [{"role": "user", "content": question}], "max_tokens": longest}
        start, seconds, chunks = time.perf_counter(), 0.0, []
        with self.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as reply:
            for line in (line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")):
                chunks.append(json.loads(line[6:]))
                seconds = seconds or (len(chunks) > 1) * (time.perf_counter() - start)
        text, sources = "".join(each["choices"][0]["delta"].get("content", "") for each in chunks), chunks[0]["sources"]
        is_from_slots = not any(each["is_pending"] for each in sources) if sources else None
        return Asked(seconds, is_from_slots, f"{text}\n{json.dumps([chunks[0], chunks[-1]])}")

    def wait_until_indexed(self) -> None:
        while (now := self.http.get("/v1/documents").json())["is_indexing"] or "waiting" in map(state_of, now["data"]):
            time.sleep(0.5)


def state_of(document: dict[str, Any]) -> str:
    return document["state"]


def disk_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size * path.is_file()
    return total


def write_documents(arguments: argparse.Namespace) -> list[str]:
    """Cut the texts at sentences into so many documents of about one length. Returns all the questions."""
    records = [json.loads(line) for path in arguments.data for line in path.read_text().splitlines()]
    length = sum(len(each["text"]) for each in records) // arguments.documents
    pieces = [
        piece for each in records for piece in re.findall(rf"(?s).{{{length * 4 // 5},}}?[.!?]\s+|.+", each["text"])
    ]
    for number, piece in enumerate(random.Random(0).sample(pieces, min(len(pieces), arguments.documents))):
        (path := arguments.folder / "docs" / f"{number % 10}" / f"{number}.txt").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(piece)
    print(f"{number + 1:,} documents with {disk_bytes(arguments.folder / 'docs') / 1e6:.1f} MB of text", flush=True)
    return [question["question"] for each in records for question in each["questions"]]


def first_minute(docs: Path, packs: Path, questions: list[str], arguments: argparse.Namespace) -> None:
    start, asked = time.perf_counter(), iter(random.Random(0).sample(questions, 100))
    with Server(docs, "-o", packs, "-m", arguments.model) as server:
        states = Counter(map(state_of, server.http.get("/v1/documents").json()["data"]))
        while server.ask(next(asked), 48).is_from_slots is None:
            pass
        print(f"The first answer ended after {time.perf_counter() - start:.1f} s. Documents then: {dict(states)}")
        server.wait_until_indexed()
        print(f"All were indexed by meaning after {time.perf_counter() - start:.0f} s", flush=True)
        delays = defaultdict(list)
        for number in range(5):
            question, path = f"What is the gate code of the Vell{'abcde'[number]} depot?", docs / f"depot-{number}.txt"
            for kind, code in (("A new file", "4471"), ("An edit", "9038"), ("A move", "moved"), ("A deletion", "")):
                start = time.perf_counter()
                if code.isdigit():
                    path.write_text(f"The gate code of the Vell{'abcde'[number]} depot is {code}.")
                else:
                    path = path.rename(docs / f"moved-{number}.txt") if code else path.unlink()
                sign = f"is {code}" if code.isdigit() else f"moved-{number}"
                while (sign in server.ask(question).reply) != bool(code):
                    time.sleep(0.1)
                delays[kind].append(time.perf_counter() - start)
                time.sleep(3)
        for kind, own in delays.items():
            print(f"{kind} counted after {median(own):.1f} s, and at worst {max(own):.1f} s")


def warming(docs: Path, packs: Path, questions: list[str], arguments: argparse.Namespace) -> None:
    """Documents are drawn by Zipf's law, and each is asked one of the questions whose words match it best."""
    full = sum(each.bytes for each in kvpack.build_folder(docs, packs, model=arguments.model, dry_run=True))
    kvpack.Shelf(docs, packs, model=arguments.model).update()
    library, about, rng = kvpack.Library(packs), defaultdict(list), random.Random(0)
    library.embed()
    for question in questions:
        for source in library.search(question, top_k=1, retriever="words"):
            about[source.name].append(question)
    ranked = rng.sample(sorted(about), len(about))
    stream = [
        rng.choice(about[name])
        for name in rng.choices(ranked, [1 / n for n in range(1, len(ranked) + 1)], k=arguments.questions)
    ]
    probes, budget = [about[name][0] for name in ranked[-80:]], full // 5
    print(f"{len(ranked)} documents have questions. A full library: {full / 1e6:.0f} MB. Budget: {budget / 1e6:.0f} MB")

    def ask_all(server: Server, some: list[str]) -> list[Asked]:
        return [time.sleep(rng.expovariate(1 / arguments.pause)) or server.ask(each) for each in some]

    with Server(packs) as server:  # A folder of packs is not packed.
        alone = ask_all(server, probes)
    with Server(docs, "-o", packs, "--max-disk", budget) as server:
        asked, most = [], 0
        for start in range(0, len(stream), 100):
            asked += (
                latest := [
                    each for each in ask_all(server, stream[start : start + 100]) if each.is_from_slots is not None
                ]
            )
            most = max(most, used := disk_bytes(packs))
            share, seconds = mean(each.is_from_slots for each in latest), median(each.seconds for each in latest)
            print(
                f"After {start + 100:,}: {share:.0%} from slots, first token {seconds:.3f} s, {used / 1e6:.0f} MB",
                flush=True,
            )
            if start == 100:
                pairs = [
                    pair
                    for pair in zip(alone, ask_all(server, probes), strict=True)
                    if pair[0].is_from_slots is pair[1].is_from_slots is False
                ]
    for label, own in zip(("With no packing", "While it packs"), zip(*pairs, strict=True), strict=True):
        times = [each.seconds for each in own]
        ninth = quantiles(times, n=10)[-1]
        print(f"{label}: median {median(times):.3f} s, mean {mean(times):.3f} s, 90% {ninth:.3f} s, of {len(times)}")
    shares = [each.is_from_slots for each in asked]
    print(f"From slots: {mean(shares[-len(shares) // 4 :]):.1%} of the last quarter, and {mean(shares):.1%} of all")
    print(f"The disk held at most {most / budget:.0%} of its budget")
    if arguments.plot:
        plot(asked, arguments.plot)


def plot(asked: list[Asked], path: Path) -> None:
    from matplotlib.figure import Figure

    ends = range(50, len(asked) + 1, 25)
    windows = [asked[max(0, end - 150) : end] for end in ends]
    times, shares = (figure := Figure(figsize=(7, 4.4), layout="constrained")).subplots(2, sharex=True)
    times.plot(ends, [1000 * median(each.seconds for each in own) for own in windows])
    times.set(ylabel="First token (ms, median)", ylim=(0, None))
    shares.plot(ends, [100 * mean(each.is_from_slots for each in own) for own in windows])
    shares.set(ylabel="From slots (%)", ylim=(0, 100), xlabel="Answers so far. Each point covers the last 150")
    figure.savefig(path, dpi=100)


def soak(docs: Path, packs: Path, questions: list[str], arguments: argparse.Namespace) -> None:
    """Each document holds a code that no other version has. Clients rest now and then, so that parts get packed."""
    texts = {path: path.read_text() for path in sorted(docs.rglob("*.txt"))}
    names = {path: "Vell" + "".join(chr(97 + int(digit)) for digit in path.stem) for path in texts}
    codes, withdrawn, fresh, rng = dict[Path, int](), dict[int, float](), count(700_001), random.Random(0)
    outcomes, end, is_resting = Counter[str](), time.monotonic() + 60 * arguments.minutes, threading.Event()

    def change(path: Path, kind: str) -> None:
        old, codes[path] = codes.get(path), next(fresh)
        if kind == "delete":
            path.unlink(missing_ok=True)
        else:
            draft = path.with_name(".draft") if kind == "replace" else path
            draft.write_text(f"{texts[path]}\n\nThe gate code of the {names[path]} depot is {codes[path]}.")
            draft.replace(path)
        withdrawn[old] = time.monotonic()

    def client(seed: int) -> None:
        own = random.Random(seed)
        while time.monotonic() < end:
            path, sent = own.choices(list(texts), [1 / n for n in range(1, len(texts) + 1)])[0], time.monotonic()
            if is_resting.is_set():
                time.sleep(0.2)
                continue
            try:
                asked = server.ask(f"What is the gate code of the {names[path]} depot?", 16)
                is_stale = any(
                    withdrawn.get(int(code), end) < sent for code in re.findall(r"(?<![\d.])\b7\d{5}\b", asked.reply)
                )
                kinds = {None: "declined", True: "from slots", False: "from text"}
                outcomes["FROM WITHDRAWN TEXT" if is_stale else kinds[asked.is_from_slots]] += 1
            except httpx.HTTPStatusError as error:
                outcomes[f"status {error.response.status_code}"] += 1
            except httpx.TransportError:
                outcomes["no connection"] += 1
                time.sleep(1)

    for path in texts:
        change(path, "write")
    disk, memory, most = 15_000_000, 60_000_000, Counter[str]()
    options = ["-o", packs, "-m", arguments.model, "--max-disk", disk, "--max-memory", memory]
    with Server(docs, *options, "--conversation-memory", "20MB") as server, ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client, seed) for seed in range(16)]
        for second in count(1):
            if time.monotonic() > end:
                break
            time.sleep(1)
            is_resting.set() if second % 40 >= 15 else is_resting.clear()
            if second % 40 < 15:
                change(rng.choice(list(texts)), rng.choice(["write", "replace", "delete"]))
            if second in (35, 85):  # Once while it packs, and once while it answers.
                server.process.kill()
                server.start()
            if second % 130 == 0:
                for child in psutil.Process(server.process.pid).children():
                    child.kill()
            loaded = float(re.search(r"(?m)^kvpack_pack_bytes (\S+)", server.http.get("/metrics").text)[1])
            most |= Counter(disk=disk_bytes(packs), memory=loaded)
            if second % 40 == 14:
                print(
                    f"After {second} s: {psutil.Process(server.process.pid).memory_info().rss / 1e6:,.0f} MB",
                    flush=True,
                )
        for each in clients:
            each.result()
    print(
        dict(outcomes), f"At most {most['disk'] / disk:.0%} of the disk and {most['memory'] / memory:.0%} of the memory"
    )


def main() -> None:
    measures = {"start": first_minute, "warming": warming, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", nargs="+", type=Path, help="JSON Lines of text and questions.")
    parser.add_argument("--folder", type=Path, required=True, help="A new folder for the documents and their packs.")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=1000)
    parser.add_argument("--questions", type=int, default=1600, help="For warming.")
    parser.add_argument("--pause", type=float, default=0.5, help="The mean seconds between those questions.")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--minutes", type=float, default=8, help="For the soak.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    questions = write_documents(arguments)
    measures[arguments.measure](arguments.folder / "docs", arguments.folder / "packs", questions, arguments)


if __name__ == "__main__":
    main()
