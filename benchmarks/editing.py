"""The parts that are fitted again when a paragraph is added to a long document, which is all the documents in a row."""

import tempfile
from pathlib import Path

from documents import SAMPLES, make_parser, read_documents

import kvpack


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--part-tokens", type=int, default=1024)
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--before", nargs="+", type=int, default=[2], metavar="N", help="Add one before the Nth.")
    arguments = parser.parse_args()
    paragraphs = [each for document in read_documents(arguments) for each in document.text.split("\n\n")]
    added = max((SAMPLES / "handbook.txt").read_text().split("\n\n"), key=len)
    options = {name: getattr(arguments, name) for name in ("model", "device", "dtype", "part_tokens", "effort")}
    with tempfile.TemporaryDirectory() as folder:
        for place in (None, *arguments.before):
            if place is not None:
                paragraphs.insert(place - 1, added)
            (path := Path(folder, "document.txt")).write_text("\n\n".join(paragraphs), encoding="utf-8")
            result = kvpack.build_file(path, **options)
            label, count = f"A paragraph before number {place}" if place else "At first", len(result.pack.parts)
            print(f"{label}: {count - result.kept_parts} of {count} parts fitted in {result.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
