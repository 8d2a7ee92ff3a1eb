import re
from types import SimpleNamespace

import pytest

import kvpack
from kvpack.compact.building import smallest_reaching
from tests.tiny import TEXT, tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32])
@pytest.mark.parametrize(("family", "keep_text"), [("llama", True), ("gemma3_text", False)])
def test_a_size_is_filled_and_never_passed_and_the_smallest_is_named(tokenizer, bits, family, keep_text):
    model = tiny_model(family)
    options = {"bits": bits, "keep_text": keep_text, "system": '"\\价' * 9, "fields": {"note": '"\n' * 900}}
    with pytest.raises(kvpack.OptionError, match="smallest takes") as refusal:
        kvpack.build(model, tokenizer, TEXT, max_size=100, **options)
    smallest = int(re.search(r"takes ([\d,]*\d)", str(refusal.value))[1].replace(",", ""))
    for size in (smallest, smallest + 3000):
        spare = size - kvpack.build(model, tokenizer, TEXT, max_size=size, **options).file_bytes
        unused = size // 20 if bits < 8 else 0  # A coded stream stops a little short of its bytes.
        assert 400 < spare < 1800 + unused  # The numbers in a large pack's header have up to 400 more digits.


def test_a_size_with_room_for_everything_keeps_everything(model, tokenizer):
    assert kvpack.build(model, tokenizer, TEXT, max_size=10**9).header.settings.ratio == 1


@pytest.mark.parametrize("needed", [1, 2, 37, 400, 1000])
def test_the_search_ends_within_a_tenth_of_the_smallest_pack(needed):
    tried = []

    def make(ratio):
        tried.append(ratio)
        estimate = SimpleNamespace(fidelity=0.99 if ratio >= needed / 1000 else 0.5)
        return SimpleNamespace(info=SimpleNamespace(estimate=estimate), ratio=ratio)

    part = SimpleNamespace(token_ids=[0] * 1000, num_recent=0)
    assert needed / 1000 <= smallest_reaching(0.9, 1, part, make).ratio <= 1.1 * needed / 1000
    assert len(tried) == len(set(tried)) <= 10


def test_a_fidelity_is_reached_from_one_prefill(model, tokenizer):
    starts = []
    low = kvpack.build(model, tokenizer, TEXT, min_fidelity=0.7, progress=lambda *report: starts.append(report[:2]))
    high = kvpack.build(model, tokenizer, TEXT, min_fidelity=0.95)
    assert starts.count(("Reading the document", 0)) == 1
    assert 0.7 <= low.fidelity < 0.95 <= high.fidelity
    assert low.header.settings.ratio < high.header.settings.ratio < 1
    assert kvpack.evaluate(model, tokenizer, high).packs[0].fidelity == pytest.approx(high.fidelity, abs=0.02)


def test_a_fidelity_out_of_reach_names_the_best(model, tokenizer):
    with pytest.raises(kvpack.OptionError, match=r"The best was 0\.\d+, at ratio 0\.\d+"):
        kvpack.build(model, tokenizer, TEXT, min_fidelity=0.999, max_size=12_000)
