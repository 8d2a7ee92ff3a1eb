"""Focus is a bias on the slots of the sentences that match, and citations name the sentences that an answer has."""

import pytest
import torch

import kvpack
from kvpack.ask.answers import ReadText, cite
from kvpack.ask.focusing import find_evidence
from kvpack.ask.hits import Hit
from kvpack.search.wording import instructed
from kvpack.search.words import GAIN, split_sentences
from tests.tiny import QUESTIONS, TEXT, tiny_model, whole_prompt

CAPTAIN = "Captain Idra Vell has sailed it for nineteen years.\n\n"


def gains(text, *queries):
    evidence = find_evidence([text], [Hit(0, 0, None, queries=queries)], "fact", "", by_meaning=False)
    return {text[start:end]: gain for start, end, gain in evidence.focus[0]}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_focus_equals_the_stock_model_with_that_bias_in_its_mask(family, tokenizer, kernels):
    model, stock = tiny_model(family), tiny_model(family, attn_implementation="eager")
    pack = kvpack.build(model, tokenizer, TEXT, ratio=1, bits=32)
    inputs = kvpack.Session(pack, model, tokenizer).prepare("Who is the captain?", focus=True)
    ids, first = whole_prompt(pack, inputs), len(pack.prefix_ids) + TEXT.index(CAPTAIN)  # A token is a character.
    mask = torch.full((ids.shape[1], ids.shape[1]), -torch.inf).triu(1)
    mask[-inputs["input_ids"].shape[1] :, first : first + len(CAPTAIN)] = GAIN
    expected = stock(ids, attention_mask=mask[None, None]).logits[0, -1]
    torch.testing.assert_close(model(**inputs).logits[0, -1], expected, atol=2e-4, rtol=0)
    assert (expected - stock(ids).logits[0, -1]).abs().max() > 0.05


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_each_row_of_a_batch_has_its_own_focus_on_the_shared_slots(family, tokenizer, kernels):
    model = tiny_model(family, head_dim=32)
    packs = kvpack.compose([kvpack.build(model, tokenizer, text, effort="fast") for text in (TEXT, "Fog. A ticket.")])
    for reader in (kvpack.compose(packs.parts[:1]), packs):
        session = kvpack.Session(reader, model, tokenizer)
        alone = [session.ask(question, max_new_tokens=12) for question in QUESTIONS]
        assert session.ask_many(QUESTIONS, max_new_tokens=12) == alone
        assert session.ask_many(QUESTIONS, max_new_tokens=12, focus=False) != alone
    assert packs._cache.num_loads == 1


def test_each_question_of_a_turn_lights_its_own_sentence():
    assert gains(TEXT, "Who is the captain?") == {CAPTAIN: GAIN}
    assert gains(TEXT, "Who is the captain?", "Fog?") == {CAPTAIN: GAIN, "In fog the crossing is cancelled.": GAIN}


def test_a_stray_word_or_a_tie_among_many_sentences_gets_little_or_no_focus():
    assert gains(TEXT, "Which zeppelin, glider or rocket beats a captain?") == {CAPTAIN: pytest.approx(GAIN * 2 / 3)}
    assert gains("".join(f"Dan met Blote on day {day}. " for day in range(9)), "What are Dan and Blote like?") == {}


@pytest.mark.parametrize(
    "question", ["Summarise this.", "What happens to the captain throughout the story?", "Thanks!"]
)
def test_a_question_on_the_whole_document_is_answered_as_without_focus(session, question):
    focused, plain = (session.ask(question, max_new_tokens=16, focus=focus) for focus in (True, False))
    assert focused == plain


def test_a_pack_without_text_answers_without_focus_or_citations(model, tokenizer):
    pack = kvpack.build(model, tokenizer, TEXT, effort="fast", keep_text=False)
    session, worded = kvpack.Session(pack, model, tokenizer), instructed(QUESTIONS[0], "fact", has_list=False)
    answer = session.ask(QUESTIONS[0], max_new_tokens=8)
    assert answer == session.ask(worded, max_new_tokens=8, focus=False) and not answer.citations


def test_sentences_end_neither_at_an_initial_nor_at_a_wrapped_line():
    wrapped = "J. Vell pays approx. ten crowns a year to the harbour of\nOrrin. "
    expected = [wrapped, "Why?\n", "Fares\n", f"| {'long ' * 12}|\n", "| row |\n", "守钟人住在河边。", "钟楼。"]
    assert split_sentences("".join(expected)) == expected


@pytest.fixture(scope="module")
def manual(tokenizer):
    fares = TEXT.index("A return")
    document = kvpack.Document(TEXT, "ferry.pdf", pages=(0, fares), headings=(kvpack.Heading(fares, 1, "Fares"),))
    pack = kvpack.build(tiny_model(), tokenizer, document, ratio=1, part_tokens=128)
    return [ReadText(part.source, pack.header, part.text) for part in pack.parts]


def test_an_answer_cites_the_sentences_that_have_its_words(manual):
    answer = "A return ticket is 14 crowns. Zebras graze. Idra Vell has sailed for years."
    citations = cite(manual, "What does a ticket cost?", answer)
    assert [(each.name, each.passage.page, each.passage.heading, each.quote) for each in citations] == [
        ("ferry.pdf", 2, "Fares", "A return ticket costs 14 crowns, and bicycles travel free."),
        ("ferry.pdf", 1, None, CAPTAIN.strip()),
    ]
    assert all(each.quote in each.passage.text for each in citations)


def test_an_answer_that_the_document_does_not_have_cites_nothing(manual):
    assert cite(manual, "Who is the captain?", "The captain is Nemo.") == ()
    assert cite(manual, "Do bicycles travel free?", "Yes.")[0].passage.page == 2


def test_a_light_verb_draws_no_focus():
    assert gains("Employees have 25 days of leave. Interns get less.", "How much holiday do I get?") == {}
