"""Packs in a real `vllm serve` on loopback, with a tiny model. `make test-vllm` installs vLLM, and runs these.

KVPACK_TEST_VLLM adds options for the server, such as --tensor-parallel-size 2.
"""

import importlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvpack
from tests.tiny import QUESTIONS, TEXT, tiny_model

pytest.importorskip("vllm")

import httpx
from vllm import config as vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvpack.ask.parts import CachedSlots
from kvpack.engines.context import Focus
from kvpack.engines.decoding import Sampling, Turn, answers_of, run
from kvpack.engines.engine import Plan, Segment
from kvpack.engines.transformers.placement import loaded_bytes
from kvpack.engines.vllm import engine
from kvpack.engines.vllm.protocol import KEY_VARIABLE, URL_VARIABLE, Reading, Source, Stage
from kvpack.integrations.vllm import register
from kvpack.integrations.vllm.connector import KvpackConnector
from tests.serving.conftest import on_a_thread

KEY, MEMORY = "0123456789abcdef", 1_000_000
TEXTS = {
    "ferry": TEXT,
    "tram": "The Brack tram runs every quarter of an hour. Its driver is Osk, and he whistles all the way.",
    "zebra": "Zebras graze behind the old mill from spring until the first frost. Nobody knows whose they are.",
    "bakery": "The bakery opens at six. A loaf costs three crowns, and the baker sleeps in the afternoon.",
}
# vLLM would report its use to its makers, and look for its own address by way of a public one.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def make_model(seed=0):
    """vLLM's CPU kernel needs heads of 32. Without a stop token, an answer lasts as long as a test needs."""
    return tiny_model(seed=seed, head_dim=32, eos_token_id=None)


def connector_config(folder, **more):
    options = {"packs": str(folder / "packs"), "max_memory": MEMORY} | more
    return {"kv_connector": "KvpackConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": options}


@dataclass
class Server:
    folder: Path
    http: httpx.Client
    model: object
    tokenizer: object

    def build(self, name, text, model=None, **settings):
        pack = kvpack.build(model or self.model, self.tokenizer, text, name=name, ratio=0.4, effort="fast", **settings)
        pack.save(path := self.folder / f"packs/{name}.safetensors")
        return kvpack.load(path)

    def load(self, *names):
        return kvpack.compose([kvpack.load(self.folder / f"packs/{name}.safetensors") for name in names])

    def sessions(self, documents):
        return kvpack.Session(documents, self.model, self.tokenizer), kvpack.Session(documents, engine="vllm")

    def chat(self, params, question=QUESTIONS[0], **more):
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 12} | more
        return self.http.post(
            "/v1/chat/completions", json=body | {"kv_transfer_params": params, "return_token_ids": True}
        )

    def metric(self, name):
        return float(re.search(rf"(?m)^vllm:{name}\S* (\S+)", self.http.get("/metrics").text)[1])


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer):
    folder, model = tmp_path_factory.mktemp("vllm"), make_model()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "packs").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    # There are so few blocks that requests are preempted, and a step has so few tokens that prompts are cut.
    options = (
        f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 640 --block-size 32 "
        "--kv-cache-memory-bytes 1000000 --max-num-batched-tokens 200 --max-num-seqs 16 -cc.custom_ops+=none "
        "--max-logprobs 200 "
        f"--kv-transfer-config '{json.dumps(connector_config(folder))}' {os.environ.get('KVPACK_TEST_VLLM', '')}"
    )
    command = [sys.executable, Path(__file__).with_name("vllm_server.py"), "serve", folder / "model"]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name, value in (QUIET | ONE_PROCESS | {KEY_VARIABLE: KEY, URL_VARIABLE: url}).items():
            patch.setenv(name, value)
        process = subprocess.Popen([*command, *shlex.split(options)], stdout=log, stderr=log, start_new_session=True)
        try:
            own = Server(
                folder,
                httpx.Client(base_url=url, trust_env=False, timeout=120),
                *kvpack.load_model(folder / "model", dtype="float32"),
            )
            for name, text in TEXTS.items():
                own.build(name, text)
            deadline = time.monotonic() + 400
            while "startup complete" not in (written := (folder / "log").read_text()):
                assert process.poll() is None and time.monotonic() < deadline, written[-5000:]
                time.sleep(0.2)
            yield own
            assert own.http.get("/health").is_success
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def test_sixteen_requests_hold_four_packs_once_and_survive_preemption(server):
    exact, served = server.sessions(kvpack.Library(server.folder / "packs"))
    questions = [f"{'Who? ' * count}The {name}?" for name in TEXTS for count in range(4)]
    answers = [each.ask_many(questions, max_new_tokens=60, top_k=1) for each in (exact, served)]
    assert answers[0] == answers[1] and len({each.sources[0].path for each in answers[1]}) == 4
    assert served.engine.client.status().num_loads == 4 and server.metric("num_preemptions") > 0


