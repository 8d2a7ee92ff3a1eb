"""What is too long is refused before any work, and an option that would have no effect is refused too."""

import io
from pathlib import Path

import pytest

import kvpack

LONG = "Why? " * 40_001


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr("kvpack.engines.starting.load_transformers", lambda *_: pytest.fail("Loaded the model"))


@pytest.mark.parametrize(
    "call",
    [
        lambda session: session.ask(LONG),
        lambda session: session.ask_many(["Why?", LONG]),
        lambda session: session.stream("Why?", messages=[{"role": "system", "content": LONG}]),
        lambda session: session.prepare(LONG),
        lambda session: session.chat().ask(LONG),
        lambda session: session.search(LONG),
        lambda session: session.documents.declines(LONG),
        lambda session: session.ask(messages=[{"role": "user", "content": LONG[:200_000]}] * 11),
    ],
)
def test_a_long_question_is_refused_before_anything_is_searched(session, monkeypatch, call):
    monkeypatch.setattr("kvpack.ask.routing.Router.route", lambda *_: pytest.fail("Searched"))
    with pytest.raises(kvpack.OptionError, match=r"the limit is (200|2,000),000"):
        call(session)


@pytest.mark.parametrize(
    "command",
    [["ask", ".", LONG], ["search", ".", LONG], *([verb, ".", "--questions", "q.txt"] for verb in ("ask", "eval"))],
)
def test_a_long_question_is_refused_before_a_folder_is_indexed(run, pack_path, no_model, command):
    Path("q.txt").write_text(f"Why?\n{LONG}")
    result = run(*command)
    assert result.status == 2 and "the limit is 200,000" in result.err and not Path(".kvpack").exists()


def test_a_long_line_is_refused_in_a_chat(run, pack_path, model_folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(LONG))
    result = run("chat", pack_path, "-m", model_folder)
    assert result.status == 2 and "the limit is 200,000" in result.err


@pytest.mark.parametrize(
    "patterns", ["*a" * 501, ["a" * 600, "b" * 600], [f"*{number}" for number in range(17)], "[\u0100-\uffff]" * 33]
)
def test_costly_patterns_are_refused(pack, patterns):
    with pytest.raises(kvpack.OptionError, match="up to 16 patterns"):
        pack.search("ferry", where={"path": patterns})
    assert pack.search("ferry", where={"path": ["[e-g]erry.*", *map(str, range(15))]})


@pytest.mark.parametrize(
    "option", [{"dtype": "banana"}, {"adapter": "/nonexistent"}, {"device": "cpu"}, {"revision": "v2"}, {"quantize": 8}]
)
def test_a_loaded_model_takes_no_options_for_loading(pack, model, tokenizer, option):
    with pytest.raises(kvpack.OptionError, match=f"Leave out {min(option)}"):
        kvpack.Session(pack, model, tokenizer, **option)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("ask a.llama Why? --device cpu", "Leave out the rest"),
        ("ask a.llama Why? --dtype float32", "Leave out the rest"),
        ("ask a.llama Why? --quantize 8", "Leave out the rest"),
        ("ask ferry.safetensors Why? -m a.gguf --revision v2", "Leave out --revision"),
        ("ask ferry.safetensors Why? -m . --revision v2", "Leave out --revision"),
        ("verify ferry.safetensors --dtype banana", "with -m"),
        ("eval ferry.safetensors --encoding cp1252", "already built"),
        ("chat ferry.safetensors --force", "leave --force out"),
    ],
)
def test_an_option_without_effect_is_refused(run, pack_path, command, words):
    result = run(*command.split())
    assert result.status == 2 and words in result.err


def test_a_build_refuses_a_long_question_and_a_revision_of_a_folder(run, model, tokenizer, model_folder):
    with pytest.raises(kvpack.OptionError, match="the limit is"):
        kvpack.build(model, tokenizer, "Text.", questions=[LONG])
    result = run("build", "doc.txt", "-m", model_folder, "--revision", "v2")
    assert result.status == 2 and "Leave out --revision" in result.err
