"""An answer is told how to answer, is led to its evidence and its end, and is marked where nothing supports it."""

import json
from pathlib import Path

import pytest
import torch

import kvpack
from kvpack.ask.answering import Guide
from kvpack.ask.answers import hard_terms, missing_from
from kvpack.ask.focusing import Evidence, find_evidence
from kvpack.ask.hits import Hit
from kvpack.ask.parts import CachedSlots
from kvpack.documents.passages import Passage
from kvpack.engines.context import Focus
from kvpack.engines.decoding import Sampling, Turn, run
from kvpack.engines.engine import Plan, Segment
from kvpack.engines.prompt import Prompt
from kvpack.search import models
from kvpack.search.wording import form_of, instructed
from kvpack.search.words import GAIN, find_cell, is_english
from tests.tiny import TEXT, tiny_model

TABLE = """Costs, in thousands:

|  | Year to June |  |
|---|---|---|
|  | 2019 | 2018 |
| Other costs (note 2) | 27.0 | 31.5 |
| Total other costs | 166.3 | 513.3 |
"""
STEPS = "1. Ring the helpdesk.\n2. Change your password.\n3. Fill in the form.\n\n"
RUNBOOK = f"Laptops are insured.\n\n## Lost laptop\n\n{STEPS}Loan laptops are at reception. Dogs are not allowed."


@pytest.mark.parametrize(
    ("form", "questions"),
    {
        "fact": ["who does first aid", "hotel limit london", "Can you tell me the rate?", "Is it rail or air?"],
        "yes or no": ["can i bring my dog", "Isn't parking free?", "It dropped at noon, is that normal"],
        "steps": ["How do I claim expenses?", "walk me through a refund", "List the attendees"],
        "several": ["Who is the captain? What does a ticket cost?"],
        "free": ["Thanks!", "Summarise this.", "Explain the fares", "Give the fares in three bullet points", "a" * 500],
    }.items(),
)
def test_the_wording_tells_what_kind_of_answer_is_wanted(form, questions):
    assert [form_of(question) for question in questions] == [form] * len(questions)


def test_a_list_is_asked_for_only_where_the_text_has_one_and_another_language_is_kept():
    assert ["List" in instructed("How do I pay?", "steps", has_list=own) for own in (True, False)] == [True, False]
    others = ["Wie viele Urlaubstage hat ein Mitarbeiter?", "¿Quién es el capitán?", "船长是谁？", "Кто капитан?"]
    assert not any(map(is_english, others)) and all(map(is_english, ["bike shed code", "Who is van der Berg to us?"]))
    assert "language of the question" in instructed(others[0], "fact", has_list=False)


@pytest.mark.parametrize(
    ("options", "is_told"),
    [({}, True), ({"focus": False}, False), ({"messages": [{"role": "system", "content": "Be long."}]}, False)],
)
def test_the_instruction_gives_way_to_the_user_s_own(session, tokenizer, options, is_told):
    inputs = session.prepare("Who is the captain?", **{"focus": True} | options)
    assert ("one short sentence" in tokenizer.decode(inputs["input_ids"][0])) == is_told


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What were the other costs in 2018?", "31.5"),
        ("total other costs for 2019", "166.3"),
        ("What are the other costs?", None),
        ("What was the profit in 2019?", None),
    ],
)
def test_a_cell_is_found_by_its_row_and_its_column(question, expected):
    cell = find_cell(TABLE, question)
    assert (cell and TABLE[slice(*cell.span)]) == expected


@pytest.fixture
def evidence(monkeypatch):
    """Finds the evidence in a text, with a reader that takes these words."""

    def evidence(text, question, words, margin=8.0):
        def read(query, passage):
            start = passage.index(words)
            return models.Reading((start, start + len(words)), 1.0, margin, ((start, 1.0),))

        monkeypatch.setattr(models, "read", read)
        hit = Hit(0, 0, None, 0.0, ((1.0, Passage(text.strip(), None, None)),), queries=(question,))
        return find_evidence([text], [hit], form_of(question), "", by_meaning=True)

    return evidence


