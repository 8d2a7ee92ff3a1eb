"""kvpack ask"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, Exit, Option

import kvpack
from kvpack.ask.llama_state import STATE_SUFFIX
from kvpack.ask.options import DEFAULT_MAX_NEW_TOKENS, Options
from kvpack.checks import check_question
from kvpack.cli import options, sources, summary
from kvpack.cli.answers import (
    citation_lines,
    doubt_lines,
    nearest_lines,
    note_cuts,
    print_stream,
    source_lines,
    tell_grounds,
)
from kvpack.cli.terminal import out, print_json, printable, progress_bars, tell
from kvpack.engines.models import ModelSpec


def ask(
    arguments: Annotated[
        list[str],
        Argument(metavar="(PACK | DIR)... [QUESTION]", help="Packs to join or folders to search, then the question."),
    ],
    questions_file: Annotated[
        str | None,
        Option("--questions", metavar="FILE", help="Answer many in one batch: a question a line, or JSON Lines."),
    ] = None,
    top_k: options.TopK = None,
    all_parts: options.AllParts = False,
    quote: options.Quote = False,
    exact: options.Exact = False,
    focus: options.Focus = True,
    where: options.Where = None,
    retriever: options.Retriever = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: options.Temperature = 0.0,
    seed: options.SamplingSeed = None,
    stop_loops: options.StopLoops = True,
    split_reasoning: options.SplitReasoning = True,
    explain: Annotated[bool, Option("--explain", help="Show what was searched, found, read and focused on.")] = False,
    server: Annotated[
        str | None, Option(metavar="URL", help=f"For an exported {STATE_SUFFIX} file. Default: port 8080 or 9931 here.")
    ] = None,
    model: options.Model = None,
    engine: options.Engine = "auto",
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question from packs, or from a folder of them. A pack knows its model.

    \b
    kvpack ask doc.txt.safetensors "Who signed it?"
    kvpack ask packs/ "How long is the notice period?" --quote
    """
    if questions_file is None:
        paths, question = options.split_question(arguments, 'kvpack ask PACK "Why?"')
        questions = [question]
    else:
        paths, questions = arguments, [entry.question for entry in kvpack.read_questions(questions_file)]
    for question in questions:
        check_question(question)
    reading: dict[str, Any] = {"top_k": top_k, "all_parts": all_parts, "quote": quote, "exact": exact}
    reading |= {"where": options.parse_where(where), "retriever": retriever}
    writing: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    asking: dict[str, Any] = reading | writing | {"focus": focus}
    asking |= {"stop_loops": stop_loops, "split_reasoning": split_reasoning}
    Options(**asking)  # A mistake in them is reported before the model is loaded.
    is_streamed = questions_file is None and not as_json

    if server is not None or paths[0].endswith(STATE_SUFFIX):
        loading = ModelSpec(model, revision, adapter, device, dtype, quantize)
        has_more = any([paths[1:], *reading.values(), explain, model, engine != "auto", loading.chosen])
        if has_more or not paths[0].endswith(STATE_SUFFIX):
            raise kvpack.OptionError(f"llama-server answers from one {STATE_SUFFIX} file as it is. Leave out the rest.")
        state = kvpack.LlamaState(paths[0], server)
        answers = [state.ask(question, **writing) for question in questions]
        _print_answers(questions, answers, 1, is_list=questions_file is not None, as_json=as_json, quote=False)
        note_cuts(answers, max_new_tokens)
        return

    with progress_bars() as progress:
        reader = sources.open_reader(paths, progress)
        if is_streamed and (declined := reader.declined(questions[0], progress=progress, **reading)):
            _explain([declined] * explain)
            tell_grounds(declined)
            _no_match(1, 1)  # Say so without loading the model.
        session = kvpack.Session(
            reader,
            model,
            engine=engine,
            revision=revision,
            adapter=adapter,
            device=device,
            dtype=dtype,
            quantize=quantize,
            progress=progress,
        )
        if is_streamed:
            stream = session.stream(questions[0], progress=progress, **asking)
        else:
            answers = session.ask_many(questions, progress=progress, **asking)
    if is_streamed:
        answers = [print_stream(stream)] if stream.answer is None else _no_match(1, 1)
        for line in source_lines(answers[0], reader.num_parts, quote):
            tell(line, "dim")
        tell_grounds(answers[0])
    else:
        _print_answers(
            questions, answers, reader.num_parts, is_list=questions_file is not None, as_json=as_json, quote=quote
        )
    _explain(answers * explain)
    if not exact:
        for path in dict.fromkeys(source.path for answer in answers for source in answer.sources if source.path):
            summary.warn_if_low(kvpack.read_header(path), None if [path] == [*map(Path, paths)] else path)
    note_cuts(answers, max_new_tokens)
    if unmatched := sum(answer.finish_reason == "no_match" for answer in answers):
        _no_match(unmatched, len(answers))


def _explain(answers: "list[kvpack.Answer]") -> None:
    for answer in answers:
        tell("\n  ".join(["How it was answered:", *answer.explanation]), "dim")


def _print_answers(
    questions: list[str], answers: "list[kvpack.Answer]", num_parts: int, *, is_list: bool, as_json: bool, quote: bool
) -> None:
    if as_json:
        records = [_record(*pair, num_parts) for pair in zip(questions, answers, strict=True)]
        print_json(records if is_list else records[0])
        return
    for question, answer in zip(questions, answers, strict=True):
        if is_list:
            out.print(printable(question), style="bold", soft_wrap=True)
        lines = [answer.text.strip(), *source_lines(answer, num_parts, quote)]
        if len(lines) > 1:  # The answers from one plain pack stay as they are, for scripts.
            lines += citation_lines(answer)
        lines += nearest_lines(answer.nearest) + doubt_lines(answer)
        print(printable("\n".join(lines)), end="\n\n" if is_list else "\n")


def _record(question: str, answer: "kvpack.Answer", num_parts: int) -> dict[str, Any]:
    found = [sources.as_json(source) for source in answer.sources]
    grounds = {"sources": found, "citations": [sources.as_json(citation) for citation in answer.citations]}
    grounds["nearest"] = [sources.as_json(source) for source in answer.nearest]
    return {"question": question, **dataclasses.asdict(answer), **grounds, "num_parts": num_parts}


def _no_match(count: int, total: int) -> NoReturn:
    which = "the question" if total == 1 else f"{count:,} of {total:,} questions"
    advice = "Try other words, --top-k 1 to read the nearest part, or --all to read every part."
    tell(f"Nothing matched {which}. {advice}", "yellow")
    raise Exit(1)