@pytest.mark.parametrize("options", [{}, {"focus": False}, {"exact": True}, {"frequency_penalty": 1.5}], ids=str)
def test_joined_parts_give_the_answers_of_transformers(server, options):
    exact, served = server.sessions(server.load("ferry", "tram", "zebra"))
    questions = ["Who is the captain, and who drives the tram?", "Summarise the documents."][: 2 - ("exact" in options)]
    answers = [each.ask_many(questions, max_new_tokens=20, **options) for each in (exact, served)]
    assert answers[0] == answers[1] and len(answers[1][0].sources) == 3


def logits_along(own, plan, changes, count=8):
    """Each step's log-probabilities, along an answer that the model would not write."""
    (context,) = own.contexts([plan])
    turn, rows = Turn(context, plan.turn, Sampling((), count, lean=lambda answer: {})), []
    for step in run(own.batch(), [turn]):
        rows.append(torch.as_tensor(step[0]))
        turn.answer[-1] = 70 + len(rows) // 2
        vars(turn).update(changes.get(len(rows), {}))
    return torch.stack(rows)


def test_the_prefix_cache_serves_only_the_same_slots_focus_and_weights(server):
    ferry, tram = (CachedSlots(part) for part in server.load("ferry", "tram").parts)
    exact, served = (each.engine for each in server.sessions(server.load("ferry")))
    prompt = exact.prompt(ferry.part._header.settings)
    text, focus = tuple(prompt.text(TEXTS["zebra"])), (Focus(4, 40, 3.0),)
    cases = [
        ([Segment(ferry)], {}),
        ([Segment(tram)], {}),
        ([Segment(ferry, focus=focus)], {}),
        ([Segment(ferry, focus=focus)], {3: {"is_focused": False}}),
        ([Segment(ferry, 3), Segment(tram)], {}),
        ([Segment(ferry), Segment(tram, 3)], {2: {"log_weights": (0.0, -9.0)}}),
        ([Segment(text, 2, focus, (1,) * len(text)), Segment(tram), Segment(text[:40])], {}),
        ([Segment(text[:40]), Segment(ferry)], {}),
    ]
    hits = server.metric("prefix_cache_hits")
    for segments, changes in cases * 2:
        plan = Plan(tuple(prompt.prefix_ids()), tuple(segments), tuple(prompt.question(QUESTIONS[2])))
        expected, actual = (logits_along(own, plan, changes) for own in (exact, served))
        is_listed = actual.isfinite()
        assert is_listed.sum(dim=1).min() >= 20
        torch.testing.assert_close(actual[is_listed], expected.log_softmax(dim=1)[is_listed], atol=2e-3, rtol=0)
    assert server.metric("prefix_cache_hits") > hits


def test_a_lean_or_a_grammar_reaches_tokens_that_vllm_did_not_list(server):
    exact, served = server.sessions(server.load("ferry"))
    schema = {"type": "object", "properties": {"crew": {"enum": ["Idra", "Osk"]}}, "required": ["crew"]}
    schema["additionalProperties"] = False
    answers = [each.ask("Who?", json_schema=schema) for each in (exact, served)]
    assert answers[0] == answers[1] and json.loads(answers[1].text)["crew"]
    sampling = Sampling((), 10, lean=lambda answer: {100 + 7 * len(answer): 9.0})
    starts = [own.engine.place_at(0, own.engine.identity.frequencies) for own in (exact, served)]
    expected, actual = (
        answers_of(own.engine.batch(), [Turn(start, [50, 60], sampling)])
        for own, start in zip((exact, served), starts, strict=True)
    )
    assert actual == expected