def test_focus_goes_to_the_sentence_that_the_reader_takes_though_it_shares_no_word(evidence):
    found = evidence(TEXT, "who's the skipper", "Idra Vell")
    ((start, end, gain),) = found.focus[0]
    assert (TEXT[start:end].strip(), gain) == ("Captain Idra Vell has sailed it for nineteen years.", GAIN)
    assert (found.answer, found.is_open) == ("Idra Vell", False)


def test_a_procedure_gets_an_even_focus_on_all_its_steps(evidence):
    found = evidence(RUNBOOK, "my laptop is gone, what do i do", "Change your password")
    assert [RUNBOOK[start:end] for start, end, _ in found.focus[0]] == [STEPS] and found.is_list and not found.answer


def test_a_question_that_the_passage_leaves_open_is_marked_and_leans_nowhere(evidence):
    found = evidence(TEXT, "Who built it?", "Idra Vell", margin=-20)
    assert found.is_open and not found.answer
    assert evidence(RUNBOOK, "Can I take a sabbatical?", "Laptops", margin=-7).is_open
    assert not evidence(RUNBOOK, "Are dogs allowed?", "Dogs", margin=-7).is_open


def guide_for(tokenizer, evidence, question):
    guide, prompt = Guide(evidence, form_of(question), question, Prompt(tokenizer), {0}), Prompt(tokenizer)

    def lean_after(text):
        guide.follow(text)
        return {tokenizer.decode(token) if token else "stop" for token in guide.logit_bias(prompt.text(text))}

    return guide, lean_after


def test_an_answer_leans_to_its_words_until_it_has_them_and_loses_its_focus_with_its_sentence(tokenizer):
    guide, lean_after = guide_for(
        tokenizer, Evidence([], "A ticket costs 14 crowns a day.", "14", 1.0), "Ticket price?"
    )
    leans = [lean_after(text) for text in ("", "It is", "It is ", "It is 1", "It is 14")]
    assert leans == [{" ", "1"}, {" "}, {"1"}, {"4"}, set()] and guide.is_focused
    assert lean_after("At 7:1") == {" "}  # It does not go on from the middle of another figure.
    assert lean_after("It is 14 crowns a day.") == {"stop"} and not guide.is_focused


def test_a_procedure_keeps_its_focus_to_its_last_step(tokenizer):
    guide, lean_after = guide_for(tokenizer, Evidence([], STEPS, is_list=True), "How do I report it stolen?")
    assert lean_after("1. Ring the helpdesk.") == set() and guide.is_focused
    assert lean_after(STEPS.strip()) == {"stop"} and not guide.is_focused


def test_negative_evidence_leans_to_no(tokenizer):
    cases = [("Dogs are not allowed.", "Are dogs allowed?"), ("Dogs are welcome.", "Are dogs allowed?")]
    leans = [guide_for(tokenizer, Evidence([], text), question)[1]("") for text, question in cases]
    assert ["N" in each for each in leans] == [True, False]


@torch.no_grad()
def test_a_turn_that_drops_its_focus_leaves_the_others_theirs(session, pack, kernels):
    engine, (part,) = session.engine, pack.parts
    plan = Plan(tuple(pack.prefix_ids), (Segment(CachedSlots(part), 1.0, (Focus(0, 40, 5.0),)),), (5, 6))

    def second_logits(*keeps_focus):
        turns = [Turn(engine.contexts([plan])[0], plan.turn, Sampling((), 2)) for _ in keeps_focus]
        steps = run(engine.batch(), turns)
        next(steps)
        for turn, own in zip(turns, keeps_focus, strict=True):
            turn.is_focused = own
        return torch.stack(list(next(steps).values()))

    both = second_logits(True, False)
    torch.testing.assert_close(both, torch.cat([second_logits(True), second_logits(False)]), atol=1e-4, rtol=0)
    assert (both[0] - both[1]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("answer", "missing"),
    [
        ("It costs 1200.5 euros, says Idra Vell, for 4 days.", []),
        ("1. Order KTR6305.\n2. Wait four days.", []),
        ("The part is KTR-6350, and costs 120 euros.", ["KTR-6350", "120"]),
        ("Ask Captain Nemo. He takes five days.", ["Nemo", "five"]),
        ("It comes at 4:04.", ["4:04"]),
        ("Error KTR-630 is the same.", ["KTR-630"]),
    ],
)
def test_figures_codes_and_names_are_held_against_the_text(answer, missing):
    text = "Captain Idra Vell sells KTR-6305 for 1,200.50 euros, within four days."
    assert missing_from([text], hard_terms(answer)) == missing


