"""Which parts a question reads. Each case runs with the search by words, and with the real search models."""

from pathlib import Path

import pytest

import kvpack
from kvpack.ask import routing
from kvpack.ask.options import Options
from kvpack.ask.routing import Router
from kvpack.search import wording
from tests.tiny import tiny_model

TEXTS = {
    "hr/leave.md": "---\nteam: hr\nyear: 2024\ntags: [staff, no]\n---\nStaff get 27 days of paid annual leave. "
    "Requests for leave are approved by the line manager.",
    "hr/salaries.md": "---\nteam: hr\nyear: 2023\n---\nSalaries are paid on the last Friday of each month.",
    "office.txt": "The office opens at eight. Parking is allowed behind the building. Visitors sign in at reception.",
    "expenses.txt": "Train tickets are refunded within ten days. Claims are approved by the finance team. "
    "The same rules apply to contractors too.",
}
LEAVE = "How many days of paid leave do staff get?"
WORDS = ("anchor", "barrel", "compass", "drum")


@pytest.fixture(scope="module")
def library(tokenizer, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("packs"), tiny_model()
    for name, text in TEXTS.items():
        fields = {"team": "finance"} if name == "expenses.txt" else {}
        pack = kvpack.build(model, tokenizer, text, name=name, fields=fields, ratio=1, effort="fast")
        pack.save(folder / f"{Path(name).name}.safetensors")
    return kvpack.Library(folder)


@pytest.fixture(scope="module")
def long(tokenizer):
    text = "".join(f"The {word} is kept on deck {number}. " * 3 + "\n\n" for number, word in enumerate(WORDS))
    return kvpack.build(tiny_model(), tokenizer, text, name="stores", ratio=1, part_tokens=128, effort="fast")


@pytest.fixture(params=["words", pytest.param("hybrid", marks=pytest.mark.real)])
def retriever(request, monkeypatch):
    monkeypatch.setenv("KVPACK_RETRIEVER", request.param)


def route(documents, *turns, reply="Yes.", **options):
    messages = [
        {"role": role, "content": text} for turn in turns for role, text in (("user", turn), ("assistant", reply))
    ]
    return Router(documents, Options(**options)).route(messages[:-1])


def read(documents, *turns, **options):
    return [hit.source.name for hit in route(documents, *turns, **options).hits]


@pytest.mark.parametrize(
    "follow_up",
    [
        "Does that apply to me too?",
        "Why?",
        "Who approves it?",
        "Thanks!",
        "And interns?",
        "What was the outcome?",
        "I am new.",
    ],
)
def test_a_follow_up_stays_with_its_subject(library, retriever, follow_up):
    assert read(library, LEAVE, follow_up) == read(library, LEAVE, "Are you sure?", "OK", follow_up) == ["hr/leave.md"]


def test_a_new_subject_leaves_it_and_becomes_the_subject(library, retriever):
    turns = [LEAVE, "When does the office open?"]
    assert read(library, *turns) == read(library, *turns, "Is that true?") == ["office.txt"]


@pytest.mark.parametrize("joint", ["? W", ", and w", "?\n2. W"])
def test_two_questions_in_one_turn_read_both_documents_alike(library, retriever, joint):
    hits = route(library, f"{LEAVE[:-1]}{joint}hen are salaries paid?").hits
    assert [(each.source.name, each.weight) for each in hits] == [("hr/leave.md", 1), ("hr/salaries.md", 1)]
    assert "salaries" in hits[1].queries[0] and "salaries" not in hits[0].queries[0]


def test_small_talk_gets_a_reply_from_no_document(library, model, stock, tokenizer):
    answer = kvpack.Session(library, model, tokenizer).ask("Hello there!", max_new_tokens=6)
    turn = [{"role": "user", "content": "\n\nHello there!"}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    assert list(answer.token_ids) == stock.generate(**inputs, max_new_tokens=6)[0, -6:].tolist()
    assert (answer.sources, answer.finish_reason) == ((), "length")
    chat = kvpack.Session(library, model, tokenizer).chat(max_new_tokens=2)
    assert [len(chat.ask(turn).sources) for turn in ("Hi", LEAVE, "Thanks a lot!")] == [0, 1, 1]


@pytest.mark.parametrize("question", ["Summarise this.", "What is this document about?", "TL;DR please", "总结一下"])
def test_a_summary_joins_all_parts_alike_and_without_focus(long, retriever, question):
    found = route(long, question)
    assert found.way == "joined" and len(long.parts) > 2
    assert [(each.key, each.weight, each.queries) for each in found.hits] == [
        (at, 1, ()) for at in range(len(long.parts))
    ]


def test_a_summary_of_too_many_parts_asks_them_in_turn_beside_other_questions(long, model, tokenizer, monkeypatch):
    monkeypatch.setattr(routing, "MAX_JOINED_PARTS", 2)
    monkeypatch.setattr("kvpack.ask.planning.NOTE_TOKENS", 4)
    questions = ["Where is the drum?", "Summarise this."]
    drum, summary = kvpack.Session(long, model, tokenizer).ask_many(questions, max_new_tokens=4)
    assert drum == kvpack.Session(long, model, tokenizer).ask(questions[0], max_new_tokens=4)
    assert summary == kvpack.Session(long, model, tokenizer).ask(questions[1], all_parts=True, max_new_tokens=4)


def test_a_summary_in_a_library_is_of_the_document_that_is_named_or_at_hand(library, retriever, monkeypatch):
    assert read(library, "Give me a short summary of the expenses file") == ["expenses.txt"]
    assert read(library, LEAVE, "Summarise it in three sentences.") == ["hr/leave.md"]
    assert len(read(library, "Summarise everything.")) == len(TEXTS)
    monkeypatch.setattr(routing, "MAX_UNASKED_PARTS", 3)
    assert read(library, "Summarise everything.") == []


def test_what_a_user_chose_is_read_though_no_word_matches(long, pack, retriever):
    assert set(read(long, "Any zeppelin?")) == {"stores"}
    assert set(read(kvpack.compose([long, pack]), "Who is the captain?")) == {"stores", "ferry.txt"}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"team": "hr"}, {"hr/leave.md", "hr/salaries.md"}),
        ({"team": "hr", "year": 2023}, {"hr/salaries.md"}),
        ({"team": ["finance", "law"]}, {"expenses.txt"}),
        ({"tags": "no"}, {"hr/leave.md"}),
        ({"path": "hr/"}, {"hr/leave.md", "hr/salaries.md"}),
        ({"path": "*.txt"}, {"office.txt", "expenses.txt"}),
        ({"team": "law"}, set()),
    ],
)
def test_where_keeps_every_other_document_out(library, retriever, where, expected):
    everything = "Are leave, salaries, parking or tickets paid?"
    assert {source.name for source in library.search(everything, where=where)} == expected
    for documents in (library, kvpack.compose([library.load(path) for path in library.paths])):
        assert set(read(documents, "Why?", all_parts=True, where=where)) == expected
        for turns in ([everything], [LEAVE, "Why?"], ["Summarise the office"], ["Summarise this."], ["Hello"]):
            assert set(read(documents, *turns, where=where)) <= expected


