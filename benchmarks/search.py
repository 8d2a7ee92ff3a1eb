"""Which documents a question is sent to, and how long a search takes over a large library.

Search reads only a pack's text, so the packs here hold the real texts beside the slots of a tiny random model.
"""

import dataclasses
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import mean, median

import msgspec
import numpy as np
from documents import Document, make_parser, read_documents, read_pairs
from msgspec.structs import replace

import kvpack
from kvpack.ask.focusing import find_evidence
from kvpack.ask.options import Options
from kvpack.ask.routing import Router
from kvpack.documents.questions import contains
from kvpack.format.contents import Contents, write_contents
from kvpack.format.document import source_of
from kvpack.progress import silent
from kvpack.readers.reading import read_document
from kvpack.search import models
from kvpack.search.options import HYBRID, chosen_retriever

sys.path.append(str(Path(__file__).parents[1]))
from tests.tiny import tiny_model, tiny_tokenizer

# Written by a model. None names a subject.
FOLLOW_UPS = """Does that apply to me too?|Why?|Tell me more.|When was that?|Are you sure?|Who else was involved?
And what happened after that?|Can you give an example?|How long did it last?|Is that still the case today?
What does that mean in practice?|Where exactly?|Were there any exceptions?|What was the outcome?|How much did it cost?
Could you explain it more simply?|What about the others?|Who decided that?|Is that a lot?|What are the reasons?
Which source says so?|And before then?|How does that compare with other countries?|I don't understand.
What were the consequences?""".replace("\n", "|").split("|")

COLD_LOAD = """import time; from kvpack.search import models
for name in {names!r}: models._model(name)
print(time.process_time())"""


class Asked(msgspec.Struct):
    """A question with the documents that it needs, and the turns before it."""

    question: str
    needs: list[str] = []
    messages: list[dict[str, str]] = []
    kind: str = ""
    answers: list[str] = []


class WithNeeds(msgspec.Struct):
    questions: list[Asked]


class Translated(msgspec.Struct):
    id: str
    language: str
    question: str


def write_packs(texts: Mapping[str, str | kvpack.Document], folder: Path) -> None:
    model = kvpack.build(tiny_model(), tiny_tokenizer(), "A text.")._contents
    for number, (name, text) in enumerate(texts.items()):
        document = kvpack.Document(text, name) if isinstance(text, str) else replace(text, name=name)
        part = dataclasses.replace(model.parts[0](), text=np.frombuffer(document.text.encode(), np.uint8))
        header = replace(model.header, source=source_of(document))
        with (folder / f"{number}.safetensors").open("wb") as file:
            write_contents(Contents(header, model.prefix, [lambda part=part: part], list), file)


def read_by(library: kvpack.Library, *turns: str) -> list[str | None]:
    """The documents that the last of these turns would read, with an empty answer to each earlier one."""
    messages = [{"role": role, "content": text} for turn in turns for role, text in (("user", turn), ("assistant", ""))]
    return [each.source.name for each in Router(library, Options()).route(messages[:-1]).hits]


def show(what: str, outcomes: Iterable[bool]) -> None:
    outcomes = list(outcomes)
    print(f"{what}: {mean(outcomes or [0]):.1%} of {len(outcomes)}", flush=True)


class Stopwatch:
    """Times each piece of work without the results that the models have cached."""

    def __init__(self) -> None:
        self._wall, self._cpu = list[float](), list[float]()

    def __enter__(self) -> None:
        models.forget_queries()
        self._start = time.perf_counter(), time.process_time()

    def __exit__(self, *_: object) -> None:
        self._wall.append(1000 * (time.perf_counter() - self._start[0]))
        self._cpu.append(1000 * (time.process_time() - self._start[1]))

    def __str__(self) -> str:
        wall, cpu = self._wall, self._cpu
        return (
            f"median {median(wall):.1f} ms, mean {mean(wall):.1f}, slowest {max(wall):.1f}; "
            f"in CPU time, median {median(cpu):.1f} and mean {mean(cpu):.1f}"
        )


