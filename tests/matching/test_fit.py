import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from kvpack.attention.arrays import Partial
from kvpack.attention.attention import attend, merge
from kvpack.matching import fit, refine
from kvpack.matching.fit import cluster_heads
from kvpack.matching.heads import Heads, group_by_size
from kvpack.matching.references import References, Reservoir
from tests.matching.per_head import cluster as head_cluster
from tests.matching.per_head import fit as head_fit
from tests.matching.per_head import refine as head_refine

SIZES = (16, 3, 9)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def record(k, v, *, count=2000, capacity=2000, seed=1, softcap=None, rest_lse=2.0):
    generator = seeded(seed)
    reservoir = Reservoir(capacity, generator)
    for _ in range(10):
        q, rest_output = 0.5 * torch.randn(2, len(k), count // 10, 8, generator=generator)
        rest = Partial(rest_output, rest_lse + 2 * torch.randn(len(k), count // 10, generator=generator))
        reservoir.add(q, attend(q, k, v, softcap=softcap), rest)
    return reservoir.take().of_heads(torch.arange(len(k)), k.device)


def states(num_tokens, num_heads=1):
    return torch.randn(2, num_heads, num_tokens, 8, generator=seeded())


def first(k, v, *sizes):
    """Each head's first tokens as its slots. Padding holds the tokens after those."""
    is_real = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    return Heads(k[:, : max(sizes)], v[:, : max(sizes)], torch.zeros(is_real.shape), is_real)


def each_head(references, heads):
    for number, is_real in enumerate(heads.is_real):
        slots = head_fit.Slots(*(tensor[number, is_real] for tensor in heads[:3]))
        yield References(*(tensor[number] for tensor in references)), slots


def error(references, heads):
    rest, slots = Partial(references.rest_output, references.rest_lse), (heads.keys, heads.values, heads.bias[:, None])
    return (merge(rest, attend(references.q, *slots)).output - references.output).square().mean()


@pytest.mark.parametrize(("block", "held", "softcap"), [(128, 1 << 26, None), (5, 1 << 26, 2.0), (5, 0, None)])
def test_fitting_heads_of_any_size_together_equals_fitting_each_alone(monkeypatch, block, held, softcap):
    for module in (fit, head_fit):
        monkeypatch.setattr(module, "BLOCK_SLOTS", block)
    monkeypatch.setattr(fit, "HELD_ELEMENTS", held)
    k, v = states(80, 3)
    references, heads = record(k, v, softcap=softcap), first(k, v, *SIZES)
    expected = [head_fit.fit_head(*each, softcap) for each in each_head(references, heads)]
    actual = [slots for _, slots in each_head(references, fit.fit_heads(references, heads, softcap))]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_clustering_heads_together_equals_clustering_each_alone():
    (k, v), scores = states(80, 3), torch.rand(3, 80, generator=seeded())
    references, seeds = record(k, v), [5 * torch.arange(size) for size in SIZES]
    together = cluster_heads(references, k, v, scores, pad_sequence(seeds, True), first(k, v, *SIZES).is_real)
    for head, (own, actual) in enumerate(each_head(references, together)):
        expected = head_cluster.cluster_head(own, k[head], v[head], scores[head], seeds[head])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("freedoms", [{}, {"key_rate": 0}, {"has_bias": False}])
def test_descending_together_equals_descending_alone(freedoms):
    k, v = states(80, 3)
    references, heads = record(k, v, count=300), first(k, v, *SIZES)
    together, targets = (
        refine.Descent(references, heads, 5, **freedoms),
        refine.Targets.of(references, 1 / references.stake),
    )
    for _ in range(5):
        together.step(refine.loss_and_gradient(targets, together.heads(), None)[1])
    for (own, slots), (_, actual) in zip(
        each_head(references, heads), each_head(references, together.heads()), strict=True
    ):
        alone = head_refine.Descent(own, slots, 5, **freedoms)
        for _ in range(5):
            alone.step(head_refine.loss_and_gradient(own, torch.arange(300), alone.joined, None)[1])
        torch.testing.assert_close(actual, head_refine.split(alone.joined), atol=1e-3, rtol=0)


def test_a_token_that_stood_three_times_gets_about_thrice_the_weight():
    (k, v), thrice = states(4), [0, 0, 0, 1, 2, 3]
    fitted = fit.fit_heads(record(k[:, thrice], v[:, thrice]), first(k, v, 4))
    torch.testing.assert_close(fitted.bias[0].exp(), torch.tensor([3.0, 1, 1, 1]), atol=0.2, rtol=0)


def test_twin_keys_merge_their_values():
    k, v = states(4)
    fitted = fit.fit_heads(record(k[:, [0, 1, 2, 0]], v), first(k, v, 3))
    torch.testing.assert_close(fitted.values[0, 0], (v[0, 0] + v[0, 3]) / 2, atol=0.1, rtol=0)


def test_each_step_lowers_the_error_on_unseen_queries():
    k, v = states(80)
    references, checks, unseen = (record(k, v, seed=seed) for seed in (1, 2, 3))
    fitted = fit.fit_heads(references, first(k, v, 16))
    refined = refine.refine_heads(references, checks, fitted, 30, seeded())
    assert error(unseen, fitted) < 0.6 * error(unseen, first(k, v, 16))
    assert error(unseen, refined) < 0.8 * error(unseen, fitted)
    rounded = refined._replace(keys=refined.keys.round())
    mended = refine.refine_heads(references, checks, rounded, 15, seeded(), key_rate=0)
    assert torch.equal(mended.keys, rounded.keys) and error(unseen, mended) < 0.95 * error(unseen, rounded)


def test_a_refinement_that_only_suits_the_fitted_queries_is_dropped_for_that_head_alone():
    k, v = states(80, 2)
    other = torch.stack([v[0], -v[1]])  # The second head's checks want just what it has already.
    heads = first(k, other, 16, 16)
    checks = References(*map(torch.cat, zip(record(k[:1], v[:1]), record(k[1:, :16], other[1:, :16]), strict=True)))
    refined = refine.refine_heads(record(k, v), checks, heads, 30, seeded())
    assert [torch.equal(*pair) for pair in zip(refined.values, heads.values, strict=True)] == [False, True]


def test_clusters_of_twin_keys_are_exact():
    k, v = states(12)
    k, is_real = k[:, :3].repeat(1, 4, 1), torch.ones(1, 3, dtype=torch.bool)
    clusters = cluster_heads(record(k, v), k, v, torch.ones(1, 12), torch.arange(3)[None], is_real)
    expected = Heads(k[:, :3], v.view(1, 4, 3, 8).mean(dim=1), torch.full((1, 3), 4.0).log(), is_real)
    torch.testing.assert_close(clusters, expected, atol=1e-4, rtol=0)


def test_a_head_that_nothing_looks_at_stays_as_it_is():
    k, v = states(20)
    fitted = fit.fit_heads(record(k, v, rest_lse=500.0), first(k, v, 5))
    torch.testing.assert_close(fitted, first(k, v, 5), atol=1e-3, rtol=0)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_written_gradient_equals_autograd(softcap):
    references = record(*states(30, 2), count=100, softcap=softcap)
    state = torch.randn(2, 6, 17, generator=seeded(3), requires_grad=True)
    heads = Heads(state[..., :8], state[..., 8:16], state[..., 16], torch.ones(2, 6, dtype=torch.bool))
    slots = attend(references.q, heads.keys, heads.values, heads.bias[:, None], softcap)
    output = merge(Partial(references.rest_output, references.rest_lse), slots).output
    loss = ((output - references.output).square().sum(2) / references.stake).sum(1) / 2
    expected = (loss, *torch.autograd.grad(loss.sum(), state))
    with torch.no_grad():
        actual = refine.loss_and_gradient(refine.Targets.of(references, 1 / references.stake), heads, softcap)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_the_reservoir_is_bounded_and_its_weights_make_up_for_what_it_dropped():
    k, v = states(30)
    everything, sample = record(k, v, count=10_000, capacity=10_000), record(k, v, count=10_000, capacity=1000)
    assert sample.q.shape[1] == 1000 and everything.weight.eq(1).all()
    assert (sample.weight * sample.stake).sum().item() == pytest.approx(everything.stake.sum().item(), rel=0.1)


def test_heads_are_grouped_with_those_of_like_size(monkeypatch):
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    sizes = dict(enumerate([500, 1, 60, 70, 139, 900]))
    assert list(group_by_size(sizes, 100, torch.device("cpu"))) == [[1, 2], [3, 4], [0, 5]]
