"""A search finds the clause, code, row or file that a question names."""

import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.documents.passages import Source, passages_of
from kvpack.format.document import source_of
from kvpack.readers.text import read_markdown
from kvpack.search.index import Index, Scope, index_texts
from kvpack.search.names import title_words
from kvpack.search.ranking import LEAST_RELEVANCE, search

CONTRACT = (Path(__file__).parents[2] / "samples" / "contract.txt").read_text()
CODES = ["PX-12-30", "PX-30-12", "PX-1-230", "PX-410", "PX-410-A", "PX-410-B", "E4012", "ISO 9120", "0x80F1", "77-3105"]
CODES += ["6305-A", "6305-B", "V-200", "Fault 12", "Fault 21"]
PARTS = "".join(f"## {code}\n\nThe part {code} costs {at} euros.\n\n" for at, code in enumerate(CODES))
DECOY = "## Other\n\nThe decoy ZQ-900 costs what a part costs, and clause 2 and chapter 3 say so.\n"


def index_of(document):
    index, source = Index(), source_of(document)
    with index.writing() as writer:
        writer.add_passages("0", Source(None, 0), passages_of(document.text, None, source), title_words(source))
    return index


def best(text, query):
    found = search(index_of(read_markdown(text)), query, 1, by_meaning=os.environ["KVPACK_RETRIEVER"] == "hybrid")
    return (found[0].source.passages[0].text, found[0].relevance >= LEAST_RELEVANCE) if found else ("", False)


def test_every_numbered_line_of_a_plain_contract_is_found():
    index, lines = index_texts([CONTRACT]), re.findall(r"(?m)^(\d+(?:\.\d+)?)(\.? .{5,30})", CONTRACT)
    assert len(lines) > 30
    for number, rest in lines:
        assert number + rest in search(index, f"What does clause {number} say?", 1)[0].source.passages[0].text


@pytest.mark.parametrize(
    ("heading", "asked"),
    [
        ("## 2. Fees", "What is clause 2 about?"),
        ("## 2.10 Fees", "what does 2.10 say"),
        ("2.10 Fees", "Explain section 2.10(b)."),
        ("## Chapter Three", "What happens in chapter 3?"),
        ("CHAPTER III.", "What is the third chapter about?"),
        ("Chapter 3: Fees", "Summarise chapter three"),
        ("## § 7 Fees", "Was steht in §7?"),
        ("**Article 4 - Fees**", "art. 4"),
        ("## Appendix B", "What is in appendix B?"),
        ("## 第三章 费用", "第3章讲什么"),
        ("2. Fees", "clause 2"),
    ],
)
def test_a_number_finds_its_own_passage_and_not_one_that_refers_to_it(retriever, heading, asked):
    text, answers = best(f"{DECOY}\n## 2.1 Use\n\nAn office.\n\n{heading}\n\nPay monthly.\n", asked)
    assert "Pay monthly" in text and answers


@pytest.mark.parametrize(
    ("typed", "code"),
    [
        *((code, code) for code in CODES),
        *[("px 30 12", "PX-30-12"), ("PX3012", "PX-30-12"), ("px410b", "PX-410-B"), ("PX 410 A", "PX-410-A")],
        *[("PX‑12‑30", "PX-12-30"), ("e-4012", "E4012"), ("error 4012", "E4012"), ("iso9120", "ISO 9120")],
        *[("773105", "77-3105"), ("PX-410 a piece", "PX-410"), ("px 410", "PX-410"), ("0X80f1", "0x80F1")],
    ],
)
def test_a_code_is_found_however_it_is_typed(retriever, typed, code):
    text, answers = best(DECOY + PARTS, f"What does the part {typed} cost?")
    assert text.startswith(f"## {code}\n") and answers


@pytest.mark.parametrize("typed", ["ZQ-901", "zq901", "zq 901", "ZQ-900-C", "PX-410-C", "PX-12-31", "XY-900", "E4013"])
def test_a_code_that_no_document_has_is_declined(retriever, typed):
    assert not best(DECOY + PARTS, f"What does {typed} cost?")[1]


@pytest.mark.parametrize(
    "extra",
    ["in 2031", "for 250 people", "at 5pm", "at 125kg", "on a 120-day trial", "in Q3", "under EUR 750", "above 15000"],
)
def test_an_amount_or_a_time_is_no_code(retriever, extra):
    assert best(DECOY + PARTS, f"What does the decoy cost {extra}?")[1]


def test_a_row_is_found_by_its_name_or_number(retriever):
    rows = "".join(f"| Port{chr(97 + at % 26)}{chr(97 + at // 26)} | {530011 + 7 * at} | 4.50 |\n" for at in range(90))
    text = f"{DECOY}\n## Sites\n\n| Site | Account | Cost |\n|---|---|---|\n{rows}"
    for asked in ("What does Portkc cost?", "what does portkc cost", "Whose is account 530445?", "Cost of AC-530445?"):
        passage, answers = best(text, asked)
        assert "| Portkc |" in passage and answers
    assert not best(text, "What is the cost of account 530446?")[1]


def test_the_names_of_files_and_folders_count(retriever, library_of):
    names = ["clients/Ardmore/terms.md", "clients/Belcoo/terms.md", "bids/offer_cavan.md", "bids/OfferDerry.md"]
    library = library_of(
        {name: f"# Terms\n\nPay within {at}0 days." for at, name in enumerate(names, 1)} | {"x": DECOY}
    )
    questions = ["When does Ardmore pay?", "when does belcoo pay", "Cost in offer_cavan.md?", "When does Derry pay?"]
    assert [library.search(question)[0].name for question in questions] == names


def test_a_passage_is_indexed_under_its_path_title_and_headings():
    def context(document):
        return index_of(document).by_words("pay", 1, Scope())[0].context

    assert context(read_markdown("# Ferry\n\n## Fares\n\nPay 14.")) == "Ferry Fares"
    assert context(kvpack.Document("1. Rent\n\n1.1 Pay monthly.", "flats/lease.txt")) == "flats lease 1. Rent"


def test_two_codes_find_a_document_each(retriever, library_of):
    library = library_of({"a": "PX-11 costs 3.", "b": "PX-12 costs 4.", "c": "PX-13 costs 5.", "x": DECOY})
    assert {each.name for each in library.search("Does PX-11 cost more than px13?", top_k=2)} == {"a", "c"}


def test_a_documents_own_reference_stands_for_all_of_it(library_of):
    text = "# Lease\n\nOur reference: HQ-77-104\n\n## Notice\n\nNotice takes six months."
    found = library_of({"lease": text}).search("How long is the notice under HQ-77-104?")
    assert found[0].passages[0] == kvpack.Passage("## Notice\n\nNotice takes six months.", None, "Notice")


_PIECES = st.lists(st.sampled_from([*"aPX-./ \n#|§第章İſ٣", "12", "2024", "clause ", "ſection ", "chapter", "v2"]))


@given(_PIECES, _PIECES)
def test_any_text_can_be_indexed_and_asked(text, query):
    search(index_texts(["".join(text) + " word"]), "".join(query) + " word", 1)
