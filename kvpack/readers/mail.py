"""E-mail: one message, a mailbox, Outlook's MSG, and a web page that was saved as one file."""

import codecs
import email
import email.policy
import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from email.message import EmailMessage, MIMEPart
from typing import Any

from kvpack.errors import DocumentError
from kvpack.readers.html import write_html
from kvpack.readers.text import declared_codec
from kvpack.readers.writer import ATTACHMENTS, PICTURES, Writer

_HEADERS = ("From", "To", "Cc", "Bcc", "Date")
_LONGEST_HEADER = 5000  # The standard library's parser slows down with the square of a header's length.
_POLICY = email.policy.default.clone(
    header_factory=lambda name, text: email.policy.default.header_factory(name, text[:_LONGEST_HEADER])
)
# A message starts at "From", a sender and a date, or at the bare word, and then a header must follow.
_DATE = rb"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? +(?:\w{3} +\d\d?|\d\d? \w{3} \d{4}) +\d\d?:\d\d"
_SEPARATOR = re.compile(rb"(?m)^From (?:.{0,200}? %s.*|-? ?\r?)\n(?=>From |[\w-]+:)" % _DATE)
_CALENDARS = ("text/calendar", "application/ics")
# Outlook's properties (MS-OXPROPS). Those of a meeting have names, which each file maps to numbers of its own.
_RECIPIENT_KIND, _RTF_BODY, _START, _END = 0x0C15, 0x1009, 0x0060, 0x0061
_AUTHOR, _SENDER = (0x0042, 0x5D02, 0x0065), (0x0C1A, 0x5D01, 0x0C1F)  # A name, and two places for an address.
_NAMED_PLACE, _NAMED_START, _NAMED_END = 0x8208, 0x820D, 0x820E


def read_mail(data: bytes, out: Writer) -> None:
    _write_message(_parsed(data), out)


def read_mailbox(data: bytes, out: Writer) -> None:
    for message in filter(bytes.strip, _SEPARATOR.split(_without_bom(data))):
        read_mail(re.sub(rb"(?m)^>(>*From )", rb"\1", message), out)


def read_web_archive(data: bytes, out: Writer) -> None:
    _write_part(_parsed(data), out)


def _without_bom(data: bytes) -> bytes:
    """An editor may have saved the file with a byte order mark, or with blank lines before the first header."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return (data.decode("utf-16").encode() if is_wide else data.removeprefix(codecs.BOM_UTF8)).lstrip()


def _parsed(data: bytes) -> EmailMessage:
    return email.message_from_bytes(_without_bom(data), EmailMessage, policy=_POLICY)


def read_outlook(data: bytes, out: Writer) -> None:
    from oxmsg import Message

    message = Message.load(io.BytesIO(data))
    own = message.properties
    author, sender = ([_text_property(own, number) for number in each] for each in (_AUTHOR, _SENDER))
    # A message that was sent on someone's behalf is from that author, not from its sender.
    names = author + sender[1:] if author[0] == sender[0] else author if any(author) else sender
    person = _person(*names)
    headers: dict[str, object] = {"From": person}
    if "@" not in person and (line := {k.lower(): v for k, v in message.message_headers.items()}.get("from")):
        headers["From"] = _POLICY.header_factory("From", " ".join(line.split()))
    for kind, name in enumerate(("To", "Cc", "Bcc"), 1):
        chosen = (
            each for each in message.recipients if (each.properties.int_prop_value(_RECIPIENT_KIND) or 1) & 3 == kind
        )
        headers[name] = ", ".join(_person(each.name, each.email_address) for each in chosen)
    headers["Date"] = message.sent_date
    _write_headers(message.subject, headers, out)
    if message.message_class.startswith(("IPM.Schedule.Meeting", "IPM.Appointment")):
        out.paragraph(_event(message.subject, *_meeting(data, own), is_off="Canceled" in message.message_class))
    if message.html_body:
        write_html(message.html_body, out)
    elif message.body:
        out.verbatim(message.body)
    elif own.binary_prop_value(_RTF_BODY):
        raise DocumentError(f"{out.report.label} has its text only in Outlook's own form. Save it as EML or HTML.")
    for attachment in message.attachments:
        out.report.left_out(ATTACHMENTS, attachment.file_name)


def _text_property(own: Any, number: int) -> str | None:
    with suppress(KeyError):  # The file lists the property, and lacks its stream.
        return own.str_prop_value(number)
    return None


def _person(name: str | None, *addresses: str | None) -> str:
    """The name with its first e-mail address. Exchange's internal addresses, which start with /O=, are left out."""
    address = next((each for each in addresses if each and "@" in each and each[0] != "/"), "")
    return f"{name} <{address}>" if name and address and address not in name else name or address


def _meeting(data: bytes, own: Any) -> tuple[str, str | None]:
    """The time and the place of an Outlook meeting."""
    from olefile import OleFileIO

    with OleFileIO(io.BytesIO(data)) as file:
        path = "__nameid_version1.0/__substg1.0_00030102"
        entries = struct.iter_unpack("<IHH", file.openstream(path).read() if file.exists(path) else b"")
        numbers = {name: 0x8000 + index for name, kind, index in entries if not kind & 1}
    start, end = (
        own.date_prop_value(numbers.get(named, 0)) or own.date_prop_value(plain)
        for named, plain in ((_NAMED_START, _START), (_NAMED_END, _END))
    )
    return _when(start, end), _text_property(own, numbers.get(_NAMED_PLACE, 0))


