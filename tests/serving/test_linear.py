import pytest
import torch

from kvpack.serving.linear import favour_batches
from tests.tiny import tiny_model


@pytest.fixture
def plain_calls(monkeypatch):
    """The calls of torch's own linear layer, on a torch that has MKL."""
    calls, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *call: calls.append(call) or linear(*call))
    return calls


@pytest.mark.parametrize(
    ("shape", "is_plain"),
    [((1, 1), True), ((7, 1), True), ((8, 1), False), ((3, 7), False), ((48, 1), False), ((7, 7), True)],
)
@torch.no_grad()
def test_8_to_48_rows_take_the_other_product_and_give_the_same_logits(plain_calls, shape, is_plain):
    model, ids = tiny_model("qwen2"), torch.randint(4, 260, shape, generator=torch.Generator().manual_seed(0))
    model.model.layers[0].self_attn.v_proj.bias.fill_(0.5)  # Biases start at zero, which would hide a lost one.
    expected, num_layers = model(ids).logits, len(plain_calls)
    plain_calls.clear()
    favour_batches(model)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    assert num_layers > 0 and len(plain_calls) == (num_layers if is_plain else 0)


@torch.no_grad()
def test_16_bits_and_subclasses_are_left_alone(plain_calls):
    class Own(torch.nn.Linear):
        pass

    for layer in (torch.nn.Linear(4, 4, dtype=torch.bfloat16), Own(4, 4)):
        favour_batches(layer)
        layer(torch.ones(16, 4, dtype=layer.weight.dtype))
    assert len(plain_calls) == 2
