"""kvpack ask, search and stop, with what chat and eval share: opening documents, and printing answers."""

import dataclasses
import os
import sys
import time
from pathlib import Path
from textwrap import shorten
from typing import Annotated, NamedTuple, NoReturn

from rich.text import Text
from typer import Argument, Exit, Option

import kvpack
from kvpack.ask.options import STATE_SUFFIX, Options
from kvpack.checks import check_question
from kvpack.cli import held, warm
from kvpack.cli.options import AskFlags, Engine, Json, LoadFlags, Model, Output, Retriever, Where, split_question
from kvpack.cli.summary import count_of, one_line, warn_if_low
from kvpack.cli.terminal import out, print_json, printable, progress_bars, show, tell, warn
from kvpack.errors import some_of
from kvpack.format.header import describe_mix, require_document
from kvpack.progress import Progress
from kvpack.search.options import HYBRID, chosen_retriever

ROUTING = ("top_k", "all_parts", "quote", "exact", "where", "retriever")  # The options that choose what is read.
_SOURCES_SHOWN = _PROBLEMS_SHOWN = 5
_NEAREST_CHARACTERS = 200
_PASSAGE_LINES = 3


def ask(
    arguments: Annotated[
        list[str],
        Argument(metavar="(PACK | DIR)... [QUESTION]", help="Packs to join or folders to search, then the question."),
    ],
    *,
    questions_file: Annotated[
        str | None,
        Option("--questions", metavar="FILE", help="Answer many in one batch: a question a line, or JSON Lines."),
    ] = None,
    asking: AskFlags,
    explain: Annotated[bool, Option("--explain", help="Show what was searched, found, read and focused on.")] = False,
    server: Annotated[
        str | None, Option(metavar="URL", help=f"For an exported {STATE_SUFFIX} file. Default: port 8080 or 9931 here.")
    ] = None,
    output: Output = None,
    model: Model = None,
    engine: Engine = "auto",
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Answer a question from packs, or from a folder of packs or of documents.

    \b
    kvpack ask doc.txt.safetensors "Who signed it?"
    kvpack ask docs/ "How long is the notice period?" --quote
    """
    if questions_file is None:
        paths, question = split_question(arguments, 'kvpack ask PACK "Why?"')
        questions = [question]
    else:
        paths, questions = arguments, [entry.question for entry in kvpack.read_questions(questions_file)]
    for question in questions:
        check_question(question)
    is_list = questions_file is not None
    is_streamed = not (is_list or as_json)

    if server is not None or paths[0].endswith(STATE_SUFFIX):
        others = [paths[1:], *asking.only(*ROUTING).values(), explain, output, model, engine != "auto"]
        if any(others) or loading != LoadFlags() or not paths[0].endswith(STATE_SUFFIX):
            raise kvpack.OptionError(f"llama-server answers from one {STATE_SUFFIX} file as it is. Leave out the rest.")
        state, sampling = kvpack.LlamaState(paths[0], server), asking.only("max_new_tokens", "temperature", "seed")
        answers = [state.ask(question, **sampling) for question in questions]
        _print_answers(questions, answers, 1, is_list=is_list, as_json=as_json, quote=False)
        tell_cuts(answers, asking.max_new_tokens)
        return

    with progress_bars() as progress:
        documents = open_documents(paths, progress, Opening(output, model, loading, asking.retriever))
        options = Options(progress=progress, **asking.keywords)
        # The search comes first, so that a question that is declined does not wait for the model to load.
        if is_streamed and not (route := documents._route(questions[0], options)).hits:
            _explain([route.declined] if explain else [])
            tell_evidence(route.declined)
            _no_match(1, 1)
        session = held.session(documents, model, engine, loading, progress)
        if is_streamed:
            stream = session._stream(route, options)
        else:
            answers = session.ask_many(questions, progress=progress, **asking.keywords)
    if is_streamed:
        answers = [StreamPrinter().print(stream)]
        for line in source_lines(answers[0], documents.num_parts, asking.quote):
            tell(line, "dim")
        tell_evidence(answers[0])
    else:
        _print_answers(questions, answers, documents.num_parts, is_list=is_list, as_json=as_json, quote=asking.quote)
    _explain(answers if explain else [])
    if not asking.exact:
        read = (source for answer in answers for source in answer.sources if not source.is_pending)
        for path in dict.fromkeys(source.path for source in read if source.path):
            warn_if_low(kvpack.read_header(path), None if [path] == [*map(Path, paths)] else path)
    tell_cuts(answers, asking.max_new_tokens)
    if unmatched := sum(answer.finish_reason == "no_match" for answer in answers):
        _no_match(unmatched, len(answers))


def search(
    arguments: Annotated[
        list[str], Argument(metavar="(PACK | DIR)... QUERY", help="Where to look, then the query in quotes.")
    ],
    top_k: Annotated[int, Option(metavar="N", help="How many parts to show.")] = 5,
    where: Where = None,
    retriever: Retriever = None,
    output: Output = None,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Find the parts that match a query, by its words and its meaning.

    \b
    kvpack search packs/ "notice period"
    """
    paths, query = split_question(arguments, 'kvpack search packs/ "notice period"')
    check_question(query, "The query")
    flags = AskFlags(top_k=top_k, where=where, retriever=retriever)  # This checks them before a folder is indexed.
    with progress_bars() as progress:
        library = _open_library(paths, progress, Opening(output, model, LoadFlags(), retriever))
        found = library.search(query, **flags.only("top_k", "where", "retriever"))
        if found and library.declines(query, **flags.only("where", "retriever")):
            tell("No passage clearly answers this. These are the nearest.", "yellow")
    if as_json:
        print_json(found)
    else:
        for rank, source in enumerate(found, 1):
            show(f"{rank}. {_describe(source)}  [{source.score:.2f}]", "bold")
            lines = Text(printable(one_line(source.passages[0].text))).wrap(out, max(out.width - 7, 20))
            for number, line in enumerate(lines[:_PASSAGE_LINES], 1):
                print(f"   {line.plain.rstrip()}{' ...' if number == _PASSAGE_LINES < len(lines) else ''}")
    if not found:
        tell("Nothing matched. Try other words.", "yellow")
        raise Exit(1)


def stop() -> None:
    """End the warm process that ask and search leave behind.

    It holds the model, so that the next question starts at once. It ends by itself after $KVPACK_KEEP_WARM idle
    minutes: 5 by default, and 0 turns it off.

    \b
    kvpack stop    # frees its memory now
    """
    warm.stop()


class Opening(NamedTuple):
    """The options that a folder of documents needs."""

    output: str | None
    model: str | None
    loading: LoadFlags
    retriever: str | None
    embedding_seconds: float = 15


def open_documents(paths: list[str], progress: Progress, opening: Opening) -> "kvpack.Library | kvpack.Composition":
    """Packs are joined. If any path is a folder, all are searched as one library."""
    if any(map(os.path.isdir, paths)) or opening.output is not None:
        library = _open_library(paths, progress, opening)
        if len(models := library.models) > 1:
            warn(f"{describe_mix(models)} Only one model's can answer. Rebuild the folder with -m.")
        return library
    for path in paths:
        require_document(kvpack.read_header(path), path)
    return held.packs(paths)


def _open_library(paths: list[str], progress: Progress, opening: Opening) -> "kvpack.Library":
    if opening.output is not None and paths[1:]:
        raise kvpack.OptionError("-o is for one folder of documents. Name only that, or leave out -o.")
    roots, shelves = [], []
    for path in paths:
        if shelf := held.shelf(path, opening.output, opening.model, opening.loading, progress):
            is_new = not os.path.isdir(shelf.packs)
            shelf.update()
            shelves.append(shelf)
            if is_new and os.path.isdir(shelf.packs):
                tell(f"The packs of {path} are in {shelf.packs}", "dim")
        elif not os.path.isdir(path):
            kvpack.read_header(path)  # A library would only leave a bad file out. One that is named is an error.
        roots.append(str(shelf.packs) if shelf and os.path.isdir(shelf.packs) else path)
    library = held.library(roots, progress, embeds_later=bool(shelves))
    withdrawn = {
        path: cause
        for path, cause in library.withdrawn.items()
        if not any(path.is_relative_to(each.packs) and each.packs != each.folder for each in shelves)
    }
    problems = [*library.problems.values(), *(cause for each in shelves for cause in each.failures.values())]
    problems += (f"{path}: {cause}." for path, cause in withdrawn.items())
    if not (library.num_parts or problems):
        raise kvpack.PackError(f"No packs or documents in {', '.join(paths)}. Check the path.")
    if not library.num_parts:
        remedy = " Build the folder again, ask the pack by its path, or use kvpack keep."
        raise kvpack.PackError(problems[-1] + remedy if withdrawn else problems[0])
    warn(*(f"left out of the search: {problem}" for problem in problems[:_PROBLEMS_SHOWN]))
    if len(problems) > _PROBLEMS_SHOWN:
        warn(f"{len(problems) - _PROBLEMS_SHOWN:,} more packs are left out.")
    if shelves and chosen_retriever(opening.retriever) == HYBRID:
        _embed(library, opening.embedding_seconds, progress)
    return library


def _embed(library: "kvpack.Library", seconds: float, progress: Progress) -> None:
    total, end = library.embed(lambda _: False), time.monotonic() + seconds

    def goes_on(left: int) -> bool:
        progress("Indexing by meaning", total - left, total)
        return time.monotonic() < end

    if left := total and library.embed(goes_on):
        warn(f"{left:,} passages can be found only by their own words so far. Each command indexes more by meaning.")
    elif total:
        progress("Indexing by meaning", total, total)


class StreamPrinter:
    """Prints answers as they are written. Reasoning goes to standard error, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._is_line_open = False

    def print(self, stream: "kvpack.AnswerStream") -> "kvpack.Answer":
        is_reasoning = False
        try:
            for text, reasoning in stream.pieces():
                if reasoning:
                    label, is_reasoning = "" if is_reasoning else "Reasoning: ", True
                    print(label + printable(reasoning), end="", file=sys.stderr, flush=True)
                if text and is_reasoning:
                    print("\n", file=sys.stderr)
                    is_reasoning = False
                self._is_line_open = True
                print(printable(text), end="", flush=True)
        finally:
            self.end_line()
        assert stream.answer is not None
        if not (stream.answer.text or stream.answer.reasoning):
            print()
        return stream.answer

    def end_line(self) -> None:
        if self._is_line_open:
            self._is_line_open = False
            print(flush=True)


def _print_answers(
    questions: list[str], answers: "list[kvpack.Answer]", num_parts: int, *, is_list: bool, as_json: bool, quote: bool
) -> None:
    pairs = zip(questions, answers, strict=True)
    if as_json:
        records = [{"question": asked, **dataclasses.asdict(answer), "num_parts": num_parts} for asked, answer in pairs]
        print_json(records if is_list else records[0])
        return
    for question, answer in pairs:
        if is_list:
            show(question, "bold")
        lines = [
            answer.text.strip(),
            *source_lines(answer, num_parts, quote),
            *_passage_lines(answer),
            *_doubts(answer),
        ]
        print(printable("\n".join(lines)), end="\n\n" if is_list else "\n")


def source_lines(answer: "kvpack.Answer", num_parts: int, quote: bool) -> list[str]:
    """The parts that were read. There are no lines where that is plain: one finished part, and no search."""
    read = answer.sources
    if not read or (num_parts == 1 and not read[0].passages and not read[0].is_pending):
        return []
    lines = [f"  {_describe(source)}" for source in read[:_SOURCES_SHOWN]]
    if quote and read[0].passages:
        lines.insert(1, f"    > {one_line(read[0].passages[0].text)}")
    if len(read) > _SOURCES_SHOWN:
        lines.append(f"  and {len(read) - _SOURCES_SHOWN:,} more")
    return [f"Sources (read {len(read):,} of {count_of(num_parts, 'part')}):", *lines]


def _describe(source: "kvpack.Source") -> str:
    """Such as: manual.pdf, part 3 of 9, pages 5-7 (best match: page 6, Leave)."""
    words = [source.name or str(source.path or "unnamed")]
    if source.num_parts > 1:
        words.append(f"part {source.part + 1} of {source.num_parts}")
    if pages := source.pages:
        words.append(f"page {pages[0]}" if len(pages) == 1 else f"pages {pages[0]}-{pages[-1]}")
    if source.is_pending:
        words.append("not built yet, so read from its text")
    if source.other_versions:
        words.append(f"in place of {some_of(source.other_versions)}")
    best = source.passages[0] if source.passages else None
    place = [f"page {best.page}"] if best and len(pages) > 1 else []
    if best and best.heading:
        place.append(best.heading)
    return ", ".join(words) + (f" (best match: {', '.join(place)})" if place else "")


def tell_evidence(answer: "kvpack.Answer") -> None:
    for line in _passage_lines(answer):
        tell(line, "dim")
    for line in _doubts(answer):
        tell(line, "yellow")


def _passage_lines(answer: "kvpack.Answer") -> list[str]:
    """The passages that an answer cites, or for a declined question the nearest ones."""
    lines = []
    for number, citation in enumerate(answer.citations, 1):
        page, heading = citation.passage.page, citation.passage.heading
        place = ", ".join(filter(None, [citation.name, f"page {page}" if page else None, heading]))
        lines.append(f'[{number}] {place or "unnamed"}: "{one_line(citation.quote)}"')
    if nearest := [each for each in answer.nearest if each.passages]:
        lines.append("The nearest passages:")
    for each in nearest:
        lines.append(f"  {_describe(each)}: {shorten(each.passages[0].text, _NEAREST_CHARACTERS, placeholder=' ...')}")
    return lines


def _doubts(answer: "kvpack.Answer") -> list[str]:
    """What a reader must know before trusting the answer."""
    lines = ["The documents seem to leave this question open, so the answer may be made up."] if answer.is_open else []
    if answer.unsupported:
        lines.append(f"Unsupported: what was read does not have {some_of(answer.unsupported)}.")
    return lines


def tell_cuts(answers: "list[kvpack.Answer]", max_new_tokens: int) -> None:
    """Say which answers did not end by themselves, and what helps."""
    if count := sum(answer.finish_reason == "loop" for answer in answers):
        which = "The answer" if len(answers) == 1 else f"{count} of {len(answers)} answers"
        tell(f"{which} kept repeating, so kvpack stopped there. Try a larger model, or --temperature 0.3.", "yellow")
    lengths = [len(answer.token_ids) for answer in answers if answer.finish_reason == "length"]
    which = "The answer was" if len(answers) == 1 else f"{len(lengths)} of {len(answers)} answers were"
    if lengths and min(lengths) < max_new_tokens:
        tell(f"{which} cut off: the model has no more positions. Rebuild with --part-tokens 1024.", "yellow")
    elif lengths:
        tell(f"{which} cut off at {max_new_tokens} tokens. Raise --max-new-tokens for more.", "yellow")


def _explain(answers: "list[kvpack.Answer]") -> None:
    for answer in answers:
        tell("\n  ".join(["How it was answered:", *answer.explanation]), "dim")


def _no_match(count: int, total: int) -> NoReturn:
    which = "the question" if total == 1 else f"{count:,} of {total:,} questions"
    advice = "Try other words, --top-k 1 to read the nearest part, or --all to read every part."
    tell(f"Nothing matched {which}. {advice}", "yellow")
    raise Exit(1)
