from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.building.assembly import source_of
from kvpack.documents.formats.markdown import read_markdown
from kvpack.documents.passages import PASSAGE_BYTES, passages_of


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
        (kvpack.Passage("## Empty", None, "Empty"), "Ferry Empty"),
        (kvpack.Passage("## Fares\n\nPay 14.", None, "Fares"), "Ferry Fares"),
    ]
