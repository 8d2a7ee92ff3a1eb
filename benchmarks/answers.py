"""The exam of kvpack eval, for the packs beside ordinary RAG and the best sentence with no model.

The data is JSON Lines of documents with their questions, or a folder of documents and then a file of questions, whose
lines --lines then counts. Where questions name the documents that they need, the library holds every document, and
--lines chooses only the questions. Packs are built into the given folder, and kept there for the next run. The
questions never feed a build.
"""

import argparse
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from unittest import mock

import msgspec
import torch
from documents import Document, make_parser, read_documents, read_pairs
from library import build, build_from
from report import print_table

import kvpack
from kvpack.ask.options import Options, checked
from kvpack.ask.routing import Router
from kvpack.cli.evaluate import exam_rows
from kvpack.documents.questions import Question, check_gold, figures_in
from kvpack.evaluation.exam import Reply, examine, summarise
from kvpack.evaluation.rag import answer_from_texts, prompt_of
from kvpack.machine import num_threads
from kvpack.sync import folders

FIGURE_CELL = re.compile(r"[^\w|]*\d[\d,.]*[^\w|]*(?:million|billion|thousand|bn|[mkp])?\W*")
YEAR = re.compile(r"(?:19|20)\d\d")


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("questions", nargs="?", type=Path, help="The file of questions, for a folder of documents.")
    parser.add_argument("--packs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--passages", nargs="*", type=int, default=[1, 3, 5], help="How many RAG is given, if any.")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Ask every Nth question.")
    parser.add_argument("--unfocused", action="store_true", help="Also ask the packs with focus=False.")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--own", action="store_true", help="Ask each document's own pack, and its whole text.")
    way.add_argument("--pairs", type=Path, metavar="FILE", help="Ask two questions in each turn. Both must be right.")
    way.add_argument("--fit-read", action="store_true", help="Hold every document, and fit only those that are read.")
    way.add_argument("--text", action="store_true", help="Fit nothing, and ask as `kvpack ask docs/` does at first.")
    parser.add_argument("--max-new-tokens", type=int, help="In place of the exam's 96 or 192.")
    parser.add_argument("--no-timing", action="store_true", help="Do not time the first tokens.")
    parser.add_argument("--save", type=Path, metavar="FILE", help="Write every answer and its marks as JSON Lines.")
    parser.add_argument("--rouge", action="store_true", help="Also give ROUGE-L, for long answers.")
    arguments = parser.parse_args()
    if bool(arguments.data and arguments.data.is_dir()) != bool(arguments.questions):
        parser.error("Give a folder of documents with a file of questions, or JSON Lines of documents alone.")
    if arguments.questions and (arguments.own or arguments.pairs):
        parser.error("--own and --pairs are for JSON Lines of documents.")
    return arguments


def rouge_l(text: str, golds: tuple[str, ...]) -> float:
    """The F1 of the longest common subsequence of words, with the closest gold answer. Words are not stemmed."""
    said, best = re.findall(r"\w+", text.lower()), 0.0
    for gold in (re.findall(r"\w+", each.lower()) for each in golds):
        lengths = [0] * (len(gold) + 1)
        for word in said:
            earlier = lengths.copy()
            for at, own in enumerate(gold):
                lengths[at + 1] = earlier[at] + 1 if word == own else max(earlier[at + 1], lengths[at])
        best = max(best, 2 * lengths[-1] / (len(said) + len(gold)))
    return best


def with_other_cells(question: Question, text: str) -> Question:
    """Where a gold answer is a figure in a table of the text, the figures of its other cells are wrong."""
    cells = [cell.strip() for line in text.splitlines() if line.startswith("|") for cell in line.split("|")]
    cells, gold = list(filter(FIGURE_CELL.fullmatch, cells)), figures_in(" ".join(question.answers))
    if question.kind != "fact" or gold.isdisjoint(figures_in(" ".join(cells))):
        return question
    if not any(map(YEAR.fullmatch, gold)):  # Years head the columns, and an answer may name them.
        cells = [cell for cell in cells if not YEAR.fullmatch(cell)]
    return msgspec.structs.replace(question, kind="table", wrong=tuple(cells))


