import io
from email.message import EmailMessage

import pptx
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Cm

from tests.readers.files import notebook_of, open_of, read


def test_slides_are_pages_with_their_charts_and_notes(tmp_path):
    deck = pptx.Presentation()
    first, hidden, last = (deck.slides.add_slide(deck.slide_layouts[at]) for at in (1, 1, 5))
    first.shapes.title.text, first.placeholders[1].text, hidden.shapes.title.text = "Fares", "Up\nDown", "Old"
    first.notes_slide.notes_text_frame.text = "Smile."
    hidden.element.set("show", "0")
    (data := CategoryChartData(number_format="0%")).categories = ["May"]
    data.add_series("Full", [0.5])
    last.shapes.add_chart(XL_CHART_TYPE.PIE, 0, Cm(9), Cm(5), Cm(5), data)
    last.shapes.add_textbox(0, Cm(3), Cm(5), Cm(1)).text = "Above"
    deck.save(file := io.BytesIO())
    document = read(tmp_path, "a.pptx", file.getvalue())
    assert (
        document.text
        == "# Fares\n\n- Up\n- Down\nNotes: Smile.\n\nAbove\n\n|  | Full |\n| --- | --- |\n| May | 50% |\n"
    )
    assert document.pages == (0, *[document.text.index("Above")] * 2)
    assert document.notes[0].endswith("hidden slides (2).")


def test_an_opendocument_slide_is_read_from_its_title_down(tmp_path):
    frames = [('svg:y="9cm"', "Low"), ('svg:y="1in"', "High"), ('svg:y="20cm" draw:class="title"', "Fares")]
    page = "".join(
        f"<draw:frame {own}><draw:text-box><text:p>{text}</text:p></draw:text-box></draw:frame>" for own, text in frames
    )
    document = read(tmp_path, "a.odp", open_of("presentation", f"<draw:page>{page}</draw:page>"))
    assert (document.text, document.pages) == ("# Fares\n\nHigh\n\nLow\n", (0,))


def message(subject, text, **options):
    mail = EmailMessage()
    mail["Subject"], mail["From"] = subject, "Zoë <z@example.org>"
    mail.set_content(text, **options)
    return mail


def test_a_message_has_its_body_once_and_names_its_attachments(tmp_path):
    mail = message("Café", "Pay 8 9.")
    mail.add_alternative("<title>x</title><p>Pay <s>8</s> 9 zł.", subtype="html", charset="iso-8859-2", cte="base64")
    mail.add_attachment(b"%PDF", maintype="application", subtype="pdf", filename="bill.pdf")
    mail.add_attachment(message("Earlier", "It runs \non.", params={"format": "flowed"}))
    document = read(tmp_path, "a.eml", bytes(mail))
    sender = "From: Zoë <z@example.org>"
    assert document.text == f"# Café\n\n{sender}\n\nPay 9 zł.\n\n# Earlier\n\n{sender}\n\nIt runs on.\n"
    assert document.notes[0].endswith("attachments (bill.pdf).")


def test_a_message_that_declares_no_encoding_names_the_guess_and_obeys_a_given_one(tmp_path):
    data = "Subject: Fares\n\nZażółć".encode("cp1250")
    assert "give --encoding" in read(tmp_path, "a.eml", data).notes[0]
    document = read(tmp_path, "a.eml", data, encoding="cp1250")
    assert (document.text, document.notes) == ("# Fares\n\nZażółć\n", ())


def test_a_mailbox_has_a_heading_for_each_message(tmp_path):
    start = b"From z Mon Jan  1 10:00:00 2024\n"
    document = read(
        tmp_path, "a.mbox", start + bytes(message("A", ">From here.")) + b"\n" + start + bytes(message("B", "b"))
    )
    assert [heading.text for heading in document.headings] == ["A", "B"] and "\nFrom here." in document.text


def test_a_notebook_has_its_text_code_and_results(tmp_path):
    table = {"text/plain": "a b", "text/html": ["<table><tr><th>a<th>b", "<tr><td>1<td>2</table>"]}
    outputs = [
        {"text": ["10%\r\x1b[1mdone\x1b[0m\n"]},
        {"data": table},
        {"data": {"image/png": "AA", "text/plain": "<Figure>"}},
    ]
    cells = (
        {"cell_type": "markdown", "source": ["# Tides\n", "Text."]},
        {"cell_type": "code", "source": "# x", "outputs": outputs},
    )
    document = read(tmp_path, "a.ipynb", notebook_of(*cells))
    assert document.text == "# Tides\n\nText.\n\n```\n# x\n```\n\ndone\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n"
    assert document.title == "Tides" and document.notes[0].endswith("pictures (cell 2).")
