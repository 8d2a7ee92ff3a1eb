"""Real weights, downloaded on first use."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvpack
from tests.tiny import whole_prompt

pytestmark = pytest.mark.real

SAMPLES = Path(__file__).parents[1] / "samples"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTICE = (
    "The Orrin ferry leaves at 7:40 from pier two. Its captain is Idra Vell, who has sailed it for nineteen years. "
    "A return ticket costs 14 crowns, and bicycles travel free. In fog the crossing is cancelled, and a bus runs "
    "from the market square instead.\n\nThe café on the upper deck opens in May. Dogs must stay on the car deck. "
    "Lost property is kept for 45 days at the harbour office, behind the blue door."
)


def test_the_sample_script():
    done = subprocess.run([sys.executable, SAMPLES / "ask_from_python.py"], capture_output=True, text=True, check=True)
    summary, answer, *later = done.stdout.splitlines()
    assert float(summary.rpartition(" ")[2].rstrip("%")) > 97
    assert "27 days" in answer and "27 days" in next(line for line in later if line.startswith("- "))


@pytest.mark.parametrize("name", [SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"])
@torch.no_grad()
def test_an_exact_pack_answers_as_the_stock_model_does(name, tmp_path):
    model, tokenizer = kvpack.load_model(name, dtype="float32")
    kvpack.build(model, tokenizer, NOTICE, ratio=1, bits=32, effort="fast").save(tmp_path / "pack")
    pack = kvpack.load(tmp_path / "pack")
    question = "Who is the captain?"
    prompt = whole_prompt(pack, kvpack.Session(pack, model, tokenizer).prepare(question)).to(model.device)
    answer = kvpack.Session(pack, model, tokenizer).ask(question, max_new_tokens=16, focus=False)

    stock, _ = pack.load_model(dtype="float32")
    assert list(answer.token_ids) == stock.generate(prompt, max_new_tokens=16)[0, prompt.shape[1] :].tolist()
    assert "Idra Vell" in answer.text
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": f"{NOTICE}\n\n{question}"}]
        assert prompt[0].tolist() == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_the_base_model_is_refused_for_the_instruct_one_and_a_cast_one_is_not():
    model, tokenizer = kvpack.load_model(SMALL, dtype="float32")
    pack = kvpack.build(model, tokenizer, NOTICE, ratio=1, effort="fast")
    with pytest.raises(kvpack.ModelMismatchError, match=r"135M-Instruct \(\w+\), and HuggingFaceTB/SmolLM2-135M \("):
        kvpack.Session(pack, *kvpack.load_model("HuggingFaceTB/SmolLM2-135M")).prepare("Who?")
    answer = kvpack.Session(pack, model.bfloat16(), tokenizer).ask(
        "Who is the captain?", max_new_tokens=16, focus=False
    )
    assert "Idra Vell" in answer.text


def test_a_question_in_other_words_gets_a_short_right_answer_and_an_open_one_is_marked(tmp_path):
    model, tokenizer = kvpack.load_model(SMALL, dtype="float32")
    kvpack.build(model, tokenizer, NOTICE, name="ferry.txt", ratio=1).save(tmp_path / "ferry.safetensors")
    session = kvpack.Session(kvpack.Library(tmp_path), model, tokenizer)
    questions = ["how long do you hold on to lost stuff", "Who built the Orrin ferry?"]
    kept, built = session.ask_many(questions, retriever="hybrid")
    assert "45 days" in kept.text and kept.finish_reason == "stop" and len(kept.token_ids) < 40
    assert "45 days" in kept.citations[0].quote and not kept.unsupported and built.is_open