def sample(documents: list[Document], every: int) -> list[tuple[Document, Question]]:
    cases = [(document, each) for document in documents for each in document.questions][::every]
    return [(document, with_other_cells(each, document.text)) for document, each in cases]


@contextmanager
def fitting_only(paths: Collection[Path]) -> Iterator[None]:
    """A build first saves every new document's text as a pack. Within this, it then fits only these packs."""
    fit_all = folders._fit_all

    def fit_some(update, runner, jobs, report) -> None:
        fit_all(update, runner, [job for job in jobs if job.pack.resolve() in paths], report)

    with mock.patch.object(folders, "_fit_all", fit_some):
        yield


def whole_library(questions: list[Question], arguments: argparse.Namespace) -> kvpack.Library:
    """Every document of the data, whichever the questions are."""

    def update() -> None:
        if arguments.questions:
            build_from(arguments.data, arguments.packs, arguments)
        else:
            documents = read_documents(argparse.Namespace(data=arguments.data, lines=None))
            build({document.id: document.text for document in documents}, arguments.packs, arguments)

    if arguments.text:
        folder = (
            arguments.data if arguments.questions else arguments.packs.with_name(f"{arguments.packs.name}-documents")
        )
        folder.mkdir(parents=True, exist_ok=True)
        for document in (
            () if arguments.questions else read_documents(argparse.Namespace(data=arguments.data, lines=None))
        ):
            (folder / f"{document.id.replace('/', '-')}.txt").write_text(document.text)
        kvpack.Shelf(folder, arguments.packs, model=arguments.model).update()
        return kvpack.Library(arguments.packs)
    if not arguments.fit_read:
        update()
        return kvpack.Library(arguments.packs)
    with fitting_only(()):
        update()
    router = Router(kvpack.Library(arguments.packs), Options())
    routes = [router.route(checked(each.messages, each.question)) for each in questions]
    if pending := {each.source.path.resolve() for route in routes for each in route.hits if each.source.is_pending}:
        print(f"Fitting {len(pending)} packs", flush=True)
        with fitting_only(pending):
            update()
    return kvpack.Library(arguments.packs)


def start(documents: kvpack.Library | kvpack.Pack, arguments: argparse.Namespace) -> kvpack.Session:
    session = kvpack.Session(documents, arguments.model, device=arguments.device, dtype=arguments.dtype)
    print(f"{session.engine.identity.label} in the {session.engine.name} engine, {num_threads()} threads", flush=True)
    return session


def ask(session: kvpack.Session, questions: list[Question], arguments: argparse.Namespace) -> list[kvpack.Accuracy]:
    shared = {"max_new_tokens": arguments.max_new_tokens, "timed": not arguments.no_timing}
    ways = list(kvpack.compare_with_rag(session, questions, passages=arguments.passages, **shared))
    if arguments.unfocused:
        unfocused, _ = kvpack.compare_with_rag(session, questions, passages=[], focus=False, **shared)
        ways.append(dataclasses.replace(unfocused, label="The packs, without focus"))
    return ways


def ask_own(cases: list[tuple[Document, Question]], arguments: argparse.Namespace) -> list[kvpack.Accuracy]:
    """Each question is asked of its document's own pack, and of the stock model with the whole text."""
    texts = {document.id: document.text for document, _ in cases}
    paths = build(texts, arguments.packs, arguments)
    session, rounds = start(kvpack.load(paths[0]), arguments), []
    for name, path in zip(texts, paths, strict=True):
        own = [each for document, each in cases if document.id == name]
        rounds.append(ask(session.with_documents(kvpack.load(path)), own, arguments))
    ways = []
    for same in zip(*rounds, strict=True):
        seconds = None if arguments.no_timing else median(way.first_token_seconds for way in same)
        ways.append(summarise(same[0].label, same[0].passages, [each for way in same for each in way.marks], seconds))
    prompt = prompt_of(session.engine, session.documents)
    text_of = {id(each): document.text for document, each in cases}

    def from_text(asked: Sequence[Question], longest: int) -> list[Reply]:
        return answer_from_texts(session.engine, prompt, asked, [text_of[id(each)] for each in asked], longest)

    marks = examine("The whole text", from_text, [each for _, each in cases], arguments.max_new_tokens)
    return [*ways, summarise("The whole text", None, marks)]


