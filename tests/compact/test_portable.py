import math

import pytest
import torch

import kvpack
from kvpack.matching.references import References
from kvpack.matching.refine import bias_carrier
from tests.tiny import QUESTIONS, TEXT


@pytest.mark.parametrize("settings", [{}, {"effort": "best"}, {"bits": 4}, {"keep_recent": 9}, {"ratio": 0.02}])
def test_every_head_has_as_many_slots_and_no_bias_even_after_an_append(settings, model, tokenizer):
    pack = kvpack.build(model, tokenizer, TEXT, portable=True, **settings)
    for part in (*pack.parts, *pack.append(model, tokenizer, "Dogs ride below.").parts):
        assert part.slots_per_head() == [[math.ceil(pack.header.settings.ratio * part.num_tokens)] * 2] * 2
        assert not part._read().slots(8).bias.any()


def test_it_beats_the_start_of_the_document_in_as_many_slots(model, tokenizer):
    scores = kvpack.sweep(model, tokenizer, TEXT, [0.3], QUESTIONS, portable=True).scores
    assert scores[1].kl < scores[2].kl / 2


def test_a_key_can_carry_a_bias_where_queries_share_a_mean():
    q = torch.randn(500, 8, generator=torch.Generator().manual_seed(0))
    q[:, 3] = 6 + 0.05 * q[:, 3]
    references = References(q[None], *[None] * 4, stake=torch.ones(1, 500), weight=torch.ones(1, 500))
    torch.testing.assert_close(q @ bias_carrier(references)[0, 0], torch.ones(500), atol=0.05, rtol=0)
