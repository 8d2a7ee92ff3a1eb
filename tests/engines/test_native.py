"""What is particular to the native engine: its kernels, its drafts, what it keeps on disk, and when it is chosen."""

import platform
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import kvpack
from kvpack.engines import array_engine, rounding
from kvpack.native import compiling, program
from tests.engines.test_engines import OTHER, Saved, assert_alike, logits_of
from tests.tiny import QUESTIONS

OTHER_CPUS = ("-mno-avx512vnni", "-mno-avx512f", "-mno-avx")
ON_X86 = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("saved"))


@pytest.fixture
def restart():
    """Forgets the loaded kernels, as a new process would."""

    def restart():
        compiling.compiled.cache_clear()
        program._library.cache_clear()

    yield restart
    restart()


def test_a_cpu_takes_it_unless_the_user_wants_the_weights_as_they_are(saved):
    def engine(**options):
        return kvpack.Session(saved.build(), device="cpu", **options).engine.name

    assert engine() == engine(quantize=4) == engine(quantize=8) == "native"
    assert engine(dtype="float32") == engine(quantize="none") == engine(engine="transformers") == "transformers"


@pytest.mark.parametrize("options", [{}, {"focus": False}, {"temperature": 0.3, "seed": 1}, {"presence_penalty": 0.2}])
def test_drafts_save_passes_and_change_no_answer(saved, monkeypatch, options):
    session, passes, forward = saved.session("native", saved.build()), [], array_engine.Decoder.forward
    monkeypatch.setattr(array_engine.Decoder, "forward", lambda *own: passes.append(1) or forward(*own))

    def ask():
        passes.clear()
        return [session.ask(each, max_new_tokens=80, stop_loops=False, **options) for each in QUESTIONS], len(passes)

    drafted, fewer = ask()
    monkeypatch.setattr(array_engine, "DRAFTED_TOKENS", 0)
    plain, more = ask()
    assert drafted == plain and fewer < more


def test_logits_depend_neither_on_the_batch_nor_on_the_threads(saved, monkeypatch):
    session = saved.session("native", saved.build())
    alone = np.concatenate([logits_of(session, [question]) for question in QUESTIONS])
    with ThreadPoolExecutor(3) as pool:
        monkeypatch.setattr(program, "threads", lambda: (3, pool))
        np.testing.assert_array_equal(logits_of(session), alone)


@pytest.fixture(params=["", *(pytest.param(each, marks=ON_X86) for each in OTHER_CPUS)])
def cpu(request, monkeypatch, restart):
    """Kernels for this CPU, and for one without each set of instructions."""
    monkeypatch.setenv("KVPACK_CFLAGS", request.param)
    restart()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_is_that_of_the_rounded_weights(cpu, bits):
    rng, (rows, width), count = np.random.default_rng(0), (50, 96), 13
    weights, states = rng.normal(size=(rows, width)), rng.normal(size=(count, width)).astype(np.float32)
    blocks = program.Blocks.of(weights, bits)
    matrix = program.Matrix(weights.shape, bits, np.zeros(program.Matrix.num_bytes(weights.shape, bits), np.uint8))
    matrix.fill(0, blocks)
    rounded, output = (np.zeros((count, each), np.float32) for each in (program.rounded_floats(width), matrix.num_rows))
    row = program.Row([0] * count, 0, 0, np.zeros((count, 16), np.float32), [], array_engine.LiveCache(1, 16))
    rounding_states = program.Operation(program.Kind.ROUND, states, rounded, None, width)
    program.Program([rounding_states, matrix.times(rounded, output)]).run(program.Pass([row], 1))
    steps = blocks.scales.repeat(32, axis=1)
    kept = blocks.codes * steps + (0 if blocks.lows is None else blocks.lows.repeat(32, axis=1))
    assert (abs(kept - weights) <= 0.501 * steps).all()
    np.testing.assert_allclose(output[:, :rows], states @ kept.T, atol=0.05)


