import dataclasses
import gc
import math
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvpack
from kvpack.engines.decoding import CHUNK_TOKENS, Batch, Sampling, Turn, choose_tokens, constrained
from kvpack.engines.transformers.engine import TransformersRunner
from kvpack.engines.transformers.prefill import prefill
from tests.tiny import QUESTIONS, tiny_model


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
@torch.no_grad()
def test_turns_that_come_and_go_behind_different_documents_get_the_stock_logits(family, kernels):
    model, stock, generator = tiny_model(family), tiny_model(family), torch.Generator().manual_seed(0)

    def tokens(count):
        return torch.randint(4, 260, (count,), generator=generator).tolist()

    documents = [tokens(count) for count in (50, 7, 120)]
    contexts = [prefill(model, document).context() for document in documents]
    # The step at which each joins, its document, and the lengths of its question and answer.
    plan = [(0, 0, 40, 3), (0, 1, 3, 12), (2, 2, 2 * CHUNK_TOKENS + 9, 5), (2, 0, 9, 7), (5, 1, 60, 2), (6, 2, 1, 6)]
    turns = [Turn(contexts[which], tokens(asked), Sampling((), length)) for _, which, asked, length in plan]
    batch, seen = Batch(TransformersRunner(model)), {turn: [] for turn in turns}
    for step in range(14):
        for turn in (turn for turn, entry in zip(turns, plan, strict=True) if entry[0] == step):
            batch.add(turn)
        for turn, logits in batch.step():
            seen[turn].append(logits)
    for turn, (_, which, _, length) in zip(turns, plan, strict=True):
        expected = stock(torch.tensor([documents[which] + turn.token_ids + turn.answer[:-1]])).logits[0, -length:]
        torch.testing.assert_close(torch.stack(seen[turn]), expected, atol=2e-4, rtol=0)


def test_a_turn_that_left_holds_no_memory_and_one_that_overflows_fails_alone(model):
    contexts = [prefill(model, [5, 6, token]).context() for token in (7, 8)]
    contexts[0].runs[0].layers[0].values.fill_(torch.nan)
    turns = [Turn(context, [9], Sampling((), 9)) for context in contexts]
    batch, layer = Batch(TransformersRunner(model)), weakref.ref(contexts[0].runs[0].layers[0])
    for turn in turns:
        batch.add(turn)
    batch.step()
    assert isinstance(turns[0].failure, kvpack.ModelError) and turns[1].failure is None
    del contexts[0], turns[0]
    gc.collect()
    assert layer() is None and len(batch.step()) == 1


LIBRARIES = {
    "torch": (torch.tensor, lambda: torch.Generator().manual_seed(0)),
    "numpy": (lambda rows: np.array(rows, np.float32), lambda: np.random.default_rng(0)),
}
each_library = pytest.mark.parametrize(("array", "generator"), LIBRARIES.values(), ids=LIBRARIES)
CHANCES = [0.1, 0.5, 0.15, 0.25]


@each_library
def test_top_p_keeps_the_fewest_tokens_that_reach_it(array, generator):
    logits, sampling = array([np.log(CHANCES).tolist()] * 200), Sampling((), 1, 1.0, generator=generator())
    for top_p, expected in [(0, {1}), (0.49, {1}), (0.6, {1, 3}), (0.8, {1, 2, 3}), (1, {0, 1, 2, 3})]:
        assert set(choose_tokens(logits, [dataclasses.replace(sampling, top_p=top_p)] * 200)) == expected


@each_library
def test_tokens_are_drawn_by_their_chances_at_the_temperature(array, generator):
    tokens = choose_tokens(
        array([np.log(CHANCES).tolist()] * 4000), [Sampling((), 1, 0.5, generator=generator())] * 4000
    )
    np.testing.assert_allclose(np.bincount(tokens) / 4000, np.square(CHANCES) / np.square(CHANCES).sum(), atol=0.025)


@each_library
@pytest.mark.filterwarnings("error")
def test_only_a_row_that_is_not_finite_gets_no_token(array, generator):
    logits = array([[0, math.nan], [math.inf, 0], [-math.inf, -math.inf], [-math.inf, 0]])
    for temperature in (0, 1):
        assert choose_tokens(logits, [Sampling((), 1, temperature, 0.9, generator())] * 4) == [-1, -1, -1, 1]


@each_library
def test_penalties_and_a_lean_add_up_on_a_copy_of_the_logits(array, generator):
    sampling = Sampling((), 9, frequency_penalty=0.5, presence_penalty=1, lean=lambda answer: {0: 4, 2: 3})
    turns = [SimpleNamespace(sampling=each, answer=[0, 1, 0]) for each in (Sampling((), 9), sampling)]
    logits = array([[0.0] * 4] * 2)
    assert constrained(logits, turns).tolist() == [[0, 0, 0, 0], [2, -1.5, 3, 0]] and not logits.any()


def test_a_seeded_answer_is_the_same_in_a_batch(pack, model, tokenizer):
    options = {"temperature": 1, "seed": 3, "max_new_tokens": 8}
    alone = [kvpack.Session(pack, model, tokenizer).ask(question, **options) for question in QUESTIONS]
    assert kvpack.Session(pack, model, tokenizer).ask_many(QUESTIONS, **options) == alone


def test_a_stop_text_ends_the_answer_and_is_never_shown(pack, model, tokenizer):
    whole = kvpack.Session(pack, model, tokenizer).ask("Why?", max_new_tokens=30).text
    for start in range(0, len(whole) - 3, 3):
        stop = whole[start : start + 3]
        stream = kvpack.Session(pack, model, tokenizer).stream(
            "Why?", max_new_tokens=30, stop=[stop, whole[0] + "\0\0"]
        )
        assert "".join(stream) == stream.answer.text == whole[: whole.index(stop)]
        assert stream.answer.finish_reason == "stop"


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_long_answers_in_a_busy_batch_get_the_logits_that_they_get_alone(model, seed, kernels):
    """The buffers grow in every direction, and a turn that overflows leaves NaN in them."""
    rng = random.Random(seed)
    sound, broken = (prefill(model, [5, 6, token]).context() for token in (7, 8))
    broken.runs[0].layers[0].values.fill_(torch.nan)
    batch, seen = Batch(TransformersRunner(model)), {}
    for step in range(170):
        while step < 90 and rng.random() < 0.25:
            question = [rng.randrange(4, 260) for _ in range(rng.choice([1, 5, 50, 90]))]
            turn = Turn(rng.choice([sound, sound, broken]), question, Sampling((), rng.choice([2, 20, 80])))
            batch.add(turn)
        with torch.inference_mode(step % 2 == 0):
            for turn, logits in batch.step():
                seen.setdefault(turn, []).append(logits)
    for turn, logits in seen.items():
        assert turn.is_done and (turn.failure is None) == (turn.context is sound)
        if turn.failure is None:
            expected = model(torch.tensor([[5, 6, 7, *turn.token_ids, *turn.answer[:-1]]])).logits[0, -len(logits) :]
            torch.testing.assert_close(torch.stack(logits), expected, atol=2e-4, rtol=0)
