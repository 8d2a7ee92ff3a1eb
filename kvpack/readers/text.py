"""Text files: their encoding, and Markdown's headings and front matter."""

import re
from itertools import accumulate, pairwise
from typing import Any

from kvpack.errors import DocumentError, OptionError
from kvpack.format.document import LONGEST_HEADING, Document, title_among
from kvpack.format.header import Heading

_FRONT_MATTER = re.compile(r"(?s)---[ \t]*\n(.*?)\n---[ \t]*\n")
_MAX_FRONT_MATTER = 20_000  # In characters.


def decode(data: bytes, label: str, encoding: str | None) -> tuple[str, tuple[str, ...]]:
    """The text, without a BOM and with line feeds for every kind of line end, and a note if the encoding is a guess."""
    check_encoding(encoding)
    codec, is_guess = (encoding, False) if encoding else _detect(data)
    try:
        text = data.decode(codec)
        text.encode()  # Some codecs let half a surrogate pair through.
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise DocumentError(
            f"{label} is not {encoding} text. Name another encoding, or leave --encoding out."
            if encoding
            else f"{label} is binary, or in an encoding that was not recognised. For text, give --encoding. "
            "Otherwise save it as PDF, DOCX or text."
        )
    notes = [f"{label} is not Unicode, and was read as {codec}. If that is wrong, give --encoding."] if is_guess else []
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), tuple(notes)


def _detect(data: bytes) -> tuple[str, bool]:
    """The encoding, among Unicode's, Windows' and ISO's, and whether it is a guess."""
    from chardet import EncodingEra, detect

    found = detect(data, encoding_era=EncodingEra.MODERN_WEB | EncodingEra.LEGACY_ISO, max_bytes=len(data) or 1)
    codec = found["encoding"] or "utf-8"
    if found["mime_type"] in ("text/html", "text/xml"):  # chardet has read the page's own declaration.
        return declared_codec(codec) or codec, False
    return codec, not (data.isascii() or codec.lower().startswith("utf"))


def declared_codec(charset: str) -> str | None:
    """What a page or a message means by a charset, after the WHATWG's standard: ISO-8859-1 is Windows-1252, say."""
    import webencodings

    return known.codec_info.name if (known := webencodings.lookup(charset)) else None


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise OptionError(f"{encoding!r} is not an encoding. Name one such as utf-8, cp1252 or gb18030.") from error


def read_markdown(text: str) -> Document:
    """Find the headings of a Markdown text, and leave the text itself as it is."""
    from markdown_it import MarkdownIt

    starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    # The closing line of front matter would be read as a heading's underline.
    skipped = match.end() if (match := _FRONT_MATTER.match(text)) else 0
    tokens = MarkdownIt().disable("inline").parse("\n" * text.count("\n", 0, skipped) + text[skipped:])
    headings = tuple(
        Heading(starts[token.map[0]], int(token.tag[1]), " ".join(inline.content.split())[:LONGEST_HEADING])
        for token, inline in pairwise(tokens)
        if token.type == "heading_open" and token.map and token.level == 0 and inline.content
    )
    return Document(text, title=title_among(headings), headings=headings)


def front_matter(text: str) -> dict[str, Any]:
    """The fields of the YAML that a text opens with. Values stay text, so that "no" and "1.10" keep their meaning."""
    if (match := _FRONT_MATTER.match(text[:_MAX_FRONT_MATTER])) is None:
        return {}
    import yaml

    try:
        fields = yaml.load(match[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    if not isinstance(fields, dict):
        return {}
    # Nested values are left out. No filter names them, and YAML's aliases could make them huge.
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    plain = {name: [each for each in value if isinstance(each, str)] for name, value in lists.items()}
    return plain | {name: value for name, value in fields.items() if isinstance(value, str)}
