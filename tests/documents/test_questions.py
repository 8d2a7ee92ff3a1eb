import pytest

import kvpack
from kvpack.documents.questions import Question, check_gold, read_questions


def test_questions_as_lines_or_json(tmp_path):
    (tmp_path / "a.txt").write_text("Who?\n\n Why? \n")
    (tmp_path / "a.jsonl").write_text('{"question": "Who?", "answers": ["Idra"], "id": 1}\n\n{"question": "Why?"}\n')
    assert read_questions(tmp_path / "a.txt") == [Question("Who?"), Question("Why?")]
    assert read_questions(tmp_path / "a.jsonl") == [Question("Who?", ("Idra",)), Question("Why?")]


@pytest.mark.parametrize("line", ['{"query": "Why?"}', '{"question": " "}', "Why?"])
def test_a_bad_question_is_named_by_its_line(tmp_path, line):
    (tmp_path / "a").write_text(f'{{"question": "Who?"}}\n\n{line}\n')
    with pytest.raises(kvpack.DocumentError, match="line 3"):
        read_questions(tmp_path / "a")


@pytest.mark.parametrize(
    ("gold", "text", "is_right"),
    [
        ("the Blue Door", "Behind a blue door.", True),
        ("1,400", "It costs 1400 crowns.", True),
        ("4", "It costs 24 crowns.", False),
        ("4", "It costs 4.5 crowns, or 3.4.", False),
        ("35", "It costs 3.5 crowns.", False),
        ("4", "It costs 4.", True),
        ("12.5", "It costs £12.50.", True),
        ("1,200", "It costs 1,200.00.", True),
        ("30 day", "A 30-day notice.", True),
        ("E-401", "Error E401.", True),
        ("ten", "Not often.", False),
        ("二十七天", "每年有二十七天。", True),
        ("The", "Plan B", None),
        ("...", "Anything", None),
    ],
)
def test_an_answer_is_right_if_it_contains_a_gold_one(gold, text, is_right):
    assert Question("?", (gold,)).is_answered_by(text) is is_right


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ('"answers": ["Idra", "no"]', "fact"),
        ('"answers": ["No."]', "yes-no"),
        ('"answers": []', "open"),
        ('"answers": ["4"], "wrong": ["5"]', "table"),
        ('"answers": [], "points": ["oars", ["sail", "canvas"]]', "list"),
        ('"answers": ["Idra"], "kind": "summary"', "summary"),
    ],
)
def test_the_kind_follows_from_the_other_fields(tmp_path, fields, kind):
    (tmp_path / "a.jsonl").write_text(f'{{"question": "Who?", {fields}}}')
    assert check_gold(read_questions(tmp_path / "a.jsonl"))[0].kind == kind


@pytest.mark.parametrize("fields", ['"id": 1', '"answers": [], "kind": "fact"', '"answers": ["A"], "kind": "yes-no"'])
def test_a_question_without_gold_is_refused_unless_it_is_open(tmp_path, fields):
    (tmp_path / "a.jsonl").write_text(f'{{"question": "Who?", {fields}}}')
    with pytest.raises(kvpack.OptionError, match="gold answer"):
        check_gold(read_questions(tmp_path / "a.jsonl"))
