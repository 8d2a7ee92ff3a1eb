"""Jupyter notebooks: their text, code and printed results."""

import re
from itertools import pairwise
from typing import Any

import msgspec

from kvpack.readers.html import write_html
from kvpack.readers.text import read_markdown
from kvpack.readers.writer import PICTURES, Writer

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_INLINE_FILE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")

_Lines = str | list[str]


class _Output(msgspec.Struct):
    text: _Lines = ""
    data: dict[str, Any] = {}
    ename: str = ""
    evalue: str = ""


class _Cell(msgspec.Struct):
    cell_type: str
    source: _Lines = ""
    outputs: list[_Output] = []
    attachments: dict[str, Any] | None = None


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def read_notebook(data: bytes, out: Writer) -> None:
    for number, cell in enumerate(msgspec.json.decode(out.report.decode(data), type=_Notebook).cells, 1):
        if cell.cell_type == "markdown":
            _write_markdown("".join(cell.source), out)
        else:
            out.verbatim("".join(cell.source), "code")
        for output in cell.outputs:
            _write_output(output, out)
        if cell.attachments or any(kind.startswith("image/") for output in cell.outputs for kind in output.data):
            out.report.left_out(PICTURES, f"cell {number}")


def _write_output(output: _Output, out: Writer) -> None:
    html, markdown, text = ("".join(output.data.get(f"text/{kind}", "")) for kind in ("html", "markdown", "plain"))
    if "<table" in html or (html and text.startswith("<IPython")):
        write_html(html, out)
    elif markdown:
        _write_markdown(markdown, out)
    elif not any(kind.startswith("image/") for kind in output.data):
        printed = text or "".join(output.text) or (output.ename and f"{output.ename}: {output.evalue}")
        # A progress bar overwrites its line after each carriage return. Only the last state is kept.
        lines = (line.rstrip("\r").rpartition("\r")[2] for line in _COLOUR.sub("", printed).split("\n"))
        out.verbatim("\n".join(lines))


def _write_markdown(text: str, out: Writer) -> None:
    text = _INLINE_FILE.sub("", text)
    headings = {heading.start: heading for heading in read_markdown(text).headings}
    for start, end in pairwise(sorted({0, *headings, len(text)})):
        section = text[start:end]
        if start in headings:
            out.paragraph(headings[start].text, headings[start].level)
            section = re.sub(r"\A *#.*|\A(?s:.*?)\n *[-=]+ *(?:\n|\Z)", "", section, count=1)
        out.verbatim(section)