def test_coded_and_exact_slots_give_the_logits_of_transformers(saved, cpu):
    packs, questions = kvpack.compose([saved.build(bits=16), saved.build(OTHER, bits=16)]), ["Does Osk sail the ferry?"]
    assert_alike(saved, "native", packs, questions=questions)
    own, expected = (logits_of(saved.session(each, saved.build())) for each in ("native", "transformers"))
    np.testing.assert_allclose(own, expected, atol=0.2)


def test_kernels_are_compiled_once_and_loaded_only_from_a_private_folder(monkeypatch, restart, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (source := tmp_path / "one.c").write_text("int one(void) { return 1; }")
    assert compiling.compiled(source).one() == 1
    monkeypatch.setattr(compiling.subprocess, "run", Mock(side_effect=FileNotFoundError))
    restart()
    assert compiling.compiled(source).one() == 1
    (tmp_path / "kvpack/kernels").chmod(0o777)
    restart()
    assert compiling.compiled(source) is None


def test_without_a_compiler_transformers_answers_and_the_user_is_told(saved, monkeypatch, restart):
    pack, notes = saved.build(), []
    monkeypatch.setattr(compiling, "_compilers", lambda: [["false"]])
    restart()
    session = kvpack.Session(pack, device="cpu", progress=lambda note, *_: notes.append(note))
    assert session.engine.name == "transformers" and any("C compiler" in note for note in notes)
    with pytest.raises(kvpack.ModelError, match="Install a C compiler"):
        kvpack.Session(pack, engine="native")


def test_rounded_weights_are_kept_until_the_model_changes(saved, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(rounding, "SMALLEST_KEPT", 0)
    folder, fills, fill = shutil.copytree(saved.folder, tmp_path / "model"), [], rounding._fill
    monkeypatch.setattr(rounding, "_fill", lambda *own: fills.append(fill(*own)))

    def start():
        logits = logits_of(kvpack.Session(saved.build(), folder, engine="native"))
        for thread in threading.enumerate():
            if thread.name == "kvpack-keeping-weights":
                thread.join()
        return logits.tobytes(), len(fills)

    expected = start()[0]
    assert start() == (expected, 1)
    (kept,) = (tmp_path / "kvpack/weights").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert start() == start() == (expected, 2)
    for count in range(3, 7):
        shutil.copyfile(saved.folder / "model.safetensors", folder / "model.safetensors")
        assert start() == (expected, count)
    assert len(list(kept.parent.iterdir())) == rounding.KEPT_MODELS


def test_its_chats_compact_and_go_on_in_transformers(saved, tmp_path):
    pack, options = saved.build(bits=16), {"focus": False, "max_new_tokens": 4}
    chats = [saved.session(each, pack).chat(max_live_tokens=60, **options) for each in ("native", "transformers")]
    whole = saved.session("native", pack).chat(**options)
    for chat in (*chats, whole):
        chat.add("When does the ferry leave?", "At 7:40, from pier two.")
        chat.add("And who sails it?", "Idra Vell.")
    assert chats[0].num_slots == chats[1].num_slots < whole.num_slots
    chats[0].save(tmp_path / "chat")
    resumed = saved.session("transformers", kvpack.load(tmp_path / "chat")).chat(**options)
    assert chats[0].ask("Why?").token_ids == resumed.ask("Why?").token_ids


def test_its_session_still_prepares_inputs_for_transformers(saved):
    session = saved.session("native", saved.build(bits=16))
    logits = session.model(**session.prepare(QUESTIONS[0])).logits[0, -1].detach().float()
    np.testing.assert_allclose(logits, logits_of(session, focus=False)[0, 0], atol=0.2)  # It may be in bfloat16.


def test_the_user_is_told_where_coarser_weights_answer_than_those_of_the_build(saved):
    for bits in (8, 4):
        notes = []
        kvpack.Session(saved.build(), engine="native", quantize=bits, progress=lambda *said, to=notes: to.append(said))
        assert ("lose more than they state" in str(notes)) == (bits == 4)
