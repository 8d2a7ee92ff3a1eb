"""Fidelity against size, as a picture."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from kvpack.cli.summary import percent
from kvpack.cli.terminal import printable
from kvpack.errors import KvpackError, OptionError
from kvpack.extras import require_extra

if TYPE_CHECKING:
    from kvpack import Evaluation


def check_plot(path: Path) -> None:
    """Fail before a long run if the plot cannot be written."""
    require_extra("plot", "--plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise OptionError(f"--plot takes a .png, .svg or .pdf file; got {path}.")
    if not os.access(path.parent, os.W_OK):
        raise KvpackError(f"Cannot write {path}. Choose a folder that exists and is writable.")


def save_plot(evaluation: "Evaluation", title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    if evaluation.scores[0].fidelity is None:
        raise KvpackError("There is no fidelity to plot. Ask questions whose answers depend on the document.")
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for kind, label, style in (
        ("pack", "Pack", "o-"),
        ("cut", "Document cut short", "s--"),
        ("full", "Full cache", "k*"),
    ):
        points = [(score.bytes / 1e6, score.fidelity) for score in evaluation.scores if score.kind == kind]
        if points:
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
        raise KvpackError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
