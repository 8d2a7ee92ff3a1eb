import datetime
import sys

import openpyxl
import pytest
import xlwt
from openpyxl.styles.numbers import BUILTIN_FORMATS

import kvpack
from kvpack.readers.numbers import shown_number
from tests.readers.files import open_of, read, saved, xlsx_of

TABLE = "# Q1\n\nCosts\n\n| Team | Share | Due |\n| --- | --- | --- |\n| Ops | 15% | 2024-03-04 |\n| Ops | 5% |  |\n"
ROWS = [["Costs"], [], ["Team", "Share", "Due"], ["Ops", 0.15, datetime.date(2024, 3, 4)], [None, 0.05], ["Secret"]]


def xlsx():
    book = openpyxl.Workbook()
    (sheet := book.active).title = "Q1"
    for row in ROWS:
        sheet.append(row)
    sheet["B4"].number_format = sheet["B5"].number_format = "0%"
    sheet.merge_cells("A4:A5")
    sheet.row_dimensions[6].hidden = True
    book.create_sheet("Old").sheet_state = "hidden"
    return saved(book)


def xls():
    sheet = (book := xlwt.Workbook()).add_sheet("Q1")
    for row, values in enumerate(ROWS):
        for column, value in enumerate(values):
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=["@", "0%", "d/m/yy"][column]))
    sheet.merged_ranges.append((3, 4, 0, 0))
    sheet.row(5).hidden = True
    book.add_sheet("Old").visibility = 1
    return saved(book)


def ods():
    def cell(text, settings=""):
        return f"<table:table-cell {settings}><text:p>{text}</text:p></table:table-cell>"

    rows = [
        ("", cell("Costs") + '<table:table-cell table:number-columns-repeated="16000"/>'),
        ('table:number-rows-repeated="1000000"', "<table:table-cell/>"),
        ("", cell("Team") + cell("Share") + cell("Due")),
        (
            "",
            cell("Ops", 'table:number-rows-spanned="2"') + cell("15%") + cell("4/3", 'office:date-value="2024-03-04"'),
        ),
        ("", "<table:covered-table-cell/>" + cell("5%")),
        ('table:visibility="collapse"', cell("Secret")),
    ]
    lines = "".join(f"<table:table-row {settings}>{cells}</table:table-row>" for settings, cells in rows)
    old = '<table:table table:name="Old" table:style-name="no"><table:table-row/></table:table>'
    style = '<style:style style:name="no" style:family="table">'
    style += '<style:table-properties table:display="false"/></style:style>'
    return open_of("spreadsheet", f'<table:table table:name="Q1">{lines}</table:table>{old}', style)


@pytest.mark.parametrize("make", [xlsx, xls, ods])
def test_a_sheet_reads_as_it_shows(tmp_path, make):
    document = read(tmp_path, f"a.{make.__name__}", make())
    assert document.text == TABLE
    assert document.notes[0].endswith("hidden rows or columns in sheets (Q1); hidden sheets (Old).")


def test_the_formats_that_a_file_names_by_number_show_as_their_codes_do(tmp_path):
    codes = [code for code in BUILTIN_FORMATS.values() if "$" not in code]  # The currency is the user's own.
    values = [0, 0.15, -1234.567, 45355.4375]
    sheet = (book := openpyxl.Workbook()).active
    for row, code in enumerate(codes, 1):
        for column, number in enumerate(values, 1):
            sheet.cell(row, column, number).number_format = code
    header, _, *rows = read(tmp_path, "a.xlsx", saved(book)).text.splitlines()[2:]
    assert [header, *rows] == [f"| {' | '.join(shown_number(each, code) for each in values)} |" for code in codes]


def test_without_its_extra_a_file_is_named_with_the_command_and_its_folder_is_built(run, tmp_path, monkeypatch):
    (docs := tmp_path / "docs").mkdir()
    for name, data in {"new.xlsx": xlsx(), "old.xls": xls(), "mail.msg": b"\xd0\xcf\x11\xe0"}.items():
        (docs / name).write_bytes(data)
    for module in ("xlrd", "oxmsg", "openpyxl"):
        monkeypatch.setitem(sys.modules, module, None)
    result = run("build", "docs", "-o", "packs")
    assert result.status == 1
    assert [path.name for path in (tmp_path / "packs").glob("*.safetensors")] == ["new.xlsx.safetensors"]
    said = " ".join((result.out + result.err).split())
    remedy = '''Reading it needs the old-office extra. In kvpack's folder, run: pip install ".[old-office]"'''
    assert f"old.xls is an old Excel file. {remedy}" in said and f"mail.msg is an Outlook message. {remedy}" in said


