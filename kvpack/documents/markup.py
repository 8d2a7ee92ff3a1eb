"""Markdown, and HTML and Word by way of Markdown, which keeps their headings, lists and tables."""

import io
import re
import warnings
import zipfile
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from kvpack.errors import DocumentError
from kvpack.format.document import Document, Heading

MAX_UNPACKED_BYTES = 100_000_000
LONGEST_HEADING = 200  # The most characters of a heading that are kept.

_FRONT_MATTER = re.compile(r"(?s)---[ \t]*\n(.*?)\n---[ \t]*\n")
_MAX_FRONT_MATTER = 20_000  # In characters.
_UNSEEN = "head, script, style, template, noscript, svg, [hidden]"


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
    top = [heading for heading in headings if heading.level == 1]
    return Document(text, title=top[0].text if len(top) == 1 and top[0] == headings[0] else None, headings=headings)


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
    plain = {
        name: [each for each in own if isinstance(each, str)] for name, own in fields.items() if isinstance(own, list)
    }
    return plain | {name: value for name, value in fields.items() if isinstance(value, str)}


def read_html(html: str, label: str) -> Document:
    import bs4
    from markdownify import MarkdownConverter

    with warnings.catch_warnings(action="ignore"):  # It warns of a page that looks like a file name, or like XML.
        soup = bs4.BeautifulSoup(html, "lxml")
    title = soup.select_one("head > title")
    title_text = " ".join(title.get_text().split())[:LONGEST_HEADING] if title else ""
    for element in soup.select(_UNSEEN):
        element.extract()
    for image in soup.find_all("img"):
        image.replace_with(str(image.get("alt") or ""))
    # Without a mark, 10<sup>3</sup> would read as 103.
    options: dict[str, Any] = {"heading_style": "ATX", "bullets": "-", "sup_symbol": "^", "table_infer_header": True}
    options |= {"escape_asterisks": False, "escape_underscores": False, "strip": ["a", "b", "strong", "i", "em"]}
    try:
        text = MarkdownConverter(**options).convert_soup(soup).strip()
    except RecursionError as error:
        raise DocumentError(f"{label} is nested too deeply to read. Save it as text or PDF.") from error
    if not text:
        raise DocumentError(f"{label} shows no text, only pictures or scripts. Save what it shows as text.")
    document = read_markdown(text + "\n")
    return msgspec.structs.replace(document, title=title_text or document.title)


def read_docx(data: bytes, label: str) -> Document:
    import mammoth

    if data.startswith(b"\xd0\xcf\x11\xe0"):  # Word wraps an encrypted file in its older format.
        raise DocumentError(f"{label} is locked with a password, or is an old .doc file. Save it as a plain DOCX.")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Any part can be named as the text, so all count but what is mostly stored as it is, such as pictures.
            if sum(item.file_size - item.compress_size for item in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise DocumentError(f"{label} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB of text. Split it.")
        no_image = mammoth.images.img_element(lambda image: {})
        style_map = "p[style-name='Title'] => h1:fresh"
        html = mammoth.convert_to_html(io.BytesIO(data), convert_image=no_image, style_map=style_map).value
    except (DocumentError, MemoryError):
        raise
    except Exception as error:  # mammoth has no errors of its own, and lets through whatever its parts raise.
        raise DocumentError(f"{label} is damaged, or is not a Word file. Save it again as DOCX.") from error
    return read_html(html, label)
