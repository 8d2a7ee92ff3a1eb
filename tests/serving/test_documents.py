"""A server on a folder of documents, with the page's routes, the Responses protocol and MCP."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import httpx2
import openai
import psutil
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import kvpack
from kvpack.engines.models import ModelSpec
from kvpack.sync.fitter import Fitter
from tests.serving.conftest import DOCUMENTS, eventually

ALL, CITY = "a" * 16, "c" * 16
FILES = DOCUMENTS | {"broken.pdf": b"%PDF-1.4", "city/page.html": "<p>The mayor is Ilse.</p><script>alert(1)</script>"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "keys.toml").write_text(f'[all]\nkey="{ALL}"\nfolders=["."]\n[city]\nkey="{CITY}"\nfolders=["city"]')
    return folder


@pytest.fixture(scope="module")
def server(start, files):
    options = ["--keys", files / "keys.toml", "--feedback", files / "wrong.jsonl", "-o", files / "packs"]
    server = start(*options, documents=FILES, is_built=False)
    server.http.headers["Authorization"], server.client.api_key = f"Bearer {ALL}", ALL
    return server


def get(server, key, route, **params):
    return server.http.get(route, params=params, headers={"Authorization": f"Bearer {key}"})


def test_changes_count_while_it_runs(server):
    def found():
        sources = server.http.post("/v1/search", json={"query": "walrus"}).json()["data"]
        return [(each["model"], each["passages"][0]["text"]) for each in sources]

    (server.folder / "new").mkdir()
    (path := server.folder / "new/a.txt").write_text("The walrus is four.")
    eventually(lambda: found() == [("new/a.txt", "The walrus is four.")])
    path.write_text("The walrus is five.")
    assert found() == [("new/a.txt", "The walrus is five.")]
    path = path.rename(server.folder / "city/b.txt")
    eventually(lambda: found() == [("city/b.txt", "The walrus is five.")])
    assert get(server, CITY, "/v1/document", name="city/b.txt").json()["text"] == "The walrus is five."
    path.unlink()
    assert found() == [] and get(server, ALL, "/v1/document", name="city/b.txt").status_code == 404
    eventually(lambda: "city/b.txt" not in server.states())


def test_it_packs_in_idle_time(server):
    eventually(lambda: server.states()["zebra.txt"]["state"] == "packed")
    assert server.ask("zebra.txt").sources[0]["is_pending"] is False
    assert server.states()["city/page.html"]["state"] == "read"  # It is too short to gain from slots.


def test_a_key_sees_only_its_own_documents_and_originals(server):
    failed = server.states()["broken.pdf"]
    assert failed["state"] == "failed" and failed["cause"].startswith("broken.pdf is damaged")
    listed = get(server, CITY, "/v1/documents").json()["data"]
    assert [each["name"] for each in listed] == ["city/page.html", "city/tram.txt"]
    for route in ("/v1/document", "/v1/original"):
        for name in ("zebra.txt", "city/../zebra.txt", "../zebra.txt", str(server.folder / "zebra.txt"), "city/", ""):
            assert get(server, CITY, route, name=name).status_code == 404
        assert get(server, "wrong", route, name="city/tram.txt").status_code == 401
    original = get(server, CITY, "/v1/original", name="city/page.html")
    assert original.text == FILES["city/page.html"] and original.headers["content-type"] == "application/octet-stream"
    assert original.headers["content-security-policy"].startswith("sandbox")


def test_a_file_that_becomes_a_link_out_of_the_folder_is_not_served(server, files):
    (path := server.folder / "swapped.txt").write_text("Nothing much.")
    eventually(lambda: get(server, ALL, "/v1/original", name="swapped.txt").status_code == 200)
    path.unlink()
    path.symlink_to(files / "keys.toml")
    assert get(server, ALL, "/v1/original", name="swapped.txt").status_code == 404
    path.unlink()


def test_a_folder_of_packs_has_the_page_but_no_originals(start):
    server = start()
    assert "<dialog" in server.http.get("/").text and server.states()["zebra.txt"]["state"] == "packed"
    assert server.http.get("/v1/document?name=zebra.txt").json()["has_original"] is False
    assert server.http.get("/v1/original?name=zebra.txt").json()["error"]["code"] == "no_original"


def test_eval_reads_the_answers_that_were_marked_as_wrong(server, files, run):
    def mark(question, **more):
        body = {"messages": [{"role": "user", "content": question}], "answer": "Nobody.", **more}
        return server.http.post("/v1/feedback", json=body).status_code

    assert [
        mark("Who drives the tram?", right="Osk"),
        mark("Who owns zebras?", is_open=True),
        mark("Where do zebras graze?"),
        mark(""),
    ] == [200, 200, 200, 400]
    assert [each.kind for each in kvpack.read_questions(files / "wrong.jsonl")] == ["fact", "open", None]
    assert (files / "wrong.jsonl").stat().st_mode & 0o077 == 0
    result = run("eval", files / "packs", "--questions", files / "wrong.jsonl")
    assert (
        result.status == 0 and "On 1 question with" in result.out and re.search("Marked as wrong +Nobody", result.out)
    )


def test_responses_with_the_openai_client(server):
    asked = {"model": "city/page.html", "instructions": "Be brief.", "max_output_tokens": 16}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who is the mayor?"}]
    expected = server.ask("city/page.html", messages=messages, max_tokens=16).choices[0].message.content
    whole = server.client.responses.create(input="Who is the mayor?", **asked)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == (expected, "incomplete", 16)
    assert whole.output[0].content[0].annotations[0].url.startswith(f"{server.url}/#document=city%2Fpage.html")
    pieces = [{"role": "user", "content": [{"type": "input_text", "text": "Who is the mayor?"}]}]
    with server.client.responses.stream(input=pieces, **asked) as stream:
        events = list(stream)
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == expected
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[-1].response.output_text == expected
    later = [*pieces, *whole.output, {"role": "user", "content": "Since when?"}]
    assert server.client.responses.create(input=later, **asked).usage.input_tokens > whole.usage.input_tokens
    with server.client.responses.stream(model="library", input="Quantum xylophones?") as stream:
        assert stream.get_final_response().no_match is True
    schema = {"type": "json_schema", "name": "own", "schema": {"enum": ["Ilse"]}}
    assert (
        json.loads(server.client.responses.create(input="Who?", text={"format": schema}, **asked).output_text) == "Ilse"
    )


@pytest.mark.parametrize(
    "fault",
    [
        {"previous_response_id": "resp_1"},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]},
        {"input": 3},
        {"text": {"format": "json"}},
    ],
)
def test_responses_refuse_what_they_cannot_honour(server, fault):
    assert server.http.post("/v1/responses", json={"model": "library", "input": "Who?"} | fault).status_code == 400


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcp_over_http_keeps_to_the_key(server, mode):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {CITY}"}, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), mode=mode) as client,
    ):
        assert [each.name for each in (await client.list_tools()).tools] == ["search", "ask"]
        found = await client.call_tool("search", {"query": "tram driver zebras"})
        assert [each["document"] for each in found.structured_content["results"]] == ["city/tram.txt"]
        assert (await client.call_tool("ask", {"question": "Where do zebras graze?"})).structured_content["declined"]
        refused = await client.call_tool("ask", {"question": "Where?", "folder": "zebra.txt"})
        assert refused.is_error and "There is no model" in refused.content[0].text
    assert httpx.post(f"{server.url}/mcp", json={}, trust_env=False).status_code == 401


async def test_mcp_on_stdio(tmp_path, model_folder):
    (tmp_path / "tram.txt").write_text("The tram's driver is Osk.")
    arguments = ["-m", "kvpack", "mcp", str(tmp_path), "-m", str(model_folder)]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))) as client:
        found = await client.call_tool("search", {"query": "driver"})
        assert found.structured_content["results"][0]["passages"][0]["text"] == "The tram's driver is Osk."
        answer = (await client.call_tool("ask", {"question": "Who is the driver?"})).structured_content
        assert answer["answer"] and answer["declined"] is False


def test_the_process_that_packs_gives_way_to_others_and_may_die(pack_path, model_folder, monkeypatch):
    monkeypatch.setattr("kvpack.sync.fitter.NICENESS", 1)
    (fitter := Fitter()).pause(True)
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fitter.fit, ModelSpec(str(model_folder)), pack_path, 0)
        child = psutil.Process(eventually(lambda: fitter._process).pid)
        eventually(lambda: child.status() == "stopped")
        fitter.pause(False)
        eventually(lambda: child.status() != "stopped" and child.nice() == min(os.nice(0) + 1, 19))
        child.kill()
        with pytest.raises(kvpack.ModelError, match="has ended"):
            fitting.result()
    assert fitter._process is None


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit_in_the_manual(tmp_path):
    unit = re.search(r"(?s)```ini\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text())[1]
    (path := tmp_path / "kvpack.service").write_text(unit.replace("/opt/kvpack/bin", str(Path(sys.executable).parent)))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