@pytest.fixture
def says(monkeypatch, tokenizer):
    """Makes every answer this text."""

    def says(text):
        own = [*Prompt(tokenizer).text(text), tokenizer.eos_token_id]
        monkeypatch.setattr(Guide, "logit_bias", lambda self, token_ids: {own[len(token_ids)]: 1e4})

    return says


def test_an_unsupported_answer_is_marked_and_has_no_citation(run, says):
    run("build", "doc.txt", "--ratio", 1)
    for text, unsupported in (("A return ticket costs 14 crowns.", []), ("A return ticket costs 41 crowns.", ["41"])):
        says(text)
        record = json.loads(run("ask", ".", "What does a ticket cost?", "--json").out)
        assert (record["text"], record["unsupported"]) == (text, unsupported)
        assert bool(record["citations"]) != bool(unsupported)
        assert ("Unsupported" in run("ask", ".", "What does a ticket cost?").err) == bool(unsupported)


def test_explain_shows_the_search_the_focus_and_why_a_question_was_declined(run):
    run("build", "doc.txt", "--ratio", 1)
    shown = run("ask", ".", "Who is the captain?", "--explain", "--max-new-tokens", 2).err
    assert 'The search for "Who is the captain?" found doc.txt' in shown and 'adds 2.0 to "Captain Idra' in shown
    declined = run("ask", ".", "Zeppelins?", "--explain")
    assert declined.status == 1 and "found nothing" in declined.err and "declined" in declined.err


def test_a_decline_shows_the_nearest_passages(run):
    Path("doc.txt").write_text("Error VPN-301 means that the certificate has expired.")
    run("build", "doc.txt", "--ratio", 1)
    result = run("ask", ".", "What does error VPN-502 mean?")
    assert result.status == 1 and "The nearest passages" in result.err and "VPN-301 means" in result.err


def test_python_stops_a_loop_by_default(session, says):
    says("Again. " * 30)
    assert session.ask("Who is the captain?").finish_reason == "loop"


def test_two_versions_that_are_both_named_as_packs_are_not_blended(tokenizer):
    text = "# Travel policy\n\nA hotel night may cost up to {} euros. Trains are second class. Taxis need a reason."
    packs = [
        kvpack.build(tiny_model(), tokenizer, text.format(fee), name=f"travel-policy-{year}.md", ratio=1)
        for year, fee in ((2023, 125), (2024, 140))
    ]
    (source,) = (
        kvpack.Session(kvpack.compose(packs), tiny_model(), tokenizer).ask("Hotel cost?", max_new_tokens=1).sources
    )
    assert (source.name, source.other_versions) == ("travel-policy-2024.md", ("travel-policy-2023.md",))


def test_a_pack_of_one_part_needs_no_search_model_unless_that_is_asked_for(pack, model, tokenizer, monkeypatch):
    def fetch(name, progress, file):
        raise OSError

    monkeypatch.delenv("KVPACK_RETRIEVER")
    monkeypatch.setattr(models, "_loaded", {})
    monkeypatch.setattr(models, "_fetch", fetch)
    assert kvpack.Session(pack, model, tokenizer).ask("Who is the captain?", max_new_tokens=1).sources
    with pytest.raises(kvpack.ModelError, match="Cannot get"):
        kvpack.Session(pack, model, tokenizer).ask("Who is the captain?", retriever="hybrid")
