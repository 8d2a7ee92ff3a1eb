"""Real servers on loopback, started through the command line."""

import logging.handlers
import os
import queue
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
import openai
import pytest
import uvicorn

import kvpack
from kvpack.cli.verbs import app
from tests.tiny import TEXT

DOCUMENTS = {
    "ferry.txt": TEXT,
    "city/tram.txt": "The Brack tram runs every quarter of an hour. Its driver is Osk, and he whistles all the way.",
    "zebra.txt": "Zebras graze behind the old mill from spring until the first frost, and nobody knows whose they are.",
}


@dataclass
class Server:
    stop: Callable[[], None]
    process: subprocess.Popen | None
    url: str
    folder: Path
    client: openai.OpenAI
    http: httpx.Client

    def metric(self, name):
        return float(re.search(rf"(?m)^kvpack_{name} (\S+)", self.http.get("/metrics").text)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def states(self):
        return {each["name"]: each for each in self.http.get("/v1/documents").json()["data"]}

    def ask(self, model="ferry.txt", question="Why?", **options):
        options = {"messages": [{"role": "user", "content": question}], "max_tokens": 12} | options
        return self.client.chat.completions.create(model=model, **options)


def eventually(holds):
    deadline = time.monotonic() + 120
    while not (result := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.fixture(scope="package", autouse=True)
def packing_competes():
    """At its own low priority, the process that packs would starve beside the tests that run in parallel."""
    with mock.patch("kvpack.sync.fitter.NICENESS", 0):
        yield


def endless_model(folder, model_folder, **changes):
    """The tiny model without a stop token, so that an answer lasts as long as a test needs."""
    model, tokenizer = kvpack.load_model(model_folder, dtype="float32")
    model.generation_config.eos_token_id = tokenizer.eos_token = None
    model.config.update(changes)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return kvpack.load_model(folder, dtype="float32")


@pytest.fixture(scope="package")
def endless(tmp_path_factory, model_folder):
    return endless_model(tmp_path_factory.mktemp("endless"), model_folder)


@contextmanager
def in_a_process(arguments):
    process = subprocess.Popen([sys.executable, "-m", "kvpack", *arguments], stderr=subprocess.PIPE, text=True)
    try:
        url = next(match[0] for line in process.stderr if (match := re.search(r"http://127.0.0.1:\d+", line)))
        yield process.terminate, process, url
    finally:
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1]


@contextmanager
def on_a_thread(arguments):
    """This saves importing torch again, but the server takes no signals."""
    started, logged = queue.Queue(), logging.handlers.BufferingHandler(10**6)

    class Announced(uvicorn.Server):
        def run(self, sockets):
            started.put((self, sockets[0].getsockname()[1]))
            super().run(sockets)

    def stop():
        server.should_exit = True
        try:
            serving.result(60)
        finally:
            server.force_exit = True  # A server that does not stop by itself fails its test, and must not hang it.

    with ThreadPoolExecutor(1) as pool:
        with mock.patch("uvicorn.Server", Announced):
            quiet = [] if "--log" in arguments else ["--log", os.devnull]
            serving = pool.submit(app, arguments + quiet, standalone_mode=False)
            serving.add_done_callback(started.put)
            first = started.get()
        server, port = serving.result() if first is serving else first  # If it could not start, this raises the cause.
        logging.root.addHandler(logged)
        try:
            yield stop, None, f"http://127.0.0.1:{port}"
        finally:
            stop()
            logging.root.removeHandler(logged)
    assert [record for record in logged.buffer if record.exc_info] == []


@pytest.fixture(scope="module")
def start(tmp_path_factory, endless):
    def start(*options, key=None, documents=DOCUMENTS, takes_signals=False, is_built=True):
        folder = tmp_path_factory.mktemp("packs" if is_built else "documents")
        for name, text in documents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if is_built:
                kvpack.build(*endless, text, name=name, ratio=1).save(folder / f"{name}.safetensors")
            else:
                (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        options += () if is_built else ("-m", endless[0].name_or_path)
        arguments = ["serve", folder, "--port", "0", "--dtype", "float32", *options, *["--api-key", key] * bool(key)]
        run = in_a_process if takes_signals else on_a_thread
        stop, process, url = servers.enter_context(run([*map(str, arguments)]))
        http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        return Server(stop, process, url, folder, client, http)

    with ExitStack() as servers:
        yield start