def _events(part: MIMEPart, out: Writer) -> Iterator[str]:
    """What a mail program shows of an invitation, above its text."""
    from icalendar import Calendar

    try:
        calendar: Any = Calendar.from_ical(_text_of(part, out))
        for event in calendar.walk("VEVENT"):
            is_off = "CANCEL" in f"{calendar.get('METHOD')} {event.get('STATUS')}".upper()
            when = _when(event.start, event.end) if "DTSTART" in event else ""
            when += f", repeating as {event['RRULE'].to_ical().decode()}" if "RRULE" in event else ""
            yield _event(event.get("SUMMARY"), when, event.get("LOCATION"), is_off=is_off)
    except (ValueError, AttributeError):
        out.report.left_out(ATTACHMENTS, part.get_filename() or "an invitation")


def _event(name: str | None, when: str, where: str | None, *, is_off: bool) -> str:
    """As one sentence, so that a question about the event finds its time and its place."""
    facts = [name or "untitled", when and f"on {when}", where and f"at {where}"]
    return f"{'Cancelled event' if is_off else 'Event'}: {', '.join(filter(None, facts))}."


def _when(start: date | None, end: date | None) -> str:
    if isinstance(start, datetime):
        last = ""
        if end not in (None, start):
            last = f" to {end:%H:%M}" if f"{end:%F}" == f"{start:%F}" else f" to {end:%F %H:%M}"
        return f"{start:%F %H:%M}{last} {start.tzinfo or ''}".strip()
    if start and end and (end := end - timedelta(1)) > start:  # A whole day ends when the next begins.
        return f"{start} to {end}"
    return str(start or "")


def _write_headers(subject: object, headers: dict[str, object], out: Writer) -> None:
    out.paragraph(str(subject or ""), heading=1)
    out.verbatim("\n".join(f"{name}: {' '.join(str(text).split())}" for name, text in headers.items() if text))


def _write_message(message: MIMEPart, out: Writer) -> None:
    _write_headers(_header(message, "Subject", out), {name: _header(message, name, out) for name in _HEADERS}, out)
    # An invitation often comes twice: as a form of the text, and as an attachment.
    calendars = (each for each in _own_parts(message) if each.get_content_type() in _CALENDARS)
    for event in dict.fromkeys(event for calendar in calendars for event in _events(calendar, out)):
        out.paragraph(event)
    _write_part(message, out)


def _own_parts(part: MIMEPart) -> Iterator[MIMEPart]:
    """The part and all parts within it, except those of attached messages."""
    yield part
    if part.get_content_maintype() == "multipart":
        for each in part.iter_parts():
            yield from _own_parts(each)


def _header(message: MIMEPart, name: str, out: Writer) -> object:
    """Old programs write a header in the body's encoding, without marking that."""
    text = ", ".join(str(own) for key, own in message.raw_items() if key.lower() == name.lower())
    data = "".join(text[:_LONGEST_HEADER].splitlines()).encode(errors="surrogateescape")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        codec = declared_codec(next(filter(None, message.get_charsets()), ""))
        text = data.decode(codec, "replace") if codec and codec != "utf-8" else out.report.decode(data)
    return text and _POLICY.header_factory(name, text)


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
    elif not (kind.endswith("-signature") or kind in _CALENDARS):
        out.report.left_out(ATTACHMENTS, part.get_filename() or kind)


def _text_of(part: MIMEPart, out: Writer) -> str:
    data, codec = part.get_payload(decode=True), declared_codec(part.get_content_charset(""))
    assert isinstance(data, bytes)
    text = data.decode(codec, "replace").replace("\r\n", "\n") if codec else out.report.decode(data)
    if "\ufffd" in text:
        out.report.left_out("characters that are not in the message's encoding")
    return text


def _write_text(part: MIMEPart, out: Writer) -> None:
    text = _text_of(part, out)
    if part.get_content_subtype() == "html":
        title = out.title
        write_html(text, out)
        if out.blocks and out.blocks[0].kind == "heading":  # The subject is a better title than the HTML's.
            out.title = title
    elif str(part.get_param("format")).lower() == "flowed":
        out.verbatim("".join(_unflowed(text, deletes_space=str(part.get_param("delsp")).lower() == "yes")))
    else:
        out.verbatim(text)


def _unflowed(text: str, *, deletes_space: bool) -> Iterator[str]:
    """RFC 3676: a line that ends in a space goes on in the next, if that is quoted as deeply."""
    open_depth = None
    for line in text.split("\n"):
        depth, words = len(line) - len(line.lstrip(">")), line.lstrip(">").removeprefix(" ")
        if depth != open_depth or words == "-- ":
            yield "\n" + ">" * depth + " " * bool(depth and words)
        open_depth = depth if words.endswith(" ") and words != "-- " else None
        yield words[:-1] if open_depth is not None and deletes_space else words
