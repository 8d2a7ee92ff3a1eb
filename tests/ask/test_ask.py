import subprocess
import sys

import pytest

import kvpack
from tests.tiny import QUESTIONS


def test_ask_equals_generate(session, model, tokenizer):
    inputs = session.prepare(QUESTIONS[0])
    tokens = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :].tolist()
    answer = session.ask(QUESTIONS[0], max_new_tokens=20, focus=False)
    reason = "stop" if tokens[-1] == tokenizer.eos_token_id else "length"
    assert answer == kvpack.Answer(
        tokenizer.decode(tokens, skip_special_tokens=True), (kvpack.Source("ferry.txt", 0),), reason, tuple(tokens)
    )


@pytest.mark.parametrize("max_batch", [2, 64])
def test_a_batch_equals_its_questions_one_by_one_when_they_end_at_different_steps(
    pack, model, tokenizer, monkeypatch, max_batch
):
    monkeypatch.setattr("kvpack.ask.session.MAX_BATCH", max_batch)
    fourth = kvpack.Session(pack, model, tokenizer).ask(QUESTIONS[1], max_new_tokens=4).token_ids[-1]
    model.generation_config.eos_token_id = [2, fourth]
    session = kvpack.Session(pack, model, tokenizer)
    answers = session.ask_many(QUESTIONS, max_new_tokens=30)
    assert answers == [session.ask(question, max_new_tokens=30) for question in QUESTIONS]
    assert answers[1].finish_reason == "stop"
    assert len({len(answer.token_ids) for answer in answers}) > 1


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_answer_even_through_broken_characters(session, seed):
    options = {"max_new_tokens": 40, "temperature": 2.0, "seed": seed}
    stream = session.stream("Why?", **options)
    assert stream.answer is None
    pieces = list(stream)
    assert stream.answer == session.ask("Why?", **options)
    assert "".join(pieces) == stream.answer.text


def test_the_seed_decides_a_sampled_answer(session):
    first, second = (session.ask("Why?", max_new_tokens=9, temperature=1, seed=seed) for seed in (0, 1))
    assert first != second


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"question": " "},
        {"question": ["a", "b"]},
        {"question": "Why?", "parts": [1]},
        {"question": "Why?", "temperature": -1},
        {"question": "Why?", "max_new_tokens": 0},
        {"question": "Why?", "messages": [{"role": "tool", "content": "Be brief."}]},
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]},
    ],
)
def test_bad_arguments(session, arguments):
    with pytest.raises(kvpack.OptionError):
        session.ask(**arguments)


def test_importing_kvpack_changes_nothing_in_torch_or_transformers():
    script = """
import torch, transformers
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, GenerationMixin, PreTrainedModel

def state():
    return (
        list(AttentionInterface()), list(AttentionMaskInterface()), transformers.logging.get_verbosity(),
        [dict(vars(cls)) for cls in (DynamicCache, GenerationMixin, PreTrainedModel)],
        torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_rng_state().tolist(),
    )

before = state()
from kvpack import *
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
