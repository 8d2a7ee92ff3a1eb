import pytest
import torch

import kvpack
from kvpack.format.quantised import decode_keys, decode_values, encode_keys, encode_values
from kvpack.kernels.slots import Slots
from tests.tiny import TEXT, next_logits


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("num_slots", [0, 1, 50])
def test_rounding_errs_by_half_a_step_even_beside_a_huge_channel(bits, num_slots):
    keys, values = torch.randn(2, num_slots, 8, generator=torch.Generator().manual_seed(0))
    keys[:, 3] += 300
    values[:1] = 0
    slots = Slots.exact(keys[None], values[None])
    encoded = encode_keys(slots, bits)
    rounded = decode_keys(encoded, slots.heads, bits)
    assert encoded.codes.shape == (num_slots, bits)
    assert ((rounded - keys).abs() <= encoded.steps / 2 + 1e-4).all() and encoded.steps.max() < 8 / (2**bits - 1)
    assert torch.equal(encode_keys(Slots.exact(rounded[None], values[None]), bits).codes, encoded.codes)
    error = (decode_values(*encode_values(values, bits), bits) - values).abs()
    assert (error <= values.abs().amax(dim=1, keepdim=True) * (1 / (2**bits - 1) + 2**-8)).all()


def test_the_first_of_two_numbers_takes_the_low_half_of_a_byte():
    assert encode_values(torch.tensor([[-7.5, 7.5, 0.5, -6.5]]), 4)[0].tolist() == [[0xF0, 0x18]]


@pytest.mark.parametrize(("bits", "loss"), [(8, 0.01), (4, 0.1)])
def test_a_quantised_pack_is_smaller_close_and_the_same_when_loaded(pack, model, tokenizer, tmp_path, bits, loss):
    small = kvpack.build(model, tokenizer, TEXT, bits=bits)
    small.save(tmp_path / "pack")
    assert small.file_bytes < pack.file_bytes and small.fidelity > pack.fidelity - loss
    assert torch.equal(
        next_logits(kvpack.load(tmp_path / "pack"), model, tokenizer), next_logits(small, model, tokenizer)
    )
