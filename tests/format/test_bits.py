import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.ask.parts import CachedSlots, context_of
from kvpack.engines.transformers.placement import ModelPlacer
from kvpack.format.slots import (
    Grid,
    SlotArrays,
    coded_bytes,
    decode_keys,
    decode_stream,
    decode_values,
    encode_keys,
    encode_stream,
    encode_values,
)
from kvpack.matching.rounding import feedback_of, round_with_feedback
from tests.tiny import TEXT, next_logits, slots_of, tiny_model


@pytest.mark.parametrize("num_slots", [0, 1, 50])
def test_8_bits_err_by_half_a_step_even_beside_a_huge_channel(num_slots):
    keys, values = np.random.default_rng(0).standard_normal((2, num_slots, 8), np.float32)
    keys[:, 3] += 300
    values[:1] = 0
    slots = SlotArrays(keys, values, np.zeros(num_slots), np.arange(num_slots), np.array([0, 0, num_slots]))
    encoded = encode_keys(slots)
    steps = encoded.steps[1].astype(np.float32)
    assert (abs(decode_keys(encoded, slots.heads) - keys) <= steps / 2 + 1e-4).all() and steps.max() < 10 / 255
    error = abs(decode_values(*encode_values(values)) - values)
    assert (error <= abs(values).max(axis=1, keepdims=True) * (1 / 255 + 2**-8)).all()


def test_at_format_1s_4_bits_the_first_of_two_numbers_takes_the_low_half_of_a_byte():
    assert decode_values(np.array([[0xF0, 0x18]], np.uint8), np.ones(1), 4).tolist() == [[-7.5, 7.5, 0.5, -6.5]]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.sampled_from([1, 3, 40, 2**20]), st.integers(0, 99))
def test_a_coded_stream_gives_its_numbers_back(counts, largest, seed):
    rng, offsets, total = np.random.default_rng(seed), np.cumsum([0, *counts]), sum(counts)
    grid = Grid(*rng.integers(-9, 9, (2, len(counts), 6), np.int32), rng.integers(-8, 8, (total, 2), np.int32))
    codes, bias = rng.integers(-largest, largest, (total, 6), np.int32), rng.integers(-99, 99, total) / 32
    origins = np.concatenate([np.sort(rng.choice(70_000, count, replace=False)) for count in counts])
    slots = decode_stream(encode_stream(grid, codes, bias, origins, offsets), offsets, 3)
    steps = 2 ** (grid.steps[slots.heads] / 4)
    expected = codes * steps * 2 ** (grid.scales.repeat(3, axis=1) / 4) + grid.means[slots.heads] * steps / 2
    np.testing.assert_allclose(np.hstack([slots.keys, slots.values]), expected, rtol=1e-5, atol=1e-4)
    assert slots.bias.tolist() == bias.tolist() and slots.origins.tolist() == origins.tolist()


def test_a_small_stream_cannot_claim_many_numbers():
    offsets, zeros = np.array([0, 50_000]), np.zeros((50_000, 8), np.int32)
    stream = encode_stream(Grid(zeros[:1], zeros[:1], zeros[:, :2]), zeros, zeros[:, 0], zeros[:, 0], offsets)
    assert not decode_stream(stream, offsets, 4).keys.any()
    with pytest.raises(ValueError, match="too short"):
        decode_stream(stream[:-1], offsets, 4)


def test_feedback_moves_a_keys_error_to_where_the_queries_do_not_look():
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(500, 3, generator=generator) @ torch.randn(3, 16, generator=generator)
    metric, keys = queries.T @ queries / 500 + 0.05 * torch.eye(16), 3 * torch.randn(200, 16, generator=generator)
    codes = round_with_feedback(keys, torch.ones_like(keys), feedback_of(metric[None])[0], torch.zeros(200).long())
    assert (queries @ (codes - keys).T).square().mean() < (queries @ (keys.round() - keys).T).square().mean() / 2


@pytest.mark.parametrize(("bits", "loss"), [(8, 0.01), (4, 0.05), (3, 0.1), (2, 0.3)])
def test_fewer_bits_are_smaller_close_and_the_same_when_loaded(model, tokenizer, tmp_path, bits, loss):
    wide, small = (kvpack.build(model, tokenizer, TEXT, ratio=0.5, bits=each) for each in (16, bits))
    small.save(tmp_path / "pack")
    assert small.file_bytes < wide.file_bytes and small.fidelity > wide.fidelity - loss
    assert torch.equal(
        next_logits(kvpack.load(tmp_path / "pack"), model, tokenizer), next_logits(small, model, tokenizer)
    )


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"portable": True}), ("llama", {"keep_recent": 9}), ("gemma2", {})]
)
def test_coding_fits_its_bytes_with_slots_that_no_probe_was_fitted_to(family, options, tokenizer):
    model = tiny_model(family)
    plain, small = (kvpack.build(model, tokenizer, TEXT, ratio=0.5, bits=each, **options) for each in (16, 4))
    small.verify()
    own, wide = slots_of(small), slots_of(plain)
    most = coded_bytes(len(own), len(own.counts), own.keys.shape[1], 4)
    assert 0.9 * most < len(small._contents.parts[0]().stream) <= most
    assert torch.equal(own.origins, wide.origins) and (own.keys - wide.keys).norm() < 0.4 * wide.keys.norm()


def test_8_bits_are_the_default_but_where_all_is_kept(pack, model, tokenizer):
    assert (pack.header.settings.bits, kvpack.build(model, tokenizer, TEXT, ratio=1).header.settings.bits) == (8, 16)


def test_a_long_system_prompt_costs_only_its_tokens(pack, model, tokenizer):
    longer = kvpack.build(model, tokenizer, TEXT, name="ferry.txt", system="Answer briefly. " * 5)
    assert longer.header.prefix.tokens > 20 and longer.file_bytes < pack.file_bytes + 300


def test_slots_stay_in_8_bits_in_memory(pack, model, tokenizer):
    wide = kvpack.build(model, tokenizer, TEXT, bits=16)
    assert {pages.keys.dtype for pages in context_of(pack.parts[0], model).runs[0].layers} == {torch.uint8}
    assert 2 * CachedSlots(pack.parts[0]).bytes_in(ModelPlacer(model)) < CachedSlots(wide.parts[0]).bytes_in(
        ModelPlacer(model)
    )