@pytest.mark.parametrize("focus", [True, False])
def test_a_seed_repeats_a_sampled_answer(server, focus):
    _, served = server.sessions(server.load("ferry"))
    answers = [served.ask("Who?", temperature=1.5, seed=seed, max_new_tokens=8, focus=focus) for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_a_chat_names_its_pack_beside_requests_without_one(server):
    portable = server.build("portable", TEXT, portable=True)
    parts = server.build("parts", TEXT, part_tokens=128)
    named = [({"kvpack": "ferry"}, server.load("ferry")), ({"kvpack": "portable"}, portable)]
    named.append(({"kvpack": "parts", "part": 2}, kvpack.compose([parts.parts[1]])))
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(server.chat, [None, *(params | {"key": KEY} for params, _ in named), None]))
    plain, *actual, _ = (each.json()["choices"][0]["token_ids"] for each in replies)
    sessions = (kvpack.Session(pack, server.model, server.tokenizer) for _, pack in named)
    assert actual == [list(each.ask(QUESTIONS[0], focus=False, max_new_tokens=12).token_ids) for each in sessions]
    prompt = torch.tensor([replies[0].json()["prompt_token_ids"]])
    assert plain == make_model().generate(prompt, max_new_tokens=12)[0, -12:].tolist()


def test_what_cannot_be_answered_from_its_pack_fails_and_the_server_goes_on(server):
    server.build("long", TEXT, part_tokens=128)
    server.build("foreign", TEXT, make_model(seed=1))
    server.build("../outside", TEXT)
    server.build("damaged", "A pack whose slots change on the disk after it was built.")
    data = bytearray((path := server.folder / "packs/damaged.safetensors").read_bytes())
    data[-2000:-1000] = bytes(1000)
    path.write_bytes(data)
    names = ("none", "../outside", "long", "foreign", "damaged", 7, "\0", {"sources": [], "stages": [{"start": 999}]})
    replies = [server.chat({"kvpack": name, "key": KEY}) for name in names]
    replies += [server.chat({"kvpack": "ferry"} | key) for key in ({}, {"key": KEY[1:]}, {"key": "é" * 16})]
    system = [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "?"}]
    replies += [
        server.chat({"kvpack": "ferry", "key": KEY}, **each) for each in ({"messages": system}, {"prompt_logprobs": 1})
    ]
    assert [each.status_code for each in replies] == [500] * len(replies)
    assert server.chat({"kvpack": "ferry", "key": KEY}).is_success
    for name in ("foreign", "damaged"):
        (server.folder / f"packs/{name}.safetensors").unlink()


def test_parts_take_turns_in_memory(server):
    packs = [server.build(f"many-{number}", f"{number} {TEXT}") for number in range(24)]
    with ThreadPoolExecutor(24) as pool:
        replies = list(pool.map(server.chat, [{"kvpack": f"many-{number % 24}", "key": KEY} for number in range(30)]))
    sessions = (kvpack.Session(packs[number % 24], server.model, server.tokenizer) for number in range(30))
    expected = [list(each.ask(QUESTIONS[0], focus=False, max_new_tokens=12).token_ids) for each in sessions]
    assert [each.json()["choices"][0]["token_ids"] for each in replies] == expected
    assert (
        MEMORY / 2
        < engine.Client().status().num_bytes
        <= MEMORY
        < 24 * loaded_bytes(packs[0].header, 0, torch.float32, torch.device("cpu"))
    )


