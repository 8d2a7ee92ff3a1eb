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
        "whether those are right. Cut is the start of the document in as many slots as the pack.",
        style="dim",
    )
    if evaluation.scores[0].fidelity is None:
        out.print("\nFidelity is not measurable: the document makes almost no difference to these answers.")
    else:
        _print_chart(evaluation)
    _print_worst(evaluation, num_worst)


def print_accuracies(ways: "Sequence[Accuracy]", questions: "Sequence[Question]", num_worst: int) -> None:
    """The first way is the packs', and the others are ordinary RAG's."""
    packs, *others = ways
    out.print(f"On {count_of(len(questions), 'question')}", style="bold")
    table = Table("", box=None, pad_edge=False, header_style="dim")
    for title in ("Accuracy", "F1", "Tokens", "First token", "Won", "Lost"):
        table.add_column(title, justify="right", overflow="fold")
    for way in ways:
        label = "The packs" if way is packs else f"RAG, {count_of(way.passages or 0, 'passage')}"
        cells = [f"{way.accuracy:.1%}", f"{way.f1:.1%}", f"{way.answer_tokens:.1f}", f"{way.first_token_seconds:.2f} s"]
        cells += ["", ""] if way is packs else [str(len(packs.wins_over(way))), str(len(way.wins_over(packs)))]
        table.add_row(label, *cells, style="bold" if way is packs else "")
    print_table(table)
    out.print(
        "Ordinary RAG is the same search, with its best passages given to the model as text. Won counts the questions "
        "that only the packs got right, and lost those that only RAG did. A small difference can be chance.",
        style="dim",
    )
    best = max(others, key=lambda way: way.accuracy)
    if lost := best.wins_over(packs)[:num_worst]:
        out.print("\nQuestions that the packs lost", style="bold")
    for row in lost:
        out.print(printable(questions[row].question))
        answers = {"RAG": best.answers[row], "The packs": packs.answers[row] or "(nothing matched)"}
        print_rows({label: " ".join(text.split()) for label, text in answers.items()})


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
        "Accuracy": [_share(score.accuracy, 0) for score in evaluation.scores],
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
        + {None: "", True: " (right)", False: " (no gold answer in it)"}[outcome.is_right]
    )


def _share(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}%}"
