"""One suite for every engine that asks in process. Each is compared with the transformers engine, on the same packs."""

import functools
import importlib.util
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvpack
from kvpack.ask.options import Options
from kvpack.ask.planning import Planner
from kvpack.compact.building import split_into_parts, unfinished_pack
from kvpack.compact.settings import make_settings
from kvpack.engines.decoding import Sampling, Turn, answers_of, run
from kvpack.format.document import source_of
from tests.engines.llama_server import write_gguf
from tests.tiny import QUESTIONS, TEXT, tiny_model, tiny_tokenizer

OTHER = "The Brack tram is driven by Osk, and stops at noon."
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.15}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "sliding_window": None, "layer_types": None, "head_dim": 16}),
    "qwen3": ("qwen3", {}),
}
NATIVE_KINDS = {
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", {}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 8, "num_key_value_heads": 1}),
}
OTHER_LIBRARIES = [
    pytest.param(
        name,
        marks=[pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")],
    )
    for name, module in (("llama.cpp", "llama_cpp"), ("mlx", "mlx_lm"))
]
ARRAY_ENGINES = ["native", *OTHER_LIBRARIES]
each_engine = pytest.mark.parametrize("engine", [pytest.param("transformers", marks=pytest.mark.slow), *ARRAY_ENGINES])
each_array_engine = pytest.mark.parametrize("engine", ARRAY_ENGINES)


def in_8_bits(weight):
    blocks = weight.detach().view(-1, 32)
    scales = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-9) / 127
    return ((blocks / scales).round() * scales.half()).view_as(weight)


class Saved:
    """A tiny model, in a folder and as a GGUF. Its weights lose nothing at 8 bits."""

    def __init__(self, folder, kind="llama", seed=0, **changes):
        family, own = (KINDS | NATIVE_KINDS)[kind]
        model, self.folder = tiny_model(family, seed, **SHAPE | own | changes), folder / "model"
        for weight in model.parameters():
            weight.data = weight + 0.2 * torch.randn_like(weight) if weight.ndim == 1 else in_8_bits(weight)
        model.save_pretrained(self.folder)
        tiny_tokenizer().save_pretrained(self.folder)
        self.model, self.tokenizer = kvpack.load_model(str(self.folder), dtype="float32")
        self.gguf = write_gguf(model, tiny_tokenizer(), folder / "model.gguf") if kind in KINDS else None
        self.build = functools.cache(self._build)

    def _build(self, text=TEXT, **settings):
        return kvpack.build(self.model, self.tokenizer, text, effort="fast", **settings)

    def name(self, engine):
        return str(self.gguf if engine == "llama.cpp" else self.folder)

    def session(self, engine, documents):
        dtype = "float32" if engine == "transformers" else "auto"
        return kvpack.Session(documents, self.name(engine), engine=engine, dtype=dtype)


@pytest.fixture(scope="module")
def saved_as(tmp_path_factory):
    return functools.cache(lambda *args, **changes: Saved(tmp_path_factory.mktemp("saved"), *args, **changes))


@pytest.fixture(scope="module")
def saved(saved_as):
    return saved_as()


def turns_of(session, questions, sampling, **options):
    routes = session._routes(questions, Options(**options))
    plans = Planner(session.documents, session.engine, Options(**options)).plans(routes)
    contexts = session.engine.contexts(plans)
    return [Turn(context, plan.turn, sampling) for context, plan in zip(contexts, plans, strict=True)]


def logits_of(session, questions=QUESTIONS, **options):
    """Of each question's first three tokens, decoded side by side."""
    turns = turns_of(session, questions, Sampling((), 3), **options)
    steps = {index: [] for index in range(len(turns))}
    for step in run(session.engine.batch(), turns):
        for index, logits in step.items():
            steps[index].append(np.asarray(logits))
            turns[index].answer[-1] = 100 + len(steps[index])  # The same in every engine, even at a tie.
    return np.array([*steps.values()])


def assert_alike(saved, engine, documents, **options):
    own, expected = (logits_of(saved.session(each, documents), **options) for each in (engine, "transformers"))
    np.testing.assert_allclose(own, expected, atol=0.02 if engine == "llama.cpp" else 3e-3)  # Its keys are float16.


@each_array_engine
@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_pack_gives_the_logits_of_transformers(saved_as, engine, kind):
    saved = saved_as(kind)
    pack = saved.build(bits=16)
    assert pack._contents.parts[0]().bias.any()
    assert_alike(saved, engine, pack, focus=False)


