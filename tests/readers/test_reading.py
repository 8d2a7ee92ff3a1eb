from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from kvpack.readers import archives, reading
from tests.readers import files
from tests.readers.files import docx_of, paragraph, pdf_of, read, zip_of

SAMPLES = Path(__file__).parents[2] / "samples"
WESTERN = "The café’s “special” costs £5 – or 6 €.\nIt opens at 7, naïvely.\n"
CHINESE = (SAMPLES / "library-guide-zh.txt").read_text()[:200]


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


ROWS = [["Pier", "Fare"], ["North", "14"], ["South | East", "7"]]
OPEN_ROWS = "".join(
    "<table:table-row>"
    + "".join(f"<table:table-cell><text:p>{text}</text:p></table:table-cell>" for text in row)
    + "</table:table-row>"
    for row in ROWS
)
HTML = (
    "<h1>Fares</h1><p>Pay 10<sup>3</sup>.</p><table>"
    + "".join(f"<tr><td>{a}</td><td>{b}</td></tr>" for a, b in ROWS)
    + "</table>"
)
RAISED = '<style:style style:name="up" style:family="text">'
RAISED += '<style:text-properties style:text-position="super 58%"/></style:style>'
TWINS = {
    "a.html": HTML,
    "html.xls": f"<html>{HTML}",
    "a.epub": files.epub_of(HTML),
    "a.mht": f"MIME-Version: 1.0\nContent-Type: text/html\n\n{HTML}",
    "a.docx": docx_of(
        paragraph("Fares", settings='<w:outlineLvl w:val="0"/>')
        + paragraph("Pay 10", files.run("3", '<w:vertAlign w:val="superscript"/>'), ".")
        + files.word_table(*ROWS)
    ),
    "a.odt": files.open_of(
        "text",
        '<text:h>Fares</text:h><text:p>Pay 10<text:span text:style-name="up">3</text:span>.</text:p>'
        f"<table:table>{OPEN_ROWS}</table:table>",
        RAISED,
    ),
    "rtf.doc": r"{\rtf1 \outlinelevel0 Fares\par\pard Pay 10{\super 3}.\par"
    + "".join(rf"\trowd\cellx999\cellx1999\intbl {a}\cell {b}\cell\row" for a, b in ROWS)
    + "}",
}


@pytest.mark.parametrize("name", TWINS)
def test_the_same_content_reads_the_same_in_each_format(tmp_path, name):
    document = read(tmp_path, name, TWINS[name])
    assert (
        document.text
        == "# Fares\n\nPay 10^3.\n\n| Pier | Fare |\n| --- | --- |\n| North | 14 |\n| South \\| East | 7 |\n"
    )
    assert (document.headings, document.notes) == ((kvpack.Heading(0, 1, "Fares"),), ())


@given(
    name=st.sampled_from([*TWINS, "a.pdf"]),
    place=st.floats(0, 1),
    junk=st.binary(max_size=8),
    length=st.integers(0, 40),
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, place, junk, length):
    data = TWINS.get(name) or files.drawn_pdf(files.text_at(50, 700, "Fares"))
    data = data.encode() if isinstance(data, str) else data
    at, folder = int(place * len(data)), tmp_path_factory.getbasetemp()
    try:
        assert read(folder, name, data[:at] + junk + data[at + length :]).text.strip()
    except kvpack.DocumentError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.txt", lambda: b"", "empty"),
        ("a.txt", lambda: b"\xef\xbb\xbf \n", "empty"),
        ("a.txt", lambda: bytes(range(256)), "binary"),
        ("a.txt", lambda: b"x" * 5001, "more than 5,000 characters"),
        ("a.txt", lambda: b"x" * 100_001, "MB"),
        ("a.pdf", lambda: pdf_of(["Secret."], password="key"), "locked"),
        ("a.pdf", lambda: pdf_of(["Text."])[:200], "damaged"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + bytes(99), "locked"),
        ("a.docx", lambda: zip_of({"other.txt": "a"}), "not a Word file"),
        ("a.docx", lambda: zip_of({"word/document.xml": "a" * 10**6}), "unpacks"),
        ("a.docx", lambda: docx_of(paragraph("a" * 5001)), "5,000 characters"),
        ("a.odt", lambda: zip_of({"content.xml": "", "META-INF/manifest.xml": "<m><encryption-data/></m>"}), "locked"),
        (
            "a.epub",
            lambda: files.epub_of(
                "a", **{"META-INF/encryption.xml": '<e><CipherReference URI="book/c%200.xhtml"/></e>'}
            ),
            "DRM",
        ),
        ("a.html", lambda: "<div>" * 5001, "tags open at once"),
        ("a.html", lambda: "<table>" + "<tr><td>a<td rowspan=0>b" * 200, "5,000 characters"),
        ("a.ipynb", lambda: "{}", "not a notebook"),
        ("a.rtf", lambda: r"{\rtf1 cut sh", "damaged"),
        ("a.html", lambda: "<script>draw()</script>", "no text"),
        ("a.doc", lambda: b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, monkeypatch, name, make, cause):
    monkeypatch.setattr("kvpack.format.document.MAX_CHARACTERS", 5000)
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 100_000)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 100_000)
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 100_000)
    with pytest.raises(kvpack.DocumentError, match=cause):
        read(tmp_path, name, make())
