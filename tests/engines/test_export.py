import json
import shlex
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import kvpack
from kvpack.engines import llama_server as client
from kvpack.engines.export import StateLayout, decode, encode
from tests.engines.llama_server import llama_server, needs_engine, write_gguf
from tests.tiny import QUESTIONS, TEXT, next_logits, tiny_model

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "samples"
WIDE = {"head_dim": 32, "hidden_size": 64, "initializer_range": 0.15}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 128}}),
    "mistral": ("mistral", {}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": False, "layer_types": ["full_attention"] * 2, "hidden_size": 128, "vocab_size": 261},
    ),
    "qwen3": ("qwen3", {}),
}


@pytest.fixture
def make(tmp_path, tokenizer):
    """A saved model with its GGUF and a portable pack."""

    def make(kind="llama", text=TEXT, **settings):
        family, changes = MODELS.get(kind, (kind, {}))
        tiny_model(family, **WIDE | changes).save_pretrained(tmp_path / kind)
        tokenizer.save_pretrained(tmp_path / kind)
        model, own = kvpack.load_model(tmp_path / kind, dtype="float32")
        settings = {"ratio": 0.4, "portable": True, "effort": "fast"} | settings
        kvpack.build(model, own, text, **settings).save(tmp_path / "doc.safetensors")
        if kind in MODELS:
            write_gguf(model, own, tmp_path / "model.gguf")
        return model, own

    return make


def export(folder, **options):
    return kvpack.export_file(folder / "doc.safetensors", to="llama.cpp", dtype="float32", **options)


@needs_engine
@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, ()) for kind in MODELS), ("llama", ("--flash-attn", "off")), ("llama", ("--parallel", "3"))],
)
def test_the_engine_reads_only_the_question_and_gets_kvpacks_probabilities(kind, options, make, tmp_path):
    model, tokenizer = make(kind)
    pack = kvpack.load(tmp_path / "doc.safetensors")
    with llama_server(tmp_path / "model.gguf", tmp_path, *options) as server:
        result = export(tmp_path, server=server.url)
        assert result.notes == () and result.cells == len(pack.prefix_ids) + pack.header.num_slots // 4
        state = kvpack.LlamaState(result.path, server.url, slot=2)
        for question in (QUESTIONS[0], "Is <|end|> text?"):
            turn = list(state._plan(question).turn)
            assert turn == kvpack.Session(pack, model, tokenizer).prepare(question)["input_ids"][0].tolist()
            reply = state._complete(
                state._plan(question), n_predict=1, n_probs=8, temperature=0, logit_bias=[[70, 1000]]
            )
            assert reply["timings"]["prompt_n"] == len(turn)
            expected = next_logits(pack, model, tokenizer, question).log_softmax(dim=0)
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                assert entry["logprob"] == pytest.approx(float(expected[entry["id"]]), abs=0.05)


@needs_engine
def test_a_server_that_would_answer_wrongly_is_caught(make, tmp_path, tokenizer):
    make()
    path = export(tmp_path, gguf=tmp_path / "model.gguf").path
    other = write_gguf(tiny_model(seed=1, **WIDE), tokenizer, tmp_path / "other.gguf")
    with llama_server(other, tmp_path) as server, pytest.raises(kvpack.ModelMismatchError, match=r"other\.gguf"):
        kvpack.LlamaState(path, server.url).ask("Why?")
    for options, message in [(("--rope-freq-base", "500"), "off those of"), (("--cache-type-k", "q8_0"), "not f16")]:
        with llama_server(tmp_path / "model.gguf", tmp_path, *options) as server:  # noqa: SIM117
            with pytest.raises(kvpack.KvpackError, match=message):
                export(tmp_path, server=server.url)
    with llama_server(tmp_path / "model.gguf", tmp_path) as server:
        state = kvpack.LlamaState(export(tmp_path, server=server.url).path, server.url)
        with pytest.raises(kvpack.OptionError, match="without json_schema"):
            state.ask("Why?", json_schema={"type": "object"})
        state._manifest.stand_ins[5] = state._manifest.stand_ins[6]
        with pytest.raises(kvpack.ExportError, match="did not answer from the pack"):
            state._complete(replace(state._plan("Why?"), turn=(70,)), n_predict=1, logit_bias=[[70, 1000]])
    with pytest.raises(kvpack.ExportError, match="Start it with"):
        state.ask("Why?")
    assert not list(tmp_path.glob(".kvpack*"))


@needs_engine
def test_the_server_is_found_at_the_second_address_and_a_cleared_slot_is_restored_again(make, tmp_path, monkeypatch):
    make()
    with llama_server(tmp_path / "model.gguf", tmp_path) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(client, "DEFAULT_SERVERS", (f"http://127.0.0.1:{closed.getsockname()[1]}", server.url))
        state = kvpack.LlamaState(export(tmp_path, server=server.url).path)
        options = {"n_predict": 1, "n_probs": 3, "temperature": 0, "logit_bias": [[70, 1000]]}
        plan = replace(state._plan("Why?"), turn=(71, 72))
        expected, post, routes = state._complete(plan, **options), state._server.post, []

        def clear_once(route, **body):
            if routes.append(route) or len(routes) == 2:
                post("/slots/0?action=erase")
            return post(route, **body)

        monkeypatch.setattr(state._server, "post", clear_once)
        reply = state._complete(plan, **options)
        assert len(routes) == 4 and reply["completion_probabilities"] == expected["completion_probabilities"]


