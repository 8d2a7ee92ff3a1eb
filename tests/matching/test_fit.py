import pytest
import torch

from kvpack.matching import fit
from kvpack.matching.attention import Partial, attend, merge, stack
from kvpack.matching.cluster import cluster_head
from kvpack.matching.fit import Slots
from kvpack.matching.references import Reservoir
from kvpack.matching.refine import loss_and_gradient, refine_head


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def record(k, v, *, count=2000, capacity=2000, seed=1, softcap=None, rest_lse=2.0):
    generator = seeded(seed)
    reservoir = Reservoir(capacity, generator)
    for _ in range(10):
        q, rest_output = 0.5 * torch.randn(2, 1, count // 10, 8, generator=generator)
        rest = Partial(rest_output, rest_lse + 2 * torch.randn(1, count // 10, generator=generator))
        reservoir.add(q, stack([attend(q[0], k, v, softcap=softcap)]), rest)
    return reservoir.references().head(0, torch.device("cpu"))


def fit_head(references, k, v):
    return fit.fit_head(references, Slots(k, v, torch.zeros(len(k))))


def error(references, slots):
    rest = Partial(references.rest_output, references.rest_lse)
    return (merge(rest, attend(references.q, *slots)).output - references.output).square().mean()


def test_a_token_that_stood_three_times_gets_about_thrice_the_weight():
    k, v = torch.randn(2, 4, 8, generator=seeded())
    thrice = [0, 0, 0, 1, 2, 3]
    slots = fit_head(record(k[thrice], v[thrice]), k, v)
    torch.testing.assert_close(slots.bias.exp(), torch.tensor([3.0, 1, 1, 1]), atol=0.2, rtol=0)


def test_twin_keys_merge_their_values():
    k, v = torch.randn(2, 4, 8, generator=seeded())
    slots = fit_head(record(k[[0, 1, 2, 0]], v), k[:3], v[:3])
    torch.testing.assert_close(slots.values[0], (v[0] + v[3]) / 2, atol=0.1, rtol=0)


@pytest.mark.parametrize("block", [5, 128])
def test_each_step_lowers_the_error_on_unseen_queries(monkeypatch, block):
    monkeypatch.setattr(fit, "BLOCK_SLOTS", block)
    k, v = torch.randn(2, 80, 8, generator=seeded())
    references, unseen = record(k, v), record(k, v, seed=2)
    fitted = fit_head(references, k[:16], v[:16])
    refined = refine_head(references, fitted, 30, seeded())
    assert error(unseen, fitted) < 0.6 * error(unseen, Slots(k[:16], v[:16], torch.zeros(16)))
    assert error(unseen, refined) < 0.8 * error(unseen, fitted)


def test_columns_computed_anew_give_the_same_fit_as_columns_held(monkeypatch):
    k, v = torch.randn(2, 300, 8, generator=seeded())
    references = record(k, v)
    held = fit_head(references, k[:200], v[:200])
    monkeypatch.setattr(fit, "HELD_ELEMENTS", 0)
    torch.testing.assert_close(fit_head(references, k[:200], v[:200]), held)


def test_a_second_fit_makes_up_for_rounded_keys():
    k, v = torch.randn(2, 80, 8, generator=seeded())
    references, unseen = record(k, v), record(k, v, seed=2)
    refined = refine_head(references, fit_head(references, k[:16], v[:16]), 30, seeded())
    rounded = refined._replace(keys=refined.keys.round())
    mended = refine_head(references, rounded, 15, seeded(), moves_keys=False)
    assert torch.equal(mended.keys, rounded.keys)
    assert error(unseen, mended) < 0.95 * error(unseen, rounded)


def test_clusters_of_twin_keys_are_exact():
    k, v = torch.randn(2, 12, 8, generator=seeded())
    k = k[:3].repeat(4, 1)
    slots = cluster_head(record(k, v), k, v, torch.ones(12), torch.arange(3))
    expected = Slots(k[:3], v.view(4, 3, 8).mean(dim=0), torch.full((3,), 4.0).log())
    torch.testing.assert_close(slots, expected, atol=1e-4, rtol=0)


def test_refining_leaves_exact_slots_alone():
    k, v = torch.randn(2, 20, 8, generator=seeded())
    slots = Slots(k, v, torch.zeros(20))
    assert refine_head(record(k, v), slots, 30, seeded()) is slots


def test_a_head_that_nothing_looks_at_stays_as_it_is():
    k, v = torch.randn(2, 20, 8, generator=seeded())
    slots = fit_head(record(k, v, rest_lse=500.0), k[:5], v[:5])
    torch.testing.assert_close(slots, Slots(k[:5], v[:5], torch.zeros(5)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_written_gradient_equals_autograd(softcap):
    k, v = torch.randn(2, 30, 8, generator=seeded())
    references = record(k, v, count=100, softcap=softcap)
    joined = torch.randn(6, 17, generator=seeded(3), requires_grad=True)
    slots = attend(references.q, joined[:, :8], joined[:, 8:16], joined[:, 16], softcap)
    output = merge(Partial(references.rest_output, references.rest_lse), slots).output
    loss = ((output - references.output).square().sum(1) / references.stake).sum() / 2
    expected = (loss, *torch.autograd.grad(loss, joined))
    actual = loss_and_gradient(references, torch.arange(100), joined.detach(), softcap)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_the_reservoir_is_bounded_and_its_weights_make_up_for_what_it_dropped():
    k, v = torch.randn(2, 30, 8, generator=seeded())
    everything, sample = record(k, v, count=10_000, capacity=10_000), record(k, v, count=10_000, capacity=1000)
    assert len(sample.q) == 1000
    assert everything.weight.eq(1).all()
    assert (sample.weight * sample.stake).sum().item() == pytest.approx(everything.stake.sum().item(), rel=0.1)
