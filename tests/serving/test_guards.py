"""Web pages, keys that change and work that fails. The server runs in this process, so that a test can break it."""

import asyncio
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import pytest

import kvpack
from kvpack.ask.parts import PartCache
from kvpack.engines.decoding import Batch
from kvpack.search.catalogue import Catalogue

SITE = "https://chat.example.org"
SEARCH = {"query": "plan"}
ASK = {"model": "library", "prompt": "The plan?", "max_tokens": 2}
ANN, BOB = "a" * 20, "b" * 20


class Panic(BaseException):
    """As those of tantivy and other libraries in Rust, it is no Exception."""


def panic(*_, **__):
    raise Panic


@dataclass
class Served:
    app: Any
    scheduler: Any
    thread: threading.Thread

    def send(self, path, body=None, key="", **headers):
        async def send():
            transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
            own = {name.replace("_", "-"): value for name, value in headers.items()}
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost:8000") as http:
                http.headers["Authorization"] = f"Bearer {key}"
                return await asyncio.wait_for(http.request("POST" if body else "GET", path, json=body, headers=own), 20)

        return asyncio.run(send())

    def code(self, *request, **headers):
        reply = self.send(*request, **headers)
        return reply.status_code, reply.json()["error"]["code"]

    def found(self, key):
        return sorted(each["model"] for each in self.send("/v1/search", SEARCH, key).json()["data"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, endless):
    folder = tmp_path_factory.mktemp("packs")
    for name in ("hr", "public"):
        (folder / name).mkdir()
        kvpack.build(*endless, f"The plan of {name}.", ratio=1).save(folder / name / "a.safetensors")
    return folder


@pytest.fixture
def serve(folder, monkeypatch):
    servers = []

    def run(app, scheduler, *_):
        def decode():
            with suppress(Panic):
                scheduler.run()

        servers.append(Served(app, scheduler, threading.Thread(target=decode)))
        servers[-1].thread.start()

    def serve(**options):
        kvpack.serve(folder, port=0, **options)
        return servers[-1]

    monkeypatch.setattr("kvpack.serving.server._run", run)
    yield serve
    for server in servers:
        server.scheduler.close()
        server.thread.join()


def keys_text(**folders):
    return "".join(f'[{name}]\nkey = "{name[0] * 20}"\nfolders = {own}\n' for name, own in folders.items())


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.toml").write_text(keys_text(ann=["."], bob=["hr", "public"]))
    return tmp_path / "keys.toml"


@pytest.mark.parametrize("options", [{}, {"no_auth": True}, {"cors": [SITE]}])
def test_without_a_key_no_other_site_makes_the_server_work(serve, monkeypatch, options):
    server = serve(**options)
    monkeypatch.setattr(Catalogue, "_refresh", lambda *_: pytest.fail("Looked at the packs"))
    for request in (["/v1/search", SEARCH], ["/v1/completions", ASK], ["/v1/models/hr/a"], ["/metrics"]):
        for origin in ("https://other.example", "null", "http://localhost:3000"):
            assert server.code(*request, origin=origin, content_type="text/plain") == (403, "unknown_origin")
        for site in ("cross-site", "same-site"):
            assert server.code(*request, sec_fetch_site=site) == (403, "unknown_origin")
    for kind in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", ""):
        assert server.code("/v1/search", SEARCH, content_type=kind) == (415, "not_json")


def test_the_named_site_the_servers_own_and_anyone_with_a_key_are_answered(serve):
    server = serve(cors=[SITE])
    for headers in (
        {"origin": SITE, "sec_fetch_site": "cross-site"},
        {"origin": "http://localhost:8000"},
        {"origin": "https://proxy.example", "sec_fetch_site": "same-origin"},
        {"sec_fetch_site": "none", "content_type": "Application/JSON; charset=utf-8"},
    ):
        assert server.send("/v1/search", SEARCH, **headers).is_success
    assert serve(no_auth=True, cors=["*"]).send("/v1/search", SEARCH, origin=SITE).is_success
    assert serve(api_key=ANN).send("/v1/search", SEARCH, ANN, origin="app://a", content_type="text/plain").is_success


def test_a_change_of_keys_counts_from_the_next_request(serve, keys):
    warnings = []
    server = serve(keys=keys, on_warning=warnings.append)
    assert server.found(ANN) == server.found(BOB) == ["hr/a", "public/a"]
    keys.write_text(keys_text(bob=["public"], cat=["hr", "typo"]))
    assert server.code("/v1/models", None, ANN) == (401, "invalid_api_key")
    assert (server.found(BOB), server.found("c" * 20)) == (["public/a"], ["hr/a"])
    assert server.code("/v1/completions", ASK | {"model": "hr/a"}, BOB) == (404, "model_not_found")
    assert len(warnings) == 1 and "cat: typo" in warnings[0]


def test_a_key_that_loses_a_folder_loses_the_turns_that_were_read_beside_it(serve, keys):
    def cached(*turns):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        reply = server.send("/v1/chat/completions", {"model": "public/a", "messages": messages, "max_tokens": 1}, BOB)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    server = serve(keys=keys)
    first = cached("The plan?")
    assert cached("The plan?", "So.", "Why?") > first
    keys.write_text(keys_text(bob=["public"]))
    assert cached("The plan?", "So.", "Why?") == first


@pytest.mark.parametrize("text", [None, "", "# none", f"[ann]\nkey = {ANN}"])
def test_no_key_works_while_the_file_is_missing_or_broken(serve, keys, text):
    warnings, whole = [], keys.read_text()
    server = serve(keys=keys, on_warning=warnings.append)
    keys.unlink() if text is None else keys.write_text(text)
    for path, key in (("/v1/models", ANN), ("/v1/models", ""), ("/health", "")):
        assert server.code(path, None, key) == (503, "keys_unusable")
    assert len(warnings) == 1 and str(keys) in warnings[0] and ANN not in warnings[0]
    keys.write_text(whole)
    assert server.found(ANN) and server.send("/health").is_success


def test_keys_from_a_pipe_are_read_once(serve, keys):
    reading, writing = os.pipe()
    os.write(writing, keys.read_bytes())
    os.close(writing)
    server = serve(keys=f"/dev/fd/{reading}")
    os.close(reading)
    assert server.found(ANN)


def test_only_a_key_for_everything_reads_the_metrics(serve, keys):
    server = serve(keys=keys)
    assert server.send("/metrics", None, ANN).is_success
    assert server.send("/metrics", None, BOB).status_code == 403


def test_what_would_hold_up_other_keys_is_refused(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr("kvpack.search.models.load_models", lambda *_: pytest.fail("Loaded the search models"))
    for path, body in (("/v1/search", SEARCH), ("/v1/completions", ASK)):
        assert server.code(path, body | {"where": {"path": "*a" * 1000}}) == (400, "invalid_value")
        assert server.code(path, body | {"retriever": "hybrid"}) == (400, "unsupported_value")
    large = {"type": "json_schema", "json_schema": {"schema": {"enum": [*range(30_000)]}}}
    assert server.code("/v1/completions", ASK | {"response_format": large}) == (400, "invalid_value")
    for path, body in (("/v1/search", {"query": "a" * 16_001}), ("/v1/completions", ASK | {"prompt": "a" * 200_001})):
        assert server.code(path, body) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("owner", "name", "request_"),
    [
        (Catalogue, "search", ["/v1/completions", ASK]),
        (Catalogue, "search", ["/v1/search", SEARCH]),
        (Catalogue, "entries", ["/v1/models"]),
        (PartCache, "get", ["/v1/completions", ASK]),
        (Batch, "add", ["/v1/completions", ASK]),
        (Batch, "_advance", ["/v1/completions", ASK]),
    ],
)
def test_a_panic_ends_its_request_and_the_next_is_answered(serve, monkeypatch, owner, name, request_):
    server = serve(max_batch=1)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, panic)
        assert server.code(*request_) == (500, "server_error")
    assert server.send(*request_).is_success and server.send("/health").is_success


def test_a_request_that_gets_no_thread_to_load_its_pack_ends(serve, monkeypatch):
    def start_unless_loading(thread):
        if thread.name == "kvpack-loading":
            raise RuntimeError("can't start new thread")
        start(thread)

    server, start = serve(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start_unless_loading)
    assert server.code("/v1/completions", ASK) == (500, "server_error")


def test_once_the_scheduler_has_died_nothing_waits_and_health_says_so(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(PartCache, "reserve", panic)
    monkeypatch.setattr(Batch, "__init__", panic)  # It cannot recover.
    assert server.code("/v1/completions", ASK) == (503, "stopped")
    assert server.code("/health") == server.code("/v1/completions", ASK) == (503, "stopped")
