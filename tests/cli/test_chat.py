import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvpack

PACK = "doc.txt.safetensors"


@pytest.fixture
def chat(run, monkeypatch):
    run("build", "doc.txt")

    def chat(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return run("chat", *arguments, "--max-new-tokens", 8)

    return chat


def test_chat_compacts_saves_and_resumes(chat, run):
    first = chat("Who sails?\n\nWhen?\nFrom where?\n", PACK, "--save", "talk", "--max-live-tokens", 60)
    assert first.status == 0 and "Compacting" in first.err
    Path(PACK).unlink()
    second = chat("Why?\n", "talk", "--save", "talk")
    assert second.status == 0 and "after 3 exchanges" in second.err
    saved = json.loads(run("inspect", "talk", "--json").out)["conversation"]
    assert [each["content"] for each in saved["messages"][::2]] == ["Who sails?", "When?", "From where?", "Why?"]
    assert "a conversation of 4 exchanges" in run("inspect", "talk", "--heads", "--text").out
    for verb in (("ask", "talk", "Why?"), ("build", "talk"), ("eval", "talk"), ("append", "talk", "doc.txt")):
        assert "kvpack chat talk" in run(*verb).err


def test_saving_never_replaces_a_document_or_another_conversation(chat):
    chat("Why?\n", PACK, "--save", "talk")
    for name in (PACK, "talk", "doc.txt"):
        before, result = Path(name).read_bytes(), chat("How?\n", PACK, "--save", name)
        assert (result.status, Path(name).read_bytes()) == (1, before) and "--force" in result.err


def test_the_last_position_is_reported_and_what_came_before_is_saved(chat):
    result = chat("Why?\n" + "And then? " * 90, PACK, "--save", "talk")
    assert result.status == 1 and "last position" in result.err
    assert len(kvpack.read_header("talk").conversation.messages) == 2


def test_chat_shows_reasoning_and_a_loop_as_ask_does(chat, monkeypatch):
    answer = kvpack.Answer("So so so", (), "loop", (1, 2, 3), reasoning="Hm.")
    stream = SimpleNamespace(pieces=lambda: [("", "Hm."), ("So so so", "")], answer=answer)
    monkeypatch.setattr(kvpack.Chat, "stream", lambda *_: stream)
    result = chat("Why?\n", PACK)
    assert result.out == "So so so\n" and "Reasoning: Hm.\n" in result.err and "kept repeating" in result.err


def test_append(run):
    run("build", "doc.txt")
    Path("more.md").write_text("# Dogs\n\nThey ride below.")
    assert "Added to" in run("append", PACK, "more.md").out
    assert run("extract", PACK).out.rstrip().endswith("cancelled.\n\n# Dogs\n\nThey ride below.")
    assert "not a pack" in run("append", "more.md", PACK).err


def test_a_build_loses_no_appended_text_and_no_conversation(chat, run):
    chat("Why?\n", PACK, "--save", "talk")
    Path("more.rst").write_text("Dogs ride below.")
    run("append", PACK, "more.rst")
    assert run("build", PACK, "--ratio", "0.5").status == 0
    for arguments in (["doc.txt"], [".", "--include", "doc.txt"], ["doc.txt", "-o", "talk"]):
        result = run("build", *arguments, "--force")
        assert ("keeps the text" if "--include" in arguments else "--discard") in result.err
    Path("doc.txt").write_text(run("extract", PACK).out + " Cats too.")
    assert run("build", "doc.txt").status == 0
