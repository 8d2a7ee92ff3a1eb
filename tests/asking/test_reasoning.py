"""The model is made to write given tokens, so that these tests see only what becomes of them."""

import pytest

import kvpack
from tests.tiny import CHATML, TEXT, tiny_model, tiny_tokenizer

MARKS = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel|>", "<|message|>", "<|stop|>"]
HARMONY = "<|channel|>analysis<|message|>So: Idra.<|stop|><|start|>assistant<|channel|>final<|message|>It is Idra."


def script(monkeypatch, tokenizer, written):
    ids = [*tokenizer.encode(written), tokenizer.eos_token_id]
    monkeypatch.setattr(
        "kvpack.engines.transformers.decoding.choose_tokens",
        lambda logits, _: [ids.append(ids.pop(0)) or ids[-1]] * len(logits),
    )


@pytest.mark.parametrize("kind", ["special", "added", "text"])
@pytest.mark.parametrize(
    ("opening", "written"),
    [
        ("", "<think>\nSo: Idra.\n</think>\n\nIt is Idra."),
        ("<think>\n", "So: Idra.\n</think>\n\nIt is Idra."),
        ("", "[THINK]So: Idra.[/THINK]It is Idra."),
        ("", HARMONY),
    ],
)
def test_reasoning_is_kept_apart(monkeypatch, kind, opening, written):
    tokenizer, model = (
        tiny_tokenizer(CHATML.replace("assistant\n", f"assistant\n{opening}")),
        tiny_model(vocab_size=270),
    )
    if kind != "text" or written == HARMONY:
        tokenizer.add_tokens(MARKS, special_tokens=kind == "special" or written == HARMONY)
    session = kvpack.Session(kvpack.build(model, tokenizer, TEXT, ratio=1), model, tokenizer)
    script(monkeypatch, tokenizer, written)
    stream = session.stream("Who?", stop=":")
    assert ["".join(each) for each in zip(*stream.pieces(), strict=True)] == ["It is Idra.", "So: Idra."]
    assert (stream.answer.text, stream.answer.reasoning) == ("It is Idra.", "So: Idra.")
    assert "".join(session.stream("Who?")) == "It is Idra."
    assert "So: Idra." in session.ask("Who?", split_reasoning=False).text


@pytest.mark.parametrize("written", ["<thin air", "<", "  Use <think> tags.", "a</think>b"])
def test_other_text_stays_as_it_is(monkeypatch, model, tokenizer, pack, written):
    script(monkeypatch, tokenizer, written)
    assert "".join(pack.stream(model, tokenizer, "Who?")) == written


def test_the_command_line_shows_reasoning_apart_and_stops_a_loop(run, monkeypatch, tokenizer):
    run("build", "doc.txt", "--ratio", 1)
    script(monkeypatch, tokenizer, "<think>Hm.</think>Idra.")
    asked = run("ask", "doc.txt.safetensors", "Who?")
    assert asked.out == "Idra.\n" and "Reasoning: Hm." in asked.err
    script(monkeypatch, tokenizer, "The ferry is a ferry. " * 9)
    asked = run("ask", "doc.txt.safetensors", "Who?")
    assert asked.out.count("The ferry") == 3 and "kept repeating" in asked.err
    script(monkeypatch, tokenizer, "The ferry is a ferry. " * 9)
    assert run("ask", "doc.txt.safetensors", "Who?", "--no-stop-loops").out.count("The ferry") == 9
