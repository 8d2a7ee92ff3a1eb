"""Misuse raises. It never answers wrongly."""

import pytest
import torch

import kvpack
from kvpack.engines.transformers.cache import CACHE_ARGUMENT
from tests.tiny import QUESTIONS, cache_of, tiny_model


@pytest.fixture
def inputs(pack, model, tokenizer):
    return kvpack.Session(pack, model, tokenizer).prepare(QUESTIONS[0])


@pytest.mark.parametrize(
    "question", ["Why?", QUESTIONS[0], "An unrelated and far longer question than the first? " * 2]
)
def test_a_used_cache_with_a_new_question(pack, model, tokenizer, inputs, question):
    model.generate(**inputs, max_new_tokens=3)
    again = {**kvpack.Session(pack, model, tokenizer).prepare(question), CACHE_ARGUMENT: cache_of(inputs)}
    with pytest.raises(kvpack.GenerationError, match="already been used"):
        model.generate(**again, max_new_tokens=3)
    with pytest.raises(kvpack.GenerationError, match="already read"):
        model(**again)


def test_attention_switched_behind_our_back(pack, model, tokenizer, inputs):
    model.set_attn_implementation("eager")
    with pytest.raises(kvpack.GenerationError, match="switched"):
        model(**inputs)
    assert model(**kvpack.Session(pack, model, tokenizer).prepare("Why?")).logits.isfinite().all()


def test_one_layer_with_other_attention(model, inputs):
    model.model.layers[1].self_attn.config = tiny_model().config
    with pytest.raises(kvpack.GenerationError, match="does not go through kvpack"):
        model(**inputs)


def test_a_layer_that_is_skipped(model, inputs):
    del model.model.layers[1]
    with pytest.raises(kvpack.GenerationError, match="every layer"):
        model(**inputs)


def test_a_detached_model(model, inputs):
    kvpack.detach(model)
    with pytest.raises(kvpack.GenerationError, match="detached"):
        model.generate(**inputs, max_new_tokens=3)


def test_a_cache_given_to_another_model(pack, tokenizer, inputs):
    other = tiny_model()
    with pytest.raises(kvpack.GenerationError, match="another model"):
        other(**inputs)
    kvpack.Session(pack, other, tokenizer).prepare("Why?")
    with pytest.raises(kvpack.GenerationError, match="another model"):
        other(**inputs)


def test_a_model_cast_after_prepare(model, inputs):
    with pytest.raises(kvpack.GenerationError, match="dtype"):
        model.bfloat16()(**inputs)


def test_a_cache_whose_forward_pass_failed(model, inputs):
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**inputs)
    hook.remove()
    with pytest.raises(kvpack.GenerationError, match="failed"):
        model(input_ids=torch.tensor([[9]]), **{CACHE_ARGUMENT: cache_of(inputs)})


def test_positions_of_the_callers_own(model, inputs):
    with pytest.raises(kvpack.GenerationError, match="position_ids"):
        model(**inputs, position_ids=torch.arange(inputs["input_ids"].shape[1])[None] + 200)


def test_generating_without_a_cache(model, inputs):
    with pytest.raises(kvpack.GenerationError, match="use_cache"):
        model.generate(**inputs, use_cache=False, max_new_tokens=3)


def test_the_last_position_can_be_used_and_the_next_cannot(pack, model, tokenizer):
    around = kvpack.Session(pack, model, tokenizer).prepare("?")["input_ids"].shape[1] - 1
    room = 1024 - len(pack.prefix_ids) - pack.parts[0].num_tokens - around
    assert model(**kvpack.Session(pack, model, tokenizer).prepare("?" * room)).logits.isfinite().all()
    with pytest.raises(kvpack.GenerationError, match="allows 1,024 positions"):
        model(**kvpack.Session(pack, model, tokenizer).prepare("?" * (room + 1)))
    with pytest.raises(kvpack.GenerationError, match="allows 1,024 positions"):
        model.generate(**kvpack.Session(pack, model, tokenizer).prepare("?" * room), min_new_tokens=2, max_new_tokens=2)
    answer = kvpack.Session(pack, model, tokenizer).ask("?" * (room - 2))
    assert (answer.finish_reason, len(answer.token_ids)) == ("length", 3)


def test_attention_that_kvpack_cannot_stand_beside(pack, model, tokenizer):
    model.config._attn_implementation = "paged|eager"
    with pytest.raises(kvpack.ModelError, match="attn_implementation='sdpa'"):
        kvpack.Session(pack, model, tokenizer).prepare("Why?")