def measure_models() -> None:
    """The downloads of the models that have run, and the time that a new process takes to import and load them."""
    files = ("config.json", "tokenizer.json", "model.safetensors")
    searching = [name for name in models._loaded if name != models.READER]
    for label, names in (("The search models", searching), ("With the reader", [*searching, models.READER])):
        if names and set(names) <= models._loaded.keys():
            size = sum(Path(models._fetch(name, silent, file)).stat().st_size for name in names for file in files)
            seconds = float(subprocess.check_output([sys.executable, "-c", COLD_LOAD.format(names=names)]))
            print(f"{label}: {size / 1e6:.0f} MB to download, and {seconds:.2f} s of CPU time to load")


def measure_search(library: kvpack.Library, asked: list[tuple[str, str]], label: str | None) -> None:
    """Without a label, the search is only timed."""
    stopwatch, firsts, declined = Stopwatch(), [], []
    library.search(asked[0][1])  # A question in another language loads other models.
    for name, question in asked:
        with stopwatch:
            found = library.search(question)
        firsts.append([source.name for source in found[:1]] == [name])
        declined.append(label is not None and library.declines(question))
    print(f"{len(asked)} searches: {stopwatch}")
    if label is not None:
        show(f"{label}, the right document is first", firsts)
        show(f"{label}, declined", declined)


def measure_declining(documents: list[Document], asked: list[tuple[str, str]], folder: Path) -> None:
    kept = {str(number): document.text for number, document in enumerate(documents) if number % 2 == 0}
    folder.mkdir()
    write_packs(kept, folder)
    library = kvpack.Library(folder)
    show("Declined, of questions on documents left out", (library.declines(q) for name, q in asked if name not in kept))
    show("Declined, of the others", (library.declines(q) for name, q in asked if name in kept))


def measure_conversations(library: kvpack.Library, asked: list[tuple[str, str]]) -> None:
    """Each conversation opens with a question that was sent to its own document."""
    rng, stayed, left = random.Random(0), [], []
    for number, (name, opening) in enumerate(rng.sample(asked, min(len(asked), 4 * len(FOLLOW_UPS)))):
        if read_by(library, opening)[:1] == [name]:
            other, question = rng.choice([each for each in asked if each[0] != name])
            stayed.append(read_by(library, opening, FOLLOW_UPS[number % len(FOLLOW_UPS)])[:1] == [name])
            left.append(read_by(library, opening, question)[:1] == [other])
    show("Vague follow-ups that stay with their document", stayed)
    show("Questions on a new subject that go to theirs", left)


def measure_needs(library: kvpack.Library, asked: list[Asked]) -> None:
    """A question of the kind "open" has no answer, and is counted apart."""
    routed = []
    for each in asked:
        route = Router(library, Options()).route([*each.messages, {"role": "user", "content": each.question}])
        routed.append((each, [choice.source.name for choice in route.hits]))
    answerable = [(set(each.needs), names) for each, names in routed if each.kind != "open"]
    show("A needed document is read first", (not needs.isdisjoint(names[:1]) for needs, names in answerable))
    show("All needed documents are read", (needs.issubset(names) for needs, names in answerable))
    show("Declined, of the answerable questions", (not names for _, names in answerable))
    if len(answerable) < len(routed):
        show("Declined, of the open questions", (not names for each, names in routed if each.kind == "open"))
    print(f"Parts read: a mean of {mean([len(names) for _, names in answerable if names] or [0]):.2f}")


def measure_focus(library: kvpack.Library, asked: list[Asked]) -> None:
    """All that comes before the language model: routing, and finding the evidence."""
    if chosen_retriever(None) == HYBRID:
        models.load_reader()
    stopwatch, right, warned = Stopwatch(), [], {True: [], False: []}
    for each in asked:
        last_answer = "".join(turn["content"] for turn in each.messages[-1:])
        with stopwatch:
            route = Router(library, Options()).route([*each.messages, {"role": "user", "content": each.question}])
            texts = [library._open(hit).text for hit in route.hits]
            form = route.form if route.hits else "free"
            evidence = find_evidence(texts, route.hits, form, last_answer, by_meaning=route.is_by_meaning)
        warned[each.kind == "open"].append(evidence.is_open or not route.hits)
        if each.answers and each.kind != "yes-no":
            right.append(contains(evidence.text, each.answers))
    print(f"{len(asked)} questions, routed and focused: {stopwatch}")
    show("The sentence in focus has the answer", right)
    show("Declined or warned of, of the answerable questions", warned[False])
    if warned[True]:
        show("Declined or warned of, of the open questions", warned[True])


