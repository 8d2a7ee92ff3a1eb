import pytest

import kvpack
from tests.readers.files import epub_of, read


def test_html_gives_what_a_reader_sees(tmp_path):
    html = """<title>Fares</title><style>p {}</style><script>var x</script><h2>Day  tickets</h2><!-- no -->
    <p>Pay <b>14</b> &amp; more at <a href="http://x">pier_two</a>.<p hidden>Old<p># Dogs go free."""
    document = read(tmp_path, "a.html", html)
    assert document.text == "## Day tickets\n\nPay 14 & more at pier_two.\n\n# Dogs go free.\n"
    assert (document.title, document.headings) == ("Fares", (kvpack.Heading(0, 2, "Day tickets"),))
    assert document.notes[0].endswith("will not see: hidden text.")


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        (
            "2<sup>n+1</sup>, x<sup>2</sup>y, H<sub>2</sub>O, 1<sup>st</sup>, a<sub>i</sub>",
            "2^(n+1), x^(2)y, H₂O, 1st, a_i",
        ),
        ("<pre>5<sup>2</sup>\n  b</pre>", "```\n5^2\n  b\n```"),
        ("<style>.u{vertical-align:super}</style>7<span class=u>2</span>", "7^2"),
        ("<math><mn>1</mn><mfrac><mn>1</mn><mrow><mi>a</mi><mo>+</mo><mn>2</mn></mrow></mfrac></math>", "1 1/(a+2)"),
        ("<math><semantics><msqrt><mn>9</mn></msqrt><annotation>TeX</annotation></semantics></math>", "sqrt(9)"),
        ('5 <font face="Symbol">W</font>', "5 Ω"),
        ("<del>8</del> 9 <span style='TEXT-DECORATION: Line-Through red'>7</span>", "9"),
        ("<style>p.a{display:none} #b{display:block}</style><p class=a>No<p class=a id=b>Yes", "Yes"),
        ("<style>.a{display:none!important}</style><p class=a style=display:block>No</p>Yes", "Yes"),
        ("<style>@media print{p{display:none}} p::before{display:none}</style><p>Yes", "Yes"),
        ("<a aria-controls=b>Why?</a><div id=b hidden>So.</div><p hidden=until-found>Too.", "Why?\n\nSo.\n\nToo."),
        ("<details><summary>Bay 4</summary>12 m</details>", "Bay 4\n\n12 m"),
        ("<div style=display:flex><span>4</span><span>12</span></div>", "4 12"),
        ("<input type=radio>A<input type=radio checked>B<input type=password value=x>", "[ ] A [x] B"),
        ("Size<select><option>S<option selected>L</select><textarea>Hi</textarea>", "Size L Hi"),
        ("<ol type=I start=4><li><p>a<ul><li>b</ul><li value=9>c<li>d</ol>", "IV. a\n  - b\nIX. c\nX. d"),
        ("<ol reversed style='list-style:lower-alpha'><li>x<li>y</ol>", "b. x\na. y"),
        ("<svg aria-label=Open></svg><img alt=Shut><ruby>港<rt>みなと</rt></ruby>", "Open Shut 港"),
        ("<b><math><mn>7</mn></math></b><b aria-hidden=true>7</b> <b aria-hidden=true>m</b>", "7 m"),
        ("Sauna<i aria-label=Yes></i>Po<span></span>ol<span title=No></span>", "Sauna Yes Pool No"),
        (
            "<table><thead><tr><th>A<th>B<tfoot><tr><td>Sum<td>2<tbody><tr><td>x<td>2</table>",
            "| A | B |\n| --- | --- |\n| x | 2 |\n| Sum | 2 |",
        ),
        ("<font size=2>a " * 600, " ".join("a" * 600)),
        ("<table><tr><td><h2>A</h2><p>b<td>c</table>", "## A\n\nb\n\nc"),
    ],
    ids=lambda text: text[:30],
)
def test_what_markup_says(tmp_path, html, expected):
    assert read(tmp_path, "a.html", html).text == expected + "\n"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("<td>A<td>B<td>C<tr><td>1<td rowspan=2>2<td>3<tr><td>4<td>5", ["A|B|C", "1|2|3", "4|2|5"]),
        ("<td rowspan=2>A<td colspan=2>B<tr><td>x<td>y<tr><td>1<td>2<td>3", ["A|B x|B y", "1|2|3"]),
        ("<td colspan=2>A<td>B<tr><td>1<td>2<td>3", ["A|A|B", "1|2|3"]),
        ("<td colspan=1000>A<td>B<tr><td colspan=1000>1<td>2", ["A|B", "1|2"]),
        ("<td>A<td>B<tr><td style=visibility:hidden>1<td>2", ["A|B", "|2"]),
        ("<td>A<td>B<tr><td>1<td><table><tr><td>x<td>y<tr><td>2<td>3</table>", ["A|B", "1|x, y; 2, 3"]),
    ],
)
def test_each_value_stands_under_its_heading(tmp_path, rows, expected):
    header, _, *lines = read(tmp_path, "a.html", f"<table><tr>{rows}</table>").text.splitlines()
    assert [line[2:-2].replace(" | ", "|") for line in (header, *lines)] == expected


@pytest.mark.parametrize(
    ("declared", "real", "text"),
    [
        ("iso-8859-2", "iso-8859-2", "Śląsk źródło"),
        ("windows-1254", "cp1254", "Dağ ışığı"),
        ("iso-8859-1", "cp1252", "“5 €”"),
        ("windows-1250", "utf-8", "Śląsk źródło"),
    ],
)
def test_a_page_is_read_in_the_encoding_that_it_declares(tmp_path, declared, real, text):
    document = read(tmp_path, "a.html", f'<meta charset="{declared}"><p>{text}'.encode(real))
    assert (document.text, document.notes) == (text + "\n", ())


def test_a_book_is_read_in_the_order_of_its_spine_with_its_styles(tmp_path):
    book = epub_of("<h1>One</h1><p>10<span class='a'>2</span></p>", "<h1>Two</h1>", css=".a{vertical-align:super}")
    document = read(tmp_path, "a.epub", book)
    assert (document.text, document.title) == ("# One\n\n10^2\n\n# Two\n", "Tides")


def test_a_folders_encoding_does_not_apply_inside_a_book(tmp_path):
    assert read(tmp_path, "a.epub", epub_of("<p>Café</p>"), encoding="cp1252").text == "Café\n"
