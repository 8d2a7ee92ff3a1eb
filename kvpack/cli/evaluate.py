"""kvpack eval, with its tables and its plot."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kvpack
from kvpack.ask.options import checked
from kvpack.cli.ask import Opening, open_documents
from kvpack.cli.options import Encoding, FitFlags, Json, LoadFlags, Model, Output, parse_ratio
from kvpack.cli.summary import count_of, fidelity_text, one_line, percent, size_of
from kvpack.cli.terminal import out, print_json, print_rows, print_table, printable, progress_bars, show, tell, warn
from kvpack.compact.settings import make_sweep_settings, questions_digest
from kvpack.documents.questions import Question, check_gold, has_gold
from kvpack.engines.models import ModelSpec, default_model
from kvpack.extras import require_extra
from kvpack.format.files import SUFFIX
from kvpack.progress import Progress
from kvpack.readers.reading import is_pack

DEFAULT_RATIOS = "0.2,0.1,0.05"
_BAR_WIDTH = 36
_GOLD_MARKS = {None: "", True: " (has a gold answer)", False: " (no gold answer in it)"}
_CURVES = {"pack": ("Pack", "o-"), "cut": ("Document cut short", "s--"), "full": ("Full cache", "k*")}


def evaluate(
    target: Annotated[
        str,
        Argument(
            metavar="PACK | DIR | DOCUMENT",
            help="A pack, a folder to set beside ordinary RAG, or a document to try at several ratios.",
        ),
    ],
    *,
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
    focus: Annotated[
        bool, Option("--focus/--no-focus", help="For a pack or a document: put the questions as ask does, or bare.")
    ] = True,
    worst: Annotated[int, Option(metavar="N", min=0, help="How many of the worst questions to show.")] = 3,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw fidelity against size: .png, .svg or .pdf. Needs matplotlib.")
    ] = None,
    fitting: FitFlags,
    encoding: Encoding = None,
    output: Output = None,
    model: Model = None,
    loading: LoadFlags,
    as_json: Json = False,
) -> None:
    """Measure what a pack loses, or how many of a folder's answers are usable.

    \b
    kvpack eval doc.txt.safetensors --questions questions.jsonl
    kvpack eval packs/ --questions questions.jsonl
    kvpack eval doc.txt --ratios 0.2,0.1,0.05 --plot fidelity.png
    """
    questions = None if questions_file is None else kvpack.read_questions(questions_file)
    for each in questions or ():
        checked(each.messages, each.question)
    if plot is not None:
        _check_plot(plot)
    has_build_options = bool(ratios or fitting.keywords or encoding)

    if os.path.isdir(target):
        if has_build_options or plot:
            raise kvpack.OptionError(f"{target} is already built. To try other settings, evaluate one document.")
        if not focus:
            raise kvpack.OptionError("A folder's exam asks as ask does. Leave out --no-focus, or evaluate one pack.")
        # A question that was marked as wrong without its right answer cannot be scored, and is only asked again.
        unscored = [each for each in questions or () if each.reported and not has_gold(each)]
        questions = [each for each in questions or () if each not in unscored]
        questions = check_gold(questions) if questions or not unscored else []
        with progress_bars() as progress:
            documents = open_documents([target], progress, Opening(output, model, loading, None, math.inf))
            session = kvpack.Session(documents, model, progress=progress, **loading.keywords)
            ways = kvpack.compare_with_rag(session, questions, progress=progress) if questions else ()
        if as_json:
            print_json(ways)
            return
        if ways:
            _print_exam(ways, questions, worst)
        for each in unscored:
            show(f"\n{each.question}", "bold")
            now = session.ask(each.question, messages=each.messages).text
            print_rows({"Marked as wrong": one_line(each.reported), "Now": one_line(now)})
        return

    with progress_bars() as progress:
        if target.endswith(SUFFIX) or is_pack(target):
            if has_build_options:
                raise kvpack.OptionError(f"{target} is already built. To try other settings, evaluate its document.")
            pack = kvpack.load(target)
            _ = pack.parts[0].text  # This refuses a pack without its text before the model is loaded.
            if questions and questions_digest(questions) == pack.header.settings.questions_sha256:
                warn("the pack was built with these very questions. Others will score lower.")
            loaded = pack.load_model(model, progress=progress, **loading.keywords)
            evaluation = kvpack.evaluate(*loaded, pack, questions, focus=focus, progress=progress)
        else:
            shares = [parse_ratio(share) for share in (ratios or DEFAULT_RATIOS).replace(",", " ").split()]
            smallest = make_sweep_settings(shares, **fitting.keywords)[-1]
            document = kvpack.read_document(target, encoding=encoding)
            warn(*document.notes)
            spec = ModelSpec(model or default_model(), **loading.keywords)
            loaded = _load_for_sweep(spec, document, smallest, progress)
            evaluation = kvpack.sweep(
                *loaded, document, shares, questions, focus=focus, progress=progress, **fitting.keywords
            )
    if as_json:
        print_json(evaluation)
    else:
        _print_scores(evaluation)
        _print_chart(evaluation)
        _print_worst(evaluation, worst)
    if plot is not None:
        _save_plot(evaluation, Path(target).name, plot)


def _load_for_sweep(spec: ModelSpec, document: "kvpack.Document", settings: Any, progress: Progress) -> tuple[Any, Any]:
    """The model and its tokenizer. A document too long for one part is refused before the weights are loaded."""
    from kvpack.engines.transformers.loading import load_tokenizer, load_weights
    from kvpack.evaluation.fidelity import only_part

    config, tokenizer = load_tokenizer(str(spec.name), spec.revision)
    only_part(config, tokenizer, document, settings)
    return load_weights(spec, config, progress), tokenizer


def _print_exam(ways: "Sequence[kvpack.Accuracy]", questions: Sequence[Question], num_worst: int) -> None:
    """ways has the packs first, then each run of ordinary RAG, and last the search without a model."""
    packs, num_open = ways[0], sum(each.kind == "open" for each in questions)
    if num_open < len(questions):
        show(f"On {count_of(len(questions) - num_open, 'question')} with an answer", "bold")
        rows = [([title, *cells], title == "Usable") for title, cells in exam_rows(ways).items()]
        _print_figures([way.label.replace(", ", ",\n") for way in ways], rows, is_tight=False)
        out.print(
            "A usable answer is right in its first sentence, ends by itself and does not repeat. Ordinary RAG is the "
            "same search, with its best passages given to the model as text. No model is their best-matching sentence. "
            "The packs won where only their answer is usable. A small difference can be chance.",
            style="dim",
        )
    if packs.open_passed is not None:
        show(f"\nOf {count_of(num_open, 'open question')}, the packs declined or marked {packs.open_passed:.1%}.")
    best = max(ways[1:-1] or ways, key=lambda way: way.accuracy)
    if lost := best.wins_over(packs)[:num_worst]:
        show("\nQuestions that the packs lost", "bold")
    for row in lost:
        out.print(printable(questions[row].question))
        print_rows({best.label: one_line(best.answers[row]), packs.label: one_line(packs.answers[row] or "(declined)")})


def exam_rows(ways: "Sequence[kvpack.Accuracy]") -> dict[str, list[str]]:
    """Each measure of the exam, with a cell for each way of answering. The packs come first."""
    packs, *others = ways
    return {
        "Usable": [f"{way.accuracy:.1%}" for way in ways],
        "Right": [f"{way.right:.1%}" for way in ways],
        "Run on or repeat": [f"{way.run_on:.1%}" for way in ways],
        "Declined": [f"{way.declined:.1%}" for way in ways],
        "Declined or marked": [f"{way.declined_or_marked:.1%}" for way in ways],
        "Mean tokens": [f"{way.answer_tokens:.1f}" for way in ways],
        "Token F1": [f"{way.f1:.1%}" for way in ways],
        "First token": [_cell("{:.2f} s", way.first_token_seconds) for way in ways],
        "The packs won": ["", *(str(len(packs.wins_over(way))) for way in others)],
        "The packs lost": ["", *(str(len(way.wins_over(packs))) for way in others)],
    }


def _print_scores(evaluation: "kvpack.Evaluation") -> None:
    scores, count = evaluation.scores, len(evaluation.scores[0].outcomes)
    probes = f"{count} held-back probes (give your own with --questions)"
    show(f"On {probes if evaluation.used_probes else count_of(count, 'question')}", "bold")
    columns = {
        "Size": [size_of(score.bytes) for score in scores],
        "Fidelity": [fidelity_text(score.fidelity) for score in scores],
        "KL": [f"{score.kl:.4f}" for score in scores],
        "Top-1": [_cell("{:.1%}", score.top1_agreement) for score in scores],
        "Ppl": [f"{score.perplexity:.2f}" for score in scores],
        "Has gold": [_cell("{:.0%}", score.accuracy) for score in scores],
        "Build": [_cell("{:.0f} s", score.build_seconds) for score in scores],
        "Answer": [f"{score.answer_seconds:.1f} s" for score in scores],
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    lines = zip(scores, *columns.values(), strict=True)
    rows = [([_label(score), *cells], score.kind == "pack") for score, *cells in lines]
    _print_figures(list(columns), rows, is_tight=True)
    out.print(
        "Fidelity, KL, top-1 agreement and perplexity (Ppl) say how closely each follows the full cache's answers, not "
        "whether those are right. Cut is the start of the document in as many slots as the pack."
        + ("" if scores[0].accuracy is None else " Has gold reads only an answer's first 32 tokens."),
        style="dim",
    )


def _print_figures(titles: list[str], rows: list[tuple[list[str], bool]], *, is_tight: bool) -> None:
    """Each row is its label and its figures, and whether it is bold."""
    from rich.table import Table

    table = Table("", box=None, pad_edge=False, header_style="dim", collapse_padding=is_tight)
    for title in titles:
        table.add_column(title, justify="right", overflow="fold")
    for cells, is_bold in rows:
        table.add_row(*cells, style="bold" if is_bold else "")
    print_table(table)


def _print_chart(evaluation: "kvpack.Evaluation") -> None:
    if evaluation.scores[0].fidelity is None:
        out.print("\nFidelity is not measurable: the document makes almost no difference to these answers.")
        return
    show("\nFidelity against size", "bold")
    for score in sorted(evaluation.scores, key=lambda score: -score.bytes):
        block, style = ("█", "green") if score.kind == "pack" else ("░", "")
        bar = (block * round(_BAR_WIDTH * max(score.fidelity or 0, 0))).ljust(_BAR_WIDTH)
        show(f"{size_of(score.bytes):>9}  {_label(score):<12} {bar} {fidelity_text(score.fidelity):>6}", style)


def _print_worst(evaluation: "kvpack.Evaluation", count: int) -> None:
    smallest = evaluation.packs[-1]
    pairs = sorted(zip(evaluation.scores[0].outcomes, smallest.outcomes, strict=True), key=lambda pair: -pair[1].kl)
    if count:
        show(f"\nThe worst questions for the pack that keeps {percent(smallest.ratio)}", "bold")
    for full, packed in pairs[:count]:
        out.print(f"{printable(full.question)} (KL {packed.kl:.3f})")
        outcomes = {"Full cache": full, "Pack": packed}
        print_rows({label: one_line(each.answer) + _GOLD_MARKS[each.is_right] for label, each in outcomes.items()})


def _label(score: "kvpack.Score") -> str:
    share = percent(score.ratio)
    return {"full": "Full cache", "pack": f"Keeps {share}", "cut": f"Cut to {share}", "none": "No document"}[score.kind]


def _cell(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)


def _check_plot(path: Path) -> None:
    """Fail before a long run if the plot cannot be written."""
    require_extra("plot", "--plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise kvpack.OptionError(f"--plot takes a .png, .svg or .pdf file; got {path}.")
    if not os.access(path.parent, os.W_OK):
        raise kvpack.KvpackError(f"Cannot write {path}. Choose a folder that exists and is writable.")


def _save_plot(evaluation: "kvpack.Evaluation", title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    if evaluation.scores[0].fidelity is None:
        raise kvpack.KvpackError("There is no fidelity to plot. Ask questions whose answers depend on the document.")
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for kind, (label, style) in _CURVES.items():
        if points := [(score.bytes / 1e6, score.fidelity) for score in evaluation.scores if score.kind == kind]:
            axes.plot(*zip(*points, strict=True), style, label=label)
    for score in evaluation.packs:
        place = (score.bytes / 1e6, score.fidelity or 0)
        axes.annotate(f"keeps {percent(score.ratio)}", place, (0, -15), textcoords="offset points", ha="center")
    axes.axhline(0, color="grey", linestyle=":", label="No document")
    axes.set(xscale="log", xlabel="Size (MB)", ylabel="Fidelity")
    axes.set_title(printable(title), parse_math=False)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise kvpack.KvpackError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
    tell(f"Wrote {path}")