@pytest.mark.parametrize(
    ("where", "message"),
    [({"taem": "hr"}, "No document has the field 'taem'. Choose from: path, tags, team"), ("team=hr", "where has")],
)
def test_a_mistaken_where_is_named(library, where, message):
    with pytest.raises(kvpack.OptionError, match=message):
        library.search("leave", where=where)


class Own:
    def __init__(self, *matches):
        self.matches = matches

    def retrieve(self, query, count):
        return self.matches


def test_a_users_retriever_chooses_the_documents_and_the_part(library, long):
    own = Own(kvpack.Match("office.txt"), kvpack.Match(str(library.paths[0])))
    assert read(library, "Any zeppelin?", retriever=own) == ["office.txt", "expenses.txt"]
    assert read(library, "Any zeppelin?", retriever=own, where={"team": "finance"}) == ["expenses.txt"]
    assert library.declines(LEAVE, retriever=Own())
    (found,) = long.search("Any zeppelin?", retriever=Own(kvpack.Match("stores", "The drum is kept")))
    assert "drum" in found.passages[0].text and found.part == len(long.parts) - 1
    for wrong, message in [(Own(kvpack.Match("x.txt")), "no pack here"), (Own("x"), "Match"), ("bm25", "hybrid")]:
        with pytest.raises(kvpack.OptionError, match=message):
            library.search(LEAVE, retriever=wrong)


