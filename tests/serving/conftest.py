"""Real servers, each a process on loopback."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import pytest

import kvpack
from tests.tiny import TEXT

DOCUMENTS = {
    "ferry.txt": TEXT,
    "city/tram.txt": "The Brack tram runs every quarter of an hour. Its driver is Osk, and he whistles all the way.",
    "zebra.txt": "Zebras graze behind the old mill from spring until the first frost, and nobody knows whose they are.",
}


@dataclass
class Server:
    process: subprocess.Popen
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

    def ask(self, model="ferry.txt", question="Why?", **options):
        options = {"messages": [{"role": "user", "content": question}], "max_tokens": 12} | options
        return self.client.chat.completions.create(model=model, **options)


@pytest.fixture(scope="package")
def endless(tmp_path_factory, model_folder):
    """The tiny model without a stop token, so that an answer lasts as long as a test needs."""
    model, tokenizer = kvpack.load_model(model_folder, dtype="float32")
    model.generation_config.eos_token_id = tokenizer.eos_token = None
    folder = tmp_path_factory.mktemp("endless")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return kvpack.load_model(folder, dtype="float32")


@pytest.fixture(scope="package")
def start(tmp_path_factory, endless):
    servers = []

    def start(*options, key=None, documents=DOCUMENTS):
        folder = tmp_path_factory.mktemp("packs")
        for name, text in documents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            kvpack.build(*endless, text, name=name, ratio=1).save(folder / f"{name}.safetensors")
        command = [sys.executable, "-m", "kvpack", "serve", folder, "--port", "0", "--dtype", "float32", *options]
        process = subprocess.Popen(command + ["--api-key", key] * bool(key), stderr=subprocess.PIPE, text=True)
        servers.append(process)
        url = next(match[0] for line in process.stderr if (match := re.search(r"http://127.0.0.1:\d+", line)))
        http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        return Server(process, url, folder, client, http)

    yield start
    for process in servers:
        process.terminate()
    for process in servers:
        assert "Traceback" not in process.communicate(timeout=60)[1]