def test_far_cells_cost_nothing_and_a_formula_without_a_value_is_named(tmp_path):
    rows = '<row r="1"><c r="A1"><v>1</v></c><c r="XFD1"><v>2</v></c></row><row r="999999"><c><f>A1</f></c></row>'
    document = read(tmp_path, "a.xlsx", xlsx_of(rows))
    assert document.text == "# Sheet\n\n| 1 | 2 |\n| --- | --- |\n" and "formulas" in document.notes[0]


@pytest.mark.parametrize(
    ("number", "code", "expected"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (1e20, "General", "1E+20"),
        (1234.565, "[$€-407] #,##0.00", "€ 1,234.57"),
        (-30, "#,##0;(#,##0)", "(30)"),
        (-30, "0;[Red]0", "-30"),
        (-2.5, '0.0# "kg"', "-2.5 kg"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (0, '0;-0;"-"', "-"),
        (42, "00000", "00042"),
        (0.75, "# ?/?", "3/4"),
        (45355.4375, "m/d/yy h:mm", "2024-03-04 10:30"),
        (1, "yyyy-mm-dd", "1900-01-01"),
        (0.5, "h:mm AM/PM", "12:00"),
        (1.5, "[h]:mm", "36:00"),
        (3, '0 "[h] a day"', "3 [h] a day"),
        (5550123, "(000) 000-0000", "(000) 555-0123"),
        (12345678, r"00\.000\.000", "12.345.678"),
        (0.5, "[Red][<0.9]0%;0.0%", "50%"),
        (0.95, "[Red][<0.9]0%;0.0%", "95.0%"),
        (-4, '[<-10]"low";[>10]"high";0', "-4"),
        (1500, '[>999999]0.0,,"M";[>999]0.0,"k";0', "1.5k"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.00", "0.50"),
        (2.5, "# ?/8", "2 4/8"),
        (45355, "dddd", "Monday"),
        (45355, "ddd d/m/yy", "Monday 2024-03-04"),
        (45355, "mmm-yy", "March 2024"),
        (45355.5, "ddd h:mm", "Monday 12:00"),
        (45355, "yyyy", "2024"),
        (1e300, "yyyy", "1e+300"),
    ],
)
def test_a_number_as_its_cell_shows_it(number, code, expected):
    assert shown_number(number, code) == expected


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", b'Caf\xc3\xa9,Fare\r\n"a, b","1,5"\r\n\r\nc,\r\n'),
        ("a.csv", "Café;Fare\na, b;1,5\nc;\n".encode("utf-8-sig")),
        ("a.csv", 'sep=|\nCafé|Fare\n"a,\nb"|1,5\nc\n'.encode()),
        ("a.csv", "Café\tFare\na, b\t1,5\nc\t\n".encode("utf-16")),
        ("a.tsv", "Café\tFare\na, b\t1,5\nc\n".encode()),
    ],
)
def test_csv_however_it_is_saved(tmp_path, name, data):
    assert read(tmp_path, name, data).text == "| Café | Fare |\n| --- | --- |\n| a, b | 1,5 |\n| c |  |\n"


def test_a_quote_that_is_never_closed_swallows_no_rows(tmp_path):
    with pytest.raises(kvpack.DocumentError, match="never closed"):
        read(tmp_path, "a.csv", 'Pipe,Price\n"Long,1\nShort,2\n')
    assert '| 5" | 1 |' in read(tmp_path, "a.csv", 'Pipe,Price\n5",1').text


def lines_of(tmp_path, rows, merged=(), bold=()):
    sheet = (book := openpyxl.Workbook()).active
    for row in rows:
        sheet.append(row)
    for area in merged:
        sheet.merge_cells(area)
    for cell in (cell for row in bold for cell in sheet[row]):
        cell.font = openpyxl.styles.Font(bold=True)
    return read(tmp_path, "a.xlsx", saved(book)).text.replace(" | ---", "").split("\n\n")[1:]


