"""Word's DOCX, and the same things in RTF and OpenDocument."""

import docx
import pytest

from tests.readers.files import docx_of, open_of, paragraph, read, run, saved, word_table


def test_a_file_of_python_docx(tmp_path):
    word = docx.Document()
    word.add_heading("Fares", 1)
    word.add_paragraph("Dogs <go> free.", style="List Bullet")
    word.add_paragraph("Pay.", style="List Number")
    word.sections[0].footer.paragraphs[0].text = "Valid until May"
    document = read(tmp_path, "a.docx", saved(word))
    assert (document.text, document.title) == ("# Fares\n\n- Dogs <go> free.\n1. Pay.\n\nValid until May\n", "Fares")


def field(code, settings="", result=None):
    shown = "" if result is None else f'<w:r><w:fldChar w:fldCharType="separate"/></w:r>{run(result)}'
    start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{settings}</w:ffData></w:fldChar></w:r>'
    return f'{start}<w:r><w:instrText>{code}</w:instrText></w:r>{shown}<w:r><w:fldChar w:fldCharType="end"/></w:r>'


STYLES = """<w:style w:styleId="A"><w:rPr><w:vanish/></w:rPr></w:style>
<w:style w:styleId="B"><w:basedOn w:val="A"/></w:style>"""
BOX = f"<w:txbxContent>{paragraph('Boxed.')}</w:txbxContent>"
MATH = "<m:{0}><m:r><m:t>{1}</m:t></m:r></m:{0}>".format


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (run("W", '<w:rFonts w:ascii="Symbol"/>') + '<w:r><w:sym w:font="Symbol" w:char="F0B3"/></w:r>', "Ω≥"),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "[✓]"),
        (run("2") + run("8", '<w:position w:val="8"/>'), "2^8"),
        (run("a") + run("b", '<w:rStyle w:val="B"/>') + run("c", '<w:rStyle w:val="B"/><w:vanish w:val="0"/>'), "ac"),
        (run("8", "<w:strike/>") + run("9", '<w:strike w:val="false"/>'), "9"),
        (f"<w:del>{run('8')}</w:del><w:ins>{run('9')}</w:ins><w:moveFrom>{run('7')}</w:moveFrom>", "9"),
        (run("4") + '<w:r><w:br w:type="column"/></w:r>' + run("5") + "<w:r><w:noBreakHyphen/></w:r>", "4\n5-"),
        (field("REF x", result="Clause 4") + f'<w:fldSimple w:instr="DATE">{run("!")}</w:fldSimple>', "Clause 4!"),
        (field("FORMCHECKBOX", '<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>') + run("A"), "[x] A"),
        (field("FORMDROPDOWN", '<w:ddList><w:listEntry w:val="S"/><w:listEntry w:val="L"/></w:ddList>'), "S"),
        (field(r"EQ \* jc0 \o\ad(\s\up 9(みなと),港)"), "港"),
        (f"<m:oMath><m:f>{MATH('num', 'a+1')}{MATH('den', '2')}</m:f></m:oMath>", "(a+1)/2"),
        (f"<m:oMath><m:nary>{MATH('sub', '0')}{MATH('sup', '∞')}{MATH('e', 'x')}</m:nary></m:oMath>", "∫₀^∞ x"),
        (
            run("See") + f"<w:r><Choice>{BOX}</Choice><Fallback>{BOX}</Fallback></w:r>" + run(" it."),
            "See it.\n\nBoxed.",
        ),
        (run("5") + '<w:r><w:footnoteReference w:id="2"/></w:r>', "5[^1]\n\n[^1]: Net."),
    ],
    ids=lambda text: text[-20:],
)
def test_what_a_paragraph_shows(tmp_path, runs, expected):
    data = docx_of(paragraph(runs), styles=STYLES, footnotes=f'<w:footnote w:id="2">{paragraph("Net.")}</w:footnote>')
    assert read(tmp_path, "a.docx", data).text == expected + "\n"


def test_clauses_have_the_numbers_that_word_shows(tmp_path):
    forms = [("upperRoman", "Art. %1"), ("lowerLetter", "%1(%2)")]
    levels = "".join(
        f'<w:lvl w:ilvl="{at}"><w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for at, (form, text) in enumerate(forms)
    )
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{at}"><w:abstractNumId w:val="0"/>{own}</w:num>'
        for at, own in enumerate(["", "", restart], 1)
    )

    def clause(list_id, level, mark=""):
        own = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{list_id}"/></w:numPr><w:rPr>{mark}</w:rPr>'
        return paragraph(*["x"] * (not mark), settings=own)

    body = [clause(1, 0), clause(1, 1), clause(1, 1, "<w:del/>"), clause(1, 1), clause(2, 0), clause(1, 1)]
    text = read(tmp_path, "a.docx", docx_of("".join([*body, clause(3, 0), clause(3, 0)]), numbering=numbering)).text
    assert text == "Art. I x\n  I(a) x\n  I(b) x\nArt. II x\n  II(a) x\nArt. VII x\nArt. VIII x\n"


