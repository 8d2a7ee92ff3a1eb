"""kvpack ask"""

import dataclasses
from typing import Annotated, Any

from typer import Argument, Option

import kvpack
from kvpack.api.options import DEFAULT_MAX_NEW_TOKENS, check_sampling, check_text
from kvpack.cli import options, summary
from kvpack.cli.terminal import out, print_json, printable, progress_bars, tell
from kvpack.library.questions import read_questions


def ask(
    arguments: Annotated[list[str], Argument(metavar="PACK [QUESTION]", help="The pack, then the question in quotes.")],
    questions_file: Annotated[
        str | None,
        Option("--questions", metavar="FILE", help="Answer many in one batch: a question a line, or JSON Lines."),
    ] = None,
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
    """Answer a question from a pack. The pack knows its model.

    \b
    kvpack ask doc.txt.safetensors "Who signed it?"
    """
    if len(arguments) != (2 if questions_file is None else 1):
        raise kvpack.OptionError(
            'Give one pack, then one question in quotes or --questions FILE: kvpack ask PACK "Why?"'
        )
    path, *questions = arguments
    check_sampling(max_new_tokens, temperature, seed)
    if questions_file is None:
        check_text(questions[0], "The question")
    else:
        questions = [entry.question for entry in read_questions(questions_file)]
    summary.warn_if_low(kvpack.read_header(path))

    pack = kvpack.load(path)
    with progress_bars() as progress:
        loaded = pack.load_model(
            model, revision=revision, adapter=adapter, device=device, dtype=dtype, progress=progress
        )
    sampling: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    if questions_file is None and not as_json:
        answers = [_stream(pack.stream(*loaded, questions[0], **sampling))]
    else:
        answers = pack.ask_many(*loaded, questions, **sampling)
        pairs = list(zip(questions, answers, strict=True))
        if as_json:
            records = [{"question": question, **dataclasses.asdict(answer)} for question, answer in pairs]
            print_json(records[0] if questions_file is None else records)
        else:
            for question, answer in pairs:
                out.print(printable(question), style="bold", soft_wrap=True)
                print(printable(answer.text.strip()), end="\n\n")
    _note_cuts(answers, max_new_tokens)


def _stream(stream: "kvpack.AnswerStream") -> "kvpack.Answer":
    for piece in stream:
        print(printable(piece), end="", flush=True)
    print()
    assert stream.answer is not None
    return stream.answer


def _note_cuts(answers: "list[kvpack.Answer]", max_new_tokens: int) -> None:
    lengths = [len(answer.token_ids) for answer in answers if answer.finish_reason == "length"]
    which = "The answer was" if len(answers) == 1 else f"{len(lengths)} of {len(answers)} answers were"
    if lengths and min(lengths) < max_new_tokens:
        tell(f"{which} cut off: the model has no more positions. Pack a shorter document to leave more.", "yellow")
    elif lengths:
        tell(f"{which} cut off at {max_new_tokens} tokens. Raise --max-new-tokens for more.", "yellow")
