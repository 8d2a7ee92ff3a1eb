"""An evaluation in the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Table

from kvpack.cli.summary import count_of, fidelity_text, percent, print_rows, size_of
from kvpack.cli.terminal import out, print_table, printable

if TYPE_CHECKING:
    from kvpack import Accuracy, Evaluation, Outcome, Question, Score

_BAR_WIDTH = 36


def print_evaluation(evaluation: "Evaluation", num_worst: int) -> None:
    count = len(evaluation.scores[0].outcomes)
    which = (
        "held-back probes (give your own with --questions)"
        if evaluation.used_probes
        else "question" + ("s" if count > 1 else "")
    )
    out.print(f"On {count} {which}", style="bold")
    _print_table(evaluation)
    out.print(
        "Fidelity, KL, top-1 agreement and perplexity (Ppl) say how closely each follows the full cache's answers, not "
        "whether those are right. Cut is the start of the document in as many slots as the pack."
        + ("" if evaluation.scores[0].accuracy is None else " Has gold reads only an answer's first 32 tokens."),
        style="dim",
    )
    if evaluation.scores[0].fidelity is None:
        out.print("\nFidelity is not measurable: the document makes almost no difference to these answers.")
    else:
        _print_chart(evaluation)
    _print_worst(evaluation, num_worst)


def print_accuracies(ways: "Sequence[Accuracy]", questions: "Sequence[Question]", num_worst: int) -> None:
    """The first way is the packs', and the last has no model."""
    packs, num_open = ways[0], sum(each.kind == "open" for each in questions)
    if num_open < len(questions):
        out.print(f"On {count_of(len(questions) - num_open, 'question')} with an answer", style="bold")
        table = Table("", box=None, pad_edge=False, header_style="dim")
        for way in ways:
            table.add_column(way.label.replace(", ", ",\n"), justify="right", overflow="fold")
        for title, cells in exam_rows(ways).items():
            table.add_row(title, *cells, style="bold" if title == "Usable" else "")
        print_table(table)
        out.print(
            "A usable answer is right in its first sentence, ends by itself and does not repeat. Ordinary RAG is the "
            "same search, with its best passages given to the model as text. No model is their best-matching sentence. "
            "The packs won where only their answer is usable. A small difference can be chance.",
            style="dim",
        )
    if packs.open_passed is not None:
        out.print(f"\nOf {count_of(num_open, 'open question')}, the packs declined or marked {packs.open_passed:.1%}.")
    best = max(ways[1:-1] or ways, key=lambda way: way.accuracy)
    if lost := best.wins_over(packs)[:num_worst]:
        out.print("\nQuestions that the packs lost", style="bold")
    for row in lost:
        out.print(printable(questions[row].question))
        answers = {best.label: best.answers[row], packs.label: packs.answers[row] or "(declined)"}
        print_rows({label: " ".join(text.split()) for label, text in answers.items()})


def exam_rows(ways: "Sequence[Accuracy]") -> dict[str, list[str]]:
    """Each measure of the exam, with a cell for each way. The first way is the packs'."""
    packs, *others = ways
    seconds = [way.first_token_seconds for way in ways]
    return {
        "Usable": [f"{way.accuracy:.1%}" for way in ways],
        "Right": [f"{way.right:.1%}" for way in ways],
        "Run on or repeat": [f"{way.run_on:.1%}" for way in ways],
        "Declined": [f"{way.declined:.1%}" for way in ways],
        "Declined or marked": [f"{way.declined_or_marked:.1%}" for way in ways],
        "Mean tokens": [f"{way.answer_tokens:.1f}" for way in ways],
        "Token F1": [f"{way.f1:.1%}" for way in ways],
        "First token": ["-" if each is None else f"{each:.2f} s" for each in seconds],
        "The packs won": ["", *(str(len(packs.wins_over(way))) for way in others)],
        "The packs lost": ["", *(str(len(way.wins_over(packs))) for way in others)],
    }


def label_of(score: "Score") -> str:
    share = percent(score.ratio)
    return {"full": "Full cache", "pack": f"Keeps {share}", "cut": f"Cut to {share}", "none": "No document"}[score.kind]


def _print_table(evaluation: "Evaluation") -> None:
    columns = {
        "Size": [size_of(score.bytes) for score in evaluation.scores],
        "Fidelity": [fidelity_text(score.fidelity) for score in evaluation.scores],
        "KL": [f"{score.kl:.4f}" for score in evaluation.scores],
        "Top-1": [_share(score.top1_agreement, 1) for score in evaluation.scores],
        "Ppl": [f"{score.perplexity:.2f}" for score in evaluation.scores],
        "Has gold": [_share(score.accuracy, 0) for score in evaluation.scores],
        "Build": [
            "-" if score.build_seconds is None else f"{score.build_seconds:.0f} s" for score in evaluation.scores
        ],
        "Answer": [f"{score.answer_seconds:.1f} s" for score in evaluation.scores],
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    table = Table("", box=None, pad_edge=False, header_style="dim", collapse_padding=True)
    for title in columns:
        table.add_column(title, justify="right", overflow="fold")
    for score, *cells in zip(evaluation.scores, *columns.values(), strict=True):
        table.add_row(label_of(score), *cells, style="bold" if score.kind == "pack" else "")
    print_table(table)


def _print_chart(evaluation: "Evaluation") -> None:
    out.print("\nFidelity against size", style="bold")
    for score in sorted(evaluation.scores, key=lambda score: -score.bytes):
        block = "█" if score.kind == "pack" else "░"
        bar = block * round(_BAR_WIDTH * max(score.fidelity or 0, 0))
        line = (
            f"{size_of(score.bytes):>9}  {label_of(score):<12} {bar:<{_BAR_WIDTH}} {fidelity_text(score.fidelity):>6}"
        )
        out.print(line, style="green" if score.kind == "pack" else "", soft_wrap=True)


def _print_worst(evaluation: "Evaluation", count: int) -> None:
    smallest = evaluation.packs[-1]
    pairs = sorted(zip(evaluation.scores[0].outcomes, smallest.outcomes, strict=True), key=lambda pair: -pair[1].kl)
    if count:
        out.print(f"\nThe worst questions for the pack that keeps {percent(smallest.ratio)}", style="bold")
    for full, packed in pairs[:count]:
        out.print(f"{printable(full.question)} (KL {packed.kl:.3f})")
        print_rows({"Full cache": _judged(full), "Pack": _judged(packed)})


def _judged(outcome: "Outcome") -> str:
    return (
        " ".join(outcome.answer.split())
        + {None: "", True: " (has a gold answer)", False: " (no gold answer in it)"}[outcome.is_right]
    )


def _share(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}%}"
