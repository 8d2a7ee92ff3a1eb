"""kvpack ask"""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

import kvpack
from kvpack.api.options import DEFAULT_MAX_NEW_TOKENS, check_text
from kvpack.api.reader import Options
from kvpack.cli import options, sources, summary
from kvpack.cli.terminal import out, print_json, printable, progress_bars, tell
from kvpack.progress import Progress

_SOURCES_SHOWN = 5


def ask(
    arguments: Annotated[
        list[str],
        Argument(metavar="(PACK | DIR)... [QUESTION]", help="Packs to join or folders to search, then the question."),
    ],
    questions_file: Annotated[
        str | None,
        Option("--questions", metavar="FILE", help="Answer many in one batch: a question a line, or JSON Lines."),
    ] = None,
    top_k: Annotated[
        int | None, Option(metavar="N", help="Read the N best parts. Default: up to 3, of those close to the best.")
    ] = None,
    all_parts: Annotated[bool, Option("--all", help="Answer from each part, and combine the answers.")] = False,
    quote: Annotated[bool, Option("--quote", help="Put the best passages, exact, beside the question.")] = False,
    exact: Annotated[bool, Option("--exact", help="Read the stored text in place of the slots. Slower.")] = False,
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token; more is more random.")] = 0.0,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Answer a question from packs, or from a folder of them. A pack knows its model.

    \b
    kvpack ask doc.txt.safetensors "Who signed it?"
    kvpack ask packs/ "How long is the notice period?" --quote
    """
    if questions_file is None:
        paths, question = options.split_question(arguments, 'kvpack ask PACK "Why?"')
        check_text(question, "The question")
        questions = [question]
    else:
        paths, questions = arguments, [entry.question for entry in kvpack.read_questions(questions_file)]
    asking: dict[str, Any] = {"top_k": top_k, "all_parts": all_parts, "quote": quote, "exact": exact}
    asking |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    Options(**asking)  # A mistake in them is reported before the model is loaded.
    is_streamed = questions_file is None and not as_json

    with progress_bars() as progress:
        reader = _open(paths, progress)
        is_searched = isinstance(reader, kvpack.Library) and not all_parts
        if is_searched and is_streamed and not reader.search(questions[0], top_k=1):
            _no_match(1, 1)  # Not worth loading the model for.
        loaded = reader.load_model(
            model, revision=revision, adapter=adapter, device=device, dtype=dtype, progress=progress
        )
        if is_streamed:
            stream = reader.stream(*loaded, questions[0], progress=progress, **asking)
        else:
            answers = reader.ask_many(*loaded, questions, progress=progress, **asking)
    if is_streamed:
        answers = [_print_stream(stream)] if stream.sources else _no_match(1, 1)
        for line in _source_lines(answers[0], reader.num_parts, quote):
            tell(line, "dim")
    elif as_json:
        records = [_record(*pair, reader.num_parts) for pair in zip(questions, answers, strict=True)]
        print_json(records[0] if questions_file is None else records)
    else:
        for question, answer in zip(questions, answers, strict=True):
            out.print(printable(question), style="bold", soft_wrap=True)
            lines = [answer.text.strip(), *_source_lines(answer, reader.num_parts, quote)]
            print(printable("\n".join(lines)), end="\n\n")
    if not exact:
        for path in dict.fromkeys(source.path for answer in answers for source in answer.sources if source.path):
            summary.warn_if_low(kvpack.read_header(path), None if [path] == [*map(Path, paths)] else path)
    _note_cuts(answers, max_new_tokens)
    if unmatched := sum(answer.finish_reason == "no_match" for answer in answers):
        _no_match(unmatched, len(answers))


def _open(paths: list[str], progress: Progress) -> "kvpack.Library | kvpack.Composition":
    if any(map(os.path.isdir, paths)):
        return sources.open_library(paths, progress)
    for path in paths:
        kvpack.read_header(path)  # Its errors need no torch.
    return kvpack.compose([kvpack.load(path) for path in paths])


def _print_stream(stream: "kvpack.AnswerStream") -> "kvpack.Answer":
    for piece in stream:
        print(printable(piece), end="", flush=True)
    print()
    assert stream.answer is not None
    return stream.answer


def _source_lines(answer: "kvpack.Answer", num_parts: int, quote: bool) -> list[str]:
    """None for one plain pack, where the source goes without saying."""
    read = answer.sources
    if not read or (num_parts == 1 and not read[0].passages):
        return []
    lines = [f"Sources (read {len(read):,} of {summary.count_of(num_parts, 'part')}):"]
    for source in read[:_SOURCES_SHOWN]:
        lines.append(f"  {sources.describe(source)}")
        if quote and source.passages and source is read[0]:
            lines.append(f"    > {' '.join(source.passages[0].text.split())}")
    return lines + [f"  and {len(read) - _SOURCES_SHOWN:,} more"] * (len(read) > _SOURCES_SHOWN)


def _record(question: str, answer: "kvpack.Answer", num_parts: int) -> dict[str, Any]:
    found = [sources.as_json(source) for source in answer.sources]
    return {"question": question, **dataclasses.asdict(answer), "sources": found, "num_parts": num_parts}


def _no_match(count: int, total: int) -> NoReturn:
    which = "the question" if total == 1 else f"{count:,} of {total:,} questions"
    tell(f"Nothing matched {which}. Try other words, or --all to read every part.", "yellow")
    raise Exit(1)


def _note_cuts(answers: "list[kvpack.Answer]", max_new_tokens: int) -> None:
    lengths = [len(answer.token_ids) for answer in answers if answer.finish_reason == "length"]
    which = "The answer was" if len(answers) == 1 else f"{len(lengths)} of {len(answers)} answers were"
    if lengths and min(lengths) < max_new_tokens:
        tell(f"{which} cut off: the model has no more positions. Rebuild with --part-tokens 1024.", "yellow")
    elif lengths:
        tell(f"{which} cut off at {max_new_tokens} tokens. Raise --max-new-tokens for more.", "yellow")
