import shutil
import subprocess
import threading
from email.message import EmailMessage
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import docx
import pptx
import pytest
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Cm

import kvpack
from tests.readers.files import notebook_of, open_of, read, saved, zip_of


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
    document = read(tmp_path, "a.pptx", saved(deck))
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


def slide_of(tmp_path, *boxes):
    """Each box is its left and top in centimetres, and its text."""
    slide = (deck := pptx.Presentation()).slides.add_slide(deck.slide_layouts[6])
    for left, top, text in boxes:
        slide.shapes.add_textbox(Cm(left), Cm(top), Cm(6), Cm(1.5)).text = text
    return read(tmp_path, "a.pptx", saved(deck))


@pytest.mark.parametrize(
    "places", [[(1, 2), (1, 4), (9, 2), (9, 4)], [(1, 2), (9, 2), (1, 4), (9, 4)]], ids=["above", "beside"]
)
def test_a_heading_stays_with_its_text_box(tmp_path, places):
    texts = ["Tern", "Sails daily at nine", "Gull", "Sails only on Sundays"]
    boxes = [(*place, text) for place, text in zip(places, texts, strict=True)]
    assert slide_of(tmp_path, *boxes[::-1], (1, 12, "Fares rise")).text == "\n\n".join(texts) + "\n\nFares rise\n"


def test_what_lies_beside_the_slide_is_left_out(tmp_path):
    document = slide_of(tmp_path, (-7, 2, "Left"), (-3, 2, "Half"), (40, 2, "Right"), (2, 30, "Below"))
    assert document.text == "Half\n" and document.notes[0].endswith("text beside slides (1).")


def test_a_chart_keeps_the_outer_labels_of_its_axis(tmp_path):
    deck, data = pptx.Presentation(), CategoryChartData()
    for pier in map(data.add_category, ("East", "West")):
        pier.add_sub_category("In"), pier.add_sub_category("Out")
    data.add_series("Boats", [1, 2, 3, 4])
    deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, Cm(5), Cm(5), data)
    assert "| East Out | 2 |\n| West In | 3 |" in read(tmp_path, "a.pptx", saved(deck)).text


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (
            "DTSTART;TZID=Europe/Oslo:20250602T090000\nDTEND;TZID=Europe/Oslo:20250602T103000\nLOCATION:Pier\\, east",
            "Event: Drill, on 2025-06-02 09:00 to 10:30 Europe/Oslo, at Pier, east.",
        ),
        (
            "DTSTART;VALUE=DATE:20250602\nDTEND;VALUE=DATE:20250604\nSTATUS:CANCELLED\nRRULE:FREQ=YEARLY",
            "Cancelled event: Drill, on 2025-06-02 to 2025-06-03, repeating as FREQ=YEARLY.",
        ),
    ],
)
def test_an_invitation_has_its_time_and_place_once(tmp_path, event, expected):
    calendar = f"BEGIN:VCALENDAR\nBEGIN:VEVENT\nSUMMARY:Drill\n{event}\nEND:VEVENT\nEND:VCALENDAR\n"
    (mail := message("Drill", "Come.")).add_alternative(calendar, subtype="calendar")
    mail.add_attachment(calendar.encode(), maintype="application", subtype="ics", filename="invite.ics")
    document = read(tmp_path, "a.eml", bytes(mail))
    assert document.text.endswith(f"org>\n\n{expected}\n\nCome.\n") and not document.notes


