from itertools import chain

import pypdfium2
import pytest
from fpdf import FPDF

import kvpack
from kvpack.machine import cache_folder
from tests.readers.files import drawn_pdf, lines_at, pdf_of, read, saved, text_at

LEFT = [
    "The tide comes in over the flats at dawn and",
    "covers the causeway for about five hours, so",
    "walkers have to wait.",
]
RIGHT = [
    "Boats may be hired at the quay from May until",
    "the end of September, when they are taken out",
    "of the water.",
]
ROWS = [["Item", "In", "Out"], ["Dues", "90", ""], ["Rope", "", "12"], ["Tar", "4", "7"]]
TABLE = "| Item | In | Out |\n| --- | --- | --- |\n| Dues | 90 |  |\n| Rope |  | 12 |\n| Tar | 4 | 7 |"


@pytest.fixture
def text_of(tmp_path):
    return lambda *pages, **options: read(tmp_path, "a.pdf", drawn_pdf(*pages, **options)).text.strip()


@pytest.fixture
def without_ocr(monkeypatch):
    monkeypatch.setattr("kvpack.readers.pdf.reader.has_extra", lambda extra: False)


def table_at(top, rows=ROWS, step=16):
    """Drawn a column at a time."""
    return "".join(chain(*(lines_at(55 + 100 * at, top, own, step) for at, own in enumerate(zip(*rows, strict=True)))))


@pytest.mark.parametrize("password", [None, ""], ids=["open", "only restricted"])
def test_a_pdf_keeps_pages_and_bookmarks_and_names_its_scans(tmp_path, password, without_ocr):
    document = read(tmp_path, "a.PDF", pdf_of(["One."], None, ["Two.", "#Fares", "Three."], password=password))
    assert (document.text, document.pages) == ("One.\n\nTwo.\nFares\nThree.\n\n", (0, 6, 6))
    assert document.headings == (kvpack.Heading(11, 1, "Fares"),)
    assert "will not see: 2." in document.notes[0] and ".[ocr]" in document.notes[0]
    with pytest.raises(kvpack.DocumentError, match="scanned"):
        read(tmp_path, "a.pdf", pdf_of(None, None))


def test_a_word_broken_at_a_lines_end_is_whole_again(tmp_path):
    lines = ["The har-", "bour has a far-", "off anti-", "Dutch fort, pre-", "and post-war."]
    text = read(tmp_path, "a.pdf", pdf_of(lines, ["It is far-off."])).text
    assert text.startswith("The harbour has a far-off anti-Dutch fort, pre-\nand post-war.")


@pytest.mark.parametrize("is_line_by_line", [False, True])
def test_columns_are_read_one_after_the_other(text_of, is_line_by_line):
    columns = lines_at(50, 700, LEFT), lines_at(300, 700, RIGHT)
    page = "".join(chain(*(zip(*columns, strict=True) if is_line_by_line else columns)))
    title = text_at(200, 720, "A title that runs across both")
    assert text_of(title + page).split() == " ".join(["A title that runs across both", *LEFT, *RIGHT]).split()


@pytest.mark.parametrize("step", [13, 16, 32])
@pytest.mark.parametrize("is_ruled", [False, True])
def test_a_table_keeps_its_blank_cells(text_of, is_ruled, step):
    rules = "".join(f"50 {697 + step - step * at} m 350 {697 + step - step * at} l S\n" for at in range(5))
    rules += "".join(f"{x} {697 + step} m {x} {697 - 3 * step} l S\n" for x in range(50, 351, 100))
    assert text_of(rules * is_ruled + table_at(700, step=step)) == TABLE


