"""Markdown: its headings and its front matter."""

import re
from itertools import accumulate, pairwise
from typing import Any

from kvpack.format.document import LONGEST_HEADING, Document, Heading, title_among

_FRONT_MATTER = re.compile(r"(?s)---[ \t]*\n(.*?)\n---[ \t]*\n")
_MAX_FRONT_MATTER = 20_000  # In characters.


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
    plain = {
        name: [each for each in own if isinstance(each, str)] for name, own in fields.items() if isinstance(own, list)
    }
    return plain | {name: value for name, value in fields.items() if isinstance(value, str)}