@pytest.mark.real
def test_meaning_finds_other_words_and_languages_and_declines_another_subject(library):
    for question in ("How long is my holiday?", "Wie viele Urlaubstage haben die Mitarbeiter?"):
        assert read(library, question, retriever="hybrid") == ["hr/leave.md"] != read(library, question)
    assert library.search("holiday", retriever="hybrid")[0].name == "hr/leave.md"
    outside = "Which planet has the most moons?"
    for turns in ([outside], [LEAVE, outside], [LEAVE, outside, outside]):
        assert read(library, *turns, retriever="hybrid") == []
    assert len(read(library, outside, retriever="hybrid", top_k=1)) == 1
    assert read(library, LEAVE, "What is a sabbatical?", reply="See sabbatical.", retriever="hybrid") == ["hr/leave.md"]
    both = read(library, "Compare the annual leave of staff and the refund of train tickets.", retriever="hybrid")
    assert set(both) == {"hr/leave.md", "expenses.txt"}


@pytest.mark.parametrize(
    "text", ["Hi, who is the captain?", "Good standing", "Fine for speeding?", "History", "Great Britain"]
)
def test_a_question_that_starts_like_small_talk_is_none(text):
    assert not wording.is_small_talk(text)


@pytest.mark.parametrize("text", ["What does the summary say about costs?", "Who led the plot against the king?"])
def test_a_question_with_a_word_for_summaries_keeps_its_subject(text):
    assert wording.summary_subject(text) != ""


@pytest.mark.parametrize(
    ("text", "subject"),
    [("What is clause 12 about?", "clause 12"), ("Summarise chapter 3", "chapter 3"), ("Sum it up in 50 words", "")],
)
def test_a_number_stays_in_the_subject_unless_it_is_a_length(text, subject):
    assert wording.summary_subject(text) == subject


def test_a_question_about_a_clause_is_searched_as_it_was_asked(long, retriever):
    found = route(long, question := "What is deck 2 about?")
    assert found.form == "fact" and found.hits[0].queries == (question,)


def test_a_route_tells_small_talk_and_summaries(library, long, pack, retriever):
    for documents in (library, long, pack):
        routes = [route(documents, turn) for turn in ("Morning all!", "Summarise this.", "Where is the office?")]
        assert [each.form for each in routes] == ["free", "free", "fact"]
        assert [wording.is_small_talk(each.question) for each in routes] == [True, False, False]
        assert all(each.hits and each.steps for each in routes)
    assert route(library, "Summarise the rules for parking").form == "free"
    assert wording.form_of(question := "What is the expenses file about?") == "fact"
    assert route(library, question).form == "free"


def test_a_follow_up_is_focused_on_what_was_asked_with_the_last_turn_last(library, retriever):
    for between in ([], ["Thanks!"]):
        (hit,) = route(library, LEAVE, *between, "Who approves it?").hits
        assert hit.queries == (f"{LEAVE}\nWho approves it?",) and hit.passages


@pytest.fixture
def judged(monkeypatch):
    """Gives a search by words the relevance and the cosine that the search models might."""

    def judge(relevance, cosine):
        def find(self, query, count, within=None):
            found = self._by_words(query, count, within)
            return [each._replace(relevance=relevance, cosine=cosine) for each in found]

        monkeypatch.setattr(Router, "find", find)

    return judge


def test_a_match_that_the_reranker_doubts_is_read_if_its_meaning_is_close(library, judged):
    judged(-9.5, 0.82)
    assert read(library, "Where is parking?") == ["office.txt"]
    assert read(library, "Where is parking B7?") == []


def test_a_declined_route_has_the_nearest_parts_and_the_reason(library, judged):
    judged(-6.0, 0.75)
    found = route(library, "Is parking paid or refunded?")
    assert not found.hits and len(found.nearest) == 3 and all(each.passages for each in found.nearest)
    searched, reason, outcome = found.steps
    assert found.nearest[0].name in searched and "-6.0" in searched and "0.750" in reason and "declined" in outcome


def test_a_title_leads_to_a_second_document_but_not_to_another_version(tokenizer, tmp_path):
    texts = {
        "Salt Road 2": "Salt Road 2 is a novel about smugglers by Idra Voss. It follows Salt Road 1.",
        "Salt Road 1": "An earlier book.",
        "Idra Voss": "She grew up in Tallinn.",
        "Bren Oakes": "He grew up in Leeds.",
    }
    for name, text in texts.items():
        kvpack.build(tiny_model(), tokenizer, text, name=name, ratio=1).save(tmp_path / f"{name}.safetensors")
    library = kvpack.Library(tmp_path)
    hits = route(library, "Which city raised the author of the novel about smugglers?").hits
    assert [(each.source.name, each.weight) for each in hits] == [("Salt Road 2", 1), ("Idra Voss", 1)]
    assert read(library, "Who wrote about smugglers?") == ["Salt Road 2"]
