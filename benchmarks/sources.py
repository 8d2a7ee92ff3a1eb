"""What it costs a question that a large library follows its sources.

The library is built as any other, with a tiny random model. Its files repeat the data's paragraphs, so few are fitted.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from documents import make_parser, read_documents

import kvpack
from kvpack.search import catalogue

sys.path.append(str(Path(__file__).parents[1]))
from tests.tiny import tiny_model, tiny_tokenizer


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def build_library(folder: Path, texts: list[str], count: int) -> list[Path]:
    """A hundred files to a folder, in a repository with ignore rules."""
    for each in (tiny_model(), tiny_tokenizer()):
        each.save_pretrained(folder / "model")
    files = [folder / "docs" / str(number // 100) / f"{number}.txt" for number in range(count)]
    (folder / "docs" / ".git").mkdir(parents=True)
    (folder / "docs" / ".gitignore").write_text("*.log\n/build/\ndrafts/\n")
    for numbers in (range(min(count, len(texts))), range(len(texts), count)):
        for number in numbers:
            files[number].parent.mkdir(exist_ok=True)
            files[number].write_text(texts[number % len(texts)])
        kvpack.build_folder(folder / "docs", folder / "packs", model=str(folder / "model"), ratio=1, effort="fast")
    return files


def show_searches(label: str, folder: Path, questions: list[str]) -> kvpack.Library:
    library = kvpack.Library(folder)
    search = partial(library.search, retriever="words")
    search(questions[0])
    whole = [milliseconds(partial(search, question)) for question in questions]
    checks = [milliseconds(library._catalogue._refresh) for _ in questions]
    print(
        f"{label}: a search takes a median of {median(whole):.1f} ms. Its check takes {median(checks):.2f} ms, "
        f"and at most {max(checks):.2f}",
        flush=True,
    )
    return library


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--packs", type=int, default=10_000)
    arguments = parser.parse_args()
    documents = read_documents(arguments)
    texts = [text[:300] for document in documents for text in document.text.split("\n\n") if text.strip()][:100]
    questions = [entry.question for document in documents for entry in document.questions][:200]
    with tempfile.TemporaryDirectory() as name:
        files, packs = build_library(Path(name), texts, arguments.packs), Path(name, "packs")
        for label in ("Indexing", "Opening the index again"):
            print(f"{label}: {milliseconds(lambda: kvpack.Library(packs).num_parts):,.0f} ms", flush=True)
        library = show_searches(f"{len(files):,} packs", packs, questions)
        for label, text in (("an edit", "Zebras graze."), ("a second edit", "Zebras sleep.")):
            files[0].write_text(text)
            spent = milliseconds(partial(library.search, "zebras", retriever="words"))
            assert library.search("zebras", retriever="words")[0].passages[0].text == text
            print(f"The first search after {label}: {spent:,.0f} ms", flush=True)
        usual, catalogue.ALWAYS_POLLED = catalogue.ALWAYS_POLLED, sys.maxsize
        show_searches("Without inotify", packs, questions)
        catalogue.ALWAYS_POLLED = usual


if __name__ == "__main__":
    main()
