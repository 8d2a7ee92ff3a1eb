"""Tables and a plot from the results that fidelity.py saved."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import mean

import msgspec

LABELS = {
    "full": "Full cache",
    **{
        f"{effort}{without}{shrunk}": f"kvpack, {effort}{without}{shrunk}"
        for effort in ("best", "standard", "fast")
        for without in ("", ", uncalibrated")
        for shrunk in ("", ", shrunk")
    },
    "eviction": "Eviction",
    "paper-budgets": "The paper, fixed head budgets",
    "paper": "The paper, equal budgets",
    "kvzip": "KVzip",
    "expected-attention": "Expected Attention",
    "h2o": "H2O",
    "none": "No document",
}


class Row(msgspec.Struct, kw_only=True):
    """One method at one size, on one document's questions of one task."""

    task: str
    document: str
    questions: int
    method: str
    ratio: float
    bits: int = 16
    kl: float
    kl_without_document: float
    accuracy: float | None
    focused_accuracy: float | None = None
    fidelity_as_asked: float | None = None
    estimate: float | None = None
    times_smaller: float
    prefills: float
    """The time to build it, in prefills."""


def grouped(rows: Iterable[Row]) -> dict[tuple[str, str, float, int], list[Row]]:
    """By task, method, ratio and bits. A document's latest result counts."""
    groups = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (list(LABELS).index(row.method), -row.ratio)):
        groups[row.task, row.method, row.ratio, row.bits][row.document] = row
    return {key: list(documents.values()) for key, documents in groups.items()}


def fidelity(rows: list[Row]) -> float:
    return 1 - mean(row.kl for row in rows) / mean(row.kl_without_document for row in rows)


def accuracy(rows: list[Row], *, with_focus: bool = False) -> float | None:
    shares = [row.focused_accuracy if with_focus else row.accuracy for row in rows]
    if None in shares:
        return None
    return sum(own * row.questions for own, row in zip(shares, rows, strict=True)) / sum(row.questions for row in rows)


def print_table(header: list[str], lines: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for line in lines:
        print(f"| {' | '.join(line)} |")


def print_details(rows: list[Row]) -> None:
    def line(group: list[Row]) -> list[str]:
        first, pairs = group[0], [(row.fidelity_as_asked, row.estimate) for row in group]
        means = [None if None in column else mean(column) for column in zip(*pairs, strict=True)]
        error = None if None in means else max(abs(asked - estimate) for asked, estimate in pairs)
        shares = (fidelity(group), min(fidelity([row]) for row in group), *means, error)
        return [
            f"{first.task} ({len(group)}, {sum(row.questions for row in group)})",
            *(LABELS[first.method], f"{first.ratio:g}", str(first.bits), f"{mean(row.kl for row in group):.4f}"),
            *(
                "" if share is None else f"{share:.1%}"
                for share in (*shares, accuracy(group), accuracy(group, with_focus=True))
            ),
            *(f"{mean(row.times_smaller for row in group):.1f}×", f"{mean(row.prefills for row in group):.1f}"),
        ]

    header = ["Task (documents, questions)", "Method", "Ratio", "Bits", "KL", "Fidelity", "Worst document"]
    header += [
        "As asked",
        "Own estimate",
        "Its worst error",
        "Has gold",
        "With focus",
        "Smaller by",
        "Build, in prefills",
    ]
    print_table(header, (line(group) for _, group in sorted(grouped(rows).items(), key=lambda item: item[0][0])))


def on_shared_documents(rows: list[Row]) -> list[Row]:
    """Those that are not coded, on the documents of each task that all of its methods were run on."""
    documents = defaultdict(list)
    for (task, _, _, bits), group in grouped(rows).items():
        if bits >= 8:
            documents[task].append({row.document for row in group})
    return [row for row in rows if row.bits >= 8 and row.document in set.intersection(*documents[row.task])]


def print_comparison(rows: list[Row]) -> None:
    """A line for each task and ratio, and a column for each method: fidelity, and accuracy where it was measured."""
    groups = {key[:3]: group for key, group in grouped(rows).items()}
    methods = [method for method in LABELS if method != "none" and any(row.method == method for row in rows)]

    def cell(task: str, method: str, ratio: float) -> str:
        group = groups.get((task, method, 1 if method == "full" else ratio))
        if group is None:
            return ""
        right = "" if accuracy(group) is None else f"({100 * accuracy(group):.0f})"
        return right if method == "full" else f"{100 * fidelity(group):.1f} {right}".strip()

    cases = dict.fromkeys((row.task, row.ratio) for row in rows if row.method not in ("full", "none"))
    lines = ([task, f"{ratio:.0%}", *(cell(task, method, ratio) for method in methods)] for task, ratio in cases)
    print_table(["Task", "Keeps", *(LABELS[method] for method in methods)], lines)


def save_plot(rows: list[Row], path: Path) -> None:
    """The first task."""
    from matplotlib.figure import Figure

    curves = defaultdict(dict)
    for (task, method, ratio, _), group in grouped(rows).items():
        if task == rows[0].task and method not in ("full", "none"):
            curves[method][ratio] = 100 * fidelity(group)
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for method, points in curves.items():
        axes.plot(
            list(points), list(points.values()), "o-" if "kvpack" in LABELS[method] else "s--", label=LABELS[method]
        )
    ratios = sorted({ratio for points in curves.values() for ratio in points})
    axes.set(xscale="log", xlabel="Share of the cache kept", ylabel="Fidelity (%)", title=rows[0].task)
    axes.set_xticks(ratios, [f"{ratio:.0%}" for ratio in ratios])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--compare", action="store_true", help="Set the methods side by side, on the same documents.")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    rows = [row for path in arguments.results for row in msgspec.json.Decoder(Row).decode_lines(path.read_bytes())]
    if arguments.compare:
        print_comparison(on_shared_documents(rows))
    else:
        print_details(rows)
    if arguments.plot:
        save_plot(on_shared_documents(rows), arguments.plot)


if __name__ == "__main__":
    main()
