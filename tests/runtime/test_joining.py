import dataclasses

import pytest
import torch

import kvpack
from kvpack.matching.attention import Partial, blend
from kvpack.runtime.identity import identify
from kvpack.runtime.inputs import inputs_for
from kvpack.runtime.joining import join
from kvpack.runtime.prefill import prefill
from tests.runtime.test_families import VARIANTS, longrope_model, make
from tests.tiny import FAMILIES, tiny_model

TURNS = [[40, 41, 42, 43], [50, 51]]


def context_of(model, tokenizer, length):
    ids = torch.randint(4, 260, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    return dataclasses.replace(prefill(model, ids).context(), frequencies=identify(model, tokenizer).frequencies)


@torch.no_grad()
def logits(model, context, turns):
    return model(**inputs_for(model, context, turns)).logits[:, -1]


def assert_each_question_reads_its_own_part(model, contexts):
    expected = torch.cat([logits(model, context, [turn]) for context, turn in zip(contexts, TURNS, strict=True)])
    torch.testing.assert_close(logits(model, join(model, contexts, torch.eye(2)), TURNS), expected, atol=2e-3, rtol=0)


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
    joined = join(model, [short, long], torch.tensor([[1.0], [0.0]]))
    expected = logits(model, dataclasses.replace(short, num_tokens=90), TURNS)
    torch.testing.assert_close(logits(model, joined, TURNS), expected, atol=1e-4, rtol=0)


def test_beams_keep_to_their_questions_part(model, tokenizer):
    contexts = [context_of(model, tokenizer, length) for length in (15, 90)]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": 3}
    both = model.generate(**inputs_for(model, join(model, contexts, torch.eye(2)), TURNS), **options)
    for row, context in enumerate(contexts):
        assert (
            both[row, -5:].tolist()
            == model.generate(**inputs_for(model, context, [TURNS[row]]), **options)[0, -5:].tolist()
        )


def test_an_unknown_rotation_is_refused(model, tokenizer):
    contexts = [context_of(model, tokenizer, length) for length in (15, 90)]
    model.model.rotary_emb.register_forward_hook(lambda *call: (call[-1][0], -call[-1][1]))
    with pytest.raises(kvpack.ModelError, match="--top-k 1"):
        join(model, contexts, torch.eye(2))


def test_blending_copies_of_a_part_changes_nothing():
    output, lse = torch.randn(5, 8), torch.randn(5)
    copies = Partial(output.expand(3, -1, -1), lse.expand(3, -1))
    torch.testing.assert_close(blend(copies, torch.tensor([[0.2], [0.3], [0.5]]).log(), 4.0), Partial(output, lse))