@needs_engine
@pytest.mark.real
def test_the_real_model_in_the_real_engine(tmp_path):
    model, tokenizer = kvpack.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    weights, question = write_gguf(model, tokenizer, tmp_path / "model.gguf", pre="smollm"), QUESTIONS[0]
    with llama_server(weights, tmp_path) as server:
        for ratio in (1, 0.5):
            pack = kvpack.build(model, tokenizer, TEXT, ratio=ratio, portable=True, effort="fast")
            pack.save(tmp_path / "doc.safetensors")
            path = export(tmp_path, server=server.url).path
            answer = kvpack.LlamaState(path, server.url).ask(question, max_new_tokens=16)
            expected = kvpack.Session(pack, model, tokenizer).ask(question, max_new_tokens=16, focus=False)
            assert answer.token_ids == expected.token_ids
            if ratio == 1:
                messages = [{"role": "user", "content": f"{TEXT}\n\n{question}"}]
                whole = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                assert server.post("/completion", prompt=whole, n_predict=16, temperature=0)["content"] == answer.text
        script = [SAMPLES / "ask_llama_server.py", path, question, server.url]
        for command in (script, ["-m", "kvpack", "ask", path, question, "--server", server.url]):
            assert "Idra Vell" in subprocess.run([sys.executable, *command], capture_output=True, text=True).stdout


@pytest.mark.parametrize("layout", [StateLayout(), StateLayout(3), StateLayout(4, 3, True)])
def test_a_state_reads_back_and_one_with_a_field_more_is_refused(layout):
    keys, values = np.random.default_rng(0).normal(size=(2, 3, 5, 8)).astype(np.float16)
    pieces = list(encode(layout, range(5), keys, values))
    found, *states = decode(b"".join(pieces), keys.shape)
    assert found == layout and np.array_equal(states, [keys, values])
    for place in range(len(pieces) - 1):
        with pytest.raises(kvpack.ExportError):
            decode(b"".join([*pieces[:place], b"\7\0\0\0", *pieces[place:]]), keys.shape)


def test_a_gguf_of_another_model_is_refused(make, tmp_path):
    _, tokenizer = make()
    assert export(tmp_path, gguf=tmp_path / "model.gguf").notes == () != export(tmp_path).notes
    tuned = tiny_model(**WIDE)
    with torch.no_grad():
        tuned.model.layers[1].self_attn.k_proj.weight[0] *= 1.2
    others = {
        "other weights": tuned,
        "another architecture": tiny_model("qwen3", **WIDE),
        "another num_hidden_layers": tiny_model(num_hidden_layers=3, **WIDE),
        "other position settings": tiny_model(**WIDE, **MODELS["llama3"][1]),
    }
    for message, other in others.items():
        with pytest.raises(kvpack.ModelMismatchError, match=message):
            export(tmp_path, gguf=write_gguf(other, tokenizer, tmp_path / "other.gguf"))
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "model.gguf").read_bytes()[:9000])
    for name in ("cut.gguf", "doc.safetensors"):
        with pytest.raises(kvpack.ExportError, match="not a whole GGUF"):
            export(tmp_path, gguf=tmp_path / name)


def test_what_cannot_be_exported_is_refused(make, tmp_path):
    make("olmo2")
    with pytest.raises(kvpack.ExportError, match="this is olmo2"):
        export(tmp_path)
    model, tokenizer = make(part_tokens=128)
    with pytest.raises(kvpack.OptionError, match="--part"):
        export(tmp_path)
    first, second = (export(tmp_path, part=part).path for part in (0, 1))
    starts = {json.loads(Path(f"{path}.json").read_text())["stand_ins"][0] for path in (first, second)}
    assert len(starts | {kvpack.load(tmp_path / "doc.safetensors").prefix_ids[0]}) == 3
    first.write_text("My notes")
    with pytest.raises(kvpack.ExportError, match="--force"):
        export(tmp_path, part=0)
    kvpack.build(model.bfloat16(), tokenizer, "A ferry.", ratio=1).save(tmp_path / "doc.safetensors")
    with pytest.raises(kvpack.ExportError, match="rounds its rotary"):
        export(tmp_path)


def test_an_ordinary_pack_gets_a_command_that_works(run):
    run("build", "doc.txt", "-o", "my doc.safetensors")
    refused = run("export", "my doc.safetensors", "--to", "llama.cpp")
    command = shlex.split(refused.err.partition("first: kvpack ")[2])
    assert refused.status == 1 and "portable" in run(*command).out
    assert "Wrote my doc.portable.llama" in run("export", command[-1], "--to", "llama.cpp").out
