import dataclasses
import functools

import pytest
import torch

import kvpack
from kvpack.engines.context import join as join_parts
from kvpack.engines.transformers.hooks import inputs_for
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.placement import rotations_for
from kvpack.engines.transformers.prefill import prefill
from tests.engines.test_families import VARIANTS, longrope_model, make
from tests.tiny import FAMILIES, tiny_model

pytestmark = pytest.mark.usefixtures("kernels")

TURNS = [[40, 41, 42, 43], [50, 51]]


def join(model, parts, weights, like=None):
    return join_parts(parts, weights, functools.partial(rotations_for, model), like)


def context_of(model, tokenizer, length):
    ids = torch.randint(4, 260, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    return dataclasses.replace(prefill(model, ids).context(), frequencies=identify(model, tokenizer).frequencies)


@torch.no_grad()
def logits(model, context, turns):
    return model(**inputs_for(model, context, turns)).logits[:, -1]


def each_behind_the_longest(model, contexts):
    return [join(model, [context], [1], like=contexts[-1]) for context in contexts]


def assert_each_question_reads_its_own_part(model, contexts):
    expected = torch.cat([logits(model, context, [turn]) for context, turn in zip(contexts, TURNS, strict=True)])
    nearly_alone = [join(model, contexts, weights) for weights in ([1, 1e-60], [1e-60, 1])]
    for joined in (nearly_alone, each_behind_the_longest(model, contexts)):
        torch.testing.assert_close(logits(model, joined, TURNS), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", [name for name in (*FAMILIES, *VARIANTS) if name != "gpt2"])
def test_a_shorter_part_is_seen_just_as_it_would_be_alone(tokenizer, family):
    model = make(family)
    assert_each_question_reads_its_own_part(model, [context_of(model, tokenizer, length) for length in (15, 90)])


def test_parts_past_longropes_switch(tokenizer):
    model = longrope_model()
    assert_each_question_reads_its_own_part(model, [context_of(model, tokenizer, length) for length in (610, 700)])


def test_learned_positions_are_left_as_they_are(tokenizer):
    model = tiny_model("gpt2")
    short, long = (context_of(model, tokenizer, length) for length in (15, 90))
    joined = join(model, [short], [1], like=long)
    expected = logits(model, dataclasses.replace(short, num_tokens=90), TURNS)
    torch.testing.assert_close(logits(model, joined, TURNS), expected, atol=1e-4, rtol=0)


def test_beams_keep_to_their_questions_part(model, tokenizer):
    contexts = [context_of(model, tokenizer, length) for length in (15, 90)]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": 3}
    both = model.generate(**inputs_for(model, each_behind_the_longest(model, contexts), TURNS), **options)
    for row, context in enumerate(contexts):
        alone = model.generate(**inputs_for(model, context, [TURNS[row]]), **options)
        assert both[row, -5:].tolist() == alone[0, -5:].tolist()


def test_an_unknown_rotation_is_refused(model, tokenizer):
    contexts = [context_of(model, tokenizer, length) for length in (15, 90)]
    model.model.rotary_emb.register_forward_hook(lambda *call: (call[-1][0], -call[-1][1]))
    with pytest.raises(kvpack.ModelError, match="--top-k 1"):
        join(model, contexts, [1, 1])


def test_joining_copies_of_a_part_changes_nothing(model, tokenizer):
    part = context_of(model, tokenizer, 90)
    joined = join(model, [part] * 3, [2, 3, 5])
    torch.testing.assert_close(logits(model, joined, TURNS), logits(model, part, TURNS), atol=1e-4, rtol=0)
