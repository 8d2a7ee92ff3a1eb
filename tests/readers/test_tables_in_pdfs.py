"""Tables as offices print them, and text that a person cannot see."""

import pytest

import kvpack
from tests.readers.files import drawn_pdf, lines_at, read, text_at


@pytest.fixture
def rows_of(tmp_path):
    def rows_of(page):
        lines = read(tmp_path, "a.pdf", drawn_pdf(page)).text.split("\n")
        return [line[2:-2].split(" | ") for line in lines if line.startswith("| ") and "---" not in line]

    return rows_of


def placed(rows, xs, top=700):
    return "".join(text_at(x, top - 14 * at, text) for at, row in enumerate(rows) for x, text in zip(xs, row) if text)  # noqa: B905


def grid(xs, ys):
    return "".join(
        [*(f"{x} {ys[0]} m {x} {ys[-1]} l S\n" for x in xs), *(f"{xs[0]} {y} m {xs[-1]} {y} l S\n" for y in ys)]
    )


def test_rows_without_rules_between_them_stay_apart(rows_of):
    rows = [["Boat", "Master"], ["Tern", "Osk, who also minds"], ["", "the pier"], ["Gull", "Idra"], ["Auk", "Bo"]]
    assert rows_of(grid([50, 150, 255], [711, 696, 640]) + placed(rows, [55, 155]))[1:] == [
        ["Tern", "Osk, who also minds the pier"],
        *rows[3:],
    ]


def test_labels_without_rules_beside_figures_with_rules(rows_of):
    rows = [["Cost", "Sum"], ["Rent", "4"], ["Fuel", "5"], ["Rope", "6"]]
    rules = grid([50, 150, 250], [711, 696, 654]) + "150 682 m 250 682 l S 150 668 m 250 668 l S\n"
    assert rows_of(rules + placed(rows, [55, 155])) == rows


def test_two_columns_of_figures_within_one_ruled_column(rows_of):
    rows = [
        ["", "  Passengers", ""],
        ["Pier", "In", "Out"],
        *([f"Pier {at}", f"1,20{at}", f"34{at}"] for at in range(3)),
    ]
    found = rows_of(grid([50, 150, 250], [711, 682, 668, 654, 640]) + placed(rows, [55, 160, 200]))
    assert found == [["Pier", "Passengers In", "Passengers Out"], *rows[2:]]


@pytest.mark.parametrize(
    "lines",
    [
        [["Repairs to the", "", ""], ["North Pier", "31", "32"]],
        [["Repairs to the", "31", "32"], ["North Pier", "", ""]],
    ],
    ids=["figures last", "figures first"],
)
def test_a_wrapped_label_stays_with_its_figures(rows_of, lines):
    first, last = [["Cost", "2024", "2023"], ["Rent", "1", "2"]], [["Income", "", ""], ["Fares", "5", "6"]]
    found = rows_of(placed([*first, *lines, *last], [50, 200, 280]))
    assert found == [*first, ["Repairs to the North Pier", "31", "32"], *last]


@pytest.mark.parametrize(
    ("xs", "names"), [([175, 295], "In Out In Out"), ([150, 270], "In Out In Out"), ([175, 295], "In Out Up Down")]
)
def test_a_heading_over_two_columns_names_both(rows_of, xs, names):
    rows = [["Pier", *names.split()], *([f"Pier {at}", "11", "12", "13", "14"] for at in range(5))]
    found = rows_of(placed([["May", "June"]], xs, 714) + placed(rows, [50, 150, 210, 270, 330]))
    assert found == [["Pier", *map(" ".join, zip(["May"] * 2 + ["June"] * 2, names.split(), strict=True))], *rows[1:]]


def test_a_clipped_cell_ends_with_its_last_word(rows_of):
    long = "q 50 660 70 20 re W n " + text_at(52, 672, "Paint and brushes for the hull and the deck") + "Q\n"
    rows = [["Item", "Net", "Gross"], ["Rope", "1", "2"], ["", "3", "4"], ["Tar", "5", "6"]]
    assert rows_of(placed(rows, [52, 150, 200]) + long)[2] == ["Paint and brushes", "3", "4"]


LAYERS = "/OCProperties<</OCGs[{0} 0 R {1} 0 R]/D<</OFF[{1} 0 R]>>>>"


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("{due} 1 g 78 695 60 14 re f 0 g " + text_at(80, 700, "9 May"), "Due: 9 May"),
        ("{due} 0 g 78 695 60 14 re f", "Due:"),
        ("{due} 1 g 78 700 60 14 re f", "Due:"),
        ("1 1 0 rg 78 695 60 14 re f 0 g {due}", "Due: 12 July"),
        ("{due} q /Multiply gs 1 1 0 rg 78 695 60 14 re f Q", "Due: 12 July"),
        ("{due} 1 g 0 0 600 800 re 40 690 200 30 re f*", "Due: 12 July"),
        ("q 0 0 10 10 re W n {due} Q {due}", "Due: 12 July"),
        ("q 0 0 90 800 re W n {due} Q q 90 0 90 800 re W n {due} Q", "Due: 12 July"),
        ("/OC /On BDC {due} EMC /OC /Off BDC " + text_at(80, 700, "9 May") + " EMC", "Due: 12 July"),
        ("{due} /OC /Off BDC 1 g 78 695 60 14 re f EMC", "Due: 12 July"),
        ("{due} 1 g " + text_at(50, 600, "White on white"), "Due: 12 July"),
    ],
)
def test_only_what_a_person_sees_is_read(tmp_path, page, expected):
    resources = "/Properties<</On 5 0 R/Off 6 0 R>>/ExtGState<</Multiply<</BM/Multiply>>>>"
    data = drawn_pdf(
        page.format(due=text_at(50, 700, "Due:") + text_at(80, 700, "12 July")),
        catalogue=LAYERS.format(5, 6),
        resources=resources,
        more=[f"<</Type/OCG/Name({name})>>" for name in ("On", "Off")],
    )
    document = read(tmp_path, "a.pdf", data)
    assert document.text.strip() == expected
    assert "July" in expected or "hidden text (page 1)" in document.notes[0]


def test_too_much_text_is_refused_before_a_page_is_laid_out(tmp_path, monkeypatch):
    monkeypatch.setattr("kvpack.format.document.MAX_CHARACTERS", 500)
    monkeypatch.setattr("kvpack.readers.pdf.reader.read_page", None)
    with pytest.raises(kvpack.DocumentError, match="more than 500 characters"):
        read(tmp_path, "a.pdf", drawn_pdf(*["".join(lines_at(50, 700, ["The tide comes in at dawn."]))] * 30))
