import math

import pytest
import torch

import kvpack
from kvpack.ask import answering
from kvpack.ask.focusing import Evidence
from kvpack.ask.order import Tour, beside_event
from kvpack.ask.parts import CachedSlots
from kvpack.engines.decoding import Sampling, Turn, run
from kvpack.engines.engine import Plan, Segment
from kvpack.engines.prompt import Prompt
from kvpack.search.wording import event_beside, events_in
from tests.tiny import tiny_model

SENTENCES = [
    "Mara lit the lantern on the quay.",
    "A storm tore the sails from the ferry.",
    "The miller hid his silver in a sack.",
    "Wolves crossed the frozen river.",
    "The queen pardoned the smuggler.",
    "Everyone danced until morning.",
]


@pytest.fixture(scope="module")
def story(tokenizer):
    return kvpack.build(tiny_model(), tokenizer, " ".join(SENTENCES), part_tokens=80, ratio=1, effort="fast")


@pytest.fixture
def plan_for(story, model, tokenizer, monkeypatch):
    plans, start = [], answering.AnswerWriter.__init__
    monkeypatch.setattr(answering.AnswerWriter, "__init__", lambda *a: plans.append(a[2]) or start(*a))

    def plan_for(question, **options):
        kvpack.Session(story, model, tokenizer).ask(question, max_new_tokens=1, **options)
        return plans[-1]

    return plan_for


@pytest.mark.parametrize(
    ("question", "beside", "events"),
    [
        ("What happened after the storm?", ("the storm?", 1), []),
        ("What did Mara do just before she left?", ("she left?", -1), []),
        ("What is the notice period after probation?", None, []),
        ("Which came first: the storm or the dance?", None, ["the storm", "the dance?"]),
        ("Did the storm come before or after the dance?", None, ["the storm", "the dance?"]),
        ("Is the fee due before delivery?", None, []),
        ("Which is cheaper, the bus or the train?", None, []),
    ],
)
def test_questions_on_order_are_recognised(question, beside, events):
    assert (event_beside(question), events_in(question)) == (beside, events)


@pytest.mark.parametrize(("direction", "row", "expected"), [(1, 1, SENTENCES[3:5]), (-1, 0, SENTENCES[1::-1])])
def test_an_event_at_a_cut_is_followed_into_the_neighbouring_part(direction, row, expected):
    texts = [" ".join(SENTENCES[:3]), " ".join(SENTENCES[2:5])]
    found, spans = beside_event(texts, "the miller hid the silver", direction)
    assert (found, [texts[row][start:end].strip() for start, end, _ in spans]) == (row, [*expected, SENTENCES[2]])
    assert spans[0].gain > spans[-1].gain


def test_what_follows_an_event_gets_the_focus(story, model, tokenizer):
    whole = kvpack.build(model, tokenizer, " ".join(SENTENCES), ratio=1)
    answer = kvpack.Session(whole, model, tokenizer).ask("What happened after the storm?", max_new_tokens=1)
    assert f'The focus adds 2.0 to "{SENTENCES[2]}".' in answer.explanation


def test_two_events_are_quoted_in_the_order_of_the_document(plan_for, tokenizer):
    question = "Which happened first: the queen pardoned the smuggler, or a storm tore the sails?"
    assert f"1. {SENTENCES[1]}\n2. {SENTENCES[4]}" in tokenizer.decode(plan_for(question).turn)
    for plan in (plan_for(question, focus=False), plan_for("Which came first: the storm, or the coronation?")):
        assert "in this order" not in tokenizer.decode(plan.turn)


def test_parts_that_are_read_as_text_stand_in_their_order(plan_for, tokenizer):
    text = tokenizer.decode(plan_for("?", parts=[2, 0, 1], exact=True).segments[0].content)
    assert text.index("Mara") < text.index("miller") < text.index("Wolves")


def test_only_a_whole_summary_is_retold(plan_for):
    questions = ["Summarise this.", "What is the plot?", "Summarise this in one sentence.", "Who hid the silver?"]
    assert [plan_for(each).route.is_retold for each in questions] == [True, True, False, False]


@pytest.mark.parametrize("num_parts", [2, 5, 16])
def test_a_summary_passes_each_part_once_and_then_ends(tokenizer, num_parts):
    guide = answering.Guide(Evidence([]), "free", "", Prompt(tokenizer), [2], Tour(num_parts, 256))
    text, passed = "", []
    assert guide.log_weights is None
    while guide.logit_bias([0])[2] < 0:
        passed += [part for part, own in enumerate(guide.log_weights or ()) if own > -5]
        for more in ("They go", " on.", "\n"):
            guide.follow(text := text + more)
    assert passed == list(range(num_parts))


@pytest.mark.parametrize("engine", ["transformers", "native"])
def test_an_answer_follows_the_weights_that_it_is_given_on_its_way(tmp_path, tokenizer, engine):
    model = tiny_model(head_dim=16, intermediate_size=64)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    pack = kvpack.build(*kvpack.load_model(str(tmp_path)), " ".join(SENTENCES[:4]), part_tokens=100, ratio=1)
    session = kvpack.Session(pack, engine=engine)
    parts = tuple(Segment(CachedSlots(part)) for part in pack.parts)
    (context,) = session.engine.contexts([Plan(tuple(pack.prefix_ids), parts)])

    def second_logits(log_weights):
        turn = Turn(context, [40, 41], Sampling((), 2))
        steps = run(session.engine.batch(), [turn])
        next(steps)
        turn.log_weights = log_weights
        return torch.as_tensor(next(steps)[0])

    even = (-math.log(len(pack.parts)),) * len(pack.parts)
    torch.testing.assert_close(second_logits(even), second_logits(None))
    assert not torch.allclose(second_logits((0.0, *[-12.0] * len(even[1:]))), second_logits(None), atol=0.01)
