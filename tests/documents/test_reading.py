import io
import zipfile
from pathlib import Path

import docx
import pytest
from fpdf import FPDF
from PIL import Image

import kvpack
from kvpack.documents import markup, reading

SAMPLES = Path(__file__).parents[2] / "samples"
WESTERN = "The café’s “special” costs £5 – or 6 €.\nIt opens at 7, naïvely.\n"
CHINESE = (SAMPLES / "library-guide-zh.txt").read_text()[:200]


def read(tmp_path, name, data, **options):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return kvpack.read_document(tmp_path / name, **options)


def pdf_of(*pages, password=None):
    """A page is its lines, or None for a scan. A line that starts with # is bookmarked."""
    pdf = FPDF()
    pdf.set_font("helvetica")
    if password is not None:
        pdf.set_encryption(owner_password="owner", user_password=password)
    for lines in pages:
        pdf.add_page()
        if lines is None:
            pdf.image(Image.new("L", (40, 40), 128), w=150)
        for line in lines or ():
            if line.startswith("#"):
                pdf.start_section(line[1:])
            pdf.cell(text=line.lstrip("#"), new_x="LMARGIN", new_y="NEXT")
    return bytes(pdf.output())


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, encoding) for text in (WESTERN, CHINESE) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *[(WESTERN, "utf-16-le"), (WESTERN, "utf-16-be"), (WESTERN, "cp1252"), (CHINESE, "gb18030")],
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_file_as_people_save_it_equals_its_clean_twin(tmp_path, text, encoding, line_end):
    document = read(tmp_path, "a.txt", text.replace("\n", line_end).encode(encoding))
    assert document.text == text
    assert bool(document.notes) == (not encoding.startswith("utf"))


@pytest.mark.parametrize(
    "text", ["x" * 300_000 + " café", "\x1b[31mERROR\x1b[0m é", "1+1-2 ~{ab~} +AGE-", "é"], ids=len
)
def test_utf8_is_never_taken_for_anything_else(tmp_path, text):
    assert read(tmp_path, "a.log", text).text == text


def test_a_given_encoding_settles_doubt(tmp_path):
    document = read(tmp_path, "a.txt", "Zażółć".encode("cp1250"), encoding="cp1250")
    assert (document.text, document.notes) == ("Zażółć", ())
    with pytest.raises(kvpack.DocumentError, match="not utf-8 text"):
        kvpack.read_document(tmp_path / "a.txt", encoding="utf-8")


def test_markdown_has_headings_but_not_in_code_or_front_matter(tmp_path):
    text = "---\nby: me\n---\n# Guide\n\n```sh\n# a comment\n```\n\nLeave\n-----\nText."
    document = read(tmp_path, "a.md", text)
    assert (document.text, document.title) == (text, "Guide")
    assert document.headings == (kvpack.Heading(15, 1, "Guide"), kvpack.Heading(text.index("Leave"), 2, "Leave"))
    assert read(tmp_path, "a.py", "# a comment\nx = 1").headings == ()


def test_html_gives_what_a_reader_sees(tmp_path):
    html = """<title>Fares</title><style>p {}</style><script>var x</script><h2>Day  tickets</h2><!-- no -->
    <p>Pay <b>14</b> &amp; 10<sup>3</sup> at <a href="http://x">pier_two</a>.<p hidden>Old<p>Dogs go free.
    <table><tr><td>Adult<td>14<tr><td>Child<td>7</table>"""
    document = read(tmp_path, "a.html", html)
    assert document.text == (
        "## Day tickets\n\nPay 14 & 10^3^ at pier_two.\n\nDogs go free.\n\n"
        "| Adult | 14 |\n| --- | --- |\n| Child | 7 |\n"
    )
    assert (document.title, document.headings) == ("Fares", (kvpack.Heading(0, 2, "Day tickets"),))


def test_word_keeps_headings_lists_and_tables(tmp_path):
    word = docx.Document()
    word.add_heading("Fares", 1)
    word.add_paragraph("Dogs <go> free.", style="List Bullet")
    for cell, text in zip(word.add_table(1, 2).rows[0].cells, ("Adult", "14"), strict=True):
        cell.text = text
    word.save(file := io.BytesIO())
    document = read(tmp_path, "a.docx", file.getvalue())
    assert document.text == "# Fares\n\n- Dogs <go> free.\n\n| Adult | 14 |\n| --- | --- |\n"
    assert document.title == "Fares"


@pytest.mark.parametrize("password", [None, ""], ids=["open", "only restricted"])
def test_a_pdf_keeps_pages_and_bookmarks_and_names_its_scans(tmp_path, password):
    document = read(tmp_path, "a.PDF", pdf_of(["One."], None, ["Two.", "#Fares", "Three."], password=password))
    assert (document.text, document.pages) == ("One.\n\nTwo.\nFares\nThree.\n\n", (0, 6, 6))
    assert document.headings == (kvpack.Heading(11, 1, "Fares"),)
    assert document.notes[0].endswith("will not see: 2.")


def test_a_word_broken_at_a_lines_end_is_whole_again(tmp_path):
    lines = ["The har-", "bour has a well-", "known and well-known anti-", "Dutch fort."]
    assert (
        read(tmp_path, "a.pdf", pdf_of(lines)).text
        == "The harbour has a well-known and well-known anti-Dutch fort.\n\n"
    )


def zip_of(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.txt", lambda: b"", "empty"),
        ("a.txt", lambda: b"\xef\xbb\xbf \n", "empty"),
        ("a.txt", lambda: bytes(range(256)), "binary"),
        ("a.txt", lambda: b"x" * 5001, "more than 5,000 characters"),
        ("a.txt", lambda: b"x" * 100_001, "MB"),
        ("a.pdf", lambda: pdf_of(None, None), "scanned"),
        ("a.pdf", lambda: pdf_of(["Secret."], password="key"), "locked"),
        ("a.pdf", lambda: pdf_of(["Text."])[:200], "damaged"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(99), "locked"),
        ("a.docx", lambda: zip_of("other.txt", "a"), "not a Word file"),
        ("a.docx", lambda: zip_of("word/document.xml", "a" * 10**6), "unpacks"),
        ("a.html", lambda: "<script>draw()</script>", "no text"),
        ("a.rtf", lambda: r"{\rtf1 text}", "Save it as"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, monkeypatch, name, make, cause):
    monkeypatch.setattr("kvpack.format.document.MAX_CHARACTERS", 5000)
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 100_000)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 100_000)
    monkeypatch.setattr(markup, "MAX_UNPACKED_BYTES", 100_000)
    with pytest.raises(kvpack.DocumentError, match=cause):
        read(tmp_path, name, make())