@pytest.mark.parametrize("kind", NATIVE_KINDS)
def test_the_native_engine_runs_more_families_alone_and_joined(saved_as, kind):
    saved = saved_as(kind)
    packs = kvpack.compose([saved.build(bits=16), saved.build(OTHER, bits=16)])
    assert_alike(saved, "native", packs, questions=["Does Osk sail the ferry?"])


@each_engine
def test_at_ratio_1_the_answers_are_those_from_the_whole_text(saved, engine):
    session = saved.session(engine, saved.build(ratio=1))
    answers = [session.ask_many(QUESTIONS, max_new_tokens=8, focus=False, exact=each) for each in (False, True)]
    assert answers[0] == answers[1]


@each_array_engine
@pytest.mark.parametrize("way", ["focus", "joined", "8 bits", "coded", "pending", "long question", "in turn"])
def test_each_way_of_reading_agrees(saved, engine, way):
    pack, options = saved.build(bits=16), {}
    if way == "focus":
        session = saved.session(engine, pack)
        assert abs(logits_of(session) - logits_of(session, focus=False)).max() > 0.1
    elif way in ("joined", "in turn"):
        pack = kvpack.compose([pack, saved.build(OTHER, bits=16)])
        options = {"questions": ["Does Osk sail the ferry?", "Who drives the tram?"], "all_parts": way == "in turn"}
    elif way in ("8 bits", "coded"):  # Each engine holds these in 8 bits of its own.
        exact = logits_of(saved.session("transformers", coded := saved.build(bits=8 if way == "8 bits" else 4)))
        np.testing.assert_allclose(logits_of(saved.session(engine, coded)), exact, atol=0.2)
        return
    elif way == "pending":
        document, settings = kvpack.Document(TEXT), make_settings()
        layouts = split_into_parts(saved.model.config, saved.tokenizer, document, settings)
        pack = kvpack.Pack(unfinished_pack(pack.header.model, document, layouts, source_of(document), settings, {}))
    else:
        options = {"questions": ["Why? " * 70, "Who?"]}
    if way == "in turn":
        assert len(saved.session(engine, pack).ask("Who?", all_parts=True, max_new_tokens=2).sources) == 2
    else:
        assert_alike(saved, engine, pack, **options)


@each_engine
def test_sampling_and_penalties(saved, engine):
    session = saved.session(engine, saved.build())
    drawn = [session.ask("Why?", max_new_tokens=8, temperature=1.0, top_p=0.9, seed=each) for each in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    greedy = session.ask("Why?", max_new_tokens=30)
    assert session.ask("Why?", max_new_tokens=30, temperature=1.0, top_p=0) == greedy
    assert "".join(session.stream("Why?", max_new_tokens=30)) == greedy.text
    varied = session.ask("Why?", max_new_tokens=30, presence_penalty=2, frequency_penalty=2)
    assert len(set(varied.token_ids)) >= len(set(greedy.token_ids))


@each_engine
def test_an_answer_follows_its_json_schema(saved, engine):
    pytest.importorskip("llguidance")
    session = saved.session(engine, saved.build())
    assert json.loads(session.ask("Why?", json_schema={"enum": ["fog", "tide"]}).text) in ("fog", "tide")


@each_array_engine
def test_a_conversation_goes_on_in_another_engine(saved, engine, tmp_path):
    pack, options = saved.build(bits=16), {"focus": False, "max_new_tokens": 4}
    own, usual = (saved.session(each, pack).chat(**options) for each in (engine, "transformers"))
    compacted = saved.session("transformers", pack).chat(max_live_tokens=60, **options)
    for chat in (own, usual, compacted):
        chat.add("When does the ferry leave?", "At 7:40, from pier two.")
        chat.add("And who sails it?", "Idra Vell.")
    assert compacted.num_slots < own.num_slots == usual.num_slots
    for name, chat in (("own", own), ("compacted", compacted)):
        chat.save(tmp_path / name)
        resumed = (
            saved.session(each, kvpack.load(tmp_path / name)).chat(**options) for each in (engine, "transformers")
        )
        assert len({each.ask("Why?").token_ids for each in (chat, *resumed)}) == 1


@each_engine
def test_more_turns_than_one_pass_holds_get_the_answers_that_they_get_alone(saved, engine):
    session, options = saved.session(engine, saved.build()), {"max_new_tokens": 2, "focus": False}
    alone = [session.ask(question, **options).token_ids for question in QUESTIONS]
    turns = turns_of(session, QUESTIONS * 22, Sampling(session.engine.stop_ids, 2), **options)
    assert list(map(tuple, answers_of(session.engine.batch(), turns))) == alone * 22


@each_engine
def test_threads_may_share_a_session(saved, engine):
    session = saved.session(engine, saved.build())
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(functools.partial(session.ask, max_new_tokens=4), QUESTIONS))
    assert answers == [session.ask(question, max_new_tokens=4) for question in QUESTIONS]


