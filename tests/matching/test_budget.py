import pytest
import torch

from kvpack.matching.score import keep_best, output_norms, slots_per_head


@pytest.mark.parametrize(("ratio", "tokens", "slots"), [(0.07, 100, 7), (0.2, 101, 21), (0.001, 1, 1), (1e-9, 5, 1)])
def test_the_budget_is_the_ceiling_of_the_ratio_as_written(ratio, tokens, slots):
    assert slots_per_head(ratio, tokens) == slots


def test_slots_go_to_the_head_that_looks_at_the_document_down_to_a_floor():
    scores = torch.rand(1, 2, 100, generator=torch.Generator().manual_seed(0))
    scores[0, 1] *= 0.01
    kept = keep_best(scores, 40)
    assert kept.sum(-1).tolist() == [[36, 4]]
    assert scores[0, 0][kept[0, 0]].min() > scores[0, 0][~kept[0, 0]].max()


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_equal_scores_fill_the_budget_exactly(value):
    assert keep_best(torch.full((2, 2, 50), value), 20).sum() == 20


def test_a_value_that_the_projection_ignores_scores_nothing():
    values = torch.eye(2)[None]
    projection = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    assert output_norms(values, projection).tolist() == [[2.0, 0.0]]
