import pytest

import kvpack
from kvpack import Answer, Question
from kvpack.ask.answers import NO_MATCH
from kvpack.ask.options import Options
from kvpack.evaluation.exam import Reply, first_sentence, mark
from kvpack.evaluation.rag import find_passages

FACT, NO = Question("Who?", ("Idra",)), Question("Is it?", ("no",))
CELL = Question("And in 2019?", ("6,106",), wrong=("$5,687", "2019", "6,106", "4"))
STEPS = Question("How?", kind="steps", points=("untie", ("row", "sail")))
EARLIER = ({"role": "user", "content": "When was the oven built?"}, {"role": "assistant", "content": "In 1911."})


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ("It is 3.5 metres.", " Or more."),
        ("Mr. Vell and J. R. Osk of the U.S. Navy did.", " So it says."),
        ("1. Untie the boat.", "\n2. Row."),
        ("Do this:\n\n1. Untie the boat", "\n2. Row."),
        ("It costs 4.", " 5 is too much."),
        ("It is No. 5, of Jan. 3.", " Yes."),
        ('He said "Go."', " She went."),
        ("Vell Ltd. owns it!", " Yes."),
        ("It is 20 °C.", " That is warm."),
        ("二十七天。", "每年。"),
        ("", ""),
    ],
)
def test_where_the_first_sentence_ends(first, rest):
    assert first_sentence(first + rest) == first


@pytest.mark.parametrize(
    ("question", "text", "is_right"),
    [
        (FACT, "Capt. Idra. She sails.", True),
        (FACT, "The captain does. She is Idra.", False),
        (NO, "It is not known. No, and yes.", True),
        (NO, "Yes, there is no doubt.", False),
        (NO, "Nobody knows.", False),
        (CELL, "In 2019 it was $6106, or 4.5%.", True),
        (CELL, "It was 6,106. Before, it was 5,687.", False),
        (STEPS, "1. Untie it.\n2. Sail.", True),
        (STEPS, "1. Untie it.", False),
        (Question("Sum up.", ("Idra",), "summary"), "A ferry sails. Idra steers.", True),
    ],
)
def test_each_kind_has_its_rule(question, text, is_right):
    marks = mark(question, Reply(text, 9, has_ended=True))
    assert (marks.is_right, marks.is_usable) == (is_right, is_right)


@pytest.mark.parametrize(
    ("text", "has_ended", "is_usable"),
    [
        ("Idra.", False, False),
        ("Idra is the captain of the old ferry. IDRA is the captain of the old ferry!", True, False),
        ("Idra is the captain of the ferry. Idra is the captain of the ferry.", True, True),
    ],
)
def test_a_usable_answer_ends_and_has_no_eight_words_twice(text, has_ended, is_usable):
    marks = mark(FACT, Reply(text, 9, has_ended))
    assert (marks.is_right, marks.runs_on, marks.is_usable) == (True, not is_usable, is_usable)


@pytest.fixture
def session(model, tokenizer):
    texts = ["The oven was built in 1911. It burns gas.", "The ferry is steered by Idra.", "Fog."]
    packs = [kvpack.build(model, tokenizer, text, ratio=1, effort="fast") for text in texts]
    return kvpack.Session(kvpack.compose(packs), model, tokenizer)


def test_open_questions_are_scored_apart_and_each_question_has_its_room_and_its_turns(session, monkeypatch):
    written = {
        "Who?": Answer("Idra.", (), "stop", (1, 2)),
        "Who else?": Answer("Idra.", (), "loop", (1, 2, 3, 4), unsupported=("Idra",)),
        "How?": NO_MATCH,
        "Why?": Answer("So.", (), "stop", (1,), is_open=True),
        "When?": Answer("Now.", (), "stop", (1,)),
    }
    calls = []

    def ask_many(questions, messages, max_new_tokens):
        calls.append((questions, messages, max_new_tokens))
        return [written[question] for question in questions]

    monkeypatch.setattr(session, "ask_many", ask_many)
    follow_up, left_open = (
        Question("Who else?", ("Idra",), messages=EARLIER),
        [Question("Why?", ()), Question("When?", ())],
    )
    packs, _ = kvpack.compare_with_rag(session, [FACT, follow_up, STEPS, *left_open], passages=[], timed=False)
    assert calls == [(["Who?", "Why?", "When?"], (), 96), (["Who else?"], EARLIER, 96), (["How?"], (), 192)]
    shares = (packs.accuracy, packs.right, packs.run_on, packs.declined, packs.declined_or_marked)
    assert shares == pytest.approx((1 / 3, 2 / 3, 1 / 3, 1 / 3, 2 / 3))
    assert (packs.open_passed, packs.answer_tokens, packs.first_token_seconds) == (0.5, 3, None)


def test_rag_has_the_search_of_the_packs_for_follow_ups_and_double_questions(session):
    def found(question, count):
        return sorted(text[:8] for text in find_passages(session.documents, Options(top_k=2), question, count))

    assert found(Question("Tell me more.", messages=EARLIER), 1) == ["The oven"]
    assert found(Question("When was the oven built? Who steers the ferry?"), 2) == ["The ferr", "The oven"]
