import pytest

import kvpack
from kvpack.library.questions import Question, read_questions
from kvpack.library.reading import MAX_CHARACTERS, read_text


@pytest.mark.parametrize("data", [b"caf\xc3\xa9\nb\n", b"\xef\xbb\xbfcaf\xc3\xa9\r\nb\r\n", b"caf\xc3\xa9\rb\r"])
def test_a_bom_and_line_ends_make_no_difference(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    assert read_text(tmp_path / "a") == "café\nb\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \n", "empty"),
        (b"\x89PNG\r\n", "binary"),
        (b"%PDF-1.4\n1 0 obj", "PDF"),
        ("café".encode("utf-16"), "another encoding"),
        ("cafe".encode("utf-16-le"), "another encoding"),
        ("café!".encode("cp1252"), "another encoding"),
        (b"x" * (MAX_CHARACTERS + 1), "more than"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(kvpack.DocumentError, match=cause):
        read_text(tmp_path / "a")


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
        ("二十七天", "每年有二十七天。", True),
        ("The", "Plan B", None),
        ("...", "Anything", None),
    ],
)
def test_an_answer_is_right_if_it_contains_a_gold_one(gold, text, is_right):
    assert Question("?", (gold,)).is_answered_by(text) is is_right
