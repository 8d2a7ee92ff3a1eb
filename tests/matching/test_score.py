import pytest
import torch

from kvpack.matching import score

pytestmark = pytest.mark.usefixtures("kernels")


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("sure_share", "tolerance"), [(1e-9, 1e-3), (0.3, 0.06)])
def test_tiled_energy_equals_the_whole_matrix_or_nearly_when_thinned(monkeypatch, sure_share, tolerance, dtype):
    monkeypatch.setattr(score, "tile_rows", lambda *_: 70)
    monkeypatch.setattr(score, "SURE_SHARE", sure_share)
    q, k, counts = randn(2, 3000, 8), 0.5 * randn(2, 10, 8, seed=2), (torch.arange(3000) % 3).float()
    q[..., 0] = k[..., 0] = 8  # Logits near 64, which bfloat16 cannot hold.
    q, k = q.to(dtype), k.to(dtype)
    rest = torch.tensor([65, 67]).view(2, 1, 1) + 3 * randn(2, 3000, 1, seed=1)
    logits = torch.cat([q.float() @ k.float().mT, rest], dim=2)
    whole = logits.softmax(-1)[..., :-1]
    energy = score.token_energy(q, k, logits.logsumexp(-1), whole.sum(-1), counts)
    torch.testing.assert_close(energy, counts @ whole.square(), rtol=tolerance, atol=0)


def test_thinning_is_unbiased_and_never_draws_a_query_without_a_chance():
    shares = torch.rand(3, 400_000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [0.1], [0]])
    shares[:, 1::7], counts = torch.nan, (torch.arange(400_000) % 2).float()
    weights = score._thinned(shares, counts)
    assert weights.isfinite().all() and not weights[(counts == 0) | shares.isnan() | (shares == 0)].any()
    energy = shares.nan_to_num(0).square()
    torch.testing.assert_close((weights * energy).sum(1), energy @ counts, rtol=0.01, atol=0)
