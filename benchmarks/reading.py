"""How the time and memory of each reader grow with a file, up to the limits and past them.

Each file is made here, and read in a process of its own.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kvpack

sys.path.append(str(Path(__file__).parents[1]))
from tests.readers import files

LINE = "The ferry leaves pier two at seven, and turns for home before the tide. "
PAGE = "".join(files.lines_at(50, 700, [LINE] * 45))
NUMBERS = range(1000, 1005)
_ROW = "<row>" + "".join(f"<c><v>{number}</v></c>" for number in NUMBERS) + "</row>"
_OPEN_ROW = "".join(f"<table:table-cell><text:p>{number}</text:p></table:table-cell>" for number in NUMBERS)
_LIST = '<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0"><w:lvlText w:val="%1."/></w:lvl></w:abstractNum>'
_LIST += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
_CLAUSE = files.paragraph(LINE, settings='<w:numPr><w:numId w:val="1"/></w:numPr>')

# Each kind's file of so many units, and the count that comes close to the first limit that it meets.
KINDS: dict[str, tuple[Callable[[int], str | bytes], int]] = {
    "text.txt": (lambda count: LINE * count, 135_000),
    "headings.md": (lambda count: f"## Pier\n\n{LINE}\n\n" * count, 118_000),
    "list.html": (lambda count: "<ol>" + "<li>Tide" * count, 740_000),
    "table.html": (lambda count: "<table>" + "<tr><td>1<td colspan=1000>2<td>3" * count, 290_000),
    "clauses.docx": (lambda count: files.docx_of(_CLAUSE * count, numbering=_LIST), 120_000),
    "letters.docx": (lambda count: files.docx_of("<w:p><w:r><w:t>a</w:t></w:r></w:p>" * count), 2_900_000),
    "table.docx": (lambda count: files.docx_of(files.word_table(*[list("12345")] * count)), 180_000),
    "slides.pptx": (lambda count: files.pptx_of([LINE * 4] * count), 33_000),
    "numbers.xlsx": (lambda count: files.xlsx_of(_ROW * count), 265_000),
    "numbers.csv": (lambda count: "1000,1001,1002,1003,1004\n" * count, 265_000),
    "numbers.ods": (
        lambda count: files.open_of(
            "spreadsheet", f"<table:table>{f'<table:table-row>{_OPEN_ROW}</table:table-row>' * count}</table:table>"
        ),
        265_000,
    ),
    "text.odt": (lambda count: files.open_of("text", f"<text:p>{LINE}</text:p>" * count), 130_000),
    "chapters.epub": (lambda count: files.epub_of(*[f"<p>{LINE}</p>" * 40] * count), 3_200),
    "text.rtf": (lambda count: r"{\rtf1 " + rf"\pard\plain {{\b {LINE}}}\par " * count + "}", 130_000),
    "mail.mbox": (lambda count: f"From a Mon Jan 1 10:00:00 2024\nSubject: Tide\n\n{LINE * 10}\n\n" * count, 13_000),
    "cells.ipynb": (lambda count: files.notebook_of(*[{"cell_type": "markdown", "source": LINE * 4}] * count), 33_000),
    "pages.pdf": (lambda count: files.drawn_pdf(*[PAGE] * count), 3_000),
}


def read(path: Path) -> tuple[float, int, str]:
    """The seconds, the most bytes of memory, and the outcome. The first reading loads the libraries."""
    kvpack.read_document(path.with_stem("small"))
    start = time.process_time()
    try:
        outcome = f"{len(kvpack.read_document(path).text):,} characters"
    except kvpack.DocumentError as error:
        outcome = str(error).removeprefix(f"{path} ").partition(".")[0]
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return time.process_time() - start, 1024 * int(status["VmHWM"].split()[0]), outcome


def measure(path: Path, count: int) -> tuple[float, int, str]:
    for own, data in ((path.with_stem("small"), KINDS[path.name][0](2)), (path, KINDS[path.name][0](count))):
        own.write_bytes(data.encode() if isinstance(data, str) else data)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(read, [path])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--scale", type=float, default=1, help="Less than 1 for a quick run, which meets no limit.")
    arguments = parser.parse_args()
    print("| File | Near the limit | Time | Memory | Against a tenth of it | Half as large again | Time | Memory |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.kinds:
            count = max(10, int(arguments.scale * KINDS[name][1]))
            tenth, near, past = (measure(Path(folder, name), own) for own in (count // 10, count, count * 3 // 2))
            cells = [f"{outcome} | {seconds:.1f} s | {size / 1e6:.0f} MB" for seconds, size, outcome in (near, past)]
            print(f"| {name} | {cells[0]} | {near[0] / max(tenth[0], 1e-6):.1f}× | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
