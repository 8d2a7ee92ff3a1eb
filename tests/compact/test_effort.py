import pytest
import torch

import kvpack
from kvpack.compact import fitting
from kvpack.compact.fidelity import LESSON_TOKENS, Exchange, Lesson, divergence, follow
from kvpack.compact.settings import Effort, effort_for, make_settings
from tests.tiny import QUESTIONS, TEXT, slots_of, tiny_model


def kl_of(pack, model, tokenizer):
    return kvpack.evaluate(model, tokenizer, pack, QUESTIONS).packs[0].kl


@pytest.mark.slow
def test_the_best_effort_loses_least(pack, model, tokenizer, kernels):
    fast, best = (kvpack.build(model, tokenizer, TEXT, effort=effort) for effort in ("fast", "best"))
    assert kl_of(best, model, tokenizer) < 0.9 * min(kl_of(each, model, tokenizer) for each in (pack, fast))
    assert fast.header.num_slots == best.header.num_slots == pack.header.num_slots
    assert best.header.settings.effort == "best"


@pytest.mark.parametrize(("family", "bits"), [("gemma2", 16), ("gpt_oss", 4)])
def test_distilling_lowers_the_kl_even_in_inference_mode_and_leaves_no_gradient(tokenizer, family, bits, monkeypatch):
    monkeypatch.setattr(fitting, "DISTIL_BELOW_FIDELITY", 1)
    monkeypatch.setattr(Effort, "refine_steps_at", lambda *_: 40)
    model, distil, kls = tiny_model(family), fitting.distil, []

    def judged(probed, slots, *arguments):
        def on_lessons(model, context, _=None):  # What a random model learns hardly carries over to other questions.
            lessons = probed.answers.lessons
            return float(torch.cat(list(map(Lesson.divergence, lessons, follow(model, context, lessons)))).mean())

        monkeypatch.setattr(fitting, "mean_kl", on_lessons)
        moved = distil(probed, slots, *arguments)
        kls.extend(on_lessons(model, probed.context_with(each)) for each in (slots, moved))
        return moved

    monkeypatch.setattr(fitting, "distil", judged)
    with torch.inference_mode():
        kvpack.build(model, tokenizer, TEXT, ratio=0.05, effort="best", bits=bits)
    before, after = kls
    assert after < before
    assert all(weight.grad is None for weight in model.parameters())


def test_weights_made_in_inference_mode_are_refused_before_the_work(tokenizer):
    with torch.inference_mode():
        model = tiny_model()
    with pytest.raises(kvpack.ModelError, match="inference_mode"):
        kvpack.build(model, tokenizer, TEXT, effort="best")


def test_a_lesson_keeps_the_kl_of_a_peaked_distribution():
    logits, noise = torch.randn(2, 5, 4 * LESSON_TOKENS, generator=torch.Generator().manual_seed(0))
    full, other = (6 * logits).log_softmax(-1), (6 * logits + noise).log_softmax(-1)
    kl = Lesson.of(Exchange([1], [1] * 5, full)).divergence(other)
    torch.testing.assert_close(kl, divergence(full, other), atol=1e-3, rtol=0)


def test_expected_questions_are_answered_more_faithfully(pack, model, tokenizer):
    told = kvpack.build(model, tokenizer, TEXT, questions=QUESTIONS)
    assert kl_of(told, model, tokenizer) < 0.95 * kl_of(pack, model, tokenizer)


def test_gold_answers_and_the_order_of_expected_questions_leave_no_trace(model, tokenizer):
    with_gold = [kvpack.Question(question, ("Idra",)) for question in reversed(QUESTIONS)]
    first, second = (kvpack.build(model, tokenizer, TEXT, questions=each) for each in (QUESTIONS, with_gold))
    assert first.header == second.header


@pytest.mark.parametrize("recent", [1, 20, 39])
def test_recent_tokens_stay_exact_within_the_budget(pack, exact, model, tokenizer, recent):
    kept = kvpack.build(model, tokenizer, TEXT, keep_recent=recent, bits=32)
    assert kept.header.num_slots == pack.header.num_slots
    ours, full = (each.where(each.origins >= len(TEXT) - recent) for each in map(slots_of, (kept, exact)))
    torch.testing.assert_close(vars(ours), vars(full), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_recent": 40}, "ratio of at least 0.21"),
        ({"keep_recent": -1}, "0 or more"),
        ({"effort": "most"}, "fast, standard or best"),
        ({"questions": "Why?"}, "must be a list"),
        ({"questions": ["Why? " * 100]}, "Shorten it"),
        ({"questions": [f"{n}?" for n in range(1001)]}, "up to 1,000"),
    ],
)
def test_bad_options_name_the_remedy(model, tokenizer, options, message):
    with pytest.raises(kvpack.OptionError, match=message):
        kvpack.build(model, tokenizer, TEXT, **options)


def test_a_short_text_is_quoted_whole_in_a_pass_of_its_own(tokenizer):
    model, masks = tiny_model(), []
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs.get("attention_mask")), with_kwargs=True
    )
    kvpack.build(model, tokenizer, TEXT)
    masks = [mask for mask in masks if mask is not None]
    (quoted,) = (mask for mask in masks if mask.shape[1] > len(TEXT))
    assert len(quoted) == 1


@pytest.mark.parametrize("ratio", [0.2, 0.05, 0.02])
@pytest.mark.parametrize(("effort", "lengths"), [("fast", [1000, 3000]), ("standard", [3000]), ("best", [])])
def test_a_predictor_changes_a_build_only_where_probes_do_not_cover_the_text(effort, lengths, ratio):
    settings = make_settings(effort=effort, ratio=ratio)
    changed = [each for each in (200, 1000, 3000) if effort_for(settings, each, True) != effort_for(settings, each)]
    assert changed == lengths
