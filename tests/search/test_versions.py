"""Of a document's versions one answers, and the documents of a series all stay."""

import pytest

import kvpack
from kvpack.search.versions import Version, Versions, edition_of

BODY = "A desk may cost up to {} euros. The office manager orders it, and it is delivered within a week or two."
DESKS = {f"desk-policy-{year}.md": f"# Desks\n\n{BODY.format(year - 1900)}" for year in (2019, 2021, 2023)}


def kept(names, query="What may a desk cost?", openings=("", "", "")):
    members = [
        Version(edition_of(name, None, [f"{opening}\n{BODY.format(at)}"]), (name,))
        for at, (name, opening) in enumerate(zip(names, openings, strict=False))
    ]
    passed = {each.edition.name for _, others in Versions(members).choose(query, None) for each in others}
    return [name for name in names if name not in passed]


@pytest.mark.parametrize(
    "names",
    [
        ("desks-2021.md", "desks-2023.md"),
        ("desks2021.md", "desks.md"),
        ("desks_v9.md", "desks_v10.md"),
        ("desks.md", "desks v2.docx"),
        ("desks-v1.2.md", "desks-v1.10.md"),
        ("DesksV1.md", "DesksV2.md"),
        ("desks (old).md", "desks.md"),
        ("desks-draft.md", "desks-final.md"),
        ("archive/desks.md", "office/desks.md"),
        ("office/old/desks-2021.md", "office/desks.md"),
        ("2021/desk-policy.md", "2023/desk-policy.md"),
        ("prices-2023-01-15.csv", "prices-2023-06-01.csv"),
        ("Price list March 2023.md", "Price list October 2023.md"),
        ("desk-policy-2099.md", "desk-policy-2023.md"),
        ("report-2023-draft.md", "report-2023.md"),
    ],
)
def test_the_current_version_is_told_by_its_name(names):
    assert kept(names) == kept(names[::-1]) == [names[1]]


def test_the_current_version_is_told_by_its_opening():
    assert kept(["desks.md", "desks.pdf"], openings=["Valid from 2 May 2023.", "Valid from 1 June 2021."]) == [
        "desks.md"
    ]
    assert kept(["desks.md", "desks.pdf"], openings=["This policy is superseded.", ""]) == ["desks.pdf"]


@pytest.mark.parametrize(
    "names",
    [
        ("minutes-2023-01-10.md", "minutes-2023-02-10.md"),
        ("archive/minutes-2021.md", "minutes-2023.md"),
        ("meetings/2023-01-10-ops.md", "meetings/2023-02-10-ops.md"),
        ("2023-01-10.md", "2023-02-10.md"),
        ("archive/ops-2023-01-10.md", "ops-2023-02-10.md"),
        ("invoice-2023-001.md", "invoice-2023-002.md"),
        ("inv-2011.md", "inv-2012.md"),
        ("annual-report-2022.md", "annual-report-2023.md"),
        ("2022/accounts.md", "2023/accounts.md"),
        ("People/Ada Roe.md", "People/Bo Lund.md"),
        ("offer_ardmore_v1.md", "offer_belcoo_v2.md"),
        ("clients/Ardmore/terms.txt", "clients/Belcoo/terms.txt"),
        ("backup-runbook.md", "runbook.md"),
        ("pricing-report-2022.md", "pricing-report-2023.md"),
        ("desks.md", "desks.md"),
    ],
)
def test_a_series_is_no_versions(names):
    assert kept(names) == list(names)


def test_two_clients_terms_are_no_versions_though_they_start_on_different_days():
    names = ["terms-ardmore.md", "terms-belcoo.md"]
    assert kept(names, openings=["Valid from 1 May 2021.", "Valid from 1 May 2023."]) == names


@pytest.mark.parametrize(
    ("query", "years"),
    [
        ("What was the limit in 2021?", [2021]),
        ("What was the limit in 2020?", [2019]),
        ("What was the limit before 2023?", [2021]),
        ("What did the old policy say?", [2021]),
        ("What does desk-policy-2019.md say?", [2019]),
        ("What changed from 2019 to 2023?", [2019, 2023]),
        ("Is the limit of 2019 lower than the current one?", [2019, 2023]),
        ("How do the old and the new policy differ?", [2021, 2023]),
        ("My old desk broke. What may a new desk cost?", [2023]),
        ("I have been here since 2019. What may my desk cost?", [2023]),
        ("May a desk cost 2020 euros?", [2023]),
    ],
)
def test_a_question_may_name_another_version(query, years):
    assert kept(list(DESKS), query) == [f"desk-policy-{year}.md" for year in years]


def test_a_search_has_one_version_of_those_allowed_and_names_the_others(retriever, library_of, tmp_path):
    library, names = library_of(DESKS), list(DESKS)
    packs = kvpack.compose([library.load(path) for path in library.paths])
    for documents in (library, kvpack.Library(tmp_path), packs):
        found = documents.search("What may a desk cost?")
        assert [(each.name, each.other_versions) for each in found] == [(names[2], (names[1], names[0]))]
        found = documents.search("What may a desk cost?", where={"path": names[:2]})
        assert [(each.name, each.other_versions) for each in found] == [(names[1], (names[0],))]
    (tmp_path / "2.safetensors").unlink()
    assert [each.name for each in library.search("What may a desk cost?")] == [names[1]]


def test_a_code_that_only_an_older_version_has_names_it(library_of):
    library = library_of({"prices-2021.md": "DK-101 costs 5. DK-102 costs 6.", "prices-2023.md": "DK-101 costs 7."})
    assert [each.name for each in library.search("What does DK-101 cost?")] == ["prices-2023.md"]
    assert [each.name for each in library.search("What does DK-102 cost?")] == ["prices-2021.md"]
