import pytest
import torch

from kvpack.serving.linear import favour_batches
from tests.tiny import tiny_model


@pytest.mark.parametrize("shape", [(1, 1), (16, 1), (3, 7), (2, 40)])
@torch.no_grad()
def test_the_model_gives_the_same_logits(shape):
    model, ids = tiny_model("qwen2"), torch.randint(4, 260, shape, generator=torch.Generator().manual_seed(0))
    model.model.layers[0].self_attn.q_proj.bias.fill_(0.5)
    expected = model(ids).logits
    favour_batches(model)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
