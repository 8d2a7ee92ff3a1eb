import asyncio
import http.client
import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import openai
import pytest
import torch
import uvicorn

import kvpack
from tests.serving.conftest import endless_model, eventually
from tests.tiny import TEXT, tiny_model

pytestmark = pytest.mark.slow

# An answer that outlasts any test, so that no test races against its end.
LONG = {"max_tokens": 10**6, "stop_loops": False}
ROOM = ("--max-new-tokens", LONG["max_tokens"])
MEMORY = 105_000  # The ferry's pack fits, and the two others together, but neither of those beside the ferry's.


@pytest.fixture(scope="module")
def endless(tmp_path_factory, model_folder):
    return endless_model(tmp_path_factory.mktemp("endless"), model_folder, max_position_embeddings=2**20)


@pytest.fixture
def server(start):
    return start("--max-batch", "2", "--max-queue", "1", "--max-memory", MEMORY, *ROOM, key="sesame")


def test_the_key_guards_all_but_health(server):
    for route, status in {"/v1/models": 401, "/metrics": 401, "/health": 200}.items():
        assert server.http.get(route, headers={"Authorization": "Bearer sesam"}).status_code == status
    with pytest.raises(openai.AuthenticationError):
        server.ask(extra_headers={"Authorization": "sesame"})


def test_a_full_queue_refuses_and_those_who_leave_free_their_places(server):
    streams = [server.ask(stream=True, extra_body=LONG) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.ask)
        server.wait_for("requests_waiting", 1)
        with pytest.raises(openai.RateLimitError):
            server.ask()
        for stream in streams:
            stream.close()
    assert waiting.result().usage.completion_tokens == 12
    server.wait_for("requests_running", 0)
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as unstreamed:
        body = json.dumps({"model": "ferry.txt", "prompt": "Why?", **LONG})
        unstreamed.request("POST", "/v1/completions", body, {"Authorization": "Bearer sesame"})
        server.wait_for("requests_running", 1)
    server.wait_for("requests_running", 0)
    server.wait_for('requests_total{status="499"}', 3)
    written = server.metric("completion_tokens_total")
    server.ask()
    assert server.metric("completion_tokens_total") == written + 12  # Nothing is written for those who have left.


def test_memory_is_bounded_and_a_pack_in_use_makes_others_wait(server):
    stream = server.ask(stream=True, extra_body=LONG)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.ask, "zebra.txt")
        server.wait_for("requests_waiting", 1)
        assert server.metric("requests_running") == 1
        stream.close()
    waiting.result()
    loads = server.metric("part_loads")
    for name, more in [("city/tram.txt", 1), ("zebra.txt", 1), ("ferry.txt", 2)]:
        server.ask(name)
        assert server.metric("part_loads") == loads + more and 0 < server.metric("pack_bytes") <= MEMORY


def test_packs_that_come_change_and_break(server, endless):
    path = server.folder / "new.safetensors"
    for text in ("Wombats dig.", "Otters swim all day."):
        pack = kvpack.build(*endless, text, keep_text=False)
        pack.save(path)
        assert (
            server.ask("new").choices[0].message.content
            == kvpack.Session(pack, *endless).ask("Why?", max_new_tokens=12).text
        )
    whole = path.read_bytes()
    breakages = [
        ("pack_unusable", lambda: path.write_bytes(whole[:-9])),
        ("pack_unusable", lambda: path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))),
        ("wrong_model", lambda: kvpack.build(tiny_model(seed=1), endless[1], "Otters.").save(path)),
        ("pack_too_large", lambda: kvpack.build(*endless, TEXT * 2, ratio=1).save(path)),
    ]
    for code, spoil in breakages:
        spoil()
        with pytest.raises(openai.UnprocessableEntityError) as raised:
            server.ask("new", stream=True)
        assert raised.value.code == code and str(server.folder) not in raised.value.message
        assert server.ask("zebra.txt").usage.completion_tokens == 12
    path.unlink()
    with pytest.raises(openai.NotFoundError):
        server.ask("new")


def test_sigterm_finishes_what_is_running(start):
    server = start(takes_signals=True)
    stream = server.ask(stream=True, stream_options={"include_usage": True}, max_tokens=300)
    server.process.terminate()
    assert list(stream)[-1].usage.completion_tokens == 300
    assert server.process.wait(60) == 0


def test_a_second_ctrl_c_does_not_wait(start):
    server = start("--max-batch", "1", *ROOM, takes_signals=True)
    stream = server.ask(stream=True, extra_body=LONG)
    server.process.send_signal(signal.SIGINT)
    with pytest.raises(httpx.TransportError):  # It stops listening.
        eventually(lambda: server.http.get("/health").is_error)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    with pytest.raises(Exception, match=r"(?i)connection"):
        list(stream)


def test_a_client_that_connects_at_the_last_moment_does_not_keep_it_running(start, monkeypatch):
    async def connect_in_each_last_turn(server):
        await main_loop(server)
        for _ in range(5):
            late.append(clients.enter_context(socket.create_connection(server.servers[0].sockets[0].getsockname())))
            await asyncio.sleep(0)

    main_loop, late = uvicorn.Server.main_loop, []
    monkeypatch.setattr(uvicorn.Server, "main_loop", connect_in_each_last_turn)
    with ExitStack() as clients:
        start().stop()
        assert late[0].recv(1) == b""


def test_an_open_address_or_a_taken_port_is_refused_before_anything_is_loaded(tmp_path):
    with pytest.raises(kvpack.OptionError, match="--api-key"):
        kvpack.serve(tmp_path, host="0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(kvpack.KvpackError, match="--port"):
        kvpack.serve(tmp_path, port=taken.getsockname()[1])


@pytest.mark.parametrize(("dtype", "expected"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)])
def test_it_takes_float32_even_on_a_cpu_that_is_fast_in_bfloat16(monkeypatch, tmp_path, model_folder, dtype, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert kvpack.load_model(model_folder, device="cpu")[0].dtype == torch.bfloat16
    loaded = []
    monkeypatch.setattr("kvpack.serving.linear.favour_batches", loaded.append)
    options = {"port": 0, "model": str(model_folder), "device": "cpu", "dtype": dtype}
    with pytest.raises(SystemExit):
        kvpack.serve(tmp_path, **options, on_ready=sys.exit)
    assert loaded[0].dtype == expected
