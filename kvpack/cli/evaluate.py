"""kvpack eval"""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kvpack
from kvpack.ask.messages import checked
from kvpack.checks import given
from kvpack.cli import options, sources
from kvpack.cli.terminal import print_json, progress_bars, tell, warn
from kvpack.compact.settings import make_sweep_settings, questions_digest
from kvpack.documents.questions import Question, check_gold
from kvpack.engines.models import ModelSpec, default_model
from kvpack.format.container import SUFFIX
from kvpack.readers.reading import is_pack

DEFAULT_RATIOS = "0.2,0.1,0.05"


def evaluate(
    target: Annotated[
        str,
        Argument(
            metavar="PACK | DIR | DOCUMENT",
            help="A pack, a folder of packs to set beside ordinary RAG, or a document to try at several ratios.",
        ),
    ],
    questions_file: Annotated[
        str | None,
        Option(
            "--questions",
            metavar="FILE",
            help='A question a line, or JSON Lines of "question" and gold "answers". Default: held-back probes.',
        ),
    ] = None,
    ratios: Annotated[
        str | None, Option(metavar="LIST", help=f"For a document: the shares to keep. Default: {DEFAULT_RATIOS}.")
    ] = None,
    worst: Annotated[int, Option(metavar="N", min=0, help="How many of the worst questions to show.")] = 3,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw fidelity against size: .png, .svg or .pdf. Needs matplotlib.")
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    system: options.System = None,
    template_arg: options.TemplateArgs = None,
    effort: options.Effort = None,
    portable: options.Portable = None,
    keep_recent: options.KeepRecent = None,
    bits: options.Bits = None,
    seed: options.Seed = None,
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Measure what a pack loses, or how many of a folder's answers are usable.

    \b
    kvpack eval doc.txt.safetensors --questions questions.jsonl
    kvpack eval packs/ --questions questions.jsonl
    kvpack eval doc.txt --ratios 0.2,0.1,0.05 --plot fidelity.png
    """
    from kvpack.cli import plotting, report

    questions = None if questions_file is None else kvpack.read_questions(questions_file)
    for each in questions or ():
        checked(each.messages, each.question)
    if plot is not None:
        plotting.check_plot(plot)
    arguments = options.parse_template_args(template_arg)
    settings = given(
        effort=effort,
        portable=portable,
        keep_recent=keep_recent,
        bits=bits,
        seed=seed,
        system=system,
        template_args=arguments,
    )
    loading: dict[str, Any] = {"revision": revision, "adapter": adapter, "device": device, "dtype": dtype}
    loading["quantize"] = quantize
    if os.path.isdir(target):
        if ratios or settings or plot or encoding:
            raise kvpack.OptionError(f"{target} is already built. To try other settings, evaluate one document.")
        _evaluate_folder(target, check_gold(questions), model, loading, worst, as_json)
        return
    with progress_bars() as progress:
        if target.endswith(SUFFIX) or is_pack(target):
            if ratios or settings or encoding:
                raise kvpack.OptionError(f"{target} is already built. To try other settings, evaluate its document.")
            pack = kvpack.load(target)
            _ = pack.parts[0].text  # A pack without its text is refused before the model is loaded.
            if questions and questions_digest(questions) == pack.header.settings.questions_sha256:
                tell("Warning: the pack was built with these very questions. Others will score lower.", "yellow")
            loaded = pack.load_model(model, progress=progress, **loading)
            evaluation = kvpack.evaluate(*loaded, pack, questions, progress=progress)
        else:
            shares = [options.parse_ratio(share) for share in (ratios or DEFAULT_RATIOS).replace(",", " ").split()]
            smallest = make_sweep_settings(shares, **settings)[-1]
            document = kvpack.read_document(target, encoding=encoding)
            warn(document.notes)

            from kvpack.engines.transformers.loading import load_tokenizer, load_weights
            from kvpack.evaluation.evaluate import only_part

            config, tokenizer = load_tokenizer(name := model or default_model(), revision)
            only_part(config, tokenizer, document, smallest)  # A long one is refused before the weights are loaded.
            loaded = load_weights(ModelSpec(name, **loading), config, progress), tokenizer
            evaluation = kvpack.sweep(*loaded, document, shares, questions, progress=progress, **settings)
    if as_json:
        print_json(dataclasses.asdict(evaluation))
    else:
        report.print_evaluation(evaluation, worst)
    if plot is not None:
        plotting.save_plot(evaluation, Path(target).name, plot)
        tell(f"Wrote {plot}")


def _evaluate_folder(
    folder: str, questions: list[Question], model: str | None, loading: dict[str, Any], worst: int, as_json: bool
) -> None:
    from kvpack.cli import report

    with progress_bars() as progress:
        session = kvpack.Session(sources.open_reader([folder], progress), model, progress=progress, **loading)
        ways = kvpack.compare_with_rag(session, questions, progress=progress)
    if as_json:
        print_json([dataclasses.asdict(way) for way in ways])
    else:
        report.print_accuracies(ways, questions, worst)
