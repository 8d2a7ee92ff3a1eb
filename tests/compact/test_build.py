import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvpack
from kvpack.compact import probing
from kvpack.compact.fidelity import fidelity_of, mean_kl, write_answers
from kvpack.compact.settings import EFFORTS, make_settings
from kvpack.engines.transformers.prefill import prefill
from kvpack.evaluation.fidelity import only_part
from tests.tiny import TEXT, next_logits, tiny_model


def saved(pack, tmp_path):
    pack.save(tmp_path / "pack")
    return (tmp_path / "pack").read_bytes()


def test_the_same_seed_gives_the_same_bytes_and_leaves_global_state_alone(tokenizer, tmp_path):
    model = tiny_model("gpt2").train()  # With dropout.
    state = torch.get_rng_state()
    first = saved(kvpack.build(model, tokenizer, TEXT), tmp_path)
    assert torch.equal(torch.get_rng_state(), state) and model.training
    with torch.inference_mode():
        assert saved(kvpack.build(model, tokenizer, TEXT), tmp_path) == first
    assert saved(kvpack.build(model, tokenizer, TEXT, seed=1), tmp_path) != first


def test_keeping_more_gives_more_fidelity(pack, exact, model, tokenizer):
    assert kvpack.build(model, tokenizer, TEXT, ratio=0.02).fidelity < pack.fidelity < exact.fidelity
    assert exact.fidelity == pytest.approx(1, abs=1e-5)


def test_held_back_probes_leave_no_trace_in_what_is_fitted(model, tokenizer, monkeypatch):
    part = only_part(model.config, tokenizer, kvpack.Document(TEXT), make_settings())
    effort = dataclasses.replace(EFFORTS["standard"], references=10**6, num_checks=4)
    one = probing.probe_part(model, part, make_settings(), effort=effort)
    monkeypatch.setattr(probing, "held_back", lambda *arguments: ["Who rows the ferry?"])
    other = probing.probe_part(model, part, make_settings(), effort=effort)
    assert other.kl_without_document != one.kl_without_document
    learnt = ((each.scores, each.references.lse.sort().values, each.checks.lse.sort().values) for each in (one, other))
    torch.testing.assert_close(*learnt, atol=1e-4, rtol=0)


def test_the_probes_that_judge_a_refinement_leave_no_trace_in_what_is_fitted(model, tokenizer, monkeypatch):
    make_probes, made = probing.make_probes, []
    part = only_part(model.config, tokenizer, kvpack.Document(TEXT), make_settings())
    effort = dataclasses.replace(EFFORTS["best"], references=10**6, num_sampled=4)
    monkeypatch.setattr(probing, "make_probes", lambda *a, **k: made.append(make_probes(*a, **k)) or made[0])
    one, (probes,) = probing.probe_part(model, part, make_settings(), effort=effort), made
    fitted = probes.quoted + probes.sampled
    assert probes.checks and not any(turn[: len(check)] == check for check in probes.checks for turn in fitted)
    probes.checks.clear()
    other = probing.probe_part(model, part, make_settings(), effort=effort)
    assert one.checks is not None and other.checks is None
    learnt = ((each.scores, each.references.lse.sort().values) for each in (one, other))
    torch.testing.assert_close(*learnt, atol=1e-4, rtol=0)


@torch.no_grad()
def test_kl_equals_its_definition_on_the_stock_model(model, stock):
    prefix, document, turns = [3, 9], list(range(20, 90)), [[40, 41, 42], [50] * 9]
    exchanges = write_answers(model, prefill(model, prefix + document).context(), turns, {2})
    kls = []
    for turn, exchange in zip(turns, exchanges, strict=True):
        prompt = torch.tensor([prefix + document + turn])
        answer = stock.generate(prompt, max_new_tokens=32)[0, prompt.shape[1] :].tolist()
        assert exchange.answer == answer
        full, bare = (
            stock(torch.tensor([start + turn + answer[:-1]])).logits[0, -len(answer) :].log_softmax(-1)
            for start in (prefix + document, prefix)
        )
        kls.append((full.exp() * (full - bare)).sum(-1))
    assert mean_kl(model, prefill(model, prefix).context(), exchanges) == pytest.approx(
        torch.cat(kls).mean().item(), rel=1e-4
    )


def test_fidelity_is_not_measurable_where_the_document_makes_no_difference(tokenizer):
    assert fidelity_of(0.1, 0.4) == 0.75
    assert kvpack.build(tiny_model(initializer_range=0.001), tokenizer, TEXT).fidelity is None


@pytest.mark.parametrize(
    ("text", "ratio"), [("Hello", 0.2), ("x", 0.2), (TEXT, 0.001), (TEXT, 0.999), ("Same.\n" * 500, 0.2)], ids=range(5)
)
def test_odd_documents_and_ratios_build_and_answer(tokenizer, text, ratio):
    model = tiny_model(max_position_embeddings=4096)
    pack = kvpack.build(model, tokenizer, text, ratio=ratio)
    assert pack.header.num_slots == 4 * math.ceil(ratio * len(text.strip()))
    assert next_logits(pack, model, tokenizer).isfinite().all()


@settings(max_examples=10)
@given(st.text(min_size=1, max_size=80).filter(str.strip), st.floats(0.001, 1))
def test_any_text_gives_finite_slots_within_the_budget(tokenizer, text, ratio):
    model = tiny_model()
    pack = kvpack.build(model, tokenizer, text, ratio=ratio)
    assert pack.header.num_slots < 4 * (ratio * pack.header.num_tokens + 1.001)
    assert next_logits(pack, model, tokenizer).isfinite().all()
    assert "".join(piece for piece, _ in pack.parts[0].kept_by_token()) == text


def test_one_token_either_side_of_the_limit(exact, model, tokenizer):
    room = 1024 - 384 - len(exact.prefix_ids)
    assert [part.num_tokens for part in kvpack.build(model, tokenizer, "x" * room).parts] == [room]
    parts = kvpack.build(model, tokenizer, "x" * room + "!", ratio=1).parts
    assert len(parts) > 1 and parts[-1].text.endswith("x!") and sum(part.num_tokens for part in parts) > room


def test_a_pack_without_text_answers_alike_and_says_what_it_lacks(pack, model, tokenizer, tmp_path):
    data = saved(kvpack.build(model, tokenizer, TEXT, keep_text=False), tmp_path)
    bare = kvpack.load(tmp_path / "pack")
    assert b"Idra" not in data and b"parts.0.token_ids" not in data
    assert torch.equal(next_logits(bare, model, tokenizer), next_logits(pack, model, tokenizer))
    with pytest.raises(kvpack.PackError, match="--no-text"):
        _ = bare.parts[0].token_ids


def test_every_stage_reports_from_start_to_end(model, tokenizer):
    stages = {}
    kvpack.build(
        model, tokenizer, TEXT, progress=lambda stage, done, total: stages.setdefault(stage, []).append(done / total)
    )
    assert len(stages) == 5
    assert all(shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1) for shares in stages.values())


@pytest.mark.parametrize("ratio", [0, -1, 5, 20, float("nan"), True, "0.2"])
def test_a_bad_ratio_is_refused_with_advice(ratio):
    with pytest.raises(kvpack.OptionError, match=r"use 0\.2"):
        make_settings(ratio=ratio)


@pytest.mark.parametrize("text", ["", " \n", b"bytes", "lone \ud800"], ids=range(4))
def test_what_is_not_text_is_refused(model, tokenizer, text):
    with pytest.raises(kvpack.DocumentError):
        kvpack.build(model, tokenizer, text)
