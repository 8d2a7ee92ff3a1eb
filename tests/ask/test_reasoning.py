"""The model is made to write given tokens, so that these tests see only what becomes of them."""

import pytest

import kvpack
from kvpack.compact import probing
from tests.tiny import CHATML, TEXT, tiny_model, tiny_tokenizer

MARKS = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel|>", "<|message|>", "<|stop|>"]
HARMONY = "<|channel|>analysis<|message|>So: Idra.<|stop|><|start|>assistant<|channel|>final<|message|>It is Idra."


def script(monkeypatch, tokenizer, written):
    ids = [*tokenizer.encode(written), tokenizer.eos_token_id]
    monkeypatch.setattr(
        "kvpack.engines.decoding.choose_tokens",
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
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, template_args={"enable_thinking": True})
    session = kvpack.Session(pack, model, tokenizer)
    script(monkeypatch, tokenizer, written)
    stream = session.stream("Who?", stop=":")
    assert ["".join(each) for each in zip(*stream.pieces(), strict=True)] == ["It is Idra.", "So: Idra."]
    assert (stream.answer.text, stream.answer.reasoning) == ("It is Idra.", "So: Idra.")
    assert "".join(session.stream("Who?")) == "It is Idra."
    assert "So: Idra." in session.ask("Who?", split_reasoning=False).text


# How a template that ignores enable_thinking ends a prompt, and what then leads to the answer.
ALWAYS_THINKING = {
    "DeepSeek R1": ("assistant\n<think>\n", "\n</think>\n\n"),
    "DeepSeek R1-0528": ("<｜Assistant｜>", "<think>\n\n</think>\n\n"),
    "brackets": ("assistant\n[THINK]", "[/THINK]"),
    "gpt-oss": ("assistant", "<|channel|>final<|message|>"),
}


def always_thinking(ending):
    tokenizer = tiny_tokenizer(
        CHATML.replace("assistant\n", ending).replace("content", "content.split('</think>')[-1]")
    )
    tokenizer.add_tokens(MARKS, special_tokens=True)
    return tiny_model(vocab_size=270), tokenizer


@pytest.mark.parametrize(("ending", "skip"), ALWAYS_THINKING.values(), ids=ALWAYS_THINKING)
@pytest.mark.parametrize(
    "arguments", [{}, {"enable_thinking": True}, {"thinking": True}, {"reasoning_effort": "high"}], ids=str
)
def test_probes_stand_in_the_answer_and_so_do_questions_unless_thinking_is_on(monkeypatch, ending, skip, arguments):
    model, tokenizer = always_thinking(ending)
    made, make_probes = [], probing.make_probes
    monkeypatch.setattr(probing, "make_probes", lambda *a, **k: made.append(make_probes(*a, **k)) or made[-1])
    pack = kvpack.build(model, tokenizer, TEXT, ratio=0.5, effort="fast", template_args=arguments)
    (probes,) = made
    assert all(ending + skip in tokenizer.decode(turn) for turn in probes.quoted)
    assert bool(probes.sampled) == bool(arguments)
    for turn in (*probes.sampled, kvpack.Session(pack, model, tokenizer).prepare("Who?")["input_ids"][0]):
        assert tokenizer.decode(turn).endswith(ending if arguments else ending + skip)


@pytest.mark.parametrize("ending", [ending for ending, _ in ALWAYS_THINKING.values()], ids=ALWAYS_THINKING)
def test_with_thinking_off_a_chat_writes_answers_at_once(monkeypatch, ending):
    model, tokenizer = always_thinking(ending)
    chat = kvpack.Session(kvpack.build(model, tokenizer, TEXT, ratio=1), model, tokenizer).chat()
    script(monkeypatch, tokenizer, "It is Idra.")
    for answer in (chat.ask("Who?"), chat.ask("Who else?")):
        assert (answer.text, answer.reasoning) == ("It is Idra.", "")


def test_a_thought_after_the_final_channel_stays_out_of_the_answer(monkeypatch):
    model, tokenizer = always_thinking("assistant")
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1)
    script(monkeypatch, tokenizer, "Idra.<|stop|><|start|>assistant<|channel|>analysis<|message|>Done.")
    answer = kvpack.Session(pack, model, tokenizer).ask("Who?")
    assert (answer.text, answer.reasoning) == ("Idra.", "Done.")


@pytest.mark.parametrize("written", ["<thin air", "<", "  Use <think> tags.", "a</think>b"])
def test_other_text_stays_as_it_is(monkeypatch, model, tokenizer, pack, written):
    script(monkeypatch, tokenizer, written)
    assert "".join(kvpack.Session(pack, model, tokenizer).stream("Who?")) == written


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