def test_merged_cells_keep_their_columns(tmp_path):
    down, wide = '<w:vMerge w:val="restart"/>', '<w:gridSpan w:val="2"/>'
    table = word_table(["A", "B", "C"], [(down, "1"), (wide, "2")], [("<w:vMerge/>", ""), "3", "4"], ["5", "6"])
    table = table.replace(
        "<w:tr><w:tc><w:tcPr></w:tcPr>" + paragraph("5"),
        '<w:tr><w:trPr><w:gridBefore w:val="1"/></w:trPr><w:tc>' + paragraph("5"),
    )
    assert read(tmp_path, "a.docx", docx_of(table)).text.splitlines()[2:] == [
        "| 1 | 2 | 2 |",
        "| 1 | 3 | 4 |",
        "|  | 5 | 6 |",
    ]


def test_inserted_files_are_read_in_place_and_the_rest_is_named(tmp_path):
    inserted = {"a.htm": "<p>One", "b.rtf": r"{\rtf1 Two}", "c.docx": docx_of(paragraph("Three")), "d.bin": "?"}
    body = "".join(f'<w:altChunk r:id="{name}"/>' for name in inserted) + paragraph(
        "End", "<w:r><w:commentReference/></w:r>"
    )
    document = read(tmp_path, "a.docx", docx_of(body, inserted))
    assert document.text == "One\n\nTwo\n\nThree\n\nEnd\n"
    assert document.notes[0].endswith("embedded files (word/d.bin); comments.")


def test_the_footnotes_of_an_inserted_file_count_on(tmp_path):
    body = paragraph("5", '<w:r><w:footnoteReference w:id="2"/></w:r>') + '<w:altChunk r:id="a.rtf"/>'
    note = f'<w:footnote w:id="2">{paragraph("Net.")}</w:footnote>'
    data = docx_of(body, {"a.rtf": r"{\rtf1 6{\footnote Gross.}}"}, footnotes=note)
    assert read(tmp_path, "a.docx", data).text == "5[^1]\n\n[^1]: Net.\n\n6[^2]\n\n[^2]: Gross.\n"


@pytest.mark.parametrize(
    ("rtf", "expected"),
    [
        (r"caf\'e9 {\f1\'e4\'e0} \u-10179?\u-8638? \{5 {\f2 m}g\}", "café да 🙂 {5 µg}"),
        (r"{\v no}{\strike 8}9{\*\unknown {x}}{\pict\bin2 }}}", "9"),
        (r"{\listtext 3.\tab}Term\par{\listtext\f2\'b7\tab}Dot\par", "3. Term\n- Dot"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres1}}}{\fldrslt}}Fire", "[x] Fire"),
        (r"{\footer 3 Quay Road\par}5{\footnote Net.}\par", "5[^1]\n\n[^1]: Net.\n\n3 Quay Road"),
        (
            r"\trowd\cellx999\cellx1999 A\cell B\cell\row\trowd\clvmgf\cellx999\cellx1999 1\cell 2\cell\row"
            r"\trowd\clvmrg\cellx999\cellx1999\cell x\nestcell y\nestcell"
            r"{\*\nesttableprops\trowd\nestrow}\cell\row\pard End",
            "| A | B |\n| --- | --- |\n| 1 | 2 |\n| 1 | x, y |\n\nEnd",
        ),
        (  # No cell starts above the last one, so there is none to merge it with.
            r"\trowd\cellx999\cellx1999 A\cell B\cell\row\trowd\cellx1999 Wide\cell\row"
            r"\trowd\cellx999\clvmrg\cellx1999 1\cell 2\cell\row",
            "| A | B |\n| --- | --- |\n| Wide |  |\n| 1 | 2 |",
        ),
    ],
)
def test_rtf(tmp_path, rtf, expected):
    start = r"{\rtf1\ansi{\fonttbl{\f0 Arial;}{\f1\fcharset204 Arial;}{\f2\fcharset2 Symbol;}}"
    assert read(tmp_path, "a.rtf", start + rtf + "}").text == expected + "\n"


def test_an_opendocument_text(tmp_path):
    styles = """<style:style style:name="gone" style:family="text">
    <style:text-properties style:text-line-through-style="solid"/></style:style><text:list-style style:name="L">
    <text:list-level-style-number text:level="1" style:num-format="a" style:num-suffix=")"/></text:list-style>"""
    item = "<text:list-item><text:p>x</text:p></text:list-item></text:list>"
    body = f"""<text:tracked-changes><text:deletion><text:p>Old</text:p></text:deletion></text:tracked-changes>
    <text:list text:style-name="L">{item}<text:p><text:span text:style-name="gone">8</text:span>9<text:note>
    <text:note-citation>1</text:note-citation><text:note-body><text:p>Net.</text:p></text:note-body></text:note></text:p>
    <text:section text:display="none"><text:p>No</text:p></text:section>
    <text:list text:style-name="L" text:continue-numbering="true">{item}"""
    document = read(tmp_path, "a.odt", open_of("text", body, styles))
    assert document.text == "a) x\n\n9[^1]\n\n[^1]: Net.\n\nb) x\n"
    assert document.notes[0].endswith("struck-out or deleted text; hidden text.")


def test_a_copy_for_older_readers_is_not_read_again(tmp_path):
    body = f"<AlternateContent><Choice>{paragraph('One')}</Choice><Fallback>{paragraph('One')}</Fallback>"
    assert read(tmp_path, "a.docx", docx_of(f"{body}</AlternateContent>")).text == "One\n"
