"""How the verbs print. Results go to standard output, and progress and errors to standard error."""

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TextIO

import msgspec
from rich.console import Console, RenderableType
from rich.text import Text

from kvpack.progress import Progress

_console = partial(Console, markup=False, emoji=False, highlight=False)  # Users' text is never read as rich's markup.
out, err = _console(), _console(stderr=True)

_SECONDS_BETWEEN_LINES = 30
_UNLIMITED_WIDTH = 1_000_000
_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def reset_consoles() -> None:
    """A console chooses its colours when it is made, and each command of a warm process may have another terminal."""
    for console in (out, err):
        vars(console).update(vars(_console(stderr=console.stderr)))


def printable(text: object) -> str:
    """Replace control codes, with which a document, a pack or a model could steer the terminal."""
    return _CONTROL_CODES.sub("\ufffd", str(text))


def show(result: object, style: str = "") -> None:
    out.print(printable(result), style=style, soft_wrap=True)


def tell(message: object, style: str = "") -> None:
    try:
        err.print(printable(message), style=style, soft_wrap=True)
    except OSError:  # Standard error may go to a full disk, which is no reason to give up hours of work.
        silence(sys.stderr)


def warn(*notes: str) -> None:
    for note in notes:
        tell(f"Warning: {note}", "yellow")


def complain(error: Exception | str) -> None:
    tell(f"Error: {' '.join(str(error).splitlines())}", "red")


def print_json(value: Any) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value)
        return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else dataclasses.asdict(value)

    print(json.dumps(value, indent=2, default=plain))


def print_table(table: RenderableType, *, folds_in_pipes: bool = True) -> None:
    """Print it without padding at line ends. Tables of names do not fold in a pipe, so that grep finds each name."""
    options = out.options if out.is_terminal or folds_in_pipes else out.options.update_width(_UNLIMITED_WIDTH)
    for segments in out.render_lines(table, options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def print_rows(rows: dict[str, str]) -> None:
    """Print labels, each beside its value."""
    from rich.table import Table

    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(label, printable(value))
    print_table(table, folds_in_pipes=False)


def ask_yes(question: str) -> bool:
    """Ask whether to go on, but only at a terminal. A script has said what it wants by its options."""
    from rich.prompt import Confirm

    try:
        return not (sys.stdin.isatty() and err.is_terminal) or Confirm.ask(question, console=err, default=False)
    except EOFError:
        return False


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Show each stage as a bar on a terminal. Elsewhere it gets a line, and one more for each half minute."""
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
    has_ended = False

    def report(stage: str, done: int, total: int) -> None:
        if has_ended:  # A Library keeps its callback, and may call it later.
            return
        if stage not in tasks:
            _hide_transformers_bars()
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

    with ExitStack() as stack:
        try:
            yield report
        finally:
            has_ended = True


def _hide_transformers_bars() -> None:
    """The hub's download bars stay."""
    if "transformers" not in sys.modules:  # A search, or a mistake in the arguments, should not wait for its import.
        return
    import huggingface_hub.utils
    import transformers

    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty() and not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # type: ignore[attr-defined]


def silence(stream: TextIO) -> None:
    """Discard the rest of a stream that has failed. Python would otherwise try to write it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def reopen_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, so that no other file, such as a pack, takes its number.

    Closed input is then empty, closed errors go nowhere, and writing a result to closed output fails as it should.
    """
    for name, flags, mode in (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))
