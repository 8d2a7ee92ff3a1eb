"""The share of table rows that are read whole, on PDFs with the ground truth of the ICDAR 2013 table competition.

A row is whole if one row of a reader's tables has its cells in their order, ignoring white space, and nothing else but
the merged cells that reach into it. Rows of headings and rows of one cell do not count, since readers rightly differ on
those. Other readers run only if they are installed.
"""

import argparse
import re
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree import ElementTree

Rows = list[list[str]]


def markdown_rows(text: str) -> Rows:
    return [re.split(r"(?<!\\)\|", line.strip()[1:-1]) for line in text.splitlines() if line.startswith("|")]


def by_kvpack(path: Path) -> Rows:
    import kvpack

    return markdown_rows(kvpack.read_document(path).text)


def by_pdfplumber(path: Path, strategy: str) -> Rows:
    import pdfplumber

    settings = {"vertical_strategy": strategy, "horizontal_strategy": strategy}
    with pdfplumber.open(path) as pdf:
        return [row for page in pdf.pages for table in page.extract_tables(settings) for row in table]


def by_camelot(path: Path, flavor: str) -> Rows:
    import camelot

    return [row for table in camelot.read_pdf(str(path), pages="all", flavor=flavor) for row in table.data]


def by_gmft(path: Path) -> Rows:
    from gmft.auto import AutoTableDetector, AutoTableFormatter
    from gmft.pdf_bindings import PyPDFium2Document

    detector, formatter = AutoTableDetector(), AutoTableFormatter()
    tables = [formatter.extract(each).df() for page in PyPDFium2Document(str(path)) for each in detector.extract(page)]
    return [row for table in tables for row in [list(table.columns), *table.fillna("").to_numpy().tolist()]]


def by_pdf_oxide(path: Path) -> Rows:
    from pdf_oxide import PdfDocument

    return markdown_rows(PdfDocument(str(path)).to_markdown_all())


def by_pymupdf4llm(path: Path) -> Rows:
    import pymupdf4llm

    return markdown_rows(pymupdf4llm.to_markdown(str(path), use_ocr=False))


READERS: dict[str, Callable[[Path], Rows]] = {
    "kvpack": by_kvpack,
    **{f"pdfplumber-{own}": lambda path, own=own: by_pdfplumber(path, own) for own in ("lines", "text")},
    **{
        f"camelot-{own}": lambda path, own=own: by_camelot(path, own)
        for own in ("lattice", "stream", "network", "hybrid", "ml")
    },
    "gmft": by_gmft,
    "pdf-oxide": by_pdf_oxide,
    "pymupdf4llm": by_pymupdf4llm,
}


def plain(text: str | None) -> str:
    """Letters, digits and the signs of numbers. Readers differ in bullets, dashes, and markup for bold or exponents."""
    text = unicodedata.normalize("NFKC", re.sub(r"</?(br|su[bp]|u|mark)>", "", text or "")).casefold()
    return "".join(re.findall(r"[^\W_]|[.,%](?<=\d.)", text))


def cells_of(row: list[str]) -> tuple[str, ...]:
    return tuple(text for text in map(plain, row) if text)


def true_rows(path: Path) -> Iterator[set[tuple[str, ...]]]:
    """For each row, the ways to read it whole: a merged cell stands once, or in each of its rows and columns."""
    for region in ElementTree.parse(path).iter("region"):
        rows, heading_end = defaultdict(list), None
        for cell in region.iter("cell"):
            (top, bottom), (left, right) = (
                (int(cell.get(f"start-{own}")), int(cell.get(f"end-{own}") or cell.get(f"start-{own}")))
                for own in ("row", "col")
            )
            for row in range(top, bottom + 1):
                rows[row].append((left, cell.findtext("content"), row > top, bottom, right - left + 1))
        for row, cells in sorted(rows.items()):
            if heading_end is None or row <= heading_end:  # A heading goes on below a cell that spans columns.
                heading_end = max(heading_end or 0, *(max(each[3], row + (each[4] > 1)) for each in cells))
            elif len(own := cells_of([text for _, text, is_above, *_ in sorted(cells) if not is_above])) > 1:
                wide = [text for _, text, _, _, width in sorted(cells) for _ in range(width)]
                yield {own, cells_of([each[1] for each in sorted(cells)]), cells_of(wide)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="With NAME.pdf and NAME-str.xml.")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=["kvpack"])
    parser.add_argument("--misses", action="store_true", help="Print each file's first rows that are not whole.")
    arguments = parser.parse_args()
    for name in arguments.readers:
        counts, start = defaultdict[str, Counter[str]](Counter), time.perf_counter()
        for folder, truth in ((each, path) for each in arguments.folders for path in sorted(each.glob("*-str.xml"))):
            if not (path := truth.with_name(truth.name.replace("-str.xml", ".pdf"))).exists():
                continue
            try:
                read = set(map(cells_of, READERS[name](path)))
            except ImportError:
                raise
            except Exception as error:
                print(f"{name} failed on {path.name}: {error!r:.100}")
                read = set()
            missed = [min(ways, key=len) for ways in true_rows(truth) if ways.isdisjoint(read)]
            counts[folder.name].update(files=1, rows=len(list(true_rows(truth))), missed=len(missed))
            if arguments.misses and missed:
                print(path.name, len(missed), *(f"\n    {' | '.join(each)[:150]}" for each in missed[:3]))
        counts["all"] = sum(counts.values(), Counter())
        shares = (f"{key}: {1 - own['missed'] / own['rows']:.1%} of {own['rows']:,}" for key, own in counts.items())
        print(
            f"{name}, {counts['all']['files']} files in {time.perf_counter() - start:.0f} s.",
            ". ".join(shares),
            flush=True,
        )


if __name__ == "__main__":
    main()
