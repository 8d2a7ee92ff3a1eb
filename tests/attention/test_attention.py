import math
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvpack.attention import attention, reference
from kvpack.attention.attention import attend, attend_in_tiles, merge
from kvpack.attention.paged import PagedAttention, Read, paginate
from kvpack.attention.slots import Slots, concatenate

pytestmark = pytest.mark.usefixtures("kernels")


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def random_slots(counts, seed):
    keys, values = randn(2, sum(counts), 8, seed=seed)
    origins = torch.cat([torch.arange(count) for count in counts])
    return Slots(keys, values, randn(sum(counts), seed=seed + 1), origins, torch.tensor([0, *counts]).cumsum(0))


def assert_equals_reference(actual, expected, atol=1e-5):
    assert all(tensor.dtype == torch.float32 for tensor in actual)
    torch.testing.assert_close(tuple(actual), tuple(tensor.float() for tensor in expected), atol=atol, rtol=1e-5)


def test_bias_of_log_two_equals_storing_a_slot_twice():
    q, k, v = randn(3, 1, 2, 8)
    twice, bias = [0, 0, 1], torch.tensor([[[2.0, 1.0]]]).log()
    torch.testing.assert_close(attend(q, k, v, bias), attend(q, k[:, twice], v[:, twice]))


def test_merged_halves_equal_plain_attention():
    q, k, v = randn(3, 2, 10, 8)
    merged = merge(attend(q, k[:, :3], v[:, :3]), attend(q, k[:, 3:], v[:, 3:]))
    assert_equals_reference(merged, ((q @ k.mT).softmax(-1) @ v, (q @ k.mT).logsumexp(-1)))


def test_the_scale_comes_before_the_cap_and_the_cap_before_the_bias():
    (q, k, v), bias = randn(3, 1, 10, 8), randn(1, 1, 10, seed=1)
    expected = (2 * (0.7 * q @ k.mT / 2).tanh() + bias).softmax(-1) @ v
    torch.testing.assert_close(attend(q, k, v, bias, softcap=2.0, scale=0.7).output, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("bias_rows", [0, 1, 20], ids=["no bias", "bias", "mask"])
@pytest.mark.parametrize("num_keys", [1, 10, 700])
def test_logits_as_large_as_a_real_models_lose_nothing_in_any_dtype_even_on_strided_rows(dtype, bias_rows, num_keys):
    """Every key has a large shared part, so the logits lie near 70, where bfloat16 has steps of 0.5."""
    q, (k, v) = (3 + 0.3 * randn(8, 20).T).to(dtype), (3 + 0.3 * randn(2, 8, num_keys, seed=2).mT).to(dtype)
    bias = 2 * randn(bias_rows, num_keys, seed=1) if bias_rows else 0.0
    output, lse = attend(q[None], k[None], v[None], bias[None] if bias_rows else None)
    expected = reference.attend_head(q, k, v, bias)
    assert_equals_reference([lse[0]], [expected.lse], atol=1e-4)
    assert_equals_reference([output[0]], [expected.output], atol=1e-4 if dtype.itemsize > 2 else 0.02)


def test_tiles_change_nothing(monkeypatch):
    monkeypatch.setattr(attention, "tile_rows", lambda *_: 3)
    q, k, v = randn(3, 2, 10, 8)
    torch.testing.assert_close(attend_in_tiles(q, k, v, softcap=2.0), attend(q, k, v, softcap=2.0))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    counts=st.lists(st.lists(st.integers(0, 13), min_size=3, max_size=3), min_size=4, max_size=4),
    rows=st.lists(st.dictionaries(st.integers(0, 3), st.none() | st.floats(0.01, 1)), min_size=1, max_size=4),
    softcap=st.sampled_from([None, 2.0]),
)
def test_rows_that_read_and_join_any_packs_equal_the_reference(counts, rows, softcap):
    """A row has a weight for each pack that it joins, and None for each that simply stands before it."""
    packs = [random_slots(each, seed) for seed, each in enumerate(counts)]
    pages = [paginate(slots, 4, torch.float32) for slots in packs]
    q, k, v = randn(3, len(rows), 3, 5, 8, seed=9)
    gains = [randn(13, seed=number) if number % 2 == 0 else None for number in range(len(rows))]
    reads = [
        [Read(pages[pack], weight and math.log(weight), own) for pack, weight in row.items()]
        for row, own in zip(rows, gains, strict=True)
    ]
    live = attend(*(each.flatten(0, 1) for each in (q, k, v)), softcap=softcap)
    output, logits = PagedAttention(reads, 3, q.device, False).attend(q.flatten(0, 1), live, softcap=softcap)
    expected = []
    for row, gain, own, keys, values in zip(rows, gains, q, k, v, strict=True):
        seen = packs if gain is None else [replace(each, bias=each.bias + gain[each.origins]) for each in packs]
        partials = {pack: reference.attend_slots(own, seen[pack], softcap) for pack in row}
        whole = reference.attend_slots(own, Slots.exact(keys, values), softcap)
        if joined := [pack for pack in row if row[pack]]:
            whole = merge(whole, reference.blend([partials[pack] for pack in joined], [row[pack] for pack in joined]))
        for pack in row.keys() - joined:
            whole = merge(whole, partials[pack])
        expected.append(whole)
    expected = [each.flatten(0, 1) for each in reference.stack(expected)]
    assert_equals_reference((output, logits.logsumexp(dim=-1)), expected, atol=1e-4)


def test_slots_are_concatenated_and_chosen_within_each_head():
    first, second = random_slots([2, 0, 1], 0), random_slots([1, 3, 0], 2)
    both = concatenate(first, second.shifted(10))
    assert (both.origins.tolist(), both.offsets.tolist()) == ([0, 1, 10, 10, 11, 12, 0], [0, 3, 6, 7])
    torch.testing.assert_close(vars(both.where(both.origins >= 10).shifted(-10)), vars(second))
