"""E-mail: one message, a mailbox, Outlook's MSG, and a web page that was saved as one file."""

import email
import email.policy
import io
import re
from email.message import EmailMessage, MIMEPart

from kvpack.errors import DocumentError
from kvpack.readers.html import write_html
from kvpack.readers.text import declared_codec
from kvpack.readers.writer import ATTACHMENTS, PICTURES, Writer

_HEADERS = ("From", "To", "Cc", "Date")
_LONGEST_HEADER = 5000  # The standard library's parser slows down with the square of a header's length.
_POLICY = email.policy.default.clone(
    header_factory=lambda name, text: email.policy.default.header_factory(name, text[:_LONGEST_HEADER])
)
_SEPARATOR = re.compile(rb"(?m)^From \S+ .*\d:\d\d.*\n")


def read_mail(data: bytes, out: Writer) -> None:
    _write_message(email.message_from_bytes(data, EmailMessage, policy=_POLICY), out)


def read_mailbox(data: bytes, out: Writer) -> None:
    for message in filter(bytes.strip, _SEPARATOR.split(data)):
        read_mail(re.sub(rb"(?m)^>(>*From )", rb"\1", message), out)


def read_web_archive(data: bytes, out: Writer) -> None:
    _write_part(email.message_from_bytes(data, EmailMessage, policy=_POLICY), out)


def read_outlook(data: bytes, out: Writer) -> None:
    from oxmsg import Message

    message = Message.load(io.BytesIO(data))
    recipients = ", ".join(each.name or each.email_address for each in message.recipients)
    _write_headers(message.subject, {"From": message.sender, "To": recipients, "Date": message.sent_date}, out)
    if message.html_body:
        write_html(message.html_body, out)
    elif message.body:
        out.verbatim(message.body)
    else:
        raise DocumentError(f"{out.report.label} has its text only in Outlook's own form. Save it as EML or HTML.")
    for attachment in message.attachments:
        out.report.left_out(ATTACHMENTS, attachment.file_name)


def _write_headers(subject: object, headers: dict[str, object], out: Writer) -> None:
    out.paragraph(str(subject or ""), heading=1)
    out.verbatim("\n".join(f"{name}: {' '.join(str(text).split())}" for name, text in headers.items() if text))


def _write_message(message: MIMEPart, out: Writer) -> None:
    _write_headers(message["Subject"], {name: message[name] for name in _HEADERS}, out)
    _write_part(message, out)


def _write_part(part: MIMEPart, out: Writer) -> None:
    kind, inner = part.get_content_type(), list(part.iter_parts())
    if kind == "message/rfc822":
        _write_message(part.get_content(), out)
    elif kind == "multipart/alternative" and inner:  # HTML is preferred: it has tables, and marks struck-out text.
        body = part.get_body(("related", "html", "plain"))
        _write_part(next((each for each in inner if body in list(each.walk())), inner[0]), out)
    elif kind == "multipart/related" and inner:  # A page, followed by its pictures and style sheets.
        _write_part(inner[0], out)
        if any(len(each.get_payload()) > 100_000 for each in inner[1:] if each.get_content_maintype() == "image"):
            out.report.left_out(PICTURES)
    elif inner:
        for each in inner:
            _write_part(each, out)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        _write_text(part, out)
    elif not kind.endswith("-signature"):
        out.report.left_out(ATTACHMENTS, part.get_filename() or kind)


def _write_text(part: MIMEPart, out: Writer) -> None:
    data, codec = part.get_payload(decode=True), declared_codec(part.get_content_charset(""))
    assert isinstance(data, bytes)
    text = data.decode(codec, "replace").replace("\r\n", "\n") if codec else out.report.decode(data)
    if "\ufffd" in text:
        out.report.left_out("characters that are not in the message's encoding")
    if part.get_content_subtype() == "html":
        title = out.title
        write_html(text, out)
        if out.blocks and out.blocks[0].kind == "heading":  # The subject is a better title than the HTML's.
            out.title = title
    elif str(part.get_param("format")).lower() == "flowed":  # RFC 3676: a line that ends in a space goes on.
        out.verbatim(re.sub(r"(?<!\n--) \n(?:>+ ?)?", "" if part.get_param("delsp") == "yes" else " ", text))
    else:
        out.verbatim(text)