def test_a_ruled_table_has_merged_and_wrapped_cells(tmp_path):
    pdf = FPDF()
    pdf.add_page()
    pdf.set_font("helvetica")
    with pdf.table(width=90) as table:
        table.row(["Team", "Task"])
        (row := table.row()).cell("Deck", rowspan=2)
        row.cell("Scrub the planks and coil all the ropes")
        table.row(["Paint"])
    lines = read(tmp_path, "a.pdf", bytes(pdf.output())).text.strip().split("\n")
    assert lines[2:] == ["| Deck | Scrub the planks and coil all the ropes |", "| Deck | Paint |"]


def test_numbers_at_the_right_of_their_columns_stand_under_their_headings(text_of):
    numbers = lines_at(220, 684, ["90", "", "4"], 16) + lines_at(320, 684, ["", "12", "7"], 16)
    headings = text_at(155, 700, "In") + text_at(255, 700, "Out")
    assert text_of(table_at(700, [row[:1] for row in ROWS]) + headings + "".join(numbers)) == TABLE


def test_a_first_column_that_few_rows_fill_is_a_column(text_of):
    rows = [[{0: "North", 5: "South"}.get(at, ""), f"Pier {at}", f"1{at}"] for at in range(10)]
    header, _, *lines = text_of(table_at(700, rows)).split("\n")
    assert [header, *lines] == [f"| {' | '.join(row)} |" for row in rows]


def test_wrapped_cells_without_rules_stay_in_their_row(text_of):
    rows = [(["Question"], ["Answer"]), (["When is", "High Water?"], LEFT), (["Boats?"], RIGHT)]
    page = "".join(
        "".join(lines_at(50, top, question) + lines_at(200, top, answer))
        for top, (question, answer) in zip((700, 684, 644), rows, strict=True)
    )
    assert text_of(page).split("\n")[2:] == [f"| {' '.join(left)} | {' '.join(right)} |" for left, right in rows[1:]]


def test_a_table_goes_on_over_the_page(text_of):
    more = [["Oil", "1", "2"], ["Net", "3", "4"], ["Map", "5", "6"]]
    expected = TABLE + "".join(f"\n| {' | '.join(row)} |" for row in more)
    assert (
        text_of(table_at(400), table_at(600, more))
        == text_of(table_at(400), table_at(600, ROWS[:1] + more))
        == expected
    )


@pytest.mark.parametrize("turn", ["0 1 -1 0 600 0", "-1 0 0 -1 600 800", "0 -1 1 0 0 800"])
@pytest.mark.parametrize("rotation", [0, 90])
def test_turned_text_reads_as_upright_text(text_of, turn, rotation):
    assert text_of(f"{turn} cm\n" + table_at(500), settings=f"/Rotate {rotation}") == TABLE


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "BT /A 10 Tf 50 700 Td (2) Tj /A 7 Tf 4 Ts (8) Tj /A 10 Tf 0 Ts ( of CO) Tj /A 7 Tf -2 Ts (2) Tj ET",
            "2^8 of CO₂",
        ),
        ("BT /A 10 Tf 50 700 Td (5 ) Tj /S 10 Tf (m) Tj /A 10 Tf (g) Tj ET", "5 µg"),
        ("BT /A 10 Tf 50 700 Td [(No) -110 (¨) 443 (el)] TJ ET", "Noël"),
        (text_at(50, 700, "Bold") + text_at(50.3, 700, "Bold"), "Bold"),
        (text_at(50, 700, "Pay 80 90") + "70 703 m 81.5 703 l S", "Pay 90"),
        (text_at(50, 700, "Pay 80 90") + "70 698.5 m 81.5 698.5 l S", "Pay 80 90"),
        (
            text_at(50, 700, "Seen") + "1 g " + text_at(50, 680, "White") + "0 g 3 Tr " + text_at(50, 660, "Clear"),
            "Seen",
        ),
        ("40 690 99 30 re f 1 g " + text_at(50, 700, "White on black"), "White on black"),
        (text_at(50, 698, "1.", 13) + text_at(66, 700, "A smaller line"), "1. A smaller line"),
        (text_at(50, 700, "On") + text_at(700, 700, "Off"), "On"),
        (
            "".join(lines_at(50, 700, ["Rent:", "Bond:", "Keys:"]) + lines_at(200, 700, "123")),
            "Rent: 1\nBond: 2\nKeys: 3",
        ),
        (
            "50 699 9 9 re S 50 679 9 9 re S 50 679 m 59 688 l S\n" + "".join(lines_at(63, 700, ["Fire", "Flood"], 20)),
            "[ ] Fire\n\n[x] Flood",
        ),
    ],
    ids=lambda text: text[-24:],
)
def test_what_a_page_shows(text_of, content, expected):
    assert text_of(content) == expected


