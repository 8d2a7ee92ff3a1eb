import pytest
import torch

from kvpack.matching import score
from kvpack.matching.attention import _attend_portable, attend, merge


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_bias_of_log_two_equals_storing_a_slot_twice():
    q, k, v = randn(3, 2, 8)
    twice = [0, 0, 1]
    torch.testing.assert_close(attend(q, k, v, torch.tensor([2.0, 1.0]).log()), attend(q, k[twice], v[twice]))


@pytest.mark.parametrize("cut", [0, 3, 10])
def test_merged_halves_equal_plain_attention(cut):
    q, k, v = randn(3, 10, 8)
    merged = merge(attend(q, k[:cut], v[:cut]), attend(q, k[cut:], v[cut:]))
    torch.testing.assert_close(merged.output, (q @ k.T).softmax(-1) @ v)
    torch.testing.assert_close(merged.lse, (q @ k.T).logsumexp(-1))


def test_the_cap_comes_before_the_bias():
    q, k, v = randn(3, 10, 8)
    bias = randn(10, seed=1)
    expected = (2 * (q @ k.T / 2).tanh() + bias).softmax(-1) @ v
    torch.testing.assert_close(attend(q, k, v, bias, softcap=2.0).output, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("bias_shape", [(), (-1,), (20, -1)], ids=["no bias", "bias", "mask"])
@pytest.mark.parametrize("num_keys", [1, 10, 700])
def test_every_dtype_equals_the_portable_path_even_on_strided_rows(dtype, bias_shape, num_keys):
    q, (k, v) = (0.3 * randn(8, 20).T).to(dtype), randn(2, 8, num_keys).mT.to(dtype)
    bias = 2 * randn(*bias_shape[:-1], num_keys, seed=1) if bias_shape else None
    expected = _attend_portable(q.float(), k.float(), v.float(), bias, None)
    torch.testing.assert_close(attend(q, k, v, bias), expected, atol=1e-5 if dtype.itemsize > 2 else 0.02, rtol=0)


@pytest.mark.parametrize(("sure_share", "tolerance"), [(1e-9, 1e-4), (0.3, 0.05)])
def test_tiled_energy_equals_the_whole_matrix_or_nearly_when_thinned(monkeypatch, sure_share, tolerance):
    monkeypatch.setattr(score, "tile_rows", lambda *_: 70)
    monkeypatch.setattr(score, "SURE_SHARE", sure_share)
    q, k, counts = randn(3000, 8), 0.5 * randn(10, 8, seed=2), (torch.arange(3000) % 3).float()
    logits = torch.cat([q @ k.T, 3 + 3 * randn(3000, 1, seed=1)], dim=1)
    whole = logits.softmax(-1)[:, :-1]
    energy = score.token_energy(q, k, logits.logsumexp(-1), whole.sum(-1), counts)
    torch.testing.assert_close(energy, counts @ whole.square(), rtol=tolerance, atol=0)
