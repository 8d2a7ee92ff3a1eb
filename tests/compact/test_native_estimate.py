"""A pack's estimate is that of the engine that answers, against the unrounded model with its full cache."""

import copy

import pytest
import torch

import kvpack
from kvpack.compact.fidelity import Exchange, divergence, mean_kl
from kvpack.compact.native import native_engine, native_kl
from kvpack.compact.probing import probe_part
from kvpack.compact.settings import make_settings
from kvpack.engines.array_engine import MAX_TOKENS, row_behind
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.prefill import prefill
from kvpack.evaluation.fidelity import only_part
from tests.tiny import TEXT, tiny_model


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=32, initializer_range=0.15).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return kvpack.load_model(str(folder), device="cpu", dtype="float32")


@pytest.mark.parametrize("options", [{"ratio": 1, "bits": 32}, {}, {"bits": 4}], ids=str)
def test_the_estimate_is_of_the_engine_that_answers_by_default(loaded, tmp_path, options):
    model, tokenizer = loaded
    kvpack.build(model, tokenizer, TEXT, **options).save(tmp_path / "pack.safetensors")
    pack, settings = kvpack.load(tmp_path / "pack.safetensors"), make_settings(**options)
    engine = kvpack.Session(pack, device="cpu").engine
    assert engine.name == "native"

    part = only_part(model.config, tokenizer, kvpack.Document(TEXT), settings)
    context, kls = engine.place(pack._contents, 0, None), []
    for exchange in probe_part(model, part, settings).answers.held_back:
        token_ids, count = exchange.turn + exchange.answer[:-1], len(exchange.answer)
        assert exchange.gains.any() and tokenizer.decode(exchange.turn).count("Answer in one short sentence") == 1
        row = row_behind(context.with_gains(exchange.gains), engine.model.new_cache(), token_ids, count)
        kls.append(divergence(exchange.log_probs, torch.from_numpy(engine.model.forward([row])).log_softmax(-1)))
    kl = torch.cat(kls).mean().item()
    assert kl > 1e-4, "Even a pack that loses nothing meets the rounded weights."
    assert pack.header.parts[0].estimate.kl == pytest.approx(1.1 * kl, rel=0.02)


def test_every_part_of_a_long_document_is_measured(loaded):
    pack = kvpack.build(*loaded, TEXT, ratio=1, bits=32, part_tokens=80)
    assert len(pack.parts) > 2 and all(0.99 < part.estimate.fidelity < 1 for part in pack.header.parts)


def test_a_model_that_differs_from_its_files_is_measured_as_it_is(loaded):
    model, tokenizer = copy.deepcopy(loaded[0]), loaded[1]
    assert kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32).fidelity < 1 - 1e-5
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    assert kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32).fidelity == pytest.approx(1, abs=1e-5)


def test_turns_that_fill_several_passes_are_measured_as_in_transformers(loaded):
    model, tokenizer = loaded
    engine, generator = native_engine(model, identify(model, tokenizer), tokenizer), torch.Generator().manual_seed(0)
    exchanges = []
    for length in (3, MAX_TOKENS - 20, 30, MAX_TOKENS + 5):
        token_ids = torch.randint(5, 200, (length + 4,), generator=generator).tolist()
        with torch.no_grad():
            logits = model(torch.tensor([[7, 8, *token_ids[:-1]]])).logits[0, -4:]
        exchanges.append(Exchange(token_ids[:-4], token_ids[-4:], logits.log_softmax(-1)))
    assert native_kl(engine, engine.place_prefix([7, 8]), exchanges) < 0.01
    expected = mean_kl(model, prefill(model, [9, 10]).context(), exchanges)
    assert native_kl(engine, engine.place_prefix([9, 10]), exchanges) == pytest.approx(expected, rel=0.1)