def test_what_was_filled_in_stands_beside_its_label(tmp_path):
    typed = [
        "/Subtype/Widget/FT/Tx/T(a)/V(Heron)/Rect[90 695 200 712]",
        "/Subtype/Widget/FT/Btn/T(b)/V/Yes/AS/Yes/Rect[90 676 102 688]",
        "/Subtype/FreeText/Contents(May)/Rect[90 655 200 672]",
        "/Subtype/Text/Contents(Check this.)/Rect[0 0 9 9]",
    ]
    page = "".join(lines_at(50, 700, ["Boat:", "Water:", "Due:"], 20)) + text_at(95, 700, "______")
    document = read(tmp_path, "a.pdf", drawn_pdf(page, settings=f"/Annots[<<{'>><<'.join(typed)}>>]"))
    assert document.text.split() == ["Boat:", "Heron", "Water:", "[x]", "Due:", "May"]
    assert document.notes[0].endswith("comments (page 1).")


def test_running_lines_do_not_cut_into_a_sentence(text_of):
    def page(number, name, text):
        return text_at(50, 770, f"Account {name}") + text_at(50, 600, text) + text_at(290, 30, f"Page {number} of 3")

    text = text_of(page(1, 11, "It is due within"), page(2, 11, "ten days."), page(3, 12, "Paid."))
    assert text == "Account 11\n\nIt is due within\nten days.\n\nAccount 12\n\nPaid."


def test_a_refused_pdf_is_not_left_open_for_another_thread_to_close(text_of, monkeypatch):
    opened = []

    class Noted(pypdfium2.PdfDocument):
        def __init__(self, data):
            super().__init__(data)
            opened.append(self)

    monkeypatch.setattr(pypdfium2, "PdfDocument", Noted)
    monkeypatch.setattr("kvpack.format.document.MAX_CHARACTERS", 50)
    with pytest.raises(kvpack.DocumentError) as caught:  # Its traceback keeps the reader's variables alive.
        text_of(*["".join(lines_at(50, 500, LEFT))] * 6)
    assert "more than 50 characters" in str(caught.value)
    assert [bool(pdf.raw) for pdf in opened] == [False, False]


def test_a_scan_is_read_by_ocr(tmp_path, monkeypatch):
    pytest.importorskip("rapidocr")
    monkeypatch.setattr("kvpack.readers.pdf.reader.OCR_PIXELS", 900)
    page = pypdfium2.PdfDocument(drawn_pdf(text_at(50, 760, "The ferry leaves at seven.") + table_at(700)))[0]
    picture = page.render(2, crop=(0, 620, 250, 0)).to_pil().rotate(1, fillcolor="white", resample=3)
    for name, turned in (("a.pdf", picture), ("a.png", picture.rotate(90, expand=True))):
        document = read(tmp_path, name, data := saved(turned, name[2:]))
        assert document.text == f"The ferry leaves at seven.\n\n{TABLE}\n\n" and "OCR" in document.notes[0]
        with monkeypatch.context() as second_time:
            second_time.setattr("kvpack.readers.pdf.pages._ocr_engine", None)
            assert read(tmp_path, f"copy-{name}", data).text == document.text
    assert (kept := list(cache_folder().glob("ocr*/*"))) and not any(b"ferry" in path.read_bytes() for path in kept)