def table(*rows):
    return "\n".join([f"| {rows[0]} |", "| --- |", *(f"| {row} |" for row in rows[1:])])


def test_labels_above_a_table_are_not_its_heading(tmp_path):
    rows = [["Buyer:", "Osk"], ["Order", 7], ["Item", "Count", "Sum"], ["Rope", 1, 2], ["Tar", 3, 4]]
    assert lines_of(tmp_path, rows) == [
        "Buyer: Osk",
        "Order: 7",
        table("Item | Count | Sum", "Rope | 1 | 2", "Tar | 3 | 4") + "\n",
    ]


def test_a_blank_row_ends_a_table_only_before_another_heading(tmp_path):
    rows = [["Name", "Post"], ["Osk", "Mate"], [], ["Idra", "Cook"], [], ["Boat", "Berth"], ["Tern", "East"]]
    expected = [table("Name | Post", "Osk | Mate", "Idra | Cook"), table("Boat | Berth", "Tern | East") + "\n"]
    assert lines_of(tmp_path, rows, bold=[1, 6]) == expected
    assert lines_of(tmp_path, rows[:4]) == [expected[0] + "\n"]


def test_a_blank_column_parts_two_tables_but_not_figures(tmp_path):
    rows = [["Boat", "Seats", None, "Name", "Post"], ["Tern", 9, None, "Osk", "Mate"], ["Gull", 4]]
    assert lines_of(tmp_path, rows) == [
        table("Boat | Seats", "Tern | 9", "Gull | 4"),
        table("Name | Post", "Osk | Mate") + "\n",
    ]
    rows = [["Boat", "May", None, "June", "July"], ["Tern", 1, None, 2, 3], ["Gull", 4, None, 5, 6]]
    assert len(lines_of(tmp_path, rows)) == 1


def test_headings_of_several_rows_merged_or_not(tmp_path):
    rows = [["Pier", "Fares"], [None, "May", None, "June"], [None, "In", "Out", "In", "Out"], ["East", 1, 2, 3, 4]]
    heading = "Pier | Fares May In | Fares May Out | Fares June In | Fares June Out"
    assert lines_of(tmp_path, rows, ["A1:A3", "B1:E1", "B2:C2", "D2:E2"]) == [
        table(heading, "East | 1 | 2 | 3 | 4") + "\n"
    ]
    rows[2][0] = "Pier"
    assert lines_of(tmp_path, rows[1:])[0].startswith(f"| {heading.replace('Fares ', '')} |")


def test_rich_text_keeps_the_words_before_its_first_run(tmp_path):
    cell = '<c t="inlineStr"><is><t>Not </t><r><rPr><b/></rPr><t>allowed</t></r></is></c>'
    assert read(tmp_path, "a.xlsx", xlsx_of(f"<row>{cell}</row>")).text.endswith("Not allowed\n")


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.csv", "Preis\n3,20\n14,00 €\n", "Preis\n\n3,20\n\n14,00 €\n"),
        ("a.csv", "Name\nVell, Idra\nTeller, Osk\n", "Name\n\nVell, Idra\n\nTeller, Osk\n"),
        ("a.csv", "Fares\nPier,Sum\n1,20\n2,30\n", "Fares\n\n| Pier | Sum |\n| --- | --- |\n| 1 | 20 |\n| 2 | 30 |\n"),
        ("a.csv", "A,B\r\r\nx,y\r\r\n", "| A | B |\n| --- | --- |\n| x | y |\n"),
        ("a.tsv", 'A\tB\nx\t"\ny\t"\n', '| A | B |\n| --- | --- |\n| x | " |\n| y | " |\n'),
        ("a.tsv", 'A\tB\n"Big" box\t1\n', '| A | B |\n| --- | --- |\n| "Big" box | 1 |\n'),
        ("a.tsv", 'A\tB\n"two\nlines"\t"5"""\n', '| A | B |\n| --- | --- |\n| two lines | 5" |\n'),
    ],
)
def test_commas_and_quotes_that_are_only_text(tmp_path, name, data, expected):
    assert read(tmp_path, name, data).text == expected