def test_every_attached_calendar_is_read_or_named(tmp_path):
    mail = message("Trip", "Both legs.")
    for name, day in (("Out", "20250602"), ("Back", "20250609")):
        event = f"BEGIN:VEVENT\nSUMMARY:{name}\nDTSTART;VALUE=DATE:{day}\nEND:VEVENT"
        mail.add_attachment(f"BEGIN:VCALENDAR\n{event}\nEND:VCALENDAR\n", subtype="calendar", filename=f"{name}.ics")
    mail.add_attachment("No calendar.", subtype="calendar", filename="torn.ics")
    document = read(tmp_path, "a.eml", bytes(mail))
    assert document.text.endswith("\n\nEvent: Out, on 2025-06-02.\n\nEvent: Back, on 2025-06-09.\n\nBoth legs.\n")
    assert "torn.ics" in document.notes[0]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("<blockquote><blockquote>At nine?</blockquote>At ten.</blockquote>At noon.", {"subtype": "html"}),
        (">> At \n>> nine? \n> At ten. \nAt \nnoon.", {"params": {"format": "flowed"}}),
    ],
)
def test_a_quotation_is_not_the_reply(tmp_path, text, options):
    lines = read(tmp_path, "a.eml", bytes(message("Re", text, **options))).text.replace("> >", ">>").split("\n")
    assert [line.strip() for line in lines if line][2:] == [">> At nine?", "> At ten.", "At noon."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_message_however_it_is_saved(tmp_path, encoding):
    charset = "utf-8" if "utf" in encoding else "iso-8859-1"
    data = f"Subject: Fähre\nContent-Type: text/plain; charset={charset}\n\nSpäter.".encode(encoding)
    assert read(tmp_path, "a.eml", data).text == "# Fähre\n\nSpäter.\n"


@pytest.mark.parametrize(
    "start", ["From z Mon Jan  1 10:00:00 2024", "From z at x.org  Mon Jan  1 10:00 2024", "From "]
)
def test_a_line_of_a_body_starts_no_message(tmp_path, start):
    body = "From June the boat sails at 9:15 daily.\nNote: be early."
    document = read(tmp_path, "a.mbox", f"{start}\nSubject: A\n\n{body}\n\n{start}\nSubject: B\n\nb\n")
    assert document.text == f"# A\n\n{body}\n\n# B\n\nb\n"


def test_outlook_keeps_its_kinds_of_recipient_apart_and_hides_exchange_addresses(tmp_path, monkeypatch):
    def properties(values):
        return SimpleNamespace(str_prop_value=values.get, int_prop_value=values.get, binary_prop_value=values.get)

    people = [
        SimpleNamespace(name=name, email_address="/O=PIER/CN=X", properties=properties({0x0C15: kind}))
        for name, kind in (("Osk", 1), ("Bo", 2), ("Ann", 3))
    ]
    sender = properties({0x0C1A: "Idra", 0x0C1F: "/O=PIER/CN=IDRA", 0x5D01: "idra@example.org"})
    own = {"subject": "Keys", "body": "Here.", "html_body": None, "sent_date": None, "attachments": ()}
    mail = SimpleNamespace(properties=sender, recipients=people, message_class="IPM.Note", **own)
    monkeypatch.setattr("oxmsg.Message.load", lambda _: mail)  # No library writes this format.
    headers = "From: Idra <idra@example.org>\nTo: Osk\nCc: Bo\nBcc: Ann"
    assert read(tmp_path, "a.msg", b"\xd0\xcf\x11\xe0").text == f"# Keys\n\n{headers}\n\nHere.\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize("suffix", ["doc", "ppt"])
def test_old_office_files_are_read_through_libreoffice(tmp_path, suffix):
    slide_of(tmp_path, (1, 1, "The tide turns."))
    (word := docx.Document()).add_paragraph("The tide turns.")
    word.save(tmp_path / "a.docx")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(["soffice", profile, "--headless", "--convert-to", suffix, f"a.{suffix}x"], cwd=tmp_path, check=True)
    path = tmp_path / f"a.{suffix}"
    assert kvpack.read_document(path).text == "The tide turns.\n"
    with pytest.raises(kvpack.DocumentError, match="damaged"):
        read(tmp_path, path.name, path.read_bytes()[:600])


def test_without_libreoffice_an_old_file_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(kvpack.DocumentError, match=r"Install LibreOffice to have it read, or save it as \.xlsx"):
        read(tmp_path, "a.xlsb", zip_of({"xl/workbook.bin": "x"}))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_an_old_file_fetches_nothing_that_it_links_to(tmp_path):
    requests = []

    class Noting(BaseHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Noting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "a.html").write_text(f'<p>Tides</p><img src="http://127.0.0.1:{server.server_port}/a.png">')
        options = [f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}", "--infilter=HTML (StarWriter)"]
        subprocess.run(["soffice", *options, "--headless", "--convert-to", "doc", "a.html"], cwd=tmp_path, check=True)
        count = len(requests)
        assert kvpack.read_document(tmp_path / "a.doc").text == "Tides\n" and len(requests) == count > 0
        server.shutdown()
