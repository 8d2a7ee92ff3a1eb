import pytest
import torch

import kvpack
from kvpack.ask.answering import Guide
from kvpack.compact import probing
from kvpack.evaluation import fidelity
from kvpack.search.wording import form_of, instructed
from tests.tiny import QUESTIONS, TEXT, tiny_model, whole_prompt


@torch.no_grad()
def test_every_measure_equals_its_definition_on_the_stock_model(pack, pack_path, model, stock, tokenizer, monkeypatch):
    monkeypatch.setattr(fidelity, "BATCH_QUESTIONS", 2)
    full, packed, cut, none = kvpack.evaluate(model, tokenizer, pack, QUESTIONS, focus=False).scores
    start, end = len(pack.prefix_ids), len(pack.prefix_ids) + len(TEXT)
    for score, kept in [(full, len(TEXT)), (cut, -(-len(TEXT) // 5)), (none, 0)]:
        rows = []
        for question, outcome in zip(QUESTIONS, score.outcomes, strict=True):
            prompt = whole_prompt(pack, kvpack.Session(pack, model, tokenizer).prepare(question))
            shorter = torch.cat([prompt[:, : start + kept], prompt[:, end:]], dim=1)
            answer, own = (stock.generate(ids, max_new_tokens=32)[:, ids.shape[1] :] for ids in (prompt, shorter))
            assert outcome.answer == tokenizer.decode(own[0], skip_special_tokens=True)
            p, q = (
                stock(torch.cat([ids, answer[:, :-1]], dim=1)).logits[0, -answer.shape[1] :].log_softmax(-1)
                for ids in (prompt, shorter)
            )
            rows.append(
                torch.stack([(p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1), q.gather(1, answer.T)[:, 0]])
            )
        kl, agreement, log_prob = torch.cat(rows, dim=1).mean(dim=1).tolist()
        expected = (kl, agreement, torch.e**-log_prob)
        assert (score.kl, score.top1_agreement, score.perplexity) == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert score.bytes == (start + kept) * 4 * 8 * 2 * 2
    assert (full.fidelity, packed.fidelity, none.fidelity) == (1, 1 - packed.kl / none.kl, 0)
    assert packed.bytes == pack_path.stat().st_size
    assert packed.accuracy is None


@pytest.mark.parametrize("options", [{}, {"system": "Be brief."}], ids=str)
def test_questions_are_put_as_ask_puts_them(model, tokenizer, monkeypatch, options):
    monkeypatch.setattr(Guide, "logit_bias", lambda *_: {})
    monkeypatch.setattr(Guide, "is_focused", True)
    pack = kvpack.build(model, tokenizer, TEXT, **options)
    asked = kvpack.Session(pack, model, tokenizer).ask_many(QUESTIONS, max_new_tokens=32)
    focused, bare = (kvpack.evaluate(model, tokenizer, pack, QUESTIONS, focus=each).packs[0] for each in (True, False))
    assert [each.answer for each in focused.outcomes] == [each.text for each in asked]
    assert focused.outcomes != bare.outcomes


def test_without_questions_it_repeats_the_estimate_without_its_margin(model, tokenizer, monkeypatch):
    monkeypatch.setattr(probing, "HELD_BACK_TOKENS", 32)
    pack = kvpack.build(model, tokenizer, TEXT)
    evaluation = kvpack.evaluate(model, tokenizer, pack)
    assert evaluation.used_probes
    assert 1.1 * (1 - evaluation.packs[0].fidelity) == pytest.approx(1 - pack.fidelity, abs=1e-3)


def test_accuracy_counts_only_questions_with_gold_answers(exact, model, tokenizer):
    answer = kvpack.Session(exact, model, tokenizer).ask("Why?", max_new_tokens=32).text
    questions = [kvpack.Question("Why?", (answer,)), kvpack.Question("Who?", ("Idra Vell",)), "When?"]
    assert kvpack.evaluate(model, tokenizer, exact, questions).packs[0].accuracy == 0.5


def test_a_sweep_studies_once_for_each_effort_and_measures_the_packs_that_build_makes(
    pack, model, tokenizer, monkeypatch
):
    calls, make_probes = [], probing.make_probes
    monkeypatch.setattr(probing, "make_probes", lambda *args, **kwargs: calls.append(1) or make_probes(*args, **kwargs))
    swept = kvpack.sweep(model, tokenizer, TEXT, [0.2, 1, 0.05], QUESTIONS)
    assert calls == [1, 1]
    assert [(score.kind, score.ratio) for score in swept.scores] == [
        *[("full", 1), ("pack", 1), ("pack", 0.2), ("cut", 0.2), ("pack", 0.05), ("cut", 0.05), ("none", 0)]
    ]
    assert swept.packs[1].outcomes == kvpack.evaluate(model, tokenizer, pack, QUESTIONS).packs[0].outcomes


def test_another_model_is_refused(pack, tokenizer):
    with pytest.raises(kvpack.ModelMismatchError):
        kvpack.evaluate(tiny_model(seed=1), tokenizer, pack)


def test_ordinary_rag_is_the_stock_model_on_the_best_passages_with_the_best_last(model, stock, tokenizer):
    texts = ["The captain is Idra.", "A captain and a cook sail, among many other sailors.", "Fog."]
    packs = kvpack.compose([kvpack.build(model, tokenizer, text, ratio=1, effort="fast") for text in texts])
    questions = [kvpack.Question(question, ("Idra",)) for question in ("Who is the captain?", "Fog?")]
    session = kvpack.Session(packs, model, tokenizer)
    _, one, two, no_model = kvpack.compare_with_rag(session, questions, passages=[1, 2], max_new_tokens=32)
    assert (no_model.answers, no_model.accuracy) == ((texts[0], texts[2]), 0.5)
    cases = [(one, 0, texts[0]), (two, 0, f"{texts[1]}\n\n{texts[0]}"), (two, 1, texts[2])]
    for way, row, context in cases:
        worded = instructed(questions[row].question, form_of(questions[row].question), has_list=False)
        turn = [{"role": "user", "content": f"{context}\n\n{worded}"}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        written = stock.generate(**inputs, max_new_tokens=32)[0, inputs["input_ids"].shape[1] :]
        assert way.answers[row] == tokenizer.decode(written, skip_special_tokens=True)


def test_f1_is_that_of_the_closest_gold_answer():
    assert kvpack.Question("Who?", ("Osk", "the captain Idra Vell")).f1("Idra Vell, I think.") == pytest.approx(4 / 7)
