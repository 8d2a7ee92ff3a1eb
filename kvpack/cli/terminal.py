"""Results go to standard output, progress and errors to standard error. Users' text is never markup."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any, TextIO

from rich.console import Console, RenderableType

from kvpack.progress import Progress

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_SECONDS_BETWEEN_LINES = 30
_UNLIMITED_WIDTH = 1_000_000
_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Text from a document, a pack or a model must not steer the terminal."""
    return _CONTROL_CODES.sub("\ufffd", str(text))


def tell(message: object, style: str = "") -> None:
    try:
        err.print(printable(message), style=style, soft_wrap=True)
    except OSError:  # A full disk behind the log is no reason to give up hours of work.
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Send what is left in a stream that failed nowhere, or Python would try it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def reopen_closed_streams() -> None:
    """Otherwise the next file to be opened, perhaps a pack, would take a closed stream's place.

    Closed input is then empty, closed errors go nowhere, and writing a result to closed output fails as it should.
    """
    for name, flags, mode in (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        tell(f"Warning: {note}", "yellow")


def ask_yes(question: str) -> bool:
    """Ask whether to go on, but only at a terminal. A script has said what it wants by its options."""
    from rich.prompt import Confirm

    try:
        return not (sys.stdin.isatty() and err.is_terminal) or Confirm.ask(question, console=err, default=False)
    except EOFError:
        return False


def complain(error: Exception | str) -> None:
    tell(f"Error: {' '.join(str(error).splitlines())}", "red")


def print_table(table: RenderableType, *, folds_in_pipes: bool = True) -> None:
    """Print a table without padding at line ends. A name that was folded over two lines could not be searched for."""
    from rich.text import Text

    options = out.options if out.is_terminal or folds_in_pipes else out.options.update_width(_UNLIMITED_WIDTH)
    for segments in out.render_lines(table, options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _hide_library_bars() -> None:
    """Keep the hub's download bars, and drop transformers' own."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty() and not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each stage on a terminal. Elsewhere a line, and one more for each half minute that it lasts."""
    from rich import progress as rich

    bars = rich.Progress(
        rich.TextColumn("{task.description:<24}", markup=False),
        rich.BarColumn(bar_width=30),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=err,
        refresh_per_second=2,
    )
    tasks: dict[str, rich.TaskID] = {}
    told_at: dict[str, float] = {}
    has_ended: list[bool] = []
    with ExitStack() as stack:
        stack.callback(has_ended.append, True)

        def report(stage: str, done: int, total: int) -> None:
            if has_ended:  # A library goes on reporting for as long as it lives.
                return
            if stage not in tasks:
                if "transformers" in sys.modules:  # A search, or a mistake in the arguments, should not wait for it.
                    _hide_library_bars()
                has_bar = total > 0 and err.is_terminal
                tasks[stage] = bars.add_task(stage, total=total, visible=has_bar)
                if not has_bar:
                    tell(f"{stage}...")
                    told_at[stage] = monotonic()
                elif not bars.live.is_started:
                    stack.enter_context(bars)
            elif done < total and monotonic() - told_at.get(stage, math.inf) >= _SECONDS_BETWEEN_LINES:
                tell(f"{stage}... {100 * done // total}%")
                told_at[stage] = monotonic()
            bars.update(tasks[stage], completed=done, total=total)

        yield report