@pytest.mark.slow
@each_array_engine
def test_the_server_answers_and_keeps_earlier_turns(saved, engine, tmp_path):
    pytest.importorskip("fastapi")
    import httpx

    saved.build(name="ferry").save(tmp_path / "ferry.safetensors")
    options = ["--port", "0", "--engine", engine, "-m", saved.name(engine)]
    command = [sys.executable, "-m", "kvpack", "serve", tmp_path, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving" in line).split()[-1]
            messages, cached = [], []
            for question in (*QUESTIONS[:2], QUESTIONS[0]):
                messages.append({"role": "user", "content": question})
                body = {"model": "ferry", "messages": messages, "max_tokens": 4, "temperature": 0}
                reply = httpx.post(f"{url}/chat/completions", json=body, trust_env=False, timeout=60).json()
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
                cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        finally:
            server.terminate()
    expected = saved.session(engine, kvpack.load(tmp_path / "ferry.safetensors")).ask(QUESTIONS[0], max_new_tokens=4)
    # The last exchange is read again, since only the latest question has the instruction.
    assert messages[1]["content"] == expected.text and cached[2] > cached[0] + len(QUESTIONS[0])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ARRAY_ENGINES[:2])  # mlx-lm itself imports torch, where that is installed.
def test_asking_and_chatting_import_no_torch(saved, engine, tmp_path):
    saved.build().save(tmp_path / "a.safetensors")
    script = (
        "import sys; from kvpack.cli.verbs import app\n"
        "for verb in (['ask', sys.argv[1], 'Captain?'], ['chat', sys.argv[1]]):\n"
        "    app([*verb, '--max-new-tokens', '2', *sys.argv[2:]], standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path, "--engine", engine, "-m", saved.name(engine)]
    assert subprocess.run(command, input="Captain?\n", capture_output=True, text=True, check=True).stdout.endswith(
        "False\n"
    )


@each_array_engine
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "other weights"),
        ({"num_hidden_layers": 3}, "other layers"),
        ({"rope_theta": 2e4}, "other position"),
    ],
)
def test_another_model_is_refused(saved, saved_as, engine, changes, message):
    with pytest.raises(kvpack.ModelMismatchError, match=message):
        saved_as(**changes).session(engine, saved.build())


@pytest.mark.parametrize("engine", OTHER_LIBRARIES)
def test_quantised_weights_pass_and_stay_close(saved, engine, tmp_path):
    if engine == "mlx":
        import mlx_lm

        mlx_lm.convert(str(saved.folder), str(name := tmp_path / "q8"), quantize=True, q_bits=8, q_group_size=32)
    else:
        import llama_cpp

        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
        llama_cpp.llama_model_quantize(bytes(saved.gguf), bytes(name := tmp_path / "q8.gguf"), options)
    pack = saved.build(bits=16)
    own, exact = logits_of(kvpack.Session(pack, name, engine=engine)), logits_of(saved.session(engine, pack))
    assert 0 < np.linalg.norm(own - exact) < 0.1 * np.linalg.norm(exact)


@each_array_engine
def test_what_an_array_engine_cannot_do_is_refused_with_the_remedy(saved, engine, tokenizer, tmp_path):
    pack = saved.build()
    with pytest.raises(kvpack.OptionError, match="Leave out"):
        kvpack.Session(pack, saved.name(engine), engine=engine, dtype="float32")
    with pytest.raises(kvpack.ModelError, match="Use transformers"):
        saved.session(engine, kvpack.build(tiny_model("gemma2"), tokenizer, TEXT, effort="fast"))
    broken = shutil.copytree(saved.folder.parent, tmp_path / "broken")
    for path in (broken / "model.gguf", broken / "model/model.safetensors"):
        path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(kvpack.ModelError, match=r"[Cc]annot load|not a whole GGUF"):
        kvpack.Session(pack, broken / ("model.gguf" if engine == "llama.cpp" else "model"), engine=engine)


def test_llama_cpp_takes_only_a_gguf_and_mlx_none(saved):
    for model, engine in ((saved.gguf, "mlx"), (saved.folder, "llama.cpp"), (None, "ollama")):
        with pytest.raises(kvpack.KvpackError, match=r"llama\.cpp|extra"):
            kvpack.Session(saved.build(), model, engine=engine)


def test_llama_cpp_is_refused_if_what_kvpack_writes_to_its_graph_is_lost(saved, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setattr("kvpack.engines.llama_cpp._Tensor.write", lambda *_: None)
    with pytest.raises(kvpack.ModelError, match="cannot follow"):
        saved.session("llama.cpp", saved.build())
