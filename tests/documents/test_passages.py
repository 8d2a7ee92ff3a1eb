from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.documents.passages import PASSAGE_BYTES, locate, passages_of
from kvpack.format.document import Outline, source_of
from kvpack.readers.text import read_markdown


def passages(document):
    return list(passages_of(document.text, None, source_of(document)))


@given(st.lists(st.sampled_from(["word ", "End. ", "\n\n", "渡轮。", "x" * 300, " " * 300]), max_size=200))
def test_passages_are_short_and_leave_no_word_out(pieces):
    text = "".join(pieces)
    texts = [passage.text for passage, _ in passages(kvpack.Document(text))]
    assert "".join("".join(texts).split()) == "".join(text.split())
    assert all(each in text and len(each) < PASSAGE_BYTES + 600 for each in texts)


def test_a_heading_alone_is_found_through_what_is_under_it():
    found = passages(read_markdown("# Ferry\n\n## Empty\n\n## Fares\n\nPay 14."))
    assert found == [
        (kvpack.Passage("## Empty", None, "Empty"), ("Ferry", "Empty")),
        (kvpack.Passage("## Fares\n\nPay 14.", None, "Fares"), ("Ferry", "Fares")),
    ]


def test_each_passage_of_a_long_table_has_its_header_and_whole_rows():
    header = "| City | People |\n|---|--:|\n"
    rows = [f"| St. Town {number}. A port | {number} |" for number in range(100)]
    text = "Cities.\n\n" + header + "\n".join(rows) + "\n\n" + "After it. " * 100
    found = [passage for passage, _ in passages(kvpack.Document(text))]
    with_rows = [passage.text for passage in found if "Town" in passage.text]
    assert len(with_rows) > 3 and all(each.count(header) == 1 for each in with_rows)
    assert [line for each in with_rows for line in each.split("\n") if "Town" in line] == rows
    assert header not in found[-1].text
    assert text[slice(*locate(found[1], text))] == found[1].text.removeprefix(header)


@given(st.lists(st.integers(1, 4), max_size=12))
def test_the_outline_has_the_nearest_heading_of_each_higher_level(levels):
    headings = [kvpack.Heading(at, level, "") for at, level in enumerate(levels)]
    expected = [each for each in headings if all(later.level > each.level for later in headings[each.start + 1 :])]
    assert Outline(headings).at(len(levels)) == expected


def test_a_clause_of_plain_text_is_a_passage_under_its_heading_and_a_list_stays_whole():
    text = "1. Rent\n\n1.1 Pay monthly.\n\n1.2 To pay:\n1. Log in\n2. Send it\n\n1.3 Keep the receipt."
    assert [(passage.text, headings) for passage, headings in passages(kvpack.Document(text))] == [
        ("1. Rent\n\n1.1 Pay monthly.", ("1. Rent",)),
        ("1.2 To pay:\n1. Log in\n2. Send it", ("1. Rent",)),
        ("1.3 Keep the receipt.", ("1. Rent",)),
    ]


def test_a_table_of_figures_has_shorter_passages():
    text = "| A | B | C |\n|---|---|---|\n" + "| 1.5 | 2.5 | 3.5 |\n" * 100
    assert max(len(passage.text) for passage, _ in passages(kvpack.Document(text))) < PASSAGE_BYTES * 2 / 3