def sit_exam(arguments: argparse.Namespace) -> tuple[list[Question], list[kvpack.Accuracy]]:
    if arguments.questions:
        listed = kvpack.read_questions(arguments.questions)
        chosen = [listed[line - (line > 0)] for line in arguments.lines] if arguments.lines else listed
        questions = check_gold(chosen[:: arguments.every])
        return questions, ask(start(whole_library(questions, arguments), arguments), questions, arguments)
    documents = read_documents(arguments)
    cases = sample(documents, arguments.every)
    questions = check_gold([each for _, each in cases])
    if arguments.own:
        return questions, ask_own(cases, arguments)
    if arguments.pairs:
        pairs = read_pairs(arguments.pairs, documents)[:: arguments.every]
        questions = [Question(pair.turn, points=tuple(each.answers for each in pair.questions)) for pair in pairs]
    if arguments.fit_read or arguments.text or any(each.needs for each in questions):
        library = whole_library(questions, arguments)
    else:
        library = kvpack.Library(*build({each.id: each.text for each in documents}, arguments.packs, arguments))
    return questions, ask(start(library, arguments), questions, arguments)


def print_results(questions: list[Question], ways: list[kvpack.Accuracy], has_rouge: bool) -> None:
    packs, labels, measures = ways[0], [way.label for way in ways], exam_rows(ways)
    rows = [row for row, each in enumerate(questions) if each.kind != "open"]
    if has_rouge and rows:
        scores = (mean(rouge_l(way.answers[row], questions[row].answers) for row in rows) for way in ways)
        measures["ROUGE-L"] = [f"{score:.1%}" for score in scores]
    print_table([f"{len(rows)} questions", *labels], [[title, *cells] for title, cells in measures.items()])
    if len(kinds := dict.fromkeys(questions[row].kind for row in rows)) > 1:
        groups = {kind: [row for row in rows if questions[row].kind == kind] for kind in kinds}
        groups["With earlier turns"] = [row for row in rows if questions[row].messages]
        lines = [
            [kind, str(len(own)), *(str(sum(way.marks[row].is_usable for row in own)) for way in ways)]
            for kind, own in groups.items()
            if own
        ]
        print_table(["Usable, by kind", "Questions", *labels], lines)
    print()
    if packs.open_passed is not None:
        print(f"The packs declined or marked {packs.open_passed:.1%} of {len(questions) - len(rows)} open questions")
    needs = [(set(questions[row].needs), packs.marks[row].reply.read) for row in rows if questions[row].needs]
    if met := [names.issubset(read) for names, read in needs]:
        print(f"The packs read every document that is needed for {mean(met):.1%} of {len(met)} questions")
    facts = [row for row in rows if packs.are_right[row] and questions[row].kind in ("fact", "table")]
    if held := [bool(questions[row].is_answered_by(packs.cited[row])) for row in facts]:
        print(f"The first cited passage holds the gold answer for {mean(held):.1%} of {len(held)} right answers")


def save_answers(path: Path, questions: list[Question], ways: list[kvpack.Accuracy]) -> None:
    lines = []
    for row, each in enumerate(questions):
        for way in ways[:1] if each.kind == "open" else ways:
            marks = dataclasses.asdict(way.marks[row])
            reply = marks.pop("reply")
            asked = {"question": each.question, "kind": each.kind, "gold": each.points or each.answers}
            lines.append(asked | {"way": way.label, "text": reply.pop("text"), "marks": marks | reply})
    path.write_bytes(msgspec.json.Encoder().encode_lines(lines))


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    if arguments.save:
        arguments.save.touch()  # A path that cannot be written fails before the long run.
    questions, ways = sit_exam(arguments)
    if arguments.save:
        save_answers(arguments.save, questions, ways)
    print_results(questions, ways, arguments.rouge)


if __name__ == "__main__":
    main()
