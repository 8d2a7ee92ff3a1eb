import pytest
import torch

from kvpack.matching import score
from kvpack.matching.attention import _attend_fused, _attend_portable, attend, merge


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


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
@pytest.mark.parametrize("bias", [None, randn(10, seed=1), randn(10, 10, seed=1)], ids=["none", "slots", "mask"])
def test_the_fused_kernel_equals_the_portable_path_even_on_strided_rows(dtype, tolerance, bias):
    q, k, v = randn(3, 8, 10).mT.to(dtype)
    torch.testing.assert_close(
        _attend_fused(q, k, v, bias), _attend_portable(q, k, v, bias, None), atol=tolerance, rtol=0
    )


def test_tiled_scan_equals_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(score, "tile_rows", lambda *_: 7)
    q, k, v = randn(3, 30, 8)
    rest_lse, is_counted = 3 * randn(30, seed=1), torch.arange(30) % 3 > 0
    partial, energy = score.scan(q, k, v, rest_lse, is_counted)
    whole = torch.cat([q @ k.T, rest_lse[:, None]], dim=1).softmax(-1)[:, :-1]
    torch.testing.assert_close(partial, attend(q, k, v))
    torch.testing.assert_close(energy, whole[is_counted].square().sum(0))
