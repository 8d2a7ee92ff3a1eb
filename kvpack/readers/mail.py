"""E-mail: one message, a mailbox, Outlook's MSG, and a web page that was saved as one file."""

import email
import email.policy
import io
import re
from collections.abc import Iterable
from email.message import EmailMessage, MIMEPart

from kvpack.errors import DocumentError
from kvpack.readers.html import read_html
from kvpack.readers.report import ATTACHMENTS
from kvpack.readers.text import decode, web_encoding
from kvpack.readers.writer import Writer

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
    _write_headers(
        message.subject, zip(("From", "To", "Date"), (message.sender, recipients, message.sent_date), strict=True), out
    )
    if message.html_body:
        read_html(message.html_body, out)
    elif message.body:
        out.verbatim(message.body)
    else:
        raise DocumentError(f"{out.report.label} has its text only in Outlook's own form. Save it as EML or HTML.")
    for attachment in message.attachments:
        out.report.left_out(ATTACHMENTS, attachment.file_name)


def _write_headers(subject: object, others: Iterable[tuple[str, object]], out: Writer) -> None:
    out.paragraph(str(subject or ""), heading=1)
    out.verbatim("\n".join(f"{name}: {' '.join(str(text).split())}" for name, text in others if text))


def _write_message(message: MIMEPart, out: Writer) -> None:
    _write_headers(message["Subject"], ((name, message[name]) for name in _HEADERS), out)
    _write_part(message, out)


def _write_part(part: MIMEPart, out: Writer) -> None:
    kind, inner = part.get_content_type(), list(part.iter_parts())
    if kind == "message/rfc822":
        _write_message(part.get_content(), out)
    elif kind == "multipart/alternative" and inner:  # The HTML has the tables, and what is struck out.
        body = part.get_body(("related", "html", "plain"))
        _write_part(next((each for each in inner if any(own is body for own in each.walk())), inner[0]), out)
    elif kind == "multipart/related" and inner:
        _write_part(inner[0], out)
        if any(len(each.get_payload()) > 100_000 for each in inner[1:] if each.get_content_maintype() == "image"):
            out.report.left_out("pictures")
    elif inner:
        for each in inner:
            _write_part(each, out)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        _write_text(part, out)
    elif not kind.endswith("-signature"):
        out.report.left_out(ATTACHMENTS, part.get_filename() or kind)


def _write_text(part: MIMEPart, out: Writer) -> None:
    data, named = part.get_payload(decode=True), web_encoding(part.get_content_charset(""))
    assert isinstance(data, bytes)
    text = data.decode(named, "replace").replace("\r\n", "\n") if named else decode(data, out.report.label, None)[0]
    if "\ufffd" in text:
        out.report.left_out("characters that are not in the message's encoding")
    if part.get_content_subtype() == "html":
        title = out.title
        read_html(text, out)
        out.title = title if out.blocks and out.blocks[0].kind == "heading" else out.title
    elif str(part.get_param("format")).lower() == "flowed":  # RFC 3676: a line that ends in a space goes on.
        out.verbatim(re.sub(r"(?<!\n--) \n(?:>+ ?)?", "" if part.get_param("delsp") == "yes" else " ", text))
    else:
        out.verbatim(text)