def test_the_engine_names_the_cause_of_a_failure(server, monkeypatch):
    def fails(words, documents=None, question="Who?"):
        with pytest.raises(kvpack.KvpackError, match=words):
            kvpack.Session(documents or server.load("ferry"), engine="vllm").ask(question)

    fails("Give vLLM the folder", kvpack.build(server.model, server.tokenizer, "A pack that was never saved."))
    fails("other weights", kvpack.build(make_model(seed=1), server.tokenizer, TEXT, ratio=1))
    fails("max-model-len", question="Why? " * 130)
    served = server.sessions(server.load("ferry"))[1]
    with pytest.raises(kvpack.OptionError, match="as messages"):
        served.chat()
    with pytest.raises(kvpack.ModelError, match="do not fit"):
        served.engine.client.check(Reading((Source(0, 9),), (Stage(1),)), [0, 0])
    served.engine.server.identifier = "that of an earlier server"
    with pytest.raises(kvpack.ModelError, match="started again"):
        served.ask("Who?")
    monkeypatch.setenv(KEY_VARIABLE, "wrong")
    fails(KEY_VARIABLE)
    monkeypatch.delenv(URL_VARIABLE)
    fails(URL_VARIABLE)


def test_a_server_that_ignores_packs_gives_no_answer(server, monkeypatch):
    served = server.sessions(server.load("ferry"))[1]
    monkeypatch.setattr(engine, "Params", lambda *_, **__: {})
    for ask in (lambda: served.ask("Who?"), lambda: server.sessions(server.load("ferry"))):
        with pytest.raises(kvpack.ModelError, match="ignores packs"):
            ask()


def test_vllm_does_not_start_open_to_all_or_in_a_way_that_packs_cannot_follow(server, monkeypatch):
    register()

    def start(changes=None, **options):
        model = vllm_config.ModelConfig(str(server.folder / "model"), dtype="float32", **changes or {})
        transfer = vllm_config.KVTransferConfig(**connector_config(server.folder, **options))
        own = vllm_config.VllmConfig(model_config=model, kv_transfer_config=transfer)
        # For Mistral's own repositories, vLLM has a configuration and a tokenizer that transformers does not know.
        model.hf_config, model.tokenizer = SimpleNamespace(model_type="transformer"), "not for transformers"
        return KvpackConnector(own, KVConnectorRole.SCHEDULER, SimpleNamespace())

    assert start()._packs.server.model.family == "llama"
    with pytest.raises(kvpack.OptionError, match="hf-overrides"):
        start({"hf_overrides": {"rms_norm_eps": 0.1}})
    monkeypatch.delenv(KEY_VARIABLE)
    with pytest.raises(kvpack.OptionError, match=KEY_VARIABLE):
        start()
    assert start(public=True)._is_public


def test_kvpack_serve_stands_in_front_and_reports_a_failure_as_its_own(server, monkeypatch):
    arguments = ["serve", str(server.folder / "packs/ferry.safetensors"), "--engine", "vllm", "--port", "0"]
    with on_a_thread(arguments) as (_, _, url), httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
        body = {"model": "ferry", "messages": [*messages, {"role": "user", "content": "Who?"}], "max_tokens": 12}
        expected = server.sessions(server.load("ferry"))[0].ask("Who?", messages=messages, max_new_tokens=12)
        reply = http.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == expected.text
        monkeypatch.setattr(engine, "Params", lambda *_, **__: {})
        failed = http.post("/v1/chat/completions", json=body)
        assert (failed.status_code, failed.json()["error"]["code"]) == (502, "engine_failed")


def test_the_benchmark_runs(server, tmp_path, monkeypatch, capsys):
    questions = [{"question": f"{each} The ferry?", "answers": []} for each in QUESTIONS]
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"id": "one", "text": TEXT, "questions": questions}))
    options = ["-m", server.folder / "model", "--dtype", "float32", "--packs", server.folder / "packs/benchmark"]
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["vllm_server", *map(str, [data, *options, "--questions", 1])])
    importlib.import_module("vllm_server").main()
    printed = capsys.readouterr().out
    assert "1 of 1 answers" in printed and len(set(re.findall(r"\| (?:transformers|vLLM) .* (\S+%)", printed))) == 1