def measure_folder(documents: Path, questions: Path, some: slice, *, with_focus: bool) -> None:
    paths = sorted(path for path in documents.rglob("[!.]*") if path.is_file())
    with tempfile.TemporaryDirectory() as folder:
        write_packs({path.relative_to(documents).as_posix(): read_document(path) for path in paths}, Path(folder))
        library, asked = kvpack.Library(folder), msgspec.json.Decoder(Asked).decode_lines(questions.read_bytes())[some]
        measure_needs(library, asked)
        if with_focus:
            measure_focus(library, asked)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", type=int, help="Time a library filled up to this with packs of random words.")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Ask every Nth question.")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="Leave out the first N questions.")
    parser.add_argument("--asked-in", type=Path, metavar="FILE", help="Questions in other languages.")
    parser.add_argument("--pairs", type=Path, metavar="FILE", help="Two questions about two documents in each turn.")
    parser.add_argument("--outside", action="store_true", help="Leave every second document out of the library.")
    parser.add_argument("--follow-ups", action="store_true", help="Go on from a first question.")
    parser.add_argument("--focus", action="store_true", help="Also find the sentence that answers, and time it all.")
    parser.add_argument("--needs", action="store_true", help="The questions have needs, and may have earlier turns.")
    parser.add_argument("--questions", type=Path, metavar="FILE", help="Questions with needs, where data is a folder.")
    arguments = parser.parse_args()
    some = slice(arguments.skip, None, arguments.every)
    if arguments.questions:
        measure_folder(arguments.data, arguments.questions, some, with_focus=arguments.focus)
        return
    if arguments.needs and (arguments.data is None or arguments.lines):
        parser.error("--needs takes a whole data file.")
    documents = read_documents(arguments)
    # Numbers for names, since a title would help the search.
    names = {document.id: str(number) for number, document in enumerate(documents)}
    texts = {names[document.id]: document.text for document in documents}
    asked = [(names[each.id], entry.question) for each in documents for entry in each.questions][some]
    if arguments.parts:
        rng, words = random.Random(0), " ".join(texts.values()).split()
        fillers = ["\n\n".join(" ".join(rng.choices(words, k=120)) for _ in range(5)) for _ in range(30)]
        # A passage is indexed with its file's name, but not the suffix. So the repeated passages are embedded once.
        texts |= {f"filler.{number}": rng.choice(fillers) for number in range(len(texts), arguments.parts)}
    with tempfile.TemporaryDirectory() as folder:
        write_packs(texts, Path(folder))
        for label in ("Indexing", "Opening the index again"):
            start = time.perf_counter()
            (library := kvpack.Library(folder)).search("A first search embeds the passages.")
            print(f"{label}: {time.perf_counter() - start:.2f} s for {library.num_parts:,} parts", flush=True)
        if arguments.needs:
            lines = msgspec.json.Decoder(WithNeeds).decode_lines(arguments.data.read_bytes())
            needing = [each for line in lines for each in line.questions][some]
            measure_needs(library, [replace(each, needs=[names[id] for id in each.needs]) for each in needing])
        elif not (arguments.asked_in or arguments.pairs or arguments.follow_ups or arguments.outside):
            measure_search(library, asked, None if arguments.parts else "In the documents' language")
        if arguments.asked_in:
            translated = msgspec.json.Decoder(Translated).decode_lines(arguments.asked_in.read_bytes())
            others = [(names[each.id], each.question) for each in translated if each.id in names]
            measure_search(library, others[some], "In other languages")
        if arguments.pairs:
            pairs = read_pairs(arguments.pairs, documents)[some]
            show("Both are read", (set(read_by(library, each.turn)) >= set(map(names.get, each.ids)) for each in pairs))
        if arguments.follow_ups:
            measure_conversations(library, asked)
        if arguments.outside:
            measure_declining(documents, asked, Path(folder, ".half"))
        if arguments.focus:
            entries = [entry for each in documents for entry in each.questions][some]
            measure_focus(
                library, [Asked(each.question, kind=each.kind or "", answers=list(each.answers)) for each in entries]
            )
        measure_models()


if __name__ == "__main__":
    main()
